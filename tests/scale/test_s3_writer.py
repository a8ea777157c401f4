"""A Writer whose OUT is in an object store."""

from collections import Counter

import pytest

from tests.loopback import be_impatient
from tests.scale.bucket import files_in
from tests.write.test_writer import made, write


def test_a_bucket_gets_the_bytes_of_a_folder_and_keeps_them_after_an_exception(bucket, tmp_path):
    def failing():
        yield from made(40)
        raise KeyError

    options = {"workers": 2, "shard_size": "40kB"}
    for out in (tmp_path, f"{bucket.url}/out"):
        write(made(30), out, **options)
        write(made(5), out, append=True, **options)
    assert bucket.files("out") == files_in(tmp_path)
    with pytest.raises(KeyError):
        write(failing(), f"{bucket.url}/out", overwrite=True, **options)
    assert bucket.files("out") == files_in(tmp_path)


def test_a_writer_outlasts_more_refusals_than_a_request_has_attempts(bucket, proxy, tmp_path, monkeypatch):
    def refuse_twice(method, path):
        asked[method, path] += 1
        return "503" if method == "PUT" and asked[method, path] % 3 else None

    be_impatient(monkeypatch, attempts=1)
    asked, proxy.fault = Counter(), refuse_twice
    for out in (tmp_path, f"{bucket.url}/out"):
        write(made(30), out, shard_size="40kB")
    assert bucket.files("out") == files_in(tmp_path)
    assert {count for (method, path), count in asked.items() if method == "PUT" and "shard-" in path} == {3}
