"""A web server on loopback, in a process of its own, that answers each request late."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def serving(folder: Path, delay: float) -> Iterator[str]:
    """Gives the folder's URL."""
    command = [sys.executable, "-m", __name__, folder, str(delay)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        yield server.stdout.readline().strip()


if __name__ == "__main__":
    from tests.webserver import WebServer

    with WebServer(sys.argv[1], float(sys.argv[2])) as running:
        print(running.url, flush=True)
        sys.stdin.read()  # Ends with the process that started it.
