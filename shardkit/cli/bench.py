"""`shardkit bench`."""

import sys
from dataclasses import asdict
from typing import Annotated, Any

import typer

from shardkit.cli.common import JsonFlag, print_json
from shardkit.errors import UsageError

_SOURCE = "For a source: how it would be converted"
Text = str | None


def _as_in_convert(metavar: str) -> Any:
    return typer.Option(metavar=metavar, help="As in convert.", rich_help_panel=_SOURCE)


def bench(
    paths: Annotated[
        list[str],
        typer.Argument(metavar="DATASET | SOURCE...", help="A dataset, its splits' folder, or what convert takes."),
    ],
    need: Annotated[
        float | None,
        typer.Option(metavar="RATE", min=0, help="Samples a second. The exit status is 1 if a cold epoch falls short."),
    ] = None,
    batch_size: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Default: 256, or less for large, slow or few samples.")
    ] = None,
    seconds: Annotated[float, typer.Option(metavar="S", min=0.1, help="About how long to measure. Default: 20.")] = 20,
    as_json: JsonFlag = False,
    resize: Annotated[Text, _as_in_convert("S|HxW")] = None,
    crop: Annotated[Text, _as_in_convert("S|HxW")] = None,
    normalize: Annotated[Text, _as_in_convert("imagenet|auto|MEAN:STD")] = None,
    dtype: Annotated[Text, _as_in_convert("TYPE")] = None,
    encode: Annotated[Text, _as_in_convert("raw|jpeg|png|original")] = None,
    root: Annotated[Text, _as_in_convert("DIR")] = None,
    frames: Annotated[bool, typer.Option("--frames", help="As in convert.", rich_help_panel=_SOURCE)] = False,
) -> None:
    """Find what limits the rate of reading, and what to change.

    It measures the storage, the Loader and each of its stages. Given a source that is not converted, it says what
    converting would gain. It needs no root, and it drops the measured files from the page cache.

    \b
    Examples:
      shardkit bench out/
      shardkit bench out/train --need 4000
      shardkit bench photos/ --resize 256 --crop 224 --normalize imagenet
    """
    from shardkit.cli.bench_report import print_diagnosis, print_forecast, print_need
    from shardkit.tools.bench.dataset import find_dataset, measure_dataset
    from shardkit.tools.bench.diagnosis import diagnose

    given = {"resize": resize, "crop": crop, "normalize": normalize, "dtype": dtype, "encode": encode, "root": root}
    options = {name: value for name, value in {**given, "frames": frames}.items() if value}
    if dataset := find_dataset(paths[0]) if len(paths) == 1 else None:
        if options:
            raise UsageError(f"--{next(iter(options))} is for a source, and {dataset.path} is converted. Leave it out.")
        diagnosis = diagnose(measure_dataset(dataset, batch_size, seconds, _announce))
        document, rate = diagnosis.to_json(), diagnosis.best
        if not as_json:
            print_diagnosis(diagnosis)
    else:
        from shardkit.tools.bench.source import measure_source

        forecast = measure_source(paths, options, batch_size, seconds, _announce)
        document, rate = {**asdict(forecast), "gain": forecast.gain}, forecast.cold.samples_per_second
        if not as_json:
            print_forecast(forecast, paths)
    if as_json:
        print_json(document if need is None else {**document, "need": need, "enough": rate >= need})
    elif need is not None:
        print_need(need, rate, is_converted=dataset is not None)
    if need is not None and rate < need:
        raise typer.Exit(1)


def _announce(what: str) -> None:
    print(f"Measuring {what}...", file=sys.stderr)
