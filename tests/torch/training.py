"""Two-process training runs: `python -m tests.torch.training LAUNCHER FOLDER`.

For each dataset under FOLDER/data, a framework trains once without a break, saving checkpoints on the way, and then
from each checkpoint with a new model and Loader. Every rank writes what it saw and its final weights.
"""

import json
import os
import sys
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist

from shardkit import UsageError
from shardkit.torch import Loader
from tests.torch import trainers

EPOCHS, BATCH_SIZE = 3, 4


def stops(loader):
    """The steps after which a checkpoint is saved: in the middle of the second epoch, and at its very end."""
    return len(loader) + 1, 2 * len(loader)


def make_loader(path):
    return Loader(path, BATCH_SIZE, shuffle=True, transform=lambda sample, rng: {**sample, "noise": rng.random()})


def make_model():
    torch.manual_seed(0)
    return torch.nn.Linear(8, 3)


def make_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def loss_of(model, batch):
    inputs = (batch["x"] / 20 + batch["noise"][:, None]).float()
    return torch.nn.functional.cross_entropy(model(inputs), batch["label"])


def outcome(model, seen):
    return {"seen": seen, "weights": torch.nn.utils.parameters_to_vector(model.parameters()).tolist()}


def with_ddp(path, folder, resume):
    loader, model, seen = make_loader(path), torch.nn.parallel.DistributedDataParallel(make_model()), []
    parts = {"loader": loader, "model": model, "optimizer": make_optimizer(model)}
    if resume:
        for name, state in torch.load(folder / str(resume)).items():
            parts[name].load_state_dict(state)
    for epoch in range(loader.epoch, EPOCHS):
        loader.sampler.set_epoch(epoch)
        for batch in loader:
            parts["optimizer"].zero_grad()
            loss_of(model, batch).backward()
            parts["optimizer"].step()
            seen.append(batch["__index__"].tolist())
            if not resume and len(seen) in stops(loader) and dist.get_rank() == 0:
                torch.save({name: part.state_dict() for name, part in parts.items()}, folder / str(len(seen)))
    return outcome(model, seen)


def with_accelerate(path, folder, resume):
    from accelerate import Accelerator

    accelerator, model, seen = Accelerator(cpu=True), make_model(), []
    model, optimizer, loader = accelerator.prepare(model, make_optimizer(model), make_loader(path))
    accelerator.register_for_checkpointing(loader)
    if resume:
        accelerator.load_state(folder / str(resume))
    while loader.epoch < EPOCHS:
        for batch in loader:
            optimizer.zero_grad()
            accelerator.backward(loss_of(model, batch))
            optimizer.step()
            seen.append(batch["__index__"].tolist())
            if not resume and len(seen) in stops(loader):
                accelerator.save_state(folder / str(len(seen)))
    return outcome(model, seen)


def with_lightning(path, folder, resume):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    seen, validated = [], []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = make_model()

        def training_step(self, batch):
            seen.append(batch["__index__"].tolist())
            return loss_of(self.model, batch)

        def on_validation_start(self):
            validated.clear()

        def validation_step(self, batch):
            validated.extend(batch["__index__"].tolist())

        def configure_optimizers(self):
            return make_optimizer(self)

    naming = {"dirpath": folder, "save_top_k": -1, "auto_insert_metric_name": False}
    saving = [ModelCheckpoint(filename="{step}", every_n_train_steps=1, **naming)]
    saving.append(ModelCheckpoint(filename="epoch-{epoch}", save_on_train_epoch_end=True, **naming))
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=EPOCHS,
        callbacks=[] if resume else saving,
        enable_checkpointing=not resume,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    module, checkpoint = Module(), folder / f"{resume}.ckpt" if resume else None
    trainer.fit(module, make_loader(path), Loader(path, BATCH_SIZE, shuffle="stored"), ckpt_path=checkpoint)
    return {**outcome(module, seen), "validated": validated}


def rank_rules(path):
    """What a real process group makes of `world_size=1`, and of variables that contradict it."""
    alone = [position for batch in Loader(path, BATCH_SIZE, world_size=1) for position in batch["__index__"].tolist()]
    with patch.dict(os.environ, WORLD_SIZE="3"):
        try:
            return {"alone": alone, "contradicted": len(Loader(path, BATCH_SIZE))}
        except UsageError as error:
            return {"alone": alone, "contradicted": str(error)}


def main(launcher, root):
    results = {}
    if launcher == "torchrun":
        dist.init_process_group("gloo")
        results["rules"] = rank_rules(root / "data" / "uneven")
    for train in (with_ddp, with_accelerate) if launcher == "torchrun" else (with_lightning,):
        for path in sorted((root / "data").iterdir()):
            name = f"{train.__name__.removeprefix('with_')}-{path.name}"
            (root / name).mkdir(exist_ok=True)
            runs = results[name] = {0: train(path, root / name, 0)}
            dist.barrier()
            for stop in stops(make_loader(path)):
                runs[stop] = train(path, root / name, stop)
    if launcher == "torchrun":
        results |= trainers.run_all(root)
    if launcher == "lightning":
        results["after-epoch"] = with_lightning(root / "data" / "uneven", root / "lightning-uneven", "epoch-0")
    (root / f"rank-{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
