"""The description of a contraction, whose gradients contract the result's gradient with the other operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from plait._backends.for_contractions import TENSOR_BACKENDS
from plait._core.operation import Backward, Operation, Spec
from plait._einsum.dense.single import call as dense
from plait._einsum.parse.expression import Wiring, wiring_of
from plait._einsum.parse.keywords import Keywords
from plait._einsum.sparse import single as sparse
from plait._einsum.sparse.request import gives_sparse
from plait._matrix.matrix import SparseMatrix
from plait._runtime.numbers.halves import common_dtype


class Contraction(Operation):
    forward_options = ("optimize", "progress")

    def __init__(self, subscripts: Any, is_sparse: bool | None = None) -> None:
        """For gradients, `subscripts` must be the terms and the output, with no axis broadcast.

        `is_sparse` overrides the rule for the kind of the result.
        """
        self.subscripts, self.is_sparse = subscripts, is_sparse

    def result(self, operands: Sequence[Spec]) -> Spec:
        wiring = wiring_of(self.subscripts, [each.shape for each in operands])
        shape = tuple(wiring.extents[label] for label in wiring.output_axes)
        is_sparse = self.gives_matrix(wiring, [each.is_sparse for each in operands])
        return Spec(shape, common_dtype(each.dtype for each in operands), is_sparse)

    def gives_matrix(self, wiring: Wiring, are_sparse: Sequence[bool]) -> bool:
        return gives_sparse(wiring, are_sparse) if self.is_sparse is None else self.is_sparse

    def __call__(self, *operands: Any, **options: Any) -> Any:
        if any(isinstance(each, SparseMatrix) for each in operands):
            return sparse.contract(self.subscripts, operands, Keywords(**options), self.is_sparse)
        return dense.contract(self.subscripts, operands, Keywords(**options))

    def gradients(
        self, backward: Backward, operands: Sequence[Any], result: Any, gradient: Any, wanted: Sequence[bool]
    ) -> Sequence[Any]:
        terms, output = self.subscripts

        def of(place: int) -> Any:
            others = [(operands[at].conj(), term) for at, term in enumerate(terms) if at != place]
            return backward.of_contraction(place, terms[place], [*others, (gradient, output)])

        return [own and of(place) for place, own in enumerate(wanted)]


def for_dense_step(options: dict[str, Any]) -> dict[str, Any]:
    """Gives the options for a step without a matrix, in which a named sparse back end has no say."""
    return options if options.get("backend") in TENSOR_BACKENDS else {**options, "backend": "auto"}
