"""The gradient of a contraction is the contraction of the result's gradient with the other operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from plait._pytorch.remembered import Remembered, tensor_on
from plait._pytorch.steps import Options, Step
from plait._pytorch.tape import Tape, run_with_autograd
from plait._runtime.arrays import describe
from plait._runtime.halves import common_dtype
from plait._sparse import operations
from plait._sparse.dtypes import real_dtype
from plait._sparse.matrix import SparseMatrix
from plait._tensor import dense
from plait._tensor.backends import TENSOR_BACKENDS
from plait._tensor.dtypes import widened
from plait._tensor.expression import Subscripts, whole_network_of, wiring_of
from plait._tensor.network import Network, Term, distinct
from plait._tensor.order.given import checked_optimize
from plait._tensor.request import lender_of, limit_for
from plait._tensor.sparse import call as sparse
from plait._tensor.sparse.moves import Node
from plait._tensor.sparse.order import order_for
from plait._tensor.sparse.request import gives_sparse, question_for

_ALWAYS_FITS = 1 << 24


class Contract(Step):
    def __init__(self, options: Options, terms: Sequence[Term], output: Term, is_sparse: bool) -> None:
        """No axis is broadcast. `is_sparse` is of the result."""
        super().__init__(options)
        self._terms, self._output, self._is_sparse = tuple(terms), output, is_sparse

    def _result(self, *operands: Any) -> Any:
        subscripts, options = (self._terms, self._output), self.options
        if any(self.matrices):
            return sparse.contract(subscripts, operands, gives_matrix=self._is_sparse, **options)
        return dense.contract(subscripts, operands, **options)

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
            options = _for_dense(options)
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
        super().__init__(options, [(0, 1), (1, 2)], (0, 2), is_sparse=True)

    def _result(self, *operands: Any) -> Any:
        return operations.multiply(*operands, **self.options)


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


def _for_dense(options: Options) -> Options:
    """A named sparse back end has no say in a step without a matrix."""
    return options if options.get("backend") in TENSOR_BACKENDS else {**options, "backend": "auto"}


def tape_for(subscripts: Subscripts, operands: Sequence[Any], options: Options, wanted: Sequence[bool]) -> Tape:
    """It keeps each dense intermediate for the backward pass, which then costs about twice the forward one."""
    shapes, are_sparse = [tuple(each.shape) for each in operands], [isinstance(each, SparseMatrix) for each in operands]
    wiring = wiring_of(subscripts, shapes)
    network, is_sparse = whole_network_of(wiring, shapes), gives_sparse(wiring, are_sparse)
    whole = Contract(options, network.axes, network.output_axes, is_sparse)
    if len(operands) < 3 or not any(wanted) or not (cuts := _cuts(network, operands, is_sparse, options)):
        return Tape([(whole, range(len(operands)))])

    root, kept = cuts
    terms, steps = [*network.axes], list[tuple[Step, Sequence[int]]]()
    options = {name: value for name, value in options.items() if name != "optimize"}
    places: dict[Node, list[int]] = {}
    for node, parent in root.walk():
        places[node] = own = [at for child in node.inputs for at in places.pop(child)] or [node.place]
        if node in kept or not parent:
            inputs = [terms[at] for at in own]
            # The labels that a matrix will run along come first, where the kernels want them.
            leading = {label for each in (parent.inputs if parent else ()) for label in each.sparse or ()}
            labels = sorted(
                (at for at in distinct(sum(inputs, ())) if at in node.labels), key=lambda at: at not in leading
            )
            output = tuple(labels) if parent else network.output_axes
            has_matrix = any(at < len(operands) and are_sparse[at] for at in own)
            step_options = options if has_matrix or not any(are_sparse) else _for_dense(options)
            steps.append((Contract(step_options, inputs, output, is_sparse and not parent), own))
            places[node] = [len(terms)]
            terms.append(output)
    return Tape(steps)


def _cuts(
    network: Network, operands: Sequence[Any], is_sparse: bool, options: Options
) -> tuple[Node, set[Node]] | None:
    """The order, and the nodes to keep. None if they would take too much memory."""
    with torch.no_grad():
        kinds = [
            each._view.storage if isinstance(each, SparseMatrix) else describe(each, "an operand") for each in operands
        ]
    dtypes = [
        each.dtype if isinstance(each, SparseMatrix) else kind.dtype for each, kind in zip(operands, kinds, strict=True)
    ]
    work, device = widened(common_dtype(dtypes)), max(kind.device for kind in kinds)
    if work.kind not in "fc":
        return None
    matrices = [each if isinstance(each, SparseMatrix) else None for each in operands]
    optimize, deterministic = checked_optimize(options.get("optimize", "auto")), bool(options.get("deterministic"))
    root = order_for(question_for(network, matrices, is_sparse, device, optimize, deterministic)).root

    dtype_of, kept = dict[Node, Any](), set[Node]()
    for node, parent in root.walk():
        dtype_of[node] = dtype = common_dtype([dtype_of[each] for each in node.inputs] or [dtypes[node.place]])
        # One that came out in a narrower type than the sums' would lose digits.
        if parent and node.inputs and node.sparse is None and dtype in (work, real_dtype(work)):
            kept.add(node)
    nbytes = sum(network.size(node.labels) for node in kept) * work.itemsize
    limit = options.get("memory_limit")
    if limit is None and nbytes > _ALWAYS_FITS:
        limit = limit_for(device, deterministic, lender_of(tensor_on(device))).nbytes // 2
    return (root, kept) if kept and nbytes <= (limit or _ALWAYS_FITS) else None
