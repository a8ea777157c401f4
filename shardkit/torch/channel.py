"""Messages between a Loader and one worker process.

Arrays cross the socket without being pickled, straight into the receiver's memory. Shared memory would save one copy,
but holds a descriptor for each batch, is small in containers, and can outlive a killed job.
"""

import pickle
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import cloudpickle

_HEADER = struct.Struct("<QQ")


def pack(holder: object) -> bytes:
    """Pickle something that holds the user's transform, for another process that runs the same script."""
    try:
        return cloudpickle.dumps(holder)
    except Exception:
        # A script's function travels with the globals that it uses. If one is a lock, its name alone may do.
        with suppress(Exception):
            return pickle.dumps(holder)
        raise


class Progress(NamedTuple):
    """What a worker has moved on to."""

    stage: str
    subject: str


class Finished(NamedTuple):
    bytes_read: int
    batch: Any
    seconds: dict[str, float]
    """The worker's time on this batch, by stage."""


class Failed(NamedTuple):
    error: Exception
    traceback: str


class Channel:
    """Any thread may send, and one receives. Once the other end is gone, both raise OSError."""

    def __init__(self, end: socket.socket) -> None:
        end.settimeout(None)  # Whatever default the program has set.
        self.socket = end
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        buffers: list[pickle.PickleBuffer] = []
        body = cloudpickle.dumps(message, protocol=5, buffer_callback=buffers.append)
        parts = [buffer.raw() for buffer in buffers]
        sizes = struct.pack(f"<{len(parts)}Q", *map(len, parts))
        with self._sending:
            for part in (_HEADER.pack(len(body), len(parts)) + sizes + body, *parts):
                if len(part):
                    self.socket.sendall(part)

    def receive(self, allocate: Callable[[int], Any] = bytearray) -> Any:
        """The next message, its arrays lying in memory from `allocate`."""
        length, count = _HEADER.unpack(self._fill(bytearray(_HEADER.size)))
        sizes = struct.unpack(f"<{count}Q", self._fill(bytearray(8 * count)))
        body = self._fill(bytearray(length))
        return pickle.loads(body, buffers=[self._fill(allocate(size)) for size in sizes])

    def _fill(self, memory: Any) -> Any:
        rest = memoryview(memory)
        while len(rest):
            if not (count := self.socket.recv_into(rest, 0, socket.MSG_WAITALL)):
                raise ConnectionResetError("the other process has gone")
            rest = rest[count:]
        return memory
