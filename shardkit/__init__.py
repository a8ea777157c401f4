"""Convert training data to shards once, then read it at the speed of the disk."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardkit.errors import DamagedError, DataError, LoaderError, ShardkitError, StorageError, UsageError

if TYPE_CHECKING:
    from shardkit.loader.loader import Loader
    from shardkit.loader.options import IOOptions
    from shardkit.read.dataset import Dataset
    from shardkit.read.stored import concat, mix, open
    from shardkit.write.convert import convert
    from shardkit.write.stream.writer import Writer

__all__ = [
    "DamagedError",
    "DataError",
    "Dataset",
    "IOOptions",
    "Loader",
    "LoaderError",
    "ShardkitError",
    "StorageError",
    "UsageError",
    "Writer",
    "concat",
    "convert",
    "mix",
    "open",
]

# Imported on first use, so that `shardkit --help` does not wait for NumPy.
_HOMES = {
    "Writer": "write.stream.writer",
    "IOOptions": "loader.options",
    "Loader": "loader.loader",
    "Dataset": "read.dataset",
    "concat": "read.stored",
    "convert": "write.convert",
    "mix": "read.stored",
    "open": "read.stored",
}
_SUBMODULES = {"tensorflow", "torch", "transformers", "transforms", "webdataset"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"shardkit.{_HOMES[name]}"), name)
    if name in _SUBMODULES:
        return import_module(f"shardkit.{name}")
    raise AttributeError(f"module 'shardkit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
