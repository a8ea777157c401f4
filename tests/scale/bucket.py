"""A test's own folder in the bucket, seen through s3fs alone."""

import json
import os
from contextlib import contextmanager

import pytest
import s3fs

from tests.scale.seaweed import KEY, SECRET, find_weed, point_clients_at, seaweed

BUCKET = "tests"


class Bucket:
    def __init__(self, port, name):
        self.system = s3fs.S3FileSystem(
            key=KEY, secret=SECRET, endpoint_url=f"http://127.0.0.1:{port}", use_listings_cache=False
        )
        self.url = f"s3://{BUCKET}/{name}"

    def upload(self, folder, name):
        paths = [path for path in folder.rglob("*") if path.is_file()]
        self.system.pipe({f"{self.url}/{name}/{path.relative_to(folder)}": path.read_bytes() for path in paths})
        return f"{self.url}/{name}"

    def files(self, name):
        prefix = f"{self.url}/{name}/".removeprefix("s3://")
        return {path.removeprefix(prefix): self.system.cat_file(path) for path in self.system.find(prefix)}

    def open_uploads(self):
        prefix = self.url.removeprefix(f"s3://{BUCKET}/") + "/"
        keys = [upload["Key"] for upload in self.system.list_multipart_uploads(BUCKET)]
        return [key.removeprefix(prefix) for key in keys if key.startswith(prefix)]


@contextmanager
def server_with_bucket(folder):
    """Gives the S3 port, or skips the test."""
    if find_weed() is None:
        pytest.skip("SeaweedFS (weed) is neither on PATH nor in build/seaweedfs, where .ci/run installs it")
    with seaweed(folder) as port:
        with pytest.MonkeyPatch.context() as patch:
            point_clients_at(f"http://127.0.0.1:{port}", patch)
            system = Bucket(port, "").system
            system.call_s3("create_bucket", Bucket=BUCKET)
            # A new SeaweedFS fails first writes that come together, while it finds its master.
            system.pipe_file(f"{BUCKET}/first", b"first")
        yield port


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def without_sources(files):
    """A dataset's files, less what its manifests say of where and when the source was written."""
    kept = dict(files)
    for name in (name for name in files if os.path.basename(name) == "manifest.json"):
        kept[name] = manifest = json.loads(files[name])
        del manifest["checksum"]
        for write in manifest["writes"]:
            del write["source"]["fingerprint"], write["options"]["root"]
    return kept
