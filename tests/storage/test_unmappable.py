"""Mounts that refuse to map a file, as FUSE with direct_io does, with ENODEV."""

import errno
import mmap

import numpy as np
import pytest

import shardkit
from shardkit import kernels
from tests.datasets import write_numbered
from tests.webserver import WebServer


@pytest.fixture(autouse=True)
def refused(monkeypatch):
    calls, real = [], mmap.mmap

    def refuse(descriptor, *arguments, **options):
        if descriptor == -1:
            return real(descriptor, *arguments, **options)
        calls.append(descriptor)
        raise OSError(errno.ENODEV, "No such device")

    monkeypatch.setattr(mmap, "mmap", refuse)
    monkeypatch.setattr("shardkit.storage.local.store._SMALLEST_MAPPED", 0)
    if kernels.compiled:
        monkeypatch.setattr(kernels.compiled, "map_file", refuse)
    yield
    assert calls


def values(dataset, **io):
    batches = shardkit.Loader(dataset, 7, shuffle=True, io=shardkit.IOOptions(**io))
    return sorted(int(row[-1]) for batch in batches for row in batch["x"])


def test_an_npy_source_its_index_and_its_shards_are_read(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(50).repeat(30).reshape(50, 30))
    shardkit.convert(f"x={tmp_path / 'x.npy'}", tmp_path / "out", shards=2, workers=1)
    assert values(tmp_path / "out") == list(range(50))


def test_the_cache_works(tmp_path):
    write_numbered(tmp_path / "set", [20, 10], width=100)
    with WebServer(tmp_path) as server:
        for is_cached in (False, True):
            server.sent.clear()
            assert values(f"{server.url}/set", cache_dir=tmp_path / "cache") == list(range(30))
            assert (server.shard_bytes() == 0) == is_cached
