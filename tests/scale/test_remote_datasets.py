import itertools
from importlib import import_module

import pytest
import torch

import shardkit
from shardkit.torch import IOOptions, Loader
from tests.cli.running import run
from tests.datasets import write_numbered
from tests.loopback import be_impatient
from tests.scale.bucket import files_in
from tests.webserver import WebServer
from tests.write.folders import convert, write_images

COUNT = 512


@pytest.fixture
def numbered(bucket, tmp_path):
    return bucket.upload(write_numbered(tmp_path / "numbered", [200, 0, 56, 256], width=2000), "numbered")


def epoch(dataset, **options):
    seen = []
    for batch in Loader(dataset, 16, **options):
        assert torch.equal(batch["x"], batch["__index__"][:, None].expand_as(batch["x"]))
        seen += batch["__index__"].tolist()
    return seen


def shard_bytes(proxy):
    return sum(seen.size for seen in proxy.seen if "shard-" in seen.path)


def test_all_ranks_together_fetch_the_dataset_about_once(numbered, proxy):
    seen = [position for rank in range(4) for position in epoch(numbered, shuffle="blocks", rank=rank, world_size=4)]
    assert sorted(seen) == list(range(COUNT))
    assert 0.8 < shard_bytes(proxy) / shardkit.open(numbered).manifest.size < 1.1


def test_the_second_epoch_comes_from_the_cache(numbered, proxy, tmp_path):
    io = IOOptions(cache_dir=tmp_path / "cache")
    first = epoch(numbered, shuffle=True, io=io)
    proxy.reset()
    assert epoch(numbered, shuffle=True, io=io) == first
    assert shard_bytes(proxy) == 0


@pytest.mark.parametrize("fault", ["503", "reset", "short", "stall", "flip"])
def test_the_epoch_is_right_through_passing_faults(numbered, proxy, monkeypatch, fault):
    be_impatient(monkeypatch, stall=1 if fault == "stall" else 30)
    faults = [fault] * 2
    proxy.fault = lambda method, path: faults.pop() if faults and "shard-" in path else None
    assert epoch(numbered, shuffle="stored", io=IOOptions(timeout=16)) == list(range(COUNT))
    assert not faults


@pytest.mark.parametrize("fault", ["503", "reset", "short", "stall", "flip"])
def test_a_lasting_fault_names_the_shard(numbered, proxy, monkeypatch, fault):
    dataset = shardkit.open(numbered).select([0])
    be_impatient(monkeypatch, stall=0.1 if fault == "stall" else 30, busy=0.1)
    proxy.fault = lambda method, path: fault if "shard-" in path else None
    with pytest.raises(shardkit.ShardkitError, match=r"s3://tests/.*shard-00000\.tar"):
        epoch(dataset, io=IOOptions(timeout=30))


def test_every_command_takes_a_url(bucket, tmp_path):
    convert(write_images(tmp_path / "photos", range(8)), tmp_path / "out", shards=2)
    url = bucket.upload(tmp_path / "out", "out")
    assert run("info", url, "--json").json()["samples"] == 8
    assert run("verify", url).status == 0
    assert run("preview", url, "-o", f"{bucket.url}/sheets/sheet.png").status == 0
    assert bucket.files("sheets")["sheet.png"].startswith(b"\x89PNG")
    assert convert(tmp_path / "photos", tmp_path / "like", like=url).samples == 8
    bucket.system.rm_file(f"{url}/index.bin")
    assert run("verify", url).status == 1
    assert run("index", url).status == 0
    assert bucket.files("out") == files_in(tmp_path / "out")


@pytest.mark.parametrize("is_local", [True, False])
def test_remote_shards_are_indexed_in_place(bucket, tmp_path, is_local):
    convert([{"x": torch.full((4,), number)} for number in range(20)], tmp_path / "out", shards=3)
    url, out = bucket.upload(tmp_path / "out", "shards"), tmp_path / "index" if is_local else f"{bucket.url}/index"
    assert run("index", f"{url}/*.tar", "-o", out).status == 0
    assert epoch(out) == list(range(20))
    assert run("verify", out).status == 0


def test_no_command_shows_or_keeps_a_credential(tmp_path):
    convert(write_images(tmp_path / "photos", range(4)), tmp_path / "out", shards=2)
    password, token, shown = "hun" + "ter2", "ses" + "ame", []
    with WebServer(tmp_path) as server:
        for name, flags in itertools.product(("out", "absent"), ([], ["--json"])):
            folder = f"{server.url}/{name}".replace("://", f"://ann:{password}@")
            url, shards = (f"{folder}{end}?token={token}" for end in ("", "/shard-0000{0..1}-of-00002.tar"))
            commands = [["info", url], ["verify", url], ["preview", url, "-o", tmp_path / "sheet.png"]]
            commands += [["index", shards, "-o", tmp_path / "made" / "index"]]
            commands += [["convert", url, tmp_path / "made" / "copy", "--workers", 1, "--like", url]]
            outcomes = [run(*command, *flags) for command in commands]
            assert [outcome.status for outcome in outcomes] == [int(name == "absent")] * len(commands), outcomes
            shown += outcomes
        shown.append(run("convert", tmp_path / "photos", url))
    assert "read-only" in shown[-1].err
    text = repr((shown, files_in(tmp_path / "made")))
    assert password not in text
    assert token not in text


@pytest.mark.parametrize(("framework", "container"), [("webdataset", "tar"), ("tensorflow", "tfrecord")])
def test_the_adapters_read_s3(bucket, tmp_path, framework, container):
    adapter = import_module(f"shardkit.{framework}")
    convert([{"n": number} for number in range(10)], f"{bucket.url}/out", shards=2, format=container)
    arguments = (1,) if framework == "tensorflow" else ()
    found = [sample["n"] for sample in adapter.dataset(f"{bucket.url}/out", *arguments)]
    assert sorted(int(value[0] if arguments else value) for value in found) == list(range(10))
