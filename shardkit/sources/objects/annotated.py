"""What the annotation formats share: the column of images with their objects, and the listing made of it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import BadSampleError, DataError
from shardkit.formats.roles import BOXES, INSTANCES, KEYPOINTS, PER_BOX
from shardkit.formats.schema import Field
from shardkit.options import SourceOptions
from shardkit.pixels.decode import open_picture
from shardkit.sources import files
from shardkit.sources.columns import BadValueError, Column, Numbers, Values, pick
from shardkit.sources.kinds import Kinds, load_image
from shardkit.sources.layout.caller import caller
from shardkit.sources.layout.splits import SPLIT_WORD, beside_split_word
from shardkit.sources.samples import Listing, Ref, Samples, SourceSample
from shardkit.sources.tables.cells import CellFiles, CellFinder
from shardkit.sources.tables.types import as_utf8, lines_of
from shardkit.text import counted, some

Size = tuple[int, int]
"""Height and width."""
_HEAD_BYTES = 1 << 16
_FIELDS = {
    field.name: field
    for field in (
        Field("boxes", "array", "float32", (None, 4), BOXES.name),
        Field("instances", "array", "uint8", (None, None, None), INSTANCES.name),
        Field("keypoints", "array", "float32", (None, None, 3), KEYPOINTS.name),
        Field("area", "array", "float32", (None,), PER_BOX.name),
        *(Field(name, "array", "int64", (None,), PER_BOX.name) for name in ("box_labels", "category_id")),
        *(Field(name, "array", "uint8", (None,), PER_BOX.name) for name in ("iscrowd", "difficult", "truncated")),
    )
}


class Annotation(ABC):
    """What is said of one image. It goes to the worker that converts the image."""

    file: str | None
    """The file that describes this image alone, if there is one."""

    @abstractmethod
    def objects(self, size: Size) -> SourceSample:
        """The fields that have a row for each object, in an image of this size. Raises BadValueError."""


class Entry(NamedTuple):
    """One sample, as it is listed."""

    name: str
    origin: str
    image: str
    annotation: Annotation | None = None
    fault: str = ""
    """Why it cannot be converted, if that is known without reading the image."""


@dataclass(eq=False)
class AnnotatedImages(Column):
    """Each image and its objects as one dict, since boxes and masks depend on the image's size."""

    entries: Sequence[Entry]
    no_files: CellFiles
    """A column of no images, which holds their kind and the options for reading them."""
    is_costly = True

    def __len__(self) -> int:
        return len(self.entries)

    def get(self, number: int) -> SourceSample:
        entry = self.entries[number]
        if entry.fault:
            raise BadValueError(entry.fault)
        sample = load_image(entry.image, self.no_files.options)
        if entry.annotation is None:
            return sample
        try:
            height, width = open_picture(sample["image"].data, None).size[-2:]
        except BadSampleError as error:
            raise BadSampleError(f"{entry.image}: {error}") from None
        return sample | entry.annotation.objects((height, width))

    def take(self, numbers: Numbers) -> Column:
        return replace(self, entries=pick(self.entries, numbers))

    def check(self, fingerprint: files.Fingerprint) -> None:
        if (faulty := [entry for entry in self.entries if entry.fault]) and not is_skipping():
            others = f" {counted(len(faulty), 'sample')} have such faults." if len(faulty) > 1 else ""
            raise DataError(f"{faulty[0].origin}: {faulty[0].fault}{others} --on-error skip converts the others.")
        replace(self.no_files, names=[entry.image for entry in self.entries]).check(fingerprint)
        for entry in self.entries:
            if entry.annotation and entry.annotation.file:
                fingerprint.add_file(entry.annotation.file)


def is_skipping() -> bool:
    return caller().given.get("on_error") == "skip"


def image_finder(root: str | None, kinds: Kinds) -> CellFinder:
    """Looks up images by name, in any letter case and with or without their suffix."""
    return CellFinder(root, Kinds(image=kinds["image"]))


def only_image(paths: Sequence[str], name: str, folder: str) -> tuple[str, str]:
    """The `image` and `fault` of an entry, from the paths that were found for a name."""
    if len(paths) == 1:
        return paths[0], ""
    if paths:
        return "", f"its image {name!r} could be any of {some(paths)}. Give the right folder with --root."
    return "", f"found no image {name!r} in {folder}. Add it, or give the folder of the images with --root."


def check_size(declared: tuple[float, float], size: Size) -> None:
    """Refuse an annotation that was made for an image of another size. Tools write 0 for a size that they lack."""
    if all(declared) and declared != size:
        cause = "turned, perhaps by its EXIF orientation" if declared == size[::-1] else "resized or replaced"
        raise BadValueError(
            f"it is annotated as {declared[1]:g} wide and {declared[0]:g} high, but the image is {size[1]} wide and "
            f"{size[0]} high, so it was {cause}. Correct one of them."
        )


def head_of(path: str) -> bytes:
    """The start of a file, by which to tell its format. Without zero bytes, UTF-16 looks like UTF-8."""
    try:
        files.size(path)  # Refuses a pipe, which would block when opened.
        with files.open_file(path) as file:
            return file.read(_HEAD_BYTES).replace(b"\0", b"")
    except OSError:  # If the file is needed, its reader reports that.
        return b""


def text_lines(path: str) -> list[tuple[int, str]]:
    """The lines of a text file that are not blank, each with its number."""
    lines = enumerate(lines_of(as_utf8(files.read(path), path)[0]), 1)
    return [(number, line.strip()) for number, line in lines if line.strip()]


def as_boxes(corners: Any) -> NDArray[np.float32]:
    return np.array(corners, np.float32).reshape(-1, 4)


def pixel_boxes(corners: Any) -> NDArray[np.float32]:
    """`as_boxes` for a format that counts in pixels. Scripts that start from YOLO's labels may forget to scale them."""
    if ((boxes := as_boxes(corners)) % 1).any() and boxes.max() <= 1:
        raise BadValueError("all its boxes lie within the first pixel. Multiply them by the image's width and height.")
    return boxes


def split_word(name: str) -> str:
    match = SPLIT_WORD.search(name)
    return match[0].lower() if match else ""


def splits_of_folders(names: Sequence[str]) -> list[str]:
    """For each path, the split that one of its folders is named after, such as `val` for images/val2017/1.jpg, or "".

    Folders such as obj_train_data, whose names say more, count only if they give several splits.
    """
    folders = [name.rpartition("/")[0] for name in names]
    for is_strict in (True, False):
        splits = {}
        for folder in set(folders):
            parts = (part for part in reversed(folder.split("/")) if not (is_strict and beside_split_word(part)))
            splits[folder] = next(filter(None, map(split_word, parts)), "")
        if len(set(splits.values()) - {""}) > (0 if is_strict else 1):
            return [splits[folder] for folder in folders]
    return [""] * len(names)


def by_split(entries: Sequence[Entry], splits: Sequence[str], listing: Listing) -> dict[str, list[Entry]]:
    """The entries of each split. Unless all have one, they stay together."""
    if any(splits) and not all(splits):
        listing.notices.append(
            f"{listing.where}: {entries[splits.index('')].origin} is in no split, so all samples are united. "
            "To keep the splits, convert each by itself, the later ones with --like."
        )
    groups: dict[str, list[Entry]] = {}
    for split, entry in zip(splits if all(splits) else [""] * len(entries), entries, strict=True):
        groups.setdefault(split, []).append(entry)
    return groups


def add_splits(
    listing: Listing,
    splits: Mapping[str, Sequence[Entry]],
    fields: Sequence[str],
    classes: Sequence[str],
    options: SourceOptions,
    kinds: Kinds,
) -> None:
    """Fill in a listing. `fields` are those that the annotations give beside `boxes` and `box_labels`."""
    per_object = ["boxes", "box_labels", *fields]
    listing.options_used |= {"annotations", "root", *(["instances"] if "instances" in fields else [])}
    listing.label_names["box_labels"] = classes
    for split, entries in splits.items():
        column = AnnotatedImages(entries, CellFiles("", [], kinds["image"], options))
        is_annotated = any(entry.annotation for entry in entries)
        if not is_annotated:
            what = f"the split {split}" if split else "it"
            listing.notices.append(f"{listing.where}: {what} has no annotations, so its samples will have no boxes.")
        refs = {name: Ref(column, name) for name in ["image", *(per_object if is_annotated else ())]}
        names, origins = Values([entry.name for entry in entries]), Values([entry.origin for entry in entries])
        listing.splits[split] = Samples(names, origins, refs, declared={name: _FIELDS[name] for name in per_object})
        # The workers are checked for access to one image of each split.
        listing.paths += [entry.image for entry in entries[:1] if entry.image]
