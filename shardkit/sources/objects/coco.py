"""COCO's JSON, also as LVIS, CVAT and Roboflow write it.

The listing reads only which image and category each annotation belongs to. The rest stays JSON text, and a worker
receives and parses that of its own images.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec
import numpy as np

from shardkit.errors import DataError, UsageError, redact
from shardkit.options import SourceOptions
from shardkit.sources import files
from shardkit.sources.columns import BadValueError, Values, first_repeat
from shardkit.sources.files import base_name, stem
from shardkit.sources.kinds import Kinds
from shardkit.sources.labels import told_apart
from shardkit.sources.objects.annotated import (
    Annotation,
    Entry,
    Size,
    add_splits,
    by_split,
    check_size,
    head_of,
    image_finder,
    is_skipping,
    only_image,
    pixel_boxes,
    split_word,
    splits_of_folders,
)
from shardkit.sources.objects.masks import Outline, RunLengths, corners_of, masks_of
from shardkit.sources.samples import Listing, Ref, SourceSample
from shardkit.sources.tables.cells import CellFinder, typed_column
from shardkit.sources.tables.types import as_utf8
from shardkit.text import counted, some

T = TypeVar("T")
_OWN_LIST = re.compile(rb'"(images|annotations|categories|licenses)"\s*:\s*\[')
_DIGIT = re.compile(rb"[0-9]")
_NAMES_TRIED = 16
_SEGMENTATION: Any = RunLengths | list[list[float] | float] | None


class _File(msgspec.Struct):
    images: list[msgspec.Raw]
    annotations: list[msgspec.Raw] | None = None
    categories: list[msgspec.Raw] | None = None


class _Image(msgspec.Struct, gc=False):
    id: int | str
    file_name: str = ""
    coco_url: str | None = None
    height: float | None = None
    width: float | None = None

    @property
    def name(self) -> str:
        """LVIS gives only a URL, which ends in the folder and name that the image has in COCO's download."""
        return self.file_name.replace("\\", "/") or "/".join((self.coco_url or "").split("/")[-2:])


class _Category(msgspec.Struct):
    id: int
    name: str | int


class _Link(msgspec.Struct, gc=False):
    """What the listing reads of an annotation."""

    image_id: int | str
    category_id: int
    segmentation: msgspec.Raw = msgspec.Raw()
    keypoints: msgspec.Raw = msgspec.Raw()


class _Object(msgspec.Struct):
    """What a worker reads of an annotation."""

    category_id: int
    bbox: list[float] | None = None
    area: float | None = None
    iscrowd: bool | float | None = None
    keypoints: list[float] | None = None
    segmentation: msgspec.Raw = msgspec.Raw(b"null")

    def outline(self) -> Outline:
        parts: Any = _parse(self.segmentation, _SEGMENTATION) if _DIGIT.search(self.segmentation) else []
        if isinstance(parts, RunLengths):
            return parts
        flat = [part for part in parts if isinstance(part, float)]  # Some tools leave out the list around one polygon.
        return [part for part in (*parts, flat) if isinstance(part, list) and part]

    def corners(self, size: Size) -> list[float]:
        if self.bbox and len(self.bbox) == 4:
            x, y, width, height = self.bbox
            return [x, y, x + width, y + height]
        if not self.bbox and (outline := self.outline()):
            return corners_of(outline, size)
        raise BadValueError(f"an annotation's bbox is {self.bbox}, not [x, y, width, height]. Correct it.")


def _parse(text: bytes | msgspec.Raw, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(text, type=kind, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        start = bytes(memoryview(text)[:60]).decode(errors="replace")
        raise BadValueError(f"{' '.join(start.split())}... is not as COCO has it ({error}). Correct it.") from None


@dataclass
class _Reading:
    """What holds for all annotations of one file."""

    labels: dict[int, int]
    """The class of each category id."""
    has_masks: bool
    joints: int = 0


@dataclass
class _ImageObjects(Annotation):
    reading: _Reading
    size: tuple[float, float]
    texts: list[msgspec.Raw] = field(default_factory=list)
    file = None

    def objects(self, size: Size) -> SourceSample:
        check_size(self.size, size)
        found = [_parse(text, _Object) for text in self.texts]
        boxes = pixel_boxes([one.corners(size) for one in found])
        box_areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
        areas = [area if one.area is None else one.area for one, area in zip(found, box_areas, strict=True)]
        keypoints = np.zeros((len(found), self.reading.joints, 3), np.float32)
        for row, one in zip(keypoints, found, strict=True):
            if len(numbers := one.keypoints or []) % 3:
                raise BadValueError(f"{len(numbers)} keypoint numbers are not x, y, visibility triples. Correct them.")
            row[: len(numbers) // 3] = np.reshape(numbers, (-1, 3))
        return {
            "boxes": boxes,
            "box_labels": np.array([self.reading.labels[one.category_id] for one in found], np.int64),
            "category_id": np.array([one.category_id for one in found], np.int64),
            "iscrowd": np.array([bool(one.iscrowd) for one in found], np.uint8),
            "area": np.array(areas, np.float32),
            "keypoints": keypoints,
            "instances": masks_of([one.outline() for one in found], size) if self.reading.has_masks else None,
        }


def may_be_coco(path: str) -> bool:
    """Whether a file begins like COCO's. Only reading it whole tells it from a table."""
    return _OWN_LIST.search(head_of(path)) is not None


def coco_files(names: Sequence[str], root: str) -> list[str]:
    """A folder's annotation files. COCO's own download has captions and keypoints beside the instances."""
    texts = [name for name in names if files.suffix(name) == ".json"]
    instances = [name for name in texts if base_name(name).startswith("instances_")]
    return [name for name in instances or texts if may_be_coco(files.join(root, name))]


def list_coco(listing: Listing, paths: dict[str, str], options: SourceOptions, kinds: Kinds) -> bool:
    """Add the files' images to the listing; `paths` gives each file's split. False if the first is only a table."""
    reader = _Reader(listing, options, kinds)
    for path, split in paths.items():
        data, notices = as_utf8(files.read(path), path)
        is_known = bool(options.annotations or reader.entries)
        try:
            file = _parse_file(data)
            if not (is_known := is_known or _is_coco(file)):
                return False
            reader.add(path, split, file)
        except BadValueError as error:
            if not is_known:
                return False
            raise DataError(f"{path}: {error}") from None
        listing.digest.add_file(path)
        listing.notices += notices
    if options.instances and reader.readings and not reader.outlined:
        raise UsageError(f"--instances: no annotation of {listing.where} has a segmentation. Leave the option out.")
    joints = max((reading.joints for reading in reader.readings), default=0)
    for reading in reader.readings:
        reading.joints = joints
    fields = ["category_id", "iscrowd", "area", *["keypoints"] * bool(joints), *["instances"] * options.instances]
    splits = by_split(reader.entries, reader.splits, listing)
    add_splits(listing, splits, fields, list(reader.classes), options, kinds)
    for split, entries in splits.items():
        # An image that two files describe would become two samples, each of which lacks the other's objects.
        if len(paths) > 1 and (pair := first_repeat(entry.image or entry.origin for entry in entries)):
            first, second = (entries[at].origin for at in pair)
            raise DataError(f"{second} is also {first}. Give one file for each split.")
        ids = [reader.image_ids[entry.origin] for entry in entries]
        column = typed_column(ids) if len(set(map(type, ids))) == 1 else Values(list(map(str, ids)))
        listing.splits[split].fields["image_id"] = Ref(column)
    return True


def _parse_file(data: bytes) -> _File:
    try:
        return _parse(data, _File)
    except BadValueError:
        with suppress(ValueError, RecursionError):  # Python's `json` writes NaN, which is no JSON. It becomes null.
            if b"NaN" in data:
                return _parse(msgspec.json.encode(json.loads(data)), _File)
        raise


def _is_coco(file: _File) -> bool:
    """Whether there are records of images, and of annotations or categories. Lists of anything else are a table's."""
    lists = file.images, file.annotations or file.categories
    return all(items and bytes(items[0]).startswith(b"{") for items in lists)


class _Reader:
    """Gathers the images of some files. Classes are united by name."""

    def __init__(self, listing: Listing, options: SourceOptions, kinds: Kinds) -> None:
        self._listing, self._options, self._kinds = listing, options, kinds
        self.entries: list[Entry] = []
        self.splits: list[str] = []
        self.image_ids: dict[str, int | str] = {}
        """By the entry's origin."""
        self.classes: dict[str, int] = {}
        self.readings: list[_Reading] = []
        """Those of the files that have annotations."""
        self.outlined = 0

    def add(self, path: str, split: str, file: _File) -> None:
        images = [_parse(text, _Image) for text in file.images]
        reading = _Reading(self._labels(file), self._options.instances)
        objects = {str(one.id): _ImageObjects(reading, (one.height or 0, one.width or 0)) for one in images}
        faults = self._attach(path, file.annotations or [], objects, reading)
        if file.annotations:
            self.readings.append(reading)
        names = [image.name for image in images]
        finder, folder = self._image_folder(path, names)
        for image, name in zip(images, names, strict=True):
            origin = f"{path}, image {image.id}"
            if origin in self.image_ids:
                raise BadValueError(f"two images have the id {image.id}. Give each its own.")
            self.image_ids[origin] = image.id
            found, fault = only_image(_find(finder, name, folder), name, folder)
            annotation = objects[str(image.id)] if file.annotations else None
            self.entries.append(Entry(redact(name), origin, found, annotation, faults.get(str(image.id), fault)))
        self.splits += [split] * len(images)

    def _labels(self, file: _File) -> dict[int, int]:
        names: dict[int, str] = {}
        for category in (_parse(text, _Category) for text in file.categories or ()):
            if names.setdefault(category.id, str(category.name)) != str(category.name):
                raise BadValueError(f"two categories have the id {category.id}. Give each its own.")
        distinct = told_apart(dict(sorted(names.items())))
        return {number: self.classes.setdefault(name, len(self.classes)) for number, name in distinct.items()}

    def _attach(
        self, path: str, texts: list[msgspec.Raw], objects: dict[str, _ImageObjects], reading: _Reading
    ) -> dict[str, str]:
        """Give each annotation to its image. Returns the images' faults, by id."""
        faults, orphans, plain = {}, [], []
        if texts and (other := _parse(texts[0], dict).keys() & {"caption", "segments_info"}):
            raise BadValueError(f"its annotations hold {other.pop()}, which is not read. Give the file of instances.")
        for text in texts:
            link = _parse(text, _Link)
            if (key := str(link.image_id)) not in objects:
                orphans.append(key)
                continue
            objects[key].texts.append(text)
            if link.category_id not in reading.labels:
                faults[key] = (
                    f"an annotation has the category_id {link.category_id}, which is not among the categories "
                    f"({some(reading.labels) or 'none'}). Add it there."
                )
            if link.keypoints:
                reading.joints = max(reading.joints, (bytes(link.keypoints).count(b",") + 1) // 3)
            if reading.has_masks and not _DIGIT.search(link.segmentation):
                plain.append(key)
        self.outlined += len(texts) - len(orphans) - len(plain)
        if plain:
            self._listing.notices.append(
                f"{path}: {counted(len(plain), 'annotation')} without a segmentation will have an empty mask, "
                f"such as one of image {plain[0]}."
            )
        if orphans:
            found = f"it has {counted(len(orphans), 'annotation')} whose image_id is not among its images"
            if not is_skipping():
                raise BadValueError(f"{found}: {some(orphans)}. Correct that, or pass over it with --on-error skip.")
            self._listing.notices.append(f"{path}: {found}, left out: {some(orphans)}.")
        return faults

    def _image_folder(self, path: str, names: list[str]) -> tuple[CellFinder, str]:
        """Of the folders in which exports keep their images, the one that has most of them, and how to look in it."""
        root = self._options.root and files.absolute(self._options.root)
        tried, plain = names[:: 1 + len(names) // _NAMES_TRIED], image_finder(None, self._kinds)
        hits = {at: sum(len(_find(plain, name, at)) == 1 for name in tried) for at in _usual_folders(path, root)}
        best = max(hits, key=hits.__getitem__)
        # A search of all that is below --root comes last, since it may find another split's image of the same name.
        return (plain, best) if hits[best] else (image_finder(root, self._kinds), root or files.parent(path))


def _find(finder: CellFinder, name: str, folder: str) -> list[str]:
    found = finder.find(name, folder)
    if found or "/" not in name:
        return found
    # A path from another machine, or one that starts above the folder of the images.
    is_foreign = re.match(r"/|\.\./|[A-Za-z]:/", name) is not None
    first, _, rest = name.partition("/")
    while rest and not found and (is_foreign or first == stem(base_name(folder))):
        found = finder.find(rest, folder)
        first, _, rest = rest.partition("/")
    return found


def _usual_folders(path: str, root: str | None) -> Iterator[str]:
    """Where the images of annotations/instances_val2017.json may be: beside it, in images/, in val2017/ and so on."""
    beside, subset = files.parent(path), stem(base_name(redact(path))).rpartition("_")[2]
    if not files.can_list(root or beside):
        yield root or beside
        return
    for base in [root] if root else filter(files.can_list, (beside, files.parent(beside))):
        for inner in (subset, f"images/{subset}", "", "images", "data"):
            if not inner or files.is_folder(files.join(base, inner)):
                yield files.join(base, inner) if inner else base


def splits_of_files(names: Sequence[str]) -> list[str]:
    """The splits of files such as instances_val2017.json or valid/_annotations.coco.json."""
    words = [split_word(base_name(name)) for name in names]
    return words if len(set(words) - {""}) > 1 else splits_of_folders(names)
