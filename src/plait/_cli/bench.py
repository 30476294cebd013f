"""`plait bench`."""

import importlib.util
import os
import shlex
import shutil
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from plait._cli.output import fail, json_option, show, show_json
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
        if no_gpu := device == "auto" and _why_no_gpu():
            click.echo(f"No GPU is used, since {no_gpu}", err=True)
        results = suite.run(Console(stderr=True))
    except PlaitError as error:
        fail(str(error), 1 if isinstance(error, DeviceError) else 2)

    wrong = [f"{each.contender} on {each.subject}" for each in results if each.correct is False]
    if as_json:
        show_json({"device": suite.hardware, "baseline": suite.baseline, "results": [*map(asdict, results)]})
    else:
        shown.print_table(Console(), results, suite.work, suite.baseline)
        _show_summary(suite, results, _next_steps(bool(files), operation, needs_doctor=bool(no_gpu or wrong)))
    if plot:
        try:
            shown.save_chart(plot, results, suite.work, suite.baseline)
        except OSError as error:
            fail(f"{plot}: {error.strerror}", 2)
    if wrong:
        fail(f"wrong results or failures from {', '.join(wrong)}", 1)


def _why_no_gpu() -> str | None:
    """Gives the reason, which must not advise a GPU extra on a machine that has no driver."""
    from plait import toolchain
    from plait._runtime.devices import why_no_gpu

    if not (reason := why_no_gpu()):
        return None
    with suppress(toolchain.DynamicLibNotFoundError):  # a system for which NVIDIA builds no driver
        if not all(copy.rejected for copy in toolchain.locate("cuda")):
            return reason.removeprefix("a GPU was asked for, but ")
    return "there is no usable NVIDIA driver."


def _show_summary(suite: Any, results: list[Any], next_steps: list[str]) -> None:
    from plait._bench import summary

    parts = {
        "Ran": [f"{suite.work}, for {summary.subjects(results)}"],
        "Speed-up": summary.speeds(results, suite.plain_call),
        "Results": [summary.checks(results)],
        "Try next": next_steps,
    }
    show("")
    for label, lines in parts.items():
        for number, line in enumerate(lines):
            show(f"{'' if number else label:<10}{line}")


def _next_steps(had_operands: bool, operation: str, needs_doctor: bool) -> list[str]:
    steps = {}
    if needs_doctor:
        steps["doctor"] = "what is missing or broken"
    if not had_operands:
        steps["bench my_matrix.mtx" + f" --op {operation}" * (operation != "spmv")] = "a matrix of your own"
    steps["bench --help"] = "other operations, and charts"
    program, width = _program(), max(map(len, steps))
    return [f"{program} {arguments:<{width}}  # {purpose}" for arguments, purpose in steps.items()]


def _program() -> str:
    """Gives the words that run this plait again. `make demo` does not put its environment on the PATH."""
    script = sys.argv[0]
    if Path(script).name == "__main__.py":
        return f"{shlex.quote(sys.orig_argv[0])} -m plait"
    on_path = shutil.which("plait")
    return "plait" if on_path and os.path.realpath(on_path) == os.path.realpath(script) else shlex.quote(script)


def _check_chart(path: Path) -> None:
    if path.suffix.lower() not in _CHART_SUFFIXES:
        fail(f"--plot {path}: the name must end in {', '.join(_CHART_SUFFIXES)}", 2)
    if not path.parent.is_dir():
        fail(f"--plot {path}: there is no folder {path.parent}", 2)
    if importlib.util.find_spec("matplotlib") is None:
        fail("--plot needs Matplotlib; run `pip install matplotlib`", 2)
