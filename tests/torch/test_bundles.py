"""Small batches are read several at a time, and nothing that a consumer sees may show it."""

import pytest
import torch

import shardkit
from shardkit import DamagedError
from shardkit.read import bundling
from shardkit.torch import Loader
from tests.datasets import write_numbered
from tests.torch.helpers import assert_numbered, assert_same, nothing_left, positions

UNPADDED = ["image", "mask", "label", "caption", "notes", "blob", "age", "extra"]


@pytest.fixture
def bundled(monkeypatch):
    """The positions of each bundle that is made."""
    made, start = [], bundling.Bundle.__init__

    def record(self, steps, *arguments):
        made.append([step.positions.tolist() for step in steps])
        start(self, steps, *arguments)

    monkeypatch.setattr(bundling.Bundle, "__init__", record)
    return made


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": True, "dtype": torch.float16},
        {"shuffle": "blocks"},
        {"batch_size": 1, "rank": 2, "world_size": 3},
    ],
)
def test_bundles_change_no_batch(varied, monkeypatch, bundled, options):
    options = {"batch_size": 3, "fields": UNPADDED, **options}
    found = list(Loader(varied, **options))
    assert bundled
    bundled.clear()
    monkeypatch.setattr(bundling, "_BUNDLE_BYTES", 0)
    assert_same(found, Loader(varied, **options))
    assert not bundled


def test_a_padded_batch_is_as_long_as_its_own_longest_sample(varied):
    widths = [batch["tokens"].shape[1] for batch in Loader(varied, 1, fields=["tokens"])]
    assert widths == [row % 5 + 1 for row in range(len(varied))]


def test_a_change_in_place_touches_no_other_batch(hundred, bundled):
    """Autograd refuses a tensor whose version changed, and `torch.save` writes a tensor's whole storage."""
    *others, changed = Loader(hundred, 2)
    assert len(bundled[-1]) > 1
    for tensor in changed.values():
        tensor.zero_()
    for batch in others:
        assert_numbered(batch)
        assert all(tensor._version == 0 for tensor in batch.values())
        assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in batch.values())


def test_damage_is_raised_after_the_good_batches_of_its_bundle(tmp_path, bundled):
    shard = write_numbered(tmp_path, [100]) / "shard-00000.tar"
    data = bytearray(shard.read_bytes())
    data[data.index((70).to_bytes(8, "little") * 8)] ^= 1
    shard.write_bytes(data)
    loader, seen = Loader(shardkit.open(tmp_path), 2), []
    with nothing_left(), pytest.raises(DamagedError, match="s70"):
        seen.extend(loader)
    assert any([70, 71] in steps[1:] for steps in bundled)
    assert positions(seen) == list(range(70))
    assert loader.state_dict()["position"] == 70
