"""Keeping torch from spreading a reading thread's work over every core."""

import ctypes
from contextlib import suppress

import torch


def use_one_core() -> None:
    """Limit torch's operators to one core, in the calling thread alone.

    `torch.set_num_threads` would also slow every training thread that starts later. OpenMP's own setting is per
    thread, and looking it up through torch's library finds the very runtime that torch uses.
    """
    torch.get_num_threads()  # Torch sets up each thread on first use, which would undo the limit.
    with suppress(OSError, AttributeError):
        ctypes.CDLL(torch._C.__file__).omp_set_num_threads(1)
