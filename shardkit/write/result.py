"""What `convert` returns."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from shardkit.formats.manifest import Manifest
from shardkit.formats.schema import Field
from shardkit.write.output import Output
from shardkit.write.plan import DatasetPlan
from shardkit.write.recipe import Recipe

Status = Literal["written", "appended", "repaired", "unchanged", "planned"]


@dataclass(frozen=True)
class DatasetResult:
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
    """The `row`, `name` and `reason` of each sample that was left out."""

    @classmethod
    def finished(cls, output: Output, split: str, manifest: Manifest) -> "DatasetResult":
        counts = manifest.samples, len(manifest.shards), manifest.size
        return cls(split, output.folder(split).locate(), *counts, manifest.fields, manifest.classes, manifest.skipped)

    @classmethod
    def planned(cls, output: Output, dataset: DatasetPlan, classes: list[str] | None) -> "DatasetResult":
        fields = tuple(
            replace(entry, shape=tuple(dataset.shapes.get(entry.name, entry.shape)))
            for entry in Recipe.from_json(dataset.recipe).fields
        )
        path, counts = output.folder(dataset.split).locate(), (dataset.samples, dataset.shards, dataset.size)
        return cls(dataset.split, path, *counts, fields, None if classes is None else tuple(classes), [])


@dataclass(frozen=True)
class Result:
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

    def to_json(self) -> dict[str, Any]:
        datasets = [
            {**asdict(dataset), "fields": [entry.to_json() for entry in dataset.fields]} for dataset in self.datasets
        ]
        totals = {"samples": self.samples, "size": self.size, "skipped": len(self.skipped), "written": self.written}
        return {"status": self.status, **totals, "datasets": datasets, "notices": self.notices}
