"""Progress on stderr: a bar on a terminal, a line now and then in a log."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

_BAR_INTERVAL = 0.2
LINE_INTERVAL = 10.0


@contextmanager
def show_progress(
    action: str, total: int, done: Callable[[], int], kept: int = 0, unit: str = "samples"
) -> Iterator[None]:
    """Show `kept + done()` of `total` samples. Those kept from an earlier run do not count toward the rate."""
    started, ended = time.monotonic(), threading.Event()

    def status() -> tuple[int, str]:
        count = done()
        text = f"{kept + count:,}/{total:,} {unit}"
        if count:
            rate = count / max(time.monotonic() - started, 1e-6)
            left = timedelta(seconds=round((total - kept - count) / rate))
            text += f", {rate:,.{0 if rate >= 10 else 2}f}/s, {left} left"
        return kept + count, text

    def write_lines() -> None:
        while not ended.wait(LINE_INTERVAL):
            with suppress(OSError, ValueError):  # A closed log is no reason to stop converting.
                print(f"{action} {status()[1]}", file=sys.stderr, flush=True)

    def draw_bar() -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress

        columns = (action, BarColumn(), "{task.description}")
        console = Console(stderr=True)
        with Progress(*columns, console=console, auto_refresh=False, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task("", total=total)
            while True:
                count, text = status()
                bar.update(task, completed=count, description=text, refresh=True)
                if ended.wait(_BAR_INTERVAL):
                    return

    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    thread = threading.Thread(target=draw_bar if on_terminal else write_lines, name="shardkit-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
