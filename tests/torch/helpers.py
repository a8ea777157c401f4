"""What the Loader's tests share."""

import multiprocessing.resource_tracker
import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

import shardkit

ROOT = Path(__file__).resolve().parents[2]


def converted(path, samples, **options):
    shardkit.convert(samples, path, workers=1, **options)
    return shardkit.open(path)


def positions(batches):
    return [position for batch in batches for position in batch["__index__"].tolist()]


def form(tensor):
    return tensor.shape, tensor.dtype, tensor.stride()


def assert_same(found, expected):
    """Batches are equal in keys, types, layout and values."""
    found, expected = list(found), list(expected)
    assert len(found) == len(expected) > 0
    for ours, theirs in zip(found, expected, strict=True):
        assert list(ours) == list(theirs)
        for name, value in theirs.items():
            if torch.is_tensor(value):
                assert form(ours[name]) == form(value), name
                assert ((ours[name] == value) | (ours[name].isnan() & value.isnan())).all(), name
            else:
                assert ours[name] == value


def assert_numbered(batch):
    assert (batch["x"] == batch["__index__"][:, None]).all()
    assert (batch["label"] == batch["__index__"] % 3).all()


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def resources():
    process = psutil.Process()
    return {child.pid for child in process.children()}, set(threading.enumerate()), process.num_fds()


@contextmanager
def nothing_left():
    """No process, thread or descriptor made in the block outlives it, even until a garbage collection."""
    multiprocessing.resource_tracker.ensure_running()  # Python's own, which it starts once and keeps.
    processes, threads, descriptors = resources()
    yield
    after = resources()
    assert after[0] <= processes
    assert after[1] <= threads
    assert after[2] <= descriptors


def start_python(*arguments, env=None):
    """In a process group of its own, as a shell would start it."""
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env={**os.environ, **(env or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def output_of(process):
    """The standard output of a process that must succeed."""
    try:
        out, errors = process.communicate(timeout=240)
    except BaseException:
        for started in [*psutil.Process(process.pid).children(recursive=True), process]:
            started.kill()
        raise
    assert process.returncode == 0, errors
    return out
