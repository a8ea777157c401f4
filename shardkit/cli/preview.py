"""`shardkit preview`."""

from typing import Annotated

import typer

from shardkit.cli.common import JsonFlag, print_json
from shardkit.sources.names import counted


def preview(
    dataset: Annotated[str, typer.Argument(metavar="DATASET", help="A dataset, or the folder that holds its splits.")],
    out: Annotated[
        str, typer.Option("-o", "--out", metavar="FILE", help="The .png or .jpg to write. Default: preview.png.")
    ] = "preview.png",
    samples: Annotated[
        int | None,
        typer.Option(metavar="N", help="How many samples of each split, evenly spaced. Default: a screenful."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Draw stored samples on a contact sheet.

    Each is shown with its name, label, masks and points.

    \b
    Examples:
      shardkit preview out/ -o sheet.png
      shardkit preview out/train --samples 60
    """
    from shardkit.tools.preview import preview as draw

    sheet = draw(dataset, out, samples)
    if as_json:
        print_json(sheet)
    else:
        shown = sum(len(entry["shown"]) for entry in sheet["datasets"])
        print(f"{out}: {counted(shown, 'sample')} of {sum(entry['samples'] for entry in sheet['datasets']):,}")
