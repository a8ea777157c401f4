"""s3fs and gcsfs against scripted servers, for what SeaweedFS and the emulator never do."""

import json
import random
import subprocess
import sys
from urllib.parse import parse_qs, unquote, urlsplit

import fsspec
import pytest

import shardkit
from shardkit.storage import open_store
from shardkit.storage.remote import pacing, uploads
from shardkit.storage.store import Tree
from tests.scale.seaweed import point_clients_at
from tests.storage.servers import Scripted, ranged

PART = 256 << 10
DATA = random.Random(0).randbytes(3 * PART + 5)
FORK = """
import gc, os, sys
from shardkit.storage import open_store
from shardkit.storage.remote import pacing
pacing.USUAL = pacing.Patience(stall=20, attempts=1)
stores = [open_store(url) for url in sys.argv[1:]]
def look():
    assert all(store.size("file") == 4 and store.read("file") == b"data" for store in stores)
look()
if not os.fork():
    look()
    gc.collect()
    sys.exit()
assert os.wait()[1] == 0
look()
"""


@pytest.fixture
def s3(monkeypatch):
    """Takes uploads as Cloudflare R2 does. `fault(request)` may give an answer of its own."""
    parts = {}

    def answer(request):
        query = parse_qs(urlsplit(request.path).query, keep_blank_values=True)
        if spoiled := server.fault(request):
            return spoiled
        if "uploads" in query:
            return 200, {}, b"<Result><UploadId>1</UploadId></Result>"
        if "partNumber" in query:
            parts[int(query["partNumber"][0])] = request.body
        elif "uploadId" in query and request.method == "POST":
            ordered = [parts[number] for number in sorted(parts)]
            if len({len(part) for part in ordered[:-1]}) > 1 or len(ordered[-1]) > len(ordered[0]):
                return 400, {}, b"<Error><Message>All non-trailing parts must have the same length.</Message></Error>"
            server.content = b"".join(ordered)
            return 200, {}, b"<Result></Result>"
        elif request.method in ("GET", "HEAD"):
            return ranged(request, server.content)
        return 200, {"ETag": "1"}, b""

    monkeypatch.setattr(uploads, "PART_SIZE", PART)
    with Scripted(answer) as server:
        server.fault, server.content = lambda request: None, b"data"
        point_clients_at(server.url, monkeypatch)
        yield server


def publish(url, data=DATA):
    with open_store(url).publish("file") as file:
        for start, stop in ((0, 100), (100, 2 * PART + 7), (2 * PART + 7, len(data))):
            file.write(data[start:stop])


def test_parts_have_one_size_and_only_one_that_fails_is_sent_again(s3, monkeypatch):
    faults, pauses = [(500, {}, b""), (429, {"Retry-After": "1000"}, b""), (503, {"Retry-After": "200"}, b"")], []
    s3.fault = lambda request: faults.pop() if faults and "partNumber=2" in request.path else None
    monkeypatch.setattr(pacing, "USUAL", pacing.Patience(busy=2000))
    monkeypatch.setattr(pacing, "pause", pauses.append)
    monkeypatch.setattr(pacing, "monotonic", lambda: 1 + sum(pauses))
    publish("s3://bucket")
    assert s3.content == DATA
    assert [len(request.body) for request in s3.seen if request.method == "PUT"] == [PART] * 6 + [5]
    assert pauses[:2] == [200, 1000]


def test_s3_over_tls_with_an_authority_that_only_botocore_knows(s3, tls, tmp_path, monkeypatch):
    with Scripted(s3.answer, tls) as server:
        point_clients_at(server.url, monkeypatch)
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "authority.pem"))
        publish("s3://bucket")
        assert s3.content == open_store("s3://bucket").read("file") == DATA


def test_reads_go_by_signed_links_and_else_through_the_backend(s3):
    store = open_store("s3://bucket")
    assert store.read("file") == b"data"
    assert "X-Amz-Signature" in s3.seen[-1].path
    s3.fault = lambda request: None if request.headers["Authorization"] else (403, {}, b"")  # A bucket's policy.
    s3.seen.clear()
    assert [store.read("file", 9) for _ in range(3)] == [b"data"] * 3
    assert len(s3.seen) == 4
    s3.fault = lambda request: (403, {}, b"<Error><Code>InvalidAccessKeyId</Code></Error>")
    with pytest.raises(shardkit.StorageError, match="credentials"):
        store.read("file", 9)
    assert len(s3.seen) == 5


def test_a_setting_that_a_link_cannot_carry_keeps_its_meaning(s3, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"requester_pays": True})
    assert open_store("s3://bucket").read("file") == b"data"
    assert {request.headers["x-amz-request-payer"] for request in s3.seen} == {"requester"}


def test_a_public_bucket_is_read_without_a_signature(s3, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"anon": True})
    assert open_store("s3://bucket").read("file") == b"data"
    assert [(request.path, request.headers["Authorization"]) for request in s3.seen] == [("/bucket/file", None)]


@pytest.mark.parametrize("key", ["a/../b", "./a", "a b+c%41#é.bin"])
def test_a_key_is_asked_for_as_it_is(s3, monkeypatch, key):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"anon": True})
    assert open_store("s3://bucket").read(key, 9) == b"data"
    assert [unquote(request.path) for request in s3.seen] == [f"/bucket/{key}"]


def test_a_link_to_aws_names_the_buckets_region(s3, monkeypatch):
    async def without_asking_for_the_region(system, bucket=None):
        return system._s3

    monkeypatch.setattr("s3fs.S3FileSystem.get_s3", without_asking_for_the_region)  # So nothing is sent.
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "af-south-1")
    link = open_store("s3://bucket").endpoint.backend.link("s3://bucket/file", 30)
    assert link.url.startswith("https://bucket.s3.af-south-1.amazonaws.com/file?X-Amz-Algorithm=AWS4")


def test_a_listing_goes_on_from_the_page_that_failed(s3):
    def page(key, more=""):
        return 200, {}, f"<Result><Contents><Key>{key}</Key><Size>1</Size></Contents>{more}</Result>".encode()

    more = "<IsTruncated>true</IsTruncated><NextContinuationToken>next</NextContinuationToken>"
    answers = [page("set/a", more), (500, {}, b""), page("set/b")]
    s3.fault = lambda request: answers.pop(0)
    open_store("s3://bucket").walk("set", tree := Tree(""))
    assert tree.names == ["a", "b"]


@pytest.mark.parametrize("failing", range(5))
def test_a_part_that_gcsfs_gives_up_is_sent_again(monkeypatch, failing):
    held = bytearray()

    def answer(request):
        if len(server.seen) == failing + 1:
            return 409, {}, b"Try again."
        if "Content-Range" not in request.headers:
            return 200, {"Location": f"{server.url}/upload/1"}, b""
        span, _, total = request.headers["Content-Range"].removeprefix("bytes ").partition("/")
        held[int(span.partition("-")[0]) :] = request.body
        if total == "*":
            return 308, {"Range": f"bytes=0-{len(held) - 1}"}, b""
        return 200, {}, json.dumps({"size": total}).encode()

    monkeypatch.setattr(uploads, "PART_SIZE", PART)
    with Scripted(answer) as server:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        monkeypatch.setitem(fsspec.config.conf, "gcs", {"token": "anon"})
        publish("gs://bucket")
    assert held == DATA
    assert server.seen[-1].headers["Content-Range"].endswith(f"/{len(DATA)}")
    assert sum(len(request.body) for request in server.seen) < len(DATA) + 1.1 * PART


def test_a_forked_child_leaves_its_parents_connections_alone(s3):
    done = subprocess.run([sys.executable, "-W", "ignore", "-c", FORK, "s3://bucket", s3.url], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
