"""Values of NumPy's types, as the values of a sample."""

from typing import Any

import numpy as np


def native(value: Any) -> Any:
    """Numbers in this machine's byte order, strings as text, and arrays of strings as lists."""
    if isinstance(value, np.ndarray):
        if value.ndim == 0:
            return native(value[()])
        if value.dtype.kind in "biufc":
            return np.require(value, value.dtype.newbyteorder("="), ("C", "W"))
        if value.dtype.kind == "m":
            return value.astype(np.int64)
        if value.dtype.kind == "V" and not value.dtype.names:
            return value.tobytes()
        return [_plain(native(item)) for item in value]
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return bytes(value)
    if isinstance(value, str | np.datetime64):
        return str(value)
    if isinstance(value, np.timedelta64):
        return value.astype(np.int64)
    if isinstance(value, np.void):
        return members(value, "") if value.dtype.names else value.tobytes()
    return value


def member_paths(dtype: np.dtype[Any]) -> list[tuple[str, ...]]:
    """The way to each plain member of a structured type. A type that is plain itself has one empty path."""
    if not dtype.base.names:
        return [()]
    return [(name, *path) for name in dtype.base.names for path in member_paths(dtype.base[name])]


def member_name(prefix: str, path: tuple[str, ...]) -> str:
    return ".".join((prefix, *path) if prefix else path)


def member(value: Any, path: tuple[str, ...]) -> Any:
    for name in path:
        value = value[name]
    return native(value)


def members(value: Any, prefix: str) -> dict[str, Any]:
    """One value for each member of a structured array, or the array itself under `prefix`."""
    return {member_name(prefix, path): member(value, path) for path in member_paths(value.dtype)}


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
