"""Samples whose objects can be told from their pixels, so that any geometry can be checked against the image itself."""

import numpy as np

import shardkit

HEIGHT, WIDTH = 24, 32
COUNTS = [0, 0, 3, 1, 2, 3, 0, 3]
ROLES = {"boxes": "boxes", "per_box": "area,tags", "keypoints": "joints"}
PER_BOX = ("box_labels", "area", "tags", "instances", "joints")


def sample_with(count, seed):
    """Object k is a rectangle in channel k, so objects overlap without hiding each other. Its label is k."""
    rng, image = np.random.default_rng(seed), np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    corners = 2 * rng.integers(0, (12, 8), (count, 2))
    boxes = np.hstack([corners, corners + 2 * rng.integers(2, 5, (count, 2))])
    for channel, (left, top, right, bottom) in enumerate(boxes):
        image[top:bottom, left:right, channel] = 255
    return {
        "image": image,
        "boxes": boxes.tolist(),
        "box_labels": list(range(count)),
        "area": [number + 0.5 for number in range(count)],
        "tags": [str(number) for number in range(count)],
        "instances": list(image.transpose(2, 0, 1)[:count]),
        "joints": [[left + 1, top + 1, 2, 0, 0, 0] for left, top, _, _ in boxes.tolist()],
    }


def samples():
    return [sample_with(count, seed) for seed, count in enumerate(COUNTS)]


def converted(out, source=None, **options):
    source, roles = (samples(), ROLES) if source is None else (source, {})
    shardkit.convert(source, out, **{"workers": 1, "shards": 1, "progress": False, **roles, **options})
    return shardkit.open(out)


def rows_of(batch):
    """The samples of a batch of either kind, without their padding, which must be zeros and no longer than needed."""
    for number in range(len(batch["__index__"])):
        row = {name: values[number] for name, values in batch.items()}
        for name in [name for name in row if f"{name}_length" in row]:
            length = row.pop(f"{name}_length")
            assert not row[name][length:].any() and len(row[name]) == batch[f"{name}_length"].max()
            row[name] = row[name][:length]
        yield row


def assert_matches_its_image(sample):
    """Whichever of the fields it has must describe just the objects that its image shows. Returns their number."""
    planes = np.asarray(sample["image"]).transpose(2, 0, 1) > 127
    shown = [channel for channel in range(3) if planes[channel].any()]
    spots = [np.argwhere(planes[channel])[:, ::-1] for channel in shown]
    expected = {
        "boxes": [[*each.min(axis=0), *each.max(axis=0) + 1] for each in spots],
        "box_labels": shown,
        "area": [channel + 0.5 for channel in shown],
        "tags": list(map(str, shown)),
        "instances": planes[shown].astype(int).tolist(),
    }
    for name in expected.keys() & sample.keys():
        assert np.asarray(sample[name]).tolist() == expected[name], name
    joints = zip(shown, sample["joints"], strict=True) if "joints" in sample else ()
    for channel, ((x, y, visibility), hidden) in joints:
        assert not hidden.any() and visibility in (0, 2)
        around = planes[channel][max(int(y) - 1, 0) : int(y) + 1, max(int(x) - 1, 0) : int(x) + 1]
        assert around.any() if visibility else x == y == 0
    return len(shown)
