"""Converters of photographs as contenders."""

from functools import partial
from typing import Any

from benchmarks.contenders import ours, script
from benchmarks.harness.model import CORES, PILLOW_SIMD, PROJECT, Contender, Data, Setting
from benchmarks.workloads.conversions import Convert, ReadBack, conversions
from benchmarks.workloads.photos import photos


def few_photos(setting: Setting) -> Data:
    return photos(setting, 8 * CORES)


def converter(
    name: str, convert: Convert, read_back: ReadBack, source: Data, setting: Setting, environment: str = PROJECT
) -> Contender:
    few = few_photos(setting)
    trials = partial(conversions, convert, read_back, source.path, few.path, setting.scratch)
    return Contender(name, trials, source, [few], environment)


def shardkit(name: str, source: Data, setting: Setting, environment: str = PROJECT, **options: Any) -> Contender:
    convert = partial(ours.convert, **ours.TO_NORMALIZED, **options)
    return converter(name, convert, ours.read_back, source, setting, environment)


def usual_script(source: Data, setting: Setting, environment: str = PROJECT) -> Contender:
    name = "usual script on Pillow-SIMD" if environment == PILLOW_SIMD else "usual script"
    return converter(name, script.convert, script.read_back, source, setting, environment)
