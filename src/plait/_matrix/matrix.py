"""`SparseMatrix`, and `plait.matrix`."""

from __future__ import annotations

from copy import deepcopy
from functools import partial
from typing import Any
from weakref import ref

import numpy as np

from plait._errors import InvalidTypeError, InvalidValueError
from plait._imports import when_imported
from plait._matrix import export, external
from plait._matrix.array_methods import ArrayMethods, ops
from plait._matrix.assembly import Assembly
from plait._matrix.building import checks
from plait._matrix.building.fast_call import fast_build
from plait._matrix.building.foreign import RawMatrix, is_foreign_sparse, raw_arrays
from plait._matrix.building.ingest import ingest
from plait._matrix.claims import Claim
from plait._matrix.derived.conversion import converted
from plait._matrix.handles import give_handle
from plait._matrix.jax_storage import JaxStorage, register_pytrees
from plait._matrix.new_values import NewValues
from plait._matrix.pattern import Pattern
from plait._matrix.plan_cache import PlanCache
from plait._matrix.scipy_advice import ScipyAdvice
from plait._matrix.siblings import Family
from plait._matrix.storage import Storage
from plait._matrix.torch_functions import TorchFunctions
from plait._matrix.vector import SparseVector
from plait._matrix.view import View
from plait._runtime.arrays import Array, DType, describe, framework_of, tensor_kind
from plait._runtime.devices import device_name, resolve_device
from plait._runtime.hook import (
    framework,
    is_followed,
    is_intercepted,
    is_jax_tracing,
    is_traced,
    is_transforming,
    is_watched,
    jax_hooks,
    needs_gradient,
    pytorch,
    untraced,
)
from plait._runtime.numbers.scalars import host_number, is_scalar
from plait._runtime.numbers.sparse_types import matrix_dtype
from plait._runtime.places import Place
from plait._runtime.pytorch.private import TRACER, teach_tracer


@untraced
def matrix(obj: Any, *, device: Any = None, dtype: Any = None, copy: bool = True) -> SparseMatrix:
    """Makes a `SparseMatrix` from a sparse matrix of SciPy, CuPy, PyTorch, JAX or plait, or an array's nonzeros.

    `device=None` leaves it where the data is. With `copy=False` it may share the arrays, which you must not change.
    """
    if not isinstance(obj, SparseMatrix):
        if is_jax_tracing():  # only one of its sparse matrices comes here then, or a dense tracer, which is refused
            return built(raw_arrays(obj), device, dtype, copy)
        storage = ingest(raw_arrays(obj), device, dtype, copy)
        if not is_foreign_sparse(obj) and framework_of(obj):
            storage.tensor_kind = tensor_kind(storage.device, describe(obj, "the array"))
        return wrap(storage)
    if is_jax_tracing():
        return jax_hooks().converted(obj, device, dtype)
    if obj.ndim > 2:
        return ops().batches.converted(obj, device, dtype, copy)
    view = obj._view
    target, values_dtype = resolve_device(device, view.storage.device), matrix_dtype(view.dtype, dtype)
    if view.is_plain and not copy and (target, values_dtype) == (view.storage.device, view.dtype):
        return obj
    storage = view.copy_to(Place.on(target, view.storage.external_values), values_dtype)
    storage.tensor_kind = tensor_kind(target, view.storage.tensor_kind)
    return wrap(storage)


def wrap(storage: Storage, plans: PlanCache | None = None) -> SparseMatrix:
    return from_view(View(storage, storage.pattern.shape, storage.dtype), plans or PlanCache())


def on_external(storage: Storage, plans: PlanCache, source: Assembly | None) -> SparseMatrix:
    view = View(storage, storage.pattern.shape, storage.dtype)
    return from_view(view.assembled() if source else view, plans)


def built(raw: RawMatrix, device: Any, dtype: Any, copy: bool) -> SparseMatrix:
    if is_intercepted() or needs_gradient(raw.data):
        return framework().built(raw, device, dtype, copy)
    storage = fast_build(raw) if device is None and dtype is None else None
    return wrap(storage or ingest(raw, device, dtype, copy))


def on_pattern(pattern: Pattern, values: Any, stream: int | None = None) -> SparseMatrix:
    """Makes a matrix as `with_values` does, on a pattern whose other owners know that they share it."""
    dense = describe(values, "data")
    place = Place.on(dense.device, dense, stream=stream)
    with place.allocating("with_values"):
        return wrap(
            Storage(
                place, pattern, dense.framework.read(dense), queued=True, shared_pattern=True, external_values=dense
            )
        )


def sharing(pattern: Pattern, values: Any, family: Family | None = None) -> SparseMatrix:
    """Works as `on_pattern` does, for a batch too. The matrix shares its products with its siblings."""
    made = external.shared(pattern, describe(values, "data"), None, family)
    return wrap(*made) if made else on_pattern(pattern, values)


def from_view(view: View, products: PlanCache, claims: tuple[Claim, ...] | None = None) -> SparseMatrix:
    """Wraps a `View` as a matrix. `claims` are those on the matrix of which it is a view, or None if it is no view."""
    shown = object.__new__(SparseMatrix)
    shown._any_view, shown._plans, shown._held_claims, shown._claim = view, products, claims, None
    if not view.storage.batch:
        shown._view = view
    give_handle(shown)
    return shown


def _matmul(left: Any, right: Any) -> Any:
    import plait._ops.multiply as operations  # not at the top, since they make matrices

    return NotImplemented if type(right) is SparseVector else operations.matmul(left, right)


def _add(a: SparseMatrix, other: Any, own_sign: int, sign: int) -> Any:
    if not isinstance(other, SparseMatrix):
        return a._plus(other, own_sign, sign)
    from plait._ops.add import add

    return add(a, other) if sign == 1 else add(a, other, beta=-1)  # the left one always gets the call


class SparseMatrix(ArrayMethods, NewValues, ScipyAdvice, TorchFunctions):
    """This is a sparse matrix on the CPU or a GPU, a batch of them on one pattern, or a view of either.

    `plait.matrix` and the `from_` methods make it.
    """

    __slots__ = ("__weakref__", "_any_view", "_claim", "_extents", "_handle", "_held_claims", "_plans", "_view")
    __array_ufunc__ = None  # so that `x @ A` and `numpy.float64(2) * A` come here

    _handle: Any
    _extents: Any
    _any_view: View  # for the code that knows of batches
    _view: View  # the same, for all other code: a batch lacks it, and says why
    _plans: PlanCache
    _held_claims: tuple[Claim, ...] | None
    _claim: ref[Claim] | None

    def __init__(self, *arguments: object, **options: object) -> None:
        raise InvalidTypeError("make a SparseMatrix with plait.matrix, or SparseMatrix.from_csr, from_csc or from_coo")

    @staticmethod
    def from_csr(
        indptr: Any, indices: Any, data: Any, shape: Any, *, base: int = 0,
        device: Any = None, dtype: Any = None, copy: bool = True,
    ) -> SparseMatrix:  # fmt: skip
        """Makes a matrix whose row i has the entries indptr[i] to indptr[i + 1], in any order; it sums duplicates."""
        return built(RawMatrix("csr", indptr, indices, data, shape, base), device, dtype, copy)

    @staticmethod
    def from_csc(
        indptr: Any, indices: Any, data: Any, shape: Any, *, base: int = 0,
        device: Any = None, dtype: Any = None, copy: bool = True,
    ) -> SparseMatrix:  # fmt: skip
        """Makes a matrix whose column j has entries indptr[j] to indptr[j + 1], in any order; it sums duplicates."""
        return built(RawMatrix("csc", indptr, indices, data, shape, base), device, dtype, copy)

    @staticmethod
    def from_coo(
        rows: Any, cols: Any, data: Any, shape: Any, *, base: int = 0,
        device: Any = None, dtype: Any = None, copy: bool = True,
    ) -> SparseMatrix:  # fmt: skip
        """Makes a matrix from entries in any order; it sums duplicates. `data=None` stands for ones."""
        return built(RawMatrix("coo", rows, cols, data, shape, base), device, dtype, copy)

    @property
    def shape(self) -> tuple[Any, ...]:
        if is_traced():
            return pytorch().shape_of(self)
        view = self._any_view
        return view.storage.batch + view.shape

    @property
    def nnz(self) -> int:
        """Gives the number of stored entries, zeros among them. In a batch, it is that of each matrix."""
        return pytorch().nnz_of(self) if is_traced() else self._any_view.count_entries()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        return self._any_view.dtype

    @property
    def device(self) -> str:
        return device_name(self._any_view.storage.device)

    @property
    def requires_grad(self) -> bool:
        """Says whether the matrix's values are a PyTorch tensor that requires a gradient."""
        tensor = self._any_view.storage.tensor
        return tensor is not None and tensor.requires_grad

    # The arrays in canonical order: tensors or JAX's if the values are, or else read-only NumPy arrays or CuPy copies.

    @property
    def indptr(self) -> Array:
        return self._array("indptr")

    @property
    def indices(self) -> Array:
        return self._array("indices")

    @property
    def row_indices(self) -> Array:
        return self._array("row_indices")

    @property
    def values(self) -> Array:
        """Gives the stored values, in canonical order.

        A tensor is the one that `with_values` got, or else a copy, with its gradient.
        """
        if is_traced():
            return pytorch().array_of(self, "values")
        view = self._any_view
        storage = view.whole_storage("values")
        if view.parts:
            return ops().batches.assembled_values(self)
        if isinstance(storage, JaxStorage) and storage.has_leaf:
            return storage.leaf
        if storage.tensor is None:
            if is_jax_tracing():
                jax_hooks().require_unchanged([storage])
            return self._array("values")
        return storage.tensor.clone() if storage.is_result else storage.tensor

    def _array(self, name: str) -> Array:
        if is_watched():
            return pytorch().array_of(self, name)
        return export.hand_out(self._any_view.whole_storage(name), name)

    def with_values(self, data: Any, *, order: str = "canonical") -> SparseMatrix:
        """Gives a matrix on this pattern that reads `data` at every call, for values that others update in place.

        Leading axes of `data` make a batch. With `order="source"`, it has a value for each entry that the matrix was
        built from, and those of duplicates are summed.
        """
        if is_traced() or needs_gradient(data) or is_transforming():
            return pytorch().with_values(self, data, order)
        return jax_hooks().with_values(self, data, order) if is_jax_tracing() else self._with_values(data, order)

    def _with_values(self, data: Any, order: str = "canonical") -> SparseMatrix:
        owner = self._any_view.whole_storage("with_values")
        source = external.source_of(owner, order)
        return on_external(*external.reading(owner, data, source), source)

    def astype(self, dtype: Any) -> SparseMatrix:
        """Gives a copy with values of that type."""
        return matrix(self, dtype=np.float64 if dtype is None else dtype)

    @untraced
    def to(self, device: Any) -> SparseMatrix:
        """Gives this matrix if it is on `device` already, and otherwise a copy there."""
        own = self._any_view.storage.device
        return self if resolve_device(device, own) == own else matrix(self, device=device)

    @untraced
    def to_scipy(self) -> Any:
        """Gives a copy as a `scipy.sparse.csr_array`. Halves become float32."""
        return export.to_scipy(self._view)

    @untraced
    def to_cupy(self) -> Any:
        """Gives a copy as CuPy's `csr_matrix`, on the matrix's GPU or else the current one. Halves become float32."""
        return export.to_cupy(self._view)

    @untraced
    def to_torch(self) -> Any:
        """Gives a copy as a PyTorch CSR tensor on the matrix's device."""
        return export.to_torch(self._view)

    def _changed(self, change: str, *arguments: Any) -> SparseMatrix:
        """Gives the view that the method of `View` named `change` makes of this matrix."""
        if is_traced():
            return pytorch().changed(self, change, arguments)
        return from_view(getattr(self._any_view, change)(*arguments), self._plans, self._claims())

    @property
    def _has_own_values(self) -> bool:
        return self._held_claims is None and not self._any_view.storage.external_values

    def _claims(self) -> tuple[Claim, ...]:
        """Gives the claims that a view or a plan of this matrix must hold."""
        if self._has_own_values:
            return ()
        if not (claim := self._claim and self._claim()):
            self._claim = ref(claim := Claim(self))
        return claim, *[each for each in self._held_claims or () if each.matrix() is not None]

    @property
    def T(self) -> SparseMatrix:
        """Gives the transpose, as a view. In a batch it is that of each matrix."""
        return self._changed("transpose")

    mT = T

    @property
    def H(self) -> SparseMatrix:
        return self._changed("adjoint")

    def conj(self) -> SparseMatrix:
        return self._changed("conjugate")

    def triangle(self, side: str, *, unit_diagonal: bool = False) -> SparseMatrix:
        """Gives a view of the "lower" or "upper" triangle and the diagonal, which `unit_diagonal` replaces by ones."""
        return self._changed("part", "unit triangle" if unit_diagonal else "triangle", side)

    def _diagonal_part(self) -> SparseMatrix:
        return self._changed("part", "diagonal", "lower")

    def symmetric(self, side: str) -> SparseMatrix:
        """Gives a view of the symmetric matrix that the "lower" or "upper" triangle stands for."""
        return self._changed("part", "symmetric", side)

    def hermitian(self, side: str) -> SparseMatrix:
        """Gives the Hermitian view that the triangle stands for. As in BLAS, only the diagonal's real parts count."""
        return self._changed("part", "hermitian", side)

    def __mul__(self, factor: Any) -> SparseMatrix:
        return self._changed("times", factor) if is_scalar(factor) else self._times_array(factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> SparseMatrix:
        return self._changed("times", *checks.reciprocal(divisor)) if is_scalar(divisor) else self._over_array(divisor)

    @untraced
    def _times_array(self, factor: Any) -> SparseMatrix:
        if is_followed(factor) and not factor.ndim:  # a view's scale is a plain number
            return ops().batches.scaled(self, factor) if self.ndim > 2 else self.multiply(factor)
        return self * checks.checked_factor(factor)

    @untraced
    def _over_array(self, divisor: Any) -> SparseMatrix:
        if self.ndim > 2 and is_followed(divisor) and not divisor.ndim:
            return ops().batches.scaled(self, 1 / divisor)
        is_number = not is_followed(divisor) and is_scalar(divisor := host_number(divisor))
        return self / divisor if is_number else self._divided(divisor)

    def __imul__(self, factor: Any) -> SparseMatrix:
        return self._scale(checks.checked_factor(factor))

    def __itruediv__(self, divisor: Any) -> SparseMatrix:
        return self._scale(*checks.reciprocal(divisor))

    @untraced
    def _scale(self, *factor: Any) -> SparseMatrix:
        """Scales this very matrix by the arguments of `View.times`: its values, or else its scale."""
        scaled, storage = self._any_view.times(*factor), self._any_view.storage
        if self._has_own_values:
            storage.wait_for_readers()
            checks.check_scaling_in_place(storage.dtype, scaled.dtype)
            with storage.reading(place := storage.place(), "scaling a matrix's values"):
                if scaled.scale != 1:
                    self._make_writable(place)
                    self._store(place, converted(place, storage.values, storage.dtype, scaled.scale))
        elif self._claim and self._claim():
            raise InvalidValueError(
                "this matrix has no values of its own, so its views and plans could not follow *= or /=; write "
                "B = B * factor, or scale the matrix or the array that it reads"
            )
        else:
            self._any_view = scaled
            if not storage.batch:
                self._view = scaled
            give_handle(self)
        return self

    def __neg__(self) -> SparseMatrix:
        return self * -1

    def __matmul__(self, x: Any) -> Any:
        result = None if is_intercepted() else self._plans.repeat("multiply", self._any_view, x)
        return _matmul(self, x) if result is None else result

    def __rmatmul__(self, x: Any) -> Any:
        result = None if is_intercepted() else self._plans.repeat("multiply from the left", self._any_view, x)
        return _matmul(x, self) if result is None else result

    def __add__(self, other: Any) -> Any:
        return _add(self, other, 1, 1)

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return _add(self, other, 1, -1)

    def __rsub__(self, other: Any) -> Any:
        return self._plus(other, -1, 1)

    def dot(self, other: Any) -> Any:
        """Gives `A @ other`, or `A * other` for a number."""
        return self * other if is_scalar(other) or getattr(other, "ndim", None) == 0 else self @ other

    def transpose(self) -> SparseMatrix:
        return self.T

    def tocsr(self, copy: bool = False) -> SparseMatrix:
        """Gives this matrix, which is CSR, or a copy."""
        return self.copy() if copy else self

    # What the solvers of SciPy and CuPy ask of an operator.

    def matvec(self, x: Any) -> Any:
        return self @ x

    def rmatvec(self, x: Any) -> Any:
        return self.H @ x

    matmat, rmatmat = matvec, rmatvec

    def __copy__(self) -> SparseMatrix:
        return matrix(self)

    def __deepcopy__(self, memo: Any) -> SparseMatrix:
        """Copies the matrix. In a copy of a PyTorch module, it reads the copy of its parameter."""
        tensor = self._any_view.storage.tensor
        return matrix(self) if tensor is None else pytorch().reading_instead(self, deepcopy(tensor, memo))

    @untraced
    def __reduce__(self) -> tuple[Any, ...]:
        from plait._matrix.pickling import reduced  # not at the top, since it makes matrices

        return reduced(self)

    def __repr__(self) -> str:
        view = self._any_view
        is_view = not view.is_whole
        entries = view.spelled("A") if is_view and view.parts else f"{self.nnz} entries"  # counting them is work
        shape = " x ".join(map(str, self.shape))
        return f"<plait.SparseMatrix{' view' * is_view}: {shape}, {entries}, {self.dtype}, on {self.device}>"


when_imported(TRACER, partial(teach_tracer, SparseMatrix))
when_imported("jax", partial(register_pytrees, SparseMatrix, SparseVector))
