"""`SparseMatrix`, and `plait.matrix`."""

from __future__ import annotations

from copy import deepcopy
from functools import partial
from typing import Any
from weakref import ref

import numpy as np

from plait._errors import InvalidTypeError, InvalidValueError
from plait._imports import when_imported
from plait._matrix import export
from plait._matrix.array_methods import ArrayMethods
from plait._matrix.building import checks
from plait._matrix.building.canonical import Assembly
from plait._matrix.building.foreign import RawMatrix, raw_arrays
from plait._matrix.building.ingest import ingest
from plait._matrix.claims import Claim
from plait._matrix.derived.conversion import converted
from plait._matrix.handles import give_handle
from plait._matrix.pattern import Pattern, expand
from plait._matrix.plan_cache import PlanCache
from plait._matrix.scipy_advice import ScipyAdvice
from plait._matrix.siblings import Family
from plait._matrix.storage import Storage
from plait._matrix.vector import SparseVector
from plait._matrix.view import View
from plait._runtime.arrays import Array, Dense, DType, describe
from plait._runtime.cuda.streams import stream_handle
from plait._runtime.devices import device_name, open_gpu, resolve_device
from plait._runtime.numbers.scalars import host_number, is_scalar
from plait._runtime.numbers.sparse_types import check_convertible, matrix_dtype
from plait._runtime.places import Place
from plait._runtime.pytorch.hook import is_traced, is_watched, needs_gradient, pytorch, untraced
from plait._runtime.pytorch.private import TRACER, trace_matmul_of


@untraced
def matrix(obj: Any, *, device: Any = None, dtype: Any = None, copy: bool = True) -> SparseMatrix:
    """Makes a `SparseMatrix` from a sparse matrix of SciPy, CuPy, PyTorch or plait, or a dense array's nonzeros.

    `device=None` leaves it where the data is. With `copy=False` it may share the arrays, which you must not change.
    """
    if not isinstance(obj, SparseMatrix):
        return wrap(ingest(raw_arrays(obj), device, dtype, copy))
    view = obj._view
    target, values_dtype = resolve_device(device, view.storage.device), matrix_dtype(view.dtype, dtype)
    if view.is_plain and not copy and (target, values_dtype) == (view.storage.device, view.dtype):
        return obj
    return wrap(view.copy_to(Place.on(target, view.storage.external_values), values_dtype))


def wrap(storage: Storage, plans: PlanCache | None = None) -> SparseMatrix:
    return from_view(View(storage, storage.pattern.shape, storage.dtype), plans or PlanCache())


def new_sibling(pattern: Pattern, values: Dense, assembly: Assembly | None = None) -> SparseMatrix | None:
    """Makes a matrix on checked values that shares its products, or gives None unless a GPU can read them in place."""
    if not values.is_stream_ordered or not values.address or not pattern.nnz:
        return None
    family = Family.of(open_gpu(values.device), pattern)
    family.admit(values)
    made = family.sibling(values.source, assembly)
    return made and wrap(*made)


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


def from_view(view: View, products: PlanCache, claims: tuple[Claim, ...] | None = None) -> SparseMatrix:
    """Wraps a `View` as a matrix. `claims` are those on the matrix of which it is a view, or None if it is no view."""
    shown = object.__new__(SparseMatrix)
    shown._view, shown._plans, shown._held_claims, shown._claim = view, products, claims, None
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


class SparseMatrix(ArrayMethods, ScipyAdvice):
    """This is a sparse matrix on the CPU or a GPU, or a view of one. `plait.matrix` and `from_` methods make it."""

    __slots__ = ("__weakref__", "_claim", "_handle", "_held_claims", "_plans", "_view")
    __array_ufunc__ = None  # so that `x @ A` and `numpy.float64(2) * A` come here

    _handle: Any
    _view: View
    _plans: PlanCache
    _held_claims: tuple[Claim, ...] | None
    _claim: ref[Claim] | None

    def __init__(self, *arguments: object, **options: object) -> None:
        raise InvalidTypeError("make a SparseMatrix with plait.matrix, or SparseMatrix.from_csr, from_csc or from_coo")

    @staticmethod
    @untraced
    def from_csr(
        indptr: Any, indices: Any, data: Any, shape: Any, *, base: int = 0,
        device: Any = None, dtype: Any = None, copy: bool = True,
    ) -> SparseMatrix:  # fmt: skip
        """Makes a matrix whose row i has the entries indptr[i] to indptr[i + 1], in any order; it sums duplicates."""
        return wrap(ingest(RawMatrix("csr", indptr, indices, data, shape, base), device, dtype, copy))

    @staticmethod
    @untraced
    def from_csc(
        indptr: Any, indices: Any, data: Any, shape: Any, *, base: int = 0,
        device: Any = None, dtype: Any = None, copy: bool = True,
    ) -> SparseMatrix:  # fmt: skip
        """Makes a matrix whose column j has entries indptr[j] to indptr[j + 1], in any order; it sums duplicates."""
        return wrap(ingest(RawMatrix("csc", indptr, indices, data, shape, base), device, dtype, copy))

    @staticmethod
    @untraced
    def from_coo(
        rows: Any, cols: Any, data: Any, shape: Any, *, base: int = 0,
        device: Any = None, dtype: Any = None, copy: bool = True,
    ) -> SparseMatrix:  # fmt: skip
        """Makes a matrix from entries in any order; it sums duplicates."""
        return wrap(ingest(RawMatrix("coo", rows, cols, data, shape, base), device, dtype, copy))

    @property
    def shape(self) -> tuple[int, int]:
        return self._view.shape

    @property
    def nnz(self) -> int:
        """Gives the number of stored entries, zeros among them."""
        return self._view.count_entries()

    @property
    def ndim(self) -> int:
        return 2

    @property
    def dtype(self) -> DType:
        return self._view.dtype

    @property
    def device(self) -> str:
        return device_name(self._view.storage.device)

    @property
    def requires_grad(self) -> bool:
        """Says whether the matrix's values are a PyTorch tensor that requires a gradient."""
        tensor = self._view.storage.tensor
        return tensor is not None and tensor.requires_grad

    # The arrays in canonical order: read-only NumPy arrays on the CPU, CuPy copies on a GPU.

    @property
    def indptr(self) -> Array:
        return self._hand_out("indptr", lambda storage, place: storage.pattern.indptr)

    @property
    def indices(self) -> Array:
        return self._hand_out("indices", lambda storage, place: storage.pattern.indices)

    @property
    def row_indices(self) -> Array:
        return self._hand_out("row_indices", lambda storage, place: expand(place, storage.pattern.indptr, self.nnz))

    @property
    def values(self) -> Array:
        """Gives the stored values, in canonical order.

        With PyTorch they are a tensor: the one that `with_values` got, or a copy of a result's, with its gradient.
        """
        storage = self._own_storage("values")
        if storage.tensor is None:
            return self._hand_out("values", lambda storage, place: storage.values)
        return storage.tensor.clone() if storage.is_result else storage.tensor

    @untraced
    def _hand_out(self, name: str, pick: Any) -> Array:
        return export.hand_out(self._own_storage(name), name, pick)

    def _own_storage(self, wanted: str) -> Storage:
        if not self._view.is_plain:
            raise InvalidValueError(
                f"a view has no arrays of its own, so no `{wanted}`; use the matrix that it was taken from, "
                "or make a matrix of the view with plait.matrix or .copy()"
            )
        return self._view.storage

    def _settable_storage(self, wanted: str) -> Storage:
        storage = self._own_storage(wanted)
        if storage.external_values:
            raise InvalidValueError(
                f"this matrix reads the array that was given to with_values, so it cannot be used for `{wanted}`; "
                "write to that array"
            )
        return storage

    def with_values(self, data: Any) -> SparseMatrix:
        """Gives a matrix on this pattern that reads `data` at every call, for values that others update in place."""
        if is_traced() or needs_gradient(data):
            return pytorch().with_values(self, data)
        return self._with_values(data)

    def _with_values(self, data: Any) -> SparseMatrix:
        storage = self._own_storage("with_values")
        if storage.family and (made := storage.family.sibling(data, storage.assembly)):
            return wrap(*made)
        dense = checks.checked_external_values(data, storage.pattern.nnz, storage.device)
        if (sibling := new_sibling(storage.pattern, dense, storage.assembly)) is not None:
            storage.usage.share()
            storage.family = sibling._view.storage.family
            return sibling
        place = Place.on(storage.device, dense)
        with storage.lock, place.allocating("with_values"):
            values = dense.framework.read(dense)
            if dense.framework.is_immutable:  # it cannot change, but it can be donated or deleted
                values = values.copy()
                place.finish_reading(dense)
                dense = dense.stand_in(dense.device)
            return wrap(storage.sibling(place, values, external_values=dense))

    def astype(self, dtype: Any) -> SparseMatrix:
        """Gives a copy with values of that type."""
        return matrix(self, dtype=np.float64 if dtype is None else dtype)

    def set_values(self, data: Any, *, stream: Any = None) -> None:
        """Sets new values, in canonical order. Views and plans follow; work queued earlier sees the old ones."""
        self._change_values(data, "set_values", stream)

    def assemble(self, data: Any, *, stream: Any = None) -> None:
        """Sets values as `set_values` does, but in the order that the matrix was built from, duplicates and all."""
        self._change_values(data, "assemble", stream)

    @untraced
    def _change_values(self, data: Any, method: str, stream: Any) -> None:
        storage, dense = self._settable_storage(method), describe(data, "data")
        assembling = method == "assemble"
        if assembling:
            checks.check_length(dense, "data", storage.assembly.count, "the matrix was built from that many entries")
        else:
            why = "one value for each stored entry. For values in the order of construction, use assemble"
            checks.check_length(dense, "data", self.nnz, why)
        check_convertible(dense.dtype, storage.dtype)
        place = Place.on(storage.device, dense, stream=None if stream is None else stream_handle(stream))
        with storage.lock, place.allocating("changing a matrix's values"):
            self._make_writable(place)
            given = place.fetch(dense)
            values = (storage.assembly.apply if assembling else converted)(place, given, storage.dtype)
            self._store(place, values.copy() if values is given and not storage.gpu else values)
            place.finish_reading(dense)

    def _store(self, place: Place, values: Array) -> None:
        """Makes `values` those of the matrix and of its plans. Call with the lock held, while `allocating`."""
        self._plans.before_new_values()
        self._view.storage.stage(place.xp.ascontiguousarray(values), place)()

    def _take_values(self, values: Array) -> None:
        """Sets values as `set_values` does, from a new host array that no one else holds and so needs no copy."""
        storage = self._view.storage
        if storage.gpu:
            return self.set_values(values)
        with storage.lock:
            self._store(Place(), values.astype(storage.dtype, copy=False))

    def _make_writable(self, place: Place) -> None:
        storage = self._view.storage
        with storage.lock:
            if storage.can_own_values:
                self._plans.forget()  # they read the user's array
                storage.own_values(place if place.device == storage.device else Place.on(storage.device))

    @untraced
    def to(self, device: Any) -> SparseMatrix:
        """Gives this matrix if it is on `device` already, and otherwise a copy there."""
        if resolve_device(device, self._view.storage.device) == self._view.storage.device:
            return self
        return matrix(self, device=device)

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
        return from_view(getattr(self._view, change)(*arguments), self._plans, self._claims())

    @property
    def _has_own_values(self) -> bool:
        return self._held_claims is None and not self._view.storage.external_values

    def _claims(self) -> tuple[Claim, ...]:
        """Gives the claims that a view or a plan of this matrix must hold."""
        if self._has_own_values:
            return ()
        if not (claim := self._claim and self._claim()):
            self._claim = ref(claim := Claim(self))
        return claim, *[each for each in self._held_claims or () if each.matrix() is not None]

    @property
    def T(self) -> SparseMatrix:
        return self._changed("transpose")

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
        if needs_gradient(factor) and not factor.ndim:  # a view's scale is a plain number
            return self.multiply(factor)
        return self * checks.checked_factor(factor)

    @untraced
    def _over_array(self, divisor: Any) -> SparseMatrix:
        is_number = not needs_gradient(divisor) and is_scalar(divisor := host_number(divisor))
        return self / divisor if is_number else self._divided(divisor)

    def __imul__(self, factor: Any) -> SparseMatrix:
        return self._scale(checks.checked_factor(factor))

    def __itruediv__(self, divisor: Any) -> SparseMatrix:
        return self._scale(*checks.reciprocal(divisor))

    @untraced
    def _scale(self, *factor: Any) -> SparseMatrix:
        """Scales this very matrix by the arguments of `View.times`: its values, or else its scale."""
        scaled, storage = self._view.times(*factor), self._view.storage
        if self._has_own_values:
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
            self._view = scaled
            give_handle(self)
        return self

    def __neg__(self) -> SparseMatrix:
        return self * -1

    def __matmul__(self, x: Any) -> Any:
        result = None if is_watched() else self._plans.repeat("multiply", self._view, x)
        return _matmul(self, x) if result is None else result

    def __rmatmul__(self, x: Any) -> Any:
        result = None if is_watched() else self._plans.repeat("multiply from the left", self._view, x)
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
        tensor = self._view.storage.tensor
        return matrix(self) if tensor is None else pytorch().reading_instead(self, deepcopy(tensor, memo))

    @untraced
    def __reduce__(self) -> tuple[Any, ...]:
        from plait._matrix.pickling import reduced  # not at the top, since it makes matrices

        return reduced(self)

    def __repr__(self) -> str:
        kind = "SparseMatrix" if self._view.is_plain else "SparseMatrix view"
        rows, columns = self.shape
        entries = self._view.spelled("A") if self._view.parts else f"{self.nnz} entries"  # counting them is work
        return f"<plait.{kind}: {rows} x {columns}, {entries}, {self.dtype}, on {self.device}>"


when_imported(TRACER, partial(trace_matmul_of, SparseMatrix))
