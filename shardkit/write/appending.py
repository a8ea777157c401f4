"""Making the plan of an append: which samples are new, and which rows they get."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from shardkit.errors import DataError
from shardkit.formats.index import column_name
from shardkit.formats.manifest import Manifest
from shardkit.read.stored import StoredDataset
from shardkit.sources.protocol import Source, Split
from shardkit.storage.store import Int64s
from shardkit.write.feed import Skip
from shardkit.write.plan import DatasetPlan, Plan
from shardkit.write.planning import new_plan, plan_dataset, recipe_for
from shardkit.write.probing import Trial, TrialTask
from shardkit.write.recipe import Recipe, codec_versions
from shardkit.write.request import Request

_COMPARED = 4


def plan_append(request: Request) -> Plan | None:
    """None if the source has nothing new."""
    output, splits = request.output, request.listing.splits
    if ("" in splits) != ("" in output.datasets):
        raise DataError(
            f"{output.store.locate()}: only one of the dataset and the source has splits. To add to one split, "
            "give its folder as OUT."
        )
    stored = {name: StoredDataset(output.folder(name), manifest) for name, manifest in output.datasets.items()}
    # Splits drawn from one source share its rows, and a sample that is in any of them is not new.
    drawn = request.options.source.split or request.options.source.split_by
    new: dict[str, tuple[Int64s, Int64s]] = {}
    for group in [list(splits)] if drawn else [[name] for name in splits]:
        new |= _new_samples(request, group, [stored[name] for name in stored if drawn or name in group])
    datasets = [_plan_split(request, name, *new[name]) for name in splits if len(new[name][0])]
    if not datasets:
        return None
    if known := sum(len(splits[name].source) - len(new[name][0]) for name in splits):
        request.notices.add(f"{known:,} of the source's samples are known to the dataset by name, and are not added.")
    classes = request.listing.classes
    for name, manifest in output.datasets.items():
        if len(classes or ()) > len(manifest.classes or ()) and all(name != dataset.split for dataset in datasets):
            datasets.append(DatasetPlan(name, 0, 0, manifest.recipe, 0, 0, {}, [], []))  # It gets the new classes.
    touched = {dataset.split for dataset in datasets} & output.datasets.keys()
    return replace(
        new_plan(request, datasets), replaced={name: [output.datasets[name].index.name] for name in sorted(touched)}
    )


def part_of(split: Split, numbers: Iterable[int] | Int64s, rows: Iterable[int] | Int64s) -> Split:
    chosen = np.asarray(numbers, np.int64)
    chunks = None if split.chunks is None else split.chunks[chosen]
    return Split(split.source.take(chosen), np.asarray(rows, np.int64), chunks, split.declared)


def _plan_split(request: Request, name: str, numbers: Int64s, rows: Int64s) -> DatasetPlan:
    datasets, whole = request.output.datasets, request.listing.splits[name]
    if name in datasets:
        recipe = Recipe.from_json(datasets[name].recipe)
    else:
        recipe = recipe_for(request, whole, Recipe.from_json(next(iter(datasets.values())).recipe))
    planned = plan_dataset(request, name, part_of(whole, numbers, rows), recipe)
    return replace(planned, numbers=numbers.tolist(), rows=rows.tolist())


def _new_samples(request: Request, group: list[str], datasets: list[StoredDataset]) -> dict[str, tuple[Int64s, Int64s]]:
    """For splits that share their names and rows: the numbers of their new samples, and the rows that these get."""
    present = Counter(name for dataset in datasets for name in dataset.names)
    skipped = [entry for dataset in datasets for entry in dataset.manifest.skipped]
    skipped_names = {entry["name"] for entry in skipped}
    numbers = {}
    for name in group:
        source = request.listing.splits[name].source
        known, fresh, retried = list[int](), list[int](), list[int]()
        for number in range(len(source)):
            if present[sample := source.name(number)] > 0:  # Counted, because a table may name a file twice.
                present[sample] -= 1
                known.append(number)
            else:
                (retried if sample in skipped_names else fresh).append(number)
        if known:
            _refuse_namesakes(request, datasets, source.take(np.array(known[:: len(known) // _COMPARED + 1], np.int64)))
        if retried:
            trials = _try(request, datasets[0].manifest, source.take(np.array(retried, np.int64)))
            fresh += [number for number, trial in zip(retried, trials, strict=True) if not isinstance(trial, Skip)]
        numbers[name] = np.sort(np.array(fresh, np.int64))
    used = [*(int(np.max(dataset.rows)) for dataset in datasets if len(dataset)), *(entry["row"] for entry in skipped)]
    first_free = max(used, default=-1) + 1
    rows = {name: request.listing.splits[name].rows[numbers[name]] for name in group}
    together = np.sort(np.concatenate(list(rows.values())))
    if len(together) and together[0] < first_free:
        rows = {name: first_free + np.searchsorted(together, some) for name, some in rows.items()}
    return {name: (numbers[name], rows[name]) for name in group}


def _try(request: Request, manifest: Manifest, source: Source) -> list[Trial | Skip]:
    task = TrialTask(request.feed(source, skip=True), Recipe.from_json(manifest.recipe), manifest.container, False)
    return request.pool.run([task], 1)[0]


def _refuse_namesakes(request: Request, datasets: list[StoredDataset], known: Source) -> None:
    """Another array's rows are also named 0, 1, 2: leaving them out as known would lose them in silence."""
    manifest = datasets[0].manifest
    same_codecs = all(write["codecs"] == codec_versions() for write in manifest.writes)
    if not same_codecs or request.options.job.transform is not None:
        return
    stored = {
        field.name: np.concatenate([dataset.index.read(column_name(field, "crc")) for dataset in datasets])
        for field in manifest.fields
        if all(dataset.index.has(field, "crc") for dataset in datasets)
    }
    trials = [trial for trial in _try(request, manifest, known) if not isinstance(trial, Skip)] if stored else []
    alike = [all(np.isin(trial.checksums.get(name, []), stored[name]).all() for name in stored) for trial in trials]
    if alike and not any(alike):
        raise DataError(
            f"{known.origin(0)}: the dataset has other content under the name {known.name(0)!r}, and --append goes by "
            "name. Convert this source to a dataset of its own with --like, and join the two with shardkit.concat."
        )
