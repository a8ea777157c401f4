"""torch's iterables as the source of a conversion."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import shardkit
import shardkit.torch
from tests.write.folders import convert, pixels_of


class Pairs(IterableDataset):
    def __iter__(self):
        return ((torch.from_numpy(pixels_of(number)).permute(2, 0, 1), torch.tensor(number)) for number in range(20))


@pytest.mark.parametrize("source", [Pairs(), DataLoader(Pairs(), batch_size=None)])
def test_each_item_is_a_sample(tmp_path, source):
    convert(source, tmp_path, image="image")
    expected = [{"image": pixels_of(number), "label": number} for number in range(20)]
    np.testing.assert_equal([dict(sample) for sample in shardkit.open(tmp_path)], expected)


def test_batches_are_not_taken_for_samples(tmp_path):
    convert(Pairs(), tmp_path / "pairs")
    for loader in (
        DataLoader(Pairs(), 4),
        shardkit.Loader(tmp_path / "pairs", 4),
        shardkit.torch.Loader(tmp_path / "pairs", 4),
    ):
        with pytest.raises(shardkit.UsageError, match=r"gives batches.*batch_size=None"):
            convert(loader, tmp_path / "out")
