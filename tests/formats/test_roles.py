"""What every role must do. `rectangles` exists only here, to show that one entry in the table is enough."""

import numpy as np
import pytest
from PIL import Image

import shardkit
from shardkit.errors import BadSampleError, DataError, UsageError
from shardkit.formats.roles import ROLES, Role
from shardkit.tools.drawing import POINT_COLORS
from shardkit.torch import Loader
from shardkit.transforms import CenterCrop, Compose, RandomCrop, RandomFlip, RandomRot90, Resize
from tests.cli.running import run


def move_rectangles(rectangles, move_pairs):
    """Each is left, top, right, bottom, and stays in that order."""
    return np.sort(move_pairs(rectangles.reshape(-1, 2, 2)), axis=1).reshape(rectangles.shape)


RECTANGLES = Role("rectangles", "pairs of corners", ("rectangles",), move=move_rectangles, width=4)
BUILT_IN = list(ROLES.values())
FOLLOWERS = [role for role in (*BUILT_IN, RECTANGLES) if not (role.has_channels or role.is_per_box)]
COORDINATES = [role for role in FOLLOWERS if role.move]
CORNERS = [(10, 8, 16, 12), (12, 10, 20, 14), (14, 6, 18, 16)]


def each(roles):
    return pytest.mark.parametrize("role", roles, ids=lambda role: role.name)


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setitem(ROLES, RECTANGLES.name, RECTANGLES)


def sample_of(role, corners):
    """An image with a white rectangle, and a field of this role that marks it."""
    left, top, right, bottom = corners
    image = np.zeros((24, 32, 3), np.uint8)
    image[top:bottom, left:right] = 255
    return {"image": image, role.name: image[..., 0] // 255 if role.is_grid else np.reshape(corners, (-1, role.width))}


def converted(role, out, samples=None, **options):
    naming = {} if role.default_names else {role.name: role.name}
    samples = samples or [sample_of(role, corners) for corners in CORNERS]
    shardkit.convert(samples, out, workers=1, shards=1, shuffle=False, image="image", **naming, **options)
    return shardkit.open(out)


def row_of(batch, number, role):
    return {"image": batch["image"][number].permute(1, 2, 0), role.name: batch[role.name][number]}


def extent(grid):
    rows, columns = np.nonzero(np.asarray(grid))
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def assert_marks_the_rectangle(role, sample):
    value = np.asarray(sample[role.name])
    marked = extent(value) if role.is_grid else [*role.pairs(value).min(axis=0), *role.pairs(value).max(axis=0)]
    assert marked == extent(np.asarray(sample["image"])[..., 0] > 127)
    if role is RECTANGLES:
        assert value.tolist() == [marked]


@each(FOLLOWERS)
@pytest.mark.parametrize(
    "options",
    [{}, {"resize": 48, "crop": (40, 36)}, {"pad": 16, "format": "tfrecord"}, {"resize": (48, 16), "tile": 8}],
)
def test_it_follows_a_conversion(role, options, tmp_path):
    dataset = converted(role, tmp_path / "out", **options)
    again = tmp_path / "again"
    shardkit.convert(tmp_path / "out", again, workers=1, crop=64)
    for opened in (dataset, shardkit.open(again)):
        assert opened.fields[role.name].role == role.name and len(opened) == len(CORNERS)
        for sample in opened:
            assert_marks_the_rectangle(role, sample)


@each(FOLLOWERS)
@pytest.mark.parametrize(
    "steps",
    [[Resize(48), RandomCrop(44), RandomFlip(p=1)], [CenterCrop(40), RandomRot90(), RandomFlip(axes="hw")]],
    ids=["resized", "turned"],
)
def test_it_follows_transforms(role, steps, tmp_path):
    (batch,) = Loader(converted(role, tmp_path / "out"), 3, transform=Compose(steps), dtype="stored")
    for number, corners in enumerate(CORNERS):
        assert_marks_the_rectangle(role, row_of(batch, number, role))
        assert_marks_the_rectangle(role, Compose(steps)(sample_of(role, corners), np.random.default_rng(number)))


@each(FOLLOWERS)
def test_it_follows_patches(role, tmp_path):
    patches = converted(role, tmp_path / "out").patches((20, 24), per_sample=4)
    (batch,) = Loader(patches, 12, dtype="stored")
    assert batch["patch_start"].any(axis=0).all()
    for number, patch in enumerate(patches):
        assert_marks_the_rectangle(role, patch)
        assert_marks_the_rectangle(role, row_of(batch, number, role))


@each(FOLLOWERS)
def test_the_tools_know_it(role, tmp_path):
    out, file = tmp_path / "out", tmp_path / "sheet.png"
    converted(role, out)
    assert run("verify", out).status == 0
    assert f"role {role.name}" in run("info", out).out
    shown = run("preview", out, "-o", file, "--json").json()["datasets"][0]["shown"]
    with Image.open(file) as sheet:
        drawn = np.asarray(sheet.crop(shown[0]["panels"][-1]["box"])).astype(int)
    assert np.ptp(drawn, axis=-1).any(), "the image is black and white, so any colour was drawn over it"
    assert role.is_grid or (drawn == POINT_COLORS[0]).all(axis=-1).any()


@each(COORDINATES)
def test_move_keeps_the_shape_and_moves_every_pair(role):
    items = np.arange(3.0 * role.width).reshape(3, role.width)
    for values in (items, items.reshape(-1), items[None], items[:0]):
        moved = role.move(values.copy(), lambda pairs: pairs * 2 + (1, 100))
        assert moved.shape == values.shape
        np.testing.assert_array_equal(role.pairs(moved), values.reshape(-1, 2) * 2 + (1, 100))


@each(COORDINATES)
def test_only_items_with_sides_swap_in_a_mirror(role):
    sample = sample_of(role, CORNERS[0]) | {role.name: np.arange(2.0 * role.width).reshape(2, -1)}
    plain, paired = (RandomFlip(p=1, pairs=pairs)(sample, np.random.default_rng(0)) for pairs in ([], [(0, 1)]))
    np.testing.assert_array_equal(paired[role.name], plain[role.name][::-1] if role.has_sides else plain[role.name])


@each(COORDINATES)
def test_items_of_another_width_are_refused(role, tmp_path):
    sample = sample_of(role, CORNERS[0]) | {role.name: np.zeros((2, role.width + 1))}
    with pytest.raises(BadSampleError, match=rf"{role.holds}, of shape \(K, {role.width}\)"):
        converted(role, tmp_path / "out", [sample])
    with pytest.raises(UsageError, match=role.holds):
        RandomFlip(p=1)(sample, np.random.default_rng(0))


def test_a_reader_that_lacks_a_role_refuses_the_dataset(tmp_path, monkeypatch):
    converted(RECTANGLES, tmp_path / "out")
    monkeypatch.delitem(ROLES, RECTANGLES.name)
    with pytest.raises(DataError, match="impossible role"):
        shardkit.open(tmp_path / "out")


@each(BUILT_IN)
def test_the_command_line_has_its_option(role):
    assert f"{role.flag} " in run("convert", "--help").out
