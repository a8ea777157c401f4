"""Several NAME=PATH sources as one: files are paired by {id} or stem, and arrays by row."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from shardkit.errors import DataError, UsageError
from shardkit.options import SourceOptions
from shardkit.sources import files
from shardkit.sources.arrays.rows import Rows, chunk_numbers
from shardkit.sources.columns import Numbers, Paths, Values, first_repeat, pick
from shardkit.sources.kinds import Kinds, renamed
from shardkit.sources.layout.matched import Matched, absorb, pattern_names
from shardkit.sources.layout.partners import PARTNER_ENDING, SEPARATOR, pairing_keys, refuse_several_partners
from shardkit.sources.samples import Listing, Ref, Samples
from shardkit.sources.select import aliases, listed_names
from shardkit.text import counted, left_out, some

Sides = Sequence[tuple[str, Listing]]


def join(sides: Sides, options: SourceOptions, kinds: Kinds) -> Listing:
    """Join named listings, the sides. Samples get the names, order and class folders of the first."""
    first = sides[0][1]
    where = " ".join(f"{name}={side.where}" for name, side in sides)
    joined = Listing(where, [], empty_classes=first.empty_classes, by_row=first.by_row)
    for name, side in sides:
        if side.by_row != first.by_row:
            raise UsageError(
                f"{where}: files are paired by name and arrays by row, so the two cannot be joined. "
                "List the files and their values in a table instead."
            )
        _check_splits(sides[0], (name, side), joined)
        absorb(joined, name, side)
    if isinstance(first, Matched) and not first.by_row:
        _leave_to_partners(first, [side for _, side in sides[1:]], joined.notices)
    taken: dict[str, list[Numbers]] = {}
    for split in first.splits:
        present = [(name, side) for name, side in sides if _own_split(side, split) in side.splits]
        parts = [side.splits[_own_split(side, split)] for _, side in present]
        if first.by_row:
            _check_lengths(present, parts)
        else:
            parts = _pair(present, split, _share_folders(present, parts, kinds), options, kinds, joined.notices, taken)
        joined.splits[split] = _merge(present, parts, joined)
    for name, side in sides:
        if name in taken:
            _check_all_taken(sides[0], (name, side), side.splits[""], np.concatenate(taken[name]), options)
    return joined


def _leave_to_partners(first: Matched, others: list[Listing], notices: list[str]) -> None:
    """Take a_mask.png from the first side's `{id}.png` if another side has it. Tell of files that no side has."""
    parts = (part for side in others for part in side.splits.values())
    near = [part for part in parts if isinstance(part.origins, Paths) and part.origins.root == first.root]
    theirs = {name for part in near for name in part.names.values()}
    if lost := [name for name in first.missed if name not in theirs]:
        notices.append(left_out(first.where, lost, "file", "not matching"))
    first.missed = []
    for split, part in first.splits.items() if theirs else ():
        own = np.flatnonzero([name not in theirs for name in part.names.values()])
        if 0 < len(own) < len(part):
            first.splits[split] = _only(part, own)
            first.values[split] = {name: pick(texts, own) for name, texts in first.values[split].items()}


def _only(part: Samples, own: Numbers) -> Samples:
    """These samples, as if no others had been listed."""
    return replace(part.take(own), rows=np.arange(len(own)), chunks=None, examples=())


def _own_split(side: Listing, split: str) -> str:
    """The split of a side in which to look for the partners of `split`. A pattern without {split} serves them all."""
    return "" if isinstance(side, Matched) and not side.by_row and "" in side.splits else split


def _check_splits(lead: tuple[str, Listing], other: tuple[str, Listing], joined: Listing) -> None:
    (first_name, first), (name, side) = lead, other
    wanted = {_own_split(side, split) for split in first.splits}
    if isinstance(side, Matched) and side.splits.keys() < wanted:
        lacking = [split for split in first.splits if split not in side.splits]
        joined.notices.append(f"{side.where}: nothing matches in the split {some(lacking)}, which will have no {name}.")
    elif side.splits.keys() != wanted:
        one, two = (some([split or "none" for split in each.splits]) for each in (first, side))
        raise DataError(
            f"{joined.where}: {first_name} has the splits {one}, but {name} has {two}. "
            "Join split by split, or give patterns with {split}."
        )


def _check_lengths(sides: Sides, parts: list[Samples]) -> None:
    if len(set(map(len, parts))) > 1:
        counts = ", ".join(f"{side.where} has {len(part):,}" for (_, side), part in zip(sides, parts, strict=True))
        raise DataError(f"Arrays are joined by row, but their rows differ in number: {counts}. Give equal lengths.")


def _merge(sides: Sides, parts: list[Samples], joined: Listing) -> Samples:
    """The sides' fields in one table, under the sides' names. What their paths give is taken once for all."""
    fields: dict[str, Ref] = {}
    from_paths: dict[str, Ref] = {}
    for (name, side), part in zip(sides, parts, strict=True):
        own = dict(part.fields)
        for key in (*pattern_names(side), "label"):
            if len(own) > 1 and key in own and (key != "label" or isinstance(own[key].column, Values)):
                from_paths.setdefault(key, own.pop(key))
        new = renamed(own, name, list(fields))
        if repeated := new.keys() & fields.keys():
            raise UsageError(f"{joined.where}: the name {some(repeated)} is given twice. Give each source its own.")
        fields |= new
    fields |= {key: ref for key, ref in from_paths.items() if key not in fields}
    chunks = next((part.chunks for part in parts if part.chunks is not None), None)
    arrays = [ref.column.array for ref in fields.values() if isinstance(ref.column, Rows)]
    for array in arrays:
        array.group = arrays[0].token
    if len(arrays) == len(fields):
        chunks = chunk_numbers(arrays, parts[0].rows, is_whole_source=True)
    return replace(parts[0], fields=fields, chunks=chunks, open_ended=None)


def _pair(
    sides: Sides,
    split: str,
    parts: list[Samples],
    options: SourceOptions,
    kinds: Kinds,
    notices: list[str],
    taken: dict[str, list[Numbers]],
) -> list[Samples]:
    """Each side's samples, ordered so that partners have the same number.

    `taken` collects the partners in a side that serves several splits, which can be checked only after the last.
    """
    wanted = listed_names(options.only or (), kinds)
    lead, first = parts[0], sides[0][1]
    matches = [np.arange(len(lead))]
    for (name, side), part in list(zip(sides, parts, strict=True))[1:]:
        ours, theirs = lead.names.values(), part.names.values()
        values = [
            each.values.get(_own_split(each, split), {}) if isinstance(each, Matched) else None
            for each in (first, side)
        ]
        is_single = len(ours) == len(theirs) == 1 and values[1] is None and not files.is_folder(side.where)
        keys, their_keys = ([""], [""]) if is_single else pairing_keys((ours, theirs), values, kinds)
        numbers = {key: number for number, key in enumerate(their_keys)}
        partners = np.fromiter((numbers.get(key, -1) for key in keys), np.int64, len(keys))
        is_distinct = len(numbers) == len(their_keys)
        del numbers
        if not (is_distinct and (wanted or partners.min() >= 0)):
            refuse_several_partners(sides[0], (name, side))
        for listed, texts in ((lead, keys), (part, their_keys)):
            _check_distinct(listed, texts)
        unpaired = np.flatnonzero(partners < 0).tolist()
        if lonely := [number for number in unpaired if not wanted or wanted & set(aliases(ours[number], kinds))]:
            raise _no_partner([lead.origin(number) for number in lonely], f"{name}={side.where}")
        if _own_split(side, split) == split:
            _check_all_taken(sides[0], (name, side), part, partners, options)
        else:
            taken.setdefault(name, []).append(partners)
        is_told = is_single or all(each and "id" in each for each in values)
        if partners[0] >= 0 and not is_told and not kinds.bare(theirs[partners[0]]).startswith(kinds.bare(ours[0])):
            notices.append(f"{side.where}: files are paired as {ours[0]} is with {theirs[partners[0]]}.")
        matches.append(partners)
    paired = np.flatnonzero(np.min(matches, axis=0) >= 0)
    return [part.take(partners[paired]) for part, partners in zip(parts, matches, strict=True)]


def _check_all_taken(
    lead: tuple[str, Listing], other: tuple[str, Listing], part: Samples, partners: Numbers, options: SourceOptions
) -> None:
    """Refuse a side with files that are the partner of no sample, or of several."""
    uses = np.bincount(partners[partners >= 0], minlength=len(part))
    if uses.max() > 1:
        raise DataError(
            f"{part.origin(int(uses.argmax()))} would be the partner of files in several splits. "
            "Put {split} in its pattern."
        )
    if not options.only and (spare := np.flatnonzero(uses == 0).tolist()):
        refuse_several_partners(lead, other)
        raise _no_partner([part.origin(number) for number in spare], f"{lead[0]}={lead[1].where}")


def _share_folders(sides: Sides, parts: list[Samples], kinds: Kinds) -> list[Samples]:
    """Where sides name the same folder, give each its own files: a_mask.png to mask, a.jpg to the first."""
    shared = list(parts)
    for number, (name, side) in enumerate(sides):
        sharing = [other for other, listing in sides if files.is_same(listing.where, side.where)]
        if len(sharing) == 1 or not files.is_folder(side.where):
            continue
        stems = [kinds.bare(file).lower() for file in parts[number].names.values()]
        endings = [SEPARATOR.split(text)[-1] for text in stems]
        defaults = [sharing[1] if PARTNER_ENDING.search(text) else sharing[0] for text in stems]
        owners = [
            next((other for other in sharing if other.lower() == ending), default)
            for ending, default in zip(endings, defaults, strict=True)
        ]
        own = np.flatnonzero([owner == name for owner in owners])
        if not len(own):
            raise DataError(
                f"{side.where}: it is given as {some(sharing)}, but no file in it is named like a_{name}.png. "
                "Give each name a folder of its own."
            )
        shared[number] = _only(parts[number], own)
    return shared


def _check_distinct(part: Samples, keys: Sequence[str]) -> None:
    if len(set(keys)) < len(keys) and (pair := first_repeat(keys)):
        raise DataError(
            f"{part.origin(pair[0])} and {part.origin(pair[1])} would have the same partner. "
            "Remove or rename one of them, or give patterns whose {id} tells them apart."
        )


def _no_partner(origins: list[str], side: str) -> DataError:
    return DataError(
        f"{counted(len(origins), 'file')} with no partner in {side}: {some(origins, 3)}. Partners are named like "
        "a.jpg and a.png or a_mask.png, or share the {id} of their patterns. Add them, or choose the samples that have "
        "one with --only."
    )
