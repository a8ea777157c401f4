"""Reading other people's shards: the form of each value, and the fields that fit all the forms seen."""

import json
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardkit.errors import BadSampleError, DataError
from shardkit.formats import example
from shardkit.formats.codecs import FEATURE, FEATURE_LIST, MESSAGE, NPY, ORIGINAL, RAW, RECORD, codec_of
from shardkit.formats.container import RESERVED_NAMES, Entry, Measures, Placement
from shardkit.formats.containers.tar import Member, read_groups
from shardkit.formats.containers.tfrecord import Frame, read_frames
from shardkit.formats.npy import read_npy, read_npy_header
from shardkit.formats.roles import ROLES, Role
from shardkit.formats.scan.stream import ShardInput
from shardkit.formats.schema import Field
from shardkit.kernels.gather import crc32c
from shardkit.pixels.decode import open_picture
from shardkit.pixels.picture import suffix_of

MAX_FIELDS = 1000
WHOLE_RECORD = "__record__"
"""The name of the item that is a whole TFRecord record, kept in case some records are not Examples."""
_RECORD_FIELD = Field("record", "bytes", encoding=RECORD)
_TEXT_SUFFIXES = ("txt", "text", "transcript")
_JSON_SUFFIXES = ("json", "jsn")
_TAKEN_NAMES = (*RESERVED_NAMES, WHOLE_RECORD, "__index__")
_LONGEST_INLINE = 256
_LARGEST_HELD = 32 << 20  # Of a larger member only the start is looked at, unless it must be decoded.
_INTEGER_SUFFIXES = ("cls", "cls2", "index", "inx", "id")
_INTEGER = re.compile(rb"\s*[-+]?\d{1,19}\s*")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1a]")
_NUMBER_TYPES = {example.FLOATS: "float32", example.INTEGERS: "int64"}

Extent = tuple[int, int, int]
"""Offset, length and checksum."""


class Form(NamedTuple):
    """The type of one value in another program's shard. A field is chosen to hold the forms of all its values."""

    kind: str
    """number, array, text, json, bytes, picture (an image left as bytes), ragged, empty, or a role's name."""
    holder: str = ""
    """What the value is wrapped in: nothing, "npy", "feature" (with one value), "list" or "steps"."""
    dtype: str | None = None
    axes: int = 0
    direct: bool = True
    """For an array, whether its bytes are raw values. For text or JSON, whether it is short enough for the index.

    For an image, whether it is RGB.
    """


class Item(NamedTuple):
    """One value of one sample."""

    form: Form
    outer: Extent
    """The member or message."""
    inner: Extent
    """The value's own bytes inside it."""
    shape: tuple[int, ...] = ()
    value: Any = None
    text: str | None = None


class ForeignSample(NamedTuple):
    name: str
    start: int
    size: int
    items: dict[str, Item]


def read_foreign_samples(
    stream: ShardInput, container: str, roles: Mapping[str, str], whole: bool = True
) -> Iterator[ForeignSample]:
    """Each sample. `roles` names the fields whose image headers are read."""
    if container == "tfrecord":
        for number, frame in enumerate(read_frames(stream)):
            name = f"{os.path.basename(stream.path)}:{number}"
            items = _record_items(frame, roles, f"{stream.path}, record {number}")
            yield ForeignSample(name, frame.start, frame.size, items)
        return
    for group in read_groups(stream, lambda field, member: _member_item(stream, member, field, roles), whole):
        yield ForeignSample(*group[:3], {_usable(field): item for field, item in group.members.items()})


def _usable(name: str) -> str:
    return name.lstrip("_") if name in _TAKEN_NAMES else name


def _member_item(stream: ShardInput, member: Member, field: str, roles: Mapping[str, str]) -> Item:
    suffix, what = field.rpartition(".")[2], f"the member {member.name!r}"
    needed = field in roles or suffix in (*_TEXT_SUFFIXES, *_JSON_SUFFIXES)
    data = stream.read(member.size if needed else min(member.size, _LARGEST_HELD), what)
    try:
        header = read_npy_header(data, member.size) if suffix == "npy" and not needed else None
    except ValueError:
        header = None
    lead = header.size if header else 0
    checksum, inner_checksum = crc32c(data), crc32c(memoryview(data)[lead:]) if header else 0
    for more in stream.steps(member.size - len(data), what):
        checksum, inner_checksum = crc32c(more, checksum), crc32c(more, inner_checksum)
    outer = (member.offset, member.size, checksum)
    if field in roles:
        return _image_item(data, ROLES[roles[field]], "", outer, outer, f"{stream.path}, member {member.name!r}")
    if header is None:
        return _plain_item(data, suffix, outer)
    inner = (member.offset + lead, member.size - lead, inner_checksum)
    if not header.shape:
        return Item(Form("number", "npy", header.dtype.name), outer, inner, value=read_npy(data)[()])
    return Item(Form("array", "npy", header.dtype.name, len(header.shape), header.is_raw), outer, inner, header.shape)


def _plain_item(data: bytes, suffix: str, extent: Extent) -> Item:
    """A member as WebDataset decodes it by suffix, except that nothing is unpickled or run."""
    short = len(data) <= _LONGEST_INLINE
    try:
        if suffix in _INTEGER_SUFFIXES and short and _INTEGER.fullmatch(data) and abs(int(data)) < 2**63:
            return Item(Form("number", "", "int64"), extent, extent, value=int(data), text=data.decode())
        if suffix in _TEXT_SUFFIXES or (suffix in _INTEGER_SUFFIXES and short):
            text = data.decode()
            return Item(Form("text", direct=short), extent, extent, text=text if short else None)
        if suffix in _JSON_SUFFIXES:
            value = json.loads(data)
            return Item(Form("json", direct=short), extent, extent, value=value if short else None)
    except (ValueError, RecursionError):
        pass
    return Item(Form("picture" if suffix_of(data) else "bytes"), extent, extent)


def _image_item(data: bytes, role: Role, holder: str, outer: Extent, inner: Extent, origin: str) -> Item:
    try:
        picture = open_picture(data, None)
    except BadSampleError as error:
        raise BadSampleError(f"{origin}: {error} Leave out --{role.name} to read the field as bytes.") from error
    is_rgb = role.has_channels and picture.default_color == "rgb"
    shape = (*picture.size, 3 if is_rgb else picture.channels) if role.has_channels else picture.size
    return Item(Form(role.name, holder, picture.dtype.name, len(picture.size), is_rgb), outer, inner, shape)


def _record_items(frame: Frame, roles: Mapping[str, str], origin: str) -> dict[str, Item]:
    extent = _extent(frame, (0, len(frame.data)))
    try:
        features, lists = example.parse_example(frame.data)
        items = {
            _usable(name): _feature_item(frame, feature, roles.get(name), f"{origin}, feature {name!r}")
            for name, feature in sorted(features.items())
            if feature.kind != example.EMPTY
        }
        for name, steps in sorted(lists.items()):
            items[f"{name}/steps" if name in features else _usable(name)] = _steps_item(frame, steps)
    except ValueError:
        return {WHOLE_RECORD: Item(Form("bytes"), extent, extent)}
    return {**items, WHOLE_RECORD: Item(Form("empty"), extent, extent)}


def _feature_item(frame: Frame, feature: example.Feature, role: str | None, origin: str) -> Item:
    outer = _extent(frame, feature.span)
    inner = _extent(frame, feature.runs[0]) if len(feature.runs) == 1 else (outer[0], 0, 0)
    if not any(feature.kind == example.BYTES or end > start for start, end in feature.runs):
        return Item(Form("empty", "list"), outer, inner, (0,))
    if feature.kind != example.BYTES:
        numbers = example.numbers_of(frame.data, feature)
        direct = feature.kind == example.FLOATS and len(feature.runs) == 1
        kind, holder = ("number", "feature") if len(numbers) == 1 else ("array", "list")
        form = Form(kind, holder, _NUMBER_TYPES[feature.kind], 1, direct)
        return Item(form, outer, inner, numbers.shape, numbers[0])
    values = [frame.data[start:end] for start, end in feature.runs]
    if len(values) > 1:
        return Item(Form("text" if all(map(_is_text, values)) else "bytes", "list"), outer, inner)
    if role:
        return _image_item(values[0], ROLES[role], "feature", outer, inner, origin)
    if not _is_text(values[0]):
        return Item(Form("picture" if suffix_of(values[0]) else "bytes", "feature"), outer, inner)
    short = len(values[0]) <= _LONGEST_INLINE
    return Item(Form("text", "feature", direct=short), outer, inner, text=values[0].decode() if short else None)


def _steps_item(frame: Frame, feature_list: example.FeatureList) -> Item:
    extent, steps = _extent(frame, feature_list.span), feature_list.steps
    kinds = {step.kind for step in steps}
    if not steps:
        return Item(Form("empty", "steps"), extent, extent, (0, 0))
    counts = {len(example.numbers_of(frame.data, step)) for step in steps if step.kind != example.BYTES}
    if example.BYTES in kinds:
        values = (frame.data[start:end] for step in steps if step.kind == example.BYTES for start, end in step.runs)
        return Item(Form("text" if all(map(_is_text, values)) else "bytes", "steps"), extent, extent)
    if len(kinds) > 1 or len(counts) > 1 or example.EMPTY in kinds:
        return Item(Form("ragged", "steps"), extent, extent)
    return Item(
        Form("array", "steps", _NUMBER_TYPES[kinds.pop()], 2, False), extent, extent, (len(steps), counts.pop())
    )


def _extent(frame: Frame, span: example.Span) -> Extent:
    start, end = span
    return frame.offset + start, end - start, crc32c(memoryview(frame.data)[start:end])


def _is_text(value: bytes) -> bool:
    """Features have no text type. Raw pixels can be valid UTF-8, but hardly without control characters."""
    try:
        return not _CONTROL.search(value[:1024].decode(errors="ignore")) and not _CONTROL.search(value.decode())
    except UnicodeDecodeError:
        return False


class FieldSurvey:
    """How often each field has taken each form."""

    def __init__(self) -> None:
        self.forms: dict[str, Counter[Form]] = {}

    def add(self, sample: ForeignSample, path: str) -> None:
        for name, item in sample.items.items():
            self._counts(name, path)[item.form] += 1

    def merge(self, other: "FieldSurvey", path: str) -> None:
        for name, counts in other.forms.items():
            self._counts(name, path).update(counts)

    def fields(self) -> tuple[Field, ...]:
        """The narrowest fields that hold all that was seen, with every axis taken to vary."""
        if Form("bytes") in self.forms.get(WHOLE_RECORD, ()):
            return (_RECORD_FIELD,)
        return tuple(_field(name, forms) for name, forms in self.forms.items() if name != WHOLE_RECORD)

    def pictures(self) -> list[str]:
        """The bytes fields that mostly hold one image file."""
        return [
            field.name
            for field in self.fields()
            if field.kind == "bytes"
            and codec_of(field).is_verbatim
            and 2 * sum(count for form, count in self.forms[field.name].items() if form.kind == "picture")
            >= self.forms[field.name].total()
        ]

    def notices(self) -> list[str]:
        """A notice for each field that is read as bytes although some of its values could be decoded."""
        if (fields := self.fields()) == (_RECORD_FIELD,):
            counts = self.forms[WHOLE_RECORD]
            return [
                f"{counts[Form('bytes')]:,} of {counts.total():,} records are neither Example nor SequenceExample, "
                "so each record is the bytes field 'record'."
            ]
        return [
            f"The field {field.name!r} is read as bytes, because its values differ in type or cannot all be decoded."
            for field in fields
            if field.kind == "bytes"
            and any(
                form.dtype or (form.kind in ("json", "text") and not form.holder) for form in self.forms[field.name]
            )
        ]

    def _counts(self, name: str, path: str) -> Counter[Form]:
        if name not in self.forms:
            if len(self.forms) > MAX_FIELDS:
                raise DataError(
                    f"{path}: the samples have over {MAX_FIELDS:,} different fields, such as {name!r}. In a tar, all "
                    "after a file name's first dot is the field: unpack the shards and convert the folder instead."
                )
            self.forms[name] = Counter()
        return self.forms[name]


def entry_of(sample: ForeignSample, fields: Sequence[Field], row: int) -> Entry:
    """A sample's index entry, under fields from a survey that included it."""
    entry = Entry(row, sample.name, sample.start, sample.size, {}, {}, {})
    for field in fields:
        item = sample.items.get(WHOLE_RECORD if field.encoding == RECORD else field.name)
        if item is None:
            continue
        if field.inline:
            entry.values[field.name] = (item.text or "") if field.kind == "text" else item.value
            continue
        codec = codec_of(field)
        is_bare = codec.keeps_file or (codec.is_verbatim and (field.kind == "array" or item.form.holder != "npy"))
        offset, length, checksum = item.inner if is_bare else item.outer
        entry.placements[field.name] = Placement(item.shape, [offset], [length], [checksum])
        if field.role:
            entry.measures[field.name] = Measures(original_size=item.shape[: field.spatial_axes])
    return entry


def _field(name: str, forms: Collection[Form]) -> Field:
    """The narrowest field that holds values of all these forms."""
    kinds, holders = {form.kind for form in forms}, {form.holder for form in forms}
    if role := next((role for role in ROLES.values() if role.name in kinds), None):
        return _image_field(name, forms, role)
    if "steps" in holders:
        return (
            _list_field(name, forms, FEATURE_LIST, 2) if len(holders) == 1 else Field(name, "bytes", encoding=MESSAGE)
        )
    if "list" in holders:
        return _list_field(name, forms, FEATURE, 1)
    direct, dtype, axes = all(form.direct for form in forms), _common_type(forms), {form.axes for form in forms}
    if kinds == {"number"} and dtype:
        return Field(name, "number", dtype, inline=True)
    if kinds == {"array"} and dtype and len(axes) == 1:
        is_raw = direct and len({form.dtype for form in forms}) == 1
        return Field(name, "array", dtype, (None,) * axes.pop(), encoding=RAW.name if is_raw else NPY)
    if "feature" in holders and "number" in kinds:
        return Field(name, "bytes", encoding=MESSAGE)
    if kinds == {"json"}:
        return Field(name, "json", inline=direct)
    if kinds <= {"text", "number"} and "npy" not in holders:
        return Field(name, "text", inline=direct)
    return Field(name, "bytes")


def _list_field(name: str, forms: Collection[Form], encoding: str, axes: int) -> Field:
    filled = [form for form in forms if form.kind != "empty"]
    kinds, dtypes = {form.kind for form in filled}, {form.dtype for form in filled}
    if kinds <= {"number", "array"} and len(dtypes) == 1:
        is_raw = all(form.direct for form in filled)
        return Field(name, "array", dtypes.pop(), (None,) * axes, encoding=RAW.name if is_raw else encoding)
    return Field(name, "bytes" if kinds & {"bytes", "picture"} else "json", encoding=encoding)


def _image_field(name: str, forms: Collection[Form], role: Role) -> Field:
    dtype, counts = _common_type(forms), {form.axes for form in forms}
    alike = len({(form.dtype, form.direct) for form in forms}) == 1 or not role.has_channels  # Ids may be widened.
    if {form.kind for form in forms} != {role.name} or dtype is None or not alike or len(counts) > 1:
        found = sorted({_describe(form) if form.kind == role.name else "other values" for form in forms})
        raise DataError(
            f"The field {name!r} is not one kind of image in all samples: it holds {' and '.join(found)}. "
            f"Leave out --{role.name} to read it as bytes."
        )
    axes = ("dhw" if counts == {3} else "hw") + ("c" if role.has_channels else "")
    color = None if not role.has_channels else "rgb" if all(form.direct for form in forms) else "keep"
    return Field(name, "array", dtype, (None,) * len(axes), role.name, axes, ORIGINAL.name, color)


def _describe(form: Form) -> str:
    return f"{form.dtype} {'stacks' if form.axes == 3 else 'colour pictures' if form.direct else 'bands'}"


def _common_type(forms: Collection[Form]) -> str | None:
    """A type that holds each of the forms' values exactly."""
    if not all(form.dtype for form in forms):
        return None
    dtypes = [np.dtype(form.dtype) for form in forms]
    common = np.result_type(*dtypes)
    whole = {dtype.kind in "biu" for dtype in (*dtypes, common)}
    return common.name if len(whole) == 1 else None
