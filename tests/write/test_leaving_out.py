"""A conversion's transform sees its sample's name and row, and may leave the sample out."""

import numpy as np
import pytest

import shardkit
from shardkit.storage.local.store import LocalStore
from shardkit.transforms import Compose, RandomFlip
from shardkit.write import planner
from tests.write.folders import assert_holds, contents, convert, interrupted, write_images


def numbered(count):
    return [{"image": np.full((6, 6, 3), number, np.uint8), "number": number} for number in range(count)]


def keeping(test):
    return lambda sample: {**sample, "seen": f"{sample.name}@{sample.row}"} if test(sample.row) else None


@pytest.mark.parametrize("test", [lambda row: row % 3, lambda row: row == 37], ids=["some shards", "all but one"])
def test_samples_that_are_left_out_are_counted_and_no_fault(tmp_path, test):
    result = convert(numbered(40), tmp_path, transform=keeping(test), shards=3, shuffle=False)
    kept, dataset = list(filter(test, range(40))), shardkit.open(tmp_path)
    assert dataset.rows.tolist() == dataset.column("number").tolist() == kept
    assert list(dataset.column("seen")) == [f"{row}@{row}" for row in kept]
    assert (result.left_out, result.skipped) == (40 - len(kept), [])
    assert any(f"left out {40 - len(kept)} samples" in notice for notice in result.notices)


def test_leaving_all_out_is_explained_and_changes_nothing(tmp_path):
    convert(numbered(3), tmp_path)
    before = contents(tmp_path)
    with pytest.raises(shardkit.UsageError, match="returned None for every sample"):
        convert(numbered(40), tmp_path, transform=lambda sample: None, overwrite=True)
    assert contents(tmp_path) == before


def test_a_later_split_may_be_left_empty(tmp_path):
    write_images(tmp_path / "in/train", range(4)), write_images(tmp_path / "in/val", range(10, 12))
    result = convert(tmp_path / "in", tmp_path / "out", transform=lambda s: None if s.name[-6] == "1" else s)
    assert [(one.samples, one.left_out) for one in result.datasets] == [(4, 0), (0, 2)]
    assert len(shardkit.open(tmp_path / "out/val")) == 0


def test_statistics_are_those_of_the_samples_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(planner, "_MOST_MEASURED", 6)
    options = {"normalize": "auto", "dtype": "float32", "image": "image"}
    convert(numbered(200), tmp_path, transform=keeping(lambda row: row in (50, 150)), **options)
    np.testing.assert_allclose([sample["image"].mean() for sample in shardkit.open(tmp_path)], [-1, 1], atol=1e-5)


def test_resuming_repairing_and_threads_give_the_same_bytes(tmp_path):
    options = {"transform": keeping(lambda row: row % 2), "shards": 4}
    convert(numbered(20), tmp_path / "whole", workers=2, backend="threading", **options)
    interrupted(numbered(20), tmp_path / "out", **options)
    assert convert(numbered(20), tmp_path / "out", resume=True, **options).left_out == 10
    next((tmp_path / "out").glob("shard-00001*")).unlink()
    assert convert(numbered(20), tmp_path / "out", resume=True, **options).status == "repaired"
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


def test_an_append_leaves_out_the_same_samples(tmp_path):
    transform = keeping(lambda row: row % 2)
    convert(numbered(10), tmp_path, transform=transform)
    assert convert(numbered(10), tmp_path, transform=transform, append=True).status == "unchanged"
    convert(numbered(14), tmp_path, transform=transform, append=True)
    assert list(shardkit.open(tmp_path).column("seen")) == [f"{row}@{row}" for row in range(1, 14, 2)]


def test_a_second_folder_is_appended_and_repaired_under_its_own_rows(tmp_path):
    out, options = tmp_path / "out", {"transform": lambda s: None if s.row == 0 else s, "append": True}
    convert(write_images(tmp_path / "a", range(4)), out, **options)
    convert(write_images(tmp_path / "b", range(4, 8)), out, **options)
    next(out.glob("shard-*-v2.tar")).unlink()
    assert convert(tmp_path / "b", out, **options).status == "repaired"
    assert_holds(out, [1, 2, 3, 5, 6, 7])


def test_a_step_of_a_compose_may_leave_a_sample_out(tmp_path):
    ramp = np.arange(36, dtype=np.uint8).reshape(6, 6)
    source = [{"image": np.dstack([ramp] * 3), "seg": ramp}] * 4
    steps = Compose([RandomFlip(1.0), lambda sample, rng: sample if sample.row % 2 else None, lambda sample, _: sample])
    assert convert(source, tmp_path, transform=steps, mask="seg").left_out == 2
    sample = shardkit.open(tmp_path)[0]
    np.testing.assert_array_equal(sample["image"][..., 0], ramp[:, ::-1])
    np.testing.assert_array_equal(sample["seg"], ramp[:, ::-1])


def test_a_disk_need_not_hold_the_samples_that_are_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr(LocalStore, "free_space", lambda store: 20_000)
    with pytest.raises(shardkit.StorageError, match="need about"):
        convert(numbered(40), tmp_path, transform=dict)
    assert convert(numbered(40), tmp_path, transform=keeping(lambda row: row < 4)).samples == 4
