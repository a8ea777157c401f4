"""The options of a conversion: those of the job itself, and how they join the source's and the pixels'."""

import difflib
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from shardkit.errors import UsageError, check_choice
from shardkit.formats.containers import CONTAINERS
from shardkit.sources.options import SourceOptions, flag, parse_count
from shardkit.storage.sizes import parse_size
from shardkit.write.feed import Transform
from shardkit.write.pixel_options import PixelOptions

MAX_SHARDS = 99_999
_SMALLEST_SHARD_SIZE = 10_000  # Less is a forgotten unit, and would give a shard to each sample.
SOURCE_OPTIONS = tuple(field.name for field in fields(SourceOptions))
PIXEL_OPTIONS = tuple(field.name for field in fields(PixelOptions))


@dataclass(frozen=True)
class JobOptions:
    format: str = "tar"
    shards: int | None = None
    shard_size: int | None = None
    shuffle: bool = True
    workers: int | None = None
    backend: str | None = None
    address: str | None = None
    on_error: str = "fail"
    like: str | os.PathLike[str] | None = None
    append: bool = False
    overwrite: bool = False
    dry_run: bool = False
    progress: bool = True
    resume: bool = False
    transform: Transform | None = None

    @classmethod
    def parse(cls, **raw: Any) -> "JobOptions":
        if "shards" in raw:
            raw["shards"] = parse_count(raw["shards"], "--shards", most=MAX_SHARDS)
        if "workers" in raw and raw["workers"] != -1:  # joblib's spelling of "all cores".
            raw["workers"] = parse_count(raw["workers"], "--workers")
        if "shard_size" in raw:
            raw["shard_size"] = parse_size(raw["shard_size"], "--shard-size")
            if (size := raw["shard_size"]) < _SMALLEST_SHARD_SIZE:
                raise UsageError(f"--shard-size is only {size:,} bytes. Give it a unit, as in {size}MB.")
        options = cls(**raw)
        check_choice("--format", options.format, CONTAINERS)
        check_choice("--on-error", options.on_error, ("fail", "skip"))
        for name in ("shuffle", "append", "overwrite", "dry_run", "progress", "resume"):
            check_choice(f"{name}=", getattr(options, name), (True, False))
        for first, second in (("shards", "shard_size"), ("append", "overwrite")):
            if raw.get(first) and raw.get(second):
                raise UsageError(f"{flag(first)} and {flag(second)} cannot be used together. Choose one.")
        if not isinstance(options.like, str | os.PathLike | None):
            raise UsageError(f"like= cannot be {options.like!r}. Give a dataset's path.")
        if options.address is not None and not (isinstance(options.address, str) and options.address):
            raise UsageError(f"--address cannot be {options.address!r}. Give a Dask scheduler's, as tcp://HOST:PORT.")
        if options.address and options.backend not in (None, "dask"):
            raise UsageError(f"--address names a Dask scheduler, and does nothing for --backend {options.backend}.")
        if options.transform is not None and not callable(options.transform):
            raise UsageError(f"transform= cannot be {options.transform!r}. Give a function from sample to sample.")
        return options


JOB_OPTIONS = tuple(field.name for field in fields(JobOptions))


@dataclass(frozen=True)
class Options:
    job: JobOptions
    source: SourceOptions
    pixels: PixelOptions

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Options":
        return cls(
            JobOptions.parse(**pick(given, JOB_OPTIONS)),
            SourceOptions.parse(**pick(given, SOURCE_OPTIONS)),
            PixelOptions.parse(**pick(given, PIXEL_OPTIONS)),
        )

    def to_json(self) -> dict[str, Any]:
        """Those that decide what is written. A transform is recorded only as being there."""
        layout = {name: getattr(self.job, name) for name in ("format", "shards", "shard_size", "shuffle")}
        layout["transform"] = self.job.transform is not None
        return json.loads(json.dumps({**layout, **self.source.to_json(), **self.pixels.to_json()}))


def given_options(raw: Mapping[str, Any]) -> dict[str, Any]:
    """The options that have a value, after refusing unknown ones. `no_shuffle=True` means `shuffle=False`."""
    negatives = {"no_shuffle": "shuffle", "no_progress": "progress"}
    known = sorted({*JOB_OPTIONS, *SOURCE_OPTIONS, *PIXEL_OPTIONS, *negatives})
    for name in raw:
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            hint = f"Did you mean {close[0]!r}?" if close else f"The options are: {', '.join(known)}."
            raise UsageError(f"convert has no option {name!r}. {hint}")
    given = {name: value for name, value in raw.items() if value is not None}
    for negative, name in negatives.items():
        if given.pop(negative, False):
            given[name] = False
    return given


def pick(options: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: options[name] for name in names if options.get(name) is not None}


def stored_options(stored: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Some of what `Options.to_json` gave, as `Options.parse` takes it."""
    return {name: dict(value) if name in ("fields", "split") else value for name, value in pick(stored, names).items()}


def describe_changes(before: Mapping[str, Any], now: Mapping[str, Any], names: Iterable[str]) -> list[str]:
    return [
        f"{'transform=' if name == 'transform' else flag(name)} was {_show(name, before.get(name))} and is now "
        f"{_show(name, now.get(name))}"
        for name in names
        if before.get(name) != now.get(name)
    ]


def _show(name: str, value: Any) -> str:
    if value is None or isinstance(value, bool):
        return {None: "not given", True: "on", False: "off"}[value]
    if name in ("resize", "crop", "pad") and isinstance(value, list):
        return "x".join(map(str, value))
    text = value if isinstance(value, str) else json.dumps(value)
    return text if len(text) <= 60 else text[:57] + "..."
