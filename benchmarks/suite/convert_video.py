"""An hour of video to one sample."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.contenders import ours
from benchmarks.harness.model import CORES, Benchmark, Contender, Data, Figures, Setting, Target, Trial, require
from benchmarks.workloads import videos

_SIDE = 384
_PIECE_SECONDS = 60
_FRAMES_A_PIECE = 19
_FPS = _FRAMES_A_PIECE / _PIECE_SECONDS
_WRONG_FRAME = 4.0


def define(setting: Setting) -> Iterator[Benchmark]:
    pieces = setting.scaled(60, 2)
    frames = pieces * _FRAMES_A_PIECE
    data = Data(setting.data / f"video-{pieces}-minutes", partial(_write, pieces))
    arguments = data.path / "long.mp4", frames, setting.scratch
    yield Benchmark(
        "convert-video",
        "Converting an hour of video",
        f"{pieces} minutes to {frames:,} evenly spaced RGB frames of {_SIDE}x{_SIDE}, on {CORES} cores. The video is "
        f"one encoded minute, looped: {videos.DESCRIPTION}. ffmpeg writes the same frames to a raw file.",
        [
            Contender("shardkit", partial(_shardkit_trials, *arguments), data),
            Contender("ffmpeg", partial(_ffmpeg_trials, *arguments), data),
        ],
        ["samples_per_s", "seconds", "cores", "memory_mb"],
        [Target("shardkit", "samples_per_s", ["ffmpeg"], at_least=0.8), Target("shardkit", "memory_mb", at_most=400)],
    )


def _write(pieces: int, folder: Path) -> None:
    piece = folder / "piece.mp4"
    videos.encode(piece, _PIECE_SECONDS)
    videos.ffmpeg("-stream_loop", pieces - 1, "-i", piece, "-c", "copy", folder / "long.mp4")
    piece.unlink()


def _check(path: Path, frames: int, written: int, frame_at: Callable[[int], np.ndarray]) -> Figures:
    """Compares some frames with those that PyAV finds at their times."""
    import av

    require(written == frames, f"{written} frames were written, not {frames}")
    with av.open(path) as container:
        stream = container.streams.video[0]
        for number in (1, frames // 2 + 3, frames - 1):
            pts = round(int(number / _FPS * videos.FPS) / videos.FPS / stream.time_base)
            container.seek(pts, stream=stream)
            shown = next(frame for frame in container.decode(stream) if frame.pts >= pts).to_image()
            wanted = np.asarray(shown.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR), np.float32)
            error = np.abs(frame_at(number) - wanted).mean()
            require(error < _WRONG_FRAME, f"frame {number} is off by {error:.1f} of 255")
    return {"samples": frames}


def _shardkit_trials(path: Path, frames: int, out: Path) -> Iterator[Trial]:
    import shardkit

    def check(_: object) -> Figures:
        single = shardkit.open(out).clips(1)
        return _check(path, frames, len(single), lambda number: single[number]["video"][0])

    convert = partial(ours.convert, path.parent, out, fps=_FPS, resize=f"{_SIDE}x{_SIDE}")
    convert(dry_run=True)
    return repeat(Trial(convert, check))


def _ffmpeg_trials(path: Path, frames: int, out: Path) -> Iterator[Trial]:
    def convert() -> None:
        out.mkdir()
        filters = f"fps={_FRAMES_A_PIECE}/{_PIECE_SECONDS}:round=up,scale={_SIDE}:{_SIDE}:flags=bilinear"
        videos.ffmpeg("-i", path, "-vf", filters, "-pix_fmt", "rgb24", "-f", "rawvideo", out / "frames")

    def check(_: None) -> Figures:
        written = np.memmap(out / "frames", mode="r").reshape(-1, _SIDE, _SIDE, 3)
        return _check(path, frames, len(written), written.__getitem__)

    return repeat(Trial(convert, check))
