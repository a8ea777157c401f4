"""Augmentations, called as `transform(sample, rng)`, that move images, masks, points and boxes together."""

from shardkit.transforms.base import Compose
from shardkit.transforms.choice import RandomApply
from shardkit.transforms.color import ColorJitter, RandomGrayscale
from shardkit.transforms.geometric import CenterCrop, RandomCrop, RandomFlip, RandomResizedCrop, RandomRot90, Resize
from shardkit.transforms.mixing import CutMix, MixUp
from shardkit.transforms.strong.affine import RandomAffine
from shardkit.transforms.strong.blur import GaussianBlur
from shardkit.transforms.strong.erasing import RandomErasing
from shardkit.transforms.strong.policies import RandAugment, TrivialAugmentWide
from shardkit.transforms.views import Views

__all__ = [
    "CenterCrop",
    "ColorJitter",
    "Compose",
    "CutMix",
    "GaussianBlur",
    "MixUp",
    "RandAugment",
    "RandomAffine",
    "RandomApply",
    "RandomCrop",
    "RandomErasing",
    "RandomFlip",
    "RandomGrayscale",
    "RandomResizedCrop",
    "RandomRot90",
    "Resize",
    "TrivialAugmentWide",
    "Views",
]
