"""Runs a recording on the host: each section becomes a Python function that calls BLAS in place."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from functools import cache, lru_cache
from types import CodeType
from typing import Any

import numpy as np
from scipy.linalg import get_blas_funcs

from plait._errors import InvalidValueError
from plait._linalg.engine.machine import Machine
from plait._linalg.engine.operator import Apply, Ranks
from plait._linalg.engine.recording import Recording, Scalar, Statement, Status
from plait._runtime.arrays import Array, DType
from plait._runtime.places import Place

_FUNCTIONS = {
    "Number": complex,
    "ratio": lambda a, b: a / b if b else 0.0,
    "magnitude": lambda number: math.hypot(number.real, number.imag),
    "real_part": lambda number: number.real,
    "sqrt": lambda number: math.sqrt(number) if number >= 0 else math.nan,
    "hypot": math.hypot,
    "larger": max,
    "multiply": np.multiply,
    "copyto": np.copyto,
    "isfinite": math.isfinite,
}
# OpenBLAS wakes its threads for more elements than a piece has. Only for long vectors does that pay, since they then
# spin on the cores that the operators' threads need.
_PIECE, _LONG, _LONG_BESIDE_MANY_STEPS = 10_000, 1 << 19, 1 << 22


@lru_cache(64)
def _pieces(length: int, long: int) -> list[tuple[int, int]]:
    step = _PIECE if length < long else length
    return [(start, min(step, length - start)) for start in range(0, length, step)]


@cache
def _blas(dtype: DType, long: int) -> dict[str, Any]:
    axpy, scal, dot = get_blas_funcs(["axpy", "scal", "dotc"], dtype=dtype)

    def add(x: Array, y: Array, a: complex) -> None:
        for start, count in _pieces(len(x), long):
            axpy(x, y, count, a, start, 1, start)

    def dotc(x: Array, y: Array) -> complex:
        total = 0.0
        for start, count in _pieces(len(x), long):
            total += dot(x, y, count, start, 1, start)
        return total

    def scale(a: complex, x: Array) -> None:
        for start, count in _pieces(len(x), long):
            scal(a, x, count, start)

    return {"axpy": add, "dotc": dotc, "scal": scale}


class HostMachine(Machine):
    def __init__(self, recording: Recording, place: Place, ranks: Ranks) -> None:
        if max(recording.lengths) >= 2**31:
            raise InvalidValueError("on the CPU, a solver's vectors must have fewer than 2**31 elements for each rank")
        super().__init__(recording, place, ranks)
        has_many_steps = any(each.has_many_threaded_steps for each in recording.operators)
        self._names: dict[str, Any] = {
            **_FUNCTIONS,
            **_blas(recording.dtype, _LONG_BESIDE_MANY_STEPS if has_many_steps else _LONG),
            **dict.fromkeys(recording.variables, 0.0),
            **{f"v{number}": array for number, array in enumerate(self._arrays)},
            "plain": complex if recording.dtype.kind == "c" else float,
            "total": ranks.total,
            "basis": recording.basis,
        }
        self._sections: dict[str, Any] = {}
        for name, statements in recording.sections.items():
            # They go in a dictionary of their own: among their globals, they would keep the vectors in a cycle.
            exec(_code(name, tuple(statements), ranks.are_several), self._names, self._sections)

    def __getitem__(self, variable: Scalar) -> Any:
        return self._names[variable.name]

    def _set(self, name: str, value: complex) -> None:
        self._names[name] = value

    def _run(self, section: str, count: int, applies: list[Apply], mark: Hashable) -> tuple[Status, list[float]]:
        function, status = self._sections[section], None
        residuals: list[float] = []
        with np.errstate(all="ignore"):
            if not count:
                return Status(function(applies, residuals) or 0), residuals
            while not status and len(residuals) < count:
                status = function(applies, residuals)
        return Status(status or Status.PAUSED), residuals


@lru_cache(256)
def _code(section: str, statements: tuple[Statement, ...], sums_over_ranks: bool) -> CodeType:
    assigned = sorted({each.scalar for each in statements if each.scalar})
    lines = [f"global {', '.join(assigned)}" if assigned else "pass"]
    unsummed: list[str] = []  # the dot products of one pass travel together
    for statement in statements:
        if sums_over_ranks and any(name in unsummed for name in statement.scalars):
            lines.append(f"{', '.join(unsummed)}, = total([{', '.join(unsummed)}]).tolist()")
            unsummed = []
        unsummed += [statement.scalar] * (statement.kind == "dot")
        lines += _lines(statement)
    return compile("\n ".join([f"def {section}(applies, residuals):", *lines]), f"<plait's {section}>", "exec")


def _lines(statement: Statement) -> Iterator[str]:
    kind, scalar, vector, scalars, vectors, _, text, number = statement
    if kind == "let":
        yield f"{scalar} = {text.replace('convert<Number>', 'Number')}"
    elif kind == "stop":
        yield f"if not {scalars[0]}: return {number}"
    elif kind == "count":
        yield f"residuals.append({scalars[0]})"
        yield f"if {scalars[1]}: return {Status.CONVERGED.value}"
        yield f"if not isfinite({scalars[0]}): return {Status.NOT_FINITE.value}"
    elif kind == "combine":
        yield from _combination(statement)
    elif kind == "scale":
        yield f"multiply(v{vectors[0]}{'.conj()' * number}, v{vectors[1]}, out=v{vector})"
    elif kind == "dot":
        yield f"{scalar} = plain(dotc(v{vectors[0]}, v{vectors[1]}))"
    elif kind == "apply":
        yield f"applies[{number}](v{vectors[0]}, v{vector}, 0)"
    else:
        yield f"return basis.extend(v{vectors[0]}, residuals)"


def _combination(statement: Statement) -> Iterator[str]:
    target = statement.vector
    if not statement.terms:
        yield f"v{target}.fill(0)"
    # The target's own term comes first, before it is overwritten.
    for place, (factor, scalar, vector) in enumerate(sorted(statement.terms, key=lambda term: term.vector != target)):
        times = f"{factor!r} * {scalar}" if scalar else repr(factor)
        if place:
            yield f"axpy(v{vector}, v{target}, {times})"
        elif vector != target:
            yield f"copyto(v{target}, v{vector})" if times == "1.0" else f"multiply(v{vector}, {times}, out=v{target})"
        elif times != "1.0":
            yield f"scal({times}, v{target})"
