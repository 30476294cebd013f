"""`plait bench --op solve`: whole solves of A x = b on a new matrix, set-up included, against CuPy's or SciPy's."""

from __future__ import annotations

import importlib
import inspect
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from plait._bench.matrices import convection, poisson7
from plait._bench.report import format_seconds
from plait._bench.suite import Matrices
from plait._bench.workload import Unfit
from plait._core.options import DEFAULTS
from plait._core.plan import plan
from plait._errors import UnsuitableMatrixError
from plait._linalg.errors import ConvergenceError
from plait._linalg.setting import Setting
from plait._linalg.solve import default_rtol, solve
from plait._linalg.symmetry import is_hermitian
from plait._matrix.matrix import SparseMatrix

_MOST_SECONDS = 5.0  # for one solve, after which it is given up
_USUAL_SIZE = 1 / 8
_TRIED: dict[bool, dict[str, tuple[str | None, ...]]] = {
    True: {"cg": (None, "jacobi", "chebyshev", "ic0", "amg"), "minres": (None,)},  # for a Hermitian matrix
    False: {"bicgstab": (None, "jacobi", "ilu0", "amg"), "gmres": (None, "jacobi", "ilu0")},
}


@dataclass
class Solution:
    subject: str
    contender: str
    is_plait: bool
    detail: str = ""  # why it has no time
    seconds: float | None = None
    set_up_seconds: float = 0.0
    iterations: int = 0
    residual: float | None = None  # the true one, relative to b
    speedup: float | None = None
    correct: bool | None = None
    residuals: list[float] = field(default_factory=list)


class _System:
    def __init__(self, name: str, a: SparseMatrix) -> None:
        if a.shape[0] != a.shape[1] or not a.shape[0]:
            raise Unfit("a solve needs a square matrix with rows")
        self._name, self._a, self._setting = name, a, Setting(a, {}, DEFAULTS)
        self._place, self._rtol = self._setting.place, default_rtol(self._setting)
        self._b, self._theirs = self._setting.noise(0), a.to_cupy() if self._place.gpu else a.to_scipy()

    def solutions(self) -> Iterator[Solution]:
        yield self._measured(SolverSuite.plain_call, True, self._own)
        for method, preconditioners in _TRIED[is_hermitian(self._setting, self._setting.a)].items():
            for each in preconditioners:
                title, options = method + f", {each}" * bool(each), {"method": method, "preconditioner": each}
                yield self._measured(f"plait {title}", True, self._own, **options)
                if each in (None, "jacobi"):
                    yield self._measured(
                        f"{'CuPy' if self._place.gpu else 'SciPy'} {title}", False, self._peer, **options
                    )

    def _measured(self, title: str, is_plait: bool, run: Callable[..., Any], **options: Any) -> Solution:
        found = Solution(self._name, title, is_plait)
        try:
            with np.errstate(all="ignore"):
                found.residual = self._residual(run(found, **options))
        except TimeoutError:
            found.detail = f"given up after {_MOST_SECONDS:g} s"
        except ConvergenceError:
            found.detail = "not converged"
        except Exception as error:  # whatever another library raises, the rest are still worth timing
            if is_plait and not isinstance(error, UnsuitableMatrixError):
                raise
            found.detail = str(error)
        else:
            is_solved = found.residual <= 2 * self._rtol
            found.correct = is_solved if is_plait else None
            found.detail = "" if is_solved else f"not converged, with a residual of {found.residual:.0e}"
        if found.detail:
            found.seconds, found.residual, found.residuals = None, None, []
        return found

    def _residual(self, x: Any) -> float:
        return math.sqrt(float((abs(self._b - self._theirs @ x) ** 2).sum() / (abs(self._b) ** 2).sum()))

    def _timed(self, call: Callable[[], Any]) -> tuple[float, Any]:
        self._place.wait()
        self._end = (start := time.perf_counter()) + _MOST_SECONDS
        result = call()
        self._place.wait()
        return time.perf_counter() - start, result

    def _watch(self, *report: object) -> None:
        if time.perf_counter() > self._end:
            raise TimeoutError

    def _own(self, found: Solution, **options: Any) -> Any:
        with suppress(TimeoutError):  # it compiles the kernels, of which some come only late in a solve
            self._timed(lambda: solve(self._a, self._b, progress=self._watch, **options))
        new = self._a.copy()
        planning, solver = self._timed(lambda: plan(solve, new, self._b, progress=self._watch, **options))
        first, x = self._timed(lambda: solver(self._b))
        found.seconds = planning + first
        found.set_up_seconds = max(found.seconds - self._timed(lambda: solver(self._b))[0], 0)
        found.iterations, found.residuals = solver.iterations, (solver.residuals / solver.residuals[0]).tolist()
        return x

    def _peer(self, found: Solution, method: str, preconditioner: str | None) -> Any:
        module = importlib.import_module("cupyx.scipy.sparse.linalg" if self._place.gpu else "scipy.sparse.linalg")
        a = self._theirs
        options: dict[str, Any] = {"restart": 30, "callback_type": "x"} if method == "gmres" else {}
        if preconditioner:
            inverse = 1 / a.diagonal()
            options["M"] = module.LinearOperator(a.shape, lambda r: inverse * r.ravel(), dtype=a.dtype)

        def note(x: Any) -> None:
            found.residuals.append(self._residual(x))
            self._watch()

        run, found.residuals = getattr(module, method), [1.0]
        options["rtol" if "rtol" in inspect.signature(run).parameters else "tol"] = (
            self._rtol
        )  # as CuPy's minres has it
        self._timed(lambda: run(a, self._b, callback=note, **options))
        found.seconds, (x, _) = self._timed(lambda: run(a, self._b, **options))
        found.iterations = (len(found.residuals) - 1) * (30 if method == "gmres" else 1)
        return x


class SolverSuite:
    plain_call = "plait solve"

    def __init__(self, files: Sequence[Path], device: str, dtype: str | None, size: float | None) -> None:
        generators = {"poisson7": poisson7, "convection": convection}
        self._matrices = Matrices(files, device, dtype, size, generators, _USUAL_SIZE)
        self.hardware = self._matrices.hardware
        self.baseline = f"the fastest of {'CuPy' if self._matrices.on_gpu else 'SciPy'}'s"
        self.work = f"A x = b for a random b on {self.hardware}"

    def run(self, progress: Console) -> list[Solution]:
        def measure(name: str, a: SparseMatrix) -> list[Solution]:
            found = [*_System(name, a).solutions()]
            best = min((each.seconds for each in found if each.seconds and not each.is_plait), default=None)
            for each in found:
                each.speedup = best / each.seconds if best and each.seconds else None
            return found

        return self._matrices.measure_each(progress, "a solve", measure)


def print_table(console: Console, results: Sequence[Solution], work: str, baseline: str) -> None:
    console.print(Text(f"{work}. Times include the set-up; speed-up is over {baseline}."))
    for subject, group in groupby(results, key=lambda result: result.subject):
        rows, table = [*group], Table("", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for heading in ("time", "set-up", "iterations", "residual", "speed-up"):
            table.add_column(heading, justify="right")
        for each in rows:
            if each.seconds:
                times = format_seconds(each.seconds), format_seconds(each.set_up_seconds or None)
                speedup = f"{each.speedup:.2f}x" if each.speedup else ""
                table.add_row(each.contender, *times, f"{each.iterations:,}", f"{each.residual:.0e}", speedup)
        console.print(Text(f"\n{subject}", style="bold"), table)
        for each in rows:
            if not each.seconds:
                console.print(Text(f"{each.contender}: {each.detail}", style="yellow"))


def save_chart(path: Path, results: Sequence[Solution], work: str, baseline: str) -> None:
    """A solve's time after its set-up is spread evenly over its iterations."""
    from matplotlib.figure import Figure

    subjects = [*dict.fromkeys(result.subject for result in results)]
    figure = Figure(figsize=(8, 4 * len(subjects)), layout="constrained")
    for subject, axes in zip(subjects, figure.subplots(len(subjects), squeeze=False)[:, 0], strict=True):
        for each in results:
            if each.subject == subject and each.seconds:
                times = np.linspace(each.set_up_seconds, each.seconds, len(each.residuals))
                axes.semilogy(1e3 * times, each.residuals, "-" if each.is_plait else ":", label=each.contender)
        axes.set(xlabel="ms", ylabel="relative residual")
        axes.set_title(subject, parse_math=False)
        if axes.lines:
            axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    figure.suptitle(work)
    figure.savefig(path, dpi=130)
