"""Small image files, and what plain Pillow code following torchvision's rules makes of them."""

import io

import numpy as np
import tifffile
from PIL import Image


def photo(height, width, seed=0):
    """RGB pixels with smooth areas, edges and some grain."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(0, 256, (5, 7, 3), np.uint8)).resize((width, height), Image.BICUBIC)
    pixels = np.asarray(coarse) + rng.normal(0, 4, (height, width, 3))
    pixels[height // 3 : height // 2, width // 4 : width // 2] = (240, 230, 200)
    return pixels.clip(0, 255).astype(np.uint8)


def saved(image, kind, orientation=None, **options):
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][274] = orientation
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, kind, **options)
    return file.getvalue()


def tiff(array, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, array, **options)
    return file.getvalue()


def palette_image(ids):
    image = Image.fromarray(ids.astype(np.uint8))
    image.putpalette(np.random.default_rng(0).integers(0, 256, 768, np.uint8).tobytes())
    return image


def resized_and_cropped(image, resize=None, crop=None, resample=Image.BILINEAR):
    width, height = image.size
    if isinstance(resize, int):
        resize = (int(resize * height / width), resize) if width <= height else (resize, int(resize * width / height))
    if resize:
        image = image.resize(resize[::-1], resample)
    if crop:
        top, left = (
            round((have - want) / 2.0) if have >= want else -((want - have) // 2)
            for have, want in zip(image.size[::-1], crop, strict=True)
        )
        image = image.crop((left, top, left + crop[1], top + crop[0]))
    return np.asarray(image)


def mean_error(found, expected):
    assert found.shape == expected.shape
    return np.abs(found.astype(np.float64) - expected).mean()
