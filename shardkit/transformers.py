"""Hugging Face's `Trainer`, fed by Loaders."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from shardkit.errors import UsageError, import_extra

import_extra("transformers", "transformers", "shardkit.transformers")

import torch  # noqa: E402
import transformers  # noqa: E402
from accelerate.utils import send_to_device  # noqa: E402
from transformers.trainer_utils import get_last_checkpoint  # noqa: E402

from shardkit.loader.delivery import INDEX, Batch  # noqa: E402
from shardkit.loader.loader import Loader as AnyLoader  # noqa: E402
from shardkit.loader.order import Cursor  # noqa: E402
from shardkit.torch import Loader  # noqa: E402

__all__ = ["Trainer"]

_STATE_FILE = "shardkit_loader.json"
_IGNORED_LABEL = -100
_OR_SKIP = "or set ignore_data_skip=True to begin the epoch again"


class _Feed:
    """A Loader's batches as a model's arguments, with what the Trainer asks of a DataLoader."""

    def __init__(self, loader: Loader, to_inputs: Callable[[Loader, Batch], Batch]) -> None:
        self.loader, self._to_inputs = loader, partial(to_inputs, loader)
        self.dataset, self.batch_size, self.set_epoch = loader.dataset, loader.batch_size, loader.set_epoch

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Batch]:
        return map(self._to_inputs, self.loader)


class _BatchLoss(NamedTuple):
    """A batch's mean loss. The Trainer repeats it `batch_size` times to weight it, even for a smaller batch."""

    mean: torch.Tensor
    rows: int

    def repeat(self, batch_size: int) -> torch.Tensor:
        return self.mean.repeat(self.rows)


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """`transformers.Trainer`, which also takes a `shardkit.torch.Loader` wherever it takes a dataset."""

    def __init__(self, model: Any = None, args: Any = None, data_collator: Any = None, *more: Any, **options: Any):
        super().__init__(model, args, data_collator, *more, **options)
        self._has_collator = not (
            data_collator in (None, transformers.default_data_collator)
            or type(data_collator) is transformers.DefaultDataCollator
        )
        self._evaluators: WeakKeyDictionary[Loader, Loader] = WeakKeyDictionary()
        """Kept from one evaluation to the next, with their worker processes and resident data."""
        self._has_loaded_state = False

    def train(self, resume_from_checkpoint: Any = None, *more: Any, **options: Any) -> Any:
        with self._batch_size_from(self.train_dataset, "train"):
            if isinstance(self.train_dataset, Loader):
                self._begin(self.train_dataset, resume_from_checkpoint)
            return super().train(resume_from_checkpoint, *more, **options)

    def evaluate(self, eval_dataset: Any = None, *more: Any, **options: Any) -> Any:
        with self._batch_size_from(self._evaluated(eval_dataset), "eval"):
            return super().evaluate(eval_dataset, *more, **options)

    def predict(self, test_dataset: Any, *more: Any, **options: Any) -> Any:
        with self._batch_size_from(test_dataset, "eval"):
            return super().predict(test_dataset, *more, **options)

    def get_train_dataloader(self) -> Any:
        if not isinstance(self.train_dataset, Loader):
            return super().get_train_dataloader()
        return _Feed(self.train_dataset, self._model_inputs)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        if not isinstance(loader := self._evaluated(eval_dataset), Loader):
            return super().get_eval_dataloader(eval_dataset)
        if loader not in self._evaluators:
            self._evaluators[loader] = loader._for_gathering(in_source_order=False)
        self._evaluators[loader].set_epoch(0)  # So that all evaluations draw the same clips and patches.
        return _Feed(self._evaluators[loader], self._model_inputs)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not isinstance(test_dataset, Loader):
            return super().get_test_dataloader(test_dataset)
        return _Feed(test_dataset._for_gathering(in_source_order=True), self._model_inputs)

    def get_resumed_dataloader(self, dataloader: Any, *more: Any, **options: Any) -> Any:
        if not isinstance(dataloader, _Feed):
            return super().get_resumed_dataloader(dataloader, *more, **options)
        if not self._has_loaded_state:
            raise UsageError(
                f"The checkpoint has no {_STATE_FILE}. Use one that this Trainer saved in full, {_OR_SKIP}."
            )
        return dataloader

    def evaluation_loop(self, dataloader: Any, *more: Any, **options: Any) -> Any:
        if not isinstance(dataloader, _Feed):
            return super().evaluation_loop(dataloader, *more, **options)
        step = partial(self._step_without_fillers, self.prediction_step, dataloader.loader)
        changed = _changed(self, prediction_step=step, gather_function=partial(self._gathered, self.gather_function))
        # Each rank's loss must be the mean of its own samples, since it is weighted by their number.
        with changed, _changed(self.args, average_tokens_across_devices=False):
            return super().evaluation_loop(dataloader, *more, **options)

    def _gathered(self, gather: Callable[[Any], Any], values: Any) -> Any:
        """All ranks' values. A detector's targets are one dict for each sample, whose tensors are not batches."""
        if not (isinstance(values, list) and all(isinstance(value, Mapping) for value in values)):
            return gather(values)
        if self.args.eval_do_concat_batches and not self.args.batch_eval_metrics:
            raise UsageError("Joining batches would merge their samples' targets. Set eval_do_concat_batches=False.")
        gathered = self.accelerator.gather_for_metrics(send_to_device(values, "cpu"), use_gather_object=True)
        return send_to_device(gathered, self.args.device)

    def _step_without_fillers(
        self, step: Callable[..., Any], loader: Loader, model: Any, inputs: Batch, *more: Any, **options: Any
    ) -> Any:
        """A prediction step whose loss leaves fillers out. Gathering drops their other results."""
        loss, logits, labels = step(model, inputs, *more, **options)
        if loss is None:
            return loss, logits, labels
        assert loader._pass and loader._pass.latest
        latest = loader._pass.latest
        rows, progress = len(latest.positions), self.accelerator.gradient_state
        # A batch_transform may have made other rows, as by joining two views, and then any of them may be a filler's.
        has_own_rows = all(len(value) == rows for value in inputs.values() if _has_rows(value))
        if has_own_rows and progress.end_of_dataloader and progress.remainder > 0:  # On all ranks, for sharded models.
            real = slice(max(1, rows - latest.fillers))
            own = {name: value[real] if _has_rows(value) else value for name, value in inputs.items()}
            loss = step(model, own, True)[0]
        return _BatchLoss(loss, rows), logits, labels

    def _model_inputs(self, loader: Loader, batch: Batch) -> Batch:
        """The batch under the names that the model takes, with its padding masked."""
        if not isinstance(batch, Mapping):
            raise UsageError(f"For a Trainer, batch_transform must return a dict, not a {type(batch).__name__}.")
        self._set_signature_columns_if_needed()
        inputs, fields = dict(batch), loader.dataset.fields
        taken = {*self._signature_columns} - {"label"} | {*self.label_names}
        spare = [fields[name] for name in batch if name in fields and name not in taken]
        label = ["label"] if "label" in batch and "label" not in taken else [f.name for f in spare if f.is_mask]
        for target, names in {"pixel_values": [f.name for f in spare if f.is_image], "labels": label}.items():
            if target in taken and target not in batch and len(names) == 1:
                for suffix in ("", "_length", "_present"):
                    if names[0] + suffix in inputs:
                        inputs[target + suffix] = inputs.pop(names[0] + suffix)
        _mask_padding(inputs, getattr(self.model, "main_input_name", "input_ids"), "attention_mask" in taken)
        if self.args.remove_unused_columns:
            inputs = {name: value for name, value in inputs.items() if name in taken}
        inputs = {name: value for name, value in inputs.items() if name != INDEX or name in taken}
        if inputs.keys() <= {"labels", *self.label_names}:
            raise UsageError(
                f"The model takes none of {', '.join(batch)} as its input, but {', '.join(sorted(taken))}. "
                "Rename them in the Loader's batch_transform."
            )
        return inputs

    def _evaluated(self, eval_dataset: Any) -> Any:
        if isinstance(eval_dataset, str):
            return self.eval_dataset[eval_dataset]
        return self.eval_dataset if eval_dataset is None else eval_dataset

    def _batch_size_from(self, loader: Any, use: str) -> AbstractContextManager[None]:
        """A block in which the arguments have a Loader's batch size. Refuses what contradicts the Loader."""
        if not isinstance(loader, AnyLoader):
            return nullcontext()
        if not isinstance(loader, Loader):
            raise UsageError("A Trainer needs tensors. Give it a shardkit.torch.Loader, not a shardkit.Loader.")
        if self._has_collator:
            raise UsageError("A Loader makes its own batches. Leave out data_collator, and use its batch_transform.")
        ranks = self.args.world_size // (self.get_tp_size() * self.get_cp_size() * self.get_sp_size())
        if (world_size := loader._ranks()[1]) != ranks:
            raise UsageError(
                f"The Loader splits its samples over {world_size} ranks, but the Trainer over {ranks}. "
                "Leave out the Loader's rank= and world_size=, or give it the data-parallel ones."
            )
        name, size = f"per_device_{use}_batch_size", max(1, loader.batch_size // max(1, self.args.n_gpu))
        if (given := getattr(self.args, name)) not in (size, getattr(transformers.TrainingArguments, name)):
            raise UsageError(f"{name} is {given}, but the Loader gives each device {size}. Leave out {name}.")
        return _changed(self.args, **{name: size})

    def _begin(self, loader: Loader, checkpoint: Any) -> None:
        """Put the training Loader at the start, or where the checkpoint left it."""
        if self.args.auto_find_batch_size:
            raise UsageError("A Loader's batch size is fixed. Leave out auto_find_batch_size.")
        self._train_batch_size, self._has_loaded_state = loader.batch_size, False
        loader._move_to(Cursor())
        checkpoint = get_last_checkpoint(self.args.output_dir) if checkpoint is True else checkpoint
        if not checkpoint or self.args.ignore_data_skip or not (path := Path(checkpoint, _STATE_FILE)).exists():
            return
        saved, samples = json.loads(path.read_bytes()), self.get_total_train_batch_size(self.args)
        if saved["samples_per_step"] != samples:  # The Trainer works out the epoch from its count of steps.
            raise UsageError(
                f"{path}: an optimiser step took {saved['samples_per_step']} samples, and would now take {samples}. "
                f"Keep the product of batch size, ranks and gradient_accumulation_steps, {_OR_SKIP}."
            )
        loader.load_state_dict(saved["loader"])
        self._has_loaded_state = True

    def _save_checkpoint(self, *more: Any, **options: Any) -> None:
        """Save weights under the model's own names.

        For models such as ViT, `save_pretrained` writes the names of older releases, which `from_pretrained` maps back.
        Resuming and `load_best_model_at_end` do not, and only warn that they have left those weights out.
        """
        model, changes = self.accelerator.unwrap_model(self.model, keep_torch_compile=False), {}
        if isinstance(model, transformers.PreTrainedModel):
            changes["save_pretrained"] = partial(model.save_pretrained, save_original_format=False)
        with _changed(model, **changes):
            super()._save_checkpoint(*more, **options)

    def _save_rng_state(self, output_dir: str) -> None:
        """Called for every checkpoint that can be resumed, before it counts as complete."""
        super()._save_rng_state(output_dir)
        if isinstance(self.train_dataset, Loader) and self.args.should_save:
            samples = self.get_total_train_batch_size(self.args)
            state = {"loader": self.train_dataset.state_dict(), "samples_per_step": samples}
            Path(output_dir, _STATE_FILE).write_text(json.dumps(state), "utf-8")


def _has_rows(value: Any) -> bool:
    return isinstance(value, list) or getattr(value, "ndim", 0) > 0


def _mask_padding(inputs: Batch, main_input: str, takes_mask: bool) -> None:
    """Mark padding and absent labels in Hugging Face's way, since the Loader's zeros are a token and a class."""

    def is_real(name: str) -> torch.Tensor:
        return torch.arange(inputs[name].shape[1], device=inputs[name].device) < inputs[f"{name}_length"][:, None]

    if takes_mask and "attention_mask" not in inputs and {main_input, f"{main_input}_length"} <= inputs.keys():
        inputs["attention_mask"] = is_real(main_input).long()
    if torch.is_tensor(labels := inputs.get("labels")) and not labels.is_floating_point():
        if "labels_length" not in inputs and "labels_present" not in inputs:
            return
        real = is_real("labels") if "labels_length" in inputs else inputs["labels_present"]
        inputs["labels"] = labels.to(torch.int64, copy=True)
        inputs["labels"][~real] = _IGNORED_LABEL


@contextmanager
def _changed(holder: object, **values: Any) -> Iterator[None]:
    """A block in which an object has other attributes."""
    before = {name: vars(holder)[name] for name in values if name in vars(holder)}
    vars(holder).update(values)
    try:
        yield
    finally:
        for name in values:
            del vars(holder)[name]
        vars(holder).update(before)
