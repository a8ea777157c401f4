"""Running other programs."""

import subprocess
import sys
from pathlib import Path

from benchmarks.harness.model import BenchmarkError, require

SHARDKIT = Path(sys.executable).with_name("shardkit")


def run(*command: object) -> str:
    """The program's output."""
    try:
        ended = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    except FileNotFoundError:
        raise BenchmarkError(f"{command[0]} is not installed") from None
    require(not ended.returncode, f"{Path(str(command[0])).name} failed: {ended.stderr.strip()}")
    return ended.stdout
