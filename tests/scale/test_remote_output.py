import json
import os
import subprocess
import threading

import fsspec
import numpy as np
import pytest

import shardkit
from shardkit.storage import open_store
from shardkit.storage.remote import lease, uploads
from tests.cli.running import command, run_process
from tests.loopback import be_impatient
from tests.scale.bucket import BUCKET, files_in
from tests.scale.seaweed import READ_ONLY_KEY, SECRET
from tests.write.folders import assert_holds, convert, write_images


@pytest.fixture
def photos(tmp_path):
    return write_images(tmp_path / "photos", range(12))


@pytest.fixture
def quick_lease(monkeypatch):
    monkeypatch.setattr(lease, "_RENEWAL_SECONDS", 0.2)


def test_writing_appending_repairing_and_overwriting_match_a_local_folder(bucket, photos, tmp_path):
    url, local = f"{bucket.url}/out", tmp_path / "out"

    def both(status, **options):
        assert [convert(photos, out, **options).status for out in (local, url)] == [status] * 2
        assert bucket.files("out") == files_in(local)

    both("written", shards=2)
    both("unchanged", shards=2)
    (local / "shard-00001-of-00002.tar").unlink()
    bucket.system.rm_file(f"{url}/shard-00001-of-00002.tar")
    both("repaired", shards=2)
    write_images(photos, range(12, 15))
    both("appended", append=True)
    assert_holds(url, range(15))
    both("written", overwrite=True, split="train=0.8,val=0.2", format="tfrecord")


def test_other_data_and_a_place_in_the_source_are_refused(bucket, photos):
    url = bucket.upload(photos, "photos")
    with pytest.raises(shardkit.DataError, match="holds other data"):
        convert(photos, url, overwrite=True)
    with pytest.raises(shardkit.UsageError, match="OUT lies inside the source"):
        convert(url, f"{url}/out")
    assert bucket.files("photos") == files_in(photos)


def test_a_killed_upload_is_never_seen_and_the_rerun_keeps_finished_shards(bucket, proxy, tmp_path):
    np.save(source := tmp_path / "rows.npy", np.arange(2 * 34 << 17).reshape(68, -1))
    url, reached = f"{bucket.url}/out", threading.Event()

    def hold_the_last_part(method, path):
        if "shard-00001" in path and "partNumber=2" in path:
            reached.set()
            return "stall"
        return None

    other = f"{url}/notes.bin".removeprefix(f"s3://{BUCKET}/")
    proxy.fault = hold_the_last_part
    with subprocess.Popen(command("convert", source, url, "--shards", 2, "--workers", 1)) as process:
        reached.wait(120)
        process.kill()
    assert [name for name in bucket.files("out") if "/" not in name] == ["shard-00000-of-00002.tar"]
    assert bucket.open_uploads() == ["out/shard-00001-of-00002.tar"]
    bucket.system.call_s3("create_multipart_upload", Bucket=BUCKET, Key=other)
    with pytest.raises(shardkit.DataError, match="has not finished"):
        shardkit.open(url)
    proxy.reset()
    result = convert(source, url, shards=2)
    assert result.written == 34
    assert not any("waiting" in notice for notice in result.notices)
    convert(source, tmp_path / "out", shards=2)
    assert bucket.files("out") == files_in(tmp_path / "out")
    assert bucket.open_uploads() == ["out/notes.bin"]


@pytest.mark.parametrize("size", [0, 100, 11 << 20])
def test_a_file_is_published_whole_or_not_at_all(bucket, monkeypatch, size):
    monkeypatch.setattr(uploads, "PART_SIZE", 5 << 20)
    store, data = open_store(f"{bucket.url}/out"), os.urandom(size)
    with pytest.raises(KeyError), store.publish("lost") as file:
        file.write(data)
        raise KeyError
    with store.publish("kept") as file:
        file.write(data)
        assert bucket.files("out") == {}
    assert (bucket.files("out"), bucket.open_uploads()) == ({"kept": data}, [])


def test_a_second_conversion_is_kept_out(bucket, photos, quick_lease):
    url, refusals = f"{bucket.url}/out", []

    def start_another(sample):
        if not refusals:
            with pytest.raises(shardkit.StorageError, match="another conversion is running") as raised:
                convert(photos, url)
            refusals.append(raised.value)
        return sample

    convert(photos, url, transform=start_another)
    assert refusals
    assert_holds(url, range(12))


def test_the_lease_of_a_silent_host_is_taken_over(bucket, photos, quick_lease):
    bucket.system.pipe_file(f"{bucket.url}/out/.shardkit/lock", json.dumps({"machine": "other", "pid": 1}).encode())
    assert "waiting up to" in convert(photos, f"{bucket.url}/out").notices[0]
    assert ".shardkit/lock" not in bucket.files("out")


def test_a_conversion_that_lost_its_lease_commits_nothing(bucket, photos):
    def lose_the_lease(sample):
        bucket.system.pipe_file(f"{bucket.url}/out/.shardkit/lock", b'{"token": "other"}')
        return sample

    with pytest.raises(shardkit.StorageError, match="another conversion is running"):
        convert(photos, f"{bucket.url}/out", transform=lose_the_lease)
    assert "manifest.json" not in bucket.files("out")
    assert ".shardkit/lock" in bucket.files("out")


def test_keys_that_cannot_write_are_named_as_the_cause_and_never_shown(bucket, photos):
    convert(photos, f"{bucket.url}/done")
    env = {**os.environ, "AWS_ACCESS_KEY_ID": READ_ONLY_KEY}
    assert run_process("convert", photos, f"{bucket.url}/done", "--json", env=env).json()["status"] == "unchanged"
    refused = run_process("convert", photos, f"{bucket.url}/new", env=env)
    assert (refused.status, "Check your credentials" in refused.err) == (1, True)
    assert SECRET not in repr((refused, bucket.files("done")))


@pytest.mark.parametrize("fault", ["503", "reset", "short"])
def test_passing_faults_change_no_byte(bucket, proxy, photos, tmp_path, monkeypatch, fault):
    monkeypatch.setattr(uploads, "PART_SIZE", 5 << 20)
    np.save(source := tmp_path / "rows.npy", np.arange(6 << 17).reshape(6, -1))
    spoiled = set()

    def once_for_each_kind(method, path):
        kind = method, "partNumber" in path, "uploadId" in path, "list-type" in path
        if kind not in spoiled:
            spoiled.add(kind)
            return fault
        return None

    proxy.fault = once_for_each_kind
    for out in (f"{bucket.url}/out", tmp_path / "out"):
        convert(source, out)
    assert len(spoiled) >= 7
    assert (bucket.files("out"), bucket.open_uploads()) == (files_in(tmp_path / "out"), [])


def test_a_stalled_upload_is_sent_again(bucket, proxy, monkeypatch):
    be_impatient(monkeypatch, stall=1)
    faults = ["stall"]
    proxy.fault = lambda method, path: faults.pop() if faults else None
    with open_store(f"{bucket.url}/out").publish("file") as file:
        file.write(b"whole")
    assert (faults, bucket.files("out")) == ([], {"file": b"whole"})


def test_a_lasting_fault_is_named_and_the_rerun_resumes(bucket, proxy, photos, monkeypatch):
    be_impatient(monkeypatch, busy=0.1)
    proxy.fault = lambda method, path: "503" if method == "PUT" and "shard-00001" in path else None
    with pytest.raises(shardkit.StorageError, match=r"shard-00001-of-00002\.tar: cannot write it.*try again"):
        convert(photos, f"{bucket.url}/out", shards=2)
    proxy.reset()
    assert convert(photos, f"{bucket.url}/out", shards=2).written == 6
    assert_holds(f"{bucket.url}/out", range(12))


def test_worker_processes_read_and_write_s3(bucket, photos):
    convert(bucket.upload(photos, "photos"), f"{bucket.url}/out", shards=2, workers=2)
    assert_holds(f"{bucket.url}/out", range(12))


def test_a_file_system_in_memory_is_not_left_to_other_processes(photos, tmp_path):
    url, memory = f"memory://{tmp_path.name}", fsspec.filesystem("memory")
    memory.put(str(photos), f"{url}/photos", recursive=True)
    convert(f"{url}/photos", f"{url}/out", shards=2, workers=2)
    assert_holds(f"{url}/out", range(12))
    assert len(memory.ls(f"{url}/out")) == 4
    memory.rm(url, recursive=True)
