"""What runs in a Dask worker. Expected failures are returned, not raised, or Dask would log each with its arguments."""

import asyncio
from collections import deque
from concurrent.futures import CancelledError
from typing import Any

from shardkit.errors import ShardkitError
from shardkit.sources.shard_files import INFLATED
from shardkit.write.gauge import Gauge
from shardkit.write.needs import Needs
from shardkit.write.worker import run_packed

_gauges: dict[Gauge, tuple[str, int]] = {}
"""The job and number of each running task."""
_checked: deque[str] = deque(maxlen=256)
_ended: deque[str] = deque(maxlen=256)


def run(job: str, number: int, packed: bytes, needs: Needs, suspect: bool) -> tuple[ShardkitError | None, Any]:
    from distributed import get_client, get_worker

    gauge = Gauge(_ToldCells(get_client(), note_of(job, number)) if suspect else None)
    _gauges[gauge] = job, number
    try:
        with gauge.in_use():
            if job in _ended:
                return None, None
            if job not in _checked:
                needs.check(_name_of(get_worker()))
                _checked.append(job)
            return None, run_packed(packed, gauge)
    except ShardkitError as error:
        return error, None
    except CancelledError:
        if job not in _ended:
            raise
        return None, None
    finally:
        del _gauges[gauge]


async def check(needs: Needs, dask_worker: Any) -> ShardkitError | None:
    try:
        await asyncio.to_thread(needs.check, _name_of(dask_worker))
    except ShardkitError as error:
        return error
    return None


def progress(job: str) -> dict[int, int]:
    return {number: gauge.done for gauge, (owner, number) in list(_gauges.items()) if owner == job}


async def end(job: str) -> None:
    """Stop the job's tasks and wait for them, so that none writes after the caller has tidied up."""
    _ended.append(job)
    await asyncio.gather(*(asyncio.to_thread(gauge.stop) for gauge, task in list(_gauges.items()) if task[0] == job))
    if not _gauges:
        INFLATED.close()


def note_of(job: str, number: int) -> str:
    """The name under which the scheduler knows a suspect task's sample."""
    return f"shardkit-{job}-{number}"


class _ToldCells(list[int]):
    """A gauge's cells, of which the sample in hand outlives the worker."""

    def __init__(self, client: Any, note: str) -> None:
        super().__init__(Gauge().cells)
        self._client, self._note = client, note

    def __setitem__(self, at: Any, value: Any) -> None:
        before = Gauge(self).current
        super().__setitem__(at, value)
        if (current := Gauge(self).current) != before:
            self._client.set_metadata(self._note, current)


def _name_of(worker: Any) -> str:
    return f"the Dask worker {worker.address}"
