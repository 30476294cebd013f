"""Turns what a user passes to an operation into matrices and described arrays."""

from __future__ import annotations

from typing import Any

from plait._core.options import Options
from plait._errors import InvalidTypeError
from plait._execution.call import work_device
from plait._matrix.building.foreign import is_foreign_sparse, raw_arrays
from plait._matrix.building.ingest import described, ingest_at
from plait._matrix.matrix import SparseMatrix, wrap
from plait._runtime.arrays import Dense, describe
from plait._runtime.devices import CPU


def is_sparse(operand: object) -> bool:
    return isinstance(operand, SparseMatrix) or is_foreign_sparse(operand)


def as_matrices(
    operands: list[Any], dense: dict[str, Dense | None], options: Options, copy: bool
) -> list[SparseMatrix]:
    """Checks and reads the matrices of other libraries, on the device of the work.

    With `copy`, the call outlasts them, so it must not share their arrays.
    """
    raws = {id(each): described(raw_arrays(each)) for each in operands if not isinstance(each, SparseMatrix)}
    if not raws:
        return operands
    devices = [raws[id(each)].device if id(each) in raws else each._any_view.storage.device for each in operands]
    work = work_device(options.device, max(devices), dense)
    # On a GPU a kernel writes a dense `out` as it reads the matrix, and `out` may be the matrix's own array.
    # With no dense operand, the work is not on the stream on which the matrix's owner may change it next.
    copy = copy or (work != CPU and (not dense or dense.get("out") is not None))
    place, taken = options.place(work, *dense.values()), {}
    if place.gpu:  # the matrix is read on its own framework's stream, which may not be the one that captures
        place.gpu.refuse_capture(place.stream, "an operation on another library's matrix")
    for key, raw in raws.items():
        own = options.place(work, raw.data, raw.second, raw.first)
        # The matrix's owner may change it next on its own stream, which does not wait for the work.
        taken[key] = wrap(ingest_at(own, raw, None, copy or own.stream != place.stream))
    return [taken.get(id(each), each) for each in operands]


def require_sparse(operation: str, **operands: Any) -> None:
    for name, operand in operands.items():
        if not is_sparse(operand):
            raise InvalidTypeError(
                f"{operation} takes a sparse matrix as {name}, but got a {type(operand).__name__}; "
                "make one with plait.matrix"
            )


def dense_out(out: Any) -> Dense | None:
    if out is None:
        return None
    if is_sparse(out):
        raise InvalidTypeError("out is a sparse matrix, but with a dense operand the result is dense")
    return describe(out, "out")
