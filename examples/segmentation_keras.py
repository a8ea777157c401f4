"""600 images and masks to six TFRecord shards, trained with Keras through tf.data.

python examples/segmentation_keras.py
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import keras
import numpy as np
from PIL import Image

import shardkit
import shardkit.tensorflow


def write_pairs(root, count, rng):
    """A reddish disc on grey noise, and its mask in black and white."""
    y, x = np.mgrid[:48, :48]
    (root / "images").mkdir(parents=True)
    (root / "masks").mkdir()
    for number in range(count):
        disc = np.hypot(y - rng.uniform(12, 36), x - rng.uniform(12, 36)) < rng.uniform(6, 14)
        pixels = np.where(disc[..., None], (180, 80, 80), 110) + rng.normal(0, 25, (48, 48, 3))
        Image.fromarray(pixels.clip(0, 255).astype("uint8")).save(root / f"images/{number}.jpg")
        Image.fromarray(disc.astype("uint8") * 255).save(root / f"masks/{number}.png")
    return {"image": root / "images", "mask": root / "masks"}


def main(work):
    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    train, test = work / "out/train", work / "out/test"
    pairs = write_pairs(work / "train", 600, rng)
    shardkit.convert(pairs, train, format="tfrecord", shards=6, resize=24, normalize="auto", mask_map="255=1")
    shardkit.convert(write_pairs(work / "test", 60, rng), test, like=train)
    print(*sorted(shard.name for shard in train.glob("*.tfrecord")), sep="\n")

    model = keras.Sequential([keras.layers.Conv2D(8, 3, padding="same", activation="relu"), keras.layers.Conv2D(2, 1)])
    model.compile(
        keras.optimizers.Adam(3e-2),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=[keras.metrics.IoU(2, target_class_ids=[1], sparse_y_pred=False)],
    )
    batches = shardkit.tensorflow.dataset(train, 20, shuffle=True, x="image", y="mask")
    model.fit(batches, epochs=3, shuffle=False, verbose=2)  # The dataset shuffles itself, anew in each epoch.
    _, overlap = model.evaluate(shardkit.tensorflow.dataset(test, 20, x="image", y="mask"), verbose=0)
    print(f"test IoU: {overlap:.3f}")


if __name__ == "__main__":
    with TemporaryDirectory() as work:
        main(Path(work))
