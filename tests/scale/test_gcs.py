"""gcsfs, in its default mode, against an emulator of Google Cloud Storage, which checks no credentials."""

import os
import socket

import fsspec
import pytest
from gcp_storage_emulator.server import RequestHandler, create_server

from shardkit.storage import open_store
from shardkit.storage.remote.requests import endpoint_of
from tests.cli.running import run
from tests.write.folders import assert_holds, convert, write_images


def cancelling_uploads(delete):
    """Google answers 499 when an upload is cancelled. The emulator's 501 would have gcsfs try again for 30 s."""
    return lambda handler: handler.send_error(499) if "upload_id" in handler.path else delete(handler)


@pytest.fixture(scope="module")
def bucket_url():
    """With an address that starts with http://, gcsfs makes no gRPC call for a bucket's layout."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
        patch.setenv("NO_GCE_CHECK", "true")  # Stops both the search for credentials and gcsfs's own probe.
        patch.setattr(RequestHandler, "do_DELETE", cancelling_uploads(RequestHandler.do_DELETE))
        for scheme in ("gs", "gcs"):
            patch.setitem(fsspec.config.conf, scheme, {"token": "anon"})
        server = create_server("127.0.0.1", port, in_memory=True, default_bucket="tests")
        server.start()
        yield "gs://tests"
        server.stop()


def test_a_folder_is_converted_appended_to_and_read(bucket_url, tmp_path):
    source, out = f"{bucket_url}/photos", f"{bucket_url}/out"
    for numbers, options in ((range(6), {"shards": 2}), (range(8), {"append": True})):
        for path in write_images(tmp_path, numbers).rglob("*.png"):
            with open_store(f"{source}/{path.parent.name}").publish(path.name) as file:
                file.write(path.read_bytes())
        convert(source, out, **options)
        assert_holds(out, numbers)
    assert run("verify", out).status == 0
    assert type(endpoint_of(out).backend.system).__name__ == "ExtendedGcsFileSystem"


def test_a_file_in_parts_is_published_whole_or_not_at_all(bucket_url, monkeypatch):
    monkeypatch.setattr("shardkit.storage.remote.uploads.PART_SIZE", 1 << 20)
    store, data = open_store(f"{bucket_url}/parts"), os.urandom(1 << 20)
    with pytest.raises(KeyError), store.publish("lost") as file:
        file.write(data)
        raise KeyError
    with store.publish("kept") as file:
        for piece in (data, data, b"end"):
            file.write(piece)
        assert store.entries() == {}
    with store.open("kept") as file:
        assert (list(store.entries()), file.read()) == (["kept"], data + data + b"end")
