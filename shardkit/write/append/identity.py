"""Which of a source's samples a dataset already holds. A sample is its name and its content, and it may have moved."""

from collections import Counter
from typing import NoReturn

from shardkit.errors import DataError
from shardkit.sources import files
from shardkit.storage.ranges import Int64s
from shardkit.text import counted, some
from shardkit.write.append.content import Content
from shardkit.write.append.moves import pair_moved
from shardkit.write.append.pairing import Pair, Pairing, Side
from shardkit.write.tasks import LEFT_OUT, Skip

_RANDOM_SAMPLES, _RANDOM_TRIES = 16, 64


def find_new(pairing: Pairing) -> dict[str, Int64s]:
    """By split, the numbers of the source's new samples. Refuses a source in which a stored sample has changed."""
    source = pairing.source
    if changed := _pair_by_name(pairing) or pair_moved(pairing):
        _refuse_changed(pairing, changed)
    _refuse_other_splits(pairing)
    retried = [number for number in source.unpaired() if source.place(number) in pairing.skipped]
    pairing.load(retried, (), are_new=True)
    still_unusable = pairing.unusable.keys() & retried
    unwanted = still_unusable | _left_out(pairing)
    return source.by_split(number for number in source.unpaired() if number not in unwanted)


def _left_out(pairing: Pairing) -> set[int]:
    """The source's samples that the dataset lacks and the transform leaves out."""
    if pairing.request.options.job.transform is None:
        return set()
    lacking = pairing.source.unpaired()
    pairing.load(lacking, (), are_new=True)
    left_out = {number for number in lacking if pairing.unusable.get(number) == LEFT_OUT.reason}
    if left_out:
        pairing.request.notices.add(f"transform= leaves out {counted(len(left_out), 'sample')} of this source.")
    return left_out


def _pair_by_name(pairing: Pairing) -> list[Pair]:
    """Pair the samples that have one name. Returns the pairs whose content differs."""
    source, stored = pairing.source, pairing.stored
    pairs = pairing.link(pairing.find(source.unpaired(), stored.unpaired(), Side.place))
    if not pairs or _has_only_grown(pairing):
        return []
    _ignore_random_fields(pairing, [number for number, _ in pairs[:_RANDOM_SAMPLES]])
    shared = {source.place(number) for number, _ in pairs}  # A table may name a file twice.
    numbers, others = ([n for n in range(len(side.names)) if side.place(n) in shared] for side in (source, stored))
    del shared
    pairing.load(numbers, others, are_new=False)
    pairing.forgive_rounding(pairs)
    del pairs
    pairing.unlink_all()
    pairing.link(pairing.find(numbers, others, lambda side, n: (*side.place(n), side.whole.item(n))))
    changed = pairing.link(pairing.find(numbers, others, Side.place))
    if not pairing.request.settings.skip:
        return changed
    if spoilt := [number for number, _ in changed if number in pairing.unusable]:
        pairing.request.notices.add(
            f"{counted(len(spoilt), 'stored sample')} can no longer be read in the source, and will stay as stored. "
            f"The first is {source.names[spoilt[0]]}."
        )
    return [pair for pair in changed if pair[0] not in pairing.unusable]


def _has_only_grown(pairing: Pairing) -> bool:
    """Whether the source, less its new files, is what an earlier write read: the same names, sizes and times."""
    listing, source = pairing.request.listing, pairing.source
    new = [number for number in source.unpaired() if source.place(number) not in pairing.skipped]
    manifests = pairing.request.out.datasets.values()
    # The first release's appends, which lack the key "append", did not compare every sample.
    read = [w["source"] for one in manifests for w in one.writes if w is one.writes[0] or w.get("append")]
    earlier = {one["fingerprint"] for one in read if sum(one["samples"].values()) == len(source.names) - len(new)}
    if not earlier or listing.fingerprint is None:
        return False
    added = files.Fingerprint()
    for split, numbers in source.by_split(new).items():
        for column in listing.splits[split].take(numbers).columns():
            column.check(added)
    new_rows = Counter(filter(None, (pairing.file_of_row(source.names[number]) for number in new)))
    rows = Counter(map(pairing.file_of_row, source.names if new_rows else ()))
    arrays = {files.join(listing.where, name.removesuffix(":")) for name in new_rows if new_rows[name] == rows[name]}
    return listing.digest.without(arrays.union(added.paths())) in earlier


def _ignore_random_fields(pairing: Pairing, numbers: list[int]) -> None:
    """Find the fields that a transform makes differently each time. A file's name can vouch for those, a row's not."""
    numbers = [number for number in numbers if pairing.file_of_row(pairing.source.names[number]) is None]
    if pairing.request.options.job.transform is None or not numbers:
        return
    seen: dict[int, Content] = {}
    for number, content in pairing.contents(numbers * (_RANDOM_TRIES // len(numbers)), are_new=False):
        if not isinstance(content, Skip):
            pairing.ignored.update(content.differences(seen.setdefault(number, content)))
    if pairing.ignored:
        pairing.request.notices.add(
            f"transform= gives another {some(sorted(pairing.ignored))} each time, so a change there goes unnoticed."
        )


def _refuse_other_splits(pairing: Pairing) -> None:
    """Refuse a sample that the source puts in another split. Only --split may, as it draws a grown source anew."""
    source, stored, out = pairing.source, pairing.stored, pairing.request.out
    for number, other in enumerate(source.partners.tolist()):
        now = source.splits[number]
        before = stored.splits[other] if other >= 0 else now
        if before != now and not (now in pairing.shares and before in pairing.shares):
            raise DataError(
                f"{pairing.origin(number)}: the split {before} holds this sample, as {stored.names[other]!r}, and "
                "--append never moves one. Put it back in that split, or run the conversion into "
                f"{(out.parent or out.store).locate()} again with --overwrite."
            )


def _refuse_changed(pairing: Pairing, changed: list[Pair]) -> NoReturn:
    number, other = changed[0]
    name = pairing.stored.names[other]
    if number in pairing.unusable:
        how = pairing.unusable[number].rstrip(".")
    else:
        [(_, differing, _)] = pairing.compare(changed[:1])
        how = f"the two differ in {some(differing) or 'what transform= gives'}"
    if len(changed) > 1:
        how += f"; {len(changed):,} samples differ in all"
    only = " To add only the new files, list them in --only." if pairing.file_of_row(name) is None else ""
    raise DataError(
        f"{pairing.origin(number)}: the dataset has other content under the name {name!r} ({how}), and --append "
        f"never changes a stored sample. To take the change, run the first conversion again with --overwrite.{only} "
        "If this is another source, convert it to a dataset of its own with --like, and join the two with "
        "shardkit.concat."
    )
