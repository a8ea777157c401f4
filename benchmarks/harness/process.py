"""Commanding a `Child` in one of the environments."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from benchmarks.harness.model import PROJECT, ROOT, BenchmarkError, require

_LONGEST_CALL_SECONDS = 1800
_NO_REPORTING = {
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "ENABLE_PYGRAIN_PROMETHEUS_TELEMETRY": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
}


def python_of(environment: str) -> Path:
    return Path(sys.executable) if environment == PROJECT else ROOT / environment / "bin" / "python"


def _brief(fault: str) -> str:
    """A peer's fault goes into the docs: one line, with files by name alone."""
    return re.sub(r"(?<!\w)/[\w./-]*/", "", fault.strip().splitlines()[0])[:300]


class Process:
    def __init__(self, environment: str, logs: Path, name: str) -> None:
        python = python_of(environment)
        require(python.exists(), f"{environment} is missing; `make bench-environments` builds it")
        logs.mkdir(parents=True, exist_ok=True)
        self._connection, theirs = Pipe()
        with theirs, open(logs / (re.sub(r"\W+", "-", name) + ".log"), "wb") as log:
            self._process = subprocess.Popen(
                [python, "-m", "benchmarks.harness.child", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=ROOT,
                env=os.environ | _NO_REPORTING,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.pid = self._process.pid

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            self._connection.send((method, arguments))
            for _ in range(_LONGEST_CALL_SECONDS):
                if self._connection.poll(1):
                    fault, result = self._connection.recv()
                    require(fault is None, _brief(str(fault)))
                    return result
                # Its forked workers keep the connection open, so a crash is not always an end of file.
                require(self._process.poll() is None, f"its process ended with status {self._process.returncode}")
        except (EOFError, OSError):
            raise BenchmarkError(f"its process ended with status {self._process.wait()}") from None
        raise BenchmarkError(f"no answer in {_LONGEST_CALL_SECONDS} s")

    def close(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.wait()
        self._connection.close()
