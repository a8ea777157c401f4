"""Folders, local or remote, with range reads and atomic publishing, and the way to open one."""

import os

from shardkit.storage.local.store import LocalStore
from shardkit.storage.store import Store
from shardkit.storage.urls import is_url, local_path


def open_store(location: str | os.PathLike[str]) -> Store:
    """The store at a path or an fsspec URL."""
    location = os.fspath(location)
    return _remote_store(location) if is_url(location) else LocalStore(local_path(location))


def store_for(location: str) -> Store:
    """The store that takes this whole path or URL as a name, and shows it in errors as it was given."""
    return _remote_store("") if "://" in location and is_url(location) else _PATHS


def _remote_store(url: str) -> Store:
    from shardkit.storage.remote.store import RemoteStore  # It loads asyncio and ssl, which local work does not need.

    return RemoteStore(url)


_PATHS = LocalStore(None)
