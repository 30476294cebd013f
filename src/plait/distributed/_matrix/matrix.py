"""`DistributedMatrix`, how it is made, and `distributed.multiply`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn
from weakref import ref

from plait._backends.for_matrices import SPARSE_BACKENDS
from plait._core.options import DEFAULTS, Options, checked_options
from plait._core.plan import Plan, not_an_operation, planned_by
from plait._errors import InvalidTypeError, InvalidValueError, PlaitError
from plait._matrix.building.checks import check_length
from plait._matrix.claims import Claim
from plait._matrix.matrix import SparseMatrix
from plait._runtime.arrays import Array, DType, describe
from plait._runtime.cuda.streams import stream_handle
from plait._runtime.hook import untraced
from plait._runtime.host.interrupts import uninterrupted
from plait._runtime.memory import Allocator
from plait._runtime.numbers.scalars import Scalar, plain_scalar
from plait._runtime.numbers.sparse_types import check_convertible
from plait._runtime.places import Place
from plait.distributed._matrix.blocks import Blocks, Stages
from plait.distributed._matrix.partition import Partition, take_in
from plait.distributed._matrix.product import Operator, multiply_once
from plait.distributed._matrix.product_plan import ProductPlan
from plait.distributed._matrix.solving import DistributedOperator, SolvingRanks
from plait.distributed._ranks.arguments import refusing, with_given_comm, with_own_team
from plait.distributed._ranks.job import ctrl_c_deferred
from plait.distributed._ranks.team import Facts, Team, comparable, refuse_without_team, team_of

_CHANGING = "changing a matrix's values"


@untraced
@refusing(with_given_comm)
def matrix(
    rows: Any, *, own_columns: slice | None = None, comm: Any = None, device: Any = None, dtype: Any = None
) -> DistributedMatrix:
    """Makes one matrix of the ranks' `rows`, stacked in the order of the ranks.

    `rows` is anything that `plait.matrix` takes, with all the columns and any number of rows; it is copied.
    `own_columns` is the part of x that this rank holds. By default a square matrix splits x as its rows, and any other
    by `share`. For rows on the CPU, `device="cuda"` and `"auto"` deal a host's GPUs out to its ranks.
    """
    team = team_of(comm)
    storage, partition = take_in(team, rows, own_columns, device, dtype)
    blocks = Blocks(team, storage, partition.column_starts)
    made = object.__new__(DistributedMatrix)
    made._team, made._partition, made._blocks, made._number = team, partition, blocks, team.next_number()
    made._forward, made._backward = blocks.forward, blocks.backward
    made._is_transposed = made._is_conjugated = made._is_view = False
    return made


class DistributedMatrix:
    """This sparse matrix, or view of one, has its rows split among the ranks. Make it with `distributed.matrix`.

    Dense operands and results are ordinary arrays that hold a rank's own part.
    """

    __array_ufunc__ = None  # so that `x @ A` and `numpy.float64(2) * A` come here

    _team: Team
    _partition: Partition
    _blocks: Blocks
    _number: int
    _forward: Stages
    _backward: Stages  # of its transpose
    _is_transposed: bool
    _is_conjugated: bool
    _is_view: bool
    _fault: PlaitError | None = None  # of a view's scalar
    _scales: tuple[Scalar, Scalar] = 1, 1  # what a view's scalars put on this rank's rows, and on its columns
    _held_claims: tuple[Claim, ...] = ()  # on the views that it was taken from
    _claim: ref[Claim] | None = None

    def __init__(self, *arguments: object, **options: object) -> None:
        raise InvalidTypeError("make a DistributedMatrix with plait.distributed.matrix")

    @property
    def shape(self) -> tuple[int, int]:
        """Gives the shape of the whole matrix."""
        return self._partition.row_starts[-1], self._partition.column_starts[-1]

    @property
    def nnz(self) -> int:
        """Counts the entries that all ranks store."""
        return self._partition.nnz

    @property
    def dtype(self) -> DType:
        return self._forward.own.dtype

    @property
    def device(self) -> str:
        """Gives the device of this rank's rows."""
        return self._forward.own.device

    @property
    def comm(self) -> Any:
        return self._team.given

    @property
    def own_rows(self) -> slice:
        """Gives the part of `A @ x` that this rank gets."""
        return slice(*self._partition.row_starts[self._team.rank : self._team.rank + 2])

    @property
    def own_columns(self) -> slice:
        """Gives the part of x that this rank holds."""
        return slice(*self._partition.column_starts[self._team.rank : self._team.rank + 2])

    def diagonal(self) -> Array:
        """Gives this rank's part as a NumPy or CuPy array, if x is split as the rows are. It is not collective."""
        if self._fault:
            raise self._fault
        if self._partition.row_starts != self._partition.column_starts:
            raise InvalidValueError(
                "only a square matrix whose x is split as its rows has each diagonal entry on one rank; "
                "make it without own_columns="
            )
        return self._forward.own.diagonal()

    @refusing(with_own_team)
    def set_values(self, data: Any, *, stream: Any = None) -> None:
        """Sets new values for this rank's rows, in their canonical order. Views and plans follow."""
        self._change_values(data, "set_values", stream)

    @refusing(with_own_team)
    def assemble(self, data: Any, *, stream: Any = None) -> None:
        """Acts as `set_values`, but in the order that this rank's rows were built from, duplicates and all."""
        self._change_values(data, "assemble", stream)

    @untraced
    def _change_values(self, data: Any, method: str, stream: Any) -> None:
        def stage(facts: Facts) -> tuple[Place, Callable[[], None]]:
            if self._is_view:
                raise InvalidValueError(f"a view has no `{method}`; use the matrix that it was taken from")
            blocks, assembling = self._blocks, method == "assemble"
            dense, count = describe(data, "data"), blocks.assembly.count if assembling else blocks.nnz
            why = f"one value for each entry that this rank {'gave' if assembling else 'stores'}"
            check_length(dense, "data", count, why)
            check_convertible(dense.dtype, self.dtype)
            device = self._forward.own._view.storage.device
            place = Place.on(device, dense, stream=None if stream is None else stream_handle(stream))
            with place.allocating(_CHANGING):
                return place, blocks.staged(place, dense, assembling)

        self._change_together(method, stage)

    def _change_together(self, doing: str, stage: Callable[[Facts], tuple[Place, Callable[[], None]]]) -> None:
        """Changes the values on every rank or on none. `stage` changes nothing, and gives the function that does."""
        with ctrl_c_deferred():
            with self._team.collective_errors(doing) as facts:
                facts["the matrix"] = self._number
                place, commit = stage(facts)
            with self._team.collective_errors(doing), place.allocating(_CHANGING):
                uninterrupted(commit)

    def _claims(self) -> tuple[Claim, ...]:
        """Gives the claims that a view or a plan of this matrix must hold."""
        if not self._is_view:
            return ()
        if not (claim := self._claim and self._claim()):
            self._claim = ref(claim := Claim(self))
        return claim, *(each for each in self._held_claims if each.matrix())

    def _viewed(self, change: Callable[[Stages], Stages]) -> DistributedMatrix:
        view = object.__new__(DistributedMatrix)
        vars(view).update(vars(self), _is_view=True, _held_claims=self._claims(), _claim=None)
        try:
            view._forward, view._backward = change(self._forward), change(self._backward)
        except PlaitError as error:  # raised here, it would leave the other ranks waiting in the product
            view._fault = error
        return view

    @property
    def T(self) -> DistributedMatrix:
        view = self._viewed(lambda stages: stages)
        view._forward, view._backward = self._backward, self._forward
        view._partition, view._is_transposed = self._partition.transposed(), not self._is_transposed
        view._scales = self._scales[::-1]
        return view

    @property
    def H(self) -> DistributedMatrix:
        return self.T.conj()

    def conj(self) -> DistributedMatrix:
        view = self._viewed(Stages.conjugated)
        view._is_conjugated = not self._is_conjugated
        view._scales = self._scales[0].conjugate(), self._scales[1].conjugate()
        return view

    def _scaled(self, scale: Callable[[SparseMatrix], SparseMatrix]) -> DistributedMatrix:
        view = self._viewed(lambda stages: stages.scaled(scale))
        if not view._fault:
            view._scales = self._scales[0] * scale(self._blocks.forward.own)._view.scale, self._scales[1]
        return view

    def __mul__(self, factor: Any) -> DistributedMatrix:
        return self._scaled(lambda block: block * factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> DistributedMatrix:
        return self._scaled(lambda block: block / divisor)

    def __imul__(self, factor: Any) -> DistributedMatrix:
        """Scales the matrix in place. It is collective, and views and plans follow."""
        if self._is_view:
            return self._rescale_view("A *= c", operator.mul, factor)
        return self._scale_values("A *= c", operator.imul, factor)

    def __itruediv__(self, divisor: Any) -> DistributedMatrix:
        if self._is_view:
            return self._rescale_view("A /= c", operator.truediv, divisor)
        return self._scale_values("A /= c", operator.itruediv, divisor)

    @untraced
    def _scale_values(self, doing: str, scale: Callable[[Any, Any], SparseMatrix], scalar: Any) -> DistributedMatrix:
        def stage(facts: Facts) -> tuple[Place, Callable[[], None]]:
            with (place := Place.on(self._forward.own._view.storage.device)).allocating(_CHANGING):
                commit = self._blocks.staged_copies(lambda block: scale(block, scalar))
            facts[f"c in {doing}"] = comparable(plain_scalar(scalar, "the scalar"))
            return place, commit

        self._change_together(doing, stage)
        return self

    @untraced
    def _rescale_view(self, doing: str, scale: Callable[[Any, Any], Any], scalar: Any) -> DistributedMatrix:
        def stage(facts: Facts) -> tuple[Place, Callable[[], None]]:
            if self._claim and self._claim():
                raise InvalidValueError(
                    "a view has no values of its own, so its views and plans could not follow *= or /=; write "
                    "B = B * factor, or scale the matrix that it was taken from"
                )
            if (view := scale(self, scalar))._fault:
                raise view._fault
            facts[f"c in {doing}"] = comparable(plain_scalar(scalar, "the scalar"))
            commit = partial(vars(self).update, _forward=view._forward, _backward=view._backward, _scales=view._scales)
            return Place(), commit

        self._change_together(f"{doing} on a view", stage)
        return self

    def __neg__(self) -> DistributedMatrix:
        return self * -1

    def __add__(self, other: object) -> NoReturn:
        raise InvalidTypeError("a DistributedMatrix has no sums; add each rank's rows, or the products: A @ x + B @ x")

    __radd__ = __sub__ = __rsub__ = __add__

    def _operator(self, flipped: bool) -> Operator:
        name = f"matrix {self._number}" + ".T" * (self._is_transposed != flipped) + ".conj()" * self._is_conjugated
        stages = self._backward if flipped else self._forward
        return Operator(self._team, name, stages, flipped, self._fault, self._scales[not flipped], self._claims())

    def _ranks(self) -> SolvingRanks:
        """`plait.linalg` asks for this at the start of each call."""
        return SolvingRanks(self._team)

    def _as_operator(self, options: Options, ranks: SolvingRanks) -> DistributedOperator:
        if self._partition.row_starts != self._partition.column_starts:
            raise InvalidValueError(
                "a solver needs a square matrix whose x is split as its rows; leave own_columns= away"
            )
        return DistributedOperator(self._operator(flipped=False), self.shape[0], options, ranks)

    def _refuse_as_operation(self) -> NoReturn:
        """Refuses `plait.plan(A, x)` on all ranks."""
        self._team.refuse(not_an_operation(self, "distributed.multiply, A, x"))

    @untraced
    def __matmul__(self, x: Any) -> Any:
        return multiply_once(self._operator(flipped=False), x, None, 1, 0, lambda: DEFAULTS)

    @untraced
    def __rmatmul__(self, x: Any) -> Any:
        return multiply_once(self._operator(flipped=True), x, None, 1, 0, lambda: DEFAULTS)

    def __array__(self, *arguments: object, **options: object) -> NoReturn:
        raise InvalidTypeError("a DistributedMatrix is not a dense array; write A @ x")

    def __reduce__(self) -> NoReturn:
        raise InvalidTypeError("a DistributedMatrix cannot be copied or pickled; make another from the ranks' rows")

    def __repr__(self) -> str:
        (rows, columns), own = self.shape, self.own_rows
        return (
            f"<plait.DistributedMatrix{' view' * self._is_view}: {rows} x {columns}, {self.nnz} entries, {self.dtype}; "
            f"rank {self._team.rank} of {self._team.size} has rows {own.start}:{own.stop} on {self.device}>"
        )


def _operator_and_operand(a: Any, x: Any) -> tuple[Operator, Any]:
    if isinstance(a, DistributedMatrix):
        return a._operator(flipped=False), x
    if isinstance(x, DistributedMatrix):
        return x._operator(flipped=True), a
    refuse_without_team(
        InvalidTypeError(
            f"distributed.multiply takes a DistributedMatrix and a dense array, but got a {type(a).__name__} and a "
            f"{type(x).__name__}; make the matrix with distributed.matrix"
        )
    )


def _with_the_matrix(error: PlaitError, operands: Sequence[Any], options: Mapping[str, Any]) -> NoReturn:
    """Refuses a product on all the ranks of its matrix."""
    for each in (*operands, *options.values()):
        if isinstance(each, DistributedMatrix):
            each._team.refuse(error)
    refuse_without_team(error)


def _plan(*, a: Any, x: Any, out: Any, alpha: Any, beta: Any, tune: bool, mutable: bool, **options: Any) -> Plan:
    options_of = partial(checked_options, SPARSE_BACKENDS, device=None, **options)
    return ProductPlan(*_operator_and_operand(a, x), out, alpha, beta, options_of, tune)


@planned_by(_plan, refuse=_with_the_matrix)
@untraced
@refusing(_with_the_matrix)
def multiply(
    a: Any,
    x: Any,
    /,
    *,
    out: Any = None,
    alpha: Any = 1,
    beta: Any = 0,
    backend: str = "auto",
    stream: Any = None,
    allocator: Allocator | None = None,
    deterministic: bool = False,
) -> Any:
    """Gives this rank's part of alpha * a @ x + beta * out, where one operand is a `DistributedMatrix`.

    The other, of one or two dimensions, and `out` hold this rank's part. The work runs where the rank's rows are.
    """
    options_of = partial(checked_options, SPARSE_BACKENDS, backend, None, stream, allocator, deterministic)
    return multiply_once(*_operator_and_operand(a, x), out, alpha, beta, options_of)
