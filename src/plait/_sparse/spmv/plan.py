"""The plan of a matrix times a vector."""

from __future__ import annotations

from typing import Any

from plait._errors import InvalidTypeError, InvalidValueError
from plait._planning.plan import Plan
from plait._runtime.arrays import Dense, describe
from plait._runtime.devices import device_name
from plait._runtime.memory import format_bytes
from plait._runtime.streams import stream_handle
from plait._sparse.dtypes import Scalar, plain_scalar
from plait._sparse.spmv.operands import PLAIN_REALS
from plait._sparse.spmv.product import Product
from plait._sparse.spmv.shortcut import never, shortcut_for


class SpmvPlan(Plan):
    def __init__(
        self, product: Product, x: Dense, y: Dense | None, scale: Scalar, alpha: Any, beta: Any, stream: Any
    ) -> None:
        self._product = product
        self._x_kind = x.shape, x.dtype, x.device
        self._y_kind = (product.rows,), product.y_dtype, (y or x).device
        self._scale = scale
        self._alpha, self._beta = self._scalar(alpha, "alpha") * scale, self._scalar(beta, "beta")
        self._stream = stream  # keeps it alive
        self._stream_handle = None if stream is None else stream_handle(stream)
        self._shortcut = shortcut_for(product, x) if (y or x).device == x.device else never

    def __call__(self, x: Any, /, *, out: Any = None, alpha: Any = None, beta: Any = None, stream: Any = None) -> Any:
        """alpha A x + beta out. The scalars and the stream default to the planned ones."""
        alpha = self._alpha if alpha is None else self._scalar(alpha, "alpha") * self._scale
        beta = self._beta if beta is None else self._scalar(beta, "beta")
        stream = self._stream_handle if stream is None else stream_handle(stream)
        result = self._shortcut(self._product, x, out, alpha, beta, stream)
        if result is not None:
            return result
        source = _checked(x, "x", self._x_kind)
        return self._product.run(
            source, None if out is None else _checked(out, "out", self._y_kind), alpha, beta, stream
        )

    def _scalar(self, value: Any, name: str) -> Scalar:
        if type(value) in PLAIN_REALS:
            return value
        scalar = plain_scalar(value, name)
        if isinstance(scalar, complex) and self._product.y_dtype.kind != "c":
            raise InvalidTypeError(
                f"{name}={value} is complex, but the plan gives {self._product.y_dtype}; plan with a complex {name}"
            )
        return scalar

    @property
    def backend(self) -> str:
        return self._product.choice.backend

    @property
    def workspace_bytes(self) -> int:
        kernel = self._product.kernel
        return int(kernel.workspace_bytes) if kernel else 0

    def explain(self) -> str:
        product, kernel = self._product, self._product.kernel
        return "\n".join(
            [
                product.title,
                f"Chosen: {self.backend} {product.choice.name}: {kernel.description if kernel else 'closed'}",
                f"Workspace: {format_bytes(self.workspace_bytes)}",
                "Candidates:",
                *(f"  {note}" for note in product.choice.notes),
            ]
        )

    def close(self) -> None:
        self._product.close()

    def __repr__(self) -> str:
        return f"<plait.Plan by {self.backend}: {self._product.title}>"


def _checked(array: Any, name: str, planned: tuple[Any, ...]) -> Dense:
    found = describe(array, name)
    if (found.shape, found.dtype, found.device) == planned:
        return found
    shape, dtype, device = planned
    error = InvalidTypeError if (found.shape, found.device) == (shape, device) else InvalidValueError
    raise error(
        f"the plan takes {name} of shape {shape}, {dtype}, on {device_name(device)}, but this has shape "
        f"{found.shape}, is {found.dtype}, and is on {device_name(found.device)}. Convert it, or make another plan."
    )
