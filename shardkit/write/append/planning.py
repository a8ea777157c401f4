"""Plans to add a source's new samples to a finished dataset."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache, partial

import numpy as np

from shardkit.errors import DataError, UsageError
from shardkit.read.stored import StoredDataset
from shardkit.storage.ranges import Int64s
from shardkit.text import some
from shardkit.write.append.identity import find_new
from shardkit.write.append.pairing import Pairing
from shardkit.write.plan import DatasetPlan, Plan
from shardkit.write.planner import new_plan, plan_dataset, recipe_for
from shardkit.write.recipe.recipe import Recipe
from shardkit.write.request import Request
from shardkit.write.tasks import LEFT_OUT


def plan_append(request: Request) -> Plan | None:
    """Plan to add the source's new samples. None if it has none."""
    out, splits = request.out, request.listing.splits
    if ("" in splits) != ("" in out.datasets):
        advice = (
            "To add to one split, give its folder as OUT." if "" in splits else "Give one split's folder as SOURCE."
        )
        raise DataError(f"{out.store.locate()}: only one of the dataset and the source has splits. {advice}")
    _refuse_other_classes(request)
    recipe_of = cache(partial(_recipe_of, request))
    pairing = Pairing(request, recipe_of)
    if not (new := find_new(pairing)):
        return None
    refuse_missing_share(request, new)
    _refuse_unknown_label_order(request, pairing)
    datasets = []
    for name, rows in _rows_of_new(request, pairing, new).items():
        planned = plan_dataset(request, name, replace(splits[name].take(new[name]), examples=()), recipe_of(name))
        datasets.append(replace(planned, numbers=new[name].tolist(), rows=rows.tolist()))
    left_out = sum(pairing.unusable.get(number) == LEFT_OUT.reason for number in pairing.source.unpaired())
    if known := sum(map(len, splits.values())) - sum(map(len, new.values())) - left_out:
        request.notices.add(f"{known:,} of the source's samples are known to the dataset, and are not added.")
    classes = request.listing.classes
    for name, manifest in out.datasets.items():  # Every split learns of a new class, and of a new split.
        if name not in new and (len(classes or ()) > len(manifest.classes or ()) or new.keys() - out.datasets.keys()):
            datasets.append(DatasetPlan(name, 0, 0, manifest.recipe, 0, 0, {}, [], []))
    return new_plan(request, datasets)


def refuse_missing_share(request: Request, growing: Iterable[str]) -> None:
    """Refuse to add to splits that --split has drawn while one of them is missing."""
    out, shares = request.out, dict(request.options.source.split or ())
    missing = [name for name in shares if name not in out.datasets]
    if missing and any(name in shares and name in out.datasets for name in growing):
        raise DataError(
            f"{out.folder(missing[0]).locate()}: the split is missing, so its samples would pass for new and be "
            "drawn into the others. Put it back, or convert everything again with --overwrite."
        )


def _recipe_of(request: Request, split: str) -> Recipe:
    """A split's recipe. A new split takes the types and constants of the others."""
    datasets = request.out.datasets
    if split in datasets:
        return Recipe.from_json(datasets[split].recipe)
    return recipe_for(request, request.listing.splits[split], Recipe.from_json(next(iter(datasets.values())).recipe))


def first_free_row(dataset: StoredDataset) -> int:
    """The row after all that the dataset has stored or skipped."""
    last = dataset.select(slice(-1, None)).rows.tolist()
    return 1 + max([-1, *last, *(entry["row"] for entry in dataset.manifest.skipped)])


def _rows_of_new(request: Request, pairing: Pairing, new: dict[str, Int64s]) -> dict[str, Int64s]:
    """The rows that new samples get: their own, if those follow all stored ones. Drawn splits share their rows."""
    found: dict[str, Int64s] = {}
    for group in [list(new)] if request.draws_splits else [[name] for name in new]:
        datasets = [pairing.datasets[name] for name in request.out.datasets if request.draws_splits or name in group]
        first_free = max(map(first_free_row, datasets), default=0)
        rows = {name: request.listing.splits[name].rows[new[name]] for name in group}
        together = np.sort(np.concatenate(list(rows.values())))
        if together[0] < first_free:
            rows = {name: first_free + np.searchsorted(together, own) for name, own in rows.items()}
        found |= rows
    return found


def _refuse_unknown_label_order(request: Request, pairing: Pairing) -> None:
    """Refuse a range of label columns whose order the dataset has not recorded, unless shared samples show it."""
    if not request.is_label_order_unknown:
        return
    labelled = [name for name in request.out.datasets if "label" in pairing.datasets[name].fields]
    labels = {name: pairing.datasets[name].column("label") for name in labelled}
    is_shared = [
        pairing.stored.partners[pairing.stored.starts[name] :][: len(own)] >= 0 for name, own in labels.items()
    ]
    shared = np.concatenate(list(labels.values()))[np.concatenate(is_shared)]
    if not all(map(np.all, is_shared)) and len({column.tobytes() for column in shared.T}) < shared.shape[1]:
        raise UsageError(
            f"{request.out.store.locate()}: the dataset does not record the order of its label's columns. Name them "
            "in the order of the table that it was converted from. If that is this table's order, add "
            f"--label {','.join(request.listing.label_columns)}"
        )


def _refuse_other_classes(request: Request) -> None:
    """Refuse a source in which a stored label would stand for something else."""
    classes = tuple(request.listing.classes or ())
    for name, manifest in request.out.datasets.items():
        stored = manifest.classes or ()
        has_labels = any(field.name == "label" for field in manifest.fields)
        if has_labels and classes and (not stored or classes[: len(stored)] != stored):
            before = f"stand for {some(stored)}" if stored else "are plain numbers"
            raise DataError(
                f"{request.out.folder(name).locate()}: its labels {before}, and the source's stand for "
                f"{some(classes)}, so one label would mean two things. Give the source the dataset's kind of label, "
                "or convert everything again with --overwrite."
            )
