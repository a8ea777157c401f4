import re
from pathlib import Path

import numpy as np
import pytest

import shardkit


@pytest.mark.parametrize("container", ["tar", "tfrecord"])
def test_the_reader_in_the_format_page_reads_every_sample(tmp_path, container):
    page = (Path(__file__).parents[2] / "docs" / "format.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], reader := {})
    rng = np.random.default_rng(0)
    samples = [{"fixed": rng.random((2, 3), np.float32), "ragged": np.arange(number % 7)} for number in range(400)]
    shardkit.convert(samples, tmp_path, format=container, shards=3, workers=1)
    for position, sample in enumerate(samples):
        for name, array in sample.items():
            assert np.array_equal(reader["read_array"](tmp_path, name, position), array)
