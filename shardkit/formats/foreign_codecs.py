"""Decoding values where other people's shards keep them in a form of their own."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit.formats.example_reading import BYTES, EMPTY, Feature, numbers_of, parse_feature, parse_feature_list
from shardkit.formats.npy_reading import read_npy
from shardkit.formats.schema import Field
from shardkit.storage.checksum import Buffer

NPY = "npy"
"""A whole npy file: big-endian, in Fortran order, or of a narrower type than the field's."""
FEATURE = "feature"
"""A `tf.train.Feature` message."""
FEATURE_LIST = "feature_list"
"""A `tf.train.FeatureList` message."""
MESSAGE = "message"
"""A protobuf message that is handed over as it is."""
RECORD = "record"
"""A whole TFRecord record that is handed over as it is."""


def _decode_npy(field: Field, data: Buffer, out: NDArray[Any]) -> None:
    _fill(out, read_npy(data))


def _decode_feature(field: Field, data: Buffer, out: NDArray[Any]) -> None:
    _fill(out, numbers_of(data, parse_feature(data, (0, len(data)))))


def _decode_feature_list(field: Field, data: Buffer, out: NDArray[Any]) -> None:
    steps = [numbers_of(data, step) for step in parse_feature_list(data, (0, len(data))).steps]
    _fill(out, np.stack(steps) if steps else np.empty((0, 0)))


def _fill(out: NDArray[Any], values: NDArray[Any]) -> None:
    if values.shape != out.shape:
        raise ValueError(f"the array has the shape {values.shape}, not {out.shape}")
    out[...] = values


def _list_of_feature(field: Field, data: Buffer) -> list[Any]:
    return _values(field, data, parse_feature(data, (0, len(data))))


def _lists_of_steps(field: Field, data: Buffer) -> list[Any]:
    return [_values(field, data, step) for step in parse_feature_list(data, (0, len(data))).steps]


def _values(field: Field, data: Buffer, feature: Feature) -> list[Any]:
    if feature.kind not in (BYTES, EMPTY):
        return numbers_of(data, feature).tolist()
    values = [bytes(data[start:end]) for start, end in feature.runs]
    return [value.decode() for value in values] if field.kind == "json" else values


ARRAY_DECODERS: dict[str, Callable[[Field, Buffer, NDArray[Any]], None]] = {
    NPY: _decode_npy,
    FEATURE: _decode_feature,
    FEATURE_LIST: _decode_feature_list,
}
LIST_DECODERS: dict[str, Callable[[Field, Buffer], list[Any]]] = {
    FEATURE: _list_of_feature,
    FEATURE_LIST: _lists_of_steps,
}
"""For JSON fields (lists of text, ragged numbers) and bytes fields (lists of bytes)."""
