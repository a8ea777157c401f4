"""Compiles the kernels. Without a compiler the install goes on, and their NumPy twins serve.

With SHARDKIT_STRICT_BUILD=1, as in `make test`, a warning or a failure to compile is an error.
"""

import os
from glob import glob

from setuptools import Extension, setup

strict = os.environ.get("SHARDKIT_STRICT_BUILD") == "1"
# Fused multiply-adds would round otherwise than NumPy does.
flags = ["-O3", "-ffp-contract=off", "-fvisibility=hidden"]
if strict:
    flags += ["-Wall", "-Wextra", "-Werror", "-Wno-unused-parameter"]  # Python hands every kernel its module.

kernels = Extension(
    "shardkit.kernels._compiled",
    sorted(glob("shardkit/kernels/**/*.c", recursive=True)),
    depends=glob("shardkit/kernels/**/*.h", recursive=True),
    extra_compile_args=flags,
    py_limited_api=True,
    optional=not strict,
)
setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}})
