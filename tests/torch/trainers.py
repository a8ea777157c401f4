"""Runs under accelerate and Hugging Face's Trainer, each with a Loader and with an ordinary DataLoader.

`training.py` calls them on two ranks. Both get the samples in one order, so that their weights can be compared.
"""

import os
import warnings

import numpy as np
import torch

import shardkit
from shardkit.torch import Loader

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

BATCH_SIZE, ACCUMULATED, EPOCHS = 2, 2, 2
TRAINED, EVALUATED = 20, (7, 9)  # On two ranks, five batches leave half a step; 7 and 9 end in one and in only fillers.


def write_pictures(path):
    rng = np.random.default_rng(0)
    samples = [
        {"image": rng.integers(0, 256, (8, 8, 3), np.uint8), "label": row % 3, "note": "unused"}
        for row in range(TRAINED)
    ]
    shardkit.convert(samples, path, image="image", axes="hwc", normalize="imagenet", dtype="uint8", workers=1)


def plain_samples(dataset):
    """What the Loader gives for each position, as an ordinary dataset."""
    (batch,) = Loader(dataset, len(dataset), world_size=1)
    return [{"pixel_values": x, "labels": y} for x, y in zip(batch["image"], batch["label"], strict=True)]


def weights_of(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).tolist()


def accelerated(path, folder, use_loader, resume=None):
    """The manual's loop, or accelerate's own with a DataLoader. It saves a checkpoint after each optimiser step."""
    from accelerate import Accelerator, DataLoaderConfiguration

    config = DataLoaderConfiguration(split_batches=use_loader)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATED, dataloader_config=config)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    if use_loader:
        loader = Loader(path, BATCH_SIZE, batch_transform=lambda batch, rng: (batch["image"], batch["label"]))
    else:
        pairs = [tuple(sample.values()) for sample in plain_samples(shardkit.open(path))]
        loader = torch.utils.data.DataLoader(pairs, BATCH_SIZE)
    # accelerate steps the scheduler once for each rank, unless batches are split.
    steps = EPOCHS * -(-len(loader) // ACCUMULATED) if use_loader else 12
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    if use_loader:
        accelerator.register_for_checkpointing(loader)
    if resume:
        accelerator.load_state(folder / str(resume))
    rates, syncs = [], []
    for _ in range(loader.epoch if use_loader else 0, EPOCHS):
        for images, labels in loader:
            with accelerator.accumulate(model):
                accelerator.backward(torch.nn.functional.cross_entropy(model(images), labels))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            rates.append(scheduler.get_last_lr()[0])
            syncs.append(accelerator.sync_gradients)
            if use_loader and not resume and accelerator.sync_gradients:
                accelerator.save_state(folder / str(len(syncs)))
    accelerator.wait_for_everyone()
    gathered = [
        [at for batch in evaluated for at in accelerator.gather_for_metrics(batch["__index__"]).tolist()]
        for evaluated in (Loader(shardkit.open(path).select(slice(n)), 2, even_batches=True) for n in EVALUATED)
    ]
    singly = Loader(shardkit.open(path).select(slice(3)), 1)
    gathered.append([at for batch in singly for at in accelerator.gather_for_metrics(batch["__index__"]).tolist()])
    return {"rates": rates, "syncs": syncs, "weights": weights_of(model), "gathered": gathered}


def scheduler_warnings(path, split_batches, is_stepped=True):
    """What two epochs warn of, where one more came before the scheduler was prepared."""
    from accelerate import Accelerator, DataLoaderConfiguration

    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(split_batches=split_batches))
    list(loader := Loader(path, BATCH_SIZE))
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))])
    optimizer, scheduler = accelerator.prepare(optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in (batch for _ in range(EPOCHS) for batch in loader if is_stepped):
            optimizer.step()
            scheduler.step()
    return [str(warning.message) for warning in caught]


def tiny_vit(dropout=0.0, size=8):
    from transformers import ViTConfig, ViTForImageClassification

    torch.manual_seed(0)
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = ViTConfig(image_size=size, patch_size=4, num_labels=3, hidden_dropout_prob=dropout, **sizes)
    config.initializer_range = 0.5  # So that the samples' losses differ.
    return ViTForImageClassification(config)


def arguments(folder, **options):
    from transformers import TrainingArguments

    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True, "dataloader_pin_memory": False}
    steps = {"num_train_epochs": EPOCHS, "gradient_accumulation_steps": ACCUMULATED, "logging_steps": 1}
    return TrainingArguments(str(folder), **{**quiet, **steps, "optim": "sgd", "learning_rate": 0.1, **options})


def outcome(trainer):
    rates = [entry["learning_rate"] for entry in trainer.state.log_history if "learning_rate" in entry]
    return {"weights": weights_of(trainer.model), "rates": rates}


def beside_a_dataloader(path, folder):
    import transformers

    from shardkit.transformers import Trainer

    ours = Trainer(tiny_vit(), arguments(folder, save_strategy="no"), train_dataset=Loader(path, BATCH_SIZE))
    ours.train()
    options = {"per_device_train_batch_size": BATCH_SIZE, "train_sampling_strategy": "sequential"}
    samples = plain_samples(shardkit.open(path))
    theirs = transformers.Trainer(tiny_vit(), arguments(folder, save_strategy="no", **options), train_dataset=samples)
    theirs.train()
    return {"loader": outcome(ours), "dataloader": outcome(theirs)}


def resumed(path, folder, step=None):
    """With shuffling, augmentation and dropout, and the training Loader evaluated in mid-epoch."""
    from shardkit.transformers import Trainer
    from shardkit.transforms import RandomFlip

    loader = Loader(shardkit.open(path).select(slice(19)), BATCH_SIZE, shuffle=True, transform=RandomFlip())
    options = {"save_strategy": "no" if step else "steps", "save_steps": 1, "eval_strategy": "steps", "eval_steps": 4}
    trainer = Trainer(tiny_vit(0.2), arguments(folder, **options), train_dataset=loader, eval_dataset=loader)
    trainer.train(step and str(folder / f"checkpoint-{step}"))
    trainer.accelerator.wait_for_everyone()
    return outcome(trainer)


def evaluated(path, folder):
    """What the Trainer reports, and what the model gives for all samples at once."""
    from shardkit.transformers import Trainer

    views = {str(count): shardkit.open(path).select(slice(count)) for count in EVALUATED}
    loaders = {name: Loader(view, BATCH_SIZE, shuffle=True) for name, view in views.items()}

    def sums(result):
        return {"count": len(result.label_ids), "sum": result.predictions.sum()}

    trainer = Trainer(model := tiny_vit().eval(), arguments(folder), eval_dataset=loaders, compute_metrics=sums)
    metrics, found, expected = trainer.evaluate(), [], []
    for name, view in views.items():
        whole = model(**torch.utils.data.default_collate(plain_samples(view)))
        expected += [whole.loss.item(), len(view), whole.logits.sum().item(), *whole.logits.flatten().tolist()]
        found += [metrics[f"eval_{name}_{key}"] for key in ("loss", "count", "sum")]
        found += trainer.predict(loaders[name]).predictions.flatten().tolist()
    return {"found": found, "expected": expected}


class Detector(torch.nn.Linear):
    def forward(self, pixel_values, labels):
        return {"loss": self.weight.sum(), "logits": pixel_values}


def detected(dataset, folder, **options):
    """The boxes that `predict` gathers, where the sample at position N has N boxes of that value."""
    from shardkit.transformers import Trainer

    def as_targets(batch, rng):
        targets = [{"boxes": torch.full((max(at, 0), 4), at)} for at in batch["__index__"].tolist()]
        return {"pixel_values": batch["image"], "labels": targets}

    loader = Loader(dataset.select(slice(7)), BATCH_SIZE, batch_transform=as_targets)
    batches = Trainer(Detector(1, 1), arguments(folder, **options)).predict(loader).label_ids
    return [target["boxes"][:, 0].tolist() for batch in batches for target in batch]


def run_all(root):
    path, folder = root / "pictures", root / "accelerated"
    runs = {"loader": accelerated(path, folder, True), "dataloader": accelerated(path, folder, False)}
    runs |= {stop: accelerated(path, folder, True, stop) for stop in (5, 7)}
    return {
        "accumulated": runs,
        "warned": [scheduler_warnings(path, *case) for case in ([False], [True], [False, False])],
        "trainer": beside_a_dataloader(path, root / "trainer"),
        "trainer-resumed": {step or 0: resumed(path, root / "trainer", step) for step in (None, 2, 3, 4)},
        "trainer-detected": detected(shardkit.open(path), root / "trainer", eval_do_concat_batches=False),
        "trainer-evaluated": evaluated(path, root / "trainer"),
    }
