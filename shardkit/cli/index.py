"""`shardkit index`."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from shardkit.cli.common import JsonFlag, print_json, print_rows, shown
from shardkit.cli.info import field_rows
from shardkit.errors import UsageError
from shardkit.sources.names import counted

if TYPE_CHECKING:
    from shardkit.formats.schema import Role
    from shardkit.tools.index import Indexed


def index(
    paths: Annotated[
        list[str],
        typer.Argument(metavar="DATASET | SHARDS...", help="A dataset, or with -o files, folders, globs, brace lists."),
    ],
    out: Annotated[str | None, typer.Option("-o", "--out", metavar="DIR", help="Where the new index goes.")] = None,
    image: Annotated[
        list[str] | None, typer.Option(metavar="F,F", help="Fields to decode as images when read.")
    ] = None,
    mask: Annotated[list[str] | None, typer.Option(metavar="F,F", help="Fields to decode as masks when read.")] = None,
    workers: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Shards read at once. Default: all cores.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Rebuild a dataset's index, or index other people's shards.

    With -o it reads tar or TFRecord shards from any tool where they lie, and writes only an index and a manifest.

    \b
    Examples:
      shardkit index out/
      shardkit index 'old/train-{000..127}.tar' -o idx/ --image jpg
    """
    from shardkit.tools.index import index_shards, rebuild_indexes

    roles = _roles(image, mask)
    if out is not None:
        results = [index_shards(paths, out, roles, workers)]
    elif roles or len(paths) > 1:
        raise UsageError("To index shards, say where the index goes with -o DIR. Rebuilding takes one DATASET alone.")
    else:
        results = rebuild_indexes(paths[0], workers)
    for result in results:
        for notice in result.notices:
            print(notice, file=sys.stderr)
        if not as_json:
            _print_result(result, with_fields=out is not None)
    if as_json:
        print_json({"datasets": [result.to_json() for result in results]})


def _roles(image: list[str] | None, mask: list[str] | None) -> dict[str, "Role"]:
    images, masks = ([name.strip() for names in given or () for name in names.split(",")] for given in (image, mask))
    if both := set(images) & set(masks):
        raise UsageError(f"{min(both)!r} is named in both --image and --mask. Give it one role.")
    return {name: "image" if name in images else "mask" for name in (*images, *masks)}


def _print_result(result: "Indexed", with_fields: bool) -> None:
    manifest = result.manifest
    shards = counted(len(manifest.shards), f"{manifest.container} shard")
    print(f"{shown(result.path)}: indexed {counted(manifest.samples, 'sample')} in {shards}")
    if with_fields:
        print_rows(field_rows(manifest.fields))
