"""`shardkit verify`."""

from typing import TYPE_CHECKING, Annotated

import typer

from shardkit.cli.common import JsonFlag, print_json, shown
from shardkit.sources.names import counted

if TYPE_CHECKING:
    from shardkit.tools.verify import Report

_MOST_LISTED = 10


def verify(
    dataset: Annotated[str, typer.Argument(metavar="DATASET", help="A dataset, or the folder that holds its splits.")],
    as_json: JsonFlag = False,
) -> None:
    """Check every byte of a dataset.

    It names each damaged, missing or foreign shard, and each sample hit. The exit status is then 1.

    \b
    Examples:
      shardkit verify out/
      shardkit verify out/train --json
    """
    from shardkit.tools.verify import verify as verify_datasets

    reports = verify_datasets(dataset)
    is_whole = not any(report.problems for report in reports)
    if as_json:
        print_json({"ok": is_whole, "datasets": [report.to_json() for report in reports]})
    else:
        for report in reports:
            _print_report(report)
    if not is_whole:
        raise typer.Exit(1)


def _print_report(report: "Report") -> None:
    from shardkit.storage.sizes import format_size

    if not report.problems:
        content = f"{counted(report.samples, 'sample')} in {counted(report.shards, 'shard')}"
        print(f"{shown(report.path)}: OK, {content}, {format_size(report.size)}")
        return
    hit = sum(len(problem.samples) for problem in report.problems)
    print(
        f"{shown(report.path)}: {counted(len(report.problems), 'problem')}"
        + bool(hit) * f", {counted(hit, 'sample')} hit"
    )
    for problem in report.problems:
        print(f"  {problem.status}: {problem.file}: {problem.cause}. {problem.advice}")
        for sample in problem.samples[:_MOST_LISTED]:
            print(f"    record {sample.record}, row {sample.row}: {sample.name}")
        if len(problem.samples) > _MOST_LISTED:
            print(f"    and {len(problem.samples) - _MOST_LISTED:,} more, which --json lists")
