"""Which part of each step is this process's."""

import os

from shardkit.errors import UsageError, whole_number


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
    return items[first : first + share + (rank < extra)]


def _number(name: str, text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise UsageError(f"The environment variable {name} is {text!r}, not a number. Correct or unset it.") from None


def _listed(given: dict[str, int]) -> str:
    return ", ".join(f"{name}={value}" for name, value in given.items())
