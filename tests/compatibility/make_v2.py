"""How the datasets in v2/ were made, and what they hold: `python -m tests.compatibility.make_v2 NEW_FOLDER`.

Every later release must open those files as they are. Never write them again: add a folder for a new format version.
"""

import sys
from pathlib import Path

import numpy as np

import shardkit
from tests.compatibility.make_v1 import ramp

COUNT = 2
RECIPES = {
    "whole": {"compress": "zstd"},
    "tiles": {"compress": "zstd", "axes": "dhwc", "tile": 8, "shards": 2},
    "frames": {"compress": "zstd:19", "axes": "thwc"},
    "objects": {"boxes": "boxes", "per_box": "area,tags", "keypoints": "joints", "classes": ["dog", "cat"]},
    "categories": {"boxes": "boxes", "per_box": "category", "classes": ["dog", "cat"]},
}


def slope(row, dtype, *shape):
    """Values of several bytes, which are smaller when shuffled."""
    return (np.arange(np.prod(shape)) * 3 + row).astype(dtype).reshape(shape)


def sample(recipe, row):
    if recipe == "tiles":
        return {"image": slope(row, "int16", 9, 8, 10 + row, 1), "mask": ramp(row, 9, 8, 10 + row) % 2}
    if recipe == "frames":
        return {"image": slope(row, "uint16", 2 + row, 8, 8, 3), "mask": ramp(row, 2 + row, 8, 8) % 2}
    if recipe == "whole":
        return {
            "image": ramp(row, 6 + row, 5, 3),
            "mask": ramp(row, 6 + row, 5) % 4,
            "grey": slope(row, "uint8", 20, 10, 1).repeat(3, axis=2),
            "Odd.Name": slope(row, "float32", row * 100, 2),
            "rare": None if row else slope(row, "uint64", 90),
        }
    count = 2 * row
    if recipe == "categories":
        objects = sample("objects", row)
        return {"image": objects["image"], "boxes": objects["boxes"], "category": objects["box_labels"]}
    return {
        "image": ramp(row, 6, 5, 3),
        "boxes": np.float32([[0, 1, 2.5, 4], [1, 0, 5, 6]])[:count],
        "box_labels": np.int64([1, 0])[:count],
        "instances": ramp(row, 2, 6, 5)[:count] % 2,
        "joints": np.float32([[[1, 2, 2], [0, 0, 0]], [[3, 3, 1], [4.5, 5, 2]]])[:count],
        "area": np.float64([7.5, 24])[:count],
        "tags": ["a", "é"][:count],
    }


def make(folder):
    for container in ("tar", "tfrecord"):
        for recipe, options in RECIPES.items():
            samples = [sample(recipe, row) for row in range(COUNT)]
            if recipe == "objects":  # An empty list gives no shape for a row.
                samples[0]["joints"] = []
            shardkit.convert(samples, folder / container / recipe, format=container, workers=1, **options)


if __name__ == "__main__":
    make(Path(sys.argv[1]))
