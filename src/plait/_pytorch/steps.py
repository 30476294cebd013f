"""The operations that have a gradient. Each gradient is made of these same operations, and so has one too."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from plait._pytorch.remembered import Remembered, holding, in_kind_of, values_of
from plait._sparse import operations
from plait._sparse.matrix import SparseMatrix
from plait._sparse.pattern import Pattern
from plait._sparse.selection import keeps_transpose, select

Options = dict[str, Any]


def tensor_of(operand: Any) -> Tensor | None:
    return operand._view.storage.tensor if isinstance(operand, SparseMatrix) else operand


class Step(ABC):
    """It runs once, and then gives gradients. An operand is a tensor or a matrix."""

    pattern: Pattern | None = None  # of a sparse result

    def __init__(self, options: Options) -> None:
        self.options = options

    def run(self, operands: Sequence[Any]) -> Tensor:
        """The result, or its values. Call with gradients off."""
        self.matrices = [Remembered(each) if isinstance(each, SparseMatrix) else None for each in operands]
        self._kinds = [None if each is None else (each.dtype, each.device) for each in map(tensor_of, operands)]
        self.shapes = [tuple(each.shape) for each in operands]
        result = self._result(*operands)
        if not isinstance(result, SparseMatrix):
            return result.detach()  # so that autograd sees no view, which could not be changed in place
        storage = result._view.storage
        self.pattern = storage.pattern
        if storage.gpu:
            storage.usage.share()
        return values_of(result)

    @classmethod
    def needs(cls, wanted: Sequence[bool]) -> list[bool]:
        """Which operands the wanted gradients need. In a product, that of each needs all the others."""
        return [sum(wanted) > own for own in wanted]

    @classmethod
    def needs_result(cls, wanted: Sequence[bool]) -> bool:
        return False

    def gradients(
        self, saved: Sequence[Tensor | None], result: Tensor | None, gradient: Tensor, wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        operands = [
            None if not needed else matrix.matrix(tensor) if matrix else tensor
            for matrix, tensor, needed in zip(self.matrices, saved, self.needs(wanted), strict=True)
        ]
        # A sum's gradient is one number, broadcast, which the kernels read slowly.
        gradient = gradient.contiguous() if 0 in gradient.stride() else gradient
        found = self._gradients(operands, result, holding(self.pattern, gradient) if self.pattern else gradient, wanted)
        return [
            in_kind_of(each, *kind) if own and kind else None
            for each, kind, own in zip(found, self._kinds, wanted, strict=True)
        ]

    @abstractmethod
    def _result(self, *operands: Any) -> Any: ...

    @abstractmethod
    def _gradients(self, operands: list[Any], result: Any, gradient: Any, wanted: Sequence[bool]) -> Sequence[Any]:
        """`gradient` is a matrix if the result is one. An operand that is not needed is None."""

    def _of_product(self, place: int, u: Tensor, v: Tensor) -> Tensor:
        """The gradient of a matrix's values, where that of the matrix would be u @ v.H."""
        matrix = self.matrices[place]
        assert matrix
        u, v = (each[:, None] if each.ndim == 1 else each for each in (u, v))
        return matrix.gradient_of_product(u, v.mH, self.options)


class Multiply(Step):
    """Of a matrix and a tensor, on either side."""

    def _result(self, *operands: Any) -> Any:
        return operations.multiply(*operands, **self.options)

    def _gradients(self, operands: list[Any], result: Any, gradient: Any, wanted: Sequence[bool]) -> Sequence[Any]:
        (left, right), options = operands, self.options
        if self.matrices[0]:
            return [
                wanted[0] and self._of_product(0, gradient, right),
                wanted[1] and operations.multiply(_adjoint(left), gradient, **options),
            ]
        return [
            wanted[0] and operations.multiply(gradient, _adjoint(right.T).T, **options),
            wanted[1] and self._of_product(1, left.t().conj(), gradient.t().conj()),
        ]


def _adjoint(matrix: SparseMatrix) -> SparseMatrix:
    """Left alone, a product with a vector would not make the transpose, but add atomically in every backward pass."""
    view, storage = matrix._view, matrix._view.storage
    if storage.gpu and not view.transposed and not view.parts and not keeps_transpose(storage.pattern):
        select(storage.place(), storage.pattern, "transpose", keep=True)
    return matrix.H


class Solve(Step):
    def _result(self, *operands: Any) -> Any:
        return operations.triangular_solve(*operands, **self.options)

    @classmethod
    def needs(cls, wanted: Sequence[bool]) -> list[bool]:
        return [True, False]

    @classmethod
    def needs_result(cls, wanted: Sequence[bool]) -> bool:
        return wanted[0]

    def _gradients(self, operands: list[Any], result: Any, gradient: Any, wanted: Sequence[bool]) -> Sequence[Any]:
        of_b = operations.triangular_solve(operands[0].H, gradient, **self.options)
        return [wanted[0] and self._of_product(0, -of_b, result), of_b]


class Sample(Step):
    """Of U and V."""

    def __init__(self, options: Options, mask: SparseMatrix) -> None:
        super().__init__(options)
        self._mask: SparseMatrix | None = mask

    def _result(self, *operands: Any) -> Any:
        mask, self._mask = self._mask, None
        return operations.sampled_multiply(mask, *operands, **self.options)

    def _gradients(self, operands: list[Any], result: Any, gradient: Any, wanted: Sequence[bool]) -> Sequence[Any]:
        (u, v), options = operands, self.options
        return [
            wanted[0] and operations.multiply(gradient, v.mH, **options),
            wanted[1] and operations.multiply(u.mH, gradient, **options),
        ]
