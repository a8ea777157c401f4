"""Augmentations, called as `transform(sample, rng)`, that move images, masks and points together."""

from shardkit.transforms.color import ColorJitter
from shardkit.transforms.compose import Compose
from shardkit.transforms.crops import CenterCrop, RandomCrop, RandomResizedCrop, Resize
from shardkit.transforms.turns import RandomFlip, RandomRot90

__all__ = [
    "CenterCrop",
    "ColorJitter",
    "Compose",
    "RandomCrop",
    "RandomFlip",
    "RandomResizedCrop",
    "RandomRot90",
    "Resize",
]
