"""Whether a triangle can be solved with: a zero or missing diagonal entry is an error that names its row."""

from plait._errors import InvalidValueError
from plait._matrix.pattern import Pattern
from plait._runtime.arrays import Array
from plait._runtime.numbers.subnormals import is_nonzero
from plait._runtime.places import Place


class SingularError(InvalidValueError):
    row: int
    fault: str


def singular(row: int, fault: str) -> SingularError:
    error = SingularError(
        f"the triangle is singular: the diagonal entry of row {row}, counted from 0, is {fault}. "
        "If the diagonal stands for ones, take the triangle with unit_diagonal=True."
    )
    error.row, error.fault = row, fault
    return error


class Diagonal:
    def __init__(self, place: Place, triangle: Pattern, lower: bool, values: Array) -> None:
        """Refuses a triangle that lacks a diagonal entry, or has a zero there."""
        self._triangle, self._lower = triangle, lower
        with place.allocating("checking a triangle's diagonal") as xp:
            indptr, places = triangle.indptr, self._places()
            missing = indptr[1:] == indptr[:-1]
            if triangle.nnz:
                missing |= triangle.indices[xp.clip(places, 0, triangle.nnz - 1)] != xp.arange(len(places))
            row = _first(missing)
            zero_row = _first_zero(values[places[:row]])
        if zero_row is not None:
            raise singular(zero_row, "zero")
        if row is not None:
            raise singular(row, "not stored")

    def _places(self) -> Array:
        return self._triangle.indptr[1:] - 1 if self._lower else self._triangle.indptr[:-1]

    def first_zero(self, values: Array) -> int | None:
        """Gives the first row whose diagonal entry is zero. Call while `allocating`."""
        return _first_zero(values[self._places()])


def _first_zero(values: Array) -> int | None:
    return _first(~is_nonzero(values))


def _first(flags: Array) -> int | None:
    return int(flags.argmax()) if len(flags) and flags.any() else None
