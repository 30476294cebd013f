"""`plait bench`."""

import importlib.util
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from plait._cli.output import fail, json_option, show_json
from plait._errors import DeviceError, PlaitError

_OPERATIONS = ("spmv", "spmm", "spsv", "spsm", "sddmm", "add", "spgemm", "solve")  # importing them would slow --help
_CHART_SUFFIXES = (".png", ".svg", ".pdf")


@click.command(context_settings={"show_default": True})
@click.argument("files", metavar="[FILE]...", nargs=-1)
@click.option("--op", "operation", type=click.Choice(_OPERATIONS), default="spmv", help="What to time.")
@click.option(
    "--columns", type=click.IntRange(1, 4096), default=16, help="Of the dense operands of spmm, spsm and sddmm."
)
@click.option("--einsum", "subscripts", metavar="EXPR", help="Time this contraction instead, such as 'ij,jk->ik'.")
@click.option("--shapes", is_flag=True, help="The arguments are the contraction's shapes, such as 200x300 300x64.")
@click.option("--device", default="auto", help="auto, cpu, cuda or cuda:N.")
@click.option("--dtype", help="float32, float64, complex64 or complex128; by default the matrix's own, or float64.")
@click.option(
    "--size", type=click.FloatRange(1e-4, 8), help="Scales the generated matrices; 1 is about 50 million entries."
)
@json_option
@click.option(
    "--plot", type=Path, help="Also draw the speed-ups, or the residuals of solve, to this .png, .svg or .pdf file."
)
def bench(
    files: tuple[str, ...],
    operation: str,
    columns: int,
    subscripts: str | None,
    shapes: bool,
    device: str,
    dtype: str | None,
    size: float | None,
    as_json: bool,
    plot: Path | None,
) -> None:
    """Time an operation on every back end and installed peer, and check each result.

    A FILE is any that plait.read_matrix takes. Without any, it times generated matrices.

    For a contraction: plait bench --einsum 'ij,jk->ik' --shapes 200x300 300x64
    """
    from rich.console import Console

    from plait._bench import report
    from plait._bench.einsum.suite import EinsumSuite
    from plait._bench.suite import Suite

    if plot:
        _check_chart(plot)
    if (subscripts is not None) != shapes or (shapes and (size or operation != "spmv")):
        fail("--einsum and --shapes go together, without --op or --size: --einsum 'ij,j' --shapes 200x300 300", 2)
    try:
        suite: Any
        shown: Any = report
        if operation == "solve":
            from plait._bench import solvers  # it imports all of plait.linalg

            suite, shown = solvers.SolverSuite([*map(Path, files)], device, dtype, size), solvers
        elif subscripts is None:
            suite = Suite([*map(Path, files)], device, dtype, size, operation, columns)
        else:
            suite = EinsumSuite(subscripts, files, device, dtype)
        results = suite.run(Console(stderr=True))
    except PlaitError as error:
        fail(str(error), 1 if isinstance(error, DeviceError) else 2)

    if as_json:
        show_json({"device": suite.hardware, "baseline": suite.baseline, "results": [*map(asdict, results)]})
    else:
        shown.print_table(Console(), results, suite.work, suite.baseline)
    if plot:
        try:
            shown.save_chart(plot, results, suite.work, suite.baseline)
        except OSError as error:
            fail(f"{plot}: {error.strerror}", 2)
    if wrong := [f"{each.contender} on {each.subject}" for each in results if each.correct is False]:
        fail(f"wrong results or failures from {', '.join(wrong)}", 1)


def _check_chart(path: Path) -> None:
    if path.suffix.lower() not in _CHART_SUFFIXES:
        fail(f"--plot {path}: the name must end in {', '.join(_CHART_SUFFIXES)}", 2)
    if not path.parent.is_dir():
        fail(f"--plot {path}: there is no folder {path.parent}", 2)
    if importlib.util.find_spec("matplotlib") is None:
        fail("--plot needs Matplotlib; run `pip install matplotlib`", 2)
