"""What OUT holds, and which of it is shardkit's to delete."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath, PurePosixPath

from shardkit.errors import DamagedError, DataError, ShardkitError, StorageError, UsageError, redact, storage_errors
from shardkit.formats.manifest import (
    COMMIT,
    MANIFEST,
    WORK_FOLDER,
    Manifest,
    commit_manifests,
    finish_commit,
    folders_above,
    read_commit,
    read_manifest,
    splits_in,
)
from shardkit.storage.store import LOCK, TEMPORARY_NAME, Store
from shardkit.storage.urls import is_url
from shardkit.text import Notices, some
from shardkit.write.plan import OWN_NAME, PLAN, Plan, generation_of, index_names, load_plan, save_plan

_SYSTEM_FILES = {WORK_FOLDER, "lost+found", ".DS_Store", "Thumbs.db", "desktop.ini", ".gitkeep", ".gitignore"}


def refuse_overlap(out: Store, sources: Iterable[str]) -> None:
    """Refuse an OUT that lies inside a source or holds one."""
    target = _resolved(out.locate())
    for source in sources:
        path = _resolved(source)
        if target.is_relative_to(path):
            relation = "is" if target == path else "lies inside"
            raise UsageError(f"{out.locate()}: OUT {relation} the source {source}. Choose a folder outside the source.")
        if path.is_relative_to(target):
            raise UsageError(f"{out.locate()}: OUT holds the source {source}. Choose a new or empty folder.")


def _resolved(location: str) -> PurePath:
    return PurePosixPath(redact(location)) if is_url(location) else Path(os.path.realpath(location))


@dataclass
class Destination:
    """OUT, with the finished datasets and the unfinished plan that it holds."""

    store: Store = field(compare=False)
    datasets: dict[str, Manifest]
    """The finished datasets, by split."""
    plan: Plan | None
    """The plan of an unfinished conversion."""
    wrecks: list[str]
    """Folders whose manifest or plan is damaged. Their files are known only by the form of their names."""
    parent: Store | None = field(default=None, compare=False)
    """Where OUT is one split, the folder that holds the splits."""
    siblings: dict[str, Manifest] = field(default_factory=dict)
    """The other splits in `parent`."""
    _locks: list[Callable[[], None]] = field(default_factory=list, compare=False)

    @classmethod
    def survey(cls, store: Store, overwrite: bool) -> "Destination":
        """Look at OUT without changing it, and refuse one that holds only other data."""
        if store.size("") is not None:
            raise UsageError(f"{store.locate()}: OUT is a file. Give a new or empty folder as the last argument.")
        out = cls(store, {}, None, [])
        pending = read_commit(store)
        for split in ("", *splits_in(store)):
            if split not in pending:
                out._add_dataset(split, overwrite)
            elif committed := pending[split]:
                out.datasets[split] = committed
        out._add_siblings()
        try:
            out.plan = load_plan(store)
        except DamagedError:
            if not overwrite:
                raise
            folders = [name for name, size in store.entries().items() if size is None]
            started = [name for name in ("", *folders) if WORK_FOLDER in out.folder(name).entries()]
            out.wrecks += [name for name in started if name not in (*out.datasets, *out.wrecks)]
        if not (out.datasets or out.plan or out.wrecks):
            _refuse_other_data(store, store.entries())
        return out

    def folder(self, split: str) -> Store:
        return self.store.child(split) if split else self.store

    def lock(self, stack: ExitStack, notices: Notices) -> None:
        """Keep other conversions out for the life of `stack`. All the splits of a folder share that folder's lock."""
        if self.parent is not None:
            self._locks.append(stack.enter_context(self.parent.lock(WORK_FOLDER, True, notices)))
        self._locks.append(stack.enter_context(self.store.lock(WORK_FOLDER, bool(self.datasets), notices)))

    def confirm_lock(self) -> None:
        """Raise if another conversion has taken over. Called before each step that cannot be undone."""
        for confirm in self._locks:
            confirm()

    def begin(self, plan: Plan, notices: Notices) -> None:
        """Save the plan, unless another conversion has meanwhile been given the folder of one of its splits as OUT.

        A folder that is not a split yet has a lock of its own. Whoever takes it then looks for this plan, and so of
        two that start together at least one sees the other.
        """
        save_plan(self.store, plan)
        try:
            for split in filter(None, {*plan.splits, *plan.replaced}):
                folder = self.folder(split)
                if folder.child(WORK_FOLDER).size(LOCK) is not None:
                    with folder.lock(WORK_FOLDER, False, notices):
                        pass
                is_taken = split not in plan.replaced and folder.size(MANIFEST) is not None
                if is_taken or folder.child(WORK_FOLDER).size(PLAN) is not None:
                    raise just_written(folder)
        except StorageError:
            self.store.child(WORK_FOLDER).delete(PLAN)
            raise
        self.plan = plan

    def commit(self, plan: Plan, manifests: Mapping[str, Manifest]) -> None:
        """Publish the plan's manifests and withdraw those of the splits that it drops, all in one step."""
        dropped = sorted((plan.replaced.keys() - set(plan.splits)) & {*self.datasets, *self.wrecks})
        self.confirm_lock()
        commit_manifests(self.store, {**dict.fromkeys(dropped), **manifests})
        self.datasets |= manifests

    def finish_commit(self) -> None:
        """Complete a commit whose writer was killed. It changes nothing that a reader sees."""
        for store in filter(None, (self.parent, self.store)):
            finish_commit(store, read_commit(store))

    def is_committed(self, plan: Plan) -> bool:
        return all(plan.is_committed_in(self.datasets.get(split)) for split in plan.splits)

    @property
    def is_about_to_replace(self) -> bool:
        """Whether an overwrite was interrupted while the old dataset was still whole."""
        plan = self.plan
        if plan is None or plan.append or not plan.replaced:
            return False
        return not any(plan.is_committed_in(self.datasets.get(split)) for split in plan.splits)

    def refuse_other_data(self, splits: Iterable[str]) -> None:
        """Refuse to write a split into a folder that holds anything but shardkit's own files."""
        ours = {*self.datasets, *self.wrecks, *(self.plan.splits if self.plan else ())}
        for split in set(splits) - ours:
            names = self.folder(split).entries()
            _refuse_other_data(self.folder(split), names if split else names.keys() & {MANIFEST})

    def refuse_nested_plan(self, splits: Iterable[str]) -> None:
        """Refuse OUT while a conversion into its parent, or into one of its splits, has a plan for the same dataset."""
        folders = [self.folder(split) for split in {*self.datasets, *splits} if split]
        others = [folder for folder in folders if folder.child(WORK_FOLDER).size(PLAN)]
        for above, name in folders_above(self.store):
            with suppress(ShardkitError):  # The credentials may allow no access above OUT.
                if (plan := load_plan(above)) and name in (*plan.replaced, *plan.splits):
                    others.append(above)
        if others:
            raise DataError(
                f"{self.store.locate()}: a conversion into {others[0].locate()} has not finished, and it writes to the "
                f"same dataset. Finish it first or, to give it up, delete {others[0].locate(WORK_FOLDER)}."
            )

    def known_classes(self) -> tuple[str, ...] | None:
        """The classes that have ids here. If OUT is one split, its siblings count too, so that ids agree in all."""
        classes = max((manifest.classes or () for manifest in self.datasets.values()), key=len)
        for other in (manifest.classes or () for manifest in self.siblings.values()):
            if classes and other[: len(classes)] == classes:
                classes = other
        return classes or None

    def own_files(self) -> dict[str, list[str]]:
        """By folder, the shards and index of each dataset here."""
        files = {split: sorted(filter(OWN_NAME.fullmatch, self.folder(split).entries())) for split in self.wrecks}
        for split, manifest in self.datasets.items():
            files[split] = [*(shard.name for shard in manifest.shards), *index_names(manifest)]
        return files

    def with_free_names(self, plan: Plan) -> Plan:
        """The plan with the lowest new generation number whose file names are all free."""
        plan = replace(plan, generation=1 + max(map(generation_of, self.datasets.values()), default=0))
        taken = {dataset.split: self.folder(dataset.split).entries().keys() for dataset in plan.datasets}
        while any(plan.files_among(taken[dataset.split], dataset) for dataset in plan.datasets):
            plan = replace(plan, generation=plan.generation + 1)
        return plan

    def close_plan(self) -> None:
        """Delete what the plan has replaced or, where it was not committed, what it has written. Safe to repeat."""
        plan = self.plan
        if plan is None:
            return
        self.delete_partial_files()
        for dataset in plan.datasets:
            if plan.is_committed_in(self.datasets.get(dataset.split)):
                self._clear(dataset.split, plan.replaced.get(dataset.split, []))
            else:
                self._clear(dataset.split, plan.files_among(self.folder(dataset.split).entries(), dataset))
        if self.is_committed(plan):
            for split in plan.replaced.keys() - set(plan.splits):
                self.datasets.pop(split, None)
                self._clear(split, [MANIFEST, *plan.replaced[split]])
        self._clear("", [])
        self.store.child(WORK_FOLDER).delete(PLAN)
        self.plan = None

    def delete_partial_files(self) -> None:
        """Delete the temporary files and unfinished uploads of writers that were killed."""
        self.confirm_lock()
        for split in {"", *self.datasets, *(self.plan.splits if self.plan else ())}:
            for store in (self.folder(split), self.folder(split).child(WORK_FOLDER)):
                for name in filter(_is_partial, store.entries()):
                    store.delete(name)
                store.abort_uploads(OWN_NAME.match)
            if split:
                self.folder(split).child(WORK_FOLDER).remove_if_empty()

    def _clear(self, split: str, names: Iterable[str]) -> None:
        """Delete the named files and the pieces of the index, and then a split's folders if they are empty."""
        folder = self.folder(split)
        work = folder.child(WORK_FOLDER)
        for name in names:
            folder.delete(name)
        for name, size in work.entries().items():
            if size is not None and name not in (LOCK, PLAN):
                work.delete(name)
        if split:
            work.remove_if_empty()
            folder.remove_if_empty()

    def _add_dataset(self, split: str, overwrite: bool) -> None:
        folder = self.folder(split)
        if folder.size(MANIFEST) is None:
            return
        try:
            manifest = read_manifest(folder)
        except DamagedError as error:
            if not _was_ours(folder):
                return
            if not overwrite:
                raise DamagedError(f"{error} To convert again, add --overwrite.") from error
            self.wrecks.append(split)
            return
        # A dataset that was converted into a sub-folder by a command of its own is not a split of this one.
        if not manifest.foreign and (not split or manifest.split == split):
            self.datasets[split] = manifest

    def _add_siblings(self) -> None:
        own = self.datasets.get("")
        for above, name in folders_above(self.store) if own and own.split else ():
            with suppress(StorageError):  # The credentials may allow no access above OUT.
                siblings = {}
                for split in (split for split in splits_in(above) if split != name):
                    with suppress(ShardkitError):
                        if (manifest := read_manifest(above.child(split))).split == split:
                            siblings[split] = manifest
                if own and own.split == name and (siblings or self.parent is None):
                    self.parent, self.siblings = above, siblings


def just_written(store: Store) -> StorageError:
    return StorageError(f"{store.locate()}: another conversion has just written here. Run the command again.")


def _was_ours(folder: Store) -> bool:
    """Whether an unreadable manifest.json is shardkit's. Other tools use that name too."""
    with storage_errors(folder.locate(MANIFEST), "read"), folder.open(MANIFEST) as file:
        named = b'"format": "shardkit"' in file.read(200)
    return named or any(name.startswith("index") and OWN_NAME.fullmatch(name) for name in folder.entries())


def _is_partial(name: str) -> bool:
    match = TEMPORARY_NAME.fullmatch(name)
    return match is not None and (
        match["final"] in (MANIFEST, PLAN, COMMIT) or OWN_NAME.match(match["final"]) is not None
    )


def _refuse_other_data(folder: Store, names: Iterable[str]) -> None:
    if others := sorted(name for name in names if name not in _SYSTEM_FILES and not _is_partial(name)):
        raise DataError(
            f"{folder.locate()}: the folder holds other data ({some(others, 3)}), which shardkit never overwrites. "
            "Choose a new or empty folder as OUT."
        )
