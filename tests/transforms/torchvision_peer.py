"""torchvision's half of against_torchvision.py, which runs it in the peers' environment. It imports no shardkit."""

import pickle
import sys
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image

from benchmarks.contenders.dataloader import import_torchvision

import_torchvision()
from torchvision import tv_tensors  # noqa: E402
from torchvision.transforms import v2  # noqa: E402


def wrapped(sample, backend):
    values, size = {name: torch.from_numpy(value) for name, value in sample.items()}, sample["image"].shape[:2]
    pixels = tv_tensors.Image(values["image"].permute(2, 0, 1))
    kinds = {
        "image": lambda _: Image.fromarray(sample["image"]) if backend == "pillow" else pixels,
        "mask": tv_tensors.Mask,
        "instances": tv_tensors.Mask,
        "boxes": lambda boxes: tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=size),
        "points": lambda points: tv_tensors.KeyPoints(points, canvas_size=size),
    }
    return {name: kinds[name](value) for name, value in values.items()}


def unwrapped(sample):
    image = sample["image"]
    arrays = {name: np.asarray(value) for name, value in sample.items()}
    return {**arrays, "image": arrays["image"].transpose(1, 2, 0) if torch.is_tensor(image) else arrays["image"]}


def called(sample, name, arguments):
    """A function on each value that it takes. Masks are padded with 0."""
    function = getattr(v2.functional, name)
    if name == "erase":
        arguments = {**arguments, "v": torch.tensor(arguments["v"])}
    if name.startswith(("adjust", "rgb", "gaussian", "erase")):
        return {**sample, "image": function(sample["image"], **arguments)}
    plain = {key: value for key, value in arguments.items() if key not in ("fill", "interpolation")}
    by_key = {"image": arguments}
    if name == "pad":  # Coordinates move alike in every mode, and torchvision takes only one.
        by_key["boxes"] = by_key["points"] = {"padding": arguments["padding"]}
    result = {key: function(value, **by_key.get(key, plain)) for key, value in sample.items()}
    if name.startswith("resize"):  # Its masks are off by half a pixel, so ours are held to its Pillow images.
        planes = [Image.fromarray(plane.numpy()) for plane in (sample["mask"], *sample["instances"])]
        planes = np.stack([function(plane, **plain, interpolation="nearest") for plane in planes])
        result["mask"], result["instances"] = torch.from_numpy(planes[0]), torch.from_numpy(planes[1:])
    return result


def drawn(sample, name, arguments, integers, is_negative):
    """A policy with given draws. It takes images alone, so its affine operation is repeated on the other values."""
    policy = getattr(v2, name)(**arguments)
    apply = policy._apply_image_or_video_transform
    with (
        patch("torch.randint", side_effect=integers),
        patch("torch.rand", return_value=1 - is_negative),
        patch.object(policy, "_apply_image_or_video_transform", wraps=apply) as spy,
    ):
        image = policy(sample["image"])
    _, operation, magnitude = spy.call_args.args
    if operation.startswith(("Shear", "Translate", "Rotate")):
        sample = {key: apply(value, operation, magnitude, "nearest", policy._fill) for key, value in sample.items()}
    return {**sample, "image": image}


def given(sample, backend, steps):
    sample = wrapped(sample, backend)
    for step in steps:
        sample = (drawn if len(step) > 2 else called)(sample, *step)
    sample["boxes"] = v2.functional.clamp_bounding_boxes(sample["boxes"])
    kept = (sample["boxes"][:, 2:] - sample["boxes"][:, :2] > 1e-3).all(dim=1)
    return unwrapped({**sample, "boxes": sample["boxes"][kept], "instances": sample["instances"][kept]})


def built(name, arguments):
    if name == "RandomApply":
        arguments = {**arguments, "transforms": [built(*step) for step in arguments["transforms"]]}
    return getattr(v2, {"RandomFlip": "RandomHorizontalFlip"}.get(name, name))(**arguments)


def sampled(sample, name, arguments, count):
    transform, sample = built(name, arguments), wrapped(sample, "tensor")
    torch.manual_seed(0)
    return [unwrapped(transform(sample)) for _ in range(count)]


if __name__ == "__main__":
    torch.set_num_threads(1)
    requests = pickle.load(sys.stdin.buffer)
    pickle.dump([globals()[name](*arguments) for name, *arguments in requests], sys.stdout.buffer)
