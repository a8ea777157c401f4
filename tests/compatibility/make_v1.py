"""How the datasets in v1/ were made, and what they hold: `python -m tests.compatibility.make_v1 NEW_FOLDER`.

Every later release must open those files as they are. Never write them again: add a folder for a new format version.
"""

import io
import sys
from pathlib import Path

import numpy as np
from PIL import Image

import shardkit
from tests.formats.foreign import example_bytes, npy_bytes, tar_bytes, tfrecord_bytes

COUNT = 2
CLASSES = ["dog", "cat"]
RECIPES = {
    "raw": {"image": "image", "mask": "mask", "points": "points", "classes": CLASSES},
    "tiles": {"image": "volume", "axes": "dhwc", "tile": 4, "shards": 2, "normalize": "0.5:0.25"},
    "jpeg": {"image": "image", "mask": "mask", "encode": "jpeg", "quality": 100, "normalize": "imagenet"},
    "video": {"image": "video", "axes": "thwc"},
    "frames": {"image": "video", "axes": "thwc", "encode": "png"},
    "original": {"image": "image", "mask": "mask", "encode": "original"},
}


def ramp(row, *shape):
    """Values that need no random generator, whose streams may change, and that JPEG keeps well."""
    return (np.indices(shape).sum(axis=0) * 3 + 40 * row).astype(np.uint8)


def sample(recipe, row):
    pictures = {"image": ramp(row, 6 + row, 5, 3), "mask": ramp(row, 6 + row, 5) % 4}
    if recipe == "tiles":
        return {"volume": ramp(row, 5, 5, 6, 1)}
    if recipe in ("video", "frames"):
        return {"video": ramp(row, 2 + row, 5, 5, 3)}
    if recipe in ("jpeg", "original"):
        return pictures
    return pictures | {
        "points": np.float32([[1.5, row]]),
        "label": row,
        "Odd.Name": np.arange(row * 2, dtype=np.int16).reshape(row, 2),
        "weight": np.float32(0.1),
        "flag": bool(row),
        "caption": None if row else "é",
        "essay": "long " * 300,
        "meta": {"a": [row, None]},
        "tree": ["long " * 300],
        "blob": bytes([0, 255, row]),
    }


def foreign_sample(container):
    if container == "tar":
        return {"cls": np.int64(3), "npy": np.arange(6, dtype=np.float32).reshape(2, 3)}
    return {"ids": np.array([1, -300]), "tags": ["a", "b"], "steps": np.float32([[0.5], [1.5]])}


def _png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def make(folder):
    from shardkit.tools.index import index_shards

    foreign = {
        "tar": tar_bytes([("a.cls", b"3"), ("a.npy", npy_bytes(foreign_sample("tar")["npy"].astype(">f4")))])[:3072],
        "tfrecord": tfrecord_bytes(
            [example_bytes({"ids": [1, -300], "tags": [b"a", b"b"]}, {"steps": [[0.5], [1.5]]})]
        ),
    }
    for container, shard in foreign.items():
        for recipe, options in RECIPES.items():
            samples = [sample(recipe, row) for row in range(COUNT)]
            if recipe == "original":
                samples = [{name: _png(pixels) for name, pixels in each.items()} for each in samples]
            shardkit.convert(samples, folder / container / recipe, format=container, workers=1, **options)
        (home := folder / container / "foreign").mkdir()
        (home / f"theirs.{container}").write_bytes(shard)
        index_shards([str(home)], home)


if __name__ == "__main__":
    make(Path(sys.argv[1]))
