"""Each command of the manual's page of datasets, run on a miniature of the publisher's layout.

Every image is filled with one number, by which a sample shows which file it came from.
"""

import io
import json
import re
import shlex
import tarfile
import zipfile
from pathlib import Path

import nibabel
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tifffile
import xarray
from PIL import Image

import shardkit
from tests.cli.running import run
from tests.sources import annotating
from tests.videos import write_video

PAGE = (Path(__file__).parents[2] / "docs/datasets.md").read_text()
SECTIONS = dict(section.split("\n", 1) for section in PAGE.split("\n## ")[1:])
CHECKS = {}


def miniature(title):
    """Registers a function that writes the download, calls `convert`, and checks the result."""
    return lambda check: CHECKS.setdefault(title, check)


@pytest.mark.parametrize("title", SECTIONS)
def test_the_command_of_the_page(title, tmp_path, monkeypatch):
    def convert():
        (code,) = re.findall(r"```sh\n(.*?)```", SECTIONS[title], re.DOTALL)
        for line in code.replace("\\\n", " ").splitlines():
            program, *words = shlex.split(line)
            outcome = run(*words, "--workers", 1)
            assert (program, outcome.status) == ("shardkit", 0), outcome.err

    monkeypatch.chdir(tmp_path)
    CHECKS[title](convert)


def test_the_page_has_every_dataset():
    assert list(SECTIONS) == list(CHECKS)


def picture(number, form="JPEG"):
    Image.new("L", (8, 8), number).save(data := io.BytesIO(), form)
    return data.getvalue()


def as_bytes(content):
    return content.encode() if isinstance(content, str) else content


def write(contents):
    for name, content in contents.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(as_bytes(content))


def zipped(contents):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in contents.items():
            archive.writestr(name, content)
    return data.getvalue()


def tarred(contents):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        for name, content in contents.items():
            member = tarfile.TarInfo(name)
            member.size = len(as_bytes(content))
            archive.addfile(member, io.BytesIO(as_bytes(content)))
    return data.getvalue()


def parquet(columns, features=None):
    table = pa.table(columns)
    if features:
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    pq.write_table(table, data := io.BytesIO())
    return data.getvalue()


def found(split, field="label", key="image"):
    """For the number in each sample's image, its class name or another field; a flat array gives its one number."""
    dataset, result = shardkit.open(f"out/{split}"), {}
    for sample in map(dataset.__getitem__, range(len(dataset))):
        value = sample.get(field)
        if field == "label" and dataset.classes and value is not None:
            value = dataset.classes[value]
        elif isinstance(value, np.ndarray):
            value = value.tolist() if value.ndim < 2 else np.unique(value).item()
        result[len(sample[key]) if key == "video" else np.unique(sample[key]).item()] = value
    return result


def classes(*splits):
    (names,) = {tuple(shardkit.open(f"out/{split}").classes) for split in splits}
    return list(names)


@miniature("ImageNet")
def imagenet(convert):
    numbers = {"n01443537": (30,), "n01440764": (10, 20)}
    train = {f"{wnid}.tar": tarred({f"{wnid}_{n}.JPEG": picture(n) for n in numbers[wnid]}) for wnid in numbers}
    write(
        {
            "ILSVRC2012_img_train.tar": tarred(train),
            "ILSVRC2012_img_val.tar": tarred({f"ILSVRC2012_val_{n:08}.JPEG": picture(40 + n) for n in (1, 2)}),
            "LOC_val_solution.csv": "ImageId,PredictionString\nILSVRC2012_val_00000002,n01440764 85 1 499 272 \n"
            "ILSVRC2012_val_00000001,n01443537 1 2 3 4 n01443537 5 6 7 8 \n",
        }
    )
    convert()
    assert found("train") == {10: "n01440764", 20: "n01440764", 30: "n01443537"}
    assert found("val") == {41: "n01443537", 42: "n01440764"}
    assert classes("train", "val") == sorted(numbers)


@miniature("Tiny ImageNet")
def tiny_imagenet(convert):
    contents = {"wnids.txt": "n02\nn01\n", "words.txt": "n01\tfish\n", "test/images/test_0.JPEG": picture(0)}
    for n in (1, 2):
        contents[f"train/n0{n}/images/n0{n}_0.JPEG"] = picture(n)
        contents[f"train/n0{n}/n0{n}_boxes.txt"] = f"n0{n}_0.JPEG\t0\t1\t2\t3\n"
        contents[f"val/images/val_{n}.JPEG"] = picture(10 * n)
    contents["val/val_annotations.txt"] = "val_1.JPEG\tn02\t0\t32\t44\t62\nval_2.JPEG\tn01\t52\t55\t57\t59\n"
    write({"tiny-imagenet-200.zip": zipped({f"tiny-imagenet-200/{name}": data for name, data in contents.items()})})
    convert()
    assert (found("train"), found("val")) == ({1: "n01", 2: "n02"}, {10: "n02", 20: "n01"})
    assert classes("train", "val") == ["n01", "n02"]


@miniature("MNIST as CSV")
def mnist(convert):
    header = ",".join(f"pixel{number}" for number in range(784))
    tables = {
        "train.csv": f"label,{header}\n5{',10' * 784}\n0{',20' * 784}\n",
        "test.csv": f"{header}\n30{',30' * 783}\n",
        "sample_submission.csv": "ImageId,Label\n1,0\n",
    }
    write({"digit-recognizer.zip": zipped(tables)})
    convert()
    assert (found("train"), found("test")) == ({10: 5, 20: 0}, {30: None})
    assert shardkit.open("out/train")[0]["image"].shape[:2] == (28, 28)


@miniature("MedMNIST")
def medmnist(convert):
    splits, arrays = {"train": {1: 8, 2: 0, 3: 4}, "val": {4: 2}, "test": {5: 1, 6: 7}}, {}
    for split, labels in splits.items():
        arrays[f"{split}_images"] = np.stack([np.full((28, 28, 3), number, np.uint8) for number in labels])
        arrays[f"{split}_labels"] = np.array(list(labels.values()), np.uint8)[:, None]
    np.savez_compressed("pathmnist.npz", **arrays)
    convert()
    assert {split: found(split) for split in splits} == splits


@miniature("CelebA")
def celeba(convert):
    rows = {1: [-1, 1, 1], 2: [1, -1, -1], 3: [1, 1, -1], 4: [-1, -1, 1]}
    lines = [f"{n:06}.jpg " + " ".join(f"{value:2}" for value in row) for n, row in rows.items()]
    write(
        {
            "img_align_celeba.zip": zipped({f"img_align_celeba/{n:06}.jpg": picture(n) for n in rows}),
            "list_attr_celeba.txt": "\r\n".join(["4", "5_o_Clock_Shadow Bald Young ", *lines, ""]),
            "list_eval_partition.txt": "000001.jpg 0\r\n000002.jpg 0\r\n000003.jpg 1\r\n000004.jpg 2\r\n",
        }
    )
    convert()
    assert (found("train"), found("val"), found("test")) == ({1: rows[1], 2: rows[2]}, {3: rows[3]}, {4: rows[4]})


@miniature("CUB-200")
def cub(convert):
    birds = ["001.Black_footed_Albatross", "002.Laysan_Albatross"]
    paths = {n: f"{birds[n > 2]}/{birds[n > 2][4:]}_000{n}_79.jpg" for n in range(1, 5)}
    write({f"CUB_200_2011/images/{path}": picture(n) for n, path in paths.items()})
    write(
        {
            "CUB_200_2011/images.txt": "".join(f"{n} {path}\n" for n, path in paths.items()),
            "CUB_200_2011/train_test_split.txt": "1 0\n2 1\n3 1\n4 0\n",
        }
    )
    convert()
    assert (found("train"), found("test")) == ({2: birds[0], 3: birds[1]}, {1: birds[0], 4: birds[1]})
    assert classes("train", "test") == birds


@miniature("Cityscapes")
def cityscapes(convert):
    images, masks = {"README": "", "license.txt": ""}, {"README": "", "license.txt": ""}
    for n, (split, city) in enumerate([("train", "aachen"), ("train", "bochum"), ("val", "lindau"), ("test", "bonn")]):
        base = f"{split}/{city}/{city}_000000_000019"
        images[f"leftImg8bit/{base}_leftImg8bit.png"] = picture(n, "PNG")
        masks[f"gtFine/{base}_gtFine_polygons.json"] = "{}"
        for start, kind in {10: "labelIds", 20: "color", 30: "instanceIds"}.items():
            masks[f"gtFine/{base}_gtFine_{kind}.png"] = picture(start + n, "PNG")
    write({"leftImg8bit_trainvaltest.zip": zipped(images), "gtFine_trainvaltest.zip": zipped(masks)})
    convert()
    assert [found(split, "mask") for split in ("train", "val", "test")] == [{0: 10, 1: 11}, {2: 12}, {3: 13}]
    assert (found("train", "city"), found("val")) == ({0: "aachen", 1: "bochum"}, {2: None})


@miniature("ADE20K")
def ade20k(convert):
    contents = {"objectInfo150.txt": "Idx\tName\n", "sceneCategories.txt": "ADE_train_00000001 airport_terminal\n"}
    for n, name in enumerate(
        ["training/ADE_train_00000001", "training/ADE_train_00000002", "validation/ADE_val_00000001"]
    ):
        contents |= {f"images/{name}.jpg": picture(n), f"annotations/{name}.png": picture(148 + n, "PNG")}
    write(
        {"ADEChallengeData2016.zip": zipped({f"ADEChallengeData2016/{name}": data for name, data in contents.items()})}
    )
    convert()
    assert (found("training", "mask"), found("validation", "mask")) == ({0: 148, 1: 149}, {2: 150})


def write_clips(lengths):
    for name, frames in lengths.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        write_video(Path(name), range(frames), codec="mpeg4" if name.endswith(".avi") else "libx264")


@miniature("COCO")
def coco(convert):
    for number, split in enumerate(("train", "val"), 1):
        name, outline = f"{number:012}.jpg", [[2, 2, 6, 2, 6, 4, 2, 4]]
        images = [annotating.image(number, name, height=8, width=8)]
        annotations = [annotating.annotation(number, 90, [2, 2, 4, 2], segmentation=outline)]
        annotating.coco(Path(f"annotations/instances_{split}2017.json"), images, annotations)
        write({f"{split}2017.zip": zipped({f"{split}2017/{name}": picture(number)})})
    convert()
    for number, split in enumerate(("train", "val"), 1):
        dataset = shardkit.open(f"out/{split}")
        assert annotating.objects(dataset) == {f"{number:012}.jpg": [("brush", 2, 2, 6, 4)]}
        assert (dataset[0]["image"].max(), dataset[0]["instances"].sum()) == (number, 8)


@miniature("Pascal VOC")
def voc(convert):
    members = {"ImageSets/Main/train.txt": "2008_000001\n", "ImageSets/Main/val.txt": "2008_000002\n"}
    for number, name in enumerate(("tvmonitor", "cat"), 1):
        page = annotating.voc_page(annotating.voc_object(name, (1, 2, 8, 4)), size=(8, 8))
        members |= {f"Annotations/2008_{number:06}.xml": page, f"JPEGImages/2008_{number:06}.jpg": picture(number)}
    write({"VOCtrainval_11-May-2012.tar": tarred({f"VOCdevkit/VOC2012/{k}": data for k, data in members.items()})})
    convert()
    assert list(annotating.objects(shardkit.open("out/val")).values()) == [[("cat", 0, 1, 8, 4)]]
    assert classes("train", "val") == ["cat", "tvmonitor"]


@miniature("Kinetics")
def kinetics(convert):
    header = "label,youtube_id,time_start,time_end,split,is_cc\n"
    write_clips(
        {
            "k400/train/-3B32lodo2M_000059_000069.mp4": 2,
            "k400/train/_db_JuKJQNs_000040_000050.mp4": 3,
            "k400/val/0wR5jVB-WPk_000417_000427.mp4": 4,
        }
    )
    write(
        {
            "k400/train/cutshort000_000000_000010.mp4": b"\0\0\0\x20ftypisom",
            "k400/annotations/train.csv": f'{header}"air drumming",_db_JuKJQNs,40,50,train,0\n'
            "abseiling,-3B32lodo2M,59,69,train,0\n"
            "abseiling,deleted0000,1,11,train,0\nabseiling,cutshort000,0,10,train,0\n",
            "k400/annotations/val.csv": f'{header}"air drumming",0wR5jVB-WPk,417,427,val,0\n',
        }
    )
    convert()
    assert (found("train", key="video"), found("val", key="video")) == (
        {2: "abseiling", 3: "air drumming"},
        {4: "air drumming"},
    )
    assert classes("train", "val") == ["abseiling", "air drumming"]


@miniature("UCF101")
def ucf101(convert):
    names = [f"{action}/v_{action}_g0{group}_c01.avi" for action in ("Archery", "YoYo") for group in (1, 8)]
    write_clips({f"UCF-101/{name}": 2 + number for number, name in enumerate(names)})
    write(
        {
            "ucfTrainTestlist/trainlist01.txt": f"{names[1]} 3\r\n{names[3]} 101\r\n",
            "ucfTrainTestlist/testlist01.txt": f"{names[0]}\r\n{names[2]}\r\n",
        }
    )
    convert()
    assert (found("train", key="video"), found("test", key="video")) == (
        {3: "Archery", 5: "YoYo"},
        {2: "Archery", 4: "YoYo"},
    )


@miniature("BraTS")
def brats(convert):
    starts = {"t1n": 10, "t1c": 20, "t2w": 30, "t2f": 40, "seg": 1}
    for n in range(2):
        folder = Path(f"brats/BraTS-GLI-0000{n}-000")
        folder.mkdir(parents=True)
        for kind, start in starts.items():
            scan = nibabel.Nifti1Image(np.full((6, 6, 5), start + n, np.float32), np.diag([-1.0, -1, 1, 1]))
            nibabel.save(scan, folder / f"{folder.name}-{kind}.nii.gz")
    convert()
    for field, start in {"t1c": 20, "t2w": 30, "t2f": 40, "mask": 1}.items():
        assert found("", field, "t1n") == {10: start, 11: start + 1}
    assert shardkit.open("out")[0]["mask"].dtype.kind in "iu"


@miniature("EuroSAT")
def eurosat(convert):
    labels, rgb, bands = {n: ("AnnualCrop", "Forest")[n % 2] for n in range(10)}, {}, {}
    for n, name in labels.items():
        tifffile.imwrite(
            data := io.BytesIO(), np.full((8, 8, 13), n, np.uint16), photometric="minisblack", planarconfig="contig"
        )
        rgb[f"EuroSAT_RGB/{name}/{name}_{n}.jpg"] = picture(n)
        bands[f"EuroSAT_MS/{name}/{name}_{n}.tif"] = data.getvalue()
    write({"EuroSAT_RGB.zip": zipped(rgb), "EuroSAT_MS.zip": zipped(bands)})
    convert()
    assert (found("rgb/train") | found("rgb/val"), len(found("rgb/val"))) == (labels, 2)
    assert (found("bands/train"), found("bands/val")) == (found("rgb/train"), found("rgb/val"))
    image = shardkit.open("out/bands/val")[0]["image"]
    assert (image.shape, image.dtype) == ((8, 8, 13), np.uint16)


@miniature("ERA5")
def era5(convert):
    kelvin = np.linspace(250, 310, 3 * 5 * 6).reshape(3, 5, 6)
    hours = np.arange("2020-01-01T00", "2020-01-01T03", dtype="datetime64[h]").astype("datetime64[ns]")
    coordinates = {"valid_time": hours, "latitude": np.linspace(90, 89, 5), "longitude": np.arange(6) / 4, "number": 0}
    packing = {"dtype": "int16", "scale_factor": 0.001, "add_offset": 280.0, "_FillValue": -32767}
    data = xarray.Dataset({"t2m": (("valid_time", "latitude", "longitude"), kelvin)}, coordinates)
    data.to_netcdf("era5.nc", encoding={"t2m": packing})
    (data - 250).rename(t2m="tp").to_netcdf("accum.nc")
    kinds = {"instant": "era5.nc", "accum": "accum.nc"}
    write(
        {
            "era5.zip": zipped(
                {f"data_stream-oper_stepType-{k}.nc": Path(name).read_bytes() for k, name in kinds.items()}
            )
        }
    )
    convert()
    for out, field, expected in (("one", "t2m", kelvin), ("both", "t2m", kelvin), ("both", "tp", kelvin - 250)):
        dataset = shardkit.open(f"out/{out}")
        steps = sorted(map(dataset.__getitem__, range(len(dataset))), key=lambda step: step["valid_time"])
        np.testing.assert_allclose([step[field].reshape(5, 6) for step in steps], expected, atol=0.001)


@miniature("img2dataset")
def img2dataset(convert):
    for shard in range(2):
        members = {}
        for n in (2 * shard, 2 * shard + 1):
            key = f"{shard:05}{n:04}"
            members |= {f"{key}.jpg": picture(n), f"{key}.txt": f"caption {n}", f"{key}.json": json.dumps({"n": n})}
        write({f"files/{shard:05}/{name}": data for name, data in members.items()})
        write({f"webdataset/{shard:05}.tar": tarred(members)})
        for folder in ("files", "webdataset"):
            write({f"{folder}/{shard:05}.parquet": parquet({"key": ["0"]}), f"{folder}/{shard:05}_stats.json": "{}"})
    convert()
    for form in ("files", "webdataset"):
        assert found(form, "caption") == {n: f"caption {n}" for n in range(4)}
        assert found(form, "meta") == {n: {"n": n} for n in range(4)}
        assert set(shardkit.open(f"out/{form}").fields) == {"image", "caption", "meta"}


@miniature("Hugging Face Parquet")
def hugging_face(convert):
    features = {"img": {"_type": "Image"}, "label": {"names": ["truck", "bird", "cat"], "_type": "ClassLabel"}}
    parts = {"train-00000-of-00002": {1: 2}, "train-00001-of-00002": {2: 0}, "test-00000-of-00001": {3: 1}}
    for name, labels in parts.items():
        columns = {"img": [{"bytes": picture(n, "PNG"), "path": None} for n in labels], "label": list(labels.values())}
        write({f"cifar10/plain_text/{name}.parquet": parquet(columns, features)})
    convert()
    assert (found("train"), found("test")) == ({1: "cat", 2: "truck"}, {3: "bird"})
    assert classes("train", "test") == ["truck", "bird", "cat"]
