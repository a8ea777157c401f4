"""The columns that a table can have."""

from collections.abc import Callable
from operator import itemgetter
from typing import NamedTuple

from benchmarks.harness.model import Figures


class Metric(NamedTuple):
    label: str
    of: Callable[[Figures], float]
    best: Callable[..., str] = min


METRICS = {
    "samples": Metric("Samples", itemgetter("samples"), max),
    "samples_per_s": Metric("Samples/s", lambda got: got["samples"] / got["seconds"], max),
    "mb_per_s": Metric("MB/s", lambda got: got["bytes"] / got["seconds"] / 1e6, max),
    "file_mb_per_s": Metric("MB/s of files", lambda got: got["file_bytes"] * got["share"] / got["seconds"] / 1e6, max),
    "file_mb": Metric("MB of files", lambda got: got["file_bytes"] / 1e6),
    "seconds": Metric("Seconds", itemgetter("seconds")),
    "ms_per_sample": Metric("ms a sample", lambda got: got["seconds"] / got["samples"] * 1e3),
    "cpu_per_gb": Metric("CPU s/GB", lambda got: got["cpu_seconds"] / got["bytes"] * 1e9),
    "cores": Metric("Cores busy", lambda got: got["cpu_seconds"] / got["seconds"]),
    "memory_mb": Metric("Peak MB a process", lambda got: got["peak_memory"] / 1e6),
    "private_mb": Metric("Private MB", lambda got: got["private_bytes"] / 1e6),
    "read_per_byte": Metric("Bytes from disk per byte", lambda got: got["disk_bytes"] / got["bytes"]),
    "error": Metric("Mean error, of 255", itemgetter("error")),
    "gil_loader": Metric("GIL in the Loader's threads, %", lambda got: got["gil_others"] * 100),
    "gil_consumer": Metric("GIL in the consumer, %", lambda got: got["gil_main"] * 100),
    "launches_per_s": Metric("Operators/s", lambda got: got["launches"] / got["seconds"], max),
    "waited": Metric("Waiting, %", lambda got: got["waited"] / got["seconds"] * 100),
}


def number(value: float) -> str:
    """At least three significant digits."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}" if value else "0"
