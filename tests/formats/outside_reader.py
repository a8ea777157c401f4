"""Reads shards with TensorFlow, WebDataset and GNU tar, and no shardkit.

Takes a JSON list of [reader, path] on the command line, and writes a pickle of each one's samples to a file.
"""

import io
import json
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.parse import unquote

import numpy as np
from PIL import Image


def untiled(tiles, shape):
    count = tiles.ndim - len(shape)
    out = np.zeros([n * tiles.shape[count] for n in tiles.shape[:count]] + list(shape[count:]), tiles.dtype)
    for cell in np.ndindex(tiles.shape[:count]):
        out[tuple(slice(n * tiles.shape[count], (n + 1) * tiles.shape[count]) for n in cell)] = tiles[cell]
    return out[tuple(map(slice, shape))]


def fields_of_members(members):
    """A sample from its decoded members, by the rules in docs/format.md."""
    sample = dict(members.pop("json"))
    notes = sample.pop("__notes__", {})
    if "cls" in members:
        sample["label"] = members.pop("cls")
    for member, value in members.items():
        *parts, suffix = member.split(".")
        name = unquote(parts[0]) if parts else "image"
        if suffix in ("jpg", "png"):
            value = np.asarray(Image.open(io.BytesIO(value)))
        if parts[1:] == ["tiles"]:
            sample[name] = untiled(value, notes[name]["shape"])
        elif parts[1:]:
            sample.setdefault(name, []).append(value)
        else:
            sample[name] = value
    return sample


def webdataset_members(path, decode):
    import webdataset

    dataset = webdataset.WebDataset([str(path)], shardshuffle=False, empty_check=False)
    for sample in dataset.decode() if decode else dataset:
        yield sample["__key__"], {key: value for key, value in sample.items() if not key.startswith("__")}


def own_by_webdataset(path):
    return [fields_of_members(members) for _, members in webdataset_members(path, decode=True)]


def own_by_gnu_tar(path):
    loaders = {"npy": np.load, "txt": lambda file: file.read_bytes().decode()}
    loaders |= dict.fromkeys(("json", "cls"), lambda file: json.loads(file.read_bytes()))
    samples = {}
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(["tar", "-xf", path, "-C", folder], capture_output=True, check=True)
        assert not done.stderr
        for file in sorted(Path(folder).iterdir()):
            key, _, member = file.name.partition(".")
            samples.setdefault(key, {})[member] = loaders.get(file.suffix[1:], Path.read_bytes)(file)
    return [fields_of_members(members) for members in samples.values()]


def own_by_tensorflow(path):
    import tensorflow as tf

    samples, fields = [], None
    for record in tf.data.TFRecordDataset(path):

        def feature(name, dtype=tf.string, record=record):
            return tf.io.parse_single_example(record, {name: tf.io.VarLenFeature(dtype)})[name].values

        fields = fields or json.loads(feature("__notes__")[0].numpy())["__fields__"]
        sample = {"__name__": feature("__name__")[0].numpy().decode()}
        for field in fields:
            name, kind = field["name"], field["kind"]
            is_integer = kind == "number" and np.dtype(field["dtype"]).kind in "biu"
            if not len(values := feature(name, tf.int64 if is_integer else tf.string)):
                continue
            if is_integer:
                sample[name] = values.numpy().astype(field["dtype"])[0]
            elif kind in ("text", "json", "bytes"):
                sample[name] = {"text": bytes.decode, "json": json.loads, "bytes": bytes}[kind](values[0].numpy())
            else:
                shape = feature(f"{name}/shape", tf.int64).numpy()
                if field["encoding"] != "raw":
                    frames = [tf.io.decode_image(value) for value in values]
                    if tf.io.is_jpeg(values[0]):
                        frames = [tf.io.decode_jpeg(value, dct_method="INTEGER_ACCURATE") for value in values]
                    sample[name] = np.reshape(frames, shape)
                    continue
                array = tf.io.decode_raw(values[0], feature(f"{name}/dtype")[0].numpy().decode()).numpy().reshape(shape)
                full_shape = feature(f"{name}/full_shape", tf.int64).numpy()
                sample[name] = untiled(array, full_shape) if len(full_shape) else array
        samples.append(sample)
    return samples


def any_by_webdataset(path):
    return list(webdataset_members(path, decode=False))


def any_by_tensorflow(path):
    """Each record's bytes, and its features and feature lists as lists."""
    import tensorflow as tf
    from google.protobuf.message import DecodeError

    def values(feature):
        return list(getattr(feature, feature.WhichOneof("kind") or "bytes_list").value)

    samples = []
    for record in tf.data.TFRecordDataset(path, "GZIP" if path.endswith(".gz") else "").as_numpy_iterator():
        try:
            example = tf.train.SequenceExample.FromString(record)
        except DecodeError:
            example = tf.train.SequenceExample()
        lists = {name: list(map(values, steps.feature)) for name, steps in example.feature_lists.feature_list.items()}
        samples.append((record, {name: values(feature) for name, feature in example.context.feature.items()} | lists))
    return samples


if __name__ == "__main__":
    results = {(reader, path): globals()[reader](path) for reader, path in json.loads(sys.argv[1])}
    assert "shardkit" not in sys.modules
    Path(sys.argv[2]).write_bytes(pickle.dumps(results))
