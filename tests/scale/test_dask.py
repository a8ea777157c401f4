import os
import signal
import socket
import time
from contextlib import closing

import dask
import fsspec
import joblib
import numpy as np
import pytest

import shardkit
from shardkit.parallel.backends import choose_executor
from shardkit.parallel.executor import TaskState, pack
from shardkit.storage import open_store
from shardkit.write import report
from shardkit.write.plan import codec_versions
from tests.cli.running import run
from tests.parallel.test_executors import ExecutorPromises
from tests.scale.bucket import files_in
from tests.write.folders import assert_holds, contents, convert, cut_short, write_images


@pytest.fixture
def address(cluster):
    cluster.wait_for_workers(2, timeout=60)
    return cluster.scheduler.address


@pytest.fixture
def photos(tmp_path):
    return write_images(tmp_path / "photos", range(24))


def is_victim(sample):
    return sample["n"] == 41


def die():
    time.sleep(1)  # Dask does not restart a worker that dies before its nanny has seen it start.
    os.kill(os.getpid(), signal.SIGKILL)


NUMBERS = [{"n": number, "x": np.full(3, number)} for number in range(60)]


class TestDaskExecutor(ExecutorPromises):
    @pytest.fixture
    def executor(self, address):
        with closing(choose_executor(address=address)) as chosen:
            yield chosen


def test_the_command_gives_the_bytes_of_a_local_run(address, photos, tmp_path):
    flags = ["--shards", 5, "--resize", 6, "--normalize", "auto"]
    run("convert", photos, tmp_path / "there", *flags, "--backend", "dask", "--address", address, "--json").json()
    run("convert", photos, tmp_path / "here", *flags, "--workers", 1, "--json").json()
    assert contents(tmp_path / "there") == contents(tmp_path / "here")


def test_an_enclosing_configuration_sends_the_work_to_the_cluster(cluster, address, tmp_path):
    with joblib.parallel_config("dask", client=cluster):
        shardkit.convert(NUMBERS, tmp_path / "out", shards=6, transform=lambda sample: {"pid": os.getpid()})
    assert set(shardkit.open(tmp_path / "out").column("pid")) <= set(cluster.run(os.getpid).values())


def test_from_s3_to_s3(address, bucket, photos):
    source = bucket.upload(photos, "photos")
    shardkit.convert(source, f"{bucket.url}/there", shards=3, address=address)
    convert(source, f"{bucket.url}/here", shards=3)
    assert bucket.files("there") == bucket.files("here")


def test_tasks_carry_no_pixels_and_may_run_twice(address, tmp_path, monkeypatch):
    np.save(source := tmp_path / "rows.npy", np.random.default_rng(0).random((16, 50_000)))
    packed = []
    monkeypatch.setattr("shardkit.parallel.dask.pack", lambda task: packed.append((task, pack(task))) or packed[-1][1])
    shardkit.convert(source, tmp_path / "out", shards=2, address=address)
    assert max(len(data) for _, data in packed) < 10_000
    before, task = files_in(tmp_path / "out"), packed[-1][0]
    task(TaskState())
    assert files_in(tmp_path / "out").items() >= before.items()


def test_a_killed_worker_changes_no_byte(address, tmp_path):
    mark = tmp_path / "killed"

    def die_once(sample):
        if is_victim(sample) and list(tmp_path.glob("there/.*.partial")) and not mark.exists():
            mark.touch()
            die()
        return sample

    shardkit.convert(NUMBERS, tmp_path / "there", shards=6, transform=die_once, address=address)
    convert(NUMBERS, tmp_path / "here", shards=6, transform=die_once)
    assert mark.exists()
    assert contents(tmp_path / "there") == contents(tmp_path / "here")


def test_a_sample_that_kills_every_worker_is_named(cluster, address, tmp_path, monkeypatch):
    monkeypatch.setattr(cluster.cluster.scheduler, "allowed_failures", 0)
    with pytest.raises(shardkit.ShardkitError, match=r"41: Dask workers keep dying at this sample"):
        shardkit.convert(NUMBERS, tmp_path / "out", transform=lambda s: die() if is_victim(s) else s, address=address)


def test_errors_and_skips_look_as_they_do_locally(address, photos, tmp_path):
    cut_short(photos / "dog" / "7.png")
    for flags in ([], ["--on-error", "skip", "--overwrite"]):
        command = ["convert", photos, tmp_path / "out", "--shards", 1, *flags]
        there, here = run(*command, "--address", address), run(*command, "--workers", 1)
        assert (there.status, there.err) == (here.status, here.err)
        assert "7.png" in there.err


def test_progress_moves_within_a_shard_and_a_failure_stops_the_other_writers(address, tmp_path, monkeypatch):
    out, counts, show = tmp_path / "out", [], report.show_progress

    def noting_the_count(*given, unit=None):
        if unit:  # Of the listing.
            return show(*given, unit=unit)
        counts.append(given[2])
        return show(*given)

    monkeypatch.setattr("shardkit.write.request.show_progress", noting_the_count)
    monkeypatch.setattr(report, "LINE_INTERVAL", 0.05)
    monkeypatch.setattr(report, "print", lambda *_, **__: counts[0]() and (tmp_path / "seen").touch(), raising=False)

    def slow_until_progress_is_seen(sample):
        if (out / ".shardkit" / "plan.json").exists():
            time.sleep(0.1)
            if (tmp_path / "seen").exists() and sample["n"] % 2:
                raise ValueError("enough")
        return sample

    options = {"shards": 2, "shuffle": False, "transform": slow_until_progress_is_seen}
    with pytest.raises(shardkit.DataError, match="enough"):
        shardkit.convert([{"n": number} for number in range(600)], out, address=address, **options)
    time.sleep(0.3)
    assert not out.exists()


@pytest.mark.parametrize("hidden", ["source", "out"])
def test_a_path_that_the_workers_cannot_see_is_reported_before_any_work(address, photos, tmp_path, hidden):
    url = f"memory://{tmp_path.name}/{hidden}"
    if hidden == "source":
        fsspec.filesystem("memory").put(str(photos), url, recursive=True)
    source, out = (url, tmp_path / "out") if hidden == "source" else (photos, url)
    with pytest.raises(shardkit.StorageError, match=f"{url}: the Dask worker tcp://127.0.0.1:.* cannot see it"):
        shardkit.convert(source, out, address=address)
    assert open_store(out).entries() == {}


def test_workers_with_other_image_libraries_are_refused(address, photos, tmp_path, monkeypatch):
    versions = codec_versions()
    monkeypatch.setattr("shardkit.write.tasks.codec_versions", lambda: {**versions, "pillow": "1.0"})
    with pytest.raises(shardkit.ShardkitError, match=r"pillow is 1\.0 here but .* on the Dask worker"):
        shardkit.convert(photos, tmp_path / "out", address=address)


def test_a_missing_cluster_is_one_clear_error(photos, tmp_path):
    with socket.socket() as silent, dask.config.set({"distributed.comm.timeouts.connect": "0.3s"}):
        silent.bind(("127.0.0.1", 0))
        for flags, status, cause in [
            (["--backend", "dask"], 2, "needs a cluster"),
            (["--backend", "threading", "--address", "tcp://127.0.0.1:1"], 2, "does nothing"),
            (["--address", f"tcp://127.0.0.1:{silent.getsockname()[1]}"], 1, "cannot be reached"),
        ]:
            outcome = run("convert", photos, tmp_path / "out", *flags)
            assert (outcome.status, cause in outcome.err) == (status, True), outcome
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("backend", [None, "dask"])
def test_tasks_that_hold_every_thread_can_convert(cluster, address, photos, tmp_path, backend):
    outs = [tmp_path / str(number) for number in range(2)]
    futures = [
        cluster.submit(shardkit.convert, photos, out, shards=3, backend=backend, workers=[worker])
        for out, worker in zip(outs, cluster.nthreads(), strict=True)
    ]
    for future, out in zip(futures, outs, strict=True):
        future.result(timeout=120)
        assert_holds(out, range(24))


def test_a_task_loads_on_its_one_core(cluster, address, tmp_path):
    def load(path):
        import threading

        from shardkit.torch import Loader

        threads = set()
        loader = Loader(path, 2, transform=lambda sample, rng: threads.add(threading.get_ident()) or sample)
        return [number for batch in loader for number in batch["n"].tolist()], len(threads)

    convert(NUMBERS, tmp_path / "out")
    assert cluster.submit(load, tmp_path / "out").result(timeout=120) == (list(range(60)), 1)
