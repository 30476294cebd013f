"""A repeated call in as few steps of Python as can be: they, not the GPU, set the time of a small product."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from plait._core.cache import BoundedCache
from plait._core.kernel import Strides
from plait._core.prepared import Kind
from plait._errors import PlaitError
from plait._matrix.plan_cache import FastCall, signature_and_address
from plait._problems.layouts import can_be_read, is_column_major, packed, strides_of
from plait._runtime.arrays import NUMPY, Dense, DType, StreamFramework, describe
from plait._runtime.arrays.overlap import reach
from plait._runtime.devices import CPU
from plait._runtime.hook import needs_gradient
from plait._runtime.numbers.scalars import Scalar, is_scalar, planned_factor
from plait._runtime.numbers.sparse_types import sum_dtype

if TYPE_CHECKING:
    from plait._execution.dense_results.product import Product

_MOST_SIGNATURES = 8


def fast_call_for(product: Product, x: Dense, y: Dense | None, *, by_address: bool = False) -> FastCall | None:
    """Gives the call for operands like these, which fit the product, if they can have one. It holds none of the three.

    With `by_address`, each x is the address of such an array on the GPU, which if it is a vector is contiguous.
    """
    origin, gpu, framework = product.origin, product.gpu, x.framework
    if not origin or x.device != product.device or (y and y.device != x.device):
        return None
    if not gpu:
        return _on_numpy(product, x) if framework is NUMPY else None if product.outlives_its_owner else _on_host(x, y)
    if not isinstance(framework, StreamFramework) or (y and type(y.framework) is not type(framework)):
        return None
    # The values must not change where the product does not look, nor on another framework's stream.
    if origin.device != gpu.index and (origin.device != CPU or origin.external_values):
        return None
    external = origin.external_values and origin.external_values.framework
    if isinstance(external, StreamFramework) and type(external) is not type(framework):
        return None
    if len(x.shape) == 2 and not all(can_be_read(each) and each.address for each in (x, y) if each):
        return None
    if len(x.shape) == 2 and y and 0 in y.strides:  # a plan's example may be broadcast, which its calls must refuse
        return None
    return _on_gpu(product, framework, x, y, by_address)


def from_the_left(inner: FastCall | None, *, by_address: bool = False) -> FastCall | None:
    """Gives the fast call of x @ A for an x with two axes, from that of A.T @ x.T."""

    def call(
        operands: Any, out: Any, alpha: Any, beta: Any, stream: Any, product: Any, scale: Any, storage: Any
    ) -> Any:
        if not by_address:  # or the signature has told all of both
            for array in operands if out is None else (*operands, out):
                if signature_and_address(array)[0] is None or array.ndim != 2:
                    return None
            operands = (operands[0].T,)
        result = inner and inner(operands, None if out is None else out.T, alpha, beta, stream, product, scale, storage)
        return None if result is None else result.T if out is None else out

    return inner and call


def for_a_plan(call: FastCall, product: Product, scale: Scalar) -> FastCall:
    """Fixes the last three arguments of a new fast call, as `partial` would at a cost in each call."""
    call.__defaults__ = product, scale, None
    return call


def _numbers(product: Product, alpha: Any, beta: Any) -> tuple[Any, Any]:
    """Gives None for alpha if either is an array."""
    if not (is_scalar(alpha) and is_scalar(beta)):
        return None, None
    dtype = product.layouts.y_dtype
    return planned_factor(alpha, "alpha", dtype, product.device), planned_factor(beta, "beta", dtype, product.device)


def _on_numpy(first: Product, like: Dense) -> FastCall:
    shape, dtype, y_shape, y_dtype = like.shape, like.dtype, (first.rows, *like.shape[1:]), first.layouts.y_dtype
    is_rounded, catches_up = sum_dtype(y_dtype) != y_dtype, first.must_catch_up

    def call(operands: Any, out: Any, alpha: Any, beta: Any, stream: Any, product: Any, scale: Any, _: Any) -> Any:
        kernel, x = product.kernel, operands[0]
        if type(x) is not np.ndarray or x.shape != shape or x.dtype != dtype or not kernel:
            return None
        if type(alpha) is not float or type(beta) is not float:
            alpha, beta = _numbers(product, alpha, beta)
            if alpha is None:
                return None
        if scale != 1.0:
            alpha = product.operation.with_scale(alpha, scale)
        if out is None:
            if beta:
                return None
        elif is_rounded or not _can_be_written(out, y_shape, y_dtype):
            return None
        try:
            if catches_up:
                if needs_gradient(product.tensor):
                    return None
                product.catch_up(0)
            result = kernel.run(operands, out, alpha, beta)
            return result.astype(y_dtype) if is_rounded else result
        except MemoryError:
            return None  # the general way says why

    return call


def _can_be_written(out: Any, shape: tuple[int, ...], dtype: DType) -> bool:
    fits = type(out) is np.ndarray and out.shape == shape and out.dtype == dtype
    return fits and out.flags.writeable and 0 not in out.strides


def _on_host(x: Dense, y: Dense | None) -> FastCall:
    """Only single calls take it, so their signature has told all of an array with two axes, and a vector's dtype."""
    shape, y_shape = x.shape, y and y.shape

    def call(operands: Any, out: Any, alpha: Any, beta: Any, stream: Any, product: Any, scale: Any, _: Any) -> Any:
        if needs_gradient(product.tensor, operands[0], out):
            return None
        try:
            source, target = describe(operands[0], "x"), None if out is None else describe(out, "out")
        except PlaitError:
            return None  # it may be a sparse tensor
        if (source.shape, source.device) != (shape, CPU) or (
            target and (target.shape, target.device) != (y_shape, CPU)
        ):
            return None
        if type(alpha) is not float or type(beta) is not float:
            alpha, beta = _numbers(product, alpha, beta)
        return product.run(source, target, product.operation.with_scale(alpha, scale), beta, None)

    return call


def _address_reader(framework: StreamFramework, kind: Kind, strides: Strides, writing: bool) -> Callable[[Any], int]:
    """Gives the address of an array of that framework and kind, with two axes and those strides, and otherwise 0."""
    fitting = BoundedCache[bool](_MOST_SIGNATURES)

    def address_of(array: Any) -> int:
        signature, address = signature_and_address(array)
        if (fits := fitting.get(signature)) is None and signature is not None:
            dense = describe(array, "an operand")
            fits = type(dense.framework) is type(framework) and (dense.shape, dense.dtype, dense.device) == kind
            fitting.put(
                signature, fits := fits and bool(dense.address) and can_be_read(dense) and strides_of(dense) == strides
            )
        if fits and writing:
            framework.note_write(array)
        return address if fits else 0

    return address_of


def _reach(kind: Kind, strides: Strides) -> tuple[int, int]:
    return reach(Dense(NUMPY, None, *kind, 0, strides[: len(kind[0])]))


def _on_gpu(first: Product, framework: StreamFramework, x: Dense, y: Dense | None, by_address: bool) -> FastCall:
    gpu, rows, width, y_dtype = first.gpu, first.rows, first.layouts.width, first.layouts.y_dtype
    assert gpu and first.origin
    by_columns, y_shape = is_column_major(first.layouts.y_layout), (rows, *x.shape[1:])
    x_kind, y_kind = (x.shape, x.dtype, gpu.index), (y_shape, y_dtype, gpu.index)
    packed_strides = y_strides = packed((rows, width), y_dtype, by_columns)
    x_address: Callable[[Any], int]
    if len(x.shape) == 1:  # any contiguous vectors will do, and their readers are the quickest
        x_address = int if by_address else framework.address_reader(gpu, x.shape[0], x.dtype, writing=False)
        y_address, x_strides = framework.address_reader(gpu, rows, y_dtype, writing=True), (x.dtype.itemsize, 0)
    else:
        x_strides, y_strides = strides_of(x), strides_of(y) if y else packed_strides
        x_address = int if by_address else _address_reader(framework, x_kind, x_strides, writing=False)
        y_address = _address_reader(framework, y_kind, y_strides, writing=True)
    takes_out = not first.origin.external_values  # which an `out` might overlap
    (x_low, x_end), (y_low, y_end) = _reach(x_kind, x_strides), _reach(y_kind, y_strides)
    new_strides, given_strides = (x_strides, packed_strides), (x_strides, y_strides)
    overlaps_above, overlaps_below = x_low - y_end, x_end - y_low
    current_stream, catches_up, is_plan = framework.stream_reader(gpu), first.must_catch_up, first.outlives_its_owner
    is_shared, empty = first.is_shared, framework.array_maker(gpu, y_shape[::-1] if by_columns else y_shape, y_dtype)
    current_context, context, pending_frees = gpu.current_context, gpu.context_address, gpu.pending_frees

    def call(
        operands: Any, out: Any, alpha: Any, beta: Any, stream: Any, product: Any, scale: Any, storage: Any
    ) -> Any:
        source = x_address(operands[0])
        if not source:
            return None
        if pending_frees:
            gpu.release_pending()
        if type(alpha) is not float or type(beta) is not float:
            alpha, beta = _numbers(product, alpha, beta)
            if alpha is None:
                return None
        if scale != 1.0:
            alpha = product.operation.with_scale(alpha, scale)
        try:
            if current_context() != context:
                return None
        except RuntimeError:
            return None  # the general way says why
        if out is not None:
            target, strides = takes_out and y_address(out), given_strides
            if not target or overlaps_above < target - source < overlaps_below:
                return None
            if stream is None:
                stream = current_stream()
            if stream and not is_plan and gpu.is_capturing(stream):
                return None  # the general way gives the graph a product that the matrix keeps
        elif beta or stream is not None or ((stream := current_stream()) and gpu.is_capturing(stream)):
            return None
        if catches_up:
            if (tensor := storage.tensor if is_shared else product.tensor) is not None and needs_gradient(tensor):
                return None
            if not is_shared:
                product.catch_up(stream)
        if out is None:
            try:
                (out, target), strides = empty(), new_strides
            except (MemoryError, RuntimeError):
                return None  # the general way says why
            if by_columns:
                out = out.T
        if is_shared:
            product.reading(storage, stream, product.queue, (source, target), strides, alpha, beta, stream)
        else:
            product.queue((source, target), strides, alpha, beta, stream)
        return out

    return call
