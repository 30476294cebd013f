"""`plait bench`."""

import importlib.util
import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from plait._errors import DeviceError, PlaitError

_CHART_SUFFIXES = (".png", ".svg", ".pdf")


def bench(
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[FILE]...", help=".mtx, .mtx.gz or .npz; without any, ten generated matrices."),
    ] = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    dtype: Annotated[
        str | None, typer.Option(help="float32, float64, complex64 or complex128; by default the matrix's own.")
    ] = None,
    size: Annotated[
        float | None,
        typer.Option(min=1e-4, max=8, help="Scales the generated matrices; 1 is about 50 million entries."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of the table.")] = False,
    plot: Annotated[Path | None, typer.Option(help="Also draw the speed-ups to this .png, .svg or .pdf file.")] = None,
) -> None:
    """Time y = A x on every back end and installed peer, and check each result."""
    from rich.console import Console

    from plait._bench.report import print_table, save_chart
    from plait._bench.suite import Suite

    if plot:
        _check_chart(plot)
    try:
        suite = Suite(files or [], device, dtype, size)
        results = suite.run(Console(stderr=True))
    except PlaitError as error:
        _fail(str(error), 1 if isinstance(error, DeviceError) else 2)

    if as_json:
        report = {"device": suite.hardware, "baseline": suite.baseline, "results": [*map(asdict, results)]}
        typer.echo(json.dumps(report, indent=2))
    else:
        print_table(Console(), results, suite.hardware, suite.baseline)
    if plot:
        try:
            save_chart(plot, results, suite.hardware, suite.baseline)
        except OSError as error:
            _fail(f"{plot}: {error.strerror}", 2)
    if wrong := [f"{each.contender} on {each.matrix}" for each in results if each.correct is False]:
        _fail(f"wrong results or failures from {', '.join(wrong)}", 1)


def _check_chart(path: Path) -> None:
    if path.suffix.lower() not in _CHART_SUFFIXES:
        _fail(f"--plot {path}: the name must end in {', '.join(_CHART_SUFFIXES)}", 2)
    if not path.parent.is_dir():
        _fail(f"--plot {path}: there is no folder {path.parent}", 2)
    if importlib.util.find_spec("matplotlib") is None:
        _fail("--plot needs Matplotlib; run `pip install matplotlib`", 2)


def _fail(message: str, status: int) -> NoReturn:
    typer.echo(f"plait bench: {message}", err=True)
    raise typer.Exit(status)
