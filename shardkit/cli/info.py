"""`shardkit info`."""

import json
import shlex
import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shardkit.cli.common import JsonFlag, print_json, print_rows, shown
from shardkit.sources.names import counted

if TYPE_CHECKING:
    from shardkit.formats.schema import Field
    from shardkit.tools.info import Description

_MOST_LISTED = 20
_LONGEST_VALUE = 200


def info(
    dataset: Annotated[str, typer.Argument(metavar="DATASET", help="A dataset, or the folder that holds its splits.")],
    as_json: JsonFlag = False,
) -> None:
    """Show what a dataset holds, and how to read it without shardkit.

    \b
    Examples:
      shardkit info out/
      shardkit info out/train --json
    """
    from shardkit.tools.info import describe

    descriptions = describe(dataset)
    if as_json:
        splits = {split: description.to_json() for split, description in descriptions.items()}
        print_json(splits.get("") or {"splits": splits})
        return
    for number, description in enumerate(descriptions.values()):
        print(end="\n" if number else "")
        _print_description(description)
    first = next(iter(descriptions.values()))
    if first.code:
        print(f"\nTo read {'it' if len(descriptions) == 1 else shown(first.path)} without shardkit:\n")
        print(textwrap.indent(first.code, "    "), end="")


def field_rows(fields: Sequence["Field"]) -> list[list[str]]:
    return [[field.name, field.describe(), ", ".join(_remarks(field))] for field in fields]


def _remarks(field: "Field") -> Iterable[str]:
    if field.role:
        yield f"role {field.role}"
    if field.encoding != "raw":
        yield f"stored as {field.encoding}"
    if field.tile:
        yield f"tiles of {field.tile}"
    if constants := field.normalization:
        when = "normalised when loaded" if constants.deferred else "normalised"
        window = f"window {constants.low:g}:{constants.high:g}, " if constants.clip else ""
        yield f"{when} ({window}mean {_numbers(constants.mean)}, std {_numbers(constants.std)})"
    if field.optional:
        yield "absent from some samples"


def _print_description(description: "Description") -> None:
    from shardkit.storage.sizes import format_size

    manifest = description.manifest
    shards = counted(len(manifest.shards), f"{manifest.container} shard")
    print(f"{shown(description.path)}: {counted(manifest.samples, 'sample')} in {shards}, {format_size(manifest.size)}")
    print(f"Id: {manifest.id}")
    print("Fields:")
    print_rows(field_rows(manifest.fields))
    if manifest.classes:
        listed = ", ".join(f"{number} {name}" for number, name in enumerate(manifest.classes[:_MOST_LISTED]))
        print(f"Classes ({len(manifest.classes):,}): {listed}{', ...' if len(manifest.classes) > _MOST_LISTED else ''}")
    if description.options:
        print("Recipe: " + " ".join(_as_flag(name, value) for name, value in description.options.items()))
    if len(manifest.writes) > 1:
        print(f"Appended to {counted(len(manifest.writes) - 1, 'time')}.")
    for name, statistics in manifest.statistics.items():
        print(f"Statistics of {name}: mean {_numbers(statistics['mean'])}, std {_numbers(statistics['std'])}")
    if manifest.skipped:
        more = "; --json lists all" if len(manifest.skipped) > _MOST_LISTED else ""
        print(f"Skipped ({len(manifest.skipped):,}{more}):")
        print_rows(
            [[f"row {entry['row']}", entry["name"], entry["reason"]] for entry in manifest.skipped[:_MOST_LISTED]]
        )


def _as_flag(name: str, value: Any) -> str:
    if name == "transform":
        return "(and a Python transform)"
    name = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    text = _as_text(name, value)
    return f"--{name} {shlex.quote(text[:_LONGEST_VALUE])}{'...' if len(text) > _LONGEST_VALUE else ''}"


def _as_text(name: str, value: Any) -> str:
    if not isinstance(value, list):
        return json.dumps(value) if isinstance(value, dict) else str(value)
    if name == "normalize":
        return ":".join(",".join(map(str, part)) for part in value)
    separator = {"resize": "x", "crop": "x", "pad": "x", "window": ":"}.get(name, ",")
    return separator.join("=".join(map(str, item)) if isinstance(item, list) else str(item) for item in value)


def _numbers(values: Sequence[float]) -> str:
    return ",".join(f"{value:.4g}" for value in values[:8]) + (",..." if len(values) > 8 else "")
