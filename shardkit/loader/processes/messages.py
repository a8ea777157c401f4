"""What a Loader and its worker processes say to each other, and the channel that carries it."""

import errno
import os
import pickle
import socket
import struct
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from shardkit.errors import UsageError
from shardkit.loader.delivery import Conversion
from shardkit.loader.processes.shared import Bytes, SharedBlock, mapped
from shardkit.read.sample import Sample

_HEADER = struct.Struct("<QQ")
_SENT = -1  # In place of an array's offset in shared memory: its bytes follow the message.


def pack(holder: object) -> bytes:
    """Pickle something that holds the user's transform, for another process that runs the same script."""
    try:
        return cloudpickle.dumps(holder)
    except Exception:
        # A script's function travels with the globals that it uses. If one is a lock, its name alone may do.
        with suppress(Exception):
            return pickle.dumps(holder)
        raise


def cannot_travel(error: Exception) -> UsageError:
    return UsageError(
        f"The transform cannot be sent to a worker process ({type(error).__name__}: {error}). "
        "Have it open its files and make its locks on first use, or leave out IOOptions(processes=...)."
    )


class BatchRequest(NamedTuple):
    """A Step to build, the pickled settings that begin a pass, or None to ask whether the worker is up."""

    subject: Any
    has_block: bool
    """Whether a block follows: the memory for the step's batch, or the pass's resident data."""


class WorkerProgress(NamedTuple):
    """A worker's message that it has begun another stage or sample."""

    stage: str
    subject: str


class Finished(NamedTuple):
    bytes_read: int
    batch: Sample
    converted: Mapping[str, Conversion]
    held: int
    """The bytes that building the batch took."""
    shareable: int
    """The size of a block that takes all its large arrays."""
    seconds: dict[str, float]
    """The worker's time on this batch, by stage."""


class Failed(NamedTuple):
    error: Exception
    traceback: str


class Channel:
    """Pickled messages over a socket. Any thread may send, and one receives; OSError says the other end is gone."""

    def __init__(self, end: socket.socket) -> None:
        end.settimeout(None)  # Whatever default the program has set.
        self.socket = end
        self._sending = threading.Lock()

    def send(self, message: object, shared: Bytes | None = None) -> None:
        """Arrays that lie in `shared` are sent as their places in it."""
        buffers: list[pickle.PickleBuffer] = []
        body = cloudpickle.dumps(message, protocol=5, buffer_callback=buffers.append)
        parts = [buffer.raw() for buffer in buffers]
        places = [(_offset_in(shared, part), len(part)) for part in parts]
        with self._sending:
            self.socket.sendall(_HEADER.pack(len(body), len(parts)) + np.array(places, np.int64).tobytes() + body)
            for part, (offset, size) in zip(parts, places, strict=True):
                if size and offset == _SENT:
                    self.socket.sendall(part)

    def receive(self, allocate: Callable[[int], Any] = bytearray, shared: Any = None) -> Any:
        """The next message, its arrays lying in the sender's `shared` or else in memory from `allocate`."""
        length, count = _HEADER.unpack(self._fill(bytearray(_HEADER.size)))
        places = self._fill(np.empty(16 * count, np.uint8)).view(np.int64).reshape(count, 2).tolist()
        body = self._fill(bytearray(length))
        buffers = [self._fill(allocate(size)) if at == _SENT else shared[at : at + size] for at, size in places]
        return pickle.loads(body, buffers=buffers)

    def send_block(self, block: SharedBlock) -> None:
        with self._sending:
            socket.send_fds(self.socket, [b"."], [block.descriptor])

    def receive_block(self, at_once: bool) -> Bytes:
        data, descriptors, _, _ = socket.recv_fds(self.socket, 1, 1)
        if not data:
            raise ConnectionResetError("the other process has gone")
        if not descriptors:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        try:
            return np.frombuffer(mapped(descriptors[0], at_once), np.uint8)
        finally:
            os.close(descriptors[0])

    def _fill(self, memory: Any) -> Any:
        rest = memoryview(memory)
        while len(rest):
            if not (count := self.socket.recv_into(rest, 0, socket.MSG_WAITALL)):
                raise ConnectionResetError("the other process has gone")
            rest = rest[count:]
        return memory


def _offset_in(shared: Bytes | None, part: memoryview) -> int:
    if shared is None or not len(part):
        return _SENT
    offset = np.frombuffer(part, np.uint8).ctypes.data - shared.ctypes.data
    return offset if 0 <= offset <= len(shared) - len(part) else _SENT
