"""Runs a schedule's stages on the CPU, slice by slice."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from operator import methodcaller
from typing import Any

import numpy as np

from plait._backends.for_contractions import HOST_STEP_BACKENDS
from plait._backends.numpy import subscripts_of
from plait._core.choice import choose
from plait._core.progress import Progress, reporting
from plait._einsum.schedule.report import StageReport
from plait._einsum.schedule.sliced import SlicedSchedule
from plait._einsum.schedule.stages import result_order
from plait._problems.host_step import HostStep
from plait._problems.network import UNIT, Term, distinct
from plait._runtime.arrays import Array, DType
from plait._runtime.numbers.scalars import scale_in_place
from plait._runtime.numbers.sparse_types import sum_dtype


class _Pass:
    """A pass runs the stages on slices of one shape, or of any with the same axes of extent 1."""

    def __init__(self, sliced_schedule: SlicedSchedule, extents: tuple[int, ...]) -> None:
        schedule, network = sliced_schedule.schedule, sliced_schedule.schedule.network
        terms = [tuple(label for label in value.term if extents[label] != 1) for value in schedule.values]
        views = [_view(axes, term, extents) for axes, term in zip(network.axes, terms, strict=False)]
        self._views = [(operand, view) for operand, view in enumerate(views) if view]
        self._stages, self.descriptions = [], []
        for inputs, result in schedule.stages:
            given = [terms[value] for value in inputs]
            problem = HostStep(
                given, result_order(given, terms[result], extents), extents, schedule.values[result].dtype
            )
            step, choice = choose(problem, HOST_STEP_BACKENDS, "auto")
            terms[result] = step.term
            self._stages.append(
                (_conjugating(step.run) if schedule.values[inputs[0]].awaits_conjugation else step.run, inputs)
            )
            self.descriptions.append(choice.name)
        self._axes = [terms[-1].index(label) for label in network.output if extents[label] != 1]
        self._with_units = tuple(
            None if label == UNIT or extents[label] == 1 else slice(None) for label in network.output_axes
        )
        self._is_in_order = terms[-1] == network.output_axes
        self._as_result = _view(network.output_axes, terms[-1], extents)

    def run(self, values: list[Any], out: Array = None) -> Array:
        """Runs the stages, and takes over the list `values`. Without `out` the result is new, but may be transposed."""
        for operand, view in self._views:
            values[operand] = view(values[operand])
        for run, inputs in self._stages if out is None else self._stages[:-1]:
            values.append(run([values[value] for value in inputs], None, 1, 0))
            for value in inputs:
                values[value] = None
        if out is not None:
            run, inputs = self._stages[-1]
            run([values[value] for value in inputs], self._as_result(out) if self._as_result else out, 1, 0)
            return out
        result = np.asarray(values[-1])
        return result if self._is_in_order else result.transpose(self._axes)[*self._with_units, ...]


def _conjugating(run: Callable[..., Array]) -> Callable[..., Array]:
    def conjugated(*arguments: Any) -> Array:
        result = np.asarray(run(*arguments))
        return np.conjugate(result, out=result)

    return conjugated


def _view(axes: Term, term: Term, extents: Sequence[int]) -> Callable[[Array], Array] | None:
    """Gives a function that drops axes of extent 1, takes diagonals, and orders the labels as `term` does."""
    if axes == term:
        return None
    long = tuple(label for label in axes if label != UNIT and extents[label] != 1)
    units = tuple(axis for axis, label in enumerate(axes) if label not in long)
    if long == distinct(long):
        order = [long.index(label) for label in term]
        return (lambda array: array.squeeze(units).transpose(order)) if units else methodcaller("transpose", order)
    diagonal = partial(np.einsum, subscripts_of([long], term))
    return lambda array: diagonal(array.squeeze(units))


class HostSlices:
    def __init__(self, sliced_schedule: SlicedSchedule, dtype: DType) -> None:
        self.sliced_schedule, self._dtype, self._network = sliced_schedule, dtype, sliced_schedule.schedule.network
        self._sum_dtype, self._scaled_dtype = sliced_schedule.schedule.values[-1].dtype, sum_dtype(dtype)
        self.workspace_bytes = sliced_schedule.peak_bytes
        self._passes = {extents: _Pass(sliced_schedule, extents) for extents in sliced_schedule.slicing.shapes()}
        self._whole = self._passes.get(self._network.extents)
        self.reports = [
            StageReport("numpy", each) for each in self._passes[sliced_schedule.slicing.extents].descriptions
        ]

    @np.errstate(all="ignore")  # as in NumPy's einsum, an overflow gives no warning
    def run(self, operands: list[Array], out: Array, alpha: Any, beta: Any, progress: Progress) -> Array:
        """Runs the contraction into `out`, or into a new array if `out` is None."""
        network = self._network
        if network.is_empty:
            return self._deliver(np.zeros(network.shape, self._sum_dtype), out, alpha, beta)
        overlaps = out is not None and any(_overlap(out, operand) for operand in operands)
        if self._whole and (out is None or overlaps or beta or out.dtype != self._sum_dtype):
            return self._deliver(self._whole.run(operands), out, alpha, beta)
        if self._whole:
            return _scale(self._whole.run(operands, out), alpha)
        if overlaps:
            out[...] = self.run(operands, out.copy(), alpha, beta, progress)
            return out
        out = np.empty(network.shape, self._dtype) if out is None else out
        self._run_slices(operands, out, alpha, beta, progress)
        return out

    def _run_slices(self, operands: list[Array], out: Array, alpha: Any, beta: Any, progress: Progress) -> None:
        network, slicing, total = self._network, self.sliced_schedule.slicing, None
        with reporting(progress, "contracting slices") as report:
            for done, piece in enumerate(slicing, 1):
                parts = [piece.part_of(operand, axes) for operand, axes in zip(operands, network.axes, strict=True)]
                if total is None:
                    total = self._passes[piece.extents].run(parts)
                else:
                    total += self._passes[piece.extents].run(parts)
                if piece.is_last:
                    self._deliver(total, piece.part_of(out, network.output_axes), alpha, beta)
                    total = None
                report(done, slicing.count)

    def _deliver(self, total: Array, out: Array, alpha: Any, beta: Any) -> Array:
        if alpha != 1 or beta:
            total = _scale(total.astype(self._scaled_dtype, copy=False), alpha)
        if out is None:
            return total.astype(self._dtype, copy=False)
        if beta:
            total += _scale(out.astype(total.dtype), beta)
        out[...] = total
        return out


def _scale(array: Array, factor: Any) -> Array:
    if factor == 1:
        return array
    if array.dtype.kind == "c":
        return scale_in_place(array, factor)
    array *= array.dtype.type(factor)
    return array


def _overlap(first: Array, second: Array) -> bool:
    try:
        return np.shares_memory(first, second, max_work=1000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
