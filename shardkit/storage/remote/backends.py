"""fsspec's file systems: their settings, calls to them under a time limit, and their files' addresses on the web."""

import asyncio
import ctypes
import os
import re
import threading
import urllib.request
import weakref
from collections.abc import Callable
from concurrent.futures import wait
from functools import lru_cache, partial
from importlib import import_module
from time import monotonic
from typing import Any

from shardkit.errors import UsageError, import_extra
from shardkit.parallel.background import Background, wait_for
from shardkit.storage.remote.connections import Client, SessionClient
from shardkit.storage.remote.failures import remote_errors
from shardkit.storage.remote.pacing import MOST_AT_ONCE
from shardkit.storage.remote.web import Link
from shardkit.storage.urls import is_s3, is_web, scheme_of

_ALIASES = {"s3a": "s3", "gs": "gcs", "https": "http"}
_EXTRAS = {"s3": "s3fs", "gcs": "gcsfs", "http": "aiohttp"}
_PLAIN_SETTINGS = {
    *("anon", "key", "secret", "token", "profile", "project", "access", "endpoint", "endpoint_url", "use_ssl"),
    *("region_name", "cache_regions", "s3", "signature_version", "retries", "max_pool_connections", "headers"),
    *("encoded", "timeout", "block_size", "default_block_size", "cache_type", "default_cache_type"),
    *("use_listings_cache", "skip_instance_cache", "client_kwargs", "config_kwargs", "session_kwargs"),
}
"""The settings that shardkit's own client can follow. With any other, such as `proxy`, the backend's client reads."""
_REPLY_SECONDS = 60  # s3fs's 15 s would run out while a slow link still drains the socket's buffer.
_SIGNED_SECONDS = 300  # botocore renews temporary keys ten minutes or more before they end.


class Backend:
    """The file system behind a URL, in one process. It finds credentials in its usual ways."""

    def __init__(self, url: str) -> None:
        import fsspec

        self._url, self._scheme = url, scheme_of(url) or ""
        self._kind = _ALIASES.get(self._scheme, self._scheme)
        self._settings: dict[str, Any] = {}
        for scheme in (self._kind, *(alias for alias, kind in _ALIASES.items() if kind == self._kind)):
            self._settings |= fsspec.config.conf.get(scheme, {})
        groups = (self._settings.get(f"{name}_kwargs") or {} for name in ("client", "config", "session"))
        self._is_plain = set(self._settings).union(*groups) <= _PLAIN_SETTINGS
        self._opening = threading.RLock()
        self._opened: dict[str, Any] = {}
        self._threads = Background(4 * MOST_AT_ONCE)  # A call that stalls keeps its thread.
        self._signed = lru_cache(4096)(self._sign)

    @property
    def system(self) -> Any:
        return self._once(self._open_system)

    def _once(self, make: Callable[[], Any]) -> Any:
        """Not `cached_property`, which either has no lock or one that a fork may catch held."""
        with self._opening:
            if make.__name__ not in self._opened:
                self._opened[make.__name__] = make()
            return self._opened[make.__name__]

    def _open_system(self) -> Any:
        import fsspec

        if package := _EXTRAS.get(self._kind):
            import_extra(package, self._kind, f"A URL that starts with {self._scheme}://")
        try:
            fsspec.get_filesystem_class(self._scheme)
        except (ValueError, ImportError) as error:
            advice = "Check the URL, or install its backend."
            raise UsageError(f"{self._url}: fsspec cannot reach it: {error}. {advice}") from None
        return self._open(self._options())

    def path_of(self, url: str) -> str:
        return self.system._strip_protocol(url)

    def call(self, method: str, url: str, *arguments: Any, limit: float | None, **options: Any) -> Any:
        """One of the file system's methods on a URL, which times out after `limit` seconds."""
        if self._kind == "hf" and method in ("ls", "find", "info"):
            # It keeps listings whatever it is told, and leaves a file's hash out of a fresh, short `info`.
            options |= {"refresh": True, "expand_info": method == "info" and bool(self.system.resolve_path(url).path)}
        elif method == "cat_file" and self.method(method).__module__ == "fsspec.spec":
            options["cache_type"] = "none"  # fsspec's own version reads 5 MiB ahead.
        path, end = self.path_of(url), monotonic() + (limit or float("inf"))
        return self.run(partial(self.method(method), path, *arguments, **options), lambda: monotonic() > end)

    def method(self, name: str) -> Callable[..., Any]:
        system = self._once(self._open_second) if name == "lsdir" else self.system
        return getattr(system, f"_{name}" if system.async_impl else name)

    def run(self, call: Callable[[], Any], is_late: Callable[[], bool] = bool, blocks: bool = False) -> Any:
        """Wait for a call until `is_late` says so. It is a coroutine's if the backend's are, unless it `blocks`."""
        if self.system.async_impl and not blocks:
            future = asyncio.run_coroutine_threadsafe(call(), self.system.loop)
        else:
            future = self._threads.submit(call)
        try:
            wait_for(lambda seconds: wait([future], seconds).done or is_late())
            return future.result(0)
        finally:
            future.cancel()

    def client(self) -> Client:
        return Client() if self._is_plain else SessionClient(self)

    def link(self, url: str, stall: float) -> Link | None:
        """How to read a file over plain HTTP, which is quicker than through its backend and shows progress."""
        if is_web(url):
            shared = (self._settings.get("client_kwargs") or {}).get("headers")
            return Link(url, {**dict(shared or {}), **dict(self._settings.get("headers") or {})})
        if not self._is_plain or {".", ".."} & set(url.split("/")):  # In a link, these would lead to another key.
            return None
        if is_s3(url):
            return Link(self._signed(url, stall, monotonic() // _SIGNED_SECONDS), {}, is_verbatim=True)
        if self._kind == "gcs":
            self.system.credentials.apply(headers := dict[str, str]())
            return Link(self.system.url(self.path_of(url)), headers)
        if self._kind == "hf" and hasattr(file := self.system.resolve_path(url), "repo_id"):
            hub = import_module("huggingface_hub")
            place = {"repo_type": file.repo_type, "revision": file.revision, "endpoint": self.system.endpoint}
            address = hub.hf_hub_url(file.repo_id, file.path_in_repo, **place)
            return Link(address, hub.utils.build_hf_headers(token=self.system.token))
        return None

    def _sign(self, url: str, stall: float, period: float) -> str:
        sign, end = partial(self._once(self._open_second)._url, self.path_of(url)), monotonic() + stall
        return self.run(sign, lambda: monotonic() > end)

    def _open_second(self) -> Any:
        """An S3 file system for signing and for long listings, in which botocore tries a failed page again.

        Left to itself, botocore signs a URL in an old way, for the wrong region, and for a host that some regions lack.
        """
        meta = self.system.s3.meta
        is_aws = meta.endpoint_url.endswith(".amazonaws.com")
        config = {"signature_version": "s3v4", **(self._settings.get("config_kwargs") or {})}
        if re.fullmatch(r"https://s3(\.[\w-]+)?\.amazonaws\.com", meta.endpoint_url):
            config["s3"] = {"addressing_style": "virtual", **(meta.config.s3 or {})}
        return self._open({"config_kwargs": config, "cache_regions": is_aws, "session": self.system.session})

    def _options(self) -> dict[str, Any]:
        """Defaults that suit shardkit, under the user's own settings."""
        defaults: dict[str, Any] = {}
        if self._kind == "s3":
            # Ten connections would be the limit on any real network, and botocore's retries ignore Retry-After.
            retries = {} if "AWS_MAX_ATTEMPTS" in os.environ else {"retries": {"total_max_attempts": 1}}
            defaults["config_kwargs"] = {
                "max_pool_connections": MOST_AT_ONCE,
                "read_timeout": _REPLY_SECONDS,
                **retries,
            }
        elif self._kind == "http":
            defaults["client_kwargs"] = {"trust_env": True, "requote_redirect_url": False, "auto_decompress": False}
        elif self._kind == "gcs" and {"http", "https"} & urllib.request.getproxies().keys():
            defaults["session_kwargs"] = {"trust_env": True}
        return {name: {**values, **(self._settings.get(name) or {})} for name, values in defaults.items()}

    def _open(self, options: dict[str, Any]) -> Any:
        import fsspec

        if self._kind == "http":
            options |= {"encoded": True}
        with remote_errors(self._url, "reach"):
            # A cached listing would hide shards that another process has written since.
            system = fsspec.url_to_fs(self._url, use_listings_cache=False, skip_instance_cache=True, **options)[0]
        if self._kind == "s3":
            system.retries = 1
        _systems.append(system)
        return system


_systems: list[Any] = []
"""Kept here, since a child could otherwise collect one before `_disown` has run."""


def _disown() -> None:
    """In a forked child, keep the parent's file systems from ever being closed.

    Both processes share their sockets and the set that the event loop polls, so the parent would go deaf.
    """
    while _systems:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(system := _systems.pop()))
        for reference in weakref.getweakrefs(system):
            if isinstance(finalizer := getattr(reference, "__callback__", None), weakref.finalize):
                finalizer.detach()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
