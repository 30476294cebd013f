"""One call of a product or a solve: checks its operands, works out its dtype and device, and prepares for it."""

from __future__ import annotations

from typing import Any

from plait._errors import InvalidValueError
from plait._planning.options import Options
from plait._runtime.arrays import Dense
from plait._runtime.devices import CPU
from plait._runtime.places import Place
from plait._runtime.scalars import Factor, Scalar, factor_of, on_device
from plait._sparse.dense_result.diagonal import singular
from plait._sparse.dense_result.gpu_product import GpuProduct
from plait._sparse.dense_result.problem import Form
from plait._sparse.dense_result.product import HostProduct, Product
from plait._sparse.dtypes import product_dtype
from plait._sparse.layouts import is_column_major, layout_of, packed, shape_of
from plait._sparse.options import result_dtype, work_device
from plait._sparse.view import View


class Call:
    """`view` multiplies from the left: if the user's x stands on the left, all three are transposed here."""

    __slots__ = ("alpha", "beta", "device", "flipped", "live", "solves", "view", "x", "y", "y_dtype")

    def __init__(
        self,
        view: View,
        x: Dense,
        y: Dense | None,
        alpha: Any,
        beta: Any,
        options: Options,
        *,
        from_left: bool = False,
        solves: bool = False,
    ) -> None:
        if solves:
            _check_triangle(view)
        _check_shapes(view, x, y, from_left, solves)
        self.flipped = from_left and len(x.shape) == 2
        self.view = view.transpose() if from_left else view
        self.x, self.y = (x.transposed(), y and y.transposed()) if self.flipped else (x, y)
        self.solves, self.live = solves, view.storage.live
        self.alpha, self.beta = factor_of(alpha, "alpha"), factor_of(beta, "beta")
        self.y_dtype = result_dtype(product_dtype(view.dtype, x.dtype), y.dtype if y else None, alpha, beta)
        operands = {"b" if solves else "x": x, "out": y, **on_device(alpha=self.alpha, beta=self.beta)}
        self.device = work_device(options.device, view.storage.device, operands)

    @property
    def may_take_shortcut(self) -> bool:
        """Not if the values can change unannounced where the product does not look."""
        return not self.live and self.view.storage.device in (CPU, self.device)

    def place(self, options: Options) -> Place:
        scalars = on_device(alpha=self.alpha, beta=self.beta).values()
        return options.place(self.device, self.x, self.y, *scalars, self.live)

    def form(self, *, planned: bool) -> Form:
        x, y, x_dtype = self.x, self.y, self.x.dtype
        width = shape_of(x)[1]
        # One product serves vectors of any stride, and on the host any width.
        if not planned and (width == 1 or self.device == CPU):
            return Form.of_vectors(x_dtype, self.y_dtype)
        x_layout = layout_of(x)
        y_layout = layout_of(y) if y else packed((self.view.shape[0], width), self.y_dtype, is_column_major(x_layout))
        return Form(x_dtype, self.y_dtype, width, x_layout, y_layout)

    def prepare(self, place: Place, form: Form, options: Options, *, tune: bool = False, **traits: bool) -> Product:
        """`traits` are flags of `Problem`."""
        view, elements = self.view, self.view.shape[0] * shape_of(self.x)[1]
        place.require_memory(elements * form.y_dtype.itemsize, f"a result of {elements} elements")
        kind = GpuProduct if place.gpu else HostProduct
        with view.storage.lock:  # the values must not change between the kernel's reading and its following them
            storage = view.storage.on(place)
            product = kind(
                view,
                storage,
                place,
                form,
                options.backend,
                self.solves,
                tune,
                deterministic=options.deterministic,
                **traits,
            )
            storage.followers.add(product)
            return product


def with_scale(alpha: Factor, scale: Scalar, solves: bool) -> Factor:
    """A view's scale is left to alpha."""
    return alpha if scale == 1 else alpha / scale if solves else alpha * scale


def _check_triangle(view: View) -> None:
    if not view.parts or view.parts[-1].kind not in ("triangle", "unit triangle"):
        raise InvalidValueError(
            "triangular_solve must be told which triangle to use; pass A.triangle('lower') or A.triangle('upper')"
        )
    if view.scale == 0:
        raise singular(0, "zero, since the matrix is scaled by 0")


def _check_shapes(view: View, x: Dense, y: Dense | None, from_left: bool, solves: bool) -> None:
    rows, columns = view.shape
    if solves and rows != columns:
        raise InvalidValueError(f"a solve needs a square matrix, but this has shape {view.shape}, and b {x.shape}")
    inner, outer, axis = (rows, columns, -1) if from_left else (columns, rows, 0)
    if len(x.shape) not in (1, 2):
        advice = "the dense operand must have one or two dimensions"
    elif x.shape[axis] != inner:
        advice = f"the dense operand's {'last' if from_left else 'first'} dimension must be {inner}"
        if x.shape[axis] == outer:
            advice += ". For the transposed product, use the matrix's .T"
        elif inner in x.shape:
            advice += ". Is it transposed?"
    else:
        shape = (*x.shape[:-1], outer) if from_left else (outer, *x.shape[1:])
        if not y or y.shape == shape:
            return
        raise InvalidValueError(f"out has shape {y.shape}, but {_shapes(view, x, from_left, solves)} gives {shape}")
    raise InvalidValueError(f"{_shapes(view, x, from_left, solves)} does not fit: {advice}")


def _shapes(view: View, x: Dense, from_left: bool, solves: bool) -> str:
    sparse, dense = f"a matrix of shape {view.shape}", f"an array of shape {x.shape}"
    if solves:
        return f"a solve with {sparse} and {dense}"
    return f"{dense} times {sparse}" if from_left else f"{sparse} times {dense}"
