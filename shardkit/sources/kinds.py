"""What a kind of source is, and the column of a kind's files. The table of kinds is `KINDS` in `listing`."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from shardkit.errors import BadSampleError, DataError, redact
from shardkit.options import SourceOptions
from shardkit.sources import files
from shardkit.sources.columns import Paths, presence
from shardkit.sources.files import stem, suffix
from shardkit.sources.samples import ImageFile, Listing, Ref, Samples, SourceSample

_FILES_TRIED = 16


@dataclass(frozen=True, eq=False)
class SourceKind:
    """One kind of input: how to tell it, and how to read it.

    Most kinds need only `load_file`. With it a file converts alone, in class folders, in a join and in a table's cells.
    The functions go to worker processes, so define them at the top level of a module.
    """

    title: str
    """What messages call its files, in the plural."""
    suffixes: Collection[str] = ()
    """In lower case, with the dot."""
    has_signature: Callable[[IO[bytes]], bool] | None = None
    """Tells by its content a file that is given by name and has no known suffix."""

    load_file: Callable[[str, SourceOptions], SourceSample] | None = None
    """Reads the file at a path as one sample."""
    notices_of: Callable[[str], list[str]] | None = None
    """Says what `load_file` leaves out of a file that names its own fields. Only the first file is asked."""
    fields: tuple[str, ...] = ()
    """The fields that `load_file` gives, the main one first. Empty if the files name their own."""
    options: tuple[str, ...] = ()
    """The options that `load_file` reads and that are refused for other kinds."""
    is_video: bool = False
    is_picture: bool = False
    """Whether a file is one encoded image, which can also be a frame under --frames."""

    list_rows: Callable[[Listing, str, str, SourceOptions], dict[str, Samples]] | None = None
    """For a file of many samples: `list_rows(listing, path, prefix, options)` gives its rows, by split.

    The samples' names start with `prefix`. Any notices are added to `listing`.
    """

    list_paths: Callable[[list[str], SourceOptions, "Kinds"], Listing] | None = None
    """Lists the paths that the user gave as a whole, for a kind whose files refer to others or belong together."""
    claims_paths: Callable[[list[str], "Kinds"], bool] | None = None
    """Whether paths, as they were typed, are for `list_paths`. Without it their suffixes decide."""
    list_folder: Callable[[str, list[str], SourceOptions, "Kinds"], Listing] | None = None
    """Lists a folder from its files of this kind. Used only if no other kind finds samples or rows in the folder."""


class Kinds(dict[str, SourceKind]):
    """Source kinds by name. Where a folder has equally many files of two, the earlier one is taken."""

    def of(self, name: str) -> SourceKind | None:
        """The kind that a file's suffix stands for."""
        ending = suffix(redact(name) if "?" in name else name)  # A web address may end in a query.
        for kind in self.values():
            if ending in kind.suffixes:
                return kind
        return None

    def is_sample(self, name: str) -> bool:
        """Whether a file of this name can be one sample."""
        return (kind := self.of(name)) is not None and kind.load_file is not None

    def bare(self, name: str) -> str:
        """The name without its suffix, if that is a known one: "scan.2" keeps its ending."""
        return stem(name) if self.of(name) else name


def titles(kinds: Iterable[SourceKind]) -> str:
    """Such as `videos, images or shards`."""
    *others, last = (kind.title for kind in kinds)
    return f"{', '.join(others)} or {last}" if others else last


def load_image(path: str, options: SourceOptions) -> SourceSample:
    return {"image": ImageFile(path, files.read(path, options.max_sample_bytes))}


@dataclass(eq=False)
class Files(Paths):
    """Files of one kind, each loaded as a dict of its fields. A name of None stands for a sample with no file."""

    kind: SourceKind
    options: SourceOptions
    is_costly = True

    def __post_init__(self) -> None:
        self.holds_video = self.kind.is_video
        self.options = replace(self.options, only=None, classes=None)  # These can be long, and go with every task.

    def get(self, number: int) -> Any:
        assert self.kind.load_file is not None
        if (name := self.names[number]) is None:
            return None
        return self.kind.load_file(files.join(self.root, name), self.options)

    def present(self) -> NDArray[np.bool_] | None:
        return presence(self.names)

    def check(self, fingerprint: files.Fingerprint) -> None:
        fingerprint.add(self.root, filter(None, self.names))

    def fields(self, notices: list[str]) -> dict[str, Ref]:
        """The fields that these files give, under their own names."""
        return {key: Ref(self, key) for key in self.kind.fields or self._keys_of_first(notices)}

    def _keys_of_first(self, notices: list[str]) -> list[str]:
        """The fields in the first file that can be read."""
        failure = None
        for number in [number for number, name in enumerate(self.names) if name][:_FILES_TRIED]:
            files.size(path := super().get(number))  # Refuses a pipe, which would block when opened.
            try:
                keys = list(self.get(number))
                notices += self.kind.notices_of(path) if self.kind.notices_of else []
                return keys
            except BadSampleError as error:
                failure = failure or error
        raise DataError(str(failure))


def renamed(fields: dict[str, Ref], name: str, taken: Sequence[str] = ()) -> dict[str, Ref]:
    """Name a file's fields after the column or joined source that it comes from. `taken` are the names in use.

    One field gets `name`, and several get it as a prefix. A scan's `affine` keeps its name if that is free.
    """
    if list(fields) == ["image", "affine"]:
        return {name: fields["image"], f"{name}_affine" if "affine" in taken else "affine": fields["affine"]}
    return {name if len(fields) == 1 else f"{name}_{key}": ref for key, ref in fields.items()}
