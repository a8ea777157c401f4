"""The lock on a remote folder, where no lock library works: a small file that its holder rewrites every few seconds.

Another conversion watches it. One that changes has a live holder, and one that does not is taken over. No two clocks
are compared.
"""

import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from shardkit.errors import StorageError
from shardkit.parallel.background import Background
from shardkit.storage.remote.failures import RefusedError
from shardkit.storage.remote.pacing import is_giving_up
from shardkit.storage.store import LOCK, Store, already_locked
from shardkit.text import Notices

_RENEWAL_SECONDS = 5.0
_SILENT_RENEWALS = 6
_LAST_RENEWAL_SECONDS = 1.0


@contextmanager
def leased(out: Store, folder: str, read_only_ok: bool, notices: Notices) -> Iterator[Callable[[], None]]:
    """Hold the lease on `out` for the block. Gives a function that raises if another conversion has taken over."""
    lease = _Lease(out, folder)
    lease.wait_until_free(notices)
    try:
        lease.renew()
    except RefusedError:
        if not read_only_ok:
            raise
        held = False  # The rerun of a finished conversion needs to write nothing.
    else:
        held = True
    if not held:
        yield lambda: None
        return
    lease.confirm()  # Of two that started together, the later write stands.
    ended = threading.Event()
    keeping = Background(1).submit(partial(lease.keep, ended))
    try:
        yield lease.confirm
    finally:
        ended.set()
        wait([keeping], _LAST_RENEWAL_SECONDS if is_giving_up() else None)  # It would bring the file back.
        keeping.cancel()
        lease.release()


class _Lease:
    def __init__(self, out: Store, folder: str) -> None:
        self._out, self._work = out, out.child(folder)
        self._own = {"token": secrets.token_hex(8), "machine": _machine(), "pid": os.getpid()}
        self._renewals = 0

    def wait_until_free(self, notices: Notices) -> None:
        found = self._read()
        if found is None or self._died_here(found):
            return
        patience = _RENEWAL_SECONDS * _SILENT_RENEWALS
        notices.add(
            f"{self._out.locate()}: waiting up to {patience:.0f} s to see whether another conversion is running."
        )
        deadline = time.monotonic() + patience
        while time.monotonic() < deadline:
            time.sleep(_RENEWAL_SECONDS / 5)
            if (now := self._read()) is None:
                return
            if now != found:
                raise already_locked(self._out)

    def renew(self) -> None:
        self._renewals += 1
        with self._work.publish(LOCK) as file:
            file.write(json.dumps({**self._own, "renewals": self._renewals}).encode())

    def confirm(self) -> None:
        # A backend that renames by copying shows no file for a moment in each renewal.
        found = self._read() or self._read()
        if found is None or found.get("token") != self._own["token"]:
            raise already_locked(self._out)

    def keep(self, ended: threading.Event) -> None:
        while not ended.wait(_RENEWAL_SECONDS):
            with suppress(StorageError):  # If the server stays away, the shards' own uploads say so.
                self.confirm()
                self.renew()

    def release(self) -> None:
        with suppress(StorageError):
            self.confirm()
            self._work.delete(LOCK)

    def _read(self) -> dict[str, Any] | None:
        if self._work.size(LOCK) is None:
            return None
        try:  # In one request, because its length changes.
            return dict(json.loads(self._work.read(LOCK)))
        except (ValueError, TypeError):
            return {"token": None}
        except StorageError:
            if self._work.size(LOCK) is None:
                return None
            raise

    def _died_here(self, found: dict[str, Any]) -> bool:
        pid = found.get("pid")
        return found.get("machine") == self._own["machine"] and isinstance(pid, int) and not psutil.pid_exists(pid)


def _machine() -> str:
    """A name for this machine's set of process ids. The host's name is not enough: containers may share it."""
    name = socket.gethostname()
    with suppress(OSError):
        name += f" {Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"
    return name
