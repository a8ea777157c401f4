"""Objects nested in one value, as Hugging Face and torchvision have them: a dict of lists, or a list of dicts."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from shardkit.options import SourceOptions
from shardkit.options.parsers import FieldForm

_BOXES = re.compile("(b|bounding_?)?box(es|s)?", re.I)


def members_of(values: Iterable[Any]) -> list[str]:
    """The keys of these values, or of their items."""
    records = (record for value in values for record in (value if isinstance(value, list) else [value]))
    return list(dict.fromkeys(str(key) for record in records if isinstance(record, Mapping) for key in record))


def boxes_among(values: Iterable[Any]) -> str | None:
    """The member of these values that is named like boxes."""
    return next(filter(_BOXES.fullmatch, members_of(values)), None)


def member(value: Any, name: str) -> Any:
    """A member's row for each box. An empty value holds no box."""
    if isinstance(value, list):
        return [record.get(name) if isinstance(record, Mapping) else None for record in value]
    return [] if value is None or value.get(name) is None else value[name]


def titles_of(holder: str, members: Iterable[str], taken: Collection[str]) -> dict[str, str]:
    """The name of each member's field. One that is taken gets that of its holder as a prefix."""
    return {name: f"{holder}_{name}" if name in taken else name for name in members}


def source_names(texts: Sequence[str], options: SourceOptions) -> list[str]:
    """The names that fields, given as in `bbox:xywh`, have before --fields renames them."""
    names = (FieldForm.parse(text).name for text in texts)
    return [dict(options.fields or ()).get(name, name) for name in names]
