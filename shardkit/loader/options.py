"""A Loader's surroundings: `IOOptions`, which change its speed and never its results, and its rank."""

import os
import sys
from dataclasses import dataclass
from typing import Literal, NamedTuple

from shardkit.errors import UsageError, check_choice, whole_number
from shardkit.parallel.system import available_memory, granted_cores, usable_cores
from shardkit.storage.ranges import CacheSettings
from shardkit.text import parse_size

_FEWEST_THREADS = 8  # An SSD needs about this many requests at once, however few the cores.
_MOST_THREADS = 16  # Beyond this the threads mostly wait for the GIL.
_CACHEABLE_SHARE = 0.8


@dataclass(frozen=True, kw_only=True)
class IOOptions:
    """How a Loader reads. The defaults suit a local SSD."""

    threads: int | None = None
    """Threads that read, check, decode and transform. By default one per core, from 8 (1 in Ray or Dask) to 16."""
    processes: int = 0
    """Worker processes, for a transform that holds the GIL. They are spawned, never forked."""
    memory: int | str = "1GB"
    """The most that batches read ahead may take. Two batches are always allowed."""
    page_cache: bool | Literal["auto"] = "auto"
    """False reads by direct IO where that works. "auto" does so when the dataset would not fit in memory."""
    cache_dir: str | os.PathLike[str] | None = None
    """A local folder that keeps what is read from a URL, for later epochs and the host's other ranks."""
    cache_size: int | str | None = None
    """The most that the folder may hold. By default half of its disk's free space."""
    resident: bool = False
    """Read and check every sample once, when the first pass begins, and keep them in memory or on the device."""
    checksums: bool = True
    timeout: float | None = 300.0
    """Seconds without any progress after which the Loader raises. None waits for ever."""

    def __post_init__(self) -> None:
        if self.threads is not None:
            whole_number("threads", self.threads)
        whole_number("processes", self.processes, least=0)
        parse_size(self.memory, "memory")
        if self.cache_size is not None:
            parse_size(self.cache_size, "cache_size")
            if self.cache_dir is None:
                raise UsageError("cache_size limits the local cache, which is off. Give cache_dir too.")
        check_choice("page_cache", self.page_cache, ("auto", True, False))
        check_choice("resident", self.resident, (True, False))
        if self.timeout is not None and not (isinstance(self.timeout, int | float) and self.timeout > 0):
            raise UsageError(f"timeout must be a number of seconds above 0, or None, not {self.timeout!r}.")


def thread_count(io: IOOptions) -> int:
    return io.threads or min(granted_cores() or max(usable_cores(), _FEWEST_THREADS), _MOST_THREADS)


def cache_settings(io: IOOptions) -> CacheSettings | None:
    if io.cache_dir is None:
        return None
    size = None if io.cache_size is None else parse_size(io.cache_size, "cache_size")
    return CacheSettings(os.path.abspath(os.path.expanduser(io.cache_dir)), size)


def wants_direct_io(io: IOOptions, dataset_bytes: int, reads_runs: bool) -> bool:
    """Whether to bypass the page cache.

    A cache that cannot hold a shuffled dataset only costs copies. Long runs, though, are read ahead into it.
    """
    if io.page_cache != "auto":
        return not io.page_cache
    return not reads_runs and dataset_bytes > _CACHEABLE_SHARE * available_memory()


def torch_process_group() -> tuple[int, int] | None:
    """The rank and world size of torch's process group, if the program has started one. Imports nothing."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def jax_process_group() -> tuple[int, int] | None:
    """The index and count of JAX's processes, if the program has called `jax.distributed.initialize`."""
    # Asked first, because `process_index` starts JAX's backends, after which `initialize` is refused.
    if (distributed := sys.modules.get("jax.distributed")) is not None and distributed.is_initialized():
        return sys.modules["jax"].process_index(), sys.modules["jax"].process_count()
    return None


class Turn(NamedTuple):
    """Which of the copies of a Loader this is, where several take turns to give an epoch's batches."""

    number: int
    copies: int


def dataloader_turn() -> Turn | None:
    """This worker's place, if torch's DataLoader runs it over an IterableDataset. Imports nothing."""
    data = sys.modules.get("torch.utils.data")
    if data is not None and (worker := data.get_worker_info()) and isinstance(worker.dataset, data.IterableDataset):
        return Turn(worker.id, worker.num_workers)
    return None


def resolve_ranks(rank: int | None, world_size: int | None, group: tuple[int, int] | None) -> tuple[int, int, str]:
    """Rank, world size and where they came from: the arguments, else the process group, else torchrun's variables.

    SLURM's and MPI's variables are not used, because their tasks may be unrelated jobs.
    """
    if rank is not None or world_size is not None:
        return *checked_ranks(rank, world_size), "the arguments"
    variables = {name: os.environ.get(name) or None for name in ("RANK", "WORLD_SIZE")}
    given = {name: _number(name, text) for name, text in variables.items() if text is not None}
    if group is not None:
        actual = dict(zip(variables, group, strict=True))
        if any(actual[name] != value for name, value in given.items()):
            raise UsageError(
                f"The process group says rank {group[0]} of {group[1]}, but the environment says "
                f"{_listed(given)}. Unset those variables, or pass rank= and world_size=."
            )
        return *group, "the process group"
    if len(given) == 1 and given != {"WORLD_SIZE": 1}:
        raise UsageError(
            f"The environment has {_listed(given)}, but not both RANK and WORLD_SIZE, and there is no process group. "
            "Set both, start the process group before iterating, or pass rank= and world_size=."
        )
    return *checked_ranks(given.get("RANK"), given.get("WORLD_SIZE", 1)), "RANK and WORLD_SIZE"


def checked_ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if world_size is None or (rank is None and world_size != 1):
        raise UsageError(
            f"rank={rank} and world_size={world_size}: give both, or neither. "
            "world_size=1 alone reads the whole dataset on this rank."
        )
    rank, world_size = whole_number("rank", rank or 0, least=0), whole_number("world_size", world_size)
    if rank >= world_size:
        raise UsageError(f"Rank {rank} does not exist in a world of size {world_size}: ranks count from 0.")
    return rank, world_size


def even_share(items: range, rank: int, world_size: int) -> range:
    """A rank's run of the items. Lengths differ by at most one, and the longer come first."""
    share, extra = divmod(len(items), world_size)
    first = rank * share + min(rank, extra)
    return items[first : first + (share + 1 if rank < extra else share)]


def _number(name: str, text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise UsageError(f"The environment variable {name} is {text!r}, not a number. Correct or unset it.") from None


def _listed(given: dict[str, int]) -> str:
    return ", ".join(f"{name}={value}" for name, value in given.items())
