"""--sidecar: fields from the files that are named after a sample's own, such as a.txt beside a.jpg."""

import json
import re
from contextlib import suppress
from functools import cache

from shardkit.errors import BadSampleError, DataError, ShardkitError, UsageError
from shardkit.options import SourceOptions
from shardkit.sources import files
from shardkit.sources.columns import Paths
from shardkit.sources.kinds import Files, Kinds, SourceKind, renamed
from shardkit.sources.samples import Listing, SourceSample, is_too_deep
from shardkit.storage.names import is_hidden
from shardkit.text import counted, some

_TEXTS_TRIED = 32


def without_sidecars(names: list[str], options: SourceOptions) -> list[str]:
    """The files that can be samples themselves."""
    endings = tuple(ending for _, ending in options.sidecar or ())
    return [name for name in names if not name.endswith(endings)] if endings else names


def add_sidecars(listing: Listing, options: SourceOptions, kinds: Kinds) -> None:
    """Add a field for each sidecar, if the samples are files."""
    folders = {
        split: samples.origins for split, samples in listing.splits.items() if isinstance(samples.origins, Paths)
    }
    if not folders:
        return
    listing.options_used.add("sidecar")
    for field, ending in options.sidecar or ():
        if field != "label" and field in listing.field_names():
            raise UsageError(f"--sidecar: {listing.where} already has a field {field}. Choose another name.")
        found = {split: _beside(paths, ending) for split, paths in folders.items()}
        lacking = [
            folders[split].get(at) for split, names in found.items() for at, name in enumerate(names) if not name
        ]
        if len(lacking) == sum(map(len, found.values())):
            raise DataError(
                f"--sidecar {field}={ending}: no sample has such a file, as {files.stem(lacking[0])}{ending} would be. "
                "Give the ending with its dot, such as caption=.txt."
            )
        if lacking:
            listing.notices.append(f"{counted(len(lacking), 'sample')} will have no {field}, such as {lacking[0]}.")
        kind = _kind_of(f"name{ending}", kinds)
        listing.options_used.update(kind.options)
        paths = [files.join(folders[split].root, name) for split, names in found.items() for name in names if name]
        if kind.load_file in (_load_text, _load_json, _load_class):
            _report_encoding(paths, options, listing.notices)
        elif kinds.is_sample(paths[0]):
            _report_spare(paths, ending, options, listing.notices)
        for split, names in found.items():
            fields = listing.splits[split].fields
            fields.pop(field, None)
            if any(names):
                own = Files(folders[split].root, names, kind, options).fields(listing.notices)
                fields |= renamed(own, field, list(fields))
        if field == "label":
            listing.empty_classes = ()


def _report_encoding(paths: list[str], options: SourceOptions, notices: list[str]) -> None:
    """Give a notice if some of the texts are not Unicode, since any other encoding is read as Windows-1252."""
    for path in paths[:: 1 + len(paths) // _TEXTS_TRIED]:
        with suppress(ShardkitError):  # The conversion reports it, as a bad sample.
            data = files.read(path, options.max_sample_bytes)
            if found := files.encoding_notices(*files.decode_text(data, path), path):
                notices += found
                return


def _report_spare(paths: list[str], ending: str, options: SourceOptions, notices: list[str]) -> None:
    """Give a notice of files that could be samples, but have a sidecar's ending and belong to none."""
    longer = tuple(other for _, other in options.sidecar or () if len(other) > len(ending))
    folders = dict.fromkeys(map(files.parent, paths))
    beside = {files.join(folder, name) for folder in folders for name in files.entries(folder) if not is_hidden(name)}
    spare = sorted(path for path in beside.difference(paths) if path.endswith(ending) and not path.endswith(longer))
    if spare:
        notices.append(f"Left out {counted(len(spare), 'file')} ending in {ending} with no sample: {some(spare, 3)}.")


def _beside(paths: Paths, ending: str) -> list[str | None]:
    """For each file a.jpg, the name a.jpg.txt or else a.txt, or None if there is neither."""

    @cache
    def entries(folder: str) -> set[str]:
        return set(files.entries(files.join(paths.root, folder) if folder else paths.root))

    found = []
    for path in paths.names:
        folder, slash, name = path.rpartition("/")
        forms = (form + ending for form in (name, files.stem(name)))
        found.append(next((folder + slash + form for form in forms if form in entries(folder)), None))
    return found


def _kind_of(name: str, kinds: Kinds) -> SourceKind:
    if (kind := kinds.of(name)) and kind.load_file:
        return kind
    load = {".json": _load_json, ".cls": _load_class}.get(files.suffix(name), _load_text)
    return SourceKind("sidecars", load_file=load, fields=("it",))


def _load_class(path: str, options: SourceOptions) -> SourceSample:
    text = _load_text(path, options)["it"].strip()
    return {"it": int(text) if re.fullmatch(r"-?[0-9]{1,18}", text) else text}


def _load_text(path: str, options: SourceOptions) -> SourceSample:
    data = files.read(path, options.max_sample_bytes)
    try:
        text = files.decode_text(data, path)[0] if data else ""
    except DataError as error:
        raise BadSampleError(str(error)) from None
    return {"it": text.removesuffix("\n").removesuffix("\r")}


def _load_json(path: str, options: SourceOptions) -> SourceSample:
    try:
        value = json.loads(_load_text(path, options)["it"])
    except (ValueError, RecursionError) as error:
        raise BadSampleError(f"{path}: it is not valid JSON: {error}. Correct or remove the file.") from None
    if is_too_deep([value], options.max_json_depth):
        raise BadSampleError(f"{path}: it is nested over {options.max_json_depth} levels deep. Raise --max-json-depth.")
    return {"it": value}
