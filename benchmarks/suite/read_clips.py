"""Random clips of stored video, against seeking in the MP4."""

import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice, repeat
from pathlib import Path

import numpy as np

from benchmarks.contenders import ours
from benchmarks.harness.model import CACHED, COLD, CORES, Benchmark, Contender, Data, Figures, Setting, Target, Trial
from benchmarks.workloads import videos
from benchmarks.workloads.videos import FPS, HEIGHT, WIDTH

_LENGTH, _BATCH, _SECONDS = 16, 4, 32
_CLIPS_A_VIDEO = _SECONDS * FPS // _LENGTH


def define(setting: Setting) -> Iterator[Benchmark]:
    count = setting.scaled(5, 1)
    files = Data(setting.data / f"videos-{count}", partial(_encode, count))
    shards = Data(setting.data / f"shardkit-videos-{count}", partial(ours.convert, files.path), [files])
    clips = np.random.default_rng(0).permutation(count * _CLIPS_A_VIDEO)[: count * _CLIPS_A_VIDEO // 3].tolist()
    conditions = [COLD, CACHED]
    yield Benchmark(
        "read-clips",
        "Reading random clips",
        f"The same {len(clips)} random clips of {_LENGTH} frames, a third of {count} videos of {_SECONDS} s: "
        f"{videos.DESCRIPTION}. shardkit stores the frames raw. PyAV seeks and decodes on a thread for each core, and "
        "resizes nothing.",
        [
            Contender("shardkit", partial(_loader_trials, shards.path, clips), shards),
            Contender("PyAV", partial(_seeking_trials, files.path, clips), files),
        ],
        ["samples_per_s", "mb_per_s", "read_per_byte"],
        [
            *(Target("shardkit", "samples_per_s", ["PyAV"], at_least=5, condition=each) for each in conditions),
            Target("shardkit", "read_per_byte", at_most=1.2, condition=COLD),
        ],
        conditions,
    )


def _encode(count: int, folder: Path) -> None:
    for number in range(count):
        videos.encode(folder / f"{number}.mp4", _SECONDS, hue=40 * number)


def _probe(clip: np.ndarray) -> bytes:
    """One row of pixels from each frame."""
    return clip[:, HEIGHT // 2].tobytes()


def _check(probes: list[bytes]) -> Figures:
    size = len(probes) * _LENGTH * HEIGHT * WIDTH * 3
    return {"samples": len(probes), "bytes": size, "checksum": sum(map(zlib.crc32, probes))}


def _loader_trials(folder: Path, clips: list[int]) -> Iterator[Trial]:
    import shardkit
    from shardkit.torch import Loader

    loader = Loader(shardkit.open(folder).clips(_LENGTH, drop_last=True).select(clips), _BATCH, shuffle=True)

    def epoch() -> list[bytes]:
        return [_probe(clip) for batch in loader for clip in batch["video"].numpy().transpose(0, 1, 3, 4, 2)]

    epoch()
    return repeat(Trial(epoch, _check))


def _seeking_trials(folder: Path, clips: list[int]) -> Iterator[Trial]:
    import av

    def read(clip: int) -> bytes:
        video, window = divmod(clip, _CLIPS_A_VIDEO)
        with av.open(folder / f"{video}.mp4") as container:
            stream, rgb = container.streams.video[0], av.video.reformatter.VideoReformatter()
            start = round(window * _LENGTH / FPS / stream.time_base)
            container.seek(start, stream=stream)
            frames = islice((frame for frame in container.decode(stream) if frame.pts >= start), _LENGTH)
            return _probe(np.stack([rgb.reformat(frame, format="rgb24", threads=1).to_ndarray() for frame in frames]))

    def epoch() -> list[bytes]:
        with ThreadPoolExecutor(CORES) as threads:
            return list(threads.map(read, clips))

    return repeat(Trial(epoch, _check))
