"""YOLO: a text file of objects for each image, with the splits and classes in data.yaml or the classes in a list."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import DataError, UsageError
from shardkit.options import SourceOptions
from shardkit.sources import files
from shardkit.sources.columns import BadValueError
from shardkit.sources.files import base_name, stem, suffix
from shardkit.sources.kinds import Kinds
from shardkit.sources.labels import told_apart
from shardkit.sources.layout.splits import SPLIT_NAMES
from shardkit.sources.objects.annotated import (
    Annotation,
    Entry,
    Size,
    add_splits,
    as_boxes,
    by_split,
    head_of,
    image_finder,
    only_image,
    split_word,
    splits_of_folders,
    text_lines,
)
from shardkit.sources.objects.masks import corners_of, masks_of
from shardkit.sources.samples import Listing, SourceSample
from shardkit.sources.tables.types import as_utf8, shown
from shardkit.storage.store import Tree
from shardkit.text import counted, some

YAML_SUFFIXES = (".yaml", ".yml")
_CLASS_LIST = re.compile(r"(.*/)?(_?classes\.txt|_darknet\.labels|[^/]+\.names)", re.I)
_LARGEST_SHARE = 2  # Coordinates are shares of the image's sides. Any above this must be pixels.
_VISIBLE = 2
_BOX_LINE = re.compile(rb"\W*[0-9]+(\s+[01](\.[0-9]+)?){3}\s+[01]\.[0-9]")
_FILES_TRIED = 16


@dataclass
class _Reading:
    """What holds for all label files."""

    labels: dict[int, int]
    """The class of each number in the files."""
    has_masks: bool
    keypoint_shape: tuple[int, int] = (0, 3)


@dataclass
class _Labels(Annotation):
    """One label file. An image without one shows no object."""

    file: str | None
    reading: _Reading

    def objects(self, size: Size) -> SourceSample:
        try:
            lines = text_lines(self.file) if self.file else []
        except DataError as error:
            raise BadValueError(str(error)) from None
        scale, (joints, width) = np.array(size[::-1]), self.reading.keypoint_shape
        labels, boxes, outlines = [], [], []
        keypoints = np.zeros((len(lines), joints, 3), np.float32)
        for row, (number, line) in zip(keypoints, lines, strict=True):
            try:
                label, numbers = self._parse(line)
            except BadValueError as error:
                raise BadValueError(f"line {number}, {shown(line)}, {error}") from None
            labels.append(label)
            if joints or len(numbers) == 4:
                centre, sides = numbers[:2] * scale, numbers[2:4] * scale
                boxes.append([*(centre - sides / 2), *(centre + sides / 2)])
                row[:] = _keypoints(numbers[4:].reshape(joints, width), scale)
            else:
                outlines.append([(numbers.reshape(-1, 2) * scale).ravel().tolist()])
                boxes.append(corners_of(outlines[-1], size))
        if self.reading.has_masks and len(outlines) < len(lines):
            raise BadValueError("it has a box without a polygon. Add the polygon, or leave out --instances.")
        return {
            "boxes": as_boxes(boxes),
            "box_labels": np.array(labels, np.int64),
            "keypoints": keypoints,
            "instances": masks_of(outlines, size) if self.reading.has_masks else None,
        }

    def _parse(self, line: str) -> tuple[int, NDArray[np.float64]]:
        try:
            first, *rest = map(float, line.split())
        except ValueError:
            raise BadValueError("is not numbers with decimal points and spaces between them. Correct it.") from None
        joints, width = self.reading.keypoint_shape
        if joints and len(rest) != 4 + joints * width:
            raise BadValueError(f"has {len(rest) + 1} numbers, but kpt_shape needs {5 + joints * width}. Correct it.")
        if not joints and (len(rest) < 4 or len(rest) % 2):
            raise BadValueError(
                "is neither a class and a box nor a class and a polygon. Correct it; keypoints need kpt_shape in "
                "data.yaml."
            )
        if not (first.is_integer() and int(first) in self.reading.labels):
            raise BadValueError(f"has a class that is not among {some(self.reading.labels)}. Add its name.")
        numbers = np.array(rest)
        if not (np.abs(numbers[: 4 if joints else None]).max() <= _LARGEST_SHARE and np.isfinite(numbers).all()):
            raise BadValueError("has coordinates outside 0 to 1. Divide them by the image's width and height.")
        return self.reading.labels[int(first)], numbers


def _keypoints(points: NDArray[np.float64], scale: NDArray[Any]) -> NDArray[np.float64]:
    """x, y and visibility. Where a file gives no visibility, a negative coordinate marks a missing point."""
    visibility: NDArray[Any] = points[:, 2] if points.shape[1] == 3 else np.where(points.min(1) < 0, 0, _VISIBLE)
    return np.column_stack([np.where(visibility[:, None] > 0, points[:, :2] * scale, 0), visibility])


def _likely_keypoint_shape(paths: Sequence[str]) -> list[int] | None:
    """The kpt_shape that a few of these label files seem to have. Read without one, their rows pass for polygons."""
    # Rows of several lengths are no poses, and faults are reported when the samples are loaded.
    with suppress(DataError, OSError, ValueError), np.errstate(all="ignore"):
        lines = (line for path in paths[:: 1 + len(paths) // _FILES_TRIED] for _, line in text_lines(path))
        rows = np.array([line.split() for line in lines], np.float64, ndmin=2)
        centres, sides, rest = rows[:, None, 1:3], rows[:, None, 3:5], rows[:, 5:]
        if rest.size and rest.shape[1] % 3 == 0 and np.isin(rest[:, 2::3], (0, 1, _VISIBLE)).all():
            return [rest.shape[1] // 3, 3]
        # Keypoints stay in the box of their row and span much of it. Those that are missing are 0 or below.
        points = np.ma.masked_less_equal(rest.reshape(len(rows), -1, 2), 0)
        is_inside = (abs(points - centres) <= 0.55 * sides).all(axis=(1, 2))
        is_spread = (points.ptp(axis=1, keepdims=True) >= 0.4 * sides).any(axis=(1, 2))
        if np.ma.filled(is_inside & is_spread, False).mean() > 0.5:
            return [points.shape[1], 2]
    return None


def read_yaml(path: str) -> dict[str, Any]:
    """The members that have a value. All scalars stay text, so that the class `no` does not become False."""
    import yaml

    try:
        content = yaml.load(as_utf8(files.read(path), path)[0], yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise DataError(f"{path}: it cannot be read as YAML ({' '.join(str(error).split())}). Correct it.") from None
    members = content.items() if isinstance(content, dict) else ()
    return {key: value for key, value in members if value and value not in ("null", "None", "~")}


def _yaml_files(tree: Tree) -> list[str]:
    """The paths of the YAML files that describe a dataset."""
    paths = [files.join(tree.root, name) for name in tree.names if suffix(name) in YAML_SUFFIXES]
    return [path for path in paths if re.search(rb"(?m)^\W*(names|nc) *:", head_of(path))]


def has_labels(root: str, names: Sequence[str]) -> bool:
    """Whether any of a few of these text files begins with a class and a box."""
    paths = (files.join(root, name) for name in names[:: 1 + len(names) // _FILES_TRIED])
    return any(_BOX_LINE.match(head_of(path)) for path in paths)


def list_yaml(listing: Listing, path: str, options: SourceOptions, kinds: Kinds) -> None:
    """Add the splits that a data.yaml names."""
    listing.digest.add_file(path)
    config = read_yaml(path)
    if not (config.keys() & set(SPLIT_NAMES) and config.keys() & {"names", "nc"}):
        raise DataError(f"{path}: it is not YOLO's data.yaml, which has names and train or val. Give that file.")
    reader, splits = _Reader(listing, _names_in(config, path, options), options, kinds), dict[str, list[Entry]]()
    if shape := config.get("kpt_shape"):
        if not (match := re.fullmatch(r"([1-9][0-9]{0,3}) ([23])", " ".join(map(str, shape)))):
            raise DataError(f"{path}: kpt_shape is {shape}. Give the number of points, and 2 or 3, as in [17, 3].")
        reader.reading.keypoint_shape = int(match[1]), int(match[2])
    for split in filter(config.__contains__, SPLIT_NAMES):
        for typed in map(str, config[split] if isinstance(config[split], list) else [config[split]]):
            places = list(_places(typed, str(config.get("path", "")), files.parent(path), options.root))
            if found := next((place for place in places if files.exists(files.join(*place))), None):
                splits.setdefault(split, []).extend(reader.entries_at(*found))
            if not (found and splits[split]):
                lack = f"{path}: found no images for {split} at {files.join(*places[0])}"
                if split != "test":  # Roboflow names a test split whether or not there is one.
                    raise DataError(f"{lack}. Correct the path, or give the dataset's folder with --root.")
                listing.notices.append(f"{lack}, so they are left out.")
    reader.finish(splits)


def list_yolo(listing: Listing, tree: Tree, options: SourceOptions, kinds: Kinds) -> None:
    """Add a folder, through its data.yaml if it has one."""
    if len(configs := _yaml_files(tree)) > 1:
        raise UsageError(f"{tree.root}: it has several YAML files: {some(configs)}. Give one of them as the source.")
    if configs:
        return list_yaml(listing, configs[0], options, kinds)
    lists = {}
    for path in (files.join(tree.root, name) for name in tree.names if _CLASS_LIST.fullmatch(name)):
        listing.digest.add_file(path)
        lists[tuple(line for _, line in text_lines(path))] = path
    if len(lists) > 1:
        raise DataError(f"{some(lists.values())}: these lists of classes differ. Keep the one that the labels follow.")
    if not (names := next(iter(lists), None) or options.classes):
        raise UsageError(f"{tree.root}: it has no data.yaml or classes.txt. Name the classes in order with --classes.")
    reader = _Reader(listing, dict(enumerate(names)), options, kinds)
    texts = [name for name in tree.names if suffix(name) == ".txt" and stem(base_name(name)) in SPLIT_NAMES]
    splits = {stem(base_name(name)): name for name in texts if not has_labels(tree.root, [name])}
    if "train" in splits and len(splits) == len(texts):  # Darknet's lists of images.
        return reader.finish({split: reader.entries_at(tree.root, name) for split, name in splits.items()})
    entries = reader.entries_at(tree.root, "")
    return reader.finish(by_split(entries, splits_of_folders([entry.name for entry in entries]), listing))


def _names_in(config: dict[str, Any], path: str, options: SourceOptions) -> dict[int, str]:
    names, count = config.get("names"), str(config.get("nc", ""))
    if names is None and re.fullmatch("[0-9]{1,6}", count):
        names = list(options.classes or map(str, range(int(count))))
    if isinstance(names, list):
        names = {str(number): name for number, name in enumerate(names)}
    if not isinstance(names, dict) or not all(k.isdecimal() and isinstance(v, str) for k, v in names.items()):
        raise DataError(f"{path}: names is {shown(names)}. Give a list such as [cat, dog], or lines such as 0: cat.")
    if count and count != str(len(names)):
        raise DataError(f"{path}: nc is {count}, but there are {len(names)} names. Correct one of them.")
    return dict(sorted((int(number), name) for number, name in names.items()))


def _places(typed: str, top: str, beside: str, root: str | None) -> Iterator[tuple[str, str]]:
    """Where a split's path may lead, as the dataset's folder and a name in it, the likeliest first."""
    typed, top = typed.replace("\\", "/"), top.replace("\\", "/")
    # `path` starts from a folder that is set on the machine that trains, and so often leads nowhere.
    tops = [files.absolute(root)] if root else [_followed(beside, top), beside]
    if top and not root:
        tops += [_followed(start, top) for start in (files.parent(beside), *map(files.absolute, (".", "datasets")))]
    for base in tops:
        if not _is_absolute(typed):
            # Roboflow writes ../train/images for train/images.
            yield base, typed.removeprefix("../").removeprefix("./").rstrip("/")
        if _is_absolute(typed) or typed.startswith("../"):
            folder, name = files.parent(whole := _followed(base, typed)), base_name(whole)
            yield files.parent(folder), f"{base_name(folder)}/{name}"
    if _is_absolute(typed):  # It may be another machine's. Its end must still name the split.
        parts = typed.strip("/").split("/")
        last = max((number for number, part in enumerate(parts) if split_word(part)), default=len(parts) - 1)
        yield from ((tops[0] if root else beside, "/".join(parts[start:])) for start in range(1, last + 1))


def _is_absolute(path: str) -> bool:
    return re.match("/|[A-Za-z]:/", path) is not None


def _followed(base: str, path: str) -> str:
    """Where a path leads from a folder. The system cannot follow `..` in a URL or an archive."""
    parts = [part for part in path.split("/") if part not in ("", ".")]
    start = "/" if path.startswith("/") else base
    return reduce(lambda at, part: files.parent(at) if part == ".." else files.join(at, part), parts, start)


class _Reader:
    """Lists images, and finds the label file of each."""

    def __init__(self, listing: Listing, names: dict[int, str], options: SourceOptions, kinds: Kinds) -> None:
        self._listing, self._options, self._kinds = listing, options, kinds
        self._classes = list(told_apart(names).values())
        self.reading = _Reading({number: label for label, number in enumerate(names)}, options.instances)
        self._finder = image_finder(None, kinds)
        self._texts: dict[str, dict[str, str]] = {}
        """For each folder that was looked in, its text files by stem."""

    def entries_at(self, base: str, name: str) -> list[Entry]:
        """The images of a folder, or of a text file that lists them."""
        path = files.join(base, name) if name else base
        if not files.is_folder(path):
            return self._listed(base, path)
        names = files.walk(base, [name]).names
        images = [one for one in names if self._kinds.of(one) is self._kinds["image"]]
        entries = [self._entry(one, files.join(base, one)) for one in images]
        texts = [files.join(base, one) for one in names if suffix(one) == ".txt"]
        if labels := next(filter(files.is_folder, _label_folders(path)[:-1]), None):
            texts += [files.join(labels, one) for one in files.walk(labels).names if suffix(one) == ".txt"]
        self._report_strays(entries, texts)
        return entries

    def _listed(self, base: str, path: str) -> list[Entry]:
        self._listing.digest.add_file(path)
        entries = []
        for number, line in text_lines(path):
            parts = line.replace("\\", "/").removeprefix("./").split("/")
            # A path may start on another machine, or in Darknet's folder `data`. Its last folder must be there.
            starts = range(max(1, len(parts) - 1)) if _is_absolute("/".join(parts)) or parts[0] == "data" else [0]
            tried = ((folder, "/".join(parts[start:])) for start in starts for folder in (files.parent(path), base))
            found = next(filter(None, (self._finder.find(name, folder) for folder, name in tried)), [])
            image, fault = only_image(found, line, base)
            name = image.removeprefix(files.join(base, "")) or line
            entries.append(
                Entry(name, f"{path}, line {number}", "", fault=fault) if fault else self._entry(name, image)
            )
        return entries

    def _entry(self, name: str, image: str) -> Entry:
        key, folders = stem(base_name(image)), _label_folders(files.parent(image))
        label = next(filter(None, (self._texts_in(folder).get(key) for folder in folders)), None)
        return Entry(name, label or image, image, _Labels(label, self.reading))

    def _texts_in(self, folder: str) -> dict[str, str]:
        if folder not in self._texts:
            if not files.can_list(folder):
                raise UsageError(f"{folder}: HTTP has no folders in which to find labels. Give the URL of a zip.")
            names = [name for name in files.entries(folder) if suffix(name) == ".txt" and name[0] != "."]
            self._texts[folder] = {stem(name): files.join(folder, name) for name in names}
        return self._texts[folder]

    def _report_strays(self, entries: Sequence[Entry], texts: Sequence[str]) -> None:
        """Name the label files that have no image. They are no error, since Ultralytics' trainer passes over them."""
        used = {entry.annotation.file for entry in entries if entry.annotation and entry.annotation.file}
        images = {files.parent(entry.image) for entry in entries}
        folders = {*map(files.parent, used), *(folder for own in images for folder in _label_folders(own)[:-2])}
        for folder in set(map(files.parent, texts)) - folders:  # With no image to go by, the content decides.
            if has_labels(folder, [f"{key}.txt" for key in self._texts_in(folder)]):
                folders.add(folder)
        paths = (path for folder in folders for path in self._texts_in(folder).values())
        if strays := sorted(path for path in paths if path not in used and not _CLASS_LIST.fullmatch(path)):
            self._listing.notices.append(
                f"Left out {counted(len(strays), 'label file')} with no image: {some(strays)}."
            )

    def finish(self, splits: dict[str, list[Entry]]) -> None:
        listing, splits = self._listing, {split: entries for split, entries in splits.items() if entries}
        for split, entries in splits.items():
            bare = [entry.name for entry in entries if not (entry.annotation and entry.annotation.file)]
            if len(bare) == len(entries):
                splits[split] = [entry._replace(annotation=None) for entry in entries]
            elif bare:
                listing.notices.append(
                    f"{listing.where}: {counted(len(bare), 'image')} with no label file will have no objects: "
                    f"{some(bare, 3)}."
                )
        if not any(entry.annotation or entry.fault for entries in splits.values() for entry in entries):
            raise DataError(
                f"{listing.where}: found no image with a label file. That of images/train/a.jpg must be "
                "labels/train/a.txt, or lie beside it."
            )
        annotations = (entry.annotation for entries in splits.values() for entry in entries)
        paths = [annotation.file for annotation in annotations if annotation and annotation.file]
        if not self.reading.keypoint_shape[0] and (shape := _likely_keypoint_shape(paths)):
            listing.notices.append(
                f"{listing.where}: its rows are read as polygons, but look like boxes with keypoints. If they are, "
                f"the boxes will be wrong: put `kpt_shape: {shape}` in data.yaml."
            )
        fields = [*["keypoints"] * bool(self.reading.keypoint_shape[0]), *["instances"] * self._options.instances]
        add_splits(listing, splits, fields, self._classes, self._options, self._kinds)


def _label_folders(folder: str) -> list[str]:
    """Where the labels of a folder's images may be: where the last `images` of its path reads `labels`, or in it."""
    match = re.fullmatch(r"(.*/)(?:JPEG)?images([/?].*|)", folder, re.I)
    return [*(f"{match[1]}{name}{match[2]}" for name in ("labels", "Labels") if match), folder]
