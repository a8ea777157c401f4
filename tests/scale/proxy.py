"""A proxy on loopback that counts another server's requests and can spoil them."""

import http.client
from typing import NamedTuple

from tests.loopback import LoopbackServer, QuietHandler


class Exchange(NamedTuple):
    method: str
    path: str
    size: int
    """Of the reply's body."""


class Proxy(LoopbackServer):
    """`fault(method, path)` may return "503", "reset", "stall", "short" or "flip".

    The last two spoil the reply to a request that the server has carried out.
    """

    def __init__(self, port):
        super().__init__(_Handler)
        self.target = port
        self.reset()

    def reset(self):
        self.fault, self.seen = lambda method, path: None, []


class _Handler(QuietHandler):
    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.fault(self.command, self.path)
        self.close_connection = fault is not None
        if fault == "reset":
            self.reset_on_close()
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
