"""What a user should know of a conversion that goes on."""

import logging

from shardkit.errors import redact


class Notices:
    """Logs each notice once, at once, and keeps it for the result."""

    def __init__(self) -> None:
        self.texts: list[str] = []

    def add(self, text: str) -> None:
        text = redact(text)
        if text not in self.texts:
            self.texts.append(text)
            logging.getLogger("shardkit").warning("%s", text)
