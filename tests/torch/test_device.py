"""The way to a device. All but CUDA's own calls also runs without a GPU, through an Uploader for the CPU."""

import time
from contextlib import contextmanager

import numpy as np
import pytest
import torch

import shardkit
from shardkit import LoaderError, UsageError
from shardkit.loader.loader import Loader as NumpyLoader
from shardkit.torch import IOOptions, Loader
from shardkit.torch.cuda import Uploader
from shardkit.transforms import RandomCrop
from tests.datasets import write_numbered
from tests.loader.test_ragged import write_ragged
from tests.torch.helpers import assert_numbered, assert_same, form, nothing_left, wait_until

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
SETTINGS = [{}, {"dtype": "stored"}, {"dtype": torch.float16}, {"normalize": (0.5, 0.25), "transform": RandomCrop(24)}]


class CpuUploader(Uploader):
    def __init__(self, loader, device="cpu"):
        super().__init__(loader._conversions, torch.device(device))
        self.uploads, self.allocations = 0, 0
        loader._current_delivery = lambda: self

    def hand_over(self, batch):
        return batch

    def _allocate(self, size):
        self.allocations += 1
        return np.empty(size, np.uint8)

    @contextmanager
    def _queue(self):
        yield
        self.uploads += 1


def forms(batches):
    return [{name: form(v) for name, v in b.items() if torch.is_tensor(v)} for b in batches]


def devices(batches):
    return {value.device for batch in batches for value in batch.values() if torch.is_tensor(value)}


@pytest.mark.parametrize("options", SETTINGS)
def test_converting_after_the_upload_gives_the_same_batches(varied, options):
    loader = Loader(varied, 5, shuffle=True, **options)
    uploader = CpuUploader(loader)
    with nothing_left():
        assert_same(loader, Loader(varied, 5, shuffle=True, **options))
    assert uploader.uploads == 5 and loader.stats.stages["upload"] > 0


@pytest.mark.parametrize("uploaded", [False, True])
@pytest.mark.parametrize("options", SETTINGS)
def test_every_tensor_arrives_on_the_device(varied, options, uploaded):
    loader = Loader(varied, 5, device="meta", **options)
    if uploaded:
        CpuUploader(loader, "meta")
    batches = list(loader)
    assert devices(batches) == {torch.device("meta")} and batches[0]["caption"][0] == "picture 0"
    assert forms(batches) == forms(Loader(varied, 5, **options))


@pytest.mark.parametrize("uploaded", [False, True])
def test_lists_of_tensors_are_converted_and_arrive_on_the_device(tmp_path, uploaded):
    dataset, options = write_ragged(tmp_path / "out"), {"ragged": "list", "normalize": "imagenet"}
    here, there = (Loader(dataset, 4, device=device, **options) for device in ("cpu", "meta"))
    if uploaded:
        CpuUploader(here), CpuUploader(there, "meta")
    for batch, moved, arrays in zip(here, there, NumpyLoader(dataset, 4, **options), strict=True):
        assert {tensor.device.type for name in ("image", "mask", "tokens") for tensor in moved[name]} == {"meta"}
        assert [table is None for table in moved["table"]] == [table is None for table in arrays["table"]]
        torch.testing.assert_close(batch["image"], [torch.tensor(image).permute(2, 0, 1) for image in arrays["image"]])
        torch.testing.assert_close(batch["mask"], list(map(torch.tensor, arrays["mask"])))


def test_one_batch_waits_on_the_device_and_host_buffers_are_reused(hundred):
    loader = Loader(hundred, 2, dtype=torch.float32, io=IOOptions(memory="100kB", threads=1))
    uploader = CpuUploader(loader)
    for taken, batch in enumerate(loader, 1):
        assert_numbered(batch)
        if taken < 5:
            wait_until(lambda taken=taken: uploader.uploads > taken)
            time.sleep(0.02)
            assert uploader.uploads == taken + 1
    assert uploader.allocations < 10


def test_errors_and_break_end_the_uploading_thread(hundred):
    loader = Loader(hundred, 4, transform=lambda s, rng: time.sleep(0.01) or {"y": 1 // int(s["x"][0] - 42)})
    CpuUploader(loader)
    with nothing_left():
        next(iter(loader))
    with nothing_left(), pytest.raises(LoaderError, match="'s42'"):
        list(loader)


@pytest.mark.parametrize("device", ["gpu", "cuda:99", "xla", 1.5])
def test_an_unavailable_device(hundred, device):
    with nothing_left(), pytest.raises(UsageError, match=f"The device '{device}' is not available: .* Choose another"):
        list(Loader(hundred, 4, device=device))


@needs_gpu
@pytest.mark.parametrize("options", [*SETTINGS, {"io": IOOptions(processes=2)}])
def test_cuda_batches_equal_cpu_batches(varied, options):
    for found, expected in zip(Loader(varied, 5, device="cuda", **options), Loader(varied, 5, **options), strict=True):
        assert devices([found]) == {torch.device("cuda", torch.cuda.current_device())}
        for name in forms([expected])[0]:
            torch.testing.assert_close(found[name].cpu(), expected[name], equal_nan=True)


@needs_gpu
def test_cuda_memory_is_not_reused_under_a_busy_consumer_and_stays_bounded(tmp_path):
    dataset = shardkit.open(write_numbered(tmp_path, [200], width=65_536))
    verdicts, before = [], torch.cuda.memory_allocated()
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in Loader(dataset, 4, shuffle=True, device="cuda"):
            torch.cuda._sleep(20_000_000)
            verdicts.append((batch["x"] == batch["__index__"][:, None]).all())
            assert torch.cuda.memory_allocated() - before < 4 * batch["x"].nbytes
    torch.cuda.synchronize()
    assert torch.stack(verdicts).all()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_cuda_is_the_device_that_is_current_when_the_pass_begins(hundred):
    loader = Loader(hundred, 25, device="cuda")
    for number in (1, 0):
        with torch.cuda.device(number):
            assert devices(loader) == {torch.device("cuda", number)}
