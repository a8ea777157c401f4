import pickle
from collections import Counter

import numpy as np
import pytest

import shardkit
from shardkit import IOOptions, Loader, UsageError, mix


class Labelled(list):
    classes = None


def written(path, samples, classes=None, **options):
    source = Labelled(samples)
    source.classes = classes
    shardkit.convert(source, path, workers=1, **options)
    return shardkit.open(path)


def animals(path, first, count, classes):
    """`x` and `n` hold a number that no other sample has, and `animal` is the name of the label."""
    samples = [
        {"x": np.full(3, first + i), "n": first + i, "label": i % len(classes), "animal": classes[i % len(classes)]}
        for i in range(count)
    ]
    return written(path, samples, classes)


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    root = tmp_path_factory.mktemp("mix")
    return (
        animals(root / "a", 0, 53, ["cat", "dog"]),
        animals(root / "b", 100, 7, ["ant", "dog", "cat"]),
        animals(root / "c", 200, 20, ["eel"]),
    )


def numbers(loader, epochs=1):
    return [n for _ in range(epochs) for batch in loader for n in batch["x"][:, 0].tolist()]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(("weights", "samples"), [((0.7, 0.2, 0.1), None), ((1, 5, 0), 11), ((90, 1, 9), 25)])
def test_each_source_is_gone_through_before_any_of_it_repeats(parts, weights, samples, shuffle):
    mixed = mix(parts, weights, samples)
    assert len(mixed) == (samples or 80)
    seen = numbers(Loader(mixed, 8, shuffle=shuffle), epochs=30)
    for number, part in enumerate(parts):
        own = [n for n in seen if n // 100 == number]
        assert abs(len(own) - len(seen) * weights[number] / sum(weights)) < 2
        cycles = [tuple(own[at : at + len(part)]) for at in range(0, len(own), len(part))]
        assert all(len(set(cycle)) == len(cycle) for cycle in cycles)
        assert len(set(cycles)) >= 0.9 * len(cycles)


def test_every_batch_has_the_shares(parts):
    for batch in Loader(mix(parts[:2], [0.7, 0.3], 100), 10, shuffle=True):
        assert (batch["n"] < 100).sum() == 7


def test_classes_are_united_by_name(parts):
    mixed = mix(parts, [1, 1, 1])
    assert mixed.classes == ["cat", "dog", "ant", "eel"]
    nested = mix([parts[2], mix([parts[1], parts[0]], [1, 1])], [1, 2])
    for view in (mixed, nested, shardkit.concat([mixed, mixed])):
        for io in (IOOptions(), IOOptions(resident=True)):
            loader = Loader(view, 16, shuffle=True, io=io)
            for batch in [*loader, *loader]:
                assert [view.classes[label] for label in batch["label"]] == batch["animal"]
                assert batch["x"][:, 0].tolist() == batch["n"].tolist()
        assert [view.classes[label] for label in view.column("label")] == [sample["animal"] for sample in view]


def test_outside_a_loader_it_is_the_first_epoch_of_seed_0(parts):
    mixed = mix(parts, [2, 1, 1], 40)
    first = numbers(Loader(mixed, 7, shuffle=True))
    assert [int(sample["n"]) for sample in mixed] == mixed.column("n").tolist() == first
    assert (mixed.rows == np.array(first) % 100).all()
    assert mixed.names == [sample.name for sample in mixed]
    assert pickle.loads(pickle.dumps(mixed)).column("n").tolist() == first
    assert numbers(Loader(mixed, 7, seed=1)) != first


def test_ranks_share_the_sequence_and_resume_it(parts):
    mixed = mix(parts, [3, 1, 1], 50)
    whole = numbers(Loader(mixed, 8, seed=3), epochs=2)
    ranks = [Loader(mixed, 4, seed=3, rank=rank, world_size=2) for rank in range(2)]
    seen = [n for step in zip(*ranks, strict=True) for batch in step for n in batch["n"].tolist()]
    batches = iter(ranks[0]), iter(ranks[1])
    seen += [n for own in batches for n in next(own)["n"].tolist()]
    later = Loader(mix(parts, [3, 1, 1], 50), 5, seed=3)
    later.load_state_dict(ranks[0].state_dict())
    assert seen + numbers(later) == whole
    with pytest.raises(UsageError, match="another sequence"):
        Loader(mix(parts, [1, 1, 1], 50), 5, seed=3).load_state_dict(later.state_dict())


def test_a_late_epoch_of_a_long_mix_is_reached_at_once(parts):
    loader = Loader(mix(parts, [np.pi, 1, 1], 9 * 10**9), 1000)
    loader.set_epoch(10**12)
    counts = Counter(next(iter(loader))["n"] // 100)
    assert [counts[part] for part in range(3)] == pytest.approx([611, 194.5, 194.5], abs=2)


def test_resident_data_holds_the_samples_of_later_epochs(tmp_path):
    mixed = mix([animals(tmp_path / name, first, 30, ["cat"]) for name, first in (("a", 0), ("b", 100))], [1, 1], 6)
    expected = numbers(Loader(mixed, 3), epochs=10)
    loader = Loader(mixed, 3, io=IOOptions(resident=True))
    first = numbers(loader)
    for shard in tmp_path.glob("*/*.tar"):
        shard.unlink()
    assert first + numbers(loader, epochs=9) == expected


def test_a_repeated_sample_gets_a_new_patch(tmp_path):
    picture = np.arange(200 * 200, dtype=np.uint16).reshape(200, 200, 1)
    patches = written(tmp_path, [{"image": picture}], image="image").patches(4)
    loader = Loader(mix([patches, patches], [1, 1], 10), 5)
    batches = [*loader, *loader]
    starts = [tuple(start) for batch in batches for start in batch["patch_start"].tolist()]
    assert len(set(starts)) == 20
    assert [y * 200 + x for y, x in starts] == [v for batch in batches for v in batch["image"][:, 0, 0, 0].tolist()]


def test_label_vectors_are_united_by_column(tmp_path):
    for name, text in (("a", "n,cat,dog\n1,1,0\n"), ("b", "n,dog,eel,cat\n2,1,1,0\n")):
        (table := tmp_path / f"{name}.csv").write_text(text)
        shardkit.convert(table, tmp_path / name, label=text.split()[0][2:], workers=1)
    with pytest.warns(UserWarning, match="no label for eel"):
        mixed = mix([tmp_path / "a", tmp_path / "b"], [1, 1])
    assert mixed.classes == ["cat", "dog", "eel"]
    np.testing.assert_equal({int(sample["n"]): sample["label"] for sample in mixed}, {1: [1, 0, np.nan], 2: [0, 1, 1]})
    with pytest.raises(UsageError, match="the columns of their labels differ"):
        shardkit.concat([tmp_path / "a", tmp_path / "b"])


@pytest.mark.parametrize("options", [{}, {"ragged": "list"}, {"transform": lambda sample, rng: sample}])
def test_the_labels_of_boxes_are_united_too(tmp_path, options):
    def scene(labels):
        boxes = np.float32([[0, 0, 2, 2]] * len(labels)).reshape(-1, 4)
        return {"image": np.zeros((9, 9, 3), np.uint8), "boxes": boxes, "box_labels": np.array(labels, np.int64)}

    first = written(tmp_path / "a", [scene([0, 1, 1])], ["cat", "dog"], image="image", boxes="boxes")
    second = written(tmp_path / "b", [scene([1, 0]), scene([])], ["eel", "dog"], image="image", boxes="boxes")
    mixed = mix([first, second], [1, 2], 3)
    assert mixed.classes == ["cat", "dog", "eel"]
    (batch,) = Loader(mixed, 3, **options)
    expected = [[], [0, 1, 1], [1, 2]] if "ragged" in options else [[0, 0, 0], [0, 1, 1], [1, 2, 0]]
    assert sorted(labels.tolist() for labels in batch["box_labels"]) == expected


def test_absent_and_negative_labels_stay_so(parts, tmp_path):
    samples = [{"x": np.full(3, 900), "n": 900 + at, "animal": "", "label": v} for at, v in enumerate([0, -1, None])]
    mixed = mix([parts[0], written(tmp_path, samples, ["eel"])], [0, 1], 3)
    assert {int(sample["n"]): sample["label"] for sample in mixed} == {900: 2, 901: -1, 902: None}


def test_fields_that_some_lack_are_left_out_with_a_warning(parts, tmp_path):
    unlabelled = written(tmp_path, [{"x": np.full(3, 900), "n": 900}])
    with pytest.warns(UserWarning, match="leaves out 'animal', 'label'"):
        mixed = mix([parts[0], unlabelled], [1, 1], 4)
    assert sorted(mixed[0]) == ["n", "x"]


@pytest.mark.filterwarnings("ignore:A selection from a mix")
@pytest.mark.parametrize("cut", [lambda view: view.patches(4), lambda view: view.windows(2)])
@pytest.mark.parametrize("field", ["label", "box_labels"])
def test_cutting_a_selection_keeps_the_united_classes(tmp_path, cut, field):
    def pets(name, classes):
        plain = {"image": np.zeros((4, 4, 3), np.uint8), "boxes": np.float32([[0, 0, 4, 4]])}
        samples = [{**plain, field: i % 2 if field == "label" else np.array([i % 2])} for i in range(4)]
        return written(tmp_path / name, samples, classes, image="image", axes="hwc", boxes="boxes")

    mixed = mix([pets("a", ["cat", "dog"]), pets("b", ["eel", "cat"])], [0, 1], samples=4)
    view = cut(mixed.select(np.argsort(mixed.rows)))
    expected = [2, 0, 2, 0] if len(view) == 4 else [2, 0, 0, 2, 2, 0]
    assert view.classes == ["cat", "dog", "eel"]
    assert np.ravel([sample[field] for sample in view]).tolist() == expected
    assert next(iter(Loader(view, 4)))[field].ravel().tolist() == expected


@pytest.mark.filterwarnings("ignore:A selection from a mix")
def test_clips_of_a_selection_keep_the_united_classes(tmp_path):
    def videos(name, classes):
        samples = [{"video": np.zeros((4, 4, 4, 3), np.uint8), "label": i % 2} for i in range(2)]
        return written(tmp_path / name, samples, classes, image="video", axes="thwc")

    mixed = mix([videos("a", ["cat", "dog"]), videos("b", ["eel", "cat"])], [0, 1], samples=2)
    clips = mixed.select(np.argsort(mixed.rows)).clips(2)
    assert [clips.classes[clip["label"]] for clip in clips] == ["eel", "eel", "cat", "cat"]
    assert next(iter(Loader(clips, 4)))["label"].tolist() == [2, 2, 0, 0]


def test_a_selection_keeps_its_samples_and_says_so(parts):
    mixed = mix(parts, [1, 1, 1])
    with pytest.warns(UserWarning, match=r"select\(\) before mix"):
        dogs = mixed.select(mixed.column("label") == 1)
    loader = Loader(dogs, 4, shuffle=True, seed=5)
    assert {animal for batch in [*loader, *loader] for animal in batch["animal"]} == {"dog"}


def test_an_order_by_storage_is_not_taken_in_silence(parts):
    mixed = mix(parts, [1, 1, 1])
    with pytest.warns(UserWarning, match="sample by sample"):
        assert numbers(Loader(mixed, 8, shuffle="blocks")) == numbers(Loader(mixed, 8))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda parts: mix(parts, [1, 1]), "one weight for each of its 3"),
        (lambda parts: mix(parts, [1, -1, 1]), "none negative"),
        (lambda parts: mix(parts, [0, 0, 0]), "not all zero"),
        (lambda parts: mix(parts, [1, np.nan, 1]), "finite"),
        (lambda parts: mix(parts, "equal"), "one weight"),
        (lambda parts: mix(parts[0], [1]), "a list"),
        (lambda parts: mix(parts, [1, 1, 1], 0), "samples"),
        (lambda parts: mix(parts, [1, 1, 1], 10**10), "at most"),
        (lambda parts: mix([parts[0], parts[1].select([])], [1, 1]), "no samples to mix"),
        (lambda parts: mix(parts, [1, 1, 1]).windows(2), r"windows\(\) on its datasets"),
        (lambda parts: Loader(mix(parts, [1, 1, 1]), 2, weights="balanced"), "Weigh in mix"),
    ],
)
def test_wrong_arguments_are_refused(parts, make, message):
    with pytest.raises(UsageError, match=message):
        make(parts)


def test_labels_without_names_are_refused_and_the_advice_works(parts, tmp_path):
    samples = [{"x": np.full(3, 900), "n": 900, "animal": "dog", "label": 0}]
    with pytest.raises(UsageError, match="--classes"):
        mix([parts[0], written(tmp_path / "bare", samples)], [1, 1])
    shardkit.convert(tmp_path / "bare", tmp_path / "named", classes="dog,eel", workers=1)
    assert mix([parts[0], tmp_path / "named"], [0, 1])[0]["label"] == 1


def test_other_types_are_refused(parts, tmp_path):
    other = written(tmp_path, [{"x": np.zeros(3), "n": 9, "animal": "dog", "label": 0}], ["dog"])
    with pytest.raises(UsageError, match="cannot be mixed: the types of 'x' differ"):
        mix([parts[0], other], [1, 1])


def test_masks_that_keep_their_ids_beside_renumbered_classes_earn_a_warning(tmp_path):
    samples = [{"image": np.zeros((4, 4, 3), np.uint8), "mask": np.ones((4, 4), np.uint8), "label": 1}]
    first, second = (
        written(tmp_path / names, samples, list(names), image="image", axes="hwc") for names in ("ab", "ba")
    )
    with pytest.warns(UserWarning, match="ba: its classes have other ids in the mix, but 'mask' keeps") as caught:
        assert mix([first, second], [1, 1]).column("label").tolist() in ([0, 1], [1, 0])
    assert len(caught) == 1
