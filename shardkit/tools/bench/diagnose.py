"""Drawing conclusions from a dataset's measurements: what limits its rate, and what to change."""

from dataclasses import asdict, dataclass
from typing import Any

from shardkit.formats.codecs import JPEG, ZSTD
from shardkit.text import format_size
from shardkit.tools.bench.measure import Measurements, TriedSetting

_SMALL_SAMPLE = 32_000
_WORTHWHILE = 1.2  # Smaller differences between single runs are mostly noise.
_STAGES = {"reading": ("read",), "checking": ("check",), "decoding": ("decode",), "hand-off": ("index", "convert")}


@dataclass(frozen=True)
class Diagnosis:
    """What a dataset's measurements mean. `bench` prints it."""

    measured: Measurements
    stages: dict[str, float]
    """Samples a second that each stage could do by itself, the computing ones on all cores."""
    limit: str
    """What limits a cold epoch: "storage", "small samples", "decoding", "hand-off" or "memory bandwidth"."""
    cached_limit: str
    explanation: str
    advice: list[str]
    best: float
    """The highest cold rate in samples a second, with the setting that the advice names."""

    @property
    def disk_limit(self) -> float:
        return max(self.measured.sequential.bytes_per_second, self.measured.random.bytes_per_second)

    @property
    def ratio(self) -> float:
        return self.measured.cold.bytes_per_second / self.disk_limit

    def to_json(self) -> dict[str, Any]:
        document = asdict(self)
        return {**document.pop("measured"), **document, "disk_limit": self.disk_limit, "ratio": self.ratio}


def diagnose(measured: Measurements) -> Diagnosis:
    costs = {name: sum(measured.stage_seconds.get(part, 0) for part in parts) for name, parts in _STAGES.items()}
    stages = {"storage, sequential": measured.sequential.samples_per_second}
    stages["storage, random"] = measured.random.samples_per_second
    stages |= {name: measured.cores / cost for name, cost in costs.items() if cost}
    cached_limit = limit = _computing_limit(measured, costs)
    reads_shards = "read" in measured.stage_seconds  # Numbers and short text come from the index.
    if reads_shards and measured.random.samples_per_second < measured.cached.samples_per_second:
        is_seeking = measured.sequential.samples_per_second > 2 * measured.random.samples_per_second
        limit = "small samples" if is_seeking and measured.sample_bytes < _SMALL_SAMPLE else "storage"
    cold_trial, cached_trial = _best_trial(measured, is_cold=True), _best_trial(measured, is_cold=False)
    advice = [_recommend(measured, trial) for trial in (cold_trial, cached_trial) if trial]
    advice += _remedies(measured, limit)
    best = (cold_trial.rate if cold_trial else measured.cold).samples_per_second
    return Diagnosis(measured, stages, limit, cached_limit, _explain(measured, limit, costs), advice, best)


def _computing_limit(measured: Measurements, costs: dict[str, float]) -> str:
    """What limits an epoch when the storage does not."""
    slowest = max(costs, key=costs.__getitem__)
    if slowest == "decoding":
        return slowest
    if measured.sample_bytes < _SMALL_SAMPLE:
        return "small samples"
    return slowest if slowest == "hand-off" else "memory bandwidth"


def _best_trial(measured: Measurements, is_cold: bool) -> TriedSetting | None:
    usual = (measured.cold if is_cold else measured.cached).samples_per_second
    trials = [trial for trial in measured.trials if trial.is_cold == is_cold]
    better = [trial for trial in trials if trial.rate.samples_per_second > _WORTHWHILE * usual]
    return max(better, key=lambda trial: trial.rate, default=None)


def _recommend(measured: Measurements, trial: TriedSetting) -> str:
    gain = trial.rate.samples_per_second / (measured.cold if trial.is_cold else measured.cached).samples_per_second
    price = ""
    if "blocks" in trial.setting:
        price = " It mixes samples within windows, not across the whole dataset."
    elif "stored" in trial.setting:
        price = " Images then arrive as they are stored; with device= a GPU converts them instead."
    elif "page_cache=False" in trial.setting and measured.fits_in_memory:
        price = " Later epochs then miss the cache, so it pays only for a single pass."
    return f"Loader(..., {trial.setting}) was {gain:.1f} times as fast {'cold' if trial.is_cold else 'cached'}.{price}"


def _explain(measured: Measurements, limit: str, costs: dict[str, float]) -> str:
    if limit == "storage":
        return f"It gives {format_size(measured.random.bytes_per_second)}/s in reads of a sample's size."
    if limit == "small samples":
        return f"At {format_size(measured.sample_bytes)} each, the cost of a read counts for more than its bytes."
    if limit == "memory bandwidth":
        return "The storage is as fast as the cores can copy and check."
    work = "Decoding" if limit == "decoding" else "Converting to the batch's type and layout"
    return f"{work} takes {costs[limit] / sum(costs.values()):.0%} of the computing time."


def _remedies(measured: Measurements, limit: str) -> list[str]:
    remedies = []
    if limit == "storage" and not measured.encodings:
        remedies.append(
            "Store fewer bytes: convert images with --encode jpeg, --dtype uint8 or a smaller --resize, "
            "or scans and masks with --compress zstd."
        )
    if limit in ("storage", "small samples") and measured.is_remote:
        remedies.append("Keep a local copy for later epochs with Loader(..., io=IOOptions(cache_dir=FOLDER)).")
    if limit == "small samples":
        remedies.append("Use large batches, and at conversion leave out the arrays that you do not need with --fields.")
    if limit == "small samples" and measured.container == "tar":
        remedies.append("Convert with --format tfrecord: tar adds 2 to 3 kB of headers to each sample.")
    if limit == "decoding":
        faster = "--encode raw" if measured.encodings == [JPEG.name] else "--encode raw or --encode jpeg"
        faster = "--compress none" if measured.encodings == [ZSTD.name] else faster
        remedies.append(f"Convert with {faster}, or a smaller --resize; or give the Loader more cores.")
    if limit == "hand-off":
        remedies.append('Pass device="cuda", so that the GPU converts and normalises.')
    return remedies
