"""`Writer`, and iterables as sources: what is stored, and what is refused."""

import threading

import numpy as np
import pytest
from PIL import Image

import shardkit
from shardkit import DataError, UsageError
from shardkit.tools.index import rebuild_indexes
from tests.write.folders import contents, convert, pixels_of


def made(count, size=(8, 10), start=0):
    return [{"image": pixels_of(number, size), "label": number % 3} for number in range(start, start + count)]


def write(samples, out, **options):
    with shardkit.Writer(out, **{"workers": 1, **options}) as writer:
        for sample in samples:
            writer.add(sample)
    return writer.result


def assert_same(out, expected):
    found, expected = shardkit.open(out), shardkit.open(expected)
    assert (found.fields, found.classes, list(found.names)) == (expected.fields, expected.classes, list(expected.names))
    np.testing.assert_equal([dict(sample) for sample in found], [dict(sample) for sample in expected])


def varied(count):
    for number in range(count):
        image = Image.fromarray(pixels_of(number, (12 + number % 5, 14)))
        yield {
            "image": image.convert("P") if number == 20 else image,
            "mask": np.full(image.size[::-1], number, np.uint8),
            "boxes": np.tile(np.float32([1, 2, 6, 9]), (number // 18, 1)),
            "label": ["dog", "cat", "ant"][number * 3 // count],
            "about": {"number": number, "tags": ["a"] * number},
        }


@pytest.mark.parametrize(
    "options",
    [
        {"resize": (8, 8), "encode": "jpeg", "format": "tfrecord"},
        {"resize": 10, "crop": 8, "normalize": "auto", "shards": 3},
        {"normalize": "auto", "dtype": "uint8", "transform": lambda s: s if s["label"] == 0 else None},
        {"classes": ["dog", "cat", "ant", "eel"], "shards": 40, "encode": "original"},
        {"fields": "picture=image,kind=label", "label": "kind", "shard_size": "10kB"},
    ],
)
def test_a_stream_gives_the_samples_that_a_list_gives(tmp_path, options):
    options = options if "fields" in options else {**options, "boxes": "boxes"}
    expected = convert(list(varied(24)), tmp_path / "list", **options)
    result = convert(varied(24), tmp_path / "stream", **options)
    assert_same(tmp_path / "stream", tmp_path / "list")
    assert result.left_out == expected.left_out
    assert result.datasets[0].shards == options.get("shards", result.datasets[0].shards)


@pytest.mark.parametrize("options", [{}, {"format": "tfrecord", "image": "image"}, {"encode": "png"}, {"shards": 3}])
def test_the_bytes_do_not_depend_on_the_workers(tmp_path, options):
    options, samples = {"shard_size": None if "shards" in options else "200kB", **options}, made(300, (16, 16))
    for workers in (1, 3):
        [dataset] = write(samples, tmp_path / str(workers), workers=workers, **options).datasets
    before = contents(tmp_path / "3")
    assert before == contents(tmp_path / "1")
    assert dataset.shards > 1
    assert "shards" in options or max(map(len, before.values())) <= 210_000
    np.testing.assert_equal([dict(sample) for sample in shardkit.open(tmp_path / "3")], samples)
    rebuild_indexes(tmp_path / "3", workers=1)
    assert contents(tmp_path / "3") == before


def test_the_caller_may_reuse_every_value(tmp_path):
    array, picture, data, numbers = np.zeros(4), Image.new("RGB", (6, 6)), bytearray(2), [0]
    sample = {"array": array[::2], "image": picture, "data": data, "nested": {"a": [numbers, array]}}
    with shardkit.Writer(tmp_path, workers=2) as writer:
        for number in range(40):
            array[:], data[0], numbers[0] = number, number, number
            picture.paste((number,) * 3, (0, 0, 6, 6))
            writer.add(sample)
    for number, stored in enumerate(shardkit.open(tmp_path)):
        assert stored["array"][0] == stored["image"][0, 0, 0] == stored["data"][0] == number
        assert stored["nested"] == {"a": [[number], [number] * 4]}


@pytest.mark.parametrize("at", [2, 20])
@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("image", np.zeros((8, 10, 3), np.float32)),
        ("image", np.zeros((8, 10), np.uint8)),
        ("image", [1, 2]),
        ("image", object()),
        ("label", "cat"),
        ("label", np.zeros(3)),
    ],
)
def test_a_wrong_type_fails_its_own_add_and_is_listed_if_the_caller_goes_on(tmp_path, at, field, value):
    with shardkit.Writer(tmp_path, workers=2) as writer:
        for number, sample in enumerate(made(24)):
            if number != at:
                writer.add(sample)
                continue
            with pytest.raises(DataError, match=rf"sample {at} \(odd\): field '{field}'"):
                writer.add({**sample, field: value}, name="odd")
    assert [(entry["row"], entry["name"]) for entry in writer.result.skipped] == [(at, "odd")]
    assert any("1 skipped" in notice for notice in writer.result.notices)
    assert shardkit.open(tmp_path).rows.tolist() == [row for row in range(24) if row != at]


@pytest.mark.parametrize("options", [{}, {"encode": "png"}, {"transform": dict}, {"normalize": "auto"}])
@pytest.mark.parametrize("at", [0, 3, 20])
def test_an_odd_shape_is_named_and_the_advice_keeps_it(tmp_path, at, options):
    samples = made(24)
    samples[at]["image"] = pixels_of(0, (8, 11))
    with pytest.raises(DataError, match=rf"sample {at}: field 'image'.*\(8, 11, 3\).*varying=\['image'\]"):
        write(samples, tmp_path / "out", **options)
    assert not contents(tmp_path)
    write(samples, tmp_path / "out", varying=["image"], **options)
    assert shardkit.open(tmp_path / "out")[at]["image"].shape == (8, 11, 3)
    assert [entry["row"] for entry in write(samples, tmp_path / "less", on_error="skip", **options).skipped] == [at]


def test_only_the_axes_that_vary_at_first_may_vary_later(tmp_path):
    with shardkit.Writer(tmp_path) as writer:
        for number in range(20):
            writer.add({"pairs": np.zeros((number, 2))})
        with pytest.raises(DataError, match=r"sample 20: field 'pairs'.*\(\?, 2\)"):
            writer.add({"pairs": np.zeros((3, 3))})
    assert any("The shape of 'pairs' varies" in notice for notice in writer.result.notices)


def test_fields_that_varying_does_not_name_have_the_first_sample_s_shape(tmp_path):
    with pytest.raises(DataError, match="sample 1: field 'b'"), shardkit.Writer(tmp_path, varying="a") as writer:
        writer.add({"a": np.zeros(1), "b": np.zeros(1)})
        writer.add({"a": np.zeros(2), "b": np.zeros(2)})
    with pytest.raises(UsageError, match="varying= names 'c'"):
        write(made(1), tmp_path, varying=["c"])


def test_an_append_continues_the_rows_classes_constants_and_shapes(tmp_path):
    def samples(names, size=(8, 10)):
        return [{"image": pixels_of(0, size).transpose(2, 0, 1), "label": name} for name in names]

    write(samples("ba"), tmp_path, normalize="auto", append=True)
    assert write(samples("cb"), tmp_path, append=True).status == "appended"
    dataset = shardkit.open(tmp_path)
    assert [dataset.classes[label] for label in dataset.column("label")] == list("bacb")
    assert (list(dataset.classes), list(dataset.names)) == (list("abc"), list("0123"))
    np.testing.assert_array_equal(dataset[3]["image"], dataset[0]["image"])
    before = contents(tmp_path)
    assert write([], tmp_path, append=True).status == "unchanged"
    with pytest.raises(DataError, match="sample 0: field 'image'"):
        write(samples("a", (9, 10)), tmp_path, append=True)
    assert contents(tmp_path) == before


def test_like_gives_constants_and_ids_also_to_an_empty_stream(tmp_path):
    samples = [{"image": pixels_of(number), "label": name} for number, name in enumerate("abc")]
    write(samples, tmp_path / "train", normalize="auto", format="tfrecord")
    write(samples[2:], tmp_path / "val", like=tmp_path / "train")
    write([], tmp_path / "none", like=tmp_path / "train")
    whole = shardkit.concat([tmp_path / name for name in ("train", "none", "val")])
    np.testing.assert_equal(dict(whole[3]), dict(whole[2]))
    with pytest.raises(DataError, match="sample 0: field 'label': 'd' is neither"):
        write([{**samples[0], "label": "d"}], tmp_path / "test", like=tmp_path / "train")


def test_a_stream_is_never_taken_for_done(tmp_path):
    convert(iter(made(3)), tmp_path)
    with pytest.raises(DataError, match=r"overwrite=True.*append=True"):
        convert(iter(made(3)), tmp_path)
    with pytest.raises(DataError, match="a finished dataset is here"):
        convert(made(3), tmp_path, resume=True)
    assert convert(iter(made(3)), tmp_path, append=True).samples == 6
    assert convert(iter(made(2)), tmp_path, overwrite=True).samples == 2
    assert sorted(contents(tmp_path)) == ["index-v3.bin", "manifest.json", "shard-00000-v3.tar"]


@pytest.mark.parametrize(
    "option", [{"split": "a=0.5,b=0.5"}, {"resume": True}, {"dry_run": True}, {"backend": "dask"}, {"fps": 2}]
)
def test_options_that_need_a_whole_source_are_refused(tmp_path, option):
    with pytest.raises(UsageError, match=f"{next(iter(option))}= cannot apply to a stream"):
        convert(iter(made(3)), tmp_path / "out", **option)


@pytest.mark.parametrize("normalize", [None, "auto"])
def test_a_stream_that_gives_nothing_writes_nothing(tmp_path, normalize):
    with pytest.raises(DataError, match="no sample was given"):
        write([], tmp_path / "out", normalize=normalize)
    with pytest.raises(UsageError, match="returned None for every sample"):
        write(made(20), tmp_path / "out", normalize=normalize, transform=lambda sample: None)
    assert not contents(tmp_path)


def test_a_transform_sees_names_and_may_leave_out_the_first_samples(tmp_path):
    with shardkit.Writer(
        tmp_path, transform=lambda s: {"seen": s.name} if s.row >= 30 and s.row % 2 else None
    ) as writer:
        for number, sample in enumerate(made(80)):
            writer.add(sample, f"n{number}")
    assert list(shardkit.open(tmp_path).column("seen")) == [f"n{number}" for number in range(31, 80, 2)]
    assert writer.result.left_out == 55


def test_repeated_names_and_lacking_fields_get_notices(tmp_path):
    with shardkit.Writer(tmp_path) as writer:
        for name, sample in zip("aba", [{"x": 1, "y": 2}, {"x": 1}, {"x": 1}], strict=True):
            writer.add(sample, name)
    assert [
        "lack fields that others have: y" in writer.result.notices[0],
        "such as 'a'" in writer.result.notices[1],
    ] == [True] * 2


def test_several_threads_may_add(tmp_path):
    def add(first):
        for number in range(first, 400, 4):
            writer.add({"x": np.full(3, number)}, str(number))

    with shardkit.Writer(tmp_path, workers=2, shard_size="100kB") as writer:
        threads = [threading.Thread(target=add, args=(first,)) for first in range(4)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    dataset = shardkit.open(tmp_path)
    assert [sample["x"][0] for sample in dataset] == list(map(int, dataset.names))
    assert sorted(map(int, dataset.names)) == list(range(400))


def test_a_url_gets_the_bytes_of_a_folder(tmp_path):
    url = f"memory://{tmp_path.name}/out"
    for out in (url, tmp_path / "out"):
        write(made(40), out, workers=2, shard_size="20kB")
    assert shardkit.open(url).manifest == shardkit.open(tmp_path / "out").manifest
    assert_same(url, tmp_path / "out")


@pytest.mark.parametrize("container", ["tar", "tfrecord"])
def test_samples_unlike_their_neighbours_are_stored_as_they_came(tmp_path, container):
    samples = [{"x": np.full(3, n), "none": np.zeros((0, 4)), "n": n / 2, "text": "é" * n} for n in range(150)]
    samples[40]["x"], samples[70]["n"], samples[100]["x"] = np.arange(5), 7, np.arange(3).astype(">i8")
    del samples[130]["x"]
    write(samples, tmp_path, varying=["x"], shard_size="2MB", format=container)
    stored = [{key: value for key, value in sample.items() if value is not None} for sample in shardkit.open(tmp_path)]
    np.testing.assert_equal(stored, samples)


def test_an_iterable_dataset_with_a_length_gives_its_classes(tmp_path):
    class IterableDataset:
        classes = ("b", "a")

        def __len__(self):
            return 2

        def __getitem__(self, index):
            raise NotImplementedError

        def __iter__(self):
            return iter([(pixels_of(0), 1), (pixels_of(1), 0)])

    convert(IterableDataset(), tmp_path)
    dataset = shardkit.open(tmp_path)
    assert (list(dataset.classes), dataset.column("label").tolist()) == (["b", "a"], [1, 0])


@pytest.mark.parametrize("kind", [list, iter])
def test_a_transform_may_change_lists_in_place_and_reuse_its_array(tmp_path, kind):
    def transform(sample):
        sample["tags"].append("seen")
        buffer[:] = sample.row
        return {**sample, "x": buffer}

    buffer = np.zeros(2)
    convert(kind([{"tags": []} for _ in range(20)]), tmp_path, transform=transform)
    assert [(one["tags"], one["x"][0]) for one in shardkit.open(tmp_path)] == [(["seen"], row) for row in range(20)]


def detections(count, first):
    """Samples of which those before `first` have no object and no weight."""
    for number in range(count):
        objects = 0 if number < first else 1 + number % 2
        sample = {"image": pixels_of(number), "boxes": [[1, 2, 6, 7]] * objects, "score": [0.5] * objects}
        yield {**sample, "box_labels": ["ab"[number % 2]] * objects, "weight": 0.5 if objects else None}


@pytest.mark.parametrize("first", [1, 40])
@pytest.mark.parametrize("more", [{}, {"normalize": "auto", "transform": dict}])
def test_objects_and_values_that_first_come_late_get_their_types_and_class_ids(tmp_path, first, more):
    options = {"boxes": "boxes", "per_box": "score", "classes": ["b", "a"], **more}
    write(detections(44, first), tmp_path, **options)
    write(detections(2, 0), tmp_path, append=True, transform=more.get("transform"))
    dataset = shardkit.open(tmp_path)
    assert [dataset.fields[name].dtype for name in ("score", "box_labels", "weight")] == ["float64", "int64", "float64"]
    assert [dataset[row]["box_labels"].tolist() for row in (0, 42, 43, 44, 45)] == [[], [1], [0, 0], [1], [0, 0]]
    with pytest.raises(DataError, match="sample 0: field 'box_labels': 2 is neither"):
        write([{**next(detections(1, 0)), "box_labels": [2]}], tmp_path, overwrite=True, **options)


def test_a_wrong_shape_fails_its_own_add_while_samples_are_held_for_a_type(tmp_path):
    with shardkit.Writer(tmp_path) as writer:
        for _ in range(20):
            writer.add({"x": np.zeros(3), "rare": None})
        with pytest.raises(DataError, match="sample 20: field 'x'"):
            writer.add({"x": np.zeros(4), "rare": None})
    assert shardkit.open(tmp_path).fields["x"].shape == (3,)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda n: {"pairs": np.ones((n // 18, 2))}, {}),
        (lambda n: {"image": Image.fromarray(pixels_of(n, (8, 10 + n // 18)))}, {"transform": dict}),
        (lambda n: {"x": n, "label": "cba"[n % 3] if n else None}, {}),
        (lambda n: {"x": n, "label": "cba"[n % 3] if n else None}, {"transform": dict}),
        (lambda n: {"label": float(n % 2)}, {"classes": ["b", "a"]}),
        (lambda n: {"label": np.arange(1 + n % 3)}, {"varying": ["label"]}),
    ],
)
def test_a_stream_whose_start_says_little_is_stored_as_its_list_is(tmp_path, make, options):
    write(map(make, range(24)), tmp_path / "stream", **options)
    convert(list(map(make, range(24))), tmp_path / "list", **{k: v for k, v in options.items() if k != "varying"})
    assert_same(tmp_path / "stream", tmp_path / "list")


def test_a_sample_may_lack_every_field_but_cannot_be_none(tmp_path):
    write([{}, {"x": 1}], tmp_path / "out")
    assert [sample["x"] for sample in shardkit.open(tmp_path / "out")] == [None, 1]
    with pytest.raises(DataError, match="sample 1: it is None"):
        write([{"x": 1}, None], tmp_path / "none")
