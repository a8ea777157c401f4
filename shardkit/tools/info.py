"""What `shardkit info` reports: a dataset's manifest, and code that reads its shards without shardkit."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlparse

from shardkit.errors import printable
from shardkit.formats.codecs import ZSTD, codec_of
from shardkit.formats.containers.tar import is_class_label, is_npy_value, member_stem
from shardkit.formats.manifest import Manifest, datasets_in, read_manifest
from shardkit.formats.schema import Field
from shardkit.options import Options, option_names
from shardkit.storage import open_store
from shardkit.storage.store import Store
from shardkit.storage.urls import is_url

_FIRST_SHARD = re.compile(r"shard-00000-of-(\d{5})([\w.-]*)")
_KIND_SUFFIXES = {"text": "txt", "json": "json", "bytes": "bin"}
_PICTURE_DECODERS = {
    "jpeg": "tf.io.decode_jpeg({data}, dct_method='INTEGER_ACCURATE')",
    "png": "tf.io.decode_png({data}, dtype=tf.{dtype})",
}
"""The codecs that Pillow and TensorFlow decode, with TensorFlow's call. The code leaves any other as bytes."""
# tf.io.decode_raw has no other output types.
_TENSORFLOW_TYPES = {
    *("bool", "uint8", "uint16", "int8", "int16", "int32", "int64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
}
_SIGNED = {"uint32": "int32", "uint64": "int64"}
_UNZSTD = """\
def unzstd(parts, note, dtype, tile=0, axes=0):
    shape, values = note["shape"], []
    if tile:  # Tiles lie end to end.
        parts = map(io.BytesIO(parts[0]).read, note["tiles"])
        shape = [-(-side // tile) for side in shape[:axes]] + [tile] * axes + shape[axes:]
    for part in parts:
        shuffled = part.startswith(b"P*M\\x18")
        width, frame = (int.from_bytes(part[8:12], "little"), part[12:]) if shuffled else (1, part)
        values.append(np.frombuffer(zstandard.decompress(frame), np.uint8).reshape(width, -1).T.ravel())
    return np.concatenate(values).view(dtype).reshape(shape)
"""
_UNZSTD_TENSOR = """\
def unzstd_tensor(example, name, rank, dtype, *tiling):
    def run(parts, notes):
        return unzstd(parts, json.loads(notes)[name], dtype, *tiling) if len(parts) else np.zeros([0] * rank, dtype)

    return tf.ensure_shape(tf.numpy_function(run, [example[name], example["__notes__"]], dtype), [None] * rank)
"""
_WEBDATASET = "dataset = wds.WebDataset(shards, shardshuffle=False, empty_check=False).decode().map(fields)"
_WEBDATASET_BY_STAGES = """\
def opened(shards):  # wds.WebDataset would take the folder's name for a URL, and misread it.
    for shard in shards:
        with open(shard["url"], "rb") as stream:
            yield {**shard, "stream": stream}

samples = opened, wds.tariterators.tar_file_expander, wds.tariterators.group_by_keys
dataset = wds.DataPipeline(wds.SimpleShardList(shards), wds.split_by_worker, *samples, wds.decode(), wds.map(fields))"""


def reading_code(store: Store, manifest: Manifest) -> str:
    """Python code that defines `dataset`, an iterable of dicts with the dataset's fields as they are stored."""
    folder, shards = store.locate(), _shards_line(store, manifest)
    if manifest.container == "tar":
        is_misread = not is_url(folder) and urlparse(folder + os.sep).path != folder + os.sep
        lines = [*_webdataset_lines(shards, manifest.fields), _WEBDATASET_BY_STAGES if is_misread else _WEBDATASET]
    else:
        lines = list(_tensorflow_lines(shards, manifest.fields))
    return "\n".join(lines) + "\n"


def _shards_line(store: Store, manifest: Manifest) -> str:
    """Code that defines `shards`, the list of paths: by counting where their names allow it."""
    folder, names = store.locate() + os.sep, [shard.name for shard in manifest.shards]
    lists, listed = [], []
    for match in filter(None, map(_FIRST_SHARD.fullmatch, names)):  # One run of names for each write.
        count, ending = int(match[1]), f"-of-{match[1]}{match[2]}"
        lists.append(f'[folder + f"shard-{{n:05d}}{ending}" for n in range({count})]')
        listed += [f"shard-{number:05d}{ending}" for number in range(count)]
    shards = " + ".join(lists) if listed == names else f"[folder + name for name in {names!r}]"
    return f"folder = {folder!r}\nshards = {shards}"


def _stays_bytes(field: Field) -> bool:
    return not (codec_of(field).is_verbatim or _is_zstd(field) or field.encoding in _PICTURE_DECODERS)


def _is_zstd(field: Field) -> bool:
    return codec_of(field) is ZSTD


def _zstd_arguments(field: Field) -> str:
    return f"{field.dtype!r}, {field.tile}, {field.spatial_axes}" if field.tile else repr(field.dtype)


def _remark(field: Field) -> str:
    """A comment that says what a reader has yet to do to the value, if anything."""
    remarks, codec = [], codec_of(field)
    if field.tile:
        remarks.append("a grid of tiles")
    if _stays_bytes(field):
        remarks.append("the original file's bytes" if codec.keeps_file else f"bytes encoded as {codec.name}")
    if (constants := field.normalization) and constants.deferred:
        remarks.append(
            f"not yet normalised: scale {constants.low:g}..{constants.high:g} to 0..1, "
            f"then mean {list(constants.mean)}, std {list(constants.std)}"
        )
    return printable(f"  # {'; '.join(remarks)}") if remarks else ""


def _webdataset_lines(shards: str, fields: tuple[Field, ...]) -> Iterator[str]:
    decodes = any(field.encoding in _PICTURE_DECODERS for field in fields)
    decompresses = any(map(_is_zstd, fields))
    if decodes or decompresses:
        yield "import io\nimport numpy as np"
    if decodes:
        yield "from PIL import Image"
    if decompresses:
        yield "import zstandard"
    yield f"import webdataset as wds\n\n{shards}\n"
    if decodes:
        yield "def pixels(data):\n    return np.atleast_3d(Image.open(io.BytesIO(data)))\n"
    if decompresses:
        yield _UNZSTD
    if any(_stays_bytes(field) or (field.is_video and not codec_of(field).is_verbatim) for field in fields):
        yield "def files(sample, stem):"
        yield "    return [value for key, value in sample.items() if key.startswith(stem) and type(value) is bytes]\n"
    yield "def fields(sample):\n    return {"
    for field in fields:
        value, test = _tar_value(field)
        yield f"        {field.name!r}: {value}{f' if {test} else None' if field.optional else ''},{_remark(field)}"
    yield "    }\n"


def _tar_value(field: Field) -> tuple[str, str]:
    """The expression of a field's value, and the test for its presence."""
    stem, codec, decodable = member_stem(field), codec_of(field), field.encoding in _PICTURE_DECODERS
    if is_class_label(field):
        key = "cls"
    elif is_npy_value(field) and codec.is_verbatim:
        key = stem + "npy"
    elif _is_zstd(field):
        key, note = stem + codec.suffix, f"sample['json']['__notes__'][{field.name!r}]"
        parts = f"files(sample, {stem!r})" if field.is_video else f"[sample[{key!r}]]"
        return f"unzstd({parts}, {note}, {_zstd_arguments(field)})", parts if field.is_video else f"{key!r} in sample"
    elif field.kind == "array" and field.is_video:
        frames = f"files(sample, {stem!r})"
        return f"np.stack([pixels(frame) for frame in {frames}])" if decodable else frames, frames
    elif field.kind == "array" and not decodable:
        files = f"files(sample, {stem!r})" if stem else "files({k: v for k, v in sample.items() if '.' not in k}, '')"
        return f"{files}[0]", files
    elif field.kind == "array":
        key = stem + codec.suffix
        return f"pixels(sample[{key!r}]){'[..., 0]' if field.is_mask else ''}", f"{key!r} in sample"
    elif field.inline:
        return f"sample['json'][{field.name!r}]", f"{field.name!r} in sample['json']"
    else:
        key = stem + _KIND_SUFFIXES[field.kind]
    return f"sample[{key!r}]", f"{key!r} in sample"


def _tensorflow_lines(shards: str, fields: tuple[Field, ...]) -> Iterator[str]:
    if decompresses := any(map(_is_zstd, fields)):
        yield "import io\nimport json\nimport numpy as np\nimport zstandard"
    yield f"import tensorflow as tf\n\n{shards}\n"
    if decompresses:
        yield from (_UNZSTD, _UNZSTD_TENSOR)
    if any(field.optional for field in fields):
        yield "# A field that a sample lacks comes out empty."
    yield "features = {"
    if decompresses:
        yield "    '__notes__': tf.io.FixedLenFeature([], tf.string, '{}'),"
    for field in fields:
        for name, feature in _features(field):
            yield f"    {name!r}: tf.io.{feature},"
    yield "}\n\ndef fields(record):\n    example = tf.io.parse_single_example(record, features)\n    return {"
    for field in fields:
        yield f"        {field.name!r}: {_tensorflow_value(field)},{_remark(field)}"
    yield "    }\n\ndataset = tf.data.TFRecordDataset(shards).map(fields)"


def _is_integer(field: Field) -> bool:
    return field.kind == "number" and field.numpy_dtype.kind in "biu"


def _has_tensor_type(field: Field) -> bool:
    return field.dtype in _TENSORFLOW_TYPES or field.dtype in _SIGNED


def _stored_rank(field: Field) -> int:
    return len(field.shape) + (field.spatial_axes if field.tile else 0)


def _is_raw(field: Field) -> bool:
    """Whether `tf.io.decode_raw` reads it."""
    return codec_of(field).is_verbatim and _has_tensor_type(field) and not _is_integer(field)


def _features(field: Field) -> Iterator[tuple[str, str]]:
    if _is_integer(field):
        yield field.name, "RaggedFeature(tf.int64)" if field.optional else "FixedLenFeature([], tf.int64)"
    elif _is_zstd(field) or (field.is_video and not codec_of(field).is_verbatim):
        yield field.name, "RaggedFeature(tf.string)"
    else:
        default = ", ''" if field.optional else ""
        yield field.name, f"FixedLenFeature([], tf.string{default})"
    if _is_raw(field) and field.kind == "array":
        axes = _stored_rank(field)
        yield f"{field.name}/shape", f"FixedLenFeature([{axes}], tf.int64{f', {[0] * axes}' if field.optional else ''})"


def _tensorflow_value(field: Field) -> str:
    value = f"example[{field.name!r}]"
    if _is_raw(field):
        if field.dtype in _SIGNED:
            value = f"tf.bitcast(tf.io.decode_raw({value}, tf.{_SIGNED[field.dtype]}), tf.{field.dtype})"
        else:
            value = f"tf.io.decode_raw({value}, tf.{field.dtype})"
        if field.kind == "number":
            return value if field.optional else f"{value}[0]"
        return f"tf.reshape({value}, example[{field.name + '/shape'!r}])"
    if _is_zstd(field) and _has_tensor_type(field):
        return f"unzstd_tensor(example, {field.name!r}, {_stored_rank(field)}, {_zstd_arguments(field)})"
    if (decoder := _PICTURE_DECODERS.get(field.encoding)) is None:
        return value
    if field.is_video:
        frame = decoder.format(data="frame", dtype=field.dtype)
        return f"tf.map_fn(lambda frame: {frame}, {value}, fn_output_signature=tf.{field.dtype})"
    decoded = decoder.format(data=value, dtype=field.dtype) + ("[..., 0]" if field.is_mask else "")
    if field.optional:
        empty = f"tf.zeros({[0] * len(field.shape)}, tf.{field.dtype})"
        return f"tf.cond({value} != '', lambda: {decoded}, lambda: {empty})"
    return decoded


@dataclass(frozen=True)
class Description:
    path: str
    manifest: Manifest
    options: dict[str, Any]
    """The options of the conversion that were not left at their defaults."""
    code: str | None
    """Python that reads the shards without shardkit. None for shards that others wrote."""

    def to_json(self) -> dict[str, Any]:
        stored = json.loads(self.manifest.to_bytes())
        del stored["checksum"], stored["format"]
        return {"path": self.path, **stored, "size": self.manifest.size, "options": self.options, "code": self.code}


def describe(path: str | os.PathLike[str]) -> dict[str, Description]:
    """A description of each split, the training split first. Where `path` is itself a dataset, the key is ""."""
    return {split: _describe(store) for split, store in datasets_in(open_store(path)).items()}


def _describe(store: Store) -> Description:
    manifest = read_manifest(store)
    used = manifest.writes[0].get("options", {}) if manifest.writes else {}
    defaults, known = Options.parse({}).to_json(), option_names(lambda option: option.store)
    options = {name: value for name, value in used.items() if name in known and value != defaults.get(name)}
    return Description(store.locate(), manifest, options, None if manifest.foreign else reading_code(store, manifest))
