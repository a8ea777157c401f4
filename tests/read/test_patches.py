import math
from itertools import islice

import numpy as np
import pytest

import shardkit
from shardkit.torch import Loader
from tests.read.windows import converted, count_reads, rows_of, window_of

FLAT = [(20, 31), (8, 6), (5, 40), (3, 2), (16, 16)]
DEEP = [(9, 12, 13), (2, 20, 3), (4, 6, 5)]
SHUFFLES = (False, True, "blocks", "stored")


def scans(sizes, seed=0):
    rng = np.random.default_rng(seed)
    return [
        {"image": rng.integers(1, 256, (*size, 3), np.uint8), "mask": rng.integers(0, 4, size, np.uint8), "label": row}
        for row, size in enumerate(sizes)
    ]


def stored(path, samples, **options):
    return converted(path, samples, image="image", axes="dhwc"[-samples[0]["image"].ndim :], **options)


@pytest.fixture(scope="module")
def tiled(tmp_path_factory):
    return stored(tmp_path_factory.mktemp("tiled"), scans(FLAT), tile=4)


def assert_cut_from(patch, wholes):
    whole, size = wholes[int(patch["patch_row"])], patch["mask"].shape
    assert (patch["patch_start"] >= 0).all()
    assert (patch["patch_start"] <= np.maximum(np.subtract(whole["mask"].shape, size), 0)).all()
    for name in ("image", "mask"):
        np.testing.assert_array_equal(patch[name], window_of(whole[name], patch["patch_start"], size))
    assert patch["label"] == whole["label"]


def places(patches):
    return [(int(patch["patch_row"]), *patch["patch_start"].tolist()) for patch in patches]


@pytest.mark.parametrize("container", ["tar", "tfrecord"])
@pytest.mark.parametrize(
    ("sizes", "size", "options"),
    [
        *((FLAT, (8, 6), options) for options in ({}, {"encode": "jpeg"}, {"encode": "png"}, {"tile": 4}, {"tile": 7})),
        *((DEEP, (4, 6, 5), options) for options in ({}, {"tile": 4}, {"tile": 32})),
    ],
)
def test_patches_equal_slices(tmp_path, container, sizes, size, options):
    dataset = stored(tmp_path, scans(sizes), format=container, **options)
    wholes = list(dataset) if options.get("encode") == "jpeg" else scans(sizes)
    random = dataset.patches(size, per_sample=4, foreground=0.5)
    assert random.column("patch_row").tolist() == np.arange(len(sizes)).repeat(4).tolist()
    for view in (random, dataset.patches(size, grid=True)):
        direct = [view[at] for at in range(len(view))]
        for found in (direct, rows_of(Loader(view, 7)), rows_of(Loader(view, 7, transform=lambda sample, rng: sample))):
            assert places(found) == places(direct)
            for patch in found:
                assert patch["mask"].shape == size
                assert_cut_from(patch, wholes)


@pytest.mark.parametrize("sizes", [FLAT, DEEP])
def test_the_grid_covers_each_sample_with_the_fewest_patches(tmp_path, sizes):
    samples = scans(sizes)
    grid = stored(tmp_path, samples, tile=4).patches(5, grid=True)
    assert len(grid) == sum(math.prod(math.ceil(side / 5) for side in size) for size in sizes)
    rebuilt = [np.zeros_like(sample["image"]) for sample in samples]
    for patch in grid:
        target = rebuilt[patch["patch_row"]][tuple(slice(at, at + 5) for at in patch["patch_start"])]
        target[...] = patch["image"][tuple(map(slice, target.shape))]
    for found, sample in zip(rebuilt, samples, strict=True):
        np.testing.assert_array_equal(found, sample["image"])


def test_select_and_concat_above_and_below(tiled, tmp_path):
    other = stored(tmp_path, scans(FLAT, seed=1), format="tfrecord", encode="png")
    wholes = {**dict(enumerate(scans(FLAT))), 2: scans(FLAT, seed=1)[2]}
    options = {"per_sample": 2, "foreground": 0.5}
    below = shardkit.concat([tiled.select([4, 0]), other.select([2])]).patches(6, **options)
    above = shardkit.concat(
        [tiled.patches(6, **options).select(rows=[4, 0]), other.patches(6, **options).select([4, 5])]
    )
    for view in (below, above):
        assert view.rows.tolist() == [4, 4, 0, 0, 2, 2]
        assert places(view.select([5, 1])) == places([view[5], view[1]])
        for patch in [*view, *rows_of(Loader(view, 4, shuffle=True))]:
            assert_cut_from(patch, wholes)


def test_random_patches_are_uniform_over_every_corner(tiled):
    corners = tiled.select([4]).patches((13, 14), per_sample=6000).column("patch_start")
    counts = np.bincount(corners[:, 0] * 3 + corners[:, 1])
    assert len(counts) == 12
    assert 420 < counts.min() <= counts.max() < 580


@pytest.mark.parametrize("size", [(60, 70), (30, 40, 50)])
def test_a_share_of_the_patches_is_centred_on_the_foreground(tmp_path, size):
    samples, spots = scans([size, size]), [(11, 23, 37)[-len(size) :], (17, 9, 5)[-len(size) :]]
    for sample in samples:
        sample["mask"][...] = 0
    for spot in spots:
        samples[0]["mask"][spot] = 2
    dataset = stored(tmp_path, samples)
    for share in (0, 0.3, 1):
        centres = dataset.patches(5, per_sample=1000, foreground=share).column("patch_start") + 2
        for spot in spots:
            hits = (centres == spot).all(axis=1)
            assert hits[:1000].mean() == pytest.approx(share / 2, abs=0.05)
            assert hits[1000:].mean() < 0.01
    assert all(
        patch["mask"][(2,) * len(size)] == 2 for patch in dataset.select([0]).patches(5, per_sample=9, foreground=1)
    )


@pytest.mark.parametrize("dtype", ["float32", "float16", "int64", "uint8"])
@pytest.mark.parametrize(("sizes", "shape"), [(FLAT, (-1, 2)), (FLAT, (-1,)), (DEEP, (-1, 2))])
def test_points_count_from_the_corner_of_their_patch(tmp_path, dtype, sizes, shape):
    points = [np.arange(2 * (row + 2) % 8).astype(dtype).reshape(shape) for row in range(len(sizes))]
    samples = [{**sample, "marks": marks} for sample, marks in zip(scans(sizes), points, strict=True)]
    view = stored(tmp_path, samples, points="marks").patches(3, per_sample=3)
    assert view[0]["marks"].dtype == view.fields["marks"].dtype
    for patch in [*view, *rows_of(Loader(view, 4))]:
        own = points[patch["patch_row"]]
        expected = own.reshape(-1, 2).astype(float) - patch["patch_start"][[-1, -2]]
        np.testing.assert_array_equal(patch["marks"][: len(own)].reshape(-1, 2), expected)
        assert not patch["marks"][len(own) :].any()


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_patches_differ_each_epoch_and_are_the_same_on_any_ranks_and_after_resuming(tiled, shuffle):
    def loader(**options):
        return Loader(tiled.patches(4, per_sample=3, foreground=0.4), 2, shuffle=shuffle, seed=3, **options)

    unbroken, broken, resumed, wholes = loader(), loader(), loader(), scans(FLAT)
    epochs = [places(rows_of(unbroken)) for _ in range(3)]
    assert len({tuple(sorted(epoch)) for epoch in epochs}) == 3

    broken.set_epoch(1)
    begun = places(rows_of(islice(broken, 3)))
    resumed.load_state_dict(broken.state_dict())
    assert [begun + places(rows_of(resumed)), places(rows_of(resumed))] == epochs[1:]

    ranks = [loader(rank=rank, world_size=4) for rank in range(4)]
    for rank in ranks:
        rank.load_state_dict(broken.state_dict())
    rest = [patch for rank in ranks for patch in rows_of(rank)]
    assert sorted(begun + places(rest)) == sorted(epochs[1])
    for patch in rest:
        assert_cut_from(patch, wholes)


@pytest.mark.parametrize("container", ["tar", "tfrecord"])
@pytest.mark.parametrize("size", [(64, 72), (32, 40, 24)])
def test_a_tiled_patch_reads_only_its_own_tiles(tmp_path, monkeypatch, container, size):
    view = stored(tmp_path, scans([size]), tile=8, format=container, shards=1).patches(8, per_sample=20)
    reads, total = count_reads(monkeypatch), 0
    for at in range(len(view)):
        tiles = 2 ** np.count_nonzero(view[at]["patch_start"] % 8)
        assert reads == [tiles * 8 ** len(size) * channels for channels in (3, 1)]
        total += reads[0]
        reads.clear()
    list(Loader(view, 6, fields=["image"]))
    assert sum(reads) == total


def test_deferred_normalisation_applies_to_patches(tmp_path):
    samples = scans(DEEP)
    view = stored(tmp_path, samples, tile=4, normalize="0.5:0.25", dtype="uint8").patches(4, per_sample=2)
    for patch in rows_of(Loader(view, 4)):
        pixels = window_of(samples[patch["patch_row"]]["image"], patch["patch_start"], (4, 4, 4))
        np.testing.assert_allclose(patch["image"], (pixels / 255 - 0.5) / 0.25, atol=1e-5)


def test_a_sample_without_a_mask_gives_patches_without_one(tmp_path):
    samples = scans(FLAT[:2])
    del samples[1]["mask"]
    view = stored(tmp_path, samples, tile=4).patches(4, per_sample=2, foreground=1)
    assert [patch["mask"] is None for patch in view] == [False, False, True, True]
    (batch,) = Loader(view, 4)
    assert batch["mask_present"].tolist() == [True, True, False, False]
    assert not batch["mask"][2:].any()


def test_wrong_requests_are_refused(tiled, tmp_path):
    unmasked = stored(tmp_path, [{"image": sample["image"]} for sample in scans(FLAT)])
    for make, message in [
        (lambda: tiled.patches(0), "size"),
        (lambda: tiled.patches("4x4"), "size"),
        (lambda: tiled.patches((4, 4, 4)), "needs 2 sizes"),
        (lambda: tiled.patches(4, per_sample=0), "per_sample"),
        (lambda: tiled.patches(4, foreground=1.5), "from 0 to 1"),
        (lambda: tiled.patches(4, foreground="half"), "from 0 to 1"),
        (lambda: tiled.patches(4, grid=True, per_sample=2), "takes neither"),
        (lambda: tiled.patches(4).patches(2), "cut again"),
        (lambda: unmasked.patches(4, foreground=0.5), "needs a mask"),
    ]:
        with pytest.raises(shardkit.UsageError, match=message):
            make()
