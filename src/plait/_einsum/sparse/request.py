"""The checked arguments of a contraction with sparse operands."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from plait._backends.for_contractions import TENSOR_BACKENDS
from plait._backends.for_matrices import HOST_BACKENDS, SPARSE_BACKENDS
from plait._core.cost_model import Machine, machine_for
from plait._core.options import Options, checked_memory_limit
from plait._einsum.order.given import checked_optimize
from plait._einsum.parse.expression import Subscripts, Wiring, title_of, whole_network_of, wiring_of
from plait._einsum.parse.keywords import Keywords
from plait._einsum.parse.request import Request, model_of, require_backend_on
from plait._einsum.parse.signature import describe_all
from plait._einsum.sparse.moves import Entries
from plait._einsum.sparse.order import Question
from plait._errors import InvalidTypeError, InvalidValueError
from plait._execution.call import work_device
from plait._execution.operands import as_matrices, is_sparse
from plait._execution.sparse_results.call import checked_out
from plait._matrix.matrix import SparseMatrix
from plait._problems.network import Network
from plait._runtime.arrays import NUMPY, Dense, describe, framework_of, tensor_kind
from plait._runtime.devices import device_name
from plait._runtime.numbers.contraction_types import require_numbers, types_for
from plait._runtime.numbers.scalars import VALUE_NAMES, factor_of, is_value_type, on_device
from plait._runtime.places import Place

_BACKENDS = [*dict.fromkeys([*SPARSE_BACKENDS, *TENSOR_BACKENDS])]


def gives_sparse(wiring: Wiring, are_sparse: Sequence[bool]) -> bool:
    """Says whether the result is sparse: it has two labels, and a sparse operand has both or none is dense."""
    output = set(wiring.output_axes)
    carried = any(sparse and set(axes) == output for axes, sparse in zip(wiring.axes, are_sparse, strict=True))
    return len(output) == 2 and (carried or all(are_sparse))


def question_for(
    network: Network,
    matrices: Sequence[SparseMatrix | None],
    is_sparse: bool,
    machine: Machine,
    optimize: Hashable,
    deterministic: bool,
    constants: Collection[int] = (),
) -> Question:
    """Gathers what decides the order. If no operand gives a sparse result its pattern, intermediates keep theirs."""
    terms = [set(term) for term, matrix in zip(network.terms, matrices, strict=True) if matrix is not None]
    stays_sparse = is_sparse and set(network.output) not in terms
    skews_matter = len(terms) > 1 and len(matrices) > 2
    entries = tuple(
        None if each is None else Entries(each.nnz, _skews_of(each)) if skews_matter else Entries(each.nnz)
        for each in matrices
    )
    return Question(network, entries, machine, frozenset(constants), stays_sparse, optimize, deterministic)


def _skews_of(matrix: SparseMatrix) -> tuple[float, float]:
    view, storage = matrix._view, matrix._view.storage
    if "skews" not in storage.pattern.kept:
        with storage.reading(storage.place(), "measuring a matrix's rows and columns", pattern_only=True) as xp:
            storage.pattern.kept["skews"] = storage.pattern.skews(xp)
    skews = storage.pattern.kept["skews"]
    return (max(skews),) * 2 if view.parts else skews[::-1] if view.transposed else skews


@dataclass(frozen=True)
class SparseRequest(Request):
    matrices: tuple[SparseMatrix | None, ...]  # None for a dense operand
    is_sparse: bool  # the result
    options: Options
    matrix_kind: Dense  # of a dense result, as the matrices alone would have it
    has_tensors: bool  # whether the values of a sparse result are PyTorch's

    def question(self, constants: Collection[int]) -> Question:
        machine = machine_for(self.device, self.types.operands)
        return question_for(
            self.network, self.matrices, self.is_sparse, machine, self.optimize, self.deterministic, constants
        )

    def options_among(self, backends: Collection[str], stream: int) -> Options:
        """Gives the options for the steps that those back ends take."""
        backend = self.backend if self.backend in backends else "auto"
        return self.options._replace(backend=backend, device=device_name(self.device), stream=stream)

    def model(self, operands: Sequence[Dense]) -> Dense:
        """Gives the array from which the result takes its kind."""
        model = model_of(operands) if operands else None
        return model if model and not (model.framework is NUMPY and self.has_tensors) else self.matrix_kind


def request_for(
    subscripts: Subscripts,
    operands: Sequence[Any],
    keywords: Keywords,
    *,
    copy: bool = False,
    gives_matrix: bool | None = None,
) -> tuple[SparseRequest, list[Dense], Dense | SparseMatrix | None]:
    """Gives the checked request, the dense operands and `out`. With `copy`, the request outlasts the call."""
    options, out, alpha, beta = keywords.options(_BACKENDS), keywords.out, keywords.alpha, keywords.beta
    title, are_sparse = title_of(subscripts), [*map(is_sparse, operands)]
    if options.backend == "cutensormg":
        raise InvalidTypeError(
            f"backend='cutensormg' takes only dense operands, but operand {are_sparse.index(True)} of {title} is "
            "sparse; backend='auto' takes it, on one GPU"
        )
    described = describe_all([0 if sparse else each for each, sparse in zip(operands, are_sparse, strict=True)])
    named = {f"operand {place}": each for place, each in enumerate(described) if not are_sparse[place]}
    for name, each in named.items():
        require_numbers(each.dtype, name)
    target = None if out is None or is_sparse(out) else describe(out, "out")
    given = [each for each, sparse in zip(operands, are_sparse, strict=True) if sparse]
    arrays = {**named, **({"out": target} if target else {})}
    own = as_matrices(given, {**arrays}, options, copy)
    taken = iter(own)
    matrices = tuple(next(taken) if sparse else None for sparse in are_sparse)

    given = [dense if matrix is None else matrix for matrix, dense in zip(matrices, described, strict=True)]
    shapes = [each.shape for each in given]
    wiring = wiring_of(subscripts, shapes)
    network = whole_network_of(wiring, shapes)
    is_matrix = gives_sparse(wiring, are_sparse) if gives_matrix is None else gives_matrix
    result = checked_result(title, network, is_matrix, out)
    dtypes = tuple(each.dtype for each in given)
    types = types_for(dtypes, result.dtype if result is not None else None, alpha, beta)
    if not is_value_type(types.result):
        raise InvalidTypeError(f"{title} would give {types.result}, but with a sparse operand it must be {VALUE_NAMES}")

    storages = [matrix._view.storage for matrix in own]
    home, scalars = max(each.device for each in storages), {"alpha": alpha, "beta": beta}
    scalars_there = on_device(**{name: factor_of(value, name) for name, value in scalars.items()})
    device = work_device(options.device, home, {**arrays, **scalars_there})
    require_backend_on(device, options.backend, runs_on_host=options.backend in ("numpy", *HOST_BACKENDS))
    foreign = (Dense(framework, None, (), types.result, home) for framework in map(framework_of, given) if framework)
    in_tensors = tensor_kind(home, *(each.tensor_kind for each in storages), *foreign)
    request = SparseRequest(
        title, network, dtypes, types, device, options.backend, options.deterministic,
        checked_memory_limit(keywords.memory_limit), checked_optimize(keywords.optimize), matrices, is_matrix, options,
        in_tensors or _plain_kind(home), bool(in_tensors),
    )  # fmt: skip
    return request, [*named.values()], result


def checked_result(title: str, network: Network, is_matrix: bool, out: Any) -> Dense | SparseMatrix | None:
    if is_matrix:
        return checked_out(out, (network.shape[0], network.shape[1]))
    if is_sparse(out):
        raise InvalidTypeError(f"out is a sparse matrix, but {title} gives a dense array")
    target = None if out is None else describe(out, "out")
    if target and target.shape != network.shape:
        raise InvalidValueError(f"{title} gives shape {network.shape}, but out has shape {target.shape}")
    return target


@cache
def _plain_kind(device: int) -> Dense:
    return describe(Place.on(device).xp.empty(0), "the result").stand_in(device)
