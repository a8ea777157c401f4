"""`Block`: many samples on their way into a shard, as arrays for each field."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardkit.formats.codecs import codec_of, encode_json
from shardkit.formats.schema import Field, role_of
from shardkit.kernels.pack import Packed, Piece, Slices


class Payloads(NamedTuple):
    """One field's stored bytes for each sample of a block, each in one part, and what the index keeps about them."""

    contents: Slices
    shapes: NDArray[np.int64]
    suffixes: Sequence[str] = ("",)
    """The file extension of encoded contents: one for all, or one for each."""
    original_sizes: NDArray[np.int64] | None = None
    """None for a field that is no image or mask."""
    measured: NDArray[Any] | Sequence[NDArray[Any]] = ()
    """Each image's moments, as one array, or each mask's foreground."""

    @classmethod
    def of_rows(cls, rows: NDArray[Any], moments: NDArray[np.float64] | None = None) -> "Payloads":
        """Arrays that are stored raw. With `moments` they are images, whose original size is their stored one."""
        shapes = np.tile(np.array(rows.shape[1:], np.int64), (len(rows), 1))
        payloads = cls(Slices.of_rows(rows)._replace(is_checked=True), shapes)
        return payloads if moments is None else payloads._replace(original_sizes=shapes[:, :-1], measured=moments)

    def notes(self, field: Field) -> list[Piece]:
        """Each sample's entry for this field in `notes_of`, as JSON text. No pieces if there is none."""
        note: dict[str, list[Piece]] = {}
        if field.kind == "array" and not codec_of(field).is_verbatim:
            note["shape"] = [for_each_shape(self.shapes, encode_json)]
        if self.original_sizes is None:
            return json_object(**note) if note else []
        note["original_size"], key = [for_each_shape(self.original_sizes, encode_json)], role_of(field).measure or ""
        if isinstance(self.measured, np.ndarray):
            note[key] = [json_texts(self.measured)]
            return json_object(**note)
        *pieces, end = json_object(**note)
        texts = [b',"%b":%b' % (key.encode(), encode_json(run.tolist())) if len(run) else b"" for run in self.measured]
        return [*pieces, joined(texts), end]


@dataclass
class Block:
    """Samples that all have every field, and no frames or tiles. Each array's first axis counts the samples."""

    rows: NDArray[np.int64]
    names: NDArray[np.object_]
    values: dict[str, NDArray[Any]] = field(default_factory=dict)
    """Inline fields: numbers, label vectors, and as objects text and the text of JSON."""
    payloads: dict[str, Payloads] = field(default_factory=dict)
    packed: Packed = field(init=False)
    """The samples as a shard holds them. The thread that loaded them sets it, last."""

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def nbytes(self) -> int:
        held = sum(len(payloads.contents.data) for payloads in self.payloads.values())
        return held + len(self.packed.data) + sum(array.nbytes for array in self.values.values())

    def notes(self, fields: Sequence[Field]) -> list[Piece]:
        """Each sample's `notes_of` as JSON text. No pieces if there are no notes."""
        notes = {field.name: self.payloads[field.name].notes(field) for field in fields if not field.inline}
        return json_object(**{name: note for name, note in notes.items() if note}) if any(notes.values()) else []


def for_each_shape(shapes: NDArray[np.int64], make: Callable[[tuple[int, ...]], bytes]) -> Piece:
    """`make(shape)` for each sample. It is called once for each distinct shape."""
    if (shapes == shapes[0]).all():
        return make(tuple(shapes[0].tolist()))
    each = list(map(tuple, shapes.tolist()))
    made = {shape: make(shape) for shape in set(each)}
    return joined([made[shape] for shape in each])


def joined(items: Sequence[bytes]) -> Slices:
    """One item for each sample, end to end."""
    lengths = np.fromiter(map(len, items), np.int64, len(items))
    return Slices(b"".join(items), np.cumsum(lengths) - lengths, lengths)


def json_object(**entries: list[Piece]) -> list[Piece]:
    """A compact JSON object, from the JSON text of its values. It needs at least one."""
    pieces: list[Piece] = []
    for key, value in entries.items():
        pieces += [f"{',' if pieces else '{'}{json.dumps(key)}:".encode(), *value]
    return [*pieces, b"}"]


def json_texts(values: NDArray[Any]) -> Slices:
    """Each row as compact JSON, which for a whole number is its digits."""
    # One text for all rows is cut at its separators. JSON escapes any NUL in a string, so these cannot be mistaken.
    text = np.frombuffer(bytearray(json.dumps(values.tolist(), separators=("\0", ":")), "ascii"), np.uint8)
    separators, each = np.flatnonzero(text == 0), math.prod(values.shape[1:])
    text[separators] = ord(",")
    bounds = np.concatenate([[0], separators[each - 1 :: each], [len(text) - 1]])
    return Slices(text, bounds[:-1] + 1, np.diff(bounds) - 1)


def encoded_texts(texts: NDArray[np.object_]) -> Slices:
    """Each text as `encode_text` gives it, end to end."""
    return joined(list(map(str.encode, texts.tolist(), repeat("utf-8"), repeat("surrogatepass"))))
