"""A Writer whose OUT is in an object store."""

import pytest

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
