"""When each frame is shown, in streams whose timestamps cannot be taken as they are."""

import math
from collections import deque
from typing import Any

from shardkit.sources.video_sampling import Timed

PROGRESSIVE = (0, 1)  # FFmpeg's field orders "unknown" and "progressive"
_JOINABLE_CONTAINERS = ("mpegts", "mpeg")
_LONGEST_GAP = 10.0  # Seconds, as in the ffmpeg command.


class Clock:
    """Told of a stream's packets in stored order, it gives times to the frames that come out of the decoder."""

    def __init__(self, stream: Any) -> None:
        container, decoder = stream.container.format.name, stream.codec_context
        self._tick = stream.time_base
        self._usual_step = 1 / float(stream.guessed_rate or stream.average_rate or 25)
        self._is_avi = container == "avi"
        self.longest_gap = self._usual_step + _LONGEST_GAP if container in _JOINABLE_CONTAINERS else math.inf
        """Any longer step of the clock is a join of two recordings, not a pause."""
        self.may_be_in_stored_order = decoder.has_b_frames and (self._is_avi or decoder.field_order in PROGRESSIVE)
        """AVI, and a copy of an AVI or of a raw stream, stamps reordered frames as they are stored, not as shown."""
        self._waiting: deque[int] = deque()
        self._latest = -math.inf
        self._start: int | None = None
        self._offset, self._time, self._step = 0.0, -self._usual_step, self._usual_step

    def seconds(self, ticks: Any) -> Any:
        return ticks * self._tick.numerator / self._tick.denominator

    def duration(self, ticks: int | None) -> float:
        return self.seconds(ticks or 0) or self._usual_step

    def note(self, packet: Any) -> None:
        if not self.may_be_in_stored_order:
            return
        stamp = packet.dts if self._is_avi else packet.pts
        if stamp is None or stamp < self._latest:
            self.may_be_in_stored_order = False
            self._waiting.clear()
            return
        self._latest = stamp
        if not packet.is_discard:
            self._waiting.append(stamp)

    def timed(self, frame: Any) -> Timed[Any]:
        previous, time = self._time, self._time + self._step
        if (stamp := self._stamp(frame)) is not None:
            stated = None if self._start is None else self._offset + self.seconds(stamp - self._start)
            if stated is not None and 0 <= stated - previous <= self.longest_gap:
                time = stated
            else:
                self._start, self._offset = stamp, time
        self._time = time
        self._step = self._usual_step if self._is_avi else self.duration(frame.duration)
        return Timed(time, self._step, frame)

    def _stamp(self, frame: Any) -> int | None:
        """Where the stamps are in stored order, the nth frame to be shown takes the nth."""
        if not self.may_be_in_stored_order:
            return frame.pts
        if frame.key_frame and frame.pts is not None and not self._is_avi:
            while self._waiting and self._waiting[0] < frame.pts:  # These packets gave no frame.
                self._waiting.popleft()
        return self._waiting.popleft() if self._waiting else None
