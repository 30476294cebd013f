"""One operation of a call that needs gradients. A framework's subclass saves the operands, and handles its arrays."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from plait._core.operation import Labelled, Operation
from plait._einsum.operation import Contraction, for_dense_step
from plait._frameworks.arrays import Arrays
from plait._frameworks.saved import Saved
from plait._matrix.matrix import SparseMatrix
from plait._matrix.pattern import Pattern
from plait._matrix.siblings import Family
from plait._ops.gather import gathered
from plait._ops.sampled import sampled_multiply, sampled_values
from plait._problems.network import Term
from plait._runtime.hook import is_transforming

Options: TypeAlias = dict[str, Any]


class Step(ABC):
    """A step runs once, and then gives gradients. It is the `Backward` of its operation."""

    arrays: Arrays
    pattern: Pattern | None = None  # of a sparse result
    family: Family | None = None  # of that pattern, if the result has brought it
    matrices: Sequence[Saved | None]
    shapes: list[tuple[int, ...]]

    def __init__(self, operation: Operation, function: Callable[..., Any], options: Options) -> None:
        self.operation, self._function, self.all_options, self.options = operation, function, options, options
        if operation.forward_options:
            self.options = {name: value for name, value in options.items() if name not in operation.forward_options}

    def run(self, operands: Sequence[Any]) -> Any:
        """Gives the result, or its values. Gradients must be off."""
        self.note(operands)
        return self.compute(operands)

    @abstractmethod
    def note(self, operands: Sequence[Any]) -> None:
        """Keeps what the gradients must know of the operands, other than their arrays."""

    @abstractmethod
    def compute(self, operands: Sequence[Any]) -> Any:
        """Calls the operation, and keeps the pattern of a sparse result."""

    @abstractmethod
    def gradients(
        self, saved: Sequence[Any], needed: Sequence[bool], result: Any, gradient: Any, wanted: Sequence[bool]
    ) -> list[Any]:
        """`saved` has the arrays that are `needed`, as the operation's `needs` says. A matrix stands as its values."""

    @abstractmethod
    def recorded(self, operation: Any, operands: Sequence[Any], options: Options) -> Any: ...

    @abstractmethod
    def ones(self, length: int, like: Any) -> Any: ...

    @abstractmethod
    def _resolved(self, array: Any, conjugate: bool) -> Any:
        """Gives the array or its conjugate so that a kernel can read it: a framework may only note a conjugation."""

    @abstractmethod
    def _spread(self, array: Any, labels: Term, shape: tuple[int, ...]) -> Any:
        """Broadcasts an array with an axis for each distinct label, and puts it on the diagonals of `labels`."""

    def of_product(self, place: int, u: Any, v: Any) -> Any:
        matrix = self.matrices[place]
        assert matrix
        u, w = self._resolved(u, conjugate=False), self._resolved(v, conjugate=True)
        if matrix.is_transposed:
            u, w = w, u
        if u.ndim > 2 and not matrix.batch:  # all members add to one gradient
            u, w = _side_by_side(u), _side_by_side(w)
        if matrix.family and not matrix.batch and not is_transforming():
            values = sampled_values(matrix.family, matrix.parts, matrix.entries, u, w, self.options)
            if values is not None:
                return matrix.gradient_of_values(values)
        u, w = (each[:, None] if each.ndim == 1 else each for each in (u, w))
        return matrix.gradient_of_entries(sampled_multiply(matrix.mask(), u, w.swapaxes(-1, -2), **self.options))

    def of_entries(self, place: int, gradient: SparseMatrix) -> Any:
        matrix = self.matrices[place]
        assert matrix
        return matrix.gradient_of_entries(gathered(gradient.T) if matrix.is_transposed else gradient)

    def ones_at_entries(self, place: int) -> SparseMatrix:
        matrix = self.matrices[place]
        assert matrix
        return gathered(matrix.mask().T) if matrix.is_transposed else matrix.mask()

    def of_contraction(self, place: int, labels: Term, factors: Sequence[Labelled]) -> Any:
        if matrix := self.matrices[place]:
            mask, labels = matrix.mask(), labels[::-1] if matrix.is_transposed else labels
            if labels[0] == labels[1]:
                mask, labels = mask._diagonal_part(), (labels[0], -1)
            return matrix.gradient_of_entries(self._contract([(mask, labels), *factors], labels, is_sparse=True))
        own, elsewhere = dict.fromkeys(labels), {label for _, term in factors for label in term}
        found = self._contract(factors, tuple(label for label in own if label in elsewhere), is_sparse=False)
        if found.ndim == len(labels):
            return found
        # The gradient is constant along a label that the operand alone has.
        found = found[tuple(slice(None) if label in elsewhere else None for label in own)]
        return self._spread(found, labels, self.shapes[place])

    def _contract(self, factors: Sequence[Labelled], output: Term, is_sparse: bool) -> Any:
        operands, terms = zip(*factors, strict=True)
        has_matrix = any(isinstance(each, SparseMatrix) for each in operands)
        options = self.options if has_matrix else for_dense_step(self.options)
        return self.recorded(Contraction((terms, output), is_sparse), operands, options)


def _side_by_side(array: Any) -> Any:
    """Gives the columns of all members as one matrix."""
    *leading, rows, columns = array.shape
    members = math.prod(leading)
    return array.reshape(members, rows, columns).swapaxes(0, 1).reshape(rows, members * columns)
