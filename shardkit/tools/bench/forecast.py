"""What converting a source would gain: an ordinary DataLoader against the Loader on a converted part."""

import io
import logging
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from time import perf_counter
from typing import Any

import numpy as np
from PIL import Image

from shardkit.errors import BadSampleError, DataError, LoaderError, ShardkitError, import_extra
from shardkit.loader.options import IOOptions
from shardkit.options import PixelOptions
from shardkit.parallel.system import usable_cores
from shardkit.pixels.decode import decode_image
from shardkit.pixels.geometry import crop_offset, resized_size
from shardkit.pixels.normalize import IMAGENET
from shardkit.read.stored import StoredDataset
from shardkit.sources.listing import list_source
from shardkit.sources.samples import ImageFile, Samples, SourceSample, Video, Volume
from shardkit.storage import open_store
from shardkit.tools.bench.disk import PageCache, Rate
from shardkit.tools.bench.measure import Runner, Setup, default_batch_size, first_shards
from shardkit.write.convert import convert
from shardkit.write.request import parse_options

_MOST_SAMPLES = 20_000
_LARGEST_PART = 1 << 30
_PROBES = 8
_FOR_PHOTOS = {"resize": "256", "crop": "224"}


@dataclass(frozen=True)
class Forecast:
    """A source's rate as it is, and the rates, size and time to expect of converting it."""

    samples: int
    options: dict[str, Any]
    """The options given, and any that were assumed."""
    workers: int
    ordinary: float
    """Samples a second through a DataLoader on the source."""
    converted_samples: int
    cold: Rate
    cached: Rate
    size: int
    """The bytes that the whole source would take once converted."""
    convert_seconds: float
    cold_doubt: str | None

    @property
    def gain(self) -> float:
        return self.cold.samples_per_second / self.ordinary


def measure_source(
    paths: Sequence[str],
    given: Mapping[str, Any],
    batch_size: int | None,
    seconds: float,
    announce: Callable[[str], None],
) -> Forecast:
    """Time a DataLoader on the source, convert a random part of it, and time the Loader on that part."""
    announce("the source")
    listing = list_source(list(paths), parse_options(given).source)
    samples = sum(map(len, listing.splits.values()))
    whole = next(iter(listing.splits.values()))
    source = whole.take(np.random.default_rng(0).permutation(len(whole))[:_MOST_SAMPLES])
    with closing(source):
        began = perf_counter()
        probes = [_decoded(source.load(0))]
        while len(probes) < min(_PROBES, len(source)) and perf_counter() < began + seconds / 20:
            probes.append(_decoded(source.load(len(probes))))
    options = dict(given)
    if len({shapes for shapes, _ in probes}) > 1 and not options.keys() & _FOR_PHOTOS.keys():
        options |= _FOR_PHOTOS
    origins = {source.origin(number) for number in range(len(source))}
    cache = PageCache([path for path in sorted({*origins, *listing.paths}) if os.path.isfile(path)])
    workers = usable_cores()
    announce("an ordinary DataLoader")
    ordinary = _ordinary_rate(source, parse_options(options).pixels, cache, workers, seconds / 4)

    announce("the conversion of a part")
    affordable = min(ordinary * seconds / 4, _LARGEST_PART / max(1, *(size for _, size in probes)))
    names = [source.name(number) for number in range(max(1, min(len(source), int(affordable))))]
    with tempfile.TemporaryDirectory() as folder, _quietly():
        began = perf_counter()
        result = convert(list(paths), folder, **options, only=names, on_error="skip", progress=False)
        convert_seconds = (perf_counter() - began) * samples / result.samples
        part = StoredDataset(open_store(result.paths[0]))
        announce("the Loader on that part")
        runner, (_, part_cache) = Runner(), first_shards(part)
        setup = Setup(part, batch_size or default_batch_size(part), IOOptions())
        cached, cold = runner.rate(setup, seconds / 10), runner.rate(setup, seconds / 10, part_cache)
    size, doubt = result.size * samples // result.samples, cache.doubt or part_cache.doubt
    return Forecast(samples, options, workers, ordinary, len(part), cold, cached, size, convert_seconds, doubt)


def _decoded(sample: SourceSample) -> tuple[tuple[Any, ...], int]:
    """The sizes of a sample's pictures, and roughly the bytes of all its arrays."""
    pictures = [_decode(value) for value in sample.values() if isinstance(value, ImageFile)]
    arrays = [getattr(value, "voxels", value) for value in sample.values()]
    size = sum(getattr(array, "nbytes", 0) for array in (*pictures, *arrays))
    return tuple(picture.shape[:2] for picture in pictures), size


def _decode(file: ImageFile) -> Any:
    try:
        return decode_image(file.data)
    except BadSampleError as error:
        raise BadSampleError(f"{file.path}: {error}") from error


def _ordinary_rate(source: Samples, pixels: PixelOptions, cache: PageCache, workers: int, seconds: float) -> float:
    data = import_extra("torch.utils.data", "torch", "Measuring a source as a DataLoader would read it")
    batch_size = max(1, min(32, len(source) // (8 * workers)))
    dataset = _OrdinaryDataset(source, pixels)
    cache.empty()
    batches = iter(data.DataLoader(dataset, batch_size, num_workers=workers, collate_fn=_collate))
    samples, began = 0, perf_counter()
    for batch in batches:
        if isinstance(batch, ShardkitError):
            raise batch
        count, _ = ForkingPickler.loads(batch)
        samples, elapsed = samples + count, perf_counter() - began
        if elapsed > seconds:
            break
    return samples / elapsed


class _OrdinaryDataset:
    """A typical hand-written dataset: Pillow decodes, resizes and crops each sample, and NumPy normalises it."""

    def __init__(self, source: Samples, pixels: PixelOptions) -> None:
        self._source, self._pixels = source, pixels

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, number: int) -> list[Any] | DataError:
        """A sample's arrays, or its failure: a DataLoader would wrap a raised one in a traceback."""
        try:
            values = [self._array(value) for value in self._source.load(number).values()]
        except ShardkitError as error:
            return DataError(str(error))
        return [np.ascontiguousarray(value) for value in values if isinstance(value, np.ndarray)]

    def _array(self, value: Any) -> Any:
        if isinstance(value, Video):
            frames = (frame for _, frame in value.frames())
            return np.stack(
                [self._picture(Image.fromarray(f)) if isinstance(f, np.ndarray) else self._array(f) for f in frames]
            )
        if not isinstance(value, ImageFile):
            return value.voxels if isinstance(value, Volume) else value
        try:
            return self._picture(Image.open(io.BytesIO(value.data)).convert("RGB"))
        except OSError:  # Multi-band TIFF and the like, which need another reader there too.
            return _decode(value)

    def _picture(self, image: Image.Image) -> Any:
        options = self._pixels
        if options.resize is not None:
            height, width = resized_size(image.size[::-1], options.resize)[-2:]
            image = image.resize((width, height), Image.Resampling.BILINEAR)
        if options.crop is not None:
            height, width = options.crop[-2:]
            left, top = crop_offset(image.width, width), crop_offset(image.height, height)
            image = image.crop((left, top, left + width, top + height))
        if options.normalize is None:
            return np.asarray(image)
        mean, std = np.array(IMAGENET, np.float32)  # Any constants cost the same.
        return (np.asarray(image, np.float32) / 255 - mean) / std


def _collate(samples: list[Any]) -> bytes | ShardkitError:
    import torch

    if failure := next((sample for sample in samples if isinstance(sample, DataError)), None):
        return failure
    # One tensor for the batch, as stacking gives, but for samples of any shape.
    flat = [array.reshape(-1).view(np.uint8) for sample in samples for array in sample]
    batch = torch.from_numpy(np.concatenate([np.empty(0, np.uint8), *flat]))
    try:  # The DataLoader would pickle it in a thread whose failure leaves the main process waiting for ever.
        return bytes(ForkingPickler.dumps((len(samples), batch)))
    except (OSError, RuntimeError) as error:
        return LoaderError(
            f"An ordinary DataLoader cannot hand over its batches here: {error}. It needs room in /dev/shm and a short "
            "TMPDIR. Change those, or convert the source and run bench on the result, which needs neither."
        )


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence the notices of a conversion, which would be about the measured part alone."""
    log = logging.getLogger("shardkit")
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was_disabled
