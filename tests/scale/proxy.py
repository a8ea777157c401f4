"""A proxy on loopback that counts another server's requests and can spoil them."""

import http.client
import socket
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Exchange(NamedTuple):
    method: str
    path: str
    size: int
    """Of the reply's body."""


class Proxy(ThreadingHTTPServer):
    """`fault(method, path)` may return "503", "reset", "stall", "short" or "flip".

    The last two spoil the reply to a request that the server has carried out.
    """

    request_queue_size = 256

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target, self.url = port, f"http://127.0.0.1:{self.server_port}"
        self.stopping = threading.Event()
        self.reset()

    def reset(self):
        self.fault, self.seen = lambda method, path: None, []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.stopping.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients hang up on faulty replies."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.fault(self.command, self.path)
        self.close_connection = fault is not None
        if fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        elif fault == "stall":
            self.server.stopping.wait(30)
        elif fault == "503":
            self._send(503, [("Content-Length", "0"), ("Connection", "close")], b"")
        else:
            self._forward(body, fault)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def _forward(self, body, fault):
        server = http.client.HTTPConnection("127.0.0.1", self.server.target, timeout=60)
        try:
            server.request(self.command, self.path, body, dict(self.headers))
            reply = server.getresponse()
            data = reply.read()
        finally:
            server.close()
        self.server.seen.append(Exchange(self.command, self.path, len(data)))
        headers = [(name, value) for name, value in reply.getheaders() if name.lower() != "transfer-encoding"]
        if reply.getheader("Content-Length") is None:
            headers.append(("Content-Length", str(len(data))))
        if fault == "short" and not data:
            return
        spoiled = {"short": lambda: data[: len(data) // 2], "flip": lambda: bytes(byte ^ 1 for byte in data)}
        self._send(reply.status, headers, spoiled[fault]() if fault else data)

    def _send(self, status, headers, data):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)
