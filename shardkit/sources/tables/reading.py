"""Reading a table's file with the reader that its suffix and content call for."""

from collections.abc import Sequence

from shardkit.errors import DataError, redact
from shardkit.options import SourceOptions
from shardkit.options.parsers import is_range
from shardkit.sources import files
from shardkit.sources.kinds import Kinds
from shardkit.sources.layout.caller import caller
from shardkit.sources.tables.csv import has_delimiter, read_csv
from shardkit.sources.tables.json import read_json
from shardkit.sources.tables.lists import ListReader, add_folders, side_by_side
from shardkit.sources.tables.objects import unnest_objects
from shardkit.sources.tables.parquet import read_parquet
from shardkit.sources.tables.stack import stack_columns, stack_hints
from shardkit.sources.tables.types import Table, as_utf8

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", *_JSON_SUFFIXES, ".parquet")
_LIST_SUFFIXES = (".txt", ".lst", ".list")


def are_lists(paths: list[str], kinds: Kinds) -> bool:
    """Whether these are lists, perhaps with other tables. Only a text file that is given by name is one."""
    suffixes = {files.suffix(redact(path)) for path in paths}
    if not suffixes <= {*TABLE_SUFFIXES, *_LIST_SUFFIXES} or suffixes.isdisjoint(_LIST_SUFFIXES):
        return False
    return all(map(files.is_file, paths))


def read_tables(paths: Sequence[str], options: SourceOptions, kinds: Kinds) -> list[tuple[str, Table]]:
    """Each table with its path. Lists that describe the same samples come as one."""
    for path in paths:
        files.size(path)  # Refuses a pipe, which would block when opened.
    tables = [read_table(files.read(path), redact(path), options, kinds) for path in paths]
    if joined := side_by_side(tables):
        paths, tables = paths[:1], [joined]
    for table in tables:
        unnest_objects(table, options, caller().pixels)
        if table.is_list and "folder" in options.named_fields():
            add_folders(table)
    if not (options.stack or options.fields or options.one_hot or is_range(options.label)):
        tables[0].notices += stack_hints(tables[0])
    return list(zip(paths, tables, strict=True))


def read_table(data: bytes, path: str, options: SourceOptions, kinds: Kinds) -> Table:
    """Parse a file's bytes, in the format that the suffix of `path` gives."""
    if path.lower().endswith(".parquet"):
        table = read_parquet(data, path, options.max_fields, options.max_json_depth)
        stack_columns(table, options.stack or ())
    else:
        data, notices = as_utf8(data, path)
        if not data or data.isspace():
            raise DataError(f"{path} is empty. Check that it was saved or copied whole.")
        table = _read_text(data, path, options, kinds)
        table.notices += notices
    if not len(table) or not table.columns:
        raise DataError(f"{path} has no rows of data. Check that it was saved or copied whole.")
    return table


def _read_text(data: bytes, path: str, options: SourceOptions, kinds: Kinds) -> Table:
    stacks, is_list = options.stack or (), path.lower().endswith(_LIST_SUFFIXES)
    lists = ListReader([suffix for kind in kinds.values() if kind.load_file for suffix in kind.suffixes])
    if path.lower().endswith(_JSON_SUFFIXES):
        table = read_json(data, path, options.max_fields, options.max_json_depth)
    elif _is_spaced(data, is_list, lists):
        table = lists.read(data, path, options.max_fields)
    else:
        table, stacks = read_csv(data, path, options.max_fields, stacks, is_list), ()
    stack_columns(table, stacks)
    lists.name_columns(table)
    return table


def _is_spaced(data: bytes, is_list: bool, lists: ListReader) -> bool:
    """Whether spaces separate the cells.

    There are two signs: spaces follow file names, and no delimiter fits. A list needs one, and a CSV file both.
    """
    follows_paths = lists.has_spaces_after_paths(data)
    return (follows_paths or not has_delimiter(data)) if is_list else (follows_paths and not has_delimiter(data))
