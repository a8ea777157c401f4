"""hf:// against a server on loopback that speaks the Hugging Face Hub's API."""

import hashlib
import io
import json
import sys
from urllib.parse import parse_qs, unquote, urlsplit

import fsspec
import numpy as np
import pytest

import shardkit
from shardkit.storage import store_for
from shardkit.storage.remote import requests
from tests.storage.servers import Scripted, ranged

REPO = "hf://datasets/org/set"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Its `files` are the repository. As on the Hub, their bytes come from another server, by a signed redirect."""

    def entry(name):
        data = server.files[name]
        return {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}

    def answer(request):
        path = unquote(urlsplit(request.path).path)
        if request.headers["Authorization"] != "Bearer dummy":
            return 401, {}, b""
        if "/resolve/main/" in path:
            return 302, {"Location": f"{server.cdn.url}/{path.partition('/resolve/main/')[2]}?sig=a%2fb"}, b""
        if "/paths-info/" in path:
            is_json = request.body.startswith(b"{")
            asked = (json.loads(request.body) if is_json else parse_qs(request.body.decode()))["paths"]
            content = [entry(name) for name in np.atleast_1d(asked).tolist() if name in server.files]
        else:
            content = list(map(entry, server.files)) if "/tree/" in path else {"id": "org/set"}
        return 200, {"Content-Type": "application/json"}, json.dumps(content).encode()

    def deliver(request):
        status, headers, body = ranged(request, server.files[urlsplit(request.path).path[1:]])
        server.delivered += len(body)
        return status, headers, body

    with Scripted(answer) as server, Scripted(deliver) as server.cdn:
        server.files, server.delivered = {}, 0
        for name, value in {
            "HF_ENDPOINT": server.url,
            "HF_HOME": tmp_path / "hf",
            "HF_HUB_DISABLE_TELEMETRY": 1,
        }.items():
            monkeypatch.setenv(name, str(value))
        # The library reads the variables only when it is first imported.
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": server.url, "token": "dummy"})
        assert sys.modules["huggingface_hub"].hf_hub_url("org/set", "file").startswith(server.url)
        yield server


@pytest.mark.parametrize("settings", [{}, {"max_workers": 1}], ids=["by link", "by backend"])
def test_a_small_read_fetches_only_its_bytes(hub, settings):
    fsspec.config.conf["hf"] |= settings
    hub.files["big.bin"] = data = bytes(range(256)) * 30_000
    store_for(REPO).read_rows(f"{REPO}/big.bin", [1000], 100, memoryview(out := bytearray(100)))
    assert (out, hub.delivered) == (data[1000:1100], 100)
    assert [(seen.path, seen.headers["Authorization"]) for seen in hub.cdn.seen] == [("/big.bin?sig=a%2fb", None)]


def put(hub, name, value):
    np.save(file := io.BytesIO(), np.full((3, 2), value))
    hub.files[name] = file.getvalue()


def test_a_dataset_from_the_first_release_is_unchanged_and_can_grow(hub, tmp_path, monkeypatch):
    def convert(**options):
        return shardkit.convert(REPO, tmp_path / "out", workers=1, **options).status

    put(hub, "0.npy", 0), put(hub, "1.npy", 1)
    with monkeypatch.context() as release:  # It knew no version of a file on the Hub.
        status_of = requests._status_of
        release.setattr(requests, "_status_of", lambda entry: status_of({**entry, "blob_id": None}))
        assert convert() == "written"
    assert convert() == "unchanged"
    put(hub, "2.npy", 2)
    assert [convert(append=True), convert()] == ["appended", "unchanged"]


@pytest.mark.parametrize("source", [REPO, f"{REPO}/0.npy"])
def test_a_file_that_changes_but_keeps_its_size_is_noticed(hub, tmp_path, source):
    put(hub, "0.npy", 0), put(hub, "1.npy", 1)
    assert [shardkit.convert(source, tmp_path / "out", workers=1).status for _ in range(2)] == ["written", "unchanged"]
    put(hub, "0.npy", 7)
    with pytest.raises(shardkit.DataError, match="differ"):
        shardkit.convert(source, tmp_path / "out", workers=1)
