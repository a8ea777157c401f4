"""A Loader's worker processes, from the parent's side: starting them, asking them, ending them.

They are torch's spawned processes, but not a DataLoader's. That raises a worker's death from a signal handler, in the
middle of the training step; keeps named semaphores, which a killed job leaves behind; and can wait for ever for a
worker that died while starting.
"""

import os
import signal
import socket
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import wait
from typing import Any

import torch.multiprocessing

from shardkit.errors import LoaderError
from shardkit.read.feed import Reading
from shardkit.storage.processes import interrupts_held
from shardkit.torch.channel import Channel, Failed, pack
from shardkit.torch.worker import cannot_travel, serve

_LEAST_START_SECONDS = 120.0  # Importing torch takes long on a busy machine, however short the timeout for reads.
_EXIT_SECONDS = 3.0


class Worker:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        self._channel, self._has_answered = Channel(ours), False
        arguments = theirs, os.getpid(), threading.current_thread() is threading.main_thread()
        context = torch.multiprocessing.get_context("spawn")
        self._process = context.Process(target=serve, args=arguments, name="shardkit-worker", daemon=True)
        try:
            with theirs:
                self._process.start()
        except BaseException:
            ours.close()
            raise

    def send(self, request: object) -> None:
        with self._alive():
            self._channel.send(request)

    def receive(self, allocate: Callable[[int], Any] = bytearray) -> Any:
        with self._alive():
            reply = self._channel.receive(allocate)
        self._has_answered = True
        if isinstance(reply, Failed):
            reply.error.add_note(f"In the worker process:\n{reply.traceback}")
            raise reply.error
        return reply

    def await_answer(self, seconds: float | None) -> None:
        if not wait([self._channel.socket], seconds):
            raise LoaderError(
                f"A worker process did not start within {seconds:g} s. Each imports your script again, so keep slow "
                'work under `if __name__ == "__main__":`, or raise IOOptions(timeout=...).'
            )

    def kill(self) -> None:
        self._process.kill()

    def release(self) -> None:
        self._process.join(_EXIT_SECONDS)
        self._channel.socket.close()
        with suppress(ValueError):  # One that is stuck inside the kernel cannot end yet.
            self._process.close()

    @contextmanager
    def _alive(self) -> Iterator[None]:
        try:
            yield
        except ConnectionError:
            self._process.join(_EXIT_SECONDS)
            raise LoaderError(self._describe_death(self._process.exitcode)) from None

    def _describe_death(self, status: int | None) -> str:
        who = f"A worker process (pid {self._process.pid})"
        if status is not None and status < 0:
            name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
            if name == "SIGKILL":
                return f"{who} was killed by {name}. If memory ran out, use fewer processes or a smaller batch."
            return f"{who} was killed by {name}. If the transform crashed, look for the cause with processes=0."
        if self._has_answered:
            return f"{who} exited with status {status}. Look for the cause in its output, or with processes=0."
        return (
            f"{who} exited with status {status} while starting. Each imports your script again, so the code that "
            'uses the Loader must be in a file, under `if __name__ == "__main__":`.'
        )


class Workers:
    """They end when closed, when dropped, and with their parent."""

    def __init__(self, count: int) -> None:
        self.members: list[Worker] = []
        self.owner, self._count = os.getpid(), count
        self.close = weakref.finalize(self, _end, self.members, self.owner)

    def begin(self, reading: Reading) -> None:
        """Start any that are missing, and give all the transform as it is now: it may change between epochs."""
        try:
            packed = pack(reading)
        except Exception as error:
            raise cannot_travel(error) from error
        while len(self.members) < self._count:
            with interrupts_held():
                self.members.append(Worker())
        patience = reading.io.timeout and min(max(reading.io.timeout, _LEAST_START_SECONDS), 1e6)
        for worker in self.members:
            worker.send(None)
            worker.await_answer(patience)  # Only then is it sure to take a request larger than the socket's buffer.
            worker.receive()
            worker.send(packed)
        for worker in self.members:
            worker.await_answer(patience)
            worker.receive()

    def kill(self) -> None:
        """Wake every thread that waits for one of them. They hold nothing that needs putting away."""
        for worker in self.members if os.getpid() == self.owner else ():
            worker.kill()


def _end(members: list[Worker], owner: int) -> None:
    if os.getpid() != owner:
        return
    for worker in members:
        worker.kill()
    while members:
        members.pop().release()
