"""The head of an HTTP reply, read as `http.client` reads it."""

import io
from http.client import HTTPException, HTTPResponse
from types import SimpleNamespace

import pytest

from shardkit.storage.remote.replies import Reply

CHUNKS = b"2;note\r\nab\r\n1\r\nc\r\n0\r\nTrailer: 1\r\n\r\n"
SENT = [
    b"HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nabcNEXT",
    b'HTTP/1.1 206\r\ncontent-LENGTH:3 \r\nETag:\t"a:b\xe9"\r\nEmpty:\r\n\r\nabc',
    b"HTTP/1.1 404 Not Found\nContent-Length: 3\nConnection: Close\n\nabc",
    b"HTTP/1.0 200 OK\r\nContent-Length: 3\r\n\r\nabc",
    b"HTTP/1.0 200 OK\r\nContent-Length: 3\r\nConnection: Keep-Alive\r\n\r\nabc",
    b"HTTP/1.1 200 OK\r\n\r\nabc",
    b"HTTP/1.1 200 OK\r\nContent-Length: -1\r\n\r\nabc",
    b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\nNEXT",
    b"HTTP/1.1 204 No Content\r\n\r\nNEXT",
    b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\nTransfer-Encoding: Chunked\r\n\r\n" + CHUNKS + b"NEXT",
    b"HTTP/1.1 100 Continue\r\nContent-Length: 9\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nabc",
    b"HTTP/1.1 200 OK\r\nSet-Cookie: a=1\r\nSet-Cookie: b=2\r\nContent-Length: 3\r\n\r\nabc",
]


def in_steps(sent, step):
    stream = io.BytesIO(sent)
    return lambda buffer: stream.readinto(memoryview(buffer)[:step])


def facts(reply):
    cookies = reply.info().get_all("Set-Cookie")
    return reply.status, reply.reason, reply.length, bool(reply.will_close), cookies, reply.read(), reply.isclosed()


@pytest.mark.parametrize("step", [1, 1000])
@pytest.mark.parametrize("sent", SENT)
def test_a_reply_means_what_it_does_to_the_standard_library(sent, step):
    expected = HTTPResponse(SimpleNamespace(makefile=lambda mode: io.BytesIO(sent)))
    expected.begin()
    reply = Reply(in_steps(sent, step))
    assert reply.fields == {name.lower(): expected.headers[name].strip() for name in expected.headers}
    assert facts(reply) == facts(expected)


def test_early_hints_and_folded_lines_are_passed_over():
    hints, folded = b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n", b"Note: a\r\n Content-Length: 1\r\n"
    reply = Reply(in_steps(hints + SENT[0].replace(b"Content", folded + b"Content"), 1000))
    assert (reply.status, reply.read(), "link" in reply.fields) == (200, b"abc", False)


def test_a_head_that_is_cut_anywhere_is_a_closed_connection():
    for length in range(SENT[0].index(b"abc")):
        with pytest.raises(ConnectionError):
            Reply(in_steps(SENT[0][:length], 1000))


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (b"SSH-2.0-OpenSSH\r\n", "not HTTP, but begins with 'SSH"),
        (b"HTTP/1.1 2000 OK\r\n\r\n", "not HTTP"),
        (b"HTTP/1.1 200 OK\r\n" + b"A: b\r\n" * 200_000, "do not end"),
        (b"HTTP/1.1 100 Continue\r\n\r\n" * 50_000, "do not end"),
    ],
    ids=["another protocol", "no status", "endless headers", "endless announcements"],
)
def test_what_is_no_reply_is_named(sent, cause):
    with pytest.raises(HTTPException, match=cause):
        Reply(in_steps(sent, 1 << 16))
