"""What the commands share: the layout of their help, and the two forms of their results."""

import json
import os
from collections.abc import Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperArgument, TyperCommand

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


class Command(TyperCommand):
    """Plain help, with the options under the headings that `rich_help_panel` gives. Each text states its default."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*(_name_of(each) for each in self.get_params(ctx) if isinstance(each, TyperArgument)), "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, TyperArgument):
                sections.setdefault("Arguments", []).append((_name_of(parameter), parameter.help or ""))
            elif record := parameter.get_help_record(ctx):
                title = getattr(parameter, "rich_help_panel", None) or "Options"
                sections.setdefault(title, []).append((record[0], getattr(parameter, "help", None) or ""))
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)


def _name_of(argument: TyperArgument) -> str:
    return argument.metavar or (argument.name or "").upper()


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2))


def print_rows(rows: Sequence[Sequence[str]]) -> None:
    """Rows of equal length, in aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  " + "  ".join(map(str.ljust, row, widths)).rstrip())


def shown(path: str) -> str:
    """Relative to the working directory where it lies inside that, as it was most likely typed."""
    try:
        return path.removeprefix(os.path.join(os.getcwd(), "")) or path
    except OSError:
        return path
