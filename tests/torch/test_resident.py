"""`IOOptions(resident=True)` gives the same batches from memory or from the device, and reads no shard twice."""

import copy
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch

import shardkit
from shardkit import DamagedError, UsageError
from shardkit.kernels.gather import WRONG_CHECKSUM
from shardkit.read.views.base import Subset
from shardkit.torch import IOOptions, Loader
from shardkit.transforms import Compose, CutMix, RandomCrop, RandomFlip
from tests.datasets import write_numbered
from tests.torch.helpers import assert_numbered, assert_same, converted, nothing_left, positions
from tests.torch.test_device import CpuUploader, devices, forms, needs_gpu
from tests.webserver import WebServer

RESIDENT = IOOptions(resident=True)
OPTIONS = [
    {},
    {"shuffle": True, "dtype": "stored"},
    {"shuffle": "blocks", "dtype": torch.float16, "rank": 1, "world_size": 3},
    {"shuffle": "stored", "fields": ["blob", "mask"], "drop_last": True},
    {"weights": "balanced", "fields": ["label"]},
    {"shuffle": True, "transform": Compose([RandomCrop(24), RandomFlip()])},
    {"transform": lambda sample, rng: sample["image"].fill(0) or {**sample, "image": sample["image"] + 1}},
    {"batch_size": 1, "shuffle": True, "rank": 3, "world_size": 4},
]
on_either = pytest.mark.parametrize("uploaded", [False, True], ids=["host", "device"])


def assert_as_from_shards(dataset, uploaded, monkeypatch, batch_size=5, **options):
    """Three epochs are the same, and after the first batch no shard is read. Returns the fields on the device."""
    plain, loader = (Loader(dataset, batch_size, io=io, **options) for io in (IOOptions(), RESIDENT))
    uploader = uploaded and CpuUploader(plain) and CpuUploader(loader)
    expected = [list(plain) for _ in range(3)]
    next(iter(loader))
    loader.set_epoch(0)
    with monkeypatch.context() as patch:
        patch.delattr("shardkit.read.locator.ShardSet.reader")
        for epoch in expected:
            assert_same(loader, epoch)
    assert loader.state_dict() == plain.state_dict()
    return set(uploader._resident) if uploader else set()


@on_either
@pytest.mark.parametrize("options", OPTIONS)
def test_every_order_rank_transform_and_kind_of_field(varied, monkeypatch, uploaded, options):
    on_device = assert_as_from_shards(varied, uploaded, monkeypatch, **options)
    gathered = {"image", "mask"} & set(options.get("fields", varied.fields))
    assert on_device == (gathered if uploaded and "transform" not in options else set())


@on_either
def test_views_tiles_frames_codecs_and_types(tmp_path, varied, pixels, monkeypatch, uploaded):
    def made(name, samples, **options):
        return converted(tmp_path / name, samples, shards=2, **options)

    pictures = [{"image": image, "mask": image[..., 0] % 2} for image in pixels[:6]]
    tiled = made("tiled", pictures, image="image", tile=16)
    jpegs = made("jpegs", pictures, image="image", encode="jpeg", format="tfrecord")
    videos = made("videos", [{"video": pixels[: 2 + row]} for row in range(4)], image="video", axes="thwc")
    types = ("bool", "uint16", "float16", "complex64")
    arrays = made("arrays", [{name: image[..., :1].astype(name) for name in types} for image in pixels[:6]])
    ragged = made("ragged", [{"x": np.ones(row % 3 * 200), "blob": b"x" * (row % 2 * 999)} for row in range(9)])
    again = shardkit.open(varied.path)
    for view, gathered in [
        (varied.select([7, 3, 3, 20]), {"image", "mask"}),
        (shardkit.concat([varied.select([9]), again, varied.select([]), varied]), {"image", "mask"}),
        (shardkit.concat([again.select([]), varied]), {"image", "mask"}),
        (tiled, {"image", "mask"}),
        (tiled.patches(20, per_sample=2, foreground=0.5), set()),
        (tiled.patches((48, 40)), set()),
        (jpegs.select([1, 2]), set()),
        (videos.clips(3, random=True), set()),
        (videos.clips(4), set()),
        (arrays, set(types)),
        (arrays.windows(2, stride=3), set()),
        (ragged, set()),
    ]:
        assert assert_as_from_shards(view, uploaded, monkeypatch, shuffle=True) == (gathered if uploaded else set())


@on_either
def test_a_resume_and_a_copy(varied, uploaded):
    plain, loader = (Loader(varied, 4, shuffle="blocks", io=io) for io in (IOOptions(), RESIDENT))
    expected = list(plain)
    head = list(islice(loader, 2))
    twin = copy.deepcopy(loader)
    twin.load_state_dict(loader.state_dict())
    if uploaded:
        CpuUploader(twin)
    assert_same([*head, *twin], expected)


def test_worker_processes_share_the_one_copy(tmp_path):
    path = write_numbered(tmp_path, [20, 10], width=10_000)
    with nothing_left():
        loader = Loader(path, 4, shuffle=True, transform=lambda s, rng: s, io=replace(RESIDENT, processes=2))
        for epoch in range(2):
            batches = list(loader)
            assert sorted(positions(batches)) == list(range(30))
            for batch in batches:
                assert_numbered(batch)
            for shard in path.glob("shard-*") if not epoch else ():
                shard.unlink()
        del loader


def test_a_url_is_fetched_once_and_a_view_only_in_its_part(tmp_path):
    size = shardkit.open(write_numbered(tmp_path / "set", [50, 50], width=4000)).manifest.size
    with WebServer(tmp_path) as server:
        loader = Loader(shardkit.open(f"{server.url}/set").select(slice(40, 60)), 8, shuffle="blocks", io=RESIDENT)
        for _ in range(3):
            assert sorted(value for batch in loader for value in batch["x"][:, -1].tolist()) == list(range(40, 60))
        assert 0.18 * size < server.shard_bytes() < 0.22 * size


def test_only_the_first_pass_waits_for_the_reading(hundred):
    loader = Loader(hundred, 50, io=RESIDENT)
    assert [len(list(loader)) and "start" in loader.stats.stages for _ in range(2)] == [True, False]


@on_either
def test_damage_is_named_before_the_first_batch(tmp_path, uploaded):
    shard = write_numbered(tmp_path, [10, 10], width=500) / "shard-00001.tar"
    shard.write_bytes(shard.read_bytes().replace(np.full(500, 17).tobytes(), np.full(500, 71).tobytes()))
    checked, unchecked = (Loader(tmp_path, 4, io=replace(RESIDENT, checksums=on)) for on in (True, False))
    if uploaded:
        CpuUploader(checked), CpuUploader(unchecked)
    with nothing_left(), pytest.raises(DamagedError, match=r"shard-00001\.tar: the sample 's17' is damaged"):
        next(iter(checked))
    assert_same(unchecked, Loader(tmp_path, 4, io=IOOptions(checksums=False)))


class Drifting(Subset):
    """A view whose samples are others in a Loader's epochs than at a first look."""

    def locate(self, positions, draw):
        return self._parent.locate(positions + 5 * draw.seed, draw)


def test_samples_that_were_not_foreseen_come_from_the_shards_or_are_an_error(hundred):
    view = shardkit.Dataset(Drifting(hundred.locator, np.arange(10)))
    assert_same(Loader(view, 4, seed=1, io=RESIDENT), Loader(view, 4, seed=1))
    CpuUploader(loader := Loader(view, 4, seed=1, io=RESIDENT))
    with pytest.raises(shardkit.LoaderError, match="other samples in each epoch"):
        list(loader)


def test_pieces_at_which_the_kernel_gives_up_are_copied_plainly(varied, monkeypatch):
    def giving_up(data, pieces, out, starts):
        return bytearray([WRONG_CHECKSUM]) * len(pieces)

    monkeypatch.setattr("shardkit.loader.resident.gather_from", giving_up)
    assert_as_from_shards(varied, False, monkeypatch, shuffle=True)


@on_either
def test_what_cannot_fit_is_refused_unread_and_the_advice_works(tmp_path, monkeypatch, uploaded):
    def loader_of(dataset, io=RESIDENT, **options):
        loader = Loader(dataset, 8, io=io, **options)
        if uploaded:
            CpuUploader(loader)
        return loader

    dataset = shardkit.open(write_numbered(tmp_path, [100], width=1000))
    monkeypatch.setattr(f"shardkit.{'torch.cuda' if uploaded else 'loader.resident'}.available_memory", lambda: 500_000)
    room = r"500\.?0* kB that the device has free" if uploaded else r"400\.?0* kB of memory"
    with monkeypatch.context() as patch, pytest.raises(UsageError, match=f"cannot be resident.* more than the {room}"):
        patch.delattr("shardkit.read.locator.ShardSet.reader")
        list(loader_of(dataset))
    assert positions(loader_of(dataset, IOOptions())) == list(range(100))
    assert positions(loader_of(dataset, fields=["label"])) == list(range(100))
    assert positions(loader_of(dataset.select([*range(30)] * 5))) == list(range(150))


def test_the_ranks_of_a_host_share_its_memory(hundred, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(2**40))
    with pytest.raises(UsageError, match="cannot be resident"):
        list(Loader(hundred, 8, io=RESIDENT))


@pytest.mark.parametrize("uploaded", [False, True])
def test_every_tensor_arrives_on_the_device(varied, uploaded):
    loader = Loader(varied, 5, device="meta", io=RESIDENT)
    if uploaded:
        CpuUploader(loader, "meta")
    batches = list(loader)
    assert devices(batches) == {torch.device("meta")} and forms(batches) == forms(Loader(varied, 5))


@needs_gpu
@pytest.mark.parametrize("options", OPTIONS)
def test_cuda_batches_are_the_same(varied, options):
    plain, loader = (
        Loader(varied, **{"batch_size": 5, **options}, device="cuda", io=io) for io in (IOOptions(), RESIDENT)
    )
    for _ in range(2):
        assert_same(loader, plain)


@needs_gpu
def test_cuda_holds_the_samples_once_and_until_the_loader_goes(tmp_path):
    size, before = 200 * 65_536 * 8, torch.cuda.memory_allocated()
    loader = Loader(write_numbered(tmp_path, [200], width=65_536), 4, shuffle=True, device="cuda", io=RESIDENT)
    for _ in range(2):
        for batch in loader:
            assert_numbered(batch)
            assert size <= torch.cuda.memory_allocated() - before < 1.1 * size
    del loader, batch
    assert torch.cuda.memory_allocated() - before < 0.1 * size


def test_a_batch_transform_knows_the_roles_of_fields_on_the_device(tmp_path, monkeypatch):
    samples = [{"image": np.full((8, 8, 3), n, np.uint8), "mask": np.full((8, 8), n, np.uint8)} for n in range(5)]
    dataset = converted(tmp_path / "out", samples, image="image", axes="hwc")
    assert set(assert_as_from_shards(dataset, True, monkeypatch, batch_transform=CutMix())) == {"image", "mask"}
