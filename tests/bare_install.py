"""The main job in an environment with no extras, where all else must name its extra. Run by .ci/check-installs.

Usage: python bare_install.py FOLDER compiled|twins
"""

import json
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import h5py
import numpy as np
import tifffile
from PIL import Image

import shardkit
import shardkit.kernels
from shardkit.transforms import RandomResizedCrop


def launch(*arguments, status=0):
    program = Path(sys.executable).with_name("shardkit")
    ended = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True)
    assert ended.returncode == status and "Traceback" not in ended.stderr, ended.stderr
    return ended


def run(*arguments, status=0):
    ended = launch(*arguments, status=status)
    return ended.stderr if status else ended.stdout


def main_job(folder):
    for number in range(12):
        path = folder / "photos" / "ab"[number % 2] / f"{number:02}.{('jpg', 'png', 'webp')[number % 3]}"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (60 + number, 50), (20 * number,) * 3).save(path)
    for container, encoding in (("tar", "raw"), ("tfrecord", "jpeg")):
        out = folder / container
        options = "--format", container, "--encode", encoding, "--resize", 40, "--crop", 32, "--shards", 2
        run("convert", folder / "photos", out, *options, "--workers", 2)
        dataset = shardkit.open(out)
        assert dataset.column("label").tolist() == [0] * 6 + [1] * 6
        assert np.abs(dataset[7]["image"] - np.full((32, 32, 3), 60)).max() <= 2
        assert RandomResizedCrop(8)(dataset[0], np.random.default_rng(0))["image"].shape == (8, 8, 3)
        assert json.loads(run("bench", out, "--seconds", 0.2, "--json"))["cold"]["samples_per_second"] > 0
        assert "12 samples" in run("info", out)
        run("verify", out)
        run("preview", out, "-o", folder / "sheet.png")
    assert "Examples" in run("convert", "--help")
    assert "Choose from" in run("convert", folder / "photos", folder / "none", "--format", "zip", status=2)


def other_sources(folder):
    values = np.arange(5 * 8 * 8, dtype=np.uint16).reshape(5, 8, 8, 1)
    np.save(folder / "rows.npy", values)
    with h5py.File(folder / "rows.h5", "w") as file:
        file.create_dataset("array", data=values, compression="gzip")
    for number, plane in enumerate(values):
        tifffile.imwrite(folder / f"{number}.tif", plane[..., 0])
    (folder / "rows.csv").write_text("array,label\n" + "".join(f"{number}.tif,x\n" for number in range(5)))
    for name in ("rows.npy", "rows.h5", "rows.csv"):
        shardkit.convert(folder / name, out := folder / name.replace(".", "-"), progress=False)
        assert np.array_equal(shardkit.open(out).column("array"), values)


def missing_extras(folder):
    for name, extra in (("a.mp4", "video"), ("a.parquet", "parquet"), ("a.nii", "nifti")):
        (folder / name).write_bytes(b"PAR1" * 100)
        assert f"'{extra}' extra" in run("convert", folder / name, folder / "none", status=1)
    assert "'s3' extra" in run("info", "s3://bucket/dataset", status=1)
    for extra in ("torch", "transformers", "tensorflow", "webdataset"):
        try:
            import_module(f"shardkit.{extra}").dataset(folder / "tar", *[4][: extra == "tensorflow"])
        except ImportError as error:
            assert f"'{extra}' extra" in str(error)
        else:
            raise AssertionError(f"shardkit.{extra} worked without its extra")


def kernels(folder, compiled):
    """Without the kernels, `bench` says so, and a command gives one notice however many workers it has."""
    assert (shardkit.kernels.compiled is not None) == compiled
    convert = launch("convert", folder / "photos", folder / "noticed", "--resize", 40, "--crop", 32, "--workers", 2)
    bench = launch("bench", folder / "noticed", "--seconds", 0.2)
    notices = [mentions(ended.stderr) for ended in (convert, bench)]
    assert max(notices) == (0 if compiled else 1), convert.stderr + bench.stderr
    assert compiled or mentions(bench.stdout + bench.stderr), bench.stdout


def mentions(text):
    return " ".join(text.lower().split()).count("compiled kernels")


if __name__ == "__main__":
    for check in (main_job, other_sources, missing_extras):
        check(Path(sys.argv[1]))
    kernels(Path(sys.argv[1]), {"compiled": True, "twins": False}[sys.argv[2]])
