import multiprocessing
import pickle
import random
import traceback

import pytest
import torch

import shardkit
from shardkit.storage import open_store
from shardkit.torch import IOOptions, Loader
from tests.datasets import write_numbered
from tests.loopback import be_impatient
from tests.webserver import WebServer


@pytest.fixture
def server(tmp_path):
    write_numbered(tmp_path / "a set", [70, 1, 0, 49], width=4000)
    with WebServer(tmp_path) as running:
        running.dataset = f"{running.url}/a%20set"
        yield running


def epoch(dataset, batch_size=8, **options):
    """The positions of an epoch, whose values must be right."""
    seen = []
    for batch in Loader(dataset, batch_size, **options):
        assert torch.equal(batch["x"], batch["__index__"][:, None].expand_as(batch["x"]))
        seen += batch["__index__"].tolist()
    return seen


def on_shards(choose):
    return lambda path: choose() if "shard-" in path else None


@pytest.mark.parametrize("shuffle", [False, True, "blocks", "stored"])
def test_a_url_gives_the_batches_of_its_folder(server, shuffle):
    assert epoch(server.dataset, shuffle=shuffle) == epoch(server.folder / "a set", shuffle=shuffle)


def test_a_remote_dataset_survives_pickling_and_forking(server):
    dataset = pickle.loads(pickle.dumps(shardkit.open(server.dataset)))
    assert dataset[70]["x"][-1] == 70
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    child = context.Process(target=lambda: results.put(int(dataset[99]["x"][0])))
    child.start()
    child.join(30)
    assert child.exitcode == 0
    assert results.get() == 99


def test_ranks_together_fetch_the_dataset_once_in_long_runs(server):
    write_numbered(server.folder / "large", [1500, 1500, 1120], width=250)
    size = shardkit.open(server.folder / "large").manifest.size
    seen = [epoch(f"{server.url}/large", 32, shuffle="blocks", rank=rank, world_size=3) for rank in range(3)]
    assert sorted(position for own in seen for position in own) == list(range(4120))
    assert server.shard_bytes() < 1.1 * size
    assert len(server.sent) < 4120 / 10


@pytest.mark.parametrize("shuffle", ["blocks", "stored"])
def test_runs_that_find_no_room_in_memory_are_fetched_whole_once_there_is(server, shuffle, monkeypatch):
    monkeypatch.setattr("shardkit.loader.order._WINDOW_BYTES", 1_000_000)
    monkeypatch.setattr("shardkit.loader.pipeline._BYTES_PLANNED_AT_ONCE", 0)
    monkeypatch.setattr("shardkit.storage.remote.reader._LONGEST_KEPT_BACK", 100_000)
    monkeypatch.setattr("shardkit.loader.order._STORED_AHEAD_BYTES", 1_000_000)
    write_numbered(server.folder / "large", [1500, 1500, 1120], width=250)
    size, io = shardkit.open(server.folder / "large").manifest.size, IOOptions(memory="2.5MB", threads=1)
    assert sorted(epoch(f"{server.url}/large", 32, shuffle=shuffle, io=io)) == list(range(4120))
    assert server.shard_bytes() < 1.1 * size
    assert len(server.sent) < 4120 / 10


def test_a_large_index_is_fetched_only_where_it_is_used(server, monkeypatch):
    monkeypatch.setattr("shardkit.storage.ranges._LARGEST_FETCHED_WHOLE", 0)
    monkeypatch.setattr("shardkit.formats.index.pages._CHECKED_AT_ONCE", 1)
    write_numbered(server.folder / "many", [20_000], width=1)
    assert shardkit.open(f"{server.url}/many")[12_345]["x"] == 12_345
    fetched = sum(size for path, size in server.sent if "index" in path)
    assert fetched < (server.folder / "many" / "index.bin").stat().st_size / 4


def test_reading_in_runs_never_looks_up_positions_in_the_index(server, monkeypatch):
    dataset, columns = shardkit.open(server.dataset), set()
    take = dataset.index.take
    monkeypatch.setattr(dataset.index, "take", lambda name, rows: columns.add(name) or take(name, rows))
    assert sorted(epoch(dataset, shuffle="blocks")) == list(range(120))
    assert "position" in columns
    assert "record" not in columns


@pytest.mark.parametrize("shuffle", [True, "blocks"])
def test_passing_faults_leave_the_epoch_right(server, shuffle, monkeypatch):
    be_impatient(monkeypatch, stall=0.5, attempts=12)
    faults, chance = ["503", "reset", "short", "stall", "flip", "shift"], random.Random(0)
    server.fault = on_shards(lambda: faults.pop(chance.randrange(len(faults))) if faults else None)
    assert sorted(epoch(server.dataset, 30, shuffle=shuffle, io=IOOptions(timeout=60))) == list(range(120))
    assert len(faults) < 4


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("503", "answered 503"),
        ("403", "credentials"),
        ("reset", "Check the connection"),
        ("short", "Check the connection"),
        ("stall", "did not answer in time"),
        ("flip", r"sample 's\d+' is damaged"),
        ("shift", "another range"),
        ("whole", "ignores Range"),
    ],
)
def test_a_lasting_fault_is_named_with_no_credential(server, fault, cause, monkeypatch):
    server.fault = on_shards(lambda: fault)
    url = server.dataset.replace("://", "://ann:" + "hun" + "ter2@") + "?token=" + "ses" + "ame"
    dataset = shardkit.open(url)
    be_impatient(monkeypatch, stall=0.1 if fault == "stall" else 30, busy=0.1)
    with pytest.raises(shardkit.ShardkitError, match=rf"shard-0000\d\.tar.*{cause}") as raised:
        epoch(dataset, shuffle=True, io=IOOptions(timeout=60))
    shown = "".join(traceback.format_exception(raised.value))
    assert "hunter2" not in shown
    assert "sesame" not in shown
    assert all(path.endswith("?token=sesame") for path, _ in server.sent)


def test_a_missing_or_cut_remote_shard_is_named(server):
    shard = server.folder / "a set" / "shard-00003.tar"
    shard.write_bytes(shard.read_bytes()[:100_000])
    with pytest.raises(shardkit.DamagedError, match=r"shard-00003\.tar: the file has 100,000 bytes"):
        epoch(server.dataset)
    shard.unlink()
    with pytest.raises(shardkit.StorageError, match=r"shard-00003\.tar.*does not exist"):
        epoch(server.dataset)


def test_wrong_urls_get_one_message(server):
    with pytest.raises(shardkit.DataError, match="no dataset here"):
        shardkit.open(f"{server.url}/nothing")
    with pytest.raises(shardkit.UsageError, match="fsspec cannot reach it"):
        shardkit.open("nonsense://bucket/data")
    with pytest.raises(shardkit.UsageError, match="read-only"), open_store(server.url).publish("file"):
        pass


def test_a_backend_that_is_not_asynchronous_publishes_whole_or_not_at_all(tmp_path):
    store = open_store(f"memory://{tmp_path.name}/out")
    with pytest.raises(KeyError), store.publish("lost") as file:
        file.write(b"half")
        raise KeyError
    with store.child("inner").publish("kept") as file:
        file.write(b"0123456789")
        assert store.entries() in ({}, {"inner": None})
        assert store.child("inner").size("kept") is None
    assert store.entries() == {"inner": None}
    with store.child("inner").open("kept") as file:
        file.seek(-4, 2)
        assert file.read() == b"6789"
    store.child("inner").delete("kept")
    assert store.child("inner").entries() == {}


def test_an_open_reader_survives_any_number_of_appends_but_not_an_overwrite(server, monkeypatch):
    monkeypatch.setattr("shardkit.storage.ranges._LARGEST_FETCHED_WHOLE", 0)
    monkeypatch.setattr("shardkit.formats.index.pages._CHECKED_AT_ONCE", 1)
    source, out = [{"text": f"{number:0240}"} for number in range(606)], server.folder / "growing"
    shardkit.convert(source[:600], out, workers=1)
    reader, untouched, counts = shardkit.open(f"{server.url}/growing"), shardkit.open(f"{server.url}/growing"), [600]
    for appends, position in ((1, 0), (2, 200), (3, 400)):
        for _ in range(appends):
            counts.append(counts[-1] + 1)
            shardkit.convert(source[: counts[-1]], out, append=True, workers=1)
        assert reader[position] == source[position]
    assert not (out / "index.bin").exists()
    assert list(reader) == list(pickle.loads(pickle.dumps(reader))) == source[:600]
    shardkit.convert(source[::-1], out, overwrite=True, workers=1)
    with pytest.raises(shardkit.DataError, match="replaced after it was opened"):
        untouched[300]
