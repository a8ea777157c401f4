"""A real HTTP server on loopback that serves a folder by ranges, and can be slow or faulty."""

import re
import time
from pathlib import Path
from urllib.parse import unquote, urlsplit

from tests.loopback import LoopbackServer, QuietHandler


class WebServer(LoopbackServer):
    """`fault(path)` may return "503", "reset", "short", "stall", "flip", "shift" or "whole" for a request."""

    def __init__(self, folder, delay=0.0):
        super().__init__(_Handler)
        self.folder, self.delay = Path(folder), delay
        self.fault = lambda path: None
        self.sent = []
        """The path and body size of each reply."""

    def shard_bytes(self):
        return sum(size for path, size in self.sent if "shard-" in path)


class _Handler(QuietHandler):
    def do_GET(self):
        time.sleep(self.server.delay)
        path, fault = self.server.folder / unquote(urlsplit(self.path).path)[1:], self.server.fault(self.path)
        if fault == "reset":
            self.reset_on_close()
            self.close_connection = True
        elif fault in ("503", "403") or not path.is_file():
            self._begin(int(fault) if fault in ("503", "403") else 404, 0)
        else:
            self._send_file(path, fault)

    def _begin(self, status, length, content_range=None):
        self.send_response(status)
        self.send_header("Content-Length", str(length))
        if content_range:
            self.send_header("Content-Range", content_range)
        self.end_headers()

    def _send_file(self, path, fault):
        size = path.stat().st_size
        first, stop = 0, size
        if (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))) and fault != "whole":
            first, stop = int(wanted[1]), min(size, int(wanted[2] or size) + 1)
            if first >= size:
                return self._begin(416, 0, f"bytes */{size}")
            if fault == "shift":
                first, stop = 0, stop - first
            self._begin(206, stop - first, f"bytes {first}-{stop - 1}/{size}")
        else:
            self._begin(200, size)
        if fault in ("short", "stall"):
            stop, self.close_connection = (first + stop) // 2, True
        self.server.sent.append((self.path, stop - first))
        with path.open("rb") as file:
            if fault == "flip":
                file.seek(first)
                self.wfile.write(bytes(byte ^ 1 for byte in file.read(stop - first)))
            elif stop > first:
                self.connection.sendfile(file, first, stop - first)
        if fault == "stall":
            self.server.stopping.wait(30)
        return None
