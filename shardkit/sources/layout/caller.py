"""The conversion for which a source is listed, so that a message can give its whole command with one thing changed."""

import os
import shlex
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from shardkit.options import OPTIONS, PixelOptions
from shardkit.options.parsers import switch

Progress = Callable[[str, int | None, Callable[[], int]], AbstractContextManager[None]]
"""Shows an action, its total if that is known, and a count of files, while its block runs."""


def no_progress(action: str, total: int | None, done: Callable[[], int]) -> AbstractContextManager[None]:
    return nullcontext()


@dataclass
class Caller:
    """What the user asked for, beyond the options of the source."""

    out: str = "OUT"
    given: Mapping[str, Any] = field(default_factory=dict)
    """The options, as they were typed."""
    progress: Progress = no_progress
    sources: Sequence[str] = ()
    side: str = ""
    """In a join, the NAME whose source is being listed. A command then changes only that source."""
    classes: Collection[str] = ()
    """The names that --classes, --like or --append says are classes. No guess overrules them."""
    keys: Collection[str] = ()
    """For tables beside a pattern, its {names}. Columns of these names stay text as it is typed."""
    pixels: PixelOptions = field(default_factory=PixelOptions)
    """These name the boxes and their rows, for which a table must look inside its columns."""

    def command(
        self, *sources: str, adding: Sequence[str] = (), without: Collection[str] = (), is_refused: bool = False
    ) -> str:
        """The command between backticks, with other sources or options. Unless refused, it replaces this result."""
        if self.side and sources:
            start = f"{self.side}="
            sources = tuple(start + sources[0] if given.startswith(start) else given for given in self.sources)
        words = ["shardkit", "convert", *(sources or self.sources), self.out]
        for name, value in self.given.items():
            if name not in ("dry_run", *without):
                words += _typed(name, value)
        if not (is_refused or any(map(self.given.get, ("overwrite", "append", "dry_run")))):
            words.append("--overwrite")
        return f"`{shlex.join([*words, *adding])}`"


def _typed(name: str, value: Any) -> list[str]:
    option = OPTIONS[name]
    if not option.group or value == option.default:
        return []
    if option.parser is switch:
        return [option.typed_flag]
    text = os.fsdecode(value) if isinstance(value, str | os.PathLike) else option.as_text(option.parse(value))
    return [f"{option.flag}={text}"] if text.startswith("-") else [option.flag, text]


_caller: ContextVar[Caller] = ContextVar("caller")


def caller() -> Caller:
    return _caller.get(None) or Caller()


@contextmanager
def listing_for(who: Caller) -> Iterator[None]:
    token = _caller.set(who)
    try:
        yield
    finally:
        _caller.reset(token)
