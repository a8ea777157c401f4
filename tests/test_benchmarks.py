"""The benchmark harness refuses wrong deliveries and judges targets rightly. Nothing here is timed."""

import mmap
import shutil
import sys
import tempfile
from functools import partial
from itertools import repeat
from pathlib import Path

import joblib
import numpy as np
import pytest

if sys.platform != "linux":
    pytest.skip("the benchmarks need Linux", allow_module_level=True)

import shardkit
from benchmarks.harness.model import CACHED, COLD, ROOT, Benchmark, BenchmarkError, Contender, Data, Setting, Target
from benchmarks.harness.report import rewrite_page
from benchmarks.harness.results import saved_results, summarize
from benchmarks.harness.rounds import Entrant, run_benchmark
from benchmarks.suite import all_benchmarks
from benchmarks.workloads import numbers as tiny_samples
from benchmarks.workloads.arrays import Arrays
from benchmarks.workloads.epochs import reading
from benchmarks.workloads.normalized import PADDING, Augmented, Normalized
from benchmarks.workloads.photos import MEAN, STD

ARRAYS = Arrays("small", (4, 4, 3), "uint8", 40)


def batches(numbers=range(40)):
    samples, labels = map(np.array, zip(*(ARRAYS[number] for number in numbers), strict=True))
    return [(samples[start : start + 4], labels[start : start + 4]) for start in range(0, len(labels), 4)]


def figures_of(epoch, expected=ARRAYS, **options):
    trial = next(reading("reader", partial(repeat, epoch), expected, None, **options).trials())
    return trial.check(trial.run())


def test_a_whole_epoch_is_counted():
    assert figures_of(batches(range(39, -1, -1))) == {"samples": 40, "bytes": 40 * 48, "share": 1}


def test_a_stopped_epoch_leaves_out_its_first_batch():
    figures = figures_of(batches(), limit=-1)
    assert (figures["samples"], figures["share"]) == (28, 0.7)


@pytest.mark.parametrize(("numbers", "fault"), [(range(39), "39 samples came"), ([*range(39), 0], "samples repeat")])
def test_missing_and_repeated_samples_are_refused(numbers, fault):
    with pytest.raises(BenchmarkError, match=fault):
        figures_of(batches(numbers))


@pytest.mark.parametrize(
    ("batch", "part", "element", "fault"),
    [(0, 0, 20, "a sample is wrong"), (5, 0, -1, "bytes are wrong"), (5, 1, 0, "labels and samples")],
)
def test_wrong_content_is_refused(batch, part, element, fault):
    epoch = batches()
    epoch[batch][part].flat[element] ^= 1
    with pytest.raises(BenchmarkError, match=fault):
        figures_of(epoch)


def normalized(epoch):
    return [(((samples / 255 - MEAN) / STD).astype(np.float32), labels) for samples, labels in epoch]


def test_normalized_pixels_are_checked():
    epoch = normalized(batches())
    assert figures_of(epoch, Normalized(ARRAYS))["bytes"] == 40 * 48 * 4
    epoch[5][0].flat[-1] += 0.005
    with pytest.raises(BenchmarkError, match="not normalised pixels"):
        figures_of(epoch, Normalized(ARRAYS))


def augmented(arrays, reach=2 * PADDING, flips=(1, -1)):
    rng, side, crops = np.random.default_rng(0), arrays.shape[0], []
    for pixels, _ in arrays:
        top, left = rng.integers(reach + 1, size=2)
        padded = np.pad(pixels, [(PADDING, PADDING), (PADDING, PADDING), (0, 0)])
        crops.append(padded[top : top + side, left : left + side][:, :: rng.choice(flips)])
    return normalized(zip(np.split(np.stack(crops), 10), np.split(np.arange(len(arrays)), 10), strict=True))


def test_crops_and_flips_are_checked():
    arrays = Arrays("small", (12, 12, 3), "uint8", 200)
    expected = Augmented(arrays)
    assert figures_of(augmented(arrays), expected)["samples"] == 200
    for lazy in (augmented(arrays, reach=PADDING), augmented(arrays, flips=[1])):
        with pytest.raises(BenchmarkError, match="never came"):
            figures_of(lazy, expected)
    for batch, fault in ((0, "a sample is wrong"), (5, "labels and samples")):
        epoch = augmented(arrays)
        epoch[batch][1][[0, 1]] = epoch[batch][1][[1, 0]]
        with pytest.raises(BenchmarkError, match=fault):
            figures_of(epoch, expected)


MAPPING_READER = """
import mmap
from itertools import repeat
from benchmarks.harness.model import Trial

def trials(path):
    with open(path, "rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return repeat(Trial(lambda: {"bytes": len(mapping[:])}, dict))
"""


@pytest.fixture
def on_disk():
    """A folder with one file. The usual temporary folder may be in memory."""
    (ROOT / "build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT / "build") as folder:
        (Path(folder) / "files").mkdir()
        (Path(folder) / "files" / "shard").write_bytes(b"x" * (1 << 22))
        yield Path(folder)


def mapping_readers(folder, monkeypatch, **conditions):
    (folder / "mapping_reader.py").write_text(MAPPING_READER)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder))
    import mapping_reader

    trials, data = partial(mapping_reader.trials, folder / "files" / "shard"), Data(folder / "files", list)
    contenders = [Contender(name, trials, data, conditions=each) for name, each in conditions.items()]
    benchmark = Benchmark("name", "Title", "Method.", contenders, ["seconds"], conditions=[COLD, CACHED], rounds=2)
    return run_benchmark(benchmark, Setting(folder, None, smoke=True))


def test_a_cold_turn_reads_the_disk_though_contenders_keep_the_files_mapped(on_disk, monkeypatch):
    idle, both = mapping_readers(on_disk, monkeypatch, idle=[CACHED], both=[COLD, CACHED])
    assert (idle.fault, both.fault) == (None, None)
    assert [trial["disk_bytes"] >= 1 << 22 for trial in both.figures[COLD]] == [True, True]


def test_a_turn_that_cannot_be_made_cold_is_refused(on_disk, monkeypatch):
    with open(on_disk / "files" / "shard", "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as held:
        held.read()
        (reader,) = mapping_readers(on_disk, monkeypatch, reader=[COLD])
    assert reader.fault == "100% of its files stay in the page cache"


def test_a_run_can_be_narrowed_to_a_condition_or_to_its_targets():
    contenders = [Contender("ours", list), Contender("disk", list, conditions=[COLD]), Contender("Peer", list)]
    targets = [Target("ours", "seconds", ["disk"], at_most=1, condition=COLD), Target("Peer", "seconds", at_most=1)]
    benchmark = Benchmark("name", "Title", "Method.", contenders, ["seconds"], targets, [COLD, CACHED])

    def turns(*arguments):
        return {contender.name: contender.conditions for contender in benchmark.narrowed(*arguments).contenders}

    assert turns([""], [COLD, CACHED], True) == {"ours": [COLD], "disk": [COLD], "Peer": [CACHED]}
    assert turns([""], [CACHED], False) == {"ours": [CACHED], "Peer": [CACHED]}
    assert turns(["peer"], [COLD, CACHED], False) == {"Peer": [COLD, CACHED]}


def test_each_result_names_its_machine_its_rounds_and_what_it_left_out(tmp_path):
    first, second = saved_results()[:2]
    first |= {"machine": "2 cores of Old(R) Processor, 1 GiB", "rounds": 5}
    second |= {"machine": "8 cores of New, 2 GiB", "rounds": 3, "left_out": ["Grain", "DALI"]}
    page = tmp_path / "page.md"
    page.write_text("<!-- results: begin -->\n<!-- results: end -->\n")
    rewrite_page(page, [first, second])
    overview, old, new, machines = (" ".join(part.split()) for part in page.read_text().split("\n## "))
    assert "| 2 cores of Old | 5 |" in overview and "| 8 cores of New | 3 |" in overview
    assert "medians of 5, on 2 cores of Old." in old and "medians of 3, on 8 cores of New." in new
    assert "Left out of this run: Grain; DALI." in new
    assert f"`{first['name']}`: 2 cores" in machines and f"`{second['name']}`: 8 cores" in machines


def test_the_synthetic_index_opens(tmp_path):
    with joblib.parallel_config("sequential"):  # joblib would keep its workers alive into later tests.
        tiny_samples.write_synthetic(400, tmp_path)
    dataset = shardkit.open(tmp_path)
    assert len(dataset) == 400 and dataset[399]["x"].tolist() == [99, ~99]


def test_targets_are_judged_by_medians_against_the_best(tmp_path):
    seconds = {"ours": [2, 1, 9], "quick": [3, 3, 1], "slow": [8, 8, 8], "broken": []}
    targets = [
        Target("ours", "samples_per_s", ["slow", "quick", "broken"], at_least=2),
        Target("ours", "seconds", ["slow", "quick"], at_most=0.7),
        Target("ours", "seconds", ["broken"], at_most=1),
    ]
    contenders = [Contender(name, list) for name in seconds]
    benchmark = Benchmark("name", "Title", "Method.", contenders, ["samples_per_s", "seconds"], targets, rounds=3)
    setting = Setting(tmp_path, None, smoke=True)
    entrants = [Entrant(contender, benchmark, setting) for contender in contenders]
    for entrant in entrants[:-1]:
        entrant.figures[CACHED] = [{"samples": 900, "seconds": each} for each in seconds[entrant.contender.name]]
    entrants[-1].fault = "no such module"
    page = tmp_path / "page.md"
    page.write_text("Before\n<!-- results: begin -->\nStale\n<!-- results: end -->\nAfter\n")
    rewrite_page(page, [summarize(benchmark, entrants, setting)])
    lines = page.read_text().splitlines()
    assert (lines[0], lines[-1], "Stale" in lines) == ("Before", "After", False)
    assert {
        "| ours | 450 (100 to 900) | 2.00 |",
        "- broken did not run: no such module",
        "| Samples/s, cached: ours ÷ quick (best of 2) | 1.50 | ≥ 2 | **missed** |",
        "| Seconds, cached: ours ÷ quick (best of 2) | 0.667 | ≤ 0.7 | met |",
        "| Seconds, cached: ours ÷ broken |  | ≤ 1 | not measured |",
    } <= set(lines)


def test_the_page_of_results_is_that_of_the_saved_results(tmp_path):
    page = ROOT / "benchmarks" / "RESULTS.md"
    rewrite_page(fresh := shutil.copyfile(page, tmp_path / page.name), saved_results())
    assert fresh.read_text() == page.read_text(), "run `python -m benchmarks --report`"


def test_every_target_names_contenders_and_columns_that_exist(tmp_path):
    for benchmark in all_benchmarks(Setting(tmp_path, None, smoke=False)).values():
        names = [contender.name for contender in benchmark.contenders]
        assert len(set(names)) == len(names)
        for target in benchmark.targets:
            assert {target.subject, *target.against} <= set(names)
            assert target.metric in benchmark.metrics and target.condition in benchmark.conditions
