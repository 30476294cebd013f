"""The common call, in as few steps of Python as can be: they, not the GPU, set the time of a small product."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from plait._runtime.arrays import Dense, StreamFramework
from plait._sparse.dtypes import Scalar

if TYPE_CHECKING:
    from plait._sparse.spmv.product import Product

# (product, x, out, alpha, beta, stream) -> the result, or None if the call must take the general way.
Shortcut: TypeAlias = Callable[[Any, Any, Any, Scalar, Scalar, int | None], Any]


def never(product: Product, x: Any, out: Any, alpha: Scalar, beta: Scalar, stream: int | None) -> None:
    return None


def shortcut_for(product: Product, like: Dense) -> Shortcut:
    """For contiguous GPU vectors of the type and shape of `like`, which the product has accepted."""
    gpu = product.gpu
    framework, rows, y_dtype = like.framework, product.rows, product.y_dtype
    if (
        not gpu
        or like.device != gpu.index
        or not isinstance(framework, StreamFramework)
        or like.dtype != product.x_dtype
    ):
        return never
    x_address = framework.address_reader(gpu, like.shape[0], like.dtype, writing=False)
    y_address = framework.address_reader(gpu, rows, y_dtype, writing=True)
    current_stream, empty = framework.stream_reader(gpu), framework.vector_maker(gpu, rows, y_dtype)
    x_size, y_size = like.dtype.itemsize, y_dtype.itemsize
    x_bytes, y_bytes = like.shape[0] * x_size, rows * y_size
    current_context, context, retired = gpu.current_context, gpu.context_address, gpu.retired

    def call(product: Any, x: Any, out: Any, alpha: Scalar, beta: Scalar, stream: int | None) -> Any:
        source = x_address(x)
        if not source or retired or current_context() != context:
            return None
        if out is not None:
            target = y_address(out)
            if not target or -y_bytes < target - source < x_bytes:
                return None
            if stream is None:
                stream = current_stream()
        elif beta or stream is not None or ((stream := current_stream()) and gpu.is_capturing(stream)):
            return None
        else:
            try:
                out, target = empty()
            except (MemoryError, RuntimeError):
                return None  # the general way says why
        product.queue(source, x_size, target, y_size, alpha, beta, stream)
        return out

    return call
