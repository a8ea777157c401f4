"""A Python that imports slow packages once, and then runs each program in a fork of itself.

multiprocessing's forkserver would not do: its children skip Python's exit, where a program may hang or complain.
"""

import gc
import json
import os
import runpy
import subprocess
import sys
from contextlib import AbstractContextManager, suppress
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil


class ForkingPython(AbstractContextManager):
    """Runs one program at a time. Variables that the packages read while they are imported belong in `settings`."""

    def __init__(self, packages, **settings):
        self._settings = settings
        command = [sys.executable, "-P", __file__, *packages]  # Without -P, tests/torch would pass for torch.
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._server = subprocess.Popen(command, env=os.environ | settings, **pipes)

    def __exit__(self, *error):
        self._server.communicate()

    def output_of(self, *arguments, cwd, **settings):
        """Run a script or `-m MODULE`, which must succeed and print no traceback."""
        with TemporaryDirectory() as folder:
            outputs = [Path(folder, "out"), Path(folder, "err")]
            request = [arguments, cwd, os.environ | self._settings | settings, outputs]
            print(json.dumps(request, default=str), file=self._server.stdin, flush=True)
            program = int(self._server.stdout.readline())
            try:
                status = int(self._server.stdout.readline())
            except BaseException:  # Such as the test's timeout.
                kill_with_children(program)
                self._server.stdout.readline()
                raise
            out, err = (path.read_text("utf-8") for path in outputs)
        assert status == 0 and "Traceback" not in err, out + err
        return out


def kill_with_children(pid):
    with suppress(psutil.NoSuchProcess):
        for process in [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def serve(packages):
    """Answers each request with a process id and then an exit status. Only a fork returns, with its request."""
    for package in packages:
        import_module(package)
    gc.freeze()
    for request in sys.stdin:
        if not (program := os.fork()):
            return json.loads(request)
        print(program, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(program, 0)[1]), flush=True)
    os._exit(0)


def become(arguments, cwd, env, outputs):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for descriptor, path in enumerate([os.devnull, *outputs]):
        with open(path, "a+b") as file:
            os.dup2(file.fileno(), descriptor)
    if arguments[0] == "-m":
        sys.argv = list(map(str, arguments[1:]))
        sys.path.insert(0, cwd)
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = list(map(str, arguments))
        sys.path.insert(0, os.path.dirname(sys.argv[0]))
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    become(*serve(sys.argv[1:]))
