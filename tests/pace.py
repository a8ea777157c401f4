"""A pytest plugin that spares the suite work and waiting which check nothing."""

import gc
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

STARTUP = Path(__file__).with_name("startup")
MEMORY, MEMORY_NEEDED = "/dev/shm", 2 << 30
# These convert thousands of times, and would mostly wait for fsync. All other tests write to a real disk.
IN_MEMORY = (
    *(f"tests/{folder}/" for folder in ("cli", "formats", "sources", "write")),
    *(f"tests/tools/test_{tool}" for tool in ("index", "preview", "verify")),
)
# These read from a real disk, but never need what they wrote to have reached it.
UNSYNCED = (
    *(f"tests/{folder}/" for folder in ("loader", "pixels", "sources", "tensorflow", "torch", "transforms")),
    *(f"tests/read/test_{subject}" for subject in ("clips", "dataset", "mix", "patches")),
    "tests/test_webdataset.py",
)
# Longest first, so that no process is left alone with one of them at the end.
LONG_FILES = (
    "tests/test_examples.py",
    "tests/write/test_faults.py",
    "tests/torch/test_frameworks.py",
    "tests/test_docs.py",
    "tests/torch/test_processes.py",
    "tests/formats/test_outside_readers.py",
)

frozen_modules = 0

# Idle threads of OpenMP and OpenBLAS would spin on the core that the other pytest process needs.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # Collecting the tests imports every framework, and leaves little garbage.
    try:
        return (yield)
    finally:
        gc.enable()


def pytest_collection_modifyitems(items):
    places = {name: place for place, name in enumerate(LONG_FILES)}
    items.sort(key=lambda item: places.get(item.nodeid.partition("::")[0], len(places)))


def pytest_runtest_logstart():
    """Keep the garbage collector off what imports have built. Between tests, so that it sees all that a test makes."""
    global frozen_modules
    if len(sys.modules) > frozen_modules + 100:
        frozen_modules = len(sys.modules)
        gc.collect()
        gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A hook and not a fixture, so that it also covers the fixtures that tests share."""
    with pytest.MonkeyPatch.context() as patch:
        if item.nodeid.startswith(UNSYNCED):
            patch.setattr(os, "fsync", os.fstat)  # Which still refuses a closed descriptor.
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def quick_subprocesses():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(STARTUP), prepend=os.pathsep)
        yield


@pytest.fixture
def tmp_path(tmp_path, request):
    """For the tests in IN_MEMORY, a folder in memory that ends with the test. `--basetemp` keeps it on disk."""
    wanted = request.node.nodeid.startswith(IN_MEMORY) and not is_basetemp_given(request.config)
    if wanted and os.access(MEMORY, os.W_OK) and shutil.disk_usage(MEMORY).free > MEMORY_NEEDED:
        with tempfile.TemporaryDirectory(prefix="pytest-", dir=MEMORY, ignore_cleanup_errors=True) as folder:
            (path := Path(folder, tmp_path.name).resolve()).mkdir()
            yield path
    else:
        yield tmp_path


def is_basetemp_given(config):
    """By the user. xdist gives one to each of its processes."""
    return any(str(argument).startswith("--basetemp") for argument in config.invocation_params.args)
