"""HTTP as servers really speak it: proxies, signatures, redirects, compression and TLS."""

import gzip
import random
import threading
import zlib
from base64 import b64encode
from concurrent.futures import CancelledError
from functools import partial
from urllib.parse import urlsplit

import fsspec
import pytest

import shardkit
from shardkit.parallel.background import Background
from shardkit.storage import store_for
from shardkit.storage.store import TooLargeError
from tests.datasets import write_numbered
from tests.loopback import be_impatient
from tests.storage.servers import Scripted, ranged

DATA = random.Random(0).randbytes(500) * 100
SIGNED = "/a%2fb%7E+c=%41.bin?Policy=e%2b%2F%3d~_&disposition=a%3B%20b%27&list=[1]|2"


def plain(request):
    return ranged(request, DATA)


def assert_reads(url, data=DATA):
    store, out = store_for(url), bytearray(20)
    store.read_rows(url, [len(data) - 10, 3], 10, memoryview(out))
    assert out == data[-10:] + data[3:13]
    assert (store.stat(url).size, store.read(url)) == (len(data), data)


@pytest.fixture(params=["own client", "fsspec's client"])
def client(request, monkeypatch):
    """A setting that only fsspec's client knows hands the requests to it."""
    if request.param == "fsspec's client":
        monkeypatch.setitem(fsspec.config.conf, "http", {"cookies": {"licence": "read"}})
    return request.param


def test_a_signed_url_is_sent_as_it_was_given_also_after_a_redirect(client):
    def answer(request):
        return (302, {"Location": SIGNED}, b"moved") if request.path == "/start" else plain(request)

    with Scripted(answer) as server:
        assert_reads(server.url + SIGNED)
        assert_reads(f"{server.url}/start")
    assert {request.path for request in server.seen} == {"/start", SIGNED}
    assert {request.headers["Cookie"] for request in server.seen} == {
        None if client == "own client" else "licence=read"
    }


@pytest.mark.parametrize(
    ("given", "sent"),
    [("/é 100%.bin?q=a b", "/%C3%A9%20100%25.bin?q=a%20b"), ("/a/../b#top", "/b"), ("/a//b", "/a//b")],
)
def test_what_http_forbids_is_quoted(client, given, sent):
    with Scripted(plain) as server:
        assert_reads(server.url + given)
    assert {request.path for request in server.seen} == {sent}


def test_credentials_follow_a_redirect_only_on_their_own_server_and_cookies_are_kept(monkeypatch):
    def answer(request):
        target = "/second" if request.path == "/first" else f"{other.url}/third"
        return 307, {"Location": target, "Set-Cookie": "visit=1; Path=/second"}, b""

    monkeypatch.setitem(
        fsspec.config.conf, "https", {"client_kwargs": {"headers": {"X-A": "1"}}, "headers": {"X-B": "2"}}
    )
    with Scripted(plain) as other, Scripted(answer) as server:
        assert_reads(server.url.replace("://", "://ann:p%40ss@") + "/first")
    assert {request.headers["Authorization"] for request in server.seen} == {f"Basic {b64encode(b'ann:p@ss').decode()}"}
    assert {request.headers["Cookie"] for request in server.seen if request.path == "/second"} == {"visit=1"}
    assert {tuple(map(request.headers.get, ("Authorization", "X-A", "X-B"))) for request in other.seen} == {
        (None, "1", "2")
    }


@pytest.mark.parametrize("target", ["/again", "file:///nothing"])
def test_a_redirect_that_leads_nowhere_is_an_error(target):
    with Scripted(lambda _: (302, {"Location": target}, b"")) as server:
        url = f"{server.url}/again"
        with pytest.raises(shardkit.StorageError, match="redirects in a circle, or away from the web"):
            store_for(url).read(url)


def test_connections_are_used_again_and_one_that_the_server_closed_costs_no_attempt(monkeypatch):
    with Scripted(plain) as server:
        store = store_for(url := f"{server.url}/file")
        for _ in range(3):
            assert store.stat(url).size == len(store.read(url)) == len(store.open(url).read())
        assert server.connections == 1

        def hang_up_once(request):
            server.answer = plain
            raise ConnectionResetError

        be_impatient(monkeypatch, attempts=1)
        server.answer = hang_up_once
        assert (store.read(url), server.connections) == (DATA, 2)


@pytest.mark.parametrize("ending", ["whole", "cut", "stalled"])
def test_a_long_range_arrives_whole_or_is_an_error(client, monkeypatch, ending):
    def answer(request):
        status, headers, body = ranged(request, DATA * 20)
        return status, {**headers, "Content-Length": len(body)}, pieces(body)

    def pieces(body):
        yield body[:-9]
        if ending == "stalled":
            server.stopping.wait()
        if ending == "cut":
            raise ConnectionResetError
        yield body[-9:]

    be_impatient(monkeypatch, attempts=1, stall=0.1 if ending == "stalled" else 30)
    with Scripted(answer) as server:
        read = partial(store_for(server.url).read_rows, f"{server.url}/file", [7], 900_000)
        if ending == "whole":
            for out in (bytearray(900_000), bytearray(900_000)):
                read(memoryview(out))
                assert (out, server.connections) == ((DATA * 20)[7:900_007], 1)
            return
        cut = "899,991 bytes" if client == "own client" else "not completed"
        with pytest.raises(shardkit.StorageError, match=cut if ending == "cut" else "in time"):
            read(memoryview(bytearray(900_000)))


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((200, {}, DATA[:10]), "ignores Range"),
        ((206, {"Content-Range": "bytes 0-9/50"}, DATA[:10]), "another range"),
        ((401, {}, b""), "401.*credentials"),
    ],
)
def test_a_reply_that_is_not_the_range_is_never_taken_for_it(client, answer, message):
    with Scripted(lambda _: answer) as server, pytest.raises(shardkit.StorageError, match=message):
        store_for(server.url).read_rows(f"{server.url}/file", [3], 10, memoryview(bytearray(10)))


def test_a_busy_server_is_not_taken_for_a_missing_file(client):
    with Scripted(lambda request: plain(request) if len(server.seen) > 3 else (429, {}, b"")) as server:
        assert store_for(server.url).stat(server.url.replace("://", "://ann:pw@") + "/file").size == len(DATA)
    assert {request.headers["Authorization"] for request in server.seen} == {f"Basic {b64encode(b'ann:pw').decode()}"}


def test_a_token_with_a_line_break_is_not_shown(monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "http", {"headers": {"Authorization": "Bearer secret\n"}})
    with Scripted(plain) as server, pytest.raises(shardkit.StorageError, match="line break") as caught:
        assert_reads(f"{server.url}/file")
    assert "secret" not in str(caught.value)


def test_a_netrc_file_is_used_if_the_settings_say_so(monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login ann password pw")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setitem(fsspec.config.conf, "http", {"client_kwargs": {"trust_env": True}})
    with Scripted(plain) as server:
        assert_reads(f"{server.url}/file")
    assert {request.headers["Authorization"] for request in server.seen} == {f"Basic {b64encode(b'ann:pw').decode()}"}


@pytest.mark.parametrize("is_exempt", [False, True])
def test_the_proxy_variables_are_honoured(monkeypatch, client, is_exempt):
    with Scripted(plain) as server, Scripted(plain) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.replace("://", "://bob:key@"))
        monkeypatch.setenv("no_proxy", "127.0.0.1" if is_exempt else "")
        assert_reads(server.url + SIGNED)
    assert (bool(server.seen), bool(proxy.seen)) == (is_exempt, not is_exempt)
    assert all(seen.path == server.url + SIGNED and seen.headers["Proxy-Authorization"] for seen in proxy.seen)


@pytest.mark.parametrize("form", ["bob:k%40://y@{}", "HTTP://bob:k@://y@{}/"])
def test_a_proxy_may_be_given_as_people_type_it(monkeypatch, form):
    with Scripted(plain) as server, Scripted(plain) as proxy:
        monkeypatch.setenv("http_proxy", form.format(proxy.url.removeprefix("http://")))
        monkeypatch.setenv("no_proxy", "")
        assert_reads(f"{server.url}/file")
    assert {(seen.headers["Host"], seen.headers["Proxy-Authorization"]) for seen in proxy.seen} == {
        (server.url.removeprefix("http://"), f"Basic {b64encode(b'bob:k@://y').decode()}")
    }


def test_a_header_of_any_text_is_sent_as_utf_8(monkeypatch, client):
    monkeypatch.setitem(fsspec.config.conf, "https", {"headers": {"X-Name": "é名"}})
    with Scripted(plain) as server:
        assert_reads(f"{server.url}/file")
    assert {seen.headers["X-Name"].encode("latin-1").decode() for seen in server.seen} == {"é名"}


def test_a_socks_proxy_is_named_and_not_gone_round(monkeypatch):
    with Scripted(plain) as server, Scripted(plain) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.replace("http", "socks5"))
        monkeypatch.setenv("no_proxy", "")
        with pytest.raises(shardkit.StorageError, match="http_proxy names a socks5 proxy"):
            assert_reads(f"{server.url}/file")
    assert server.connections == proxy.connections == 0


@pytest.mark.parametrize("is_secure", [False, True])
def test_a_request_can_be_stopped_before_its_reply_begins(tls, tmp_path, monkeypatch, is_secure):
    asked, ended = threading.Event(), threading.Event()

    def read():
        with pytest.raises(CancelledError):
            store_for(server.url).read(f"{server.url}/file")
        ended.set()

    be_impatient(monkeypatch, stall=3600)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
    with Scripted(lambda _: asked.set() or server.stopping.wait(), tls if is_secure else None) as server:
        with Background(1) as threads:
            threads.submit(read)
            assert asked.wait(60)
        assert ended.wait(60)


def test_https_refuses_an_unknown_authority_at_once_and_its_advice_works(tls, tmp_path, monkeypatch):
    with Scripted(plain, tls) as server, Scripted(None) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url.replace("://", "://bob:key@"))
        with pytest.raises(shardkit.StorageError, match=r"certificate verify failed.*SSL_CERT_FILE"):
            assert_reads(f"{server.url}/file")
        assert len(proxy.seen) <= 2  # One for each row.
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
        assert_reads(f"{server.url}/file")
        assert {(seen.method, bool(seen.headers["Proxy-Authorization"])) for seen in proxy.seen} == {("CONNECT", True)}
        assert not any(seen.headers["Proxy-Authorization"] for seen in server.seen)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        proxy.seen.clear()
        assert_reads(f"{server.url}/file")
        assert not proxy.seen


def compressing(way, encoding, request, data):
    compress, said = {"gzip": lambda raw: gzip.compress(raw, mtime=0), "deflate": zlib.compress}[encoding], {}
    said["Content-Encoding"] = encoding
    if way == "stored so":
        return ranged(request, compress(data), **said)
    if way == "each range":
        status, headers, part = ranged(request, data, **said)
        return status, headers, compress(part)
    body = compress(data)
    return 200, {**said, "Transfer-Encoding": "chunked"}, [b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)]


@pytest.mark.parametrize("encoding", ["gzip", "deflate"])
@pytest.mark.parametrize("way", ["stored so", "each range", "whole"])
def test_a_server_that_compresses_unasked_gives_the_files_own_bytes(client, way, encoding, caplog):
    with Scripted(lambda request: compressing(way, encoding, request, data)) as server:
        for data in (DATA, DATA[::-1]):
            store_for(url := f"{server.url}/file").stat(url)
            assert_reads(url, data)
        with pytest.raises(TooLargeError):
            store_for(url).read(url, 1000)
    assert caplog.text.count("the server compresses files") == 1


def test_a_dataset_opens_on_a_server_that_compresses(tmp_path):
    folder = write_numbered(tmp_path / "set", [5, 4], width=300)

    def answer(request):
        file = folder / urlsplit(request.path).path[1:]
        return compressing("stored so", "gzip", request, file.read_bytes()) if file.is_file() else (404, {}, b"")

    with Scripted(answer) as server:
        assert [int(sample["x"][-1]) for sample in shardkit.open(server.url)] == list(range(9))


def test_a_gz_file_keeps_its_compression_and_other_encodings_are_named():
    packed = gzip.compress(DATA)
    with Scripted(
        lambda request: ranged(request, packed, **{"Content-Encoding": request.path[1:].split(".")[0]})
    ) as server:
        assert_reads(f"{server.url}/gzip.tar.gz", packed)
        assert_reads(f"{server.url}/aws-chunked.bin", packed)
        with pytest.raises(shardkit.StorageError, match="Content-Encoding: br"):
            assert_reads(f"{server.url}/br.bin")


@pytest.mark.parametrize("encoding", ["identity", "gzip", "deflate"])
def test_a_whole_file_that_is_cut_short_is_never_delivered(client, encoding):
    body = {"identity": DATA, "gzip": gzip.compress(DATA), "deflate": zlib.compress(DATA)}[encoding]
    headers = {"Content-Encoding": encoding, "Connection": "close"} | (
        {"Content-Length": len(body)} if body is DATA else {}
    )
    with (
        Scripted(lambda _: (200, headers, [body[:-9]])) as server,
        pytest.raises(shardkit.StorageError, match="read it"),
    ):
        store_for(server.url).read(f"{server.url}/file")


def test_a_proxys_key_among_the_headers_goes_to_the_proxy_and_not_through_its_tunnel(tls, tmp_path, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "https", {"headers": {"proxy-authorization": "Bearer key"}})
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
    with Scripted(plain, tls) as server, Scripted(None) as proxy:
        monkeypatch.setenv("https_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        assert_reads(f"{server.url}/file")
    assert {seen.headers["Proxy-Authorization"] for seen in server.seen} == {None}
    assert {seen.headers["Proxy-Authorization"] for seen in proxy.seen} == {"Bearer key"}


def test_a_cookie_and_a_redirect_keep_their_bytes():
    raw = "voilà".encode().decode("latin-1")  # It ends in what Unicode takes for a space.

    def answer(request):
        moved = {"Location": f"/{raw}", "Set-Cookie": f"name={raw}!"}
        return (302, moved, b"") if request.path == "/start" else plain(request)

    with Scripted(answer) as server:
        store_for(server.url).read(f"{server.url}/start")
    assert server.seen[-1].path == "/voil%C3%A0"
    assert server.seen[-1].headers["Cookie"] == f"name={raw}!"


def test_a_header_may_be_given_as_bytes_or_a_number(monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "http", {"headers": {"Authorization": b"Basic a2V5", "X-Version": 2}})
    with Scripted(plain) as server:
        assert_reads(f"{server.url}/file")
    assert {(seen.headers["Authorization"], seen.headers["X-Version"]) for seen in server.seen} == {("Basic a2V5", "2")}


@pytest.mark.parametrize("status", [302, 200])
def test_the_rest_of_a_broken_reply_is_not_taken_for_the_next(status):
    def pieces():
        yield b"no size\r\n"
        if not server.stopping.wait(0.2):
            yield b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nwrong"

    def answer(request):
        moved = {"Location": "/file", "Transfer-Encoding": "chunked"}
        return (status, moved, pieces()) if len(server.seen) == 1 else plain(request)

    with Scripted(answer) as server:
        assert store_for(server.url).read(f"{server.url}/start") == DATA
