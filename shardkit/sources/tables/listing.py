"""Tables as a source: one sample for each row, with the files that its cells name."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from shardkit.errors import DataError, UsageError, redact
from shardkit.formats.roles import PER_BOX
from shardkit.formats.schema import Field
from shardkit.options import SourceOptions
from shardkit.sources import files
from shardkit.sources.columns import Column, Numbered, Values, span_of
from shardkit.sources.files import base_name, stem
from shardkit.sources.kinds import Kinds, renamed
from shardkit.sources.layout.caller import caller
from shardkit.sources.layout.doubts import report_united_tables
from shardkit.sources.layout.splits import is_split_name, split_in_file_name
from shardkit.sources.samples import Listing, Ref, Samples
from shardkit.sources.tables.cells import (
    CellFiles,
    CellFinder,
    Unfound,
    holds_images,
    image_column,
    is_found,
    typed_column,
    unlike_arrays,
    whole_numbers,
)
from shardkit.sources.tables.reading import read_tables
from shardkit.sources.tables.types import Table, first_filled
from shardkit.storage.store import Tree
from shardkit.storage.urls import is_web
from shardkit.text import left_out, some

_DESCRIPTION = re.compile(r"(^|[/_])(stats|infos?|state)\.json$")
"""What img2dataset and Hugging Face write beside Parquet files."""
_CELLS_TRIED = 32
_METADATA_NAMES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")


@dataclass
class _Sheet:
    """The rows of one or more tables, one after the other, and how they are to be read."""

    tables: list[tuple[str, Table]]
    options: SourceOptions
    kinds: Kinds

    def __post_init__(self) -> None:
        spellings = {"label": "label"}
        for _, table in self.tables:  # Columns take the letter case that earlier tables gave them.
            folded = Counter(name.lower() for name in table.columns)
            table.rename({n: spellings.setdefault(n.lower(), n) for n in table.columns if folded[n.lower()] == 1})
        self.names = list(dict.fromkeys(name for _, table in self.tables for name in table.columns))
        self.options = self.options.spelled_as(self.names)
        self.finder = CellFinder(self.options.root and files.absolute(self.options.root), self.kinds)
        self.origins = [table.origin(row) for _, table in self.tables for row in range(len(table))]
        self.folders = [folder for path, table in self.tables for folder in [files.parent(path)] * len(table)]

    def texts(self, name: str) -> list[str | None]:
        parts = (table.texts(name) if name in table.columns else [None] * len(table) for _, table in self.tables)
        return [text for part in parts for text in part]

    def paths(self, name: str) -> list[str | None]:
        """The file that each cell names, or an Unfound."""
        rows = zip(self.texts(name), self.folders, self.origins, strict=True)
        return [self.finder.resolve(text, folder, origin) if text else None for text, folder, origin in rows]

    def cells(self, name: str) -> list[Any]:
        cells = [cell for _, table in self.tables for cell in table.columns.get(name, [None] * len(table))]
        types = set(map(type, cells)) - {type(None)}
        # One table's ids may all look like numbers where another's do not.
        return list(self.texts(name)) if str in types and len(types) > 1 and len(self.tables) > 1 else cells


def list_tables(paths: list[str], options: SourceOptions, kinds: Kinds) -> Listing:
    """Tables given by name, united into one split."""
    found = _list({"": list(dict.fromkeys(map(files.absolute, paths)))}, options, kinds)
    if len(paths) > 1 and not (options.split or options.split_by):
        with suppress(UsageError):  # Web addresses may have no folder in common.
            report_united_tables(list(map(files.absolute, paths)), found.notices)
    return found


def list_table_folder(root: str, names: list[str], options: SourceOptions, kinds: Kinds) -> Listing:
    """A folder that holds only tables. They are splits if each is named after one, or lies in a folder that is."""
    has_parquet = any(name.endswith(".parquet") for name in names)
    notes = {name for name in names if has_parquet and _DESCRIPTION.search(name)}
    names = [name for name in names if name not in notes]
    splits = [_split_folder(name) or split_in_file_name(name) or "" for name in names]
    paths = defaultdict(list)
    for split, name in zip(splits, names, strict=True):
        paths[split if all(splits) else ""].append(files.join(root, name))
    found = replace(_list(paths, options, kinds), where=root)
    if notes:
        found.notices.append(f"{root}: left out, as descriptions of the Parquet files: {some(sorted(notes))}.")
    return found


def list_metadata_folder(tree: Tree, options: SourceOptions, kinds: Kinds) -> Listing | None:
    """A Hugging Face folder, whose metadata files name each sample's file in the column file_name."""
    names = [name for name in tree.names if name.endswith(_METADATA_NAMES) and base_name(name) in _METADATA_NAMES]
    if not names or options.frames:
        return None
    tables = {name: read_tables([files.join(tree.root, name)], options, kinds)[0][1] for name in names}
    if not all(any(column.endswith("file_name") for column in table.columns) for table in tables.values()):
        return None
    found = Listing(tree.root, [tree.root])
    has_splits = all(map(_split_folder, names))
    listed: set[str] = set()
    for split in dict.fromkeys(_split_folder(name) if has_splits else "" for name in names):
        own = [(files.join(tree.root, n), tables[n]) for n in names if not split or _split_folder(n) == split]
        for path, _ in own:
            found.digest.add_file(path)
        samples = _samples(_Sheet(own, options, kinds), found, has_file_name=True)
        columns = [column for column in samples.columns() if isinstance(column, CellFiles)]
        listed.update(name for column in columns for name in column.names)
        found.splits[split] = samples
    used = {kinds.of(name) for name in listed if name}
    if listed and (rest := [n for n in tree.names if kinds.of(n) in used and files.join(tree.root, n) not in listed]):
        found.notices.append(left_out(tree.root, rest, "file", "not in its metadata"))
    return found


def _split_folder(name: str) -> str:
    return next((folder for folder in name.split("/")[:-1] if is_split_name(folder)), "")


def _list(splits: dict[str, list[str]], options: SourceOptions, kinds: Kinds) -> Listing:
    paths = [path for group in splits.values() for path in group]
    found = Listing(some(paths, 3), paths, by_row=True)
    for split, group in splits.items():
        sheet = _Sheet(read_tables(group, options, kinds), options, kinds)
        for path in group:
            found.digest.add_file(path)
        found.splits[split] = _samples(sheet, found, all(table.is_list for _, table in sheet.tables))
    return found


def _samples(sheet: _Sheet, found: Listing, has_file_name: bool) -> Samples:
    """A sample for each row. The notices, paths and fingerprint go to `found`."""
    options = sheet.options
    found.options_used.add("stack")
    for _, table in sheet.tables:
        found.notices += table.notices
        _note_class_names(table, found, options)
    if options.root and not (is_web(options.root) or files.is_folder(options.root)):
        raise UsageError(f"--root {options.root}: there is no such folder. Give the folder that the cells start from.")
    cells = {name: sheet.cells(name) for name in sheet.names if name not in caller().keys}
    paths = {name: sheet.paths(name) for name in _file_columns(sheet, cells, found.notices)}
    _check_headers(sheet, list(paths))
    if paths:
        found.options_used.add("root")
    for column in paths.values():  # The workers are checked for access to one file of each column.
        found.paths += islice(filter(is_found, column), 1)
    cells |= paths | {name: sheet.texts(name) for name in sheet.names if name in caller().keys}
    typed = sheet.texts(next(iter(paths))) if paths else None
    rows = list(range(len(sheet.origins)))
    if typed and len(sheet.tables) > 1:
        rows = _unite(sheet, cells, next(iter(paths)))
        cells = {name: [column[row] for row in rows] for name, column in cells.items()}
    origins = Values([sheet.origins[row] for row in rows])
    names: Column = Numbered("", np.arange(len(rows)))
    if typed:
        names = Values([redact(typed[row] or str(number)) for number, row in enumerate(rows)])

    fields: dict[str, Ref] = {}
    for name, column in cells.items():
        if name in paths:
            fields |= _file_fields(sheet, name, column, [*fields, *cells], found, has_file_name)
        elif holds_images(column):
            fields[name] = Ref(image_column(column, origins, options.max_sample_bytes))
        else:
            is_label = options.label == (name,) or (not options.label and name == "label")
            fields[name] = Ref(typed_column(_label_cells(sheet, name, column) if is_label else column))
    if len(paths) == 1 and not options.fields:
        _announce_field(*next(iter(paths.items())), list(fields), sheet.kinds, found.notices)
    starts = [] if typed else np.cumsum([len(table) for _, table in sheet.tables[:-1]], dtype=np.int64).tolist()
    return Samples(names, origins, fields, declared=_per_box_fields(sheet, fields), file_starts=starts)


def _per_box_fields(sheet: _Sheet, fields: dict[str, Ref]) -> dict[str, Field]:
    names = [name for name in fields if any(name in table.per_box for _, table in sheet.tables)]
    return {name: replace(fields[name].column.declared() or Field(name, "json"), role=PER_BOX.name) for name in names}


def _note_class_names(table: Table, found: Listing, options: SourceOptions) -> None:
    for column, names in table.label_names.items():
        if found.label_names.setdefault(column, names) != names:
            raise DataError(
                f"{table.path}: its class names for {column} differ from those of the files before it, so one id "
                "would stand for two things. Convert it by itself, with --like the others."
            )
    is_chosen = options.label or options.one_hot or options.fields or caller().pixels.boxes
    if table.label_names and "label" not in table.columns and not is_chosen:
        column = next(iter(table.label_names))
        found.notices.append(f"{found.where}: to keep the class names of {column}, add --label {shlex.quote(column)}.")


def _check_headers(sheet: _Sheet, file_columns: list[str]) -> None:
    """Refuse a header that looks like data and names a file that exists: it is the first sample."""
    for path, table in sheet.tables:
        if table.header_doubt and any(sheet.finder.find(name, files.parent(path)) for name in file_columns):
            raise DataError(table.header_doubt)


def _label_cells(sheet: _Sheet, name: str, cells: list[Any]) -> list[Any]:
    # JSON and Parquet can hold "", which as a class would sort first and shift every id.
    cells = [None if isinstance(cell, str) and not cell.strip() else cell for cell in cells]
    is_text = all(name in table.spellings for _, table in sheet.tables if name in table.columns)
    return whole_numbers(cells) if is_text else cells


def _announce_field(name: str, paths: list[Any], fields: list[str], kinds: Kinds, notices: list[str]) -> None:
    """Add a notice if a table's only images are not the field "image", which training code expects."""
    first = next(filter(is_found, paths), "")
    if name in fields and "image" not in fields and (kind := kinds.of(first)) and kind.is_picture:
        notices.append(
            f'The images will be batch["{name}"], after their column. For batch["image"], add --fields '
            f"{shlex.quote(f'image={name}')}, followed by any other columns to keep."
        )


def _file_fields(
    sheet: _Sheet, name: str, paths: list[Any], taken: list[str], found: Listing, has_file_name: bool
) -> dict[str, Ref]:
    """The fields that a column of files gives, beside those `taken`."""
    options, kinds, real = sheet.options, sheet.kinds, list(filter(is_found, paths))
    examples = {kind and kind.load_file: path for path in real for kind in [kinds.of(path)]}
    if len(examples) > 1:
        raise DataError(
            f"{found.where}: the column {name} names files of different kinds: {some(examples.values())}. "
            "Give each kind a column of its own."
        )
    kind = kinds.of(real[0]) if real else None
    if not (kind and kind.load_file):  # No file was found, or its web address does not say what it is.
        kind = kinds["image"]
    found.options_used.update(kind.options)
    if (has_file_name and name.endswith("file_name")) or (taken == ["file"] and name not in options.named_fields()):
        short = name.removesuffix("file_name").removesuffix("file").rstrip("_") or next(iter(kind.fields), "array")
        name = name if short in taken else short
    column = CellFiles("", paths, kind, options)
    return renamed({key: Ref(column, key) for key in replace(column, names=real).fields(found.notices)}, name, taken)


def _file_columns(sheet: _Sheet, cells: dict[str, list[Any]], notices: list[str]) -> list[str]:
    """The columns that name files."""
    options, has_images = sheet.options, any(map(holds_images, cells.values()))
    links = [name for name in cells if "://" in str(first_filled(cells[name]))]
    lookups = [lookup for name in cells if name not in links and (lookup := _try_column(sheet, name, cells[name]))]
    # Beside files of the table's own, a URL usually says where they came from, and stays text.
    if not any(lookup.paths for lookup in lookups) and not has_images:
        links = [name for name in links if not options.fields or name in options.named_fields()]
        lookups += filter(None, (_try_column(sheet, name, cells[name]) for name in links))
    chosen: list[_ColumnLookup] = []
    # Of an id and a file name that lead to the same folder, the one that looks most like file names is taken.
    for lookup in sorted(lookups, key=lambda lookup: (not lookup.has_suffix, lookup.is_number, -len(lookup.paths))):
        is_spare = chosen and (lookup.is_number or any(lookup.folders & other.folders for other in chosen))
        if lookup.paths and (lookup.has_suffix or not is_spare):
            chosen.append(lookup)
    has_data = chosen or has_images
    for lookup in lookups:
        if not lookup.paths and (not options.fields or lookup.name in options.named_fields()):
            if lookup.has_suffix and not has_data:
                raise DataError(
                    f"{lookup.failure} Give the folder of the files in the column {lookup.name} with --root."
                )
            notices.append(f"{lookup.failure} The column {lookup.name} is kept as text.")
    if options.root and not chosen:
        raise UsageError(f"--root {options.root}: no column of {sheet.tables[0][0]} names files in it. Check both.")
    if not has_data and not options.fields and (ids := [n for n in cells if _is_named_like_files(n, cells[n])]):
        notices.append(f"{sheet.tables[0][0]}: found no files for the column {ids[0]}. If it names some, give --root.")
    return [name for name in cells if any(lookup.name == name for lookup in chosen)]


class _ColumnLookup(NamedTuple):
    """The files that were found for a sample of a column's cells."""

    name: str
    has_suffix: bool
    is_number: bool
    paths: set[str]
    failure: str = ""

    @property
    def folders(self) -> set[str]:
        return set(map(files.parent, self.paths))


def _try_column(sheet: _Sheet, name: str, cells: list[Any]) -> _ColumnLookup | None:
    """Look up some of a column's cells. None if it neither leads to files nor looks as if it should."""
    options, finder, first = sheet.options, sheet.finder, first_filled(cells)
    if isinstance(first, bool) or not isinstance(first, str | int | np.integer):
        return None
    texts = sheet.texts(name)
    rows = [row for row, text in enumerate(texts) if text]
    tried = {row: texts[row] or "" for row in rows[:: max(1, len(rows) // _CELLS_TRIED)]}
    has_suffix = 2 * sum(finder.kinds.is_sample(text.strip()) for text in tried.values()) > len(tried)
    reserved = ("label", *(options.label or ()), *(options.one_hot or ()), options.split_by)
    if not has_suffix and (name in reserved or "://" in str(first)):
        return None
    hits = [paths[0] for row, text in tried.items() if (paths := finder.find(text, sheet.folders[row]))]
    if has_suffix and not hits:
        failure = finder.resolve(tried[rows[0]], sheet.folders[rows[0]], sheet.origins[rows[0]])
        return _ColumnLookup(name, True, False, set(), failure)
    is_number = not isinstance(first, str)
    # Numbers that repeat are classes or counts, even where files happen to have such names.
    is_likely = has_suffix or (2 * len(set(hits)) > len(tried) if is_number else 2 * len(hits) >= len(tried) > 0)
    if is_likely and not (has_suffix or options.root) and (unlike := unlike_arrays(hits, finder.kinds, options)):
        failure = f"{sheet.origins[rows[0]]}: {unlike} hold different kinds of arrays, so they are not its samples."
        return _ColumnLookup(name, False, is_number, set(), failure)
    return _ColumnLookup(name, has_suffix, is_number, set(hits)) if is_likely else None


def _is_named_like_files(name: str, cells: Sequence[Any]) -> bool:
    return isinstance(cells[0], str) and any(word in name.lower() for word in ("image", "img", "file", "path", "video"))


def _unite(sheet: _Sheet, cells: dict[str, list[Any]], key: str) -> list[int]:
    """The first row for each file, with its empty cells filled from later ones. Rows that disagree are an error."""
    options = sheet.options
    named, names = options.named_fields(), list(cells)
    for item in options.one_hot or options.label or ():
        with suppress(UsageError):  # It is refused when the label is made, unless it names a field of the files.
            named.update(names[position] for position in span_of(item, names, "--label", ""))
    compared = [name for name in cells if not options.fields or name in named]
    texts, first_rows, start = sheet.texts(key), dict[Any, int](), 0
    for _, table in sheet.tables:
        seen: Counter[Any] = Counter()  # A table may have several rows for one file, such as one for each caption.
        for row in range(start, start + len(table)):
            path = cells[key][row]
            file = row if path is None else stem(texts[row] or "") if isinstance(path, Unfound) else path
            seen[file] += 1
            first = first_rows.setdefault((file, seen[file]), row)
            for name in compared if first != row else ():
                ours, theirs = cells[name][first], cells[name][row]
                if ours is None:
                    cells[name][first] = theirs
                elif theirs is not None and not _is_same(ours, theirs):
                    raise DataError(
                        f"{texts[row]} has {name} = {ours!r} in {sheet.origins[first]}, but {theirs!r} in "
                        f"{sheet.origins[row]}. Correct one of them, or leave the column out with --fields."
                    )
        start += len(table)
    return list(first_rows.values())


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, np.ndarray) or isinstance(second, np.ndarray):
        return np.array_equal(first, second) or repr(np.asarray(first).tolist()) == repr(np.asarray(second).tolist())
    return bool(isinstance(first, Unfound) or first == second or (first != first and second != second))
