"""The public operations: they sort out their arguments and hand over to `spmv`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from plait._errors import InvalidTypeError
from plait._planning.choice import check_backend_name
from plait._planning.plan import Plan, planned_by
from plait._runtime.arrays import Dense, describe
from plait._runtime.devices import CPU, device_name
from plait._runtime.memory import Allocator
from plait._runtime.places import Place
from plait._runtime.streams import stream_handle
from plait._sparse.backends import SPMV_BACKENDS
from plait._sparse.foreign import is_foreign_sparse, raw_arrays
from plait._sparse.ingest import data_device, ingest
from plait._sparse.matrix import SparseMatrix, wrap
from plait._sparse.spmv.operands import check_shapes, is_packed, result_dtype, work_device
from plait._sparse.spmv.plan import SpmvPlan
from plait._sparse.spmv.product import prepare


def _plan_multiply(
    a: Any,
    x: Any,
    *,
    out: Any = None,
    alpha: Any = 1,
    beta: Any = 0,
    backend: str = "auto",
    device: Any = None,
    stream: Any = None,
    allocator: Allocator | None = None,
    deterministic: bool = False,
    tune: bool,
    mutable: bool,
) -> Plan:
    handle = _check_options(backend, stream, allocator)
    sparse, source, target = _operands(a, x, out, device, handle, allocator, copy=True)
    view = sparse._view
    check_shapes(view, source, target)
    y_dtype = result_dtype(view, source, target, alpha, beta)
    work = work_device(device, view.storage.device, source, target)
    place = Place.on(work, source, target, stream=handle, allocator=allocator)
    with replace(place, allocator=None).working("making a plan"):  # what belongs to the matrix is no workspace
        sparse._make_writable(place)
        product = prepare(
            view,
            place,
            source.dtype,
            y_dtype,
            backend,
            tune=tune and not deterministic,
            planned=True,
            deterministic=deterministic,
            mutable=mutable,
            packed_operands=is_packed(source) and is_packed(target or source),
        )
        place.wait()
    product.outlives_its_owner = True
    return SpmvPlan(product, source, target, view.scale, alpha, beta, stream)


@planned_by(_plan_multiply)
def multiply(
    a: Any,
    x: Any,
    /,
    *,
    out: Any = None,
    alpha: Any = 1,
    beta: Any = 0,
    backend: str = "auto",
    device: Any = None,
    stream: Any = None,
    allocator: Allocator | None = None,
    deterministic: bool = False,
) -> Any:
    """alpha * a @ x + beta * out, for a sparse matrix and a vector in either order.

    The result is `out`, or else a new array of the vector's kind. `out` is not read when beta is 0,
    and may overlap the vector. A matrix of SciPy, CuPy or PyTorch is checked and read anew at each call.
    """
    handle = _check_options(backend, stream, allocator)
    sparse, source, target = _operands(a, x, out, device, handle, allocator, copy=False)
    return sparse._products.multiply(
        sparse._view, source, target, alpha, beta, backend, device, handle, allocator, bool(deterministic)
    )


def _check_options(backend: object, stream: Any, allocator: object) -> int | None:
    """Gives the stream's handle."""
    check_backend_name(backend, SPMV_BACKENDS)
    if allocator is not None and not callable(allocator):
        raise InvalidTypeError(f"allocator is a {type(allocator).__name__}; pass a function from bytes to memory")
    return None if stream is None else stream_handle(stream)


def _is_sparse(operand: object) -> bool:
    return isinstance(operand, SparseMatrix) or is_foreign_sparse(operand)


def _operands(
    left: Any, right: Any, out: Any, device: Any, stream: int | None, allocator: Allocator | None, copy: bool
) -> tuple[SparseMatrix, Dense, Dense | None]:
    """The matrix as it multiplies from the left, the vector, and `out`."""
    flipped = not _is_sparse(left)
    sparse, vector = (right, left) if flipped else (left, right)
    if flipped and not _is_sparse(sparse):
        raise InvalidTypeError(
            f"multiply takes a sparse matrix and a vector, but got a {type(left).__name__} and a "
            f"{type(right).__name__}; make the matrix with plait.matrix"
        )
    source, target = describe(vector, "x"), None if out is None else describe(out, "out")
    if not isinstance(sparse, SparseMatrix):
        raw = raw_arrays(sparse)
        work = work_device(device, data_device(raw), source, target)
        # On a GPU the kernel writes `out` as it reads the matrix, and `out` may be the matrix's own array.
        copy = copy or (work != CPU and target is not None)
        place = Place.on(work, source, target, stream=stream)
        if place.gpu:  # the matrix is read on its own framework's stream, which may not be the one that captures
            place.gpu.refuse_capture(place.stream, "a product with another library's matrix")
        sparse = wrap(ingest(raw, device_name(work), None, copy, stream, allocator))
    return sparse.T if flipped else sparse, source, target
