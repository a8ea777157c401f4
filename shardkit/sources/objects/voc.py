"""Pascal VOC: an XML file for each image, in VOC's own folders or beside the image as LabelImg saves it."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from xml.etree import ElementTree

import numpy as np

from shardkit.errors import DataError
from shardkit.options import SourceOptions
from shardkit.sources import files
from shardkit.sources.columns import BadValueError
from shardkit.sources.files import base_name, stem, suffix
from shardkit.sources.kinds import Kinds
from shardkit.sources.layout.caller import caller
from shardkit.sources.objects.annotated import (
    Annotation,
    Entry,
    Size,
    add_splits,
    by_split,
    check_size,
    head_of,
    image_finder,
    only_image,
    pixel_boxes,
    splits_of_folders,
    text_lines,
)
from shardkit.sources.samples import Listing, SourceSample
from shardkit.storage.store import Tree
from shardkit.text import counted, some

_FLAGS = ("difficult", "truncated")
_FLAG_VALUES = {"1": 1, "true": 1, "0": 0, "false": 0, "": 0, "unspecified": 0}
_XML_FOLDER = re.compile(r"(.*/|)(?:annotations?|labels|xmls?)(/.*|)", re.I)
_SPLIT_LIST = re.compile(r"(.*/|)ImageSets/Main/(train|val|valid|validation|test|trainval)\.txt", re.I)


@dataclass
class _Page(Annotation):
    """One XML file."""

    file: str
    labels: dict[str, int]
    """The id of each class name. All pages share it."""
    image_name: str = ""
    size: tuple[float, float] = (0, 0)
    names: list[str] = field(default_factory=list)
    rows: list[list[float]] = field(default_factory=list)
    """Each object's corners and flags."""

    def read(self, root: ElementTree.Element) -> None:
        self.image_name = base_name(_text(root, "filename").replace("\\", "/"))
        self.size = _number(root, "size/height", "0"), _number(root, "size/width", "0")
        # Some tools wrap them in one more element. A person's head, hands and feet are `part`s, not objects.
        for one in root.iter("object"):
            if not (name := _text(one, "name")):
                raise BadValueError("an object has no name. Add it.")
            corners = (_number(one, f"bndbox/{tag}") for tag in ("xmin", "ymin", "xmax", "ymax"))
            self.rows.append([*corners, *(_flag(one, tag) for tag in _FLAGS)])
            self.names.append(name)

    def objects(self, size: Size) -> SourceSample:
        check_size(self.size, size)
        rows = np.reshape(self.rows, (-1, 4 + len(_FLAGS)))
        first, last = rows[:, :2], rows[:, 2:4]
        if inverted := rows[(last < first).any(axis=1), :4].tolist():  # Once shifted, it could pass for an empty box.
            raise BadValueError(f"the bndbox {inverted[0]} is inverted: it ends before it begins. Correct it.")
        # VOC counts pixels from 1, and a box includes its last. Other tools also write 0 for the image's edge.
        edges = np.where(first >= 1, first - 1, np.minimum(first, 0))
        return {
            "boxes": pixel_boxes(np.hstack([edges, last])),
            "box_labels": np.array([self.labels[name] for name in self.names], np.int64),
            **{tag: rows[:, column].astype(np.uint8) for column, tag in enumerate(_FLAGS, 4)},
        }


def _text(element: ElementTree.Element, tag: str) -> str:
    return (element.findtext(tag) or "").strip()


def _number(element: ElementTree.Element, tag: str, default: str = "") -> float:
    try:
        if math.isfinite(number := float(_text(element, tag) or default)):
            return number
    except ValueError:
        pass
    raise BadValueError(f"{tag} is {_text(element, tag)!r}, which is not a number. Correct it.")


def _flag(element: ElementTree.Element, tag: str) -> int:
    if (value := _FLAG_VALUES.get(_text(element, tag).lower())) is None:
        raise BadValueError(f"{tag} is {_text(element, tag)!r}. Give 0 or 1.")
    return value


def _root_of(path: str) -> ElementTree.Element:
    try:
        return ElementTree.fromstring(files.read(path).lstrip(b" \t\r\n"))
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise BadValueError(f"it cannot be read as XML ({error}). Correct it, or save it again as UTF-8.") from None


def is_voc(path: str) -> bool:
    return re.search(rb"<annotation[\s>]", head_of(path)) is not None


def list_voc(listing: Listing, tree: Tree, options: SourceOptions, kinds: Kinds) -> None:
    """Add a sample for each XML file, or for each name in the lists of ImageSets/Main."""
    names = [name for name in tree.names if suffix(name) == ".xml"]
    reader, entries = _Reader(tree, options, kinds), dict[str, Entry]()
    with caller().progress("Reading", len(names), lambda: len(entries)):
        entries.update((name, entry) for name in names if (entry := reader.entry(name)))
    _refuse_shared_images(entries)
    if others := [name for name in names if name not in entries]:
        listing.notices.append(f"{tree.root}: left out XML files that are not Pascal VOC's: {some(others)}.")
    if lists := _split_lists(tree.names):
        splits = _listed_splits(listing, tree.root, lists, entries, reader)
    else:
        splits = by_split(list(entries.values()), splits_of_folders(list(entries)), listing)
        _report_bare_images(listing, tree, list(entries.values()), kinds)
    if not splits:
        raise DataError(f"{tree.root}: found no XML files of Pascal VOC in it. Give the folder that holds them.")
    classes = sorted(reader.labels)
    reader.labels.update({name: number for number, name in enumerate(classes)})
    add_splits(listing, splits, _FLAGS, classes, options, kinds)


class _Reader:
    """Reads XML files, and finds the image of each."""

    def __init__(self, tree: Tree, options: SourceOptions, kinds: Kinds) -> None:
        self._top, self._root = tree.root, options.root and files.absolute(options.root)
        self._finder = image_finder(self._root, kinds)
        self.labels: dict[str, int] = {}

    def entry(self, name: str) -> Entry | None:
        """None for an XML file of another kind."""
        page, fault = _Page(files.join(self._top, name), self.labels), ""
        try:
            if (root := _root_of(page.file)).tag != "annotation":
                return None
            page.read(root)
            self.labels.update(dict.fromkeys(page.names, 0))
        except BadValueError as error:
            fault = str(error)
        entry = self.image_entry(stem(name), page.file, page.image_name)
        return entry._replace(annotation=page, fault=fault or entry.fault)

    def image_entry(self, key: str, origin: str, stated: str = "") -> Entry:
        """The image of the XML file `key`.xml. It has that stem, or else the name that the file states."""
        folder, _, own = key.rpartition("/")
        names = [stated, own] if stem(stated) == own else [own, stated]
        places = (place + name for name in filter(None, names) for place in self._places(folder))
        found = next(filter(None, (self._finder.find(place, self._top) for place in places)), [])
        image, fault = only_image(found, own, self._root or self._top)
        name = image.removeprefix(files.join(self._root or self._top, "")) if image else key
        is_outside = name == image or name.startswith("../")
        return Entry(base_name(name) if is_outside else name, origin, image, fault=fault)

    def _places(self, folder: str) -> Iterator[str]:
        """The folders in which an XML file's image may be, each ending in a slash unless it is the top."""
        yield folder and f"{folder}/"
        for path in (folder, f"../{base_name(self._top)}/{folder}".rstrip("/")):
            if match := _XML_FOLDER.fullmatch(path):
                yield from (f"{match[1]}{images}{match[2]}/" for images in ("JPEGImages", "images", "imgs", "img"))
        if self._root or "/" not in folder:
            yield ""


def _refuse_shared_images(entries: dict[str, Entry]) -> None:
    """A file whose own image is gone may lead to another's. If only one of them has the image's stem, that is right."""
    claims = defaultdict(list)
    for name, entry in entries.items():
        claims[entry.image].append(name)
    for image, names in claims.items():
        own = [name for name in names if stem(base_name(name)) == stem(base_name(image))]
        for name in names if image and len(names) > 1 else ():
            if own != [name]:
                fault = f"{some(names)} all lead to the image {image}. Add the missing one, or delete a file."
                entries[name] = entries[name]._replace(fault=fault)


def _split_lists(names: Sequence[str]) -> dict[str, tuple[str, str]]:
    """For each list of a split, the folder that holds its ImageSets and the split."""
    lists = {name: (match[1], match[2].lower()) for name in names if (match := _SPLIT_LIST.fullmatch(name))}
    divided = {base for base, split in lists.values() if split == "train"}
    return {name: (base, split) for name, (base, split) in lists.items() if split != "trainval" or base not in divided}


def _listed_splits(
    listing: Listing, top: str, lists: dict[str, tuple[str, str]], entries: dict[str, Entry], reader: _Reader
) -> dict[str, list[Entry]]:
    by_key = {stem(name).lower(): name for name in entries}
    splits, unlisted = defaultdict(list), dict.fromkeys(entries)
    for list_name, (base, split) in lists.items():
        listing.digest.add_file(path := files.join(top, list_name))
        lines = {line.replace("\\", "/"): number for number, line in text_lines(path)}
        keys = {line: f"{base}Annotations/{line}" for line in lines}
        names = {line: by_key.get(key.lower()) or by_key.get(stem(key).lower()) for line, key in keys.items()}
        is_annotated = any(names.values())  # VOC's test sets come without annotations.
        for line, name in names.items():
            entry = entries[name] if name else reader.image_entry(keys[line], f"{path}, line {lines[line]}")
            if is_annotated and not name:
                entry = entry._replace(fault=f"there is no {keys[line]}.xml. Add it, or delete the line.")
            splits[split].append(entry)
            unlisted.pop(name or "", None)
    if unlisted:
        whole = caller().command(files.parent(files.join(top, next(iter(unlisted)))))
        listing.notices.append(
            f"{top}: left out {counted(len(unlisted), 'XML file')} in no split of ImageSets/Main: {some(unlisted, 3)}. "
            f"For all of them as one dataset, run {whole}."
        )
    return splits


def _report_bare_images(listing: Listing, tree: Tree, entries: Sequence[Entry], kinds: Kinds) -> None:
    used = {entry.image for entry in entries if entry.image}
    folders = set(map(files.parent, used))
    paths = (files.join(tree.root, name) for name in tree.names if kinds.of(name) is kinds["image"])
    if bare := [path for path in paths if path not in used and files.parent(path) in folders]:
        listing.notices.append(
            f"{tree.root}: left out {counted(len(bare), 'image')} with no XML file: {some(bare, 3)}."
        )
