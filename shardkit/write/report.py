"""What a conversion tells its caller: its progress while it runs, and the result."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from typing import Any, Literal

from shardkit.formats.manifest import Manifest
from shardkit.formats.schema import Field
from shardkit.text import Notices, counted, some
from shardkit.write.destination import Destination
from shardkit.write.plan import DatasetPlan
from shardkit.write.recipe.recipe import Recipe

Status = Literal["written", "appended", "repaired", "unchanged", "planned"]
_BAR_INTERVAL = 0.2
LINE_INTERVAL = 10.0


@dataclass(frozen=True)
class DatasetResult:
    """One split of a conversion's result."""

    split: str
    """Empty where there are no splits."""
    path: str
    samples: int
    shards: int
    size: int
    """Bytes in the shards. After a dry run, an estimate."""
    fields: tuple[Field, ...] = field(repr=False)
    classes: tuple[str, ...] | None = field(repr=False)
    skipped: list[dict[str, Any]] = field(repr=False)
    """The `row`, `name` and `reason` of each sample that could not be used."""
    truncated: list[dict[str, Any]] = field(default_factory=list, repr=False)
    """For each cut image that `allow_truncated` took, the `row` and `name` of its sample."""
    left_out: int = 0
    """How many samples the transform left out."""

    @classmethod
    def finished(cls, out: Destination, split: str, manifest: Manifest) -> "DatasetResult":
        counts = manifest.samples, len(manifest.shards), manifest.size
        path, faulty = out.folder(split).locate(), (manifest.skipped, manifest.truncated)
        left_out = sum(write.get("left_out", 0) for write in manifest.writes)
        return cls(split, path, *counts, manifest.fields, manifest.classes, *faulty, left_out)

    @classmethod
    def planned(cls, out: Destination, dataset: DatasetPlan, classes: list[str] | None) -> "DatasetResult":
        fields = tuple(
            replace(entry, shape=tuple(dataset.shapes.get(entry.name, entry.shape)))
            for entry in Recipe.from_json(dataset.recipe).fields
        )
        path, counts = out.folder(dataset.split).locate(), (dataset.samples, dataset.shards, dataset.size)
        return cls(dataset.split, path, *counts, fields, None if classes is None else tuple(classes), [])


@dataclass(frozen=True)
class Result:
    """What `convert` returns."""

    status: Status
    datasets: list[DatasetResult]
    """The training split first. After a dry run, what would be written."""
    written: int
    """How many samples this call converted, or would convert."""
    notices: list[str]

    @property
    def paths(self) -> list[str]:
        return [dataset.path for dataset in self.datasets]

    @property
    def samples(self) -> int:
        return sum(dataset.samples for dataset in self.datasets)

    @property
    def size(self) -> int:
        return sum(dataset.size for dataset in self.datasets)

    @property
    def skipped(self) -> list[dict[str, Any]]:
        return [entry for dataset in self.datasets for entry in dataset.skipped]

    @property
    def truncated(self) -> list[dict[str, Any]]:
        return [entry for dataset in self.datasets for entry in dataset.truncated]

    @property
    def left_out(self) -> int:
        return sum(dataset.left_out for dataset in self.datasets)

    def to_json(self) -> dict[str, Any]:
        datasets = [
            {**asdict(dataset), "fields": [entry.to_json() for entry in dataset.fields]} for dataset in self.datasets
        ]
        totals = {"samples": self.samples, "size": self.size, "skipped": len(self.skipped), "written": self.written}
        totals["truncated"] = len(self.truncated)
        return {"status": self.status, **totals, "datasets": datasets, "notices": self.notices}


def result_of(status: Status, datasets: list[DatasetResult], written: int, notices: Notices) -> Result:
    """The result, with notices of what in the datasets may surprise their reader."""
    for dataset in datasets:
        for image in (each for each in dataset.fields if each.is_image):
            first_axis = 1 if image.is_video else 0  # Videos may well differ in length.
            if None in image.shape[first_axis : image.spatial_axes]:
                notices.add(
                    f"The images of {image.name!r} differ in size. To batch them, read patches(), give the Loader a "
                    "transform that crops or resizes, or convert with --resize HxW, --crop or --pad. For batches "
                    'that are lists, give the Loader ragged="list".'
                )
        if skipped := dataset.skipped:
            notices.add(
                f"{dataset.path}: {len(skipped):,} skipped, of {dataset.samples + len(skipped):,} samples. "
                f"`shardkit info` lists them. The first is {skipped[0]['name']}: {skipped[0]['reason']}"
            )
        if dataset.left_out:
            notices.add(
                f"{dataset.path}: transform= left out {counted(dataset.left_out, 'sample')}, and {dataset.samples:,} "
                "are stored."
            )
        if truncated := dataset.truncated:
            notices.add(
                f"{dataset.path}: {counted(len(truncated), 'truncated image')} taken, with the lost part left blank: "
                f"{some([entry['name'] for entry in truncated], 3)}."
            )
    return Result(status, datasets, written, notices.texts)


@contextmanager
def show_progress(
    action: str, total: int | None, done: Callable[[], int], kept: int = 0, unit: str = "samples"
) -> Iterator[None]:
    """Show `kept + done()` of `total` samples. Those kept from an earlier run do not count toward the rate."""
    started, ended = time.monotonic(), threading.Event()

    def status() -> tuple[int, str]:
        count = done()
        if total is None:
            return count, f"{count:,} {unit}"
        text = f"{kept + count:,}/{total:,} {unit}"
        if count:
            rate = count / max(time.monotonic() - started, 1e-6)
            left = timedelta(seconds=round((total - kept - count) / rate))
            text += f", {rate:,.{0 if rate >= 10 else 2}f}/s, {left} left"
        return kept + count, text

    def write_lines() -> None:
        while not ended.wait(LINE_INTERVAL):
            with suppress(OSError, ValueError):  # A closed log is no reason to stop converting.
                print(f"{action} {status()[1]}", file=sys.stderr, flush=True)

    def draw_bar() -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress

        columns = (action, BarColumn(), "{task.description}")
        console = Console(stderr=True)
        with Progress(*columns, console=console, auto_refresh=False, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task("", total=total)
            while True:
                count, text = status()
                bar.update(task, completed=count, description=text, refresh=True)
                if ended.wait(_BAR_INTERVAL):
                    return

    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    thread = threading.Thread(target=draw_bar if on_terminal else write_lines, name="shardkit-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
