"""Tiny versions of the files that the manual's code blocks name."""

import json
import shutil
import tarfile
from io import BytesIO

import h5py
import nibabel
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xarray
from PIL import Image

from tests.sources.annotating import annotation, coco, image, voc_object, voc_page, write
from tests.videos import write_video


def write_sources(root):
    rng = np.random.default_rng(0)

    def place(name):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        return root / name

    def picture(name):
        Image.fromarray(rng.integers(0, 256, (24, 32, 3), np.uint8)).save(place(name))

    for number in range(10):
        kind = ("cat", "dog")[number % 2]
        for folder in (f"photos/{kind}", f"test-photos/{kind}", "imgs", "images", f"clips/{kind}"):
            picture(f"{folder}/p{number}.jpg")
        Image.fromarray(rng.integers(0, 2, (24, 32), np.uint8) * 255).save(place(f"masks/p{number}.png"))
    place("labels.csv").write_text("image,diagnosis\np0,mole\np1,cyst\n")
    place("train0.csv").write_text("image,MEL,NV,VASC\np0,1,0,0\np1,0,1,0\n")
    place("fixes.csv").write_text("name,label\ncat/p0.jpg,dog\n")
    np.save(place("emb.npy"), np.zeros((10, 4), np.float32))
    place("val0.csv").write_text("image,MEL,NV,VASC\np2,0,0,1\n")

    pixels, labels = rng.integers(0, 256, (6, 28, 28), np.uint8), np.arange(6) % 2
    np.savez(place("mnist.npz"), x_train=pixels, y_train=labels)
    np.save(place("x.npy"), pixels)
    np.save(place("y.npy"), labels)
    with h5py.File(place("faces.h5"), "w") as file:
        file["images"], file["coords"] = pixels, rng.uniform(0, 28, (6, 5, 2))
    maps = {name: (("time", "latitude", "longitude"), pixels.astype(np.float32)) for name in ("t2m", "u10")}
    xarray.Dataset(maps).to_netcdf(place("era5.nc"))
    for folder, values in {"ct": (-1000, 400), "scans": (-1000, 400), "labels": (0, 2)}.items():
        voxels = rng.integers(*values, (8, 12, 12), np.int16)
        nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), place(f"{folder}/a.nii.gz"))
    for name in ("videos/run/a.mp4", "videos/walk/b.mp4"):
        write_video(place(name), range(12))
    place("list.json").write_text(json.dumps(["videos/run/a.mp4"]))

    jpeg = (root / "imgs/p0.jpg").read_bytes()
    for number in range(128):
        _write_tar(place(f"old/train-{number:03}.tar"), "w", number, jpeg)
    _write_tar(place("old/packed.tar.gz"), "w:gz", 0, jpeg)
    _write_records(place("records/a.tfrecord"), jpeg)
    _write_lists(root)
    _write_objects(root, jpeg)
    shutil.copytree(root / "photos", root / "kaggle-files/train")
    shutil.make_archive(root / "kaggle", "zip", root / "kaggle-files")
    shutil.make_archive(root / "images", "gztar", root / "images")


def _write_objects(root, jpeg):
    images = [image(number, f"p{number}.jpg", height=24, width=32) for number in range(2)]
    coco(root / "instances_train.json", images, [annotation(0, segmentation=[[2, 4, 12, 4, 12, 10]])])
    objects = {"bbox": [[2, 4, 10, 6]], "category": [0], "area": [60]}
    pq.write_table(pa.table({"image": [jpeg], "objects": [objects]}), root / "objects.parquet")
    for name, content in {
        "VOC2012/JPEGImages/a.jpg": jpeg,
        "VOC2012/Annotations/a.xml": voc_page(voc_object("cat"), size=(24, 32)),
        "data.yaml": "train: yolo/images\nnames: [cat]\n",
        "yolo/images/a.jpg": jpeg,
        "yolo/labels/a.txt": "0 0.5 0.5 0.2 0.2\n",
    }.items():
        write(root / name, content)


def _write_lists(root):
    shutil.copytree(root / "videos", root / "UCF-101")
    shutil.copytree(root / "photos", root / "birds")
    for name, text in {
        "train.txt": "p0.jpg 3\np1.jpg 0\n",
        "testlist01.txt": "run/a.mp4\nwalk/b.mp4\n",
        "images.txt": "1 cat/p0.jpg\n2 dog/p1.jpg\n",
        "train_test_split.txt": "1 0\n2 1\n",
        "mnist.csv": f"label,{','.join(f'pixel{number}' for number in range(784))}\n5{',0' * 784}\n",
        "fer2013.csv": f"emotion,pixels,Usage\n0,{'70 ' * 48 * 48},Training\n",
    }.items():
        (root / name).write_text(text)


def _write_tar(path, mode, number, jpeg):
    with tarfile.open(path, mode) as archive:
        for suffix, data in {"jpg": jpeg, "cls": b"%d" % (number % 2)}.items():
            member = tarfile.TarInfo(f"{number}.{suffix}")
            member.size = len(data)
            archive.addfile(member, BytesIO(data))


def _write_records(path, jpeg):
    import tensorflow as tf

    with tf.io.TFRecordWriter(str(path)) as writer:
        for label in range(2):
            example = tf.train.Example()
            example.features.feature["image/encoded"].bytes_list.value.append(jpeg)
            example.features.feature["label"].int64_list.value.append(label)
            writer.write(example.SerializeToString())
