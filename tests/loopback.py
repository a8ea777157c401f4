"""What the tests' HTTP servers share."""

import socket
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def be_impatient(monkeypatch, **limits):
    """Shorten the pauses between attempts, and set any other limits of this process's requests."""
    from shardkit.storage.remote import pacing

    monkeypatch.setattr(pacing, "USUAL", pacing.Patience(**{"first_pause": 0.002, **limits}))


class LoopbackServer(ThreadingHTTPServer):
    """Serves on a free port while it is entered."""

    request_queue_size = 256

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.stopping = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.stopping.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients hang up on faulty replies."""


class QuietHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def reset_on_close(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
