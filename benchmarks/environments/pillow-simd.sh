#!/bin/sh
# Build .venv-pillow-simd: shardkit, with Pillow-SIMD in Pillow's place. It is compiled: on Debian it needs libjpeg-dev
# and zlib1g-dev, and libtiff-dev and libwebp-dev for the image tests.
set -eu
"${PYTHON:-python3}" -m venv --clear .venv-pillow-simd
pip=".venv-pillow-simd/bin/pip --quiet"
$pip install --editable ".[webdataset,codecs,heic,nifti]" hypothesis pytest pytest-timeout
$pip uninstall --yes pillow
CC="cc -mavx2" $pip install pillow-simd
