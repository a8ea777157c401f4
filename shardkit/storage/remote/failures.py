"""What a failed request means: whether to try again, how long to wait, and what to tell the user."""

import ssl
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from shardkit.errors import ShardkitError, StorageError
from shardkit.storage.urls import is_web, origin_of


class RefusedError(StorageError):
    """The server does not accept the credentials for this request."""


class BusyError(StorageError):
    """The server has turned requests away for longer than they may wait."""


class AnswerError(OSError):
    """A web server's reply with a status other than success."""

    def __init__(self, code: int, reason: str, headers: Mapping[str, str]) -> None:
        super().__init__(f"the server answered {code} {reason}")
        self.code, self.headers = code, headers


def is_final(error: Exception) -> bool:
    """Whether another attempt would end the same way."""
    hopeless = isinstance(error, NotImplementedError | ssl.SSLCertVerificationError)
    return hopeless or is_missing(error) or _is_refusal(error)


def is_missing(error: Exception) -> bool:
    return isinstance(error, FileNotFoundError) or (isinstance(error, AnswerError) and error.code in (404, 410))


def requested_pause(error: Exception) -> float | None:
    """The seconds for which a busy server asks to be left alone, or 0 if it does not say. None if it is not busy."""
    status, headers = _answer_in(error)
    if status not in (429, 503):
        return None
    asked = headers.get("retry-after", "").strip()
    with suppress(ValueError, OverflowError):
        if asked.isdecimal():
            return float(asked)
        if until := parsedate_tz(asked):
            now = parsedate_tz(headers.get("date", ""))  # By the server's own clock, which may differ from ours.
            return max(0.0, mktime_tz(until) - (mktime_tz(now) if now else time.time()))
    return 0.0


def _answer_in(error: Exception) -> tuple[Any, Mapping[str, str]]:
    """The HTTP status and headers behind an error, wherever its backend keeps them."""
    response = getattr(error, "response", None)
    if response is None:
        response = getattr(error.__cause__, "response", None)
    if isinstance(response, dict):  # botocore
        metadata = response.get("ResponseMetadata", {})
        return metadata.get("HTTPStatusCode"), metadata.get("HTTPHeaders", {})
    holder = error if response is None else response
    statuses = (getattr(holder, name, None) for name in ("status_code", "status", "code"))
    return next(filter(None, statuses), None), getattr(holder, "headers", None) or {}


def _is_refusal(error: Exception) -> bool:
    """Whether the credentials were refused. For status 403, gcsfs raises a plain OSError."""
    named = "Credentials" in type(error).__name__ or str(error).startswith("Forbidden")
    return named or isinstance(error, PermissionError) or _answer_in(error)[0] in (401, 403, 407)


def remote_error(url: str, action: str, error: Exception) -> StorageError:
    """Describe a backend's failure. Raise it `from None`: the original may show a signed URL."""
    kind, cause, advice = StorageError, str(error), "Check the connection and the server, then try again."
    if is_missing(error):
        cause, advice = "it does not exist", "Check the URL. If a dataset was replaced, open it again."
    elif _is_refusal(error):
        kind, advice = RefusedError, "Check your credentials and their rights."
    elif isinstance(error, ssl.SSLCertVerificationError):
        advice = "If you trust the server, set SSL_CERT_FILE to the certificate of its authority."
    elif isinstance(error, TimeoutError):
        cause = "the server did not answer in time"
    elif (pause := requested_pause(error)) is not None:
        when = f"in {pause:.0f} s" if pause else "later"
        kind, advice = BusyError, f"It is busy or limits requests: try again {when}."
    elif cause.startswith("Invalid header value"):  # http.client quotes it, and it may be a token.
        cause, advice = "a header has a line break in it", "Check the token and the headers that you have set."
    user = origin_of(url).partition("://")[2].rpartition("@")[0]
    for secret in filter(None, (user.partition(":")[2], url.partition("?")[2] if is_web(url) else "")):
        cause = cause.replace(secret, "...")  # A backend may quote these apart from their URL.
    return kind(f"{url}: cannot {action} it: {(cause or type(error).__name__).rstrip('.')}. {advice}")


@contextmanager
def remote_errors(url: str, action: str) -> Iterator[None]:
    """Backends raise errors of many types. Turn each into a StorageError."""
    try:
        yield
    except ShardkitError:
        raise
    except Exception as error:
        raise remote_error(url, action, error) from None
