import io
import json
import textwrap

import numpy as np
import pytest
from PIL import Image

import shardkit
from shardkit.sources.samples import ImageFile, Video
from tests.cli.running import run
from tests.write.folders import convert, cut_short, pixels_of, write_images


def test_info_shows_the_dataset_and_its_splits(tmp_path):
    source = write_images(tmp_path / "photos", range(12), classes=("[cat]", "dog"))
    cut_short(source / "dog" / "5.png")
    options = {"resize": "4x6", "normalize": "0.5:0.25", "split": "val=0.5,train=0.5", "shards": 2, "on_error": "skip"}
    convert(source, tmp_path / "out", **options)
    text = run("info", tmp_path / "out").out
    assert text.startswith(f"{tmp_path / 'out' / 'train'}: ") and f"{tmp_path / 'out' / 'val'}: " in text
    for words in ("2 tar shards", "float16 (4, 6, 3)", "0 [cat], 1 dog", "Skipped (1)", "dog/5.png", "Statistics of"):
        assert words in text
    assert "--shards 2 --split val=0.5,train=0.5 --resize 4x6 --normalize 0.5:0.25" in text
    splits = run("info", tmp_path / "out", "--json").json()["splits"]
    assert sum(split["samples"] for split in splits.values()) == 11
    assert run("info", tmp_path / "out" / "val", "--json").json() == splits["val"]


def test_the_recipe_quotes_values_and_shows_the_start_of_long_ones(tmp_path):
    source = write_images(tmp_path / "photos", range(2), classes=("sea lion", "dog"))
    convert(source, tmp_path / "two", classes="sea lion,dog")
    assert "Recipe: --classes 'sea lion,dog'\n" in run("info", tmp_path / "two").out
    convert(source, tmp_path / "many", classes=["dog", *(f"class{n}" for n in range(99)), "sea lion"])
    assert "Recipe: --classes dog,class0,class1," in run("info", tmp_path / "many").out


def test_info_explains_what_is_not_a_dataset(tmp_path):
    outcome = run("info", tmp_path / "absent")
    assert outcome.status == 1 and "no dataset here" in outcome.err


class Clip(Video):
    path = "clip.mp4"

    def expected_frames(self):
        return 3

    def frames(self):
        return ((float(frame), pixels_of(frame)) for frame in range(3))


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return ImageFile("a.png", file.getvalue())


def sample_of(number, encode):
    sample = {
        "image": png(pixels_of(number, (8, 10 + number))),
        "mask": png(pixels_of(number, (8, 10 + number))[..., 0] % 3),
        "label": number % 2,
        "Depth.mm": np.full((2, 200 + number), number, np.uint32),
        "score": number / 3,
        "it's": f"né {number}",
        "meta": {"n": [number]},
        "blob": bytes([number]),
        "rare": np.arange(300, dtype=np.float16) if number == 0 else None,
    }
    return sample if encode == "original" else {**sample, "video": Clip()}


@pytest.mark.parametrize("encode", ["raw", "png", "jpeg", "original", "zstd"])
@pytest.mark.parametrize("container", ["tar", "tfrecord"])
def test_the_printed_code_reads_every_field(tmp_path, container, encode):
    out, source = tmp_path / "it's out", [sample_of(number, encode) for number in range(4)]
    images = "image" if encode == "original" else "image,video"
    options = {"format": container, "encode": encode, "image": images, "shuffle": False, "backend": "sequential"}
    options |= {"encode": "raw", "compress": "zstd"} if encode == "zstd" else {}
    convert(source[:3], out, **options)
    convert(source, out, append=True, shards=2, **options)
    code = textwrap.dedent(run("info", out).out.split("without shardkit:\n")[1])
    assert "import shardkit" not in code and "from shardkit" not in code
    exec(code, names := {})
    read = list(names["dataset"] if container == "tar" else names["dataset"].as_numpy_iterator())
    dataset = shardkit.open(out)
    assert len(read) == len(dataset) == 4
    for position, theirs in enumerate(read):
        for name, value in dataset[position].items():
            field, found = dataset.fields[name], theirs[name]
            if value is None:
                assert found is None or not len(found)
            elif field.encoding == "original":
                assert found == source[position][name].data
            elif field.kind in ("array", "number"):
                assert np.shape(found) == np.shape(value)
                np.testing.assert_allclose(np.array(found, float), value, atol=2 if field.encoding == "jpeg" else 0)
            elif container == "tfrecord" and field.kind != "bytes":
                assert (json.loads(found) if field.kind == "json" else found.decode()) == value
            else:
                assert found == value
