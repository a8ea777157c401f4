"""Choose frames by their timestamps."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Generic, NamedTuple, TypeVar

from shardkit.errors import UsageError

T = TypeVar("T")

_ROUNDING = 0.001
"""Seconds by which a timestamp may be late: Matroska rounds them to milliseconds."""


class Timed(NamedTuple, Generic[T]):
    time: float
    """Seconds from the first frame."""
    duration: float
    """How long the frame would stay on screen if it were the last."""
    frame: T


@dataclass(frozen=True)
class Sampling:
    """Which frames are kept: all, `fps` a second or `num_frames` in all; and of those, the first `max_frames`."""

    fps: float | None = None
    num_frames: int | None = None
    max_frames: int | None = None

    def __post_init__(self) -> None:
        if self.num_frames is not None and (self.fps is not None or self.max_frames is not None):
            raise UsageError("--num-frames fixes the number of frames, so leave out --fps and --max-frames.")

    def choose(self, frames: Iterable[Timed[T]], last_time: float) -> Iterator[Timed[T]]:
        """The frames to keep, in order and perhaps repeated. Only `num_frames` needs the last frame's time."""
        if self.num_frames is not None:
            step = last_time / max(self.num_frames - 1, 1)
            return _on_screen(frames, (number * step for number in range(self.num_frames)))
        if (fps := self.fps) is not None:
            return _on_screen(frames, islice((number / fps for number in count()), self.max_frames))
        return islice(frames, self.max_frames)

    def expected(self, frames: int, seconds: float) -> int:
        """About how many frames are kept of a video of this length."""
        kept = self.num_frames or (math.ceil(seconds * self.fps) if self.fps else frames)
        return max(1, min(kept, self.max_frames or kept))


def _on_screen(frames: Iterable[Timed[T]], moments: Iterator[float]) -> Iterator[Timed[T]]:
    """The frame that a player shows at each moment, until the video ends."""
    upcoming = iter(frames)
    current, following = next(upcoming, None), next(upcoming, None)
    if current is None:
        return
    for moment in moments:
        while following is not None and _has_come(moment, following.time, current.time):
            current, following = following, next(upcoming, None)
        if following is None and _has_come(moment, current.time + max(current.duration, 1e-6), current.time):
            return
        yield current


def _has_come(moment: float, change: float, previous_change: float) -> bool:
    return moment >= change - min(_ROUNDING, (change - previous_change) / 4)
