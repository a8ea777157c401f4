"""Small COCO, VOC and YOLO datasets, and reading back what they convert to."""

import json
import re
import shlex

import numpy as np
import pytest

import shardkit
from tests.cli.running import run
from tests.sources.making import save_image

HEIGHT, WIDTH = 20, 40
CATEGORIES = [{"id": 18, "name": "dog"}, {"id": 3, "name": "car"}, {"id": 90, "name": "brush"}]


def picture(path, level=0, size=(HEIGHT, WIDTH)):
    save_image(path, np.full((*size, 3), level, np.uint8))


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def image(number, name=None, **more):
    return {"id": number, "file_name": name or f"{number}.png", "height": HEIGHT, "width": WIDTH, **more}


def annotation(image_id, category_id=18, bbox=(2, 4, 10, 6), **more):
    return {"image_id": image_id, "category_id": category_id, "bbox": bbox, **more}


def coco(path, images, annotations, categories=CATEGORIES, folder=None):
    """Write a COCO file, and into `folder` its images, each filled with its id."""
    for one in images if folder else ():
        picture(folder / one["file_name"], one["id"], (one["height"], one["width"]))
    numbered = [{"id": number, **one} for number, one in enumerate(annotations, 1)]
    return write(path, json.dumps({"info": {}, "images": images, "annotations": numbered, "categories": categories}))


def voc_object(name, corners=(3, 5, 12, 10), inner=""):
    box = "".join(f"<{tag}>{n}</{tag}>" for tag, n in zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True))
    return f"<object>\n<name>{name}</name>\n{inner}<bndbox>{box}</bndbox>\n</object>\n"


def voc_page(*objects, filename="", size=(HEIGHT, WIDTH)):
    sides = f"<size><width>{size[1]}</width><height>{size[0]}</height></size>"
    return f"<annotation>\n<filename>{filename}</filename>\n{sides}\n{''.join(objects)}</annotation>\n"


def converted(source, out, split="", **options):
    shardkit.convert(source, out, **{"workers": 1, "progress": False, **options})
    return shardkit.open(out / split)


def objects(dataset, labels="box_labels", boxes="boxes"):
    """For each sample's name, the class name and corners of its objects."""
    return {
        name: [(dataset.classes[label], *box.round(3).tolist()) for label, box in zip(s[labels], s[boxes], strict=True)]
        for name, s in zip(dataset.names, dataset, strict=True)
    }


def refusal(source, out, **options):
    with pytest.raises(shardkit.ShardkitError) as caught:
        converted(source, out, **options)
    return str(caught.value)


def said(*words):
    """What a conversion prints beside its result."""
    return run("convert", *words, "--workers", 1).err


def follow(message, flag):
    """Run the command that a message suggests, which is the one with this word in it."""
    command = next(text for text in re.findall(r"`(shardkit .*?)`", " ".join(message.split())) if flag in text)
    outcome = run(*shlex.split(command)[1:])
    assert outcome.status == 0, outcome.err
