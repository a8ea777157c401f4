"""Running a recipe on samples in memory."""

import tempfile

import numpy as np

from shardkit.formats.codecs import decode_array
from shardkit.options import PixelOptions
from shardkit.sources.samples import ImageFile, Video
from shardkit.write.recipe.infer import infer_recipe
from tests.pictures import saved


class Frames(Video):
    path = "clip.mp4"

    def __init__(self, frames):
        self._frames = frames

    def frames(self):
        return ((number / 4, frame) for number, frame in enumerate(self._frames))

    def expected_frames(self):
        return len(self._frames)


def file_of(image, kind="PNG", **options):
    return ImageFile(f"picture.{kind.lower()}", saved(image, kind, **options))


def recipe_for(*samples, declared=None, like=None, **options):
    recipe = infer_recipe(
        PixelOptions.parse(**options), [("first", sample) for sample in samples], declared or {}, like
    )
    if recipe.needs_statistics:
        recipe = recipe.with_statistics([recipe.measure(sample, "first") for sample in samples])
    return recipe


def field_of(recipe, name):
    return next(field for field in recipe.fields if field.name == name)


def record_of(recipe, sample):
    return recipe.prepare(sample, 0, "name", "origin", tempfile.TemporaryFile)


def stored(recipe, sample):
    """The values that a reader would find."""
    record = record_of(recipe, sample)
    values = dict(record.values)
    for name, payload in record.payloads.items():
        field, parts = field_of(recipe, name), list(payload.parts())
        if field.kind != "array":
            values[name] = b"".join(parts)
        elif field.is_video:
            values[name] = np.stack([decode_array(field, part, payload.shape[1:]) for part in parts])
        else:
            values[name] = decode_array(field, b"".join(parts), payload.shape)
    record.close()
    return values


def converted(sample, **options):
    return stored(recipe_for(sample, **options), sample)
