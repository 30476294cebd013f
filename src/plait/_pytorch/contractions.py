"""The gradient of a contraction is the contraction of the result's gradient with the other operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from plait._pytorch.remembered import Remembered
from plait._pytorch.steps import Options, Step
from plait._pytorch.tape import Tape, run_with_autograd
from plait._sparse import operations
from plait._sparse.matrix import SparseMatrix
from plait._tensor import dense
from plait._tensor.backends import TENSOR_BACKENDS
from plait._tensor.keywords import Keywords
from plait._tensor.network import Term
from plait._tensor.sparse import call as sparse


class Contract(Step):
    def __init__(self, options: Options, terms: Sequence[Term], output: Term, is_sparse: bool) -> None:
        """No axis is broadcast. `is_sparse` is of the result."""
        super().__init__(options)
        self._terms, self._output, self._is_sparse = tuple(terms), output, is_sparse

    def _result(self, *operands: Any) -> Any:
        subscripts, keywords = (self._terms, self._output), Keywords(**self.options)
        if any(self.matrices):
            return sparse.contract(subscripts, operands, keywords, self._is_sparse)
        return dense.contract(subscripts, operands, keywords)

    def _gradients(self, operands: list[Any], result: Any, gradient: Any, wanted: Sequence[bool]) -> Sequence[Any]:
        found: list[Any] = [None] * len(operands)
        for place in (place for place, own in enumerate(wanted) if own):
            others = [
                (each.conj(), term)
                for at, (each, term) in enumerate(zip(operands, self._terms, strict=True))
                if at != place
            ]
            others.append((gradient, self._output))
            matrix, term = self.matrices[place], self._terms[place]
            found[place] = self._of_matrix(matrix, term, others) if matrix else self._of_tensor(place, term, others)
        return found

    def _contract(self, others: list[tuple[Any, Term]], output: Term, is_sparse: bool) -> Any:
        operands, terms = zip(*others, strict=True)
        options = {name: value for name, value in self.options.items() if name not in ("optimize", "progress")}
        if not any(isinstance(each, SparseMatrix) for each in operands):
            options = for_dense_step(options)
        return run_with_autograd(Tape([(Contract(options, terms, output, is_sparse), range(len(terms)))]), operands)

    def _of_matrix(self, matrix: Remembered, term: Term, others: list[tuple[Any, Term]]) -> Tensor:
        mask, term = matrix.mask(), term[::-1] if matrix.is_transposed else term
        if term[0] == term[1]:
            mask, term = mask._diagonal_part(), (term[0], -1)
        return matrix.gradient_of_entries(self._contract([(mask, term), *others], term, is_sparse=True))

    def _of_tensor(self, place: int, term: Term, others: list[tuple[Any, Term]]) -> Tensor:
        extents, elsewhere = dict(zip(term, self.shapes[place], strict=True)), {at for _, own in others for at in own}
        found = self._contract(others, tuple(label for label in extents if label in elsewhere), is_sparse=False)
        if found.ndim < len(extents):  # the operand alone has a label, along which its gradient is constant
            found = found[tuple(slice(None) if label in elsewhere else None for label in extents)].expand(
                *extents.values()
            )
        if len(extents) == len(term):
            return found
        whole = found.new_zeros(self.shapes[place])
        strides = [
            sum(step for step, own in zip(whole.stride(), term, strict=True) if own == label) for label in extents
        ]
        return whole.as_strided_scatter(found, [*extents.values()], strides)


class SparseProduct(Contract):
    def __init__(self, options: Options) -> None:
        super().__init__({**options}, [(0, 1), (1, 2)], (0, 2), is_sparse=True)

    def _result(self, *operands: Any) -> Any:
        limit = self.options.pop("memory_limit", None)  # which says nothing of the gradients' products
        return operations.multiply(*operands, memory_limit=limit, **self.options)


class Sum(Contract):
    def __init__(self, options: Options) -> None:
        super().__init__(options, [(0, 1), (0, 1)], (0, 1), is_sparse=True)

    @classmethod
    def needs(cls, wanted: Sequence[bool]) -> list[bool]:
        return [False, False]

    def _result(self, *operands: Any) -> Any:
        return operations.add(*operands, **self.options)

    def _gradients(self, operands: list[Any], result: Any, gradient: Any, wanted: Sequence[bool]) -> Sequence[Any]:
        others = [(gradient, self._output)]
        return [
            own and matrix and self._of_matrix(matrix, (0, 1), others)
            for matrix, own in zip(self.matrices, wanted, strict=True)
        ]


def for_dense_step(options: Options) -> Options:
    """A named sparse back end has no say in a step without a matrix."""
    return options if options.get("backend") in TENSOR_BACKENDS else {**options, "backend": "auto"}
