"""Text for people: sizes, counts, short lists and notices."""

import logging
import re
from collections.abc import Collection
from itertools import islice

from shardkit.errors import UsageError, printable, redact

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def counted(count: int, noun: str) -> str:
    """Such as `1 shard` or `1,200 samples`."""
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def some(items: Collection[object], most: int = 5) -> str:
    """The first few items, for a message."""
    shown = ", ".join(map(str, islice(items, most)))
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def left_out(where: str, items: Collection[object], noun: str, reason: str) -> str:
    """A notice such as `photos: left out 2 files not matching: a.png, b.png.`"""
    return f"{where}: left out {counted(len(items), noun)} {reason}: {some(items, 3)}."


def shortened(text: str, most: int = 60) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


def parse_size(value: int | str, option: str) -> int:
    """Bytes in `256MB` (powers of 1,000), `1GiB` (powers of 1,024) or a plain number."""
    size = 0
    if match := _SIZE.fullmatch(str(value).strip()):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        size = int(float(number) * (1024 if binary else 1000) ** power)
    if size < 1:
        raise UsageError(f"{option} cannot be {value!r}. Give a size such as 256MB or 1GiB.")
    return size


def format_size(size: float) -> str:
    """A byte count in decimal units, such as `1.5 GB`."""
    if size < 1000:
        return f"{size:.0f} B"
    for unit in ("kB", "MB", "GB", "TB"):  # noqa: B007
        size /= 1000
        if size < 999.95:
            break
    return f"{size:.1f} {unit}"


class Notices:
    """Logs each notice once, at once, and keeps it for the result."""

    def __init__(self) -> None:
        self.texts: list[str] = []

    def add(self, text: str) -> None:
        text = redact(text)
        if text not in self.texts:
            self.texts.append(text)
            logging.getLogger("shardkit").warning("%s", printable(text))
