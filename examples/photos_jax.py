"""Train a JAX model on NumPy batches, with MixUp, and go on from a saved state. It imports no torch.

python examples/photos_jax.py
"""

from itertools import islice
from tempfile import TemporaryDirectory

import jax
import jax.numpy as jnp
import numpy as np

import shardkit
from shardkit.transforms import MixUp, RandomCrop


def photos(count):
    """Noise with a red, green or blue tint."""
    rng = np.random.default_rng(count)
    for number in range(count):
        pixels = rng.integers(0, 220, (20, 20, 3)) + 30 * np.eye(3)[number % 3]
        yield {"image": pixels.astype("uint8"), "label": number % 3}


def scores(weights, images):
    return images.mean((1, 2)) @ weights  # Images are (B, H, W, C).


@jax.jit
def train_step(weights, batch):
    def loss(weights):
        return -(jax.nn.log_softmax(scores(weights, batch["image"])) * batch["label"]).sum(1).mean()

    return weights - 0.5 * jax.grad(loss)(weights)


def main(work):
    shardkit.convert(list(photos(240)), f"{work}/train", image="image", workers=1)
    shardkit.convert(list(photos(50)), f"{work}/test", image="image", workers=1)

    def train_loader():  # With drop_last all batches have one shape, so the step is compiled once.
        augment = {"transform": RandomCrop(16), "batch_transform": MixUp(num_classes=3)}
        return shardkit.Loader(f"{work}/train", 32, shuffle=True, drop_last=True, normalize=(0.5, 0.25), **augment)

    weights, loader = jnp.zeros((3, 3)), train_loader()
    for batch in islice(loader, 3):
        weights = train_step(weights, batch)
    state, loader = loader.state_dict(), train_loader()  # As after a restart.
    loader.load_state_dict(state)
    for _ in range(loader.epoch, 4):
        for batch in loader:
            weights = train_step(weights, batch)

    test = shardkit.Loader(f"{work}/test", 32, normalize=(0.5, 0.25))
    hits = np.concatenate([scores(weights, batch["image"]).argmax(1) == batch["label"] for batch in test])
    print(f"test accuracy: {hits.mean():.3f}")


if __name__ == "__main__":
    with TemporaryDirectory() as work:
        main(work)
