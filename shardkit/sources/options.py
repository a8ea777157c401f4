"""The options that say which samples and fields a source gives."""

import math
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from dataclasses import fields as dataclass_fields
from fractions import Fraction
from typing import Any

from shardkit.errors import UsageError, redact
from shardkit.sources import files
from shardkit.storage.sizes import parse_size


@dataclass(frozen=True)
class SourceOptions:
    """Checked values of the source options. Build it with `parse`."""

    rows: bool = False
    frames: bool = False
    root: str | None = None
    label: tuple[str, ...] | None = None
    one_hot: tuple[str, ...] | None = None
    classes: tuple[str, ...] | None = None
    fields: tuple[tuple[str, str], ...] | None = None
    """Pairs of a field's new name and its name in the source."""
    only: tuple[str, ...] | None = None
    split: tuple[tuple[str, float], ...] | None = None
    """Pairs of a split's name and its share."""
    split_by: str | None = None
    group_by: str | None = None
    seed: int = 0
    fps: float | None = None
    num_frames: int | None = None
    max_frames: int | None = None
    max_sample_bytes: int = 4 << 30
    max_fields: int = 10_000
    max_json_depth: int = 64

    @classmethod
    def parse(cls, **raw: Any) -> "SourceOptions":
        """Options from command-line text or Python values. None stands for the default."""
        options = cls(**{name: _PARSERS[name](value, flag(name)) for name, value in raw.items() if value is not None})
        for first, second in _EXCLUSIVE:
            if getattr(options, first) and getattr(options, second):
                raise UsageError(f"{flag(first)} and {flag(second)} cannot be used together. Choose one.")
        if options.group_by and not options.split:
            raise UsageError("--group-by keeps groups whole under --split. Add --split, such as train=0.8,val=0.2.")
        return options

    def to_json(self) -> dict[str, Any]:
        """JSON values that `parse` turns back into these options, less the credentials of any URL."""
        values = {field.name: as_lists(getattr(self, field.name)) for field in dataclass_fields(self)}
        return {**values, "root": self.root and redact(self.root)}

    def spelled_as(self, known: Collection[str]) -> "SourceOptions":
        """These options, with field names that differ from one in `known` only in letter case replaced by it."""
        folded = Counter(name.lower() for name in known)
        spellings = {name.lower(): name for name in known if folded[name.lower()] == 1}

        def spell(name: str) -> str:
            whole = spellings.get(name.lower())
            return whole or "..".join(spellings.get(end.lower(), end) for end in name.split(".."))

        return replace(
            self,
            label=self.label and tuple(map(spell, self.label)),
            one_hot=self.one_hot and tuple(map(spell, self.one_hot)),
            fields=self.fields and tuple((new, spell(old)) for new, old in self.fields),
            split_by=self.split_by and spell(self.split_by),
            group_by=self.group_by and spell(self.group_by),
        )

    def named_fields(self) -> set[str]:
        """The fields that options ask for, by their names in the source."""
        sources = dict(self.fields or ())
        others = (*(self.label or ()), *(self.one_hot or ()), self.split_by, self.group_by)
        return {*sources.values(), *(sources.get(name, name) for name in others if name)}


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def is_folder_name(name: str) -> bool:
    """Whether a split of this name can be a visible folder directly under OUT."""
    return 0 < len(os.fsencode(name)) < 256 and name[0] != "." and not any(mark in name for mark in "/\\\0")


def as_lists(value: Any) -> Any:
    return [as_lists(item) for item in value] if isinstance(value, tuple) else value


def _switch(value: Any, option: str) -> bool:
    if not isinstance(value, bool):
        raise UsageError(f"{option} cannot be {value!r}. Give True or False.")
    return value


def _text(value: Any, option: str) -> str:
    if not isinstance(value, str | os.PathLike) or value == "":
        raise UsageError(f"{option} cannot be {value!r}. Give a name.")
    return os.fsdecode(value)


def parse_count(value: Any, option: str, least: int = 1, most: int | None = None) -> int:
    text = str(value).strip()
    if not text.isdecimal() or int(text) < least or (most is not None and int(text) > most):
        allowed = f"{least} or more" if most is None else f"{least} to {most:,}"
        raise UsageError(f"{option} cannot be {value!r}. Give a whole number, {allowed}.")
    return int(text)


def _rate(value: Any, option: str) -> float:
    try:
        number = float(Fraction(value) if isinstance(value, str) and "/" in value else value)
    except (TypeError, ValueError, ArithmeticError):
        number = math.nan
    if not 0 < number < math.inf:
        raise UsageError(f"{option} cannot be {value!r}. Give a number above 0, such as 4 or 30000/1001.")
    return number


def _items(value: Any, option: str) -> list[str]:
    if isinstance(value, str):
        items = [item.strip() for item in value.split(",")]
    else:
        items = [str(item) for item in value] if isinstance(value, Iterable) else []
    if not items or "" in items:
        raise UsageError(f"{option} cannot be {value!r}. Give a list such as a,b,c, with no empty item.")
    return items


def _check_distinct(names: Iterable[str], option: str) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UsageError(f"{option} names {repeated[0]!r} twice. Give each name once.")


def _names(value: Any, option: str) -> tuple[str, ...]:
    names = _items(value, option)
    _check_distinct(names, option)
    return tuple(names)


def _lines(path: str, option: str) -> list[str]:
    if not files.exists(path) or files.is_folder(path):
        raise UsageError(f"{path}: there is no such file. {option} takes a text file with one name on each line.")
    data = files.read(path)
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):
        text = data.decode("utf-16", "replace")
    else:
        text = data.decode("utf-8-sig", "surrogateescape")
    lines = [line.strip() for line in text.replace("\r", "\n").split("\n") if line.strip()]
    if not lines:
        raise UsageError(f"{path}: the file is empty. {option} takes a text file with one name on each line.")
    return lines


def _classes(value: Any, option: str) -> tuple[str, ...]:
    if isinstance(value, str | os.PathLike):
        path = os.fsdecode(value)
        is_file = files.exists(path) and not files.is_folder(path)
        if is_file or isinstance(value, os.PathLike) or path.lower().endswith(".txt"):
            value = _lines(path, option)
    return _names(value, option)


def _only(value: Any, option: str) -> tuple[str, ...]:
    if isinstance(value, str | os.PathLike):
        return tuple(map(redact, _lines(os.fsdecode(value), option)))
    return tuple(map(redact, _items(value, option)))


def _pairs(value: Any, option: str) -> list[tuple[str, str]]:
    """`a=x,b`, a mapping or a list of pairs, as [("a", "x"), ("b", "b")]."""
    given = list(value.items()) if isinstance(value, Mapping) else value
    if isinstance(given, list | tuple) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in given):
        pairs = [(str(name), str(item)) for name, item in given]
    else:
        parts = (item.partition("=") for item in _items(value, option))
        pairs = [(name.strip(), (item if equals else name).strip()) for name, equals, item in parts]
    if not pairs or not all(name and item for name, item in pairs):
        raise UsageError(f"{option} cannot be {value!r}. Each side of an = needs a value.")
    _check_distinct((name for name, _ in pairs), option)
    return pairs


def _shares(value: Any, option: str) -> tuple[tuple[str, float], ...]:
    pairs = _pairs(value, option)
    try:
        shares = {name: float(share) for name, share in pairs}
    except ValueError:
        shares = {}
    total = sum(shares.values())
    if len(shares) < 2 or min(shares.values()) <= 0 or not math.isclose(total, 1, abs_tol=0.0011):
        raise UsageError(f"{option} cannot be {value!r}. Give shares that add up to 1, such as train=0.8,val=0.2.")
    if unusable := [name for name in shares if not is_folder_name(name)]:
        raise UsageError(f"{option}: {unusable[0]!r} cannot name a folder. Use a plain name such as train.")
    _check_distinct((name.lower() for name in shares), option)
    return tuple(shares.items())


_PARSERS: dict[str, Callable[[Any, str], Any]] = {
    "rows": _switch,
    "frames": _switch,
    "root": _text,
    "label": _names,
    "one_hot": _names,
    "classes": _classes,
    "fields": lambda value, option: tuple(_pairs(value, option)),
    "only": _only,
    "split": _shares,
    "split_by": _text,
    "group_by": _text,
    "seed": lambda value, option: parse_count(value, option, least=0),
    "fps": _rate,
    "num_frames": parse_count,
    "max_frames": parse_count,
    "max_sample_bytes": parse_size,
    "max_fields": parse_count,
    "max_json_depth": parse_count,
}
_EXCLUSIVE = (("label", "one_hot"), ("split", "split_by"), ("rows", "frames"))
