"""Compares every transform with torchvision v2, and records a few of its results for test_torchvision.py.

    .venv/bin/python -m tests.transforms.against_torchvision .venv-peers/bin/python [PHOTO...]

torchvision does not import beside the tests' torch, so it runs in the Python that is given. The tables show the largest
differences, on noise and on the photographs. The exit status is 1 if any is beyond what the tests allow.
"""

import pickle
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from shardkit import transforms as T
from shardkit.kernels.draw import seeded_draws
from shardkit.transforms.base import Run
from shardkit.transforms.strong.policies import OPERATIONS

RECORDED = Path(__file__).with_name("torchvision_values.npz")
RECORDED_SIZE = 14, 18
BACKENDS = ("pillow", "float")
"""uint8 pixels are held to torchvision's results for Pillow images, and floats to those for tensors."""
DRAWS = 3000
QUANTILES = np.linspace(0.005, 0.995, 100)


class Case(NamedTuple):
    """A transform, the numbers that it is to draw, and the steps by which torchvision does the same."""

    name: str
    transform: object
    draws: list
    steps: list


class GivenDraws:
    def __init__(self, numbers):
        self._numbers = iter(numbers)

    def random(self, count):
        return np.array([next(self._numbers, 0.5) for _ in range(count)])

    def integers(self, limit):
        return next(self._numbers) if limit > 1 else 0

    def permutation(self, count):
        return np.arange(count)


def sample_of(image, backend):
    rng, (height, width) = np.random.default_rng(0), image.shape[:2]
    shares = np.array([[0.1, 0.2, 0.6, 0.7], [0, 0, 0.12, 0.1], [0.55, 0.4, 1, 0.93]])
    return {
        "image": (image / 255).astype(np.float32) if backend == "float" else image,
        "mask": rng.integers(1, 9, (height, width), np.uint8),
        "instances": rng.integers(0, 2, (3, height, width), np.uint8),
        "boxes": (shares * (width, height, width, height)).astype(np.float32),
        "points": (shares[:, 2:] * (width, height) * 0.9).astype(np.float32),
    }


def noise(height, width):
    return np.random.default_rng(0).integers(20, 230, (height, width, 3), np.uint8)


def cases(seed, height, width):
    """One of each kind, with parameters that follow from the seed."""
    rng = np.random.default_rng(seed)
    yield from _geometry_cases(rng, height, width)
    for name in ("brightness", "contrast", "saturation", "hue"):
        amount = rng.uniform(-0.5, 0.5) if name == "hue" else rng.uniform(0, 2)
        steps = [(f"adjust_{name}", {f"{name}_factor": amount})]
        yield Case(f"ColorJitter, {name}", T.ColorJitter(**{name: (amount, amount)}), [], steps)
    yield Case("RandomGrayscale", T.RandomGrayscale(1), [], [("rgb_to_grayscale", {"num_output_channels": 3})])
    kernel, sigma = (2 * rng.integers(1, 12, 2) + 1).tolist(), rng.uniform(0.1, 3)
    steps = [("gaussian_blur", {"kernel_size": kernel, "sigma": [sigma] * 2})]
    yield Case("GaussianBlur", T.GaussianBlur(kernel, sigma), [], steps)
    top, left, tall, wide = _window(rng, height - 1, width - 1)
    erase = T.RandomErasing(1, (tall * wide / height / width,) * 2, (tall / wide,) * 2, value=1)
    draws = [0, 0, 0, (top + 0.5) / (height - tall + 1), (left + 0.5) / (width - wide + 1)]
    yield Case("RandomErasing", erase, draws, [("erase", {"i": top, "j": left, "h": tall, "w": wide, "v": 1})])
    for number, operation in enumerate(OPERATIONS):
        magnitude, sign = (9, 15, *range(31))[seed % 33], int(rng.integers(2))
        arguments = {"num_ops": 1, "magnitude": magnitude}
        steps = [("RandAugment", arguments, [number], sign)]
        yield Case(f"RandAugment, {operation}", T.RandAugment(**arguments), [number, sign], steps)
        steps = [("TrivialAugmentWide", {}, [number, magnitude], sign)]
        yield Case(f"TrivialAugmentWide, {operation}", T.TrivialAugmentWide(), [number, magnitude, sign], steps)


def _geometry_cases(rng, height, width):
    size = [int(side * rng.uniform(0.5, 1.4)) for side in (height, width)]
    for name in ("bilinear", "bicubic", "nearest"):
        # torchvision calls Pillow's rule "nearest-exact".
        steps = [("resize", {"size": size[:1], "interpolation": name.replace("nearest", "nearest-exact")})]
        yield Case(f"Resize, {name}", T.Resize(size[0], name), [], steps)
    yield Case("CenterCrop", T.CenterCrop(size), [], [("center_crop", {"output_size": size})])
    top, left, tall, wide = _window(rng, height, width)
    window = {"top": top, "left": left, "height": tall, "width": wide}
    for mode in ("constant", "edge", "reflect", "symmetric"):
        steps = [("pad", {"padding": [3, 2], "padding_mode": mode}), ("crop", window)]
        yield Case(f"RandomCrop, {mode}", T.RandomCrop((tall, wide), (3, 2), padding_mode=mode), [top, left], steps)
    crop = T.RandomResizedCrop(size, (tall * wide / height / width,) * 2, (wide / tall,) * 2)
    draws = [0, 0, (top + 0.5) / (height - tall + 1), (left + 0.5) / (width - wide + 1)]
    yield Case("RandomResizedCrop", crop, draws, [("resized_crop", {**window, "size": size})])
    yield Case("RandomFlip", T.RandomFlip(1, "hw"), [], [("horizontal_flip", {}), ("vertical_flip", {})])
    turns = int(rng.integers(1, 4))
    yield Case("RandomRot90", T.RandomRot90(), [turns], [("rotate", {"angle": 90 * turns, "expand": True})])
    for name in ("nearest", "bilinear"):
        angle, scale, (along_x, along_y) = (
            rng.uniform(-180, 180),
            rng.uniform(0.6, 1.6),
            rng.uniform(-20, 20, 2).tolist(),
        )
        shift, center = rng.integers(-3, 4, 2), [width * 0.4, height * 0.7] if name == "nearest" else None
        shared = {"interpolation": name, "fill": [0, 1, 1], "center": center}
        affine = T.RandomAffine((angle, angle), (1, 1), (scale, scale), (along_x, along_x, along_y, along_y), **shared)
        given = {"angle": angle, "translate": shift.tolist(), "scale": scale, "shear": [along_x, along_y]}
        yield Case(
            f"RandomAffine, {name}", affine, [0, *(shift / (width, height) + 1) / 2], [("affine", given | shared)]
        )


def _window(rng, height, width):
    tall, wide = (int(rng.integers(side // 2, side)) for side in (height, width))
    return int(rng.integers(height - tall)), int(rng.integers(width - wide)), tall, wide


def differences(case, sample, theirs):
    """How far our result is from theirs: in levels of 255, in a count of mask pixels, and in coordinates."""
    ours = case.transform(sample, GivenDraws(case.draws))
    for name, values in ours.items():
        assert values.shape == theirs[name].shape, f"{case.name}: {name} is {values.shape}, not {theirs[name].shape}"
    is_float = ours["image"].dtype.kind == "f"
    levels = np.abs(ours["image"].astype(float) - theirs["image"]).max(axis=-1) * (255 if is_float else 1)
    # Tensors fade into the fill at the rim, and Pillow's images do not.
    if case.name == "RandomAffine, bilinear" and is_float:
        white = {"image": np.ones_like(sample["image"])}
        white["image"][[0, -1]] = white["image"][:, [0, -1]] = 0
        levels *= case.transform(white, GivenDraws(case.draws))["image"][..., 0] > 0
    is_clear = ~_ties(case, sample)
    if case.name.endswith(("nearest", " x", " y", "rotate")):
        levels *= is_clear
    found = {
        "levels": levels.max(),
        "mask pixels": sum(((ours[name] != theirs[name]) & is_clear).sum() for name in ("mask", "instances")),
        "boxes": np.abs(ours["boxes"] - theirs["boxes"]).max(initial=0),
        "points": np.abs(ours["points"] - theirs["points"]).max(),
    }
    return {name: float(value) for name, value in found.items()}


def _ties(case, sample):
    """The pixels that come from the very edge between two, where the nearest may be either."""
    moved = case.transform({"image": sample["image"], "points": np.eye(3, 2)}, GivenDraws(case.draws))
    centres = np.moveaxis(np.indices(moved["image"].shape[:2])[::-1], 0, -1) + 0.5
    sources = (centres - moved["points"][2]) @ np.linalg.inv(moved["points"][:2] - moved["points"][2])
    return (np.abs(sources - np.rint(sources)) < 0.003).any(axis=-1)


def allowed(case, backend):
    limits = {"levels": 0.05 if backend == "float" else 0, "mask pixels": 0, "boxes": 1e-3, "points": 1e-3}
    if backend == "pillow" and case.name.endswith(("bilinear", "bicubic", "ResizedCrop", "Blur")):
        limits["levels"] = 2 if "Resize" in case.name else 1
    if case.name == "RandomFlip":  # torchvision's points count pixels, and ours measure from the corner.
        limits["points"] += 1
    if case.name == "CenterCrop":  # Where it pads by an odd number, its coordinates can miss its own pixels by one.
        limits["points"] = limits["boxes"] = 1.001
    return limits


def record(results, quantiles):
    """Each kind of value is joined into one array, which keeps the file small."""
    arrays = {f"quantiles {number}": values.astype(np.float32) for number, values in enumerate(quantiles)}
    for backend, own in results.items():
        for name in own[0]:
            arrays[f"{backend} {name}"] = np.concatenate([result[name] for result in own], axis=None)
            arrays[f"{backend} {name} shapes"] = np.array([result[name].shape for result in own])
    np.savez_compressed(RECORDED, **arrays)


def recorded_results(backend):
    """What torchvision gave for each of `cases(0, *RECORDED_SIZE)`."""
    columns = {}
    with np.load(RECORDED) as arrays:
        for name in ("image", "mask", "instances", "boxes", "points"):
            shapes = arrays[f"{backend} {name} shapes"]
            parts = np.split(arrays[f"{backend} {name}"], shapes.prod(axis=1).cumsum()[:-1])
            columns[name] = list(map(np.reshape, parts, shapes))
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


# What is drawn is compared by its effects: on two pixels, on the mean, and on three points.

_JITTER = {"brightness": 0.4, "contrast": 0.4, "saturation": 0.4, "hue": 0.1}
SAMPLED = [
    ("RandomCrop", {"size": (12, 20), "padding": 2}),
    ("RandomResizedCrop", {"size": (9, 9)}),
    ("RandomFlip", {"p": 0.3}),
    ("ColorJitter", _JITTER),
    ("RandomAffine", {"degrees": 30, "translate": (0.3, 0.1), "scale": (0.7, 1.2), "shear": (-20, 5, 0, 10)}),
    ("RandomGrayscale", {}),
    ("GaussianBlur", {"kernel_size": 7}),
    ("RandomErasing", {}),
    ("RandomErasing", {"p": 0.9, "ratio": (0.2, 1), "value": "random"}),
    ("RandomApply", {"transforms": [("ColorJitter", _JITTER), ("RandomGrayscale", {"p": 0.5})], "p": 0.7}),
    ("RandAugment", {}),
    ("TrivialAugmentWide", {}),
]


def sampled_from(name):
    sample = sample_of(noise(*RECORDED_SIZE), "float")
    return {
        key: sample[key]
        for key in (["image", "points"] if name in ("RandomCrop", "RandomResizedCrop", "RandomAffine") else ["image"])
    }


def effects(results):
    images = np.stack([result["image"] for result in results]).astype(float)
    found = [images.mean(axis=(1, 2, 3)), images.std(axis=(1, 2, 3)), images[:, 1, 1, 0], images[:, 6, 7, 2]]
    if "points" in results[0]:
        found += list(np.stack([result["points"].ravel() for result in results]).T)
    return np.array(found)


def built(name, arguments):
    if name == "RandomApply":
        arguments = {**arguments, "transforms": [built(*step) for step in arguments["transforms"]]}
    return getattr(T, name)(**arguments)


def sampling_gap(name, arguments, their_quantiles, count=DRAWS):
    """The largest share of draws by which the two distributions of an effect differ, as in Kolmogorov's test."""
    results = Run([built(name, arguments)]).apply([sampled_from(name)] * count, seeded_draws(0, np.arange(count)))
    ours = effects(list(results))[:, None]
    below, up_to = ((ours < their_quantiles[..., None] + slack).mean(axis=-1) for slack in (-2e-4, 2e-4))
    return float(np.maximum(below - QUANTILES, QUANTILES - up_to).max(initial=0))


def largest_gap(count):
    """What chance alone stays under, in about 9,999 of 10,000 comparisons."""
    return 2.2 * (1 / count + 1 / DRAWS) ** 0.5


def main(python, *photos):
    def ask(requests):
        command = [python, "-m", "tests.transforms.torchvision_peer"]
        return pickle.loads(
            subprocess.run(command, input=pickle.dumps(requests), stdout=subprocess.PIPE, check=True).stdout
        )

    images = [noise(*RECORDED_SIZE), *(noise(20 + seed, 55 - seed) for seed in range(1, 33))]
    images += [np.array(Image.open(path).convert("RGB").resize((160, 120))) for path in photos]
    trials = [
        (seed, case, backend, sample_of(image, backend))
        for seed, image in enumerate(images)
        for case in cases(seed, *image.shape[:2])
        for backend in BACKENDS
    ]
    answers = ask([("given", sample, backend, case.steps) for _, case, backend, sample in trials])
    largest, recorded, failed = defaultdict(lambda: defaultdict(float)), defaultdict(list), False
    for (seed, case, backend, sample), theirs in zip(trials, answers, strict=True):
        for name, value in differences(case, sample, theirs).items():
            largest[case.name, backend][name] = max(largest[case.name, backend][name], value)
            failed |= value > allowed(case, backend)[name]
        if seed == 0:
            recorded[backend].append(theirs)
    for (name, backend), found in largest.items():
        print(f"{name:34}{backend:8}", ", ".join(f"{key} {value:.3g}" for key, value in found.items() if value > 1e-3))
    answers = ask([("sampled", sampled_from(name), name, arguments, DRAWS) for name, arguments in SAMPLED])
    quantiles = [np.quantile(effects(results), QUANTILES, axis=1, method="nearest").T for results in answers]
    for (name, arguments), theirs in zip(SAMPLED, quantiles, strict=True):
        print(f"{name:34}draws differ by {(gap := sampling_gap(name, arguments, theirs)):.3f}")
        failed |= gap > largest_gap(DRAWS)
    record(recorded, quantiles)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
