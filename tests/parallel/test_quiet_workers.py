import signal
import subprocess
import sys

PROGRAM = """
import os, signal
from shardkit.parallel.executor import Running, TaskState
from shardkit.parallel.processes import _TaskProcess

def grow(state):
    from joblib.externals.loky import process_executor as loky
    loky._MEMORY_LEAK_CHECK_DELAY = loky._MAX_MEMORY_LEAK_SIZE = -1e12  # Any task then looks like a leak.
    return os.getpid()

worker = _TaskProcess(None)
print(len({worker.submit(Running(number, grow, TaskState())).result() for number in range(4)}), flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_loky_says_nothing_of_a_worker_that_grows_or_of_a_run_that_is_killed():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (-signal.SIGKILL, "1\n", "")
