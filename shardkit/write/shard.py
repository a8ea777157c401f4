"""Writes one shard and its piece of the index, and tells which shards of an interrupted run are finished."""

import os
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Any, NamedTuple

from shardkit.errors import DamagedError, DataError, ShardkitError
from shardkit.formats.block import Block
from shardkit.formats.container import Record, ShardWriter
from shardkit.formats.containers import CONTAINERS
from shardkit.formats.index.build import IndexBuilder
from shardkit.formats.index.index import Index
from shardkit.formats.manifest import WORK_FOLDER, ShardInfo
from shardkit.formats.schema import Field
from shardkit.parallel.background import Background
from shardkit.parallel.executor import TaskState
from shardkit.parallel.threads import in_order
from shardkit.sources.columns import BadValueError
from shardkit.storage.store import Store
from shardkit.storage.urls import is_url
from shardkit.write.blocks import prepare_block, samples_per_block
from shardkit.write.recipe.recipe import Recipe
from shardkit.write.tasks import LEFT_OUT, SampleTask, Skip, load_samples

_WRITE_BACK_EVERY = 8 << 20
_CHECKED_AT_ONCE = 16


@dataclass
class Omissions:
    """The samples that were not stored whole, or not at all, as a manifest lists them."""

    skipped: list[dict[str, Any]] = field(default_factory=list)
    truncated: list[dict[str, Any]] = field(default_factory=list)
    left_out: int = 0

    def add(self, row: int, name: str, skip: Skip) -> None:
        if skip == LEFT_OUT:
            self.left_out += 1
        else:
            self.skipped.append({"row": row, "name": name, "reason": skip.reason})

    def extend(self, other: "Omissions") -> None:
        self.skipped += other.skipped
        self.truncated += other.truncated
        self.left_out += other.left_out


class OpenShard:
    """A shard that is being written, with what its piece of the index will hold."""

    def __init__(self, file: IO[bytes], container: str, fields: Sequence[Field]) -> None:
        self.writer, self.index = ShardWriter(file, CONTAINERS[container], fields), IndexBuilder(fields)
        self.omissions = Omissions()
        self._file, self._sent = file, 0

    def add(self, item: Block | Record) -> None:
        if isinstance(item, Block):
            self.index.add_block(self.writer.add_block(item))
        else:
            with closing(item):
                self.index.add(self.writer.add(item))
        if self.writer.size - self._sent >= _WRITE_BACK_EVERY:
            self._sent = _start_write_back(self._file, self._sent, self.writer.size)


@contextmanager
def new_shard(
    store: Store, name: str, container: str, fields: Sequence[Field], expected: ShardInfo | None = None
) -> Iterator[OpenShard]:
    """Publish a shard and then its piece of the index, whose presence says that the shard is finished."""
    with store.publish(name) as file:
        shard = OpenShard(file, container, fields)
        yield shard
        shard.writer.finish()
        size, checksum = shard.writer.size, shard.writer.checksum
        if expected and (size, checksum) != (expected.size, expected.checksum):
            raise DataError(
                f"{store.locate(name)}: written again, the shard differs from the one that was lost, so "
                "the source or an image library has changed. Restore it from a copy, or convert with --overwrite."
            )
    if expected is None:
        meta = {"size": size, "checksum": checksum, "skipped": []}
        meta |= {key: value for key, value in vars(shard.omissions).items() if value}
        with store.child(WORK_FOLDER).publish(_piece_name(name)) as file:
            shard.index.write(file, meta)


@dataclass
class ShardTask(SampleTask[None]):
    """Writes some of a source's samples as one shard."""

    store: Store
    name: str
    container: str
    recipe: Recipe
    expected: ShardInfo | None = None
    """In a repair, the lost shard that this one must equal. The index exists already, so no piece is written."""

    def __call__(self, state: TaskState) -> None:
        work = self.store.child(WORK_FOLDER)
        opened = new_shard(self.store, self.name, self.container, self.recipe.fields, self.expected)
        with opened as shard, closing(self._prepared(state, work)) as prepared:
            for number, item in prepared:
                if isinstance(item, Skip):
                    shard.omissions.add(**self.entry(number), skip=item)
                else:
                    shard.add(item)
            shard.omissions.truncated += self.truncated()

    def _prepared(self, state: TaskState, work: Store) -> Generator[tuple[int, Block | Record | Skip]]:
        """The samples in order, with their numbers: in blocks for as long as that works, and then one by one.

        Only the second way can name or skip a bad sample, so it takes over at the block that has one.
        """
        prepare, done = partial(self.recipe.prepare, spool=work.spool), 0
        with closing(self.samples):
            with suppress(ShardkitError, BadValueError, MemoryError), closing(self._in_blocks(prepare, state)) as items:
                for item in items:
                    yield done, item
                    state.done = done = done + (len(item) if isinstance(item, Block) else 1)
            with closing(load_samples(self, prepare, state, self._memory_of, first=done)) as records:
                yield from enumerate(records, done)

    def _in_blocks(self, prepare: Callable[..., Record], state: TaskState) -> Generator[Record | Block]:
        """The first sample, which a shard stores with more than the others, and then blocks until one will not do."""
        samples, recipe = self.samples, self.recipe
        if self.has_died or len(samples) < 2 or not (size := samples_per_block(recipe, samples, self.settings)):
            return
        yield prepare(samples.load(0), int(samples.rows[0]), samples.name(0), samples.origin(0))
        starts = range(1, len(samples), size)

        def load(number: int) -> Block | None:
            state.check()
            return prepare_block(recipe, samples, slice(starts[number], starts[number] + size), self.container)

        with closing(in_order(load, len(starts), state, lambda block: block.nbytes if block else 0)) as blocks:
            for block in blocks:
                if block is None:
                    return
                yield block

    def _memory_of(self, record: Record) -> int:
        """The bytes that a record holds in memory. Its videos wait in temporary files instead."""
        held = (record.payloads.get(field.name) for field in self.recipe.fields if not field.is_video)
        return sum(payload.size for payload in held if payload is not None)


class FinishedShard(NamedTuple):
    info: ShardInfo
    omissions: Omissions


def open_piece(store: Store, shard: str) -> Index:
    return Index.open(store.child(WORK_FOLDER), _piece_name(shard))


def _finished_shard(store: Store, shard: str) -> FinishedShard | None:
    """None unless both the shard and its piece of the index are whole."""
    if store.child(WORK_FOLDER).size(_piece_name(shard)) is None:
        return None
    try:
        piece = open_piece(store, shard)
        piece.check_all()
    except DamagedError:
        return None
    info = ShardInfo(shard, piece.meta["size"], piece.meta["checksum"], piece.columns["row"].rows)
    omissions = Omissions(piece.meta["skipped"], piece.meta.get("truncated", []), piece.meta.get("left_out", 0))
    return FinishedShard(info, omissions) if store.size(shard) == info.size else None


def finished_shards(store: Store, shards: Sequence[str]) -> list[FinishedShard | None]:
    """Look for each shard. On an object store that takes four round trips, so several are checked at once."""
    with Background(_CHECKED_AT_ONCE if is_url(store.locate()) else 1) as threads:
        return list(threads.map(partial(_finished_shard, store), shards))


def _piece_name(shard: str) -> str:
    return f"{shard}.index"


def _start_write_back(file: IO[bytes], start: int, stop: int) -> int:
    """Start writing a range to disk, so that the final fsync does not leave a core idle.

    Linux answers DONTNEED for unwritten pages by writing them out, and does not drop them from the cache.
    """
    with suppress(AttributeError, OSError):
        os.posix_fadvise(file.fileno(), start, stop - start, os.POSIX_FADV_DONTNEED)
    return stop
