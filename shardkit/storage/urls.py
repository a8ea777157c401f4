"""Telling URLs from paths, and keeping their credentials out of sight."""

import re
from urllib.parse import quote, unquote

_SCHEME = re.compile(r"[a-z][a-z0-9+.-]+(?=://)", re.IGNORECASE)
_USER = re.compile(r"(?<=://)[^/\s]*@")
_WEB_QUERY = re.compile(r"(https?://[^\s?]*)\?[^\s'\"]*", re.IGNORECASE)


def scheme_of(location: str) -> str | None:
    match = _SCHEME.match(location)
    return match[0].lower() if match else None


def is_url(location: str) -> bool:
    """Whether the location is reached through fsspec. A `file://` URL is only a path."""
    return scheme_of(location) not in (None, "file")


def is_web(url: str) -> bool:
    return scheme_of(url) in ("http", "https")


def local_path(location: str) -> str:
    return location[len("file://") :] if scheme_of(location) == "file" else location


def redact(text: str) -> str:
    """The text without the user, password and signed query of any URL in it."""
    return _WEB_QUERY.sub(r"\1", _USER.sub("", text))


def join_url(url: str, name: str) -> str:
    """A file or folder below a URL. A web address keeps its query, which may be what grants access."""
    if not name:
        return url
    if not is_web(url):
        return f"{url.removesuffix('/') if not url.endswith('://') else url[:-1]}/{name}"
    address, mark, query = url.partition("?")
    return f"{address.rstrip('/')}/{quote(name, errors='surrogateescape')}{mark}{query}"


def split_url(url: str) -> tuple[str, str]:
    """The inverse of `join_url`."""
    address, mark, query = url.partition("?") if is_web(url) else (url, "", "")
    scheme, _, path = address.rstrip("/").partition("://")
    folder, _, name = path.rpartition("/")
    if not folder and is_web(url):
        return url, ""
    return f"{scheme}://{folder}{mark}{query}", unquote(name, errors="surrogateescape") if is_web(url) else name
