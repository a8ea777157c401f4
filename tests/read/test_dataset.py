import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import shardkit


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Twelve images of two classes and one that is cut short, with their pixels by name."""
    folder, pixels, rng = tmp_path_factory.mktemp("photos"), {}, np.random.default_rng(0)
    for number in range(13):
        name = f"{'cat' if number < 9 else 'dog'}/{number}.png"
        (folder / name).parent.mkdir(exist_ok=True)
        pixels[name] = rng.integers(0, 20 * number + 15, (10, 12, 3), dtype=np.uint8)
        Image.fromarray(pixels[name]).save(folder / name)
    (folder / "cat/4.png").write_bytes((folder / "cat/4.png").read_bytes()[:90])
    del pixels["cat/4.png"]
    return folder, pixels


@pytest.fixture(scope="module", params=["tar", "tfrecord"])
def dataset(request, photos, tmp_path_factory):
    out = tmp_path_factory.mktemp("out")
    shardkit.convert(photos[0], out, format=request.param, shards=3, on_error="skip", workers=1)
    return shardkit.open(out)


def test_samples_come_in_source_order(dataset, photos):
    assert dataset.names == list(photos[1])
    assert dataset.rows.tolist() == [0, 1, 2, 3, 5, 6, 7, 8, 9, 10, 11, 12]
    assert dataset.classes == ["cat", "dog"]
    for position, (sample, pixels) in enumerate(zip(dataset, photos[1].values(), strict=True)):
        assert np.array_equal(sample["image"], pixels)
        assert np.array_equal(dataset[position - 12]["image"], pixels)
        assert sample["image"].flags.writeable
        assert sample["label"] == (position >= 8)
    with pytest.raises(IndexError, match="12 samples"):
        dataset[12]


def test_columns(dataset, photos):
    assert dataset.column("label").tolist() == [0] * 8 + [1] * 4
    assert dataset.column("original_size").tolist() == [[10, 12]] * 12
    assert np.array_equal(dataset.column("image"), np.stack(list(photos[1].values())))
    assert dataset.class_weights().tolist() == [0.75, 1.5]
    assert dataset.select([0, 1]).class_weights().tolist() == [0.5, 0]
    with pytest.raises(shardkit.UsageError, match="image, label"):
        dataset.column("labels")


@pytest.mark.parametrize("options", [{}, {"normalize": "imagenet"}, {"normalize": "imagenet", "encode": "png"}])
def test_a_subsets_statistics_are_exact_and_need_no_shard(photos, tmp_path, options):
    shardkit.convert(photos[0], tmp_path, on_error="skip", workers=1, **options)
    for shard in tmp_path.glob("*.tar"):
        shard.unlink()
    fold = shardkit.open(tmp_path).select([11, 2, 5])
    expected = np.stack([photos[1][name] for name in fold.names]) / 255
    np.testing.assert_allclose(fold.stats(), [expected.mean(axis=(0, 1, 2)), expected.std(axis=(0, 1, 2))], rtol=1e-12)


def test_select_keeps_the_order_given(dataset):
    assert dataset.select([-1, 0, 0]).names == ["dog/12.png", "cat/0.png", "cat/0.png"]
    assert dataset.select(rows=[9, 5]).names == ["dog/9.png", "cat/5.png"]
    assert dataset.select(names=["dog/10.png", "cat/1.png"]).rows.tolist() == [10, 1]
    assert dataset.select(dataset.column("label") == 1).select(slice(1, 3)).rows.tolist() == [10, 11]
    assert len(dataset.select([])) == len(dataset.select([]).column("label")) == len(list(dataset.select([]))) == 0


def test_select_warns_of_skipped_samples_and_refuses_unknown_ones(dataset):
    with pytest.warns(UserWarning, match="cat/4.png"):
        assert dataset.select(names=["cat/4.png", "cat/5.png"]).names == ["cat/5.png"]
    with pytest.warns(UserWarning, match="skipped them: 4"):
        assert dataset.select(rows=[3, 4]).names == ["cat/3.png"]
    for wrong in ({"names": ["cat/5"]}, {"rows": [13]}, {"positions": [0.5]}, {"positions": [True, False]}, {}):
        with pytest.raises(shardkit.UsageError):
            dataset.select(**wrong)


def test_concat_joins_datasets_stored_in_different_ways(dataset, photos, tmp_path):
    shardkit.convert(photos[0], tmp_path, encode="png", on_error="skip", workers=1)
    joined = shardkit.concat([dataset.select([3, 9]), dataset.select([]), tmp_path]).select([5, 1, 13, 0])
    assert joined.names == ["cat/3.png", "dog/10.png", "dog/12.png", "cat/3.png"]
    assert joined.column("label").tolist() == [0, 1, 1, 0]
    expected = np.stack([photos[1][name] for name in joined.names])
    assert np.array_equal(joined.column("image"), expected)
    np.testing.assert_allclose(joined.stats()[1], (expected / 255).std(axis=(0, 1, 2)))
    with pytest.raises(shardkit.UsageError, match="Several of the joined datasets"):
        joined.select(rows=[3])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"classes": ["dog", "cat"]}, "classes"),
        ({"normalize": "imagenet", "dtype": "uint8"}, "normalisations"),
        ({"dtype": "float32"}, "types"),
        ({"fields": "image"}, "fields"),
    ],
)
def test_concat_refuses_datasets_whose_values_mean_different_things(dataset, photos, tmp_path, options, cause):
    shardkit.convert(photos[0], tmp_path, on_error="skip", workers=1, **options)
    with pytest.raises(shardkit.UsageError, match=cause):
        shardkit.concat([dataset, tmp_path])


def test_concat_joins_short_and_long_text(tmp_path):
    texts = [["a", "b"], ["c" * 5000, "d" * 5000]]
    for number, some in enumerate(texts):
        shardkit.convert([{"caption": text} for text in some], tmp_path / str(number), workers=1)
    joined = shardkit.concat([tmp_path / "0", tmp_path / "1"])
    assert joined.select([3, 0, 2, 1]).column("caption").tolist() == ["d" * 5000, "a", "c" * 5000, "b"]


def test_absent_values_never_pass_as_zeros(tmp_path):
    full = {"count": 3, "score": 0.5, "note": "x", "vector": np.arange(3)}
    shardkit.convert([full, dict.fromkeys(full)], tmp_path, workers=1)
    dataset = shardkit.open(tmp_path)
    assert dataset[1] == dict.fromkeys(full)
    assert dataset.column("count").tolist() == [3, None]
    assert np.array_equal(dataset.column("score"), [0.5, np.nan], equal_nan=True)
    assert dataset.column("note").tolist() == ["x", None]
    assert dataset.column("vector")[1] is None


def test_views_pickle_and_datasets_can_be_moved(dataset, tmp_path):
    view = shardkit.concat([dataset, dataset]).select([13, 2])
    assert view.names == pickle.loads(pickle.dumps(view)).names == ["cat/1.png", "cat/2.png"]
    shutil.copytree(dataset.path, tmp_path / "copy")
    assert np.array_equal(shardkit.open(tmp_path / "copy")[7]["image"], dataset[7]["image"])


def test_a_plain_dataloader_takes_a_dataset(dataset):
    from torch.utils.data import DataLoader

    batches = list(DataLoader(dataset, batch_size=5, num_workers=2))
    assert np.array_equal(np.concatenate([batch["image"] for batch in batches]), dataset.column("image"))


def test_reading_needs_no_torch(dataset):
    code = "import shardkit, sys; print(shardkit.open(sys.argv[1])[11]['label'], 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, dataset.path], text=True) == "1 False\n"


def test_open_says_what_it_found_instead(tmp_path):
    with pytest.raises(shardkit.DataError, match="missing or empty"):
        shardkit.open(tmp_path / "nowhere")
    shardkit.convert([{"x": 1}], tmp_path / "train", workers=1)
    with pytest.raises(shardkit.DataError, match=r"one dataset per split.*train"):
        shardkit.open(tmp_path)
    with pytest.raises(shardkit.DataError, match="this is a file"):
        shardkit.open(tmp_path / "train" / "manifest.json")
