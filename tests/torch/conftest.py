import numpy as np
import pytest

import shardkit
from tests.datasets import write_numbered
from tests.torch.helpers import converted


@pytest.fixture(autouse=True)
def no_rank_variables(monkeypatch):
    for name in ("RANK", "WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def hundred(tmp_path_factory):
    """100 numbered samples in uneven shards."""
    return shardkit.open(write_numbered(tmp_path_factory.mktemp("hundred"), [50, 47, 3]))


@pytest.fixture(scope="session")
def pixels():
    return np.random.default_rng(0).integers(0, 256, (22, 48, 40, 3), np.uint8)


@pytest.fixture(scope="session")
def varied(tmp_path_factory, pixels):
    """Every kind of field, some absent and one of varying length. The images' normalisation is deferred."""
    samples = [
        {
            "image": image,
            "mask": image[..., 0] % 4,
            "label": np.int32(row % 3),
            "tokens": np.arange(1, row % 5 + 2, dtype=np.int32),
            "caption": f"picture {row}",
            "notes": {"row": row},
            "blob": bytes([row]) * 300,
            **({"age": row / 2, "extra": np.full(400, row, np.float32)} if row % 2 else {}),
        }
        for row, image in enumerate(pixels)
    ]
    options = {"image": "image", "normalize": "imagenet", "dtype": "uint8", "shards": 3}
    return converted(tmp_path_factory.mktemp("varied") / "out", samples, **options)
