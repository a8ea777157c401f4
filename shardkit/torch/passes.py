"""One pass over the data: its threads and processes, and the time spent waiting for them."""

from collections.abc import Iterator
from time import perf_counter

from shardkit.read.feed import Reading, ThreadFeed
from shardkit.read.order import Cursor, Step
from shardkit.torch.delivery import Batch, HostDelivery
from shardkit.torch.device import Uploader, UploadFeed
from shardkit.torch.remote import RemoteJobs
from shardkit.torch.stats import LoaderStats
from shardkit.torch.threads import use_one_core
from shardkit.torch.workers import Workers


class Pass:
    def __init__(
        self,
        reading: Reading,
        steps: Iterator[Step],
        count: int,
        delivery: HostDelivery | Uploader,
        workers: Workers | None,
    ) -> None:
        self.moves_cursor = True
        self._reading, self._delivery, self._workers = reading, delivery, workers
        self._remote = RemoteJobs(reading.io) if workers else None
        feed = ThreadFeed(self._remote or reading, steps, delivery, use_one_core)
        self._feed = UploadFeed(feed, count, delivery) if isinstance(delivery, Uploader) else feed
        self._began = self._latest = perf_counter()
        self._batches = self._samples = self._bytes = 0
        self._starting = self._waited = 0.0

    def start(self) -> None:
        if self._workers and self._remote:
            self._workers.begin(self._reading)
            for worker in self._workers.members:
                self._remote.idle.put(worker)
            self._starting = perf_counter() - self._began
        self._feed.start()

    def take(self) -> tuple[Cursor, Batch]:
        asked = perf_counter()
        step, bytes_read, batch = self._feed.take()
        batch = self._delivery.hand_over(batch)
        self._latest = perf_counter()
        self._waited += self._latest - asked
        self._batches += 1
        self._samples += len(step.slots)
        self._bytes += bytes_read
        return step.after, batch

    def finish(self) -> Workers | None:
        """End a pass whose batches have all been taken. Its workers are idle, and can serve the next."""
        self._feed.close()
        workers, self._workers = self._workers, None
        return workers

    def close(self) -> None:
        workers, self._workers = self._workers, None
        try:
            if workers:
                workers.kill()
            self._feed.close()
        finally:
            if workers:
                workers.close()

    def stats(self) -> LoaderStats:
        if not self._batches:
            return LoaderStats()
        spent = self._feed.stage_seconds()
        total = sum(spent.values()) or 1.0
        stages = {stage: self._waited * seconds / total for stage, seconds in spent.items()}
        if self._starting:
            stages["start"] = self._starting
        seconds, waited = self._latest - self._began, self._waited + self._starting
        return LoaderStats(self._batches, self._samples, self._bytes, seconds, waited, stages)
