"""The splits and classes of a folder that is given without a pattern, and what in that reading is in doubt."""

import glob
import re
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import combinations, groupby, product

from shardkit.errors import DataError
from shardkit.options import SourceOptions
from shardkit.sources import files
from shardkit.sources.archives.store import unpacked_name
from shardkit.sources.files import base_name, stem
from shardkit.sources.layout.caller import caller
from shardkit.sources.layout.splits import (
    beside_split_word,
    have_several_purposes,
    is_split_name,
    purpose,
    split_in_file_name,
)
from shardkit.sources.samples import Listing
from shardkit.storage.store import Tree
from shardkit.text import left_out, some

PARTNER_WORDS = r"masks?|labels?|labelids|segs?|segmentations?|gt|annotations?|annots?|ann|trimaps?|depths?|targets?"
_ROLE_FOLDER = re.compile(
    rf"(^|[^a-z])({PARTNER_WORDS}|images?|imgs?|rgb)($|[^a-z])|^(jpegimages|segmentation|ground.?truth|images|labels)"
)
_MASK_FILE = re.compile(r"[-_. ](mask|seg|segmentation)$", re.IGNORECASE)


@dataclass
class FileGroup:
    """The files of one split: the folder that they lie in, their names, and the fields that their paths give."""

    prefix: str
    names: list[str]
    values: dict[str, list[str | None]] = field(default_factory=dict)


def guess_groups(
    tree: Tree, names: list[str], listing: Listing, options: SourceOptions, in_join: bool
) -> dict[str, FileGroup]:
    """The files of each split, labelled with their first folder."""
    whole = FileGroup("", names)
    _unwrap(tree, {"": whole}, listing)
    groups = _split(tree, whole, listing)
    if "" not in groups:
        _unwrap(tree, groups, listing)
    _classify(tree, groups, listing, options, in_join)
    return groups


def _top(name: str, prefix: str = "") -> str:
    """The first folder of a name after `prefix`, or "" for a file that lies directly there."""
    end = name.find("/", len(prefix))
    return name[len(prefix) : end] if end >= 0 else ""


def _by_top(names: list[str], prefix: str = "") -> dict[str, list[str]]:
    if not prefix and not any("/" in name for name in names):
        return {"": names}
    tops: dict[str, list[str]] = defaultdict(list)
    for top, run in groupby(names, lambda name: _top(name, prefix)):
        tops[top] += run
    return tops


def _folder_pattern(root: str, split: str, group: FileGroup) -> str:
    """The group's folder, as a pattern that stands for those of the other splits too."""
    parts = group.prefix.split("/")[:-1]
    if split not in parts:
        return files.join(root, "/".join(parts)).removesuffix("/")
    at = parts.index(split)
    inner = ["*"] * (len(parts) - at - 1)
    ending = split[len(unpacked_name(root, split)) :]  # A pattern enters an archive only by its suffix.
    return files.join(root, "/".join([*parts[:at], f"{{split}}{ending}", *inner]))


def _wrappers(tree: Tree, group: FileGroup, may_hold_splits: bool) -> tuple[list[str], set[str]]:
    """The folders, one in the other, that hold nearly all of a group, and the classes or splits that the last holds."""
    chain, prefix, names = list[str](), group.prefix, group.names
    while True:
        tops = _by_top(names, prefix)
        if 2 * len(tops.pop("", [])) > len(names):
            return chain, set()
        empty = {_top(f"{name}/", prefix) for name in tree.empty_folders if name.startswith(prefix)}
        top = next(iter(tops))
        if len({*tops, *empty}) > 1 or top in caller().classes or (may_hold_splits and is_split_name(top)):
            return chain, set(tops)
        chain.append(top)
        prefix, names = f"{prefix}{top}/", tops[top]


def _unwrap(tree: Tree, groups: dict[str, FileGroup], listing: Listing) -> None:
    """Pass through folders that would be the only class, where they hold folders that can be the real ones."""
    found = {split: _wrappers(tree, group, not split) for split, group in groups.items()}
    least = min((len(chain) for chain, inner in found.values() if inner), default=0)
    classes = {name for chain, inner in found.values() if len(chain) == least for name in inner}
    passed = {}
    for split, (chain, inner) in found.items():
        if inner & classes and classes.isdisjoint(chain):  # As train/images/cat beside val/cat.
            passed[split] = chain
        else:  # train/train is no class, even where it holds the files.
            passed[split] = chain[: max(least, chain[:1] == [unpacked_name(tree.root, split)])]
    if not any(passed.values()):
        return
    split = max(passed, key=lambda split: (bool(passed[split]), bool(found[split][1])))
    as_class = caller().command(f"{_folder_pattern(tree.root, split, groups[split])}/{{label}}")
    for name, group in groups.items():
        group.prefix += "".join(f"{folder}/" for folder in passed[name])
        if outside := [name for name in group.names if not name.startswith(group.prefix)]:
            listing.notices.append(left_out(tree.root, outside, "file", f"outside {group.prefix}"))
            group.names = [name for name in group.names if name.startswith(group.prefix)]
    listing.notices.append(
        f"{files.join(tree.root, groups[split].prefix[:-1])}: it is passed through, since it has no folder beside it. "
        f"If {passed[split][0]} is the only class, run {as_class}."
    )


def _split(tree: Tree, whole: FileGroup, listing: Listing) -> dict[str, FileGroup]:
    """The files of each split. Splits are the first folders, or for rows the files, that are named as such."""
    names, prefix = whole.names, whole.prefix
    tops, where = _by_top(names, prefix), _folder_pattern(tree.root, "", whole)
    if listing.by_row and list(tops) == [""] and all(map(split_in_file_name, names)):
        groups: dict[str, FileGroup] = {}
        for name in names:
            groups.setdefault(split_in_file_name(name) or "", FileGroup("", [])).names.append(name)
        return groups
    if not (splits := _split_folders(where, tops, listing.notices)):
        return {"": whole}
    if outside := [name for top in tops if top not in splits for name in tops[top]]:
        notice = left_out(where, outside, "sample", f"outside the splits {some(splits)}")
        if paired := _with_masks_beside(where, splits, tops):
            notice += f" To pair them with the files of the same names, run {paired}."
        elif rest := [top for top in tops if top and top not in splits]:
            if any(have_several_purposes(_by_top(tops[top], f"{prefix}{top}/")) for top in rest):
                notice += " They lie in splits of their own. To convert those, give their folder."
            else:
                notice += f" To make each folder a split, run {_each_a_split(where, tops)}."
        listing.notices.append(notice)
    if empty := [folder for folder in tree.empty_folders if is_split_name(folder.removeprefix(prefix))]:
        listing.notices.append(f"{where}: left out the empty split {some(empty)}.")
    return {split: FileGroup(f"{prefix}{split}/", tops[split]) for split in splits}


def _split_folders(where: str, tops: dict[str, list[str]], notices: list[str]) -> list[str]:
    """Those of the first folders that are splits. `train` may be a vehicle, and `test_tube` a class."""
    folders = [top for top in tops if top]
    alike = [top for top in folders if purpose(top) and unpacked_name(where, top) not in caller().classes]
    exact = [top for top in alike if is_split_name(unpacked_name(where, top))]
    plain = [top for top in alike if not beside_split_word(unpacked_name(where, top))]
    if len(exact) > 1 or exact == folders:
        return plain
    if not have_several_purposes(alike):
        if exact:
            others = [top for top in folders if top not in exact]
            notices.append(
                f"{where}: {exact[0]} is taken as a class, like {some(others)} beside it. If they are splits, run "
                f"{_each_a_split(where, tops)}."
            )
        return []
    as_classes = caller().command(f"{where}/{{label}}")
    if len(caller().sources) > 1 and not caller().side:  # The pattern would take the folders beside those given too.
        as_classes = caller().command(
            adding=["--classes", ",".join(sorted(unpacked_name(where, top) for top in folders))]
        )
    extras = set(map(beside_split_word, alike))
    is_one_each = alike == folders and len(set(map(purpose, alike))) == len(alike)  # Such as train and test_stage1.
    splits = alike if len(extras - {""} if is_one_each else extras) <= 1 else plain
    if have_several_purposes(splits) and 2 * len(splits) >= len(folders):
        notices.append(f"{where}: {some(splits)} are taken as splits. If they are classes, run {as_classes}.")
        return splits
    notices.append(
        f"{where}: {some(alike)} are taken as classes. If they are splits, run {_each_a_split(where, tops)}."
    )
    return []


def _with_masks_beside(where: str, splits: list[str], tops: dict[str, list[str]]) -> str:
    """The command for a folder such as train_masks beside train, if there is one."""
    for split, top in product(splits, tops):
        if top not in splits and top.startswith(split) and not caller().side and _sharing_stems(tops, [split, top]):
            return caller().command(f"image={where}/{split}", f"mask={where}/{top}")
    return ""


def _each_a_split(where: str, tops: dict[str, list[str]]) -> str:
    """The command that makes each of the first folders a split, with the folders in them as classes."""
    is_doubled = all(f"{top}/{top}/" in name for top in tops if top for name in tops[top])  # As seg_test/seg_test.
    times = 2 if is_doubled else 1
    is_flat = {"/" not in name.split(f"{top}/" * times, 1)[1] for top in tops if top for name in tops[top]}
    patterns = [f"{where}/{'{split}/' * times}{'*.*' if flat else '{label}'}" for flat in sorted(is_flat)]
    is_one_side = caller().side and len(patterns) > 1  # It takes one pattern.
    return caller().command(*([f"{where}/{{split}}"] if is_one_side else patterns))


def _classify(
    tree: Tree, groups: dict[str, FileGroup], listing: Listing, options: SourceOptions, in_join: bool
) -> None:
    """Label the samples of each split with their first folder."""
    classes: dict[str, set[str]] = {}
    for split, group in groups.items():
        tops = _by_top(group.names, group.prefix)
        loose = tops.pop("", [])
        if not tops or (loose and in_join):
            continue
        where, pattern = files.join(tree.root, group.prefix), _folder_pattern(tree.root, split, group)
        if loose and 2 * len(loose) > len(group.names) and not options.classes:
            raise DataError(
                f"{where}: most samples lie directly in it ({some(loose, 2)}), but others in sub-folders "
                f"({some(tops)}). For all of them without classes, run "
                f"{caller().command(f'{pattern}/**', is_refused=True)}. For the sub-folders as classes, run "
                f"{caller().command(f'{pattern}/{{label}}', is_refused=True)}."
            )
        if loose:
            notice = left_out(where, loose, "file", "lying beside the class folders")
            listing.notices.append(f"{notice} For all files without classes, run {caller().command(f'{pattern}/**')}.")
        group.names = [name for names in tops.values() for name in names]
        group.values["label"] = [top for top, names in tops.items() for _ in names]
        classes[split] = set(tops)
        if not (in_join or set(tops) <= set(caller().classes)):
            _report_folders_in_classes(pattern, group.prefix, tops, listing.notices, has_splits=bool(split))

    known = {name for split in classes if purpose(split) == "train" for name in classes[split]}
    for split, names in classes.items():
        if len(known) > 1 and len(names) == 1 and not names & {*known, *(options.classes or ())}:
            listing.notices.append(f"{tree.root}: {split}/{some(names)} is no class of the training split.")
            del groups[split].values["label"]
    used = {name for names in classes.values() for name in names}
    prefixes = [group.prefix for group in groups.values() if group.values]
    empty = {_top(f"{name}/", at) for at in prefixes for name in tree.empty_folders if name.startswith(at)}
    empty -= {"", *used}
    if empty and not options.frames:
        listing.empty_classes = sorted(empty)
        listing.notices.append(f"{tree.root}: empty class folders keep their ids: {some(listing.empty_classes)}.")
    elif len(used) == 1 and in_join and not caller().classes and _ROLE_FOLDER.search(some(used).lower()):
        for group in groups.values():  # As in masks.zip, which holds masks/.
            group.values.clear()
    elif len(used) == 1 and not (caller().classes or options.label or "label" in dict(options.sidecar or ())):
        split = next(iter(classes))
        unlabelled = caller().command(f"{_folder_pattern(tree.root, split, groups[split])}/**")
        listing.notices.append(
            f"{files.join(tree.root, groups[split].prefix + some(used))}: this folder is the only class. "
            f"If it is no class, run {unlabelled}."
        )


def _report_folders_in_classes(
    where: str, prefix: str, tops: dict[str, list[str]], notices: list[str], has_splits: bool
) -> None:
    """Give a notice of `cat/train/` and `cat/test/`, or of `color/cat/` and `gray/cat/`, whose files would be mixed."""
    top = next(iter(tops))
    first, *others = (list(_by_top(tops[name], f"{prefix}{name}/")) for name in list(tops)[:3])
    inner = [name for name in first if name and not beside_split_word(name)]
    if have_several_purposes(inner) and not has_splits:
        notices.append(
            f"{where}: the folders {some(inner)} in the class {top} are united. To keep them apart as splits, run "
            f"{caller().command(f'{where}/{{label}}/{{split}}')}."
        )
    elif len(first) > 1 and set(map(tuple, others)) == {tuple(first)} and all(first) and not any(map(purpose, tops)):
        notices.append(
            f"{where}: the classes {some(tops)} each hold the folders {some(first)}. If those are the classes, run "
            f"{caller().command(f'{where}/{{group}}/{{label}}')}."
        )


def check_shared_stems(root: str, split: str, group: FileGroup, notices: list[str]) -> None:
    """Refuse, or give a notice of, folders that look like images and their masks rather than classes."""
    tops, where = _by_top(group.names, group.prefix), _folder_pattern(root, split, group)
    tried = (next(iter(tops.values())) if group.values else group.names)[:1000]
    if 0.3 < sum(1 for name in tried if _MASK_FILE.search(stem(name))) / len(tried) < 0.7:
        paired = caller().command(f"image={root}", f"mask={root}")
        notices.append(f"{root}: some files are named as masks. To pair them, run {paired}.")
    if not group.values:
        return
    _refuse_images_and_masks(where, tops, where)
    for top in list(tops)[:3]:
        _refuse_images_and_masks(f"{where}/{{label}}", _by_top(tops[top], f"{group.prefix}{top}/"), where)
    if pair := _sharing_stems(tops, list(tops)[:3]):
        notices.append(
            f"{files.join(root, group.prefix)}: the folders {pair[0]} and {pair[1]} hold files of the same names. They "
            "are taken as classes. For images and masks, give image=FOLDER mask=FOLDER; for videos, add --frames."
        )


def _refuse_images_and_masks(where: str, tops: dict[str, list[str]], above_classes: str) -> None:
    if not (pair := _sharing_stems(tops, [top for top in tops if _ROLE_FOLDER.search(top.lower())][:8])):
        return
    image, mask = sorted(pair, key=lambda top: not re.search("image|img|rgb", top.lower()))
    folders = [glob.escape(name) if "{" in where else name for name in (image, mask)]
    # Where each holds its own splits, as images/train and masks/train do, the join finds them.
    paired = caller().command(f"image={where}/{folders[0]}", f"mask={where}/{folders[1]}", is_refused=True)
    raise DataError(
        f"{where}: the folders {image} and {mask} hold files of the same names, so they look like images and masks. "
        f"To pair them, run {paired}. If they are classes, name them with --classes, or run "
        f"{caller().command(f'{above_classes}/{{label}}', is_refused=True)}."
    )


def _sharing_stems(tops: dict[str, list[str]], folders: list[str]) -> tuple[str, str] | None:
    """Two of these folders that share nearly all their stems."""
    stems = {top: {_MASK_FILE.sub("", stem(base_name(name))) for name in tops[top][:50_000]} for top in folders}
    for first, second in combinations(folders, 2):
        if len(stems[first] & stems[second]) >= 0.9 * max(len(stems[first]), len(stems[second])):
            return first, second
    return None
