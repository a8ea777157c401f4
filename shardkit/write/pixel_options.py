"""The options that say what is done to images, masks and points."""

import math
import operator
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from shardkit.errors import UsageError, check_choice
from shardkit.pixels.color import COLORS
from shardkit.pixels.decode import MAX_PIXELS
from shardkit.pixels.geometry import Geometry
from shardkit.pixels.resize import INTERPOLATIONS
from shardkit.sources.options import as_lists, flag

Constants = tuple[tuple[float, ...], tuple[float, ...]]
"""Means, then standard deviations."""

ENCODINGS = ("raw", "jpeg", "png", "original")
DTYPES = ("uint8", "uint16", "uint32", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
_ENCODED_DTYPES = {"jpeg": ("uint8",), "png": ("uint8", "uint16")}


@dataclass(frozen=True)
class PixelOptions:
    """Checked values of the image options, None or empty where not given. Build it with `parse`."""

    resize: int | tuple[int, ...] | None = None
    crop: tuple[int, ...] | None = None
    pad: tuple[int, ...] | None = None
    fill: tuple[float, ...] | None = None
    mask_fill: int | None = None
    interpolation: str | None = None
    normalize: str | Constants | None = None
    """"imagenet", "auto" or the constants."""
    window: tuple[float, float] | None = None
    dtype: str | None = None
    encode: str = "raw"
    quality: int | None = None
    tile: int | None = None
    color: str | None = None
    image: tuple[str, ...] = ()
    mask: tuple[str, ...] = ()
    points: tuple[str, ...] = ()
    axes: str | None = None
    mask_map: tuple[tuple[int, int], ...] = ()
    """Pairs of an id in the source and the id to store."""
    max_pixels: int = MAX_PIXELS
    full_decode: bool = False

    @classmethod
    def parse(cls, **raw: Any) -> "PixelOptions":
        """Options from command-line text or Python values. None stands for the default."""
        options = cls(**{name: _parse(name, value) for name, value in raw.items() if value is not None})
        options._check_pairs()
        options._check_storage()
        return options

    def to_json(self) -> dict[str, Any]:
        """JSON values that `parse` takes back."""
        return {name: as_lists(getattr(self, name)) for name in _PARSERS}

    @cached_property
    def geometry(self) -> Geometry:
        return Geometry(self.resize, self.crop, self.pad, self.interpolation or "bilinear")

    @property
    def normalizes(self) -> bool:
        return self.normalize is not None or self.window is not None

    @property
    def defers(self) -> bool:
        """Whether the stored type or encoding cannot hold normalised values."""
        return self.encode != "raw" or (self.dtype is not None and "int" in self.dtype)

    def given(self, names: Iterable[str] | None = None) -> list[str]:
        """The flags of those of these options that are set; by default, of all that make arrays into images."""
        names = [name for name in _PARSERS if name not in ("max_pixels", "full_decode")] if names is None else names
        return [flag(name) for name in names if getattr(self, name) != getattr(PixelOptions, name)]

    def _check_pairs(self) -> None:
        for name, needed in _NEEDS.items():
            if self.given([name]) and not self.given(needed):
                raise UsageError(f"{flag(name)} does nothing without {' or '.join(map(flag, needed))}. Add it.")
        if self.pad and (others := self.given(["resize", "crop"])):
            raise UsageError(
                f"--pad already scales each image to fit its size, so it excludes {others[0]}. Choose one."
            )
        named = [*self.image, *self.mask, *self.points]
        if repeated := [name for name in named if named.count(name) > 1]:
            raise UsageError(f"{repeated[0]!r} is named twice in --image, --mask and --points. Give it one role.")

    def _check_storage(self) -> None:
        if self.quality is not None and self.encode != "jpeg":
            raise UsageError("--quality is for JPEG. Add --encode jpeg, or leave it out.")
        if self.tile and self.encode != "raw":
            raise UsageError(f"--tile stores raw pixels, so it excludes --encode {self.encode}. Choose one.")
        if self.encode == "original" and (others := self.given(["resize", "crop", "pad"])):
            raise UsageError(
                f"--encode original keeps each file's bytes, so {others[0]} cannot be applied. "
                "Use --encode jpeg or png, or leave it out."
            )
        if self.dtype and self.dtype not in _ENCODED_DTYPES.get(self.encode, DTYPES):
            raise UsageError(
                f"--encode {self.encode} cannot hold --dtype {self.dtype}. Leave one out; "
                "the Loader's dtype= sets the type of batches."
            )


def _parse(name: str, value: Any) -> Any:
    parser, expected = _PARSERS[name]
    try:
        if isinstance(expected, str):
            return parser(value)
        choice = parser(value)
    except (TypeError, ValueError):
        advice = f"Give {expected}" if isinstance(expected, str) else f"Choose from: {', '.join(expected)}"
        raise UsageError(f"{flag(name)} cannot be {value!r}. {advice}.") from None
    check_choice(flag(name), choice, expected)
    return choice


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def _items(value: Any, separators: str) -> list[Any]:
    if isinstance(value, str):
        return [item.strip() for item in re.split(f"[{separators}]", value)]
    return list(value) if isinstance(value, Iterable) else [value]


def _integer(value: Any, least: int = -(2**63), most: int = 2**63 - 1) -> int:
    number = int(value) if isinstance(value, str) else operator.index(value)
    _require(least <= number <= most and not isinstance(value, bool))
    return number


def _numbers(value: Any, separators: str = ",") -> tuple[float, ...]:
    numbers = tuple(map(float, _items(value, separators)))
    _require(numbers and all(map(math.isfinite, numbers)))
    return numbers


def _lengths(value: Any) -> tuple[int, ...]:
    lengths = tuple(_integer(item, 1, 2**31) for item in _items(value, "xX\N{MULTIPLICATION SIGN}"))
    _require(1 <= len(lengths) <= 3)
    return lengths


def _resize(value: Any) -> int | tuple[int, ...]:
    lengths = _lengths(value)
    return lengths[0] if len(lengths) == 1 else lengths


def _size(value: Any) -> tuple[int, ...]:
    lengths = _lengths(value)
    return lengths * 2 if len(lengths) == 1 else lengths


def _normalize(value: Any) -> str | Constants:
    if isinstance(value, str) and value.lower() in ("imagenet", "auto"):
        return value.lower()
    mean, std = map(_numbers, _items(value, ":"))
    _require(min(std) > 0 and (len(mean) == len(std) or 1 in (len(mean), len(std))))
    return mean, std


def _window(value: Any) -> tuple[float, float]:
    low, high = _numbers(value, ":")
    _require(low < high)
    return low, high


def _names(value: Any) -> tuple[str, ...]:
    names = tuple(_items(value, ","))
    _require(all(isinstance(name, str) and name for name in names))
    return names


def _axes(value: Any) -> str:
    axes = str(value).lower()
    _require(len(set(axes)) == len(axes) and set(axes) - {"c"} in map(set, ("hw", "dhw", "thw")))
    return axes


def _mask_map(value: Any) -> tuple[tuple[int, int], ...]:
    items = value.items() if isinstance(value, Mapping) else (_items(item, "=") for item in _items(value, ","))
    pairs = tuple((_integer(old), _integer(new)) for old, new in items)
    _require(len(dict(pairs)) == len(pairs))
    return pairs


def _switch(value: Any) -> bool:
    _require(isinstance(value, bool))
    return bool(value)


def _word(value: Any) -> str:
    word = str(value).lower()
    return {"jpg": "jpeg", "grey": "gray"}.get(word, word)


def _dtype(value: Any) -> str:
    """A name, or a NumPy or torch type."""
    return np.dtype(value).name if isinstance(value, type | np.dtype) else _word(value).removeprefix("torch.")


_A_SIZE = "a size in pixels such as 224, HxW such as 192x256, or DxHxW for volumes"
_PARSERS: dict[str, tuple[Callable[[Any], Any], str | Collection[str]]] = {
    "resize": (_resize, _A_SIZE),
    "crop": (_size, _A_SIZE),
    "pad": (_size, _A_SIZE),
    "fill": (_numbers, "a pixel value such as 0, or one per channel such as 124,116,104"),
    "mask_fill": (_integer, "an id such as 255"),
    "interpolation": (_word, INTERPOLATIONS),
    "normalize": (_normalize, "imagenet, auto, or means and deviations above 0 such as 0.5,0.5,0.5:0.2,0.2,0.2"),
    "window": (_window, "LOW:HIGH with LOW below HIGH, such as -1000:400"),
    "dtype": (_dtype, DTYPES),
    "encode": (_word, ENCODINGS),
    "quality": (lambda value: _integer(value, 1, 100), "a whole number from 1 to 100"),
    "tile": (lambda value: _integer(value, 1, 2**16), "the side of a tile in pixels, such as 32"),
    "color": (_word, COLORS),
    "image": (_names, "field names, such as left,right"),
    "mask": (_names, "field names, such as organs,lesions"),
    "points": (_names, "field names, such as landmarks"),
    "axes": (_axes, "one sample's axes in order, from h, w, c and d (depth) or t (time), such as chw or dhw"),
    "mask_map": (_mask_map, "OLD=NEW pairs of ids, each OLD once, such as 255=1,128=2"),
    "max_pixels": (lambda value: _integer(value, 1), "a whole number, 1 or more"),
    "full_decode": (_switch, "True or False"),
}
"""By option: its parser, and its choices or a description of what it takes."""
_NEEDS = {"fill": ("pad", "crop"), "mask_fill": ("pad", "crop"), "interpolation": ("resize", "pad")}
