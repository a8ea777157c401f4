"""The benchmarks. Each module here has `define(setting)`, which yields one or more of them."""

import pkgutil
from importlib import import_module

from benchmarks.harness.model import Benchmark, Setting


def all_benchmarks(setting: Setting) -> dict[str, Benchmark]:
    modules = [import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    return {benchmark.name: benchmark for module in modules for benchmark in module.define(setting)}
