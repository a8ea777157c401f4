"""The command line, run in this process or as one of its own."""

import io
import json
import logging
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

from shardkit.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


def run(*arguments):
    """In this process, so an exception that would have been a traceback fails the test."""
    out, err = io.StringIO(), io.StringIO()
    handler = logging.StreamHandler(err)  # pytest's own handlers keep notices from reaching stderr.
    logging.getLogger("shardkit").addHandler(handler)
    try:
        with redirect_stdout(out), redirect_stderr(err):
            main([str(argument) for argument in arguments])
    except SystemExit as ending:
        return Outcome(ending.code or 0, out.getvalue(), err.getvalue())
    finally:
        logging.getLogger("shardkit").removeHandler(handler)
    raise AssertionError("main() returned without an exit status")


def command(*arguments):
    return [sys.executable, "-m", "shardkit", *map(str, arguments)]


def run_process(*arguments, **settings):
    ended = subprocess.run(command(*arguments), capture_output=True, text=True, timeout=120, **settings)
    return Outcome(ended.returncode, ended.stdout, ended.stderr)
