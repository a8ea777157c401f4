"""A Writer that fails, is interrupted, is killed or is forgotten leaves OUT as it was. And several ranks."""

import gc
import os
import signal
import subprocess
import sys
import threading

import pytest

import shardkit
from shardkit import DataError
from tests.write.folders import contents, convert
from tests.write.test_writer import made, write

MODES = pytest.mark.parametrize("mode", [{}, {"overwrite": True}, {"append": True}], ids=["new", "overwrite", "append"])
SCRIPT = """
import os, sys, numpy as np, shardkit
out, rank, end = sys.argv[1], int(sys.argv[2]), sys.argv[3]
writer = shardkit.Writer(out, shard_size="10kB", workers=2, classes=["a", "b"], append=True)
for number in range(rank, 120, 2):
    writer.add({"x": np.full(4, number), "label": "ab"[rank]}, name=str(number))
exec(end)
"""


def start(out, rank, end):
    return subprocess.Popen([sys.executable, "-c", SCRIPT, out, str(rank), end], stderr=subprocess.PIPE, text=True)


def prepared(tmp_path, mode):
    if mode:
        write(made(3), tmp_path / "out")
    return contents(tmp_path)


@MODES
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_leaves_out_as_it_was(tmp_path, mode, error):
    def failing():
        yield from made(60)
        assert len(list(tmp_path.glob("out/shard-*"))) > 2
        raise error

    before = prepared(tmp_path, mode)
    with pytest.raises(error):
        convert(failing(), tmp_path / "out", workers=2, shard_size="10kB", **mode)
    assert contents(tmp_path) == before
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("shardkit-writer")]


@MODES
@pytest.mark.parametrize("is_after", [False, True])
def test_an_interrupt_at_the_commit_leaves_the_old_dataset_or_the_new(tmp_path, mode, is_after, monkeypatch):
    def interrupt(temporary, final, replace=os.replace):
        if is_after or not final.endswith("manifest.json"):
            replace(temporary, final)
        if final.endswith("manifest.json"):
            raise KeyboardInterrupt

    before = prepared(tmp_path, mode)
    monkeypatch.setattr(os, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        write(made(5), tmp_path / "out", **mode)
    if is_after:
        assert len(list(shardkit.open(tmp_path / "out"))) == (8 if "append" in mode else 5)
    else:
        assert contents(tmp_path) == before


@pytest.mark.parametrize("workers", [1, 2])
def test_an_error_from_behind_ends_the_writer_though_it_is_swallowed(tmp_path, workers):
    def transform(sample):
        return 1 / 0 if sample.row == 30 else sample

    writer = shardkit.Writer(tmp_path / "out", transform=transform, workers=workers)
    with pytest.raises(DataError, match="sample 30: transform= raised"), writer:
        for sample in made(300):
            try:
                writer.add(sample)
            except DataError:
                continue
    assert not contents(tmp_path)


def test_a_writer_that_is_dropped_says_so_and_frees_out(tmp_path, caplog):
    writer = shardkit.Writer(tmp_path / "out", workers=2, shard_size="10kB")
    for sample in made(40):
        writer.add(sample)
    with pytest.raises(shardkit.StorageError, match="another conversion is running"):
        shardkit.Writer(tmp_path / "out")
    del writer
    gc.collect()
    assert "never closed" in caplog.text
    assert not contents(tmp_path)


def test_a_closed_writer_takes_no_more(tmp_path):
    with shardkit.Writer(tmp_path) as writer:
        writer.add({"x": 1})
        result = writer.close()
    assert writer.close() is result
    with pytest.raises(shardkit.UsageError, match="is closed"):
        writer.add({"x": 2})


def test_two_ranks_write_parts_that_are_read_as_one_and_survive_a_kill(tmp_path):
    parts = [tmp_path / "0", tmp_path / "1"]
    for rank in [start(part, rank, "writer.close()") for rank, part in enumerate(parts)]:
        assert (rank.communicate()[1], rank.returncode) == ("", 0)
    before = contents(tmp_path)

    killed, forgetful = start(parts[0], 0, "os.kill(os.getpid(), 9)"), start(parts[1], 1, "")
    assert "never closed" in forgetful.communicate()[1]
    assert (killed.communicate()[1], killed.returncode) == ("", -signal.SIGKILL)
    assert list(parts[0].glob("shard-*-v2.tar"))
    whole = shardkit.concat(parts)
    assert [sample["x"][0] for sample in whole] == [*range(0, 120, 2), *range(1, 120, 2)] == list(map(int, whole.names))
    assert whole.column("label").tolist() == [0] * 60 + [1] * 60

    with pytest.raises(DataError, match="a finished dataset is here"):
        convert(made(3), parts[0])
    assert contents(tmp_path) == before
