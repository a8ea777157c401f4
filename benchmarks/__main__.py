"""Run benchmarks, save their results and rewrite the report."""

import argparse
import compileall
import shutil
import sys
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.harness.chart import draw_chart
from benchmarks.harness.gpu import gpu_name
from benchmarks.harness.model import CACHED, COLD, PROJECT, ROOT, Benchmark, BenchmarkError, Setting
from benchmarks.harness.report import rewrite_page, section
from benchmarks.harness.results import save, saved_results, summarize
from benchmarks.harness.rounds import Entrant, run_benchmark
from benchmarks.suite import all_benchmarks


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    data = options.data.resolve() / "smoke" if options.smoke else options.data.resolve()
    setting = Setting(data, options.photos and options.photos.resolve(), options.smoke)
    setting = replace(setting, scans=options.scans and options.scans.resolve())
    known = all_benchmarks(setting)
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"there is no benchmark {unknown[0]!r}. Choose from {', '.join(known)}.")
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be 1 or more.")
    if options.report and not saved_results():
        parser.error("there are no results yet. Run a benchmark first.")
    if options.report:
        _report()
        return 0
    chosen = [known[name] for name in options.names or known]
    if not options.list and any(benchmark.needs_gpu for benchmark in chosen) and not gpu_name():
        if options.names:
            parser.error("the gpu benchmarks need a CUDA device, and a torch and torchvision built for it.")
        chosen = [benchmark for benchmark in chosen if not benchmark.needs_gpu]
    if not any(_narrowed(benchmark, options).contenders for benchmark in chosen):
        parser.error("--only, --condition and --targets leave no contender. --list shows their names.")
    compileall.compile_dir(ROOT / "shardkit", quiet=1)  # As pip does, and did for the peers.
    action = _list if options.list else _prepare if options.prepare else _run
    succeeded = []
    for benchmark in chosen:
        try:
            succeeded.append(action(benchmark, options, setting))
        finally:
            shutil.rmtree(setting.tmpfs, ignore_errors=True)
    return 0 if all(succeeded) else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="the benchmarks to run (default: all)")
    add("--data", type=Path, default=ROOT / "build" / "bench", help="a folder on the disk to measure")
    add("--photos", type=Path, help="a folder of ImageNet-sized JPEGs, needed until the data is prepared")
    add("--scans", type=Path, help="a folder of NIfTI scans in images/ and masks/, likewise")
    add("--only", metavar="A,B", help="only contenders whose names contain one of these; not saved")
    add("--condition", choices=[COLD, CACHED], help="only this condition; not saved")
    add("--targets", action="store_true", help="only the contenders and conditions that targets need; not saved")
    add("--rounds", type=int, help="not saved if fewer than the benchmark's own")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--smoke", action="store_true", help="one round on very little data; not saved")
    add("--save", action="store_true", help="save a shortened run too, with its rounds and what it left out")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--list", action="store_true", help="show the benchmarks and their contenders")
    add("--prepare", action="store_true", help="only make the data")
    add("--report", action="store_true", help="only rewrite RESULTS.md and the chart from the saved results")
    return parser


def _narrowed(benchmark: Benchmark, options: argparse.Namespace) -> Benchmark:
    conditions = [options.condition] if options.condition else benchmark.conditions
    narrowed = benchmark.narrowed((options.only or "").split(","), conditions, options.targets)
    return replace(narrowed, rounds=options.rounds or (1 if options.smoke else benchmark.rounds))


def _left_out(benchmark: Benchmark, narrowed: Benchmark) -> list[str]:
    kept = {contender.name for contender in narrowed.contenders}
    conditions = [f"all {each} turns" for each in benchmark.conditions if each not in narrowed.conditions]
    return conditions + [contender.name for contender in benchmark.contenders if contender.name not in kept]


def _report() -> None:
    results = saved_results()
    rewrite_page(ROOT / "benchmarks" / "RESULTS.md", results)
    draw_chart(results, ROOT / "docs" / "performance.png")


def _list(benchmark: Benchmark, options: argparse.Namespace, setting: Setting) -> bool:
    print(f"{benchmark.name}: {'; '.join(contender.name for contender in _narrowed(benchmark, options).contenders)}")
    return True


def _prepare(benchmark: Benchmark, options: argparse.Namespace, setting: Setting) -> bool:
    contenders = [] if benchmark.transient_bytes else _narrowed(benchmark, options).contenders
    entrants = [Entrant(contender, benchmark, setting) for contender in contenders]
    for entrant in entrants:
        entrant.prepare()
    return not any(entrant.fault for entrant in entrants)


def _run(benchmark: Benchmark, options: argparse.Namespace, setting: Setting) -> bool:
    """A peer that does not run is a result. Anything else that does not run is a failure, and nothing is saved."""
    narrowed, began = _narrowed(benchmark, options), time.monotonic()
    if not narrowed.contenders:
        return True
    try:
        entrants = run_benchmark(narrowed, setting)
    except BenchmarkError as error:
        print(f"{benchmark.name} did not run: {error}", file=sys.stderr, flush=True)
        return False
    result = summarize(narrowed, entrants, setting, _left_out(benchmark, narrowed))
    print(f"\n{section(result)}\n\n{benchmark.name} took {time.monotonic() - began:.0f} s.\n", flush=True)
    if any(entrant.fault and entrant.contender.environment == PROJECT for entrant in entrants):
        print(f"{benchmark.name} is not saved. See the logs in {setting.data / 'logs'}.", file=sys.stderr, flush=True)
        return False
    shortened = options.smoke or options.only or options.condition or options.targets
    if options.save or (not shortened and narrowed.rounds >= benchmark.rounds):
        save(result)
        _report()
    return True


if __name__ == "__main__":
    sys.exit(main())
