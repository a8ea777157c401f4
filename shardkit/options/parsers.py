"""Parsers of option values. Each takes command-line text, a Python value or stored JSON, and gives one checked form."""

import math
import operator
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

from shardkit.errors import redact
from shardkit.text import parse_size

MeanAndStd = tuple[tuple[float, ...], tuple[float, ...]]
"""Means, then standard deviations."""
Stack = tuple[str, tuple[str, ...], tuple[int, ...]]
"""A field's name, the columns or ranges of columns that it is made of, and its shape, which may be empty."""
_SMALLEST_SHARD_SIZE = 10_000  # Less is a forgotten unit, and would give a shard to each sample.


class RefusalError(Exception):
    """Raised by a parser that can say more than its usual advice. In the message, its text follows the flag."""


@dataclass(frozen=True)
class Parser:
    """How one sort of option value is read and checked."""

    convert: Callable[[Any], Any]
    """Raises TypeError, ValueError or ArithmeticError for a value that it does not take."""
    advice: str
    """What a user who gave such a value is told."""
    separators: str = ","
    """What stands between the items of a value on the command line, from the outermost level in."""
    repeatable: bool = False
    """Whether the flag may be given several times, its values adding up to one list."""


def _parser(advice: str, separators: str = ",", repeatable: bool = False) -> Callable[[Callable[[Any], Any]], Parser]:
    return lambda convert: Parser(convert, advice, separators, repeatable)


def is_folder_name(name: str) -> bool:
    """Whether a split of this name can be a visible folder directly under OUT."""
    return 0 < len(os.fsencode(name)) < 256 and name[0] != "." and not any(mark in name for mark in "/\\\0")


def is_range(names: Iterable[str] | None) -> bool:
    """Whether any of these names of columns is a range, such as MEL..VASC."""
    return any(".." in name for name in names or ())


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def _items(value: Any, separators: str = ",") -> list[Any]:
    if isinstance(value, str):
        return [item.strip() for item in re.split(f"[{separators}]", value)]
    return list(value) if isinstance(value, Iterable) else [value]


def _integer(value: Any, least: float = -(2**63), most: float = 2**63 - 1) -> int:
    number = int(value) if isinstance(value, str) else operator.index(value)
    _require(least <= number <= most and not isinstance(value, bool))
    return number


def _numbers(value: Any, separators: str = ",") -> tuple[float, ...]:
    numbers = tuple(map(float, _items(value, separators)))
    _require(numbers and all(map(math.isfinite, numbers)))
    return numbers


@_parser("Give zstd, zstd:LEVEL with a level from 1 to 22, or none")
def compression(value: Any) -> str | None:
    name, colon, level = _word(value).partition(":")
    if colon:
        return f"{name}:{_integer(level, 1, 22)}"
    return None if name == "none" else name


def _texts(value: Any) -> tuple[str, ...]:
    texts = tuple(map(str, _items(value)))
    _require(isinstance(value, Iterable) and texts and all(texts))
    return texts


def _distinct(names: Iterable[str]) -> tuple[str, ...]:
    counts = Counter(names)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise RefusalError(f"names {repeated[0]!r} twice. Give each name once.")
    return tuple(counts)


def _word(value: Any) -> str:
    word = str(value).lower()
    return {"jpg": "jpeg", "grey": "gray"}.get(word, word)


def _type_name(value: Any) -> str:
    if isinstance(value, type):
        import numpy as np  # Only here, so that `--help` does not wait for it.

        value = np.dtype(value)
    return _word(getattr(value, "name", value)).removeprefix("torch.")


def satisfying(test: Callable[[Any], object], advice: str) -> Parser:
    """A parser that keeps a value as it is, if it passes `test`."""

    def convert(value: Any) -> Any:
        _require(test(value))
        return value

    return Parser(convert, advice)


def choice(choices: tuple[str, ...], spell: Callable[[Any], str] = _word) -> Parser:
    return Parser(lambda value: choices[choices.index(spell(value))], f"Choose from: {', '.join(choices)}")


def whole(least: int = 1, most: float = math.inf) -> Parser:
    allowed = f"{least} or more" if most == math.inf else f"{least} to {most:,}"
    return Parser(partial(_integer, least=least, most=most), f"Give a whole number, {allowed}")


def _boolean(value: Any) -> bool:
    _require(value in (False, True))
    return bool(value)


switch = Parser(_boolean, "Give True or False")
word = Parser(_word, "Give a name")
count = whole()
workers = replace(count, convert=lambda value: -1 if value == -1 else count.convert(value))  # -1 is joblib's "all".
dataset_path = Parser(os.fsdecode, "Give a dataset's path")  # As everywhere, "" is the working directory.
mask_id = Parser(_integer, "Give an id such as 255")
byte_size = Parser(partial(parse_size, option="the size"), "Give a size such as 256MB or 1GiB")
pixel_value = Parser(_numbers, "Give a pixel value such as 0, or one per channel such as 124,116,104")
dtype = choice(
    ("uint8", "uint16", "uint32", "int8", "int16", "int32", "int64", "float16", "float32", "float64"), _type_name
)
names = Parser(lambda value: _distinct(_texts(value)), "Give a list such as a,b,c, with no empty item", repeatable=True)
sample_names = Parser(lambda value: tuple(map(redact, _texts(value))), names.advice)


@_parser("Give a name")
def text(value: Any) -> str:
    _require(isinstance(value, str | os.PathLike) and value != "")
    return os.fsdecode(value)


@_parser(byte_size.advice)
def shard_size(value: Any) -> int:
    if (size := byte_size.convert(value)) < _SMALLEST_SHARD_SIZE:
        raise RefusalError(f"is only {size:,} bytes. Give it a unit, as in {size}MB.")
    return size


@_parser("Give a number above 0, such as 4 or 30000/1001")
def rate(value: Any) -> float:
    number = float(Fraction(value) if isinstance(value, str) and "/" in value else value)
    _require(0 < number < math.inf)
    return number


@_parser("Give a list such as a=x,b, with no empty item. Each side of an = needs a value", ",=", repeatable=True)
def pairs(value: Any) -> tuple[tuple[str, str], ...]:
    """`a=x,b`, a mapping or a list of pairs, as (("a", "x"), ("b", "b"))."""
    given = list(value.items()) if isinstance(value, Mapping) else value
    if isinstance(given, list | tuple) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in given):
        found = tuple((str(name), str(item)) for name, item in given)
    else:
        parts = (item.partition("=") for item in _texts(value))
        found = tuple((name.strip(), (item if equals else name).strip()) for name, equals, item in parts)
    _require(found and all(map(all, found)))
    _distinct(name for name, _ in found)
    return found


@_parser("Give NAME=COLUMNS or NAME=COLUMNS:SHAPE, such as image=pixel0..pixel783:28x28", repeatable=True)
def stacks(value: Any) -> tuple[Stack, ...]:
    """COLUMNS may have commas in it, so only an = starts the next stack."""
    typed = [f"{name}={item}" for name, item in value.items()] if isinstance(value, Mapping) else _texts(value)
    found = []
    for each in re.split(r",(?=[^,]*=)", ",".join(typed)):
        name, _, rest = each.partition("=")
        columns, *shape = re.split(r":(?=[0-9]+(?:[xX][0-9]+)*$)", rest)
        _require(name.strip())
        found.append((name.strip(), _texts(columns), tuple(_integer(n, 1) for x in shape for n in _items(x, "xX"))))
    _distinct(name for name, _, _ in found)
    return tuple(found)


def stack_texts(found: Iterable[Stack]) -> list[str]:
    """The inverse of `stacks`."""
    return [f"{name}={','.join(items)}:{'x'.join(map(str, shape))}".removesuffix(":") for name, items, shape in found]


@dataclass(frozen=True, eq=False)
class Attachment:
    """What `--attach` gives for a field or, with no `field`, for all that a file names."""

    field: str
    values: Any
    """A file's path, or values in memory."""

    def __str__(self) -> str:
        source = redact(self.values) if isinstance(self.values, str) else "..."
        return f"{self.field}={source}" if self.field else source


@_parser("Give NAME=FILE for an array, a table's path, or a dict of arrays by field", repeatable=True)
def attachments(value: Any) -> tuple[Attachment, ...]:
    """A path may have commas in it, so only one that follows a file's extension starts the next."""
    found = []
    for item in value if isinstance(value, list | tuple) else [value]:
        if isinstance(item, Mapping):
            _require(all(isinstance(name, str) and name for name in item))
            found += [Attachment(n, os.fsdecode(v) if isinstance(v, os.PathLike) else v) for n, v in item.items()]
        elif isinstance(item, str):
            for each in re.sub(r"(\.[A-Za-z]\w*(?::[^,]*)?),", r"\1\0", item).split("\0"):
                name, equals, path = each.partition("=")
                is_named = equals and "/" not in name and not os.path.exists(each)
                found.append(Attachment(name, text.convert(path)) if is_named else Attachment("", text.convert(each)))
        else:
            found.append(Attachment("", text.convert(item)))
    _distinct(each.field for each in found if each.field)
    _require(found)
    return tuple(found)


def attachment_texts(found: Iterable[Attachment]) -> list[str]:
    """For the manifest. Folders are left out, so that a rerun may start elsewhere."""
    return [re.sub(r"[^=]*[/\\](.*[/\\])?", "", str(each)) for each in found]


@_parser("Give shares that add up to 1, such as train=0.8,val=0.2", ",=", repeatable=True)
def shares(value: Any) -> tuple[tuple[str, float], ...]:
    found = {name: float(share) for name, share in pairs.convert(value)}
    _require(len(found) > 1 and min(found.values()) > 0 and math.isclose(sum(found.values()), 1, abs_tol=0.0011))
    if unusable := [name for name in found if not is_folder_name(name)]:
        raise RefusalError(f"has {unusable[0]!r}, which cannot name a folder. Use a plain name such as train.")
    _distinct(name.lower() for name in found)
    return tuple(found.items())


@_parser("Give a size in pixels such as 224, HxW such as 192x256, or DxHxW for volumes", "x")
def side_or_size(value: Any) -> int | tuple[int, ...]:
    lengths = tuple(_integer(item, 1, 2**31) for item in _items(value, "xX\N{MULTIPLICATION SIGN}"))
    _require(1 <= len(lengths) <= 3)
    return lengths[0] if len(lengths) == 1 else lengths


@_parser(side_or_size.advice, "x")
def size(value: Any) -> tuple[int, ...]:
    """One number stands for a square."""
    lengths = side_or_size.convert(value)
    return (lengths, lengths) if isinstance(lengths, int) else lengths


@_parser("Give imagenet, auto, or means and deviations above 0 such as 0.5,0.5,0.5:0.2,0.2,0.2", ":,")
def normalization(value: Any) -> str | MeanAndStd:
    if isinstance(value, str) and value.lower() in ("imagenet", "auto"):
        return value.lower()
    mean, std = map(_numbers, _items(value, ":"))
    _require(min(std) > 0 and (len(mean) == len(std) or 1 in (len(mean), len(std))))
    return mean, std


@_parser("Give LOW:HIGH with LOW below HIGH, such as -1000:400", ":")
def window(value: Any) -> tuple[float, float]:
    low, high = _numbers(value, ":")
    _require(low < high)
    return low, high


@_parser("Give field names, such as left,right", repeatable=True)
def field_names(value: Any) -> tuple[str, ...]:
    """Unlike `names`, it takes an empty list."""
    found = tuple(_items(value))
    _require(all(isinstance(name, str) and name for name in found))
    return found


BOX_FORMS = ("xyxy", "xywh", "cxcywh")


class FieldForm(NamedTuple):
    """A field of coordinates and the form that it has in the source, as in `bbox:xywh:relative`."""

    name: str
    order: str = "xyxy"
    is_relative: bool = False

    @classmethod
    def parse(cls, text: str) -> "FieldForm":
        """Only the known words count, since a field's name may have a colon in it."""
        name, *words = text.split(":")
        order, is_relative = "xyxy", False
        while words and words[-1].lower() in (*BOX_FORMS, "relative"):
            last = words.pop().lower()
            order, is_relative = (order, True) if last == "relative" else (last, is_relative)
        return cls(":".join([name, *words]), order, is_relative)

    def __str__(self) -> str:
        return self.name + ("" if self.order == "xyxy" else f":{self.order}") + ":relative" * self.is_relative


@_parser("Give FIELD[:xyxy|xywh|cxcywh][:relative], such as bbox:xywh", repeatable=True)
def box_fields(value: Any) -> tuple[str, ...]:
    return tuple(str(FieldForm.parse(text)) for text in field_names.convert(value))


@_parser("Give FIELD or FIELD:relative, such as left,right", repeatable=True)
def point_fields(value: Any) -> tuple[str, ...]:
    found = box_fields.convert(value)
    _require(all(FieldForm.parse(text).order == "xyxy" for text in found))
    return found


@_parser("Give one sample's axes in order, from h, w, c and d (depth) or t (time), such as chw or dhw")
def axes(value: Any) -> str:
    letters = str(value).lower()
    _require(len(set(letters)) == len(letters) and set(letters) - {"c"} in map(set, ("hw", "dhw", "thw")))
    return letters


@_parser("Give the way that each axis points, as one each of L or R, P or A, and I or S, such as RAS")
def orientation(value: Any) -> str:
    letters = str(value).upper()
    _require(sorted("LRPAIS".index(letter) // 2 for letter in letters) == [0, 1, 2])
    return letters


@_parser("Give the size of a voxel in the scans' units, such as 1 or 1x1x1.5", "x")
def spacing(value: Any) -> tuple[float, ...]:
    lengths = _numbers(value, "xX\N{MULTIPLICATION SIGN}")
    _require(len(lengths) in (1, 3) and min(lengths) >= 1e-9)
    return lengths * (3 // len(lengths))


@_parser("Give OLD=NEW pairs of ids, each OLD once, such as 255=1,128=2", ",=", repeatable=True)
def id_pairs(value: Any) -> tuple[tuple[int, int], ...]:
    items = value.items() if isinstance(value, Mapping) else (_items(item, "=") for item in _items(value))
    found = tuple((_integer(old), _integer(new)) for old, new in items)
    _require(len(dict(found)) == len(found))
    return found
