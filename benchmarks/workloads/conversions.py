"""Timing conversions of photographs, whoever makes them."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import islice, repeat
from pathlib import Path

import numpy as np

from benchmarks.harness.model import Figures, Trial, require
from benchmarks.workloads.commands import run
from benchmarks.workloads.photos import SIDE, STD, labelled, normalized

Convert = Callable[[Path, Path], None]
"""Turns a folder of photographs into normalised 224 px float16 samples in a new folder."""
ReadBack = Callable[[Path], tuple[int, Iterable[tuple[np.ndarray, int]]]]
"""The number of samples that were written, and the samples with their labels."""

_COMPARED = 32
_WRONG_PICTURE = 3.0


def conversions(convert: Convert, read_back: ReadBack, source: Path, few: Path, out: Path) -> Iterator[Trial]:
    """Converting `few` first pays for imports and pools of workers."""
    with tempfile.TemporaryDirectory(dir=out.parent) as folder:
        convert(few, Path(folder) / "out")
    return repeat(Trial(partial(convert, source, out), partial(_check, read_back, source, out)))


def copies(folder: Path, out: Path) -> Iterator[Trial]:
    """`cp` of the files that hold a folder's samples, and then `sync`."""
    paths = [path for suffix in ("npy", "tar", "tfrecord") for path in sorted(folder.glob(f"*.{suffix}"))]

    def copy() -> None:
        out.mkdir()
        run("cp", "--reflink=never", *paths, out)
        run("sync", *(out / path.name for path in paths))

    return repeat(Trial(copy, lambda _: {"bytes": sum((out / path.name).stat().st_size for path in paths)}))


def _check(read_back: ReadBack, source: Path, out: Path, _: None) -> Figures:
    items = labelled(source)
    paths = {label: path for path, label in items}
    count, samples = read_back(out)
    require(count == len(items), f"{count} samples were written, not {len(items)}")
    errors = []
    for pixels, label in islice(samples, _COMPARED):
        require((pixels.shape, pixels.dtype) == ((SIDE, SIDE, 3), np.float16), f"{pixels.dtype}{pixels.shape} came")
        errors.append((np.abs(pixels.astype(np.float32) - _reference(paths[int(label)])) * STD * 255).mean())
    error = float(np.mean(errors))
    require(error < _WRONG_PICTURE, f"the pixels differ from Pillow's by {error:.1f} of 255")
    return {"samples": count, "bytes": count * pixels.nbytes, "error": error}


_reference = cache(normalized)
