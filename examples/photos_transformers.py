"""Train a small vision transformer with Hugging Face's Trainer, on any number of ranks. Nothing is downloaded.

python examples/photos_transformers.py
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from accelerate.utils import broadcast_object_list
from transformers import TrainingArguments, ViTConfig, ViTForImageClassification, set_seed

import shardkit
from shardkit.torch import Loader
from shardkit.transformers import Trainer
from shardkit.transforms import RandomFlip


def photos(count):
    """Noise with a red, green or blue tint."""
    rng = np.random.default_rng(count)
    for number in range(count):
        pixels = rng.integers(0, 200, (16, 16, 3)) + 50 * np.eye(3)[number % 3]
        yield {"image": pixels.astype("uint8"), "label": number % 3}


def accuracy(result):
    return {"accuracy": (result.predictions.argmax(1) == result.label_ids).mean(), "images": len(result.label_ids)}


def main(work):
    # The Loaders give the batch sizes.
    args = TrainingArguments(work, num_train_epochs=4, learning_rate=5e-3, report_to="none", disable_tqdm=True)
    args.output_dir = work = broadcast_object_list([work])[0]  # All ranks use the first one's folder.
    with args.main_process_first():
        for split, count in {"train": 192, "test": 37}.items() if args.process_index == 0 else ():
            shardkit.convert(list(photos(count)), Path(work, split), image="image", normalize="imagenet", workers=1)

    set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    trainer = Trainer(
        ViTForImageClassification(ViTConfig(image_size=16, patch_size=8, num_labels=3, **sizes)),
        args,
        train_dataset=Loader(Path(work, "train"), 16, shuffle=True, transform=RandomFlip()),
        eval_dataset=Loader(Path(work, "test"), 16),
        compute_metrics=accuracy,
    )
    trainer.train()  # `image` reaches the model as `pixel_values`, and `label` as `labels`.
    metrics = trainer.evaluate()
    trainer.accelerator.print(f"test images: {metrics['eval_images']}\ntest accuracy: {metrics['eval_accuracy']:.3f}")


if __name__ == "__main__":
    with TemporaryDirectory() as work:
        main(work)
