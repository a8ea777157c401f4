"""A small dataset with every kind of field, written with the formats alone."""

import io
from dataclasses import replace

import numpy as np
from PIL import Image

from shardkit.formats.codecs import encode_parts, encode_value
from shardkit.formats.container import Measures, Payload, Record, ShardWriter
from shardkit.formats.containers import CONTAINERS
from shardkit.formats.index.build import IndexBuilder, join_indexes
from shardkit.formats.index.index import Index
from shardkit.formats.manifest import IndexInfo, Manifest, ShardInfo, write_manifest
from shardkit.formats.schema import Field, Normalization
from shardkit.storage import open_store
from shardkit.storage.checksum import bytes_of
from shardkit.storage.ranges import ByteView

DEFERRED = Normalization(0.0, 255.0, False, (0.4, 0.5, 0.6), (0.2, 0.3, 0.1), deferred=True)
FIELDS = (
    Field("image", "array", "uint8", (None, None, 3), "image", "hwc", "png", normalization=DEFERRED),
    Field("mask", "array", "uint8", (None, None), "mask", "hw"),
    Field("scan", "array", "float16", (None, None, None, 1), "image", "dhwc", tile=2),
    Field("clip", "array", "uint8", (None, None, None, 3), "image", "thwc"),
    Field("film", "array", "uint8", (None, None, None, 3), "image", "thwc", "png"),
    Field("Odd.Name/é", "array", "int16", (None, None)),
    Field("label", "number", "int64", inline=True),
    Field("weight", "number", "float32", inline=True),
    Field("huge", "number", "uint64", inline=True),
    Field("flag", "number", "bool", inline=True),
    Field("phase", "number", "complex64", inline=True),
    Field("vector", "array", "float64", (2,), inline=True),
    Field("id", "text", inline=True),
    Field("json", "json", inline=True),
    Field("_essay", "text"),
    Field("tree", "json"),
    Field("pkl", "bytes"),
)


def values_of(row):
    """One sample as it must read back. Every third lacks some fields."""
    rng = np.random.default_rng(row)
    sample = {
        "image": rng.integers(0, 256, (3 + row % 2, 4, 3), np.uint8),
        "mask": rng.integers(0, 3, (3 + row % 2, 4), np.uint8),
        "scan": rng.normal(size=(3, 2, 3, 1)).astype(np.float16),
        "clip": rng.integers(0, 256, (1 + row % 3, 2, 2, 3), np.uint8),
        "film": rng.integers(0, 256, (1 + row % 2, 2, 2, 3), np.uint8),
        "Odd.Name/é": rng.integers(-999, 999, (row % 3, 2), np.int16),
        "label": np.int64(row % 3 - 1),
        "weight": np.float32([0.1 * row, -np.nan, np.inf][row % 3]),
        "huge": np.uint64(2**64 - 1 - row),
        "flag": np.bool_(row % 2),
        "phase": np.complex64(row + 0.1j),
        "vector": rng.normal(size=2),
        "id": f"n° {row}" * (row % 2),
        "json": {"a": [row, None, 0.1]},
        "_essay": "long\n" * row,
        "tree": [{"deep": row}],
        "pkl": b"\x80\x04not a pickle" + bytes([row % 256]),
    }
    absent = ("mask", "film", "label", "vector", "id", "pkl") if row % 3 == 2 else ()
    return {name: None if name in absent else value for name, value in sample.items()}


def name_of(row):
    return f"Track 2.{row}/a.b.png"


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def record_of(row, fields=FIELDS):
    record, sample = Record(row, name_of(row)), values_of(row)
    for field in fields:
        if (value := sample[field.name]) is None:
            continue
        if field.inline:
            record.values[field.name] = value
        elif field.kind != "array":
            record.payloads[field.name] = Payload([encode_value(field, value)])
        else:
            blocks, encode = value if field.is_video else [value], png if field.encoding == "png" else bytes_of
            parts = encode_parts(field, value) if field.tile else map(encode, blocks)
            record.payloads[field.name] = Payload(parts, value.shape, "png")
        if field.role == "mask":
            record.measures[field.name] = Measures((30, 40), foreground=np.flatnonzero(value))
        elif field.role == "image":
            flat = value.reshape(-1, value.shape[-1]).astype(np.float64)
            moments = np.stack([np.full(flat.shape[1], len(flat)), flat.mean(0), flat.var(0) * len(flat)], axis=1)
            record.measures[field.name] = Measures(value.shape[field.is_video : -1], moments)
    return record


def write_dataset(path, container, count=7, shards=3, fields=FIELDS):
    """Rows are dealt in reverse, so that storage order is not source order."""
    store, infos, pieces = open_store(path), [], []
    for number in range(shards):
        name, rows = f"shard-{number:05d}-of-{shards:05d}.{container}", range(count)[::-1][number::shards]
        builder, piece = IndexBuilder(fields), io.BytesIO()
        with store.publish(name) as file:
            writer = ShardWriter(file, CONTAINERS[container], fields)
            for row in rows:
                builder.add(writer.add(record_of(row, fields)))
            writer.finish()
        builder.write(piece, {})
        infos.append(ShardInfo(name, writer.size, writer.checksum, len(rows)))
        pieces.append(index_from(piece.getvalue()))
    return commit(store, container, fields, infos, pieces)


def commit(store, container, fields, shards, pieces):
    with store.publish("index.bin") as file:
        info = IndexInfo("index.bin", *join_indexes(file, [lambda p=p: p for p in pieces], io.BytesIO()))
    manifest = Manifest(container, tuple(fields), tuple(shards), info)
    manifest = replace(manifest, fields=tuple(map(Index.open(store, "index.bin").settle, fields)))
    write_manifest(store, manifest)
    return manifest


def index_from(data):
    return Index(ByteView(np.frombuffer(data, np.uint8)), "index")


def assert_same(found, expected):
    """Equal in type and value, NaN included, through dicts and lists."""
    if isinstance(expected, dict):
        assert sorted(found) == sorted(expected)
        for name in expected:
            assert_same(found[name], expected[name])
    elif isinstance(expected, np.ndarray | np.generic):
        np.testing.assert_array_equal(found, expected, strict=True)
    else:
        assert found == expected
