"""Slow links and busy servers. Waits of minutes pass on a clock of the tests' own."""

import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import CancelledError
from contextlib import ExitStack

import pytest

import shardkit
from shardkit.parallel import background
from shardkit.storage import store_for
from shardkit.storage.remote import pacing
from shardkit.storage.remote.failures import AnswerError
from shardkit.storage.remote.requests import endpoint_of
from tests.datasets import write_numbered
from tests.loopback import be_impatient
from tests.storage.servers import NarrowLink, Scripted, ranged

NOON = "Sat, 01 Jan 2000 12:00:00 GMT"


class Clock:
    now = 1.0

    def pause(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(pacing, "USUAL", pacing.Patience())
    monkeypatch.setattr(pacing, "monotonic", lambda: clock.now)
    monkeypatch.setattr(pacing, "pause", clock.pause)
    return clock


def read(server):
    return store_for(server.url).read(f"{server.url}/file?key=secret")


def files_of(folder):
    def answer(request):
        file = folder / request.path[1:]
        return ranged(request, file.read_bytes()) if file.is_file() else (404, {}, b"")

    return answer


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize(
    "headers", [{"Retry-After": "240"}, {"Retry-After": "Sat, 01 Jan 2000 12:04:00 GMT", "Date": NOON}]
)
def test_retry_after_is_obeyed_with_a_notice(clock, caplog, status, headers):
    with Scripted(lambda _: (status, headers, b"") if clock.now < 241 else (200, {}, b"data")) as server:
        assert read(server) == b"data"
    assert (len(server.seen), clock.now) == (2, 241)
    assert caplog.messages == [f"{server.url}: the server is busy or limits requests. Waiting 240 s, as it asks."]


@pytest.mark.parametrize("headers", [{}, {"Retry-After": "soon"}, {"Retry-After": "0"}, {"Retry-After": NOON}])
def test_a_limit_of_minutes_is_outlasted_with_few_requests(clock, caplog, headers):
    with Scripted(lambda _: (429, headers, b"") if clock.now < 600 else (200, {}, b"data")) as server:
        assert read(server) == b"data"
    assert len(server.seen) < 55
    assert 1 <= len(caplog.messages) <= 10


@pytest.mark.parametrize(
    ("headers", "waited", "advice"), [({}, 900, "later"), ({"Retry-After": "7200"}, 0, "in 7200 s")]
)
def test_a_limit_that_does_not_end_in_time_is_named(clock, headers, waited, advice):
    with (
        Scripted(lambda _: (429, headers, b"")) as server,
        pytest.raises(shardkit.StorageError, match=f"429.*{advice}"),
    ):
        read(server)
    assert clock.now == pytest.approx(1 + waited)


def test_a_loaders_timeout_bounds_the_wait_for_a_busy_server(clock):
    with Scripted(lambda _: (429, {}, b"")) as server, pytest.raises(shardkit.StorageError, match=r"429.*timeout="):
        endpoint_of(server.url).read_into(server.url, 0, memoryview(bytearray(1)), None, timeout=100)
    assert 90 < clock.now < 100


def test_a_loader_with_a_longer_timeout_outlasts_the_limit(clock, tmp_path):
    answer = files_of(write_numbered(tmp_path / "set", [4], width=10))

    def limited(request):
        return (429, {"Retry-After": "400"}, b"") if "shard-" in request.path and clock.now < 400 else answer(request)

    with Scripted(limited) as server:
        with pytest.raises(shardkit.StorageError, match=r"in 400 s.*IOOptions\(timeout="):
            list(shardkit.Loader(server.url, 4))
        (batch,) = shardkit.Loader(server.url, 4, shuffle=False, io=shardkit.IOOptions(timeout=600))
    assert batch["x"][:, -1].tolist() == [0, 1, 2, 3]


def test_a_wrong_key_or_port_still_fails_quickly(clock, caplog):
    with Scripted(lambda _: (401, {}, b"")) as server, pytest.raises(shardkit.StorageError, match="credentials"):
        read(server)
    assert (len(server.seen), clock.now) == (1, 1)
    with socket.socket() as deaf, pytest.raises(shardkit.StorageError, match="refused"):
        deaf.bind(("127.0.0.1", 0))
        store_for(server.url).read(f"http://127.0.0.1:{deaf.getsockname()[1]}/file")
    assert clock.now < 8
    assert not caplog.messages


def test_the_number_in_flight_follows_the_link(clock):
    pace, patience = pacing.Pace(), pacing.Patience(attempts=1, busy=0)

    def after(count, seconds, error=None):
        def attempt():
            clock.pause(seconds)
            if error:
                raise error

        for _ in range(count):
            clock.pause(1)
            try:
                pace.retried("http://host", "read", attempt, patience)
            except shardkit.StorageError:
                assert error
        return pace.at_once

    assert after(100, 0.03) == 64
    assert after(1, 30, TimeoutError()) == 32
    assert after(1, 0, AnswerError(429, "", {})) == 16
    assert after(3, 0, FileNotFoundError()) == after(3, 5) == 16
    assert after(30, 20) == 1


def test_a_server_that_takes_two_requests_at_a_time_is_read_whole():
    places, link = threading.Semaphore(2), NarrowLink(1, 0.002)

    def answer(request):
        if not places.acquire(blocking=False):
            return 429, {}, b""
        status, headers, pieces = link.carry(*ranged(request, bytes(range(100))))
        body = b"".join(pieces)
        places.release()
        return status, headers, body

    with Scripted(answer) as server:
        store_for(server.url).read_rows(f"{server.url}/file", range(100), 1, memoryview(out := bytearray(100)))
    assert out == bytes(range(100))
    assert len(server.seen) < 300


def test_a_read_that_outlasts_every_limit_but_keeps_moving_is_sent_once(tmp_path, monkeypatch):
    answer, link = files_of(write_numbered(tmp_path / "set", [1], width=150_000)), NarrowLink(16_384, 0.02)
    be_impatient(monkeypatch, stall=0.4)
    monkeypatch.setattr(pacing.Patience, "within", lambda self, timeout: self)  # An eighth would be too tight.
    with Scripted(lambda request: link.carry(*answer(request))) as server:
        (batch,) = shardkit.Loader(server.url, 1, io=shardkit.IOOptions(timeout=0.5))
    assert batch["x"].nbytes / 16_384 * 0.02 > 0.7
    assert sum("shard-" in request.path for request in server.seen) == 1


def test_cancelling_ends_a_call_that_is_waiting():
    began, ended = threading.Event(), threading.Event()

    def wait_an_hour():
        began.set()
        with pytest.raises(CancelledError):
            background.pause(3600)
        ended.set()

    with background.Background(1) as threads:
        futures = [threads.submit(wait_an_hour), threads.submit(pytest.fail)]
        assert began.wait(60)
    assert ended.wait(60)
    assert all(future.cancelled() for future in futures)


def test_ctrl_c_ends_the_wait_for_a_busy_server(tmp_path):
    answer = files_of(write_numbered(tmp_path / "set", [9], width=10))
    busy = 429, {"Retry-After": "600"}, b""
    program = "import shardkit, sys; list(shardkit.Loader(sys.argv[1], 2, io=shardkit.IOOptions(timeout=None)))"
    with (
        Scripted(lambda request: busy if "shard-" in request.path else answer(request)) as server,
        subprocess.Popen([sys.executable, "-c", program, server.url], stderr=subprocess.PIPE, text=True) as process,
    ):
        try:
            assert any("Waiting 600 s" in line for line in process.stderr)
            process.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" in process.communicate(timeout=120)[1]
        finally:
            process.kill()


def test_tidying_up_after_ctrl_c_does_not_wait_for_a_busy_server(clock):
    with (
        Scripted(lambda _: (429, {"Retry-After": "60"}, b"")) as server,
        pytest.raises(shardkit.StorageError),
        ExitStack() as tidying,
    ):
        tidying.callback(read, server)
        raise KeyboardInterrupt
    assert (len(server.seen), clock.now) == (1, 1)


def test_a_program_that_tries_again_from_its_except_clause_waits_as_usual(clock):
    with Scripted(lambda _: (429, {}, b"") if clock.now < 1000 else (200, {}, b"data")) as server:
        try:
            pytest.fail(read(server))
        except shardkit.StorageError:
            assert read(server) == b"data"
