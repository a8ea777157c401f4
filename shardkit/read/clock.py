"""Where a reading thread's time goes."""

from collections import defaultdict
from time import perf_counter

IDLE = "idle"


class Clock:
    """Owned by one thread, and looked at by others for statistics and to explain a stall."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.stage = IDLE
        self.subject: object = None
        """What is being worked on; its `str` is asked for only after a timeout."""
        self.since = perf_counter()

    def enter(self, stage: str, subject: object = None) -> None:
        now = perf_counter()
        self.seconds[self.stage] += now - self.since
        self.stage, self.subject, self.since = stage, subject, now
