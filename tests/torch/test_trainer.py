"""`shardkit.transformers.Trainer` on one rank. `test_frameworks.py` has its runs on two."""

import inspect

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

import shardkit
from shardkit import UsageError
from shardkit.torch import Loader
from shardkit.transforms import MixUp
from tests.torch.helpers import converted
from tests.torch.trainers import arguments, detected, tiny_vit, weights_of, write_pictures


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    write_pictures(path := tmp_path_factory.mktemp("pictures") / "out")
    return shardkit.open(path)


@pytest.fixture
def make(tmp_path):
    from accelerate.state import AcceleratorState, GradientState

    from shardkit.transformers import Trainer

    def trainer(loader, model=None, data_collator=None, **options):
        return Trainer(model or tiny_vit(), arguments(tmp_path, **options), data_collator, loader, loader)

    yield trainer
    AcceleratorState._reset_state(True)
    GradientState._reset_state()


def test_a_checkpoint_resumes_the_same_samples_or_is_refused(make, pictures, tmp_path):
    def loader(batch_size, seed=0):
        return Loader(pictures.select(slice(16)), batch_size, shuffle=True, seed=seed)

    whole, middle = make(loader(2), max_steps=3, save_steps=1), str(tmp_path / "checkpoint-1")
    whole.train()
    assert whole.args.per_device_train_batch_size == 8
    assert weights_of(type(whole.model).from_pretrained(tmp_path / "checkpoint-3")) == weights_of(whole.model)
    larger = make(loader(4), max_steps=3, gradient_accumulation_steps=1, save_strategy="no")
    larger.train(middle)
    assert weights_of(larger.model) == pytest.approx(weights_of(whole.model), abs=1e-5)

    with pytest.raises(UsageError, match="seed 0 in the state, 1 here"):
        make(loader(2, seed=1)).train(True)
    with pytest.raises(UsageError, match=r"took 4 samples, and would now take 8.*ignore_data_skip=True"):
        make(loader(4)).train(middle)
    (tmp_path / "checkpoint-1" / "shardkit_loader.json").unlink()
    with pytest.raises(UsageError, match=r"has no shardkit_loader\.json.*ignore_data_skip=True"):
        make(loader(2)).train(middle)
    again = make(loader(4), max_steps=2, ignore_data_skip=True, save_strategy="no")
    again.train(middle)
    assert again.train_dataset.state_dict()["position"] == 8


@pytest.mark.parametrize(
    ("loading", "options", "message"),
    [
        (
            {},
            {"per_device_train_batch_size": 4},
            "per_device_train_batch_size is 4, but the Loader gives each device 2",
        ),
        ({}, {"auto_find_batch_size": True}, "Leave out auto_find_batch_size"),
        ({}, {"data_collator": lambda samples: samples}, "Leave out data_collator"),
        ({"rank": 0, "world_size": 2}, {}, "over 2 ranks, but the Trainer over 1"),
        ({"fields": ["label", "note"]}, {}, "takes none of label, note"),
        ({"batch_transform": lambda batch, rng: [batch]}, {}, "must return a dict"),
    ],
)
def test_what_contradicts_the_loader_is_refused(make, pictures, loading, options, message):
    with pytest.raises(UsageError, match=message):
        make(Loader(pictures, 2, **loading), **options).train()


def test_a_numpy_loader_is_refused(make, pictures):
    with pytest.raises(UsageError, match=r"shardkit\.torch\.Loader"):
        make(shardkit.Loader(pictures, 2)).evaluate()


def test_skipping_batches_says_what_to_do_instead(make, pictures):
    from accelerate import skip_first_batches

    with pytest.raises(UsageError, match="register_for_checkpointing"):
        skip_first_batches(loader := Loader(pictures, 2), 1)
    assert not hasattr(loader, "prefetch_factor")


def test_both_loaders_take_the_same_arguments():
    ours, shared = (
        {name: parameter.default for name, parameter in inspect.signature(kind).parameters.items()}
        for kind in (Loader, shardkit.Loader)
    )
    assert ours == {**shared, "device": None}


class Recorder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def forward(self, input_ids=None, attention_mask=None, pixel_values=None, labels=None):
        self.got = {name: value.tolist() for name, value in locals().items() if torch.is_tensor(value)}
        return {"loss": self.weight, "logits": labels}


TOKENS = np.array([0, 5, 6], np.int32)
PIXELS = np.full((1, 1, 1), 7, np.uint8)


@pytest.mark.parametrize(
    ("samples", "options", "expected"),
    [
        (
            [{"input_ids": TOKENS[:count], "labels": TOKENS[:count]} for count in (1, 3)],
            {},
            {
                "input_ids": [[0, 0, 0], [0, 5, 6]],
                "attention_mask": [[1, 0, 0], [1, 1, 1]],
                "labels": [[0, -100, -100], [0, 5, 6]],
            },
        ),
        (
            [{"input_ids": TOKENS, "label": 0}, {"input_ids": TOKENS}],
            {},
            {"input_ids": [[0, 5, 6]] * 2, "labels": [0, -100]},
        ),
        (
            [{"photo": PIXELS, "mask": PIXELS[0] - 5}],
            {"image": "photo", "axes": "hwc"},
            {"pixel_values": [[[[7]]]], "labels": [[[2]]]},
        ),
    ],
)
def test_fields_reach_the_model_under_its_names_with_padding_masked(make, tmp_path, samples, options, expected):
    make(Loader(converted(tmp_path / "out", samples, **options), 2), model := Recorder()).evaluate()
    assert model.got == expected


def test_mixed_labels_train_with_a_loss_of_ones_own(make, pictures):
    trainer = make(Loader(pictures, 4, batch_transform=MixUp(num_classes=3)), max_steps=1, save_strategy="no")
    trainer.compute_loss_func = lambda outputs, labels, num_items_in_batch: cross_entropy(outputs.logits, labels)
    trainer.train()
    predicted = trainer.predict(Loader(pictures, 3))
    loss = cross_entropy(torch.tensor(predicted.predictions), torch.tensor(pictures.column("label")))
    assert predicted.metrics["test_loss"] == pytest.approx(loss.item(), abs=1e-5)


def test_a_detectors_targets_are_kept_apart_or_refused(make, pictures, tmp_path):
    with pytest.raises(UsageError, match="Set eval_do_concat_batches=False"):
        detected(pictures, tmp_path)
    assert detected(pictures, tmp_path, eval_do_concat_batches=False) == [[at] * at for at in range(7)]


def test_predictions_for_a_mix_are_in_its_order_whatever_the_seed(make, pictures):
    mixed = shardkit.mix([pictures, pictures.select([1, 2])], [1, 1], 9)
    assert make(None).predict(Loader(mixed, 2, seed=3)).label_ids.tolist() == mixed.column("label").tolist()
