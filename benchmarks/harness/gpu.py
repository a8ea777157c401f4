"""Whether torch has a CUDA device here."""

import subprocess
import sys
from functools import cache


@cache
def gpu_name() -> str:
    """Empty without one. Asked in another process, so that the harness holds neither torch nor the device."""
    code = "import torch; print(torch.cuda.get_device_name())"
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.strip()
