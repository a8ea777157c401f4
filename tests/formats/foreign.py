"""Shards as other tools write them."""

import io
import struct
import tarfile

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from shardkit.formats.containers.tfrecord import masked
from shardkit.formats.scan.stream import ShardInput
from shardkit.kernels.gather import crc32c


def tar_bytes(members, format=tarfile.PAX_FORMAT):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=format) as archive:
        for name, data in members:
            info = name if isinstance(name, tarfile.TarInfo) else tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return file.getvalue()


def npy_bytes(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def tfrecord_bytes(messages):
    heads = [struct.pack("<Q", len(message)) for message in messages]
    return b"".join(h + masked(crc32c(h)) + m + masked(crc32c(m)) for h, m in zip(heads, messages, strict=True))


def stream_of(data, sized=True):
    return ShardInput(io.BytesIO(data), "shard", len(data) if sized else None)


def _message_class(packed):
    """SequenceExample, built by protobuf alone: importing TensorFlow for it would take seconds."""
    kind = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")

    def add(message, name, number, of, repeated=False, **extra):
        typed = {"type": kind.TYPE_MESSAGE, "type_name": of} if isinstance(of, str) else {"type": of}
        label = kind.LABEL_REPEATED if repeated else kind.LABEL_OPTIONAL
        return message.field.add(name=name, number=number, label=label, **typed, **extra)

    feature = file.message_type.add(name="Feature")
    feature.oneof_decl.add(name="kind")
    lists = {"bytes": kind.TYPE_BYTES, "float": kind.TYPE_FLOAT, "int64": kind.TYPE_INT64}
    for number, (name, of) in enumerate(lists.items(), 1):
        value = add(file.message_type.add(name=f"List{number}"), "value", 1, of, True)
        if name != "bytes":
            value.options.packed = packed
        add(feature, f"{name}_list", number, f".List{number}", oneof_index=0)
    add(file.message_type.add(name="FeatureList"), "feature", 1, ".Feature", True)
    example = file.message_type.add(name="SequenceExample")
    for number, (name, of) in enumerate({"context": "Feature", "lists": "FeatureList"}.items(), 1):
        holder = file.message_type.add(name=f"{of}s")
        entry = holder.nested_type.add(name="MapEntry", options={"map_entry": True})
        add(entry, "key", 1, kind.TYPE_STRING)
        add(entry, "value", 2, f".{of}")
        add(holder, "map", 1, f".{of}s.MapEntry", True)
        add(example, name, number, f".{of}s")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("SequenceExample"))


MESSAGES = {packed: _message_class(packed) for packed in (True, False)}


def example_bytes(features, lists=None, packed=True):
    """Each feature is a list of bytes, floats or integers, or None for a Feature of no kind."""

    def fill(feature, values):
        feature.SetInParent()
        if values is not None:
            kind = {bytes: "bytes_list", float: "float_list", int: "int64_list"}[type(values[0]) if values else int]
            getattr(feature, kind).SetInParent()
            getattr(feature, kind).value.extend(values)

    message = MESSAGES[packed]()
    for name, values in features.items():
        fill(message.context.map[name], values)
    for name, steps in (lists or {}).items():
        message.lists.map[name].SetInParent()
        for values in steps:
            fill(message.lists.map[name].feature.add(), values)
    return message.SerializeToString(deterministic=True)
