"""Tells which annotation format a source has, and advises on a folder that is converted without its annotations."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from shardkit.errors import DataError, UsageError, redact
from shardkit.options import SourceOptions
from shardkit.sources import files
from shardkit.sources.files import suffix
from shardkit.sources.kinds import Kinds
from shardkit.sources.layout.caller import caller
from shardkit.sources.layout.patterns import Matches, Pattern, is_pattern
from shardkit.sources.objects import coco, voc, yolo
from shardkit.sources.samples import Listing
from shardkit.storage.store import Tree
from shardkit.storage.urls import is_web
from shardkit.text import some

_SIDE_SUFFIXES = (".xml", ".json", ".txt")
_MOST_JSON_FILES = 16  # More are sidecars, and each would have to be opened.


def list_annotated(given: list[str], options: SourceOptions, kinds: Kinds) -> Listing | None:
    """COCO's JSON files, a data.yaml, or a folder under --annotations. None for any other source."""
    suffixes = {suffix(redact(path)) for path in given}
    if not (options.annotations or suffixes == {".json"} or suffixes <= set(yolo.YAML_SUFFIXES)):
        return None
    if not all(is_pattern(path) or files.exists(path) for path in given):
        return None
    if options.root and not (is_web(options.root) or files.is_folder(options.root)):
        raise UsageError(f"--root {options.root}: there is no such folder. Give the folder of the images.")
    paths = list(dict.fromkeys(map(files.absolute, given)))
    listing, is_folder = Listing(some(paths, 3), paths), files.is_folder(paths[0])
    if is_folder and not options.annotations:
        return None
    if suffixes == {".json"} and options.annotations in (None, "coco"):
        splits = _coco_splits(given)
        listing.paths = list(splits)
        is_likely = options.annotations or coco.may_be_coco(listing.paths[0])
        return listing if is_likely and coco.list_coco(listing, splits, options, kinds) else None
    if len(paths) == 1 and is_folder:
        _list_folder(listing, files.walk(paths[0]), options, kinds)
    elif len(paths) == 1 and suffixes <= set(yolo.YAML_SUFFIXES) and options.annotations in (None, "yolo"):
        yolo.list_yaml(listing, paths[0], options, kinds)
    else:
        raise UsageError(
            f"{listing.where}: annotations are read from COCO's JSON files, from one data.yaml, or from one folder or "
            "archive under --annotations. Give one of those."
        )
    return listing


def _coco_splits(given: list[str]) -> dict[str, str]:
    """The path of each file, with its split. One file that is given by name has none."""
    if any(map(is_pattern, given)):
        patterns = list(map(Pattern.parse, given))
        found = Matches.under(patterns, lambda name: suffix(name) == ".json")
        found.add_all(patterns)
        splits = found.values.get("split") or coco.splits_of_files(found.names)
        return {files.join(found.root, name): split or "" for name, split in zip(found.names, splits, strict=True)}
    paths = list(map(files.absolute, given))
    splits = coco.splits_of_files(["/".join(redact(path).split("/")[-3:]) for path in paths])
    return dict(zip(paths, splits if len(set(splits)) > 1 else [""] * len(paths), strict=True))


def _list_folder(listing: Listing, tree: Tree, options: SourceOptions, kinds: Kinds) -> None:
    if options.annotations == "voc":
        voc.list_voc(listing, tree, options, kinds)
    elif options.annotations == "yolo":
        yolo.list_yolo(listing, tree, options, kinds)
    elif names := coco.coco_files(tree.names, tree.root):
        paths = (files.join(tree.root, name) for name in names)
        coco.list_coco(listing, dict(zip(paths, coco.splits_of_files(names), strict=True)), options, kinds)
    else:
        raise DataError(f"{tree.root}: found no JSON file of COCO's in it. Give that file as the source.")


@contextmanager
def advising_on_annotations(tree: Tree, options: SourceOptions, is_whole: bool) -> Iterator[list[str]]:
    """Around the listing of a folder as plain files. If it holds annotations, gives a notice and adds to any error.

    `is_whole` says that the folder is the only source.
    """
    sides = [name for name in tree.names if name[-6:].lower().endswith(_SIDE_SUFFIXES)] if is_whole else []
    kind = _format_of(Tree(tree.root, sides)) if sides and not options.sidecar else None

    def advice(is_refused: bool) -> str:
        command = caller().command(adding=["--annotations", str(kind).lower()], is_refused=is_refused)
        return f"{tree.root} holds {kind} annotations, which are left out. For its boxes, run {command}."

    try:
        yield [advice(False)] if kind else []
    except (DataError, UsageError) as error:
        if not kind:
            raise
        raise type(error)(f"{error} {advice(True)}") from error


def _format_of(sides: Tree) -> str | None:
    def named(ending: str) -> Sequence[str]:
        return [name for name in sides.names if suffix(name) == ending]

    if named(".xml") and voc.is_voc(files.join(sides.root, named(".xml")[0])):
        return "VOC"
    if named(".txt") and yolo.has_labels(sides.root, named(".txt")):
        return "YOLO"
    return "COCO" if len(named(".json")) <= _MOST_JSON_FILES and coco.coco_files(sides.names, sides.root) else None
