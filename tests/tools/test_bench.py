"""What bench reports and concludes. Whether it names the right limit on a real machine is shown in benchmarks/."""

import json
import multiprocessing.util
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import shardkit
from shardkit.tools.bench.diagnose import diagnose
from shardkit.tools.bench.disk import Rate, cached_share, evict
from shardkit.tools.bench.measure import Measurements, TriedSetting, default_batch_size, find_dataset
from tests.cli.running import run
from tests.datasets import write_numbered
from tests.webserver import WebServer


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for number in range(24):
        path = folder / ("train" if number % 4 else "test") / f"{number}.jpg"
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(rng.integers(0, 255, (40 + number, 50, 3), dtype=np.uint8)).save(path)
    return folder


def test_a_dataset_gets_rates_a_ratio_and_bars(photos, tmp_path):
    shardkit.convert(photos, tmp_path, resize="32x32", encode="jpeg", normalize="imagenet", workers=1)
    report = run("bench", tmp_path, "--seconds", 0.3, "--json").json()
    assert (report["path"], report["samples"]) == (str(tmp_path / "train"), 18)
    assert list(report["stages"])[2:] == ["reading", "checking", "decoding", "hand-off"]
    assert report["ratio"] == pytest.approx(report["cold"]["bytes_per_second"] / report["disk_limit"])
    stored = report["cached"]["bytes_per_second"] / report["cached"]["samples_per_second"]
    assert stored == pytest.approx(shardkit.open(tmp_path / "train").manifest.size / 18, abs=1)
    text = run("bench", tmp_path, "--seconds", 0.3).out
    for expected in ("storage, sequential", "storage, random", "####", "MB/s", "samples/s", "Limit: "):
        assert expected in text


@pytest.mark.parametrize(("need", "status", "answer"), [(0.001, 0, "Yes"), (10**12, 1, "No")])
def test_need_answers_with_the_exit_status(tmp_path, need, status, answer):
    outcome = run("bench", write_numbered(tmp_path, [0, 20]), "--seconds", 0.1, "--need", need)
    assert outcome.status == status
    assert f"\n{answer}: you need" in outcome.out


def test_mixed_sizes_and_samples_without_arrays_are_measured_too(photos, tmp_path):
    shardkit.convert(photos, tmp_path / "mixed", workers=1)
    assert run("bench", tmp_path / "mixed", "--seconds", 0.1, "--json").json()["batch_size"] == 1
    shardkit.convert([{"number": 1}, {"number": 2}], tmp_path / "numbers", workers=1)
    numbers = run("bench", tmp_path / "numbers", "--seconds", 0.1, "--json").json()
    assert numbers["limit"] == "small samples"
    assert "read" not in numbers["stage_seconds"]


def test_a_url_is_measured_without_showing_its_credentials(tmp_path):
    write_numbered(tmp_path / "set", [20, 20])
    with WebServer(tmp_path) as server:
        outcome = run("bench", f"{server.url}/set?token=sesame", "--seconds", 0.2)
    assert outcome.status == 0
    assert "read from the server" in outcome.out
    assert "sesame" not in outcome.out + outcome.err


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux to empty the page cache")
def test_cold_is_confirmed_on_a_disk():
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:  # /tmp may be in memory.
        shards = list(write_numbered(Path(folder), [50], width=2000).glob("*.tar"))
        assert cached_share(shards) == 1
        evict(shards)
        assert cached_share(shards) == 0
        assert "Cold is confirmed" in run("bench", folder, "--seconds", 0.1).out


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /dev/shm")
def test_cold_is_doubted_on_a_ram_disk(tmp_path):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        shutil.copytree(write_numbered(tmp_path, [50]), folder, dirs_exist_ok=True)
        text = run("bench", folder, "--seconds", 0.1).out
    assert "may not be cold: 100% of the data stayed in memory" in text


def test_a_source_gets_a_forecast_of_its_converted_size(photos, tmp_path):
    before = sorted(photos.rglob("*"))
    outcome = run("bench", photos, "--seconds", 1, "--json", "--normalize", "imagenet", "--need", 10**12)
    forecast = json.loads(outcome.out)
    assert (outcome.status, forecast["enough"], forecast["samples"]) == (1, False, 24)
    assert forecast["options"] == {"normalize": "imagenet", "resize": "256", "crop": "224"}
    actual = shardkit.convert(photos, tmp_path, workers=1, **forecast["options"])
    assert forecast["size"] == pytest.approx(actual.size, rel=0.02)
    assert forecast["gain"] == pytest.approx(forecast["cold"]["samples_per_second"] / forecast["ordinary"])
    assert sorted(photos.rglob("*")) == before


def test_a_dataloader_that_cannot_hand_over_is_an_error_not_a_hang(photos, tmp_path):
    """A socket's path holds about 100 characters. A new process, since Python settles on one temporary folder."""
    (folder := tmp_path / ("long" * 30)).mkdir()
    command = [sys.executable, "-m", "shardkit", "bench", photos, "--seconds", "1"]
    outcome = subprocess.run(command, env=os.environ | {"TMPDIR": str(folder)}, capture_output=True, timeout=60)
    finds_a_shorter_folder = hasattr(multiprocessing.util, "_get_base_temp_dir")  # Recent Pythons do.
    expected = (0, False) if finds_a_shorter_folder else (1, True)
    assert (outcome.returncode, b"a short TMPDIR" in outcome.stderr) == expected
    assert b"Traceback" not in outcome.stderr


def test_a_small_dataset_is_measured_in_several_batches(tmp_path):
    assert default_batch_size(shardkit.open(write_numbered(tmp_path, [100]))) == 8


def test_a_source_with_another_tools_manifest_is_no_dataset(tmp_path):
    (tmp_path / "manifest.json").write_text('{"licence": "CC0"}')
    assert find_dataset(str(tmp_path)) is None


def test_wrong_input_gets_one_message(tmp_path):
    assert "no such file" in run("bench", tmp_path / "nothing").err
    outcome = run("bench", write_numbered(tmp_path / "set", [3]), "--resize", 8)
    assert (outcome.status, "is for a source" in outcome.err) == (2, True)
    (tmp_path / "cut").mkdir()
    (tmp_path / "cut" / "a.jpg").write_bytes(b"\xff\xd8\xff")
    outcome = run("bench", tmp_path / "cut")
    assert (outcome.status, "a.jpg" in outcome.err) == (1, True)


def measured(sample_bytes, sequential, random, cached, **stage_seconds):
    """Measurements from rates in samples a second."""
    rates = [Rate(rate, rate * sample_bytes) for rate in (sequential, random, min(random, cached), cached)]
    encodings = ["png"] * ("decode" in stage_seconds)
    return Measurements("set", 1000, sample_bytes, 64, 2, False, True, "tar", encodings, *rates, stage_seconds)


@pytest.mark.parametrize(
    ("measurements", "limit", "remedy"),
    [
        (measured(150_000, 700, 600, 30_000, read=5e-5), "storage", "--encode jpeg"),
        (measured(90_000, 20_000, 15_000, 800, read=2e-5, decode=2e-3), "decoding", "--encode raw"),
        (measured(150_000, 700, 600, 30_000, read=5e-5), "storage", "--compress zstd"),
        (
            replace(measured(90_000, 20_000, 15_000, 800, decode=2e-3), encodings=["zstd"]),
            "decoding",
            "--compress none",
        ),
        (measured(3000, 500_000, 30_000, 400_000, read=2e-6), "small samples", "large batches"),
        (measured(300_000, 9000, 8000, 5000, read=5e-5, convert=3e-4), "hand-off", "cuda"),
    ],
)
def test_the_limit_and_its_remedy_follow_the_measurements(measurements, limit, remedy):
    diagnosis = diagnose(measurements)
    assert diagnosis.limit == limit
    assert remedy in diagnosis.advice[0]


def test_only_a_clearly_faster_setting_is_advised():
    plain = measured(3000, 500_000, 30_000, 400_000, read=2e-6)
    trials = [
        TriedSetting('shuffle="blocks"', True, Rate(240_000, 0)),
        TriedSetting("threads=1", False, Rate(420_000, 0)),
    ]
    diagnosis = diagnose(replace(plain, trials=trials))
    assert diagnosis.best == 240_000
    assert diagnosis.advice[0].startswith('Loader(..., shuffle="blocks") was 8.0 times as fast cold.')
    assert not any("threads" in advice for advice in diagnosis.advice)
