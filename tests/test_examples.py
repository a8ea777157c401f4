"""Each example runs as its docstring says, and must learn what its data holds. Thresholds lie far above chance."""

import re
import socket
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from PIL import Image

from tests.forking import ForkingPython
from tests.scale.bucket import Bucket, server_with_bucket
from tests.scale.seaweed import point_clients_at

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
pytestmark = pytest.mark.timeout(240)


@pytest.fixture(scope="module")
def settings():
    """The variables that keep frameworks on the CPU and on this machine."""
    with TemporaryDirectory() as temporary:  # pytest's folders are too long for a DataLoader's sockets.
        yield {
            "CUDA_VISIBLE_DEVICES": "",
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_OFFLINE": "1",
            "JAX_PLATFORMS": "cpu",
            "KERAS_HOME": f"{temporary}/keras",
            "OMP_NUM_THREADS": "1",
            "TMPDIR": temporary,
        }


@pytest.fixture(scope="module")
def with_torch(settings):
    """Any optimiser imports `torch._dynamo`, which takes as long as torch itself."""
    with ForkingPython(["torch._dynamo", "torch.distributed.run"], **settings) as python:
        yield python


@pytest.fixture(scope="module")
def without_torch(settings):
    with ForkingPython([], **settings) as python:
        yield python


@pytest.fixture
def python(with_torch, without_torch, tmp_path):
    """Runs Python in `tmp_path`, under torchrun if given `ranks`. Returns the output."""

    def run(*arguments, ranks=None, torch=True):
        launcher = torchrun(ranks) if ranks else []
        return (with_torch if torch else without_torch).output_of(*launcher, *arguments, cwd=tmp_path)

    return run


@pytest.fixture
def bucket(tmp_path_factory, monkeypatch):
    """A folder on SeaweedFS, which is the only server that the environment then leads to."""
    with server_with_bucket(tmp_path_factory.mktemp("seaweed")) as port:
        point_clients_at(f"http://127.0.0.1:{port}", monkeypatch)
        yield Bucket(port, "blobs")


def torchrun(ranks):
    """Its ranks start afresh: it has threads by then, and a forked rank would skip Python's exit."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return ["-m", "torch.distributed.run", *flags]


def printed(name, out):
    """The last number printed as `name: number`."""
    numbers = re.findall(rf"{re.escape(name)}: ([\d.]+)", out)
    assert numbers, out
    return float(numbers[-1])


def test_digits(python, tmp_path):
    out = python(EXAMPLES / "digits.py")
    assert "1,797 samples" in out
    assert "samples/s" in out
    assert printed("test accuracy", out) > 0.93
    assert not [*tmp_path.rglob("*.png"), *tmp_path.rglob("*.tar")]


def test_self_supervision(python):
    out = python(EXAMPLES / "self_supervision.py")
    assert printed("neighbour accuracy after", out) > 0.75 > 0.55 > printed("neighbour accuracy before", out)


def test_detection(python):
    assert printed("AP50", python(EXAMPLES / "detection.py")) > 0.9


def test_skin_lesion_folds(python):
    out = python(EXAMPLES / "skin_lesion_folds.py")
    assert min(printed(f"fold {fold}", out) for fold in range(1, 6)) > 0.85


def test_landmarks_grid_search(python):
    out = python(EXAMPLES / "landmarks_grid_search.py")
    assert out.count("learning rate") == 4
    assert printed("best error in pixels", out) < 0.8  # The mean position is off by 2.7.


def test_multispectral_bench(python):
    out = python(EXAMPLES / "multispectral_bench.py")
    before, after = out.split("$ shardkit convert")
    assert "not converted" in before
    assert "float16 (12, 32, 32)" in after
    assert "samples/s" in after
    assert printed("test accuracy", out) > 0.95


def test_segmentation_keras(python):
    out = python(EXAMPLES / "segmentation_keras.py", torch=False)
    assert re.findall(r"\S+\.tfrecord", out) == [f"shard-0000{number}-of-00006.tfrecord" for number in range(6)]
    assert printed("test IoU", out) > 0.85


def test_frame_folders_accelerate(python):
    out = python(EXAMPLES / "frame_folders_accelerate.py", ranks=2)
    assert (printed("ranks", out), printed("test videos", out)) == (2, 14)
    assert printed("scheduler steps", out) == printed("planned steps", out)
    assert printed("test accuracy", out) > 0.9


def test_photos_transformers(python):
    out = python(EXAMPLES / "photos_transformers.py")
    assert printed("test images", out) == 37
    assert printed("test accuracy", out) > 0.9


def test_photos_jax(python):
    assert printed("test accuracy", python(EXAMPLES / "photos_jax.py", torch=False)) > 0.9


def test_long_videos(python):
    assert printed("test accuracy", python(EXAMPLES / "long_videos.py")) > 0.9


def test_volume_patches(python):
    assert printed("test Dice", python(EXAMPLES / "volume_patches.py")) > 0.9


def test_dask_s3_resume(python, bucket):
    example = EXAMPLES / "dask_s3_resume.py"
    python(example, "convert", bucket.url)
    assert sum(name.endswith(".tar") for name in bucket.files("train")) == 4

    stopped = python(example, "train", bucket.url, "--stop-after", 25, ranks=2)
    assert printed("samples trained on", stopped) == 500 + 9 * 2 * 16  # An epoch is 16 steps.
    resumed = python(example, "train", bucket.url, ranks=1)
    assert printed("fewest visits", resumed) == printed("most visits", resumed) == 3
    assert printed("test accuracy", resumed) > 0.9


def test_imagenet_ddp(python, tmp_path):
    rng = np.random.default_rng(0)
    for split, count in {"train": 64, "val": 11}.items():  # 33 images do not divide between two ranks.
        for channel, name in enumerate(["red", "green", "blue"]):
            (folder := tmp_path / "imagenet" / split / name).mkdir(parents=True)
            for number in range(count):
                pixels = rng.integers(0, 180, (*rng.integers(40, 80, 2), 3)) + 50 * np.eye(3)[channel]
                Image.fromarray(pixels.astype("uint8")).save(folder / f"{name}-{number}.JPEG")
    recipe = ["--resize", 40, "--encode", "jpeg", "--normalize", "imagenet"]
    python("-m", "shardkit", "convert", "imagenet/", "out/", *recipe, torch=False)
    out = python(EXAMPLES / "imagenet_ddp.py", "out/", "--size", 28, "--batch-size", 16, "--epochs", 4, ranks=2)
    assert printed("validation images", out) == 33
    assert printed("top-1 accuracy", out) > 0.9
