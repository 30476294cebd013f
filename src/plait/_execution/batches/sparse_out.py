"""Writes a sparse result into an `out`: a matrix with values of its own, or a batch that a call gave."""

from __future__ import annotations

from functools import partial
from typing import Any

from plait._errors import InvalidTypeError, InvalidValueError
from plait._execution.batches.work import BatchWork
from plait._execution.call import checked_out_shape
from plait._execution.sparse_results.call import checked_out
from plait._execution.sparse_results.computation import locked
from plait._matrix.matrix import SparseMatrix
from plait._runtime.arrays import Dense
from plait._runtime.numbers.scalars import Factor
from plait._runtime.places import Place


def checked_sparse_out(out: Any, shape: tuple[int, ...]) -> Any:
    if len(shape) == 2:
        return checked_out(out, shape)
    if not isinstance(out, SparseMatrix) or not out._any_view.is_plain or not out._any_view.storage.is_result:
        raise InvalidTypeError("the result is a batch of sparse matrices; as out, pass one that an earlier call gave")
    out._any_view.storage.wait_for_readers()
    return checked_out_shape(out, shape)


def run_into(out: SparseMatrix, work: BatchWork, dense: list[Dense], alpha: Factor, beta: Factor, place: Place) -> None:
    """Only a batch may have a beta."""
    target, gpu = out._any_view.storage, place.gpu
    if target.pattern is not work.pattern and target.pattern is not work.result_pattern(place):
        raise InvalidValueError("out must have the result's very pattern; pass what an earlier call gave")
    with locked([target, *work.storages]):
        if gpu and not target.batch:
            out._make_writable(place)
            out._plans.before_new_values(in_place=True)
        if not target.batch and not (gpu and target.can_be_overwritten):
            result = work.run(dense, None, alpha, beta, place)
            return out.set_values(result._view.storage.values, stream=place.stream if gpu else None)
        write = partial(work.run, dense, target.current_values(), alpha, beta, place)
        if not gpu:
            target.version += 1
            write()
            return
        with gpu.made_current():
            capturing = gpu.is_capturing(place.stream)
            target.overwrite(write, place.stream, capturing, work.written_by_graph(target) if capturing else [])
