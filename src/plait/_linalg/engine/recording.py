"""The language in which the methods are written. Arithmetic on its scalars and vectors only notes statements.

A scalar statement is an expression that reads the same in Python and in C++. It is made of numbered names, the
operators below and the methods' own literals, so nothing of a user's ever enters it. A division by zero gives zero.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from plait._runtime.arrays import Array, DType

if TYPE_CHECKING:
    from plait._linalg.engine.basis import Basis
    from plait._linalg.engine.operator import Operator


class Status(IntEnum):
    """This says why a section has stopped. The first five are in state.cuh too."""

    RUNNING, CONVERGED, PAUSED, BREAKDOWN, NOT_FINITE, INDEFINITE, STAGNATED, OUT_OF_ITERATIONS, SLOW = range(9)


class Term(NamedTuple):
    factor: float
    scalar: str | None
    vector: int


class Statement(NamedTuple):
    """Scalars are names, and vectors and operators are numbers. The kinds are:

    let      scalar = text
    stop     end the section with the status `number`, unless scalars[0]
    count    end an iteration with the residual scalars[0], which has converged if scalars[1]
    combine  vector = the sum of the terms
    scale    vector = vectors[0] * vectors[1], element by element, with the first conjugated if `number`
    dot      scalar = conj(vectors[0]) . vectors[1]
    gather   vector = the CSR arrays vectors[1:] times vectors[0], within a pass
    apply    vector = operator `number` times vectors[0]
    extend   add vectors[0] to the basis
    """

    kind: str
    scalar: str = ""
    vector: int = -1
    scalars: tuple[str, ...] = ()
    vectors: tuple[int, ...] = ()
    terms: tuple[Term, ...] = ()
    text: str = ""
    number: int = 0


Operand: TypeAlias = "Scalar | float"


class Scalar:
    """A scalar is a real or complex number in double precision, or a truth value."""

    def __init__(self, recording: Recording, is_complex: bool) -> None:
        self.recording, self.is_complex, self.name = recording, is_complex, f"s{len(recording.scalars)}"
        recording.scalars.append(is_complex)

    def set(self, value: Operand) -> None:
        """Changes a variable. Other scalars never change."""
        self._assign("convert<Number>({})" if self.is_complex else "{}", value)

    def _assign(self, form: str, *operands: Operand) -> Scalar:
        texts = [each.name if isinstance(each, Scalar) else f"({float(each)!r})" for each in operands]
        read = tuple(each.name for each in operands if isinstance(each, Scalar))
        self.recording.note(Statement("let", self.name, scalars=read, text=form.format(*texts)))
        return self

    def _real(self, form: str, *others: Operand) -> Scalar:
        return Scalar(self.recording, False)._assign(form, self, *others)

    def _with(self, form: str, other: Operand) -> Scalar:
        is_complex = self.is_complex or (isinstance(other, Scalar) and other.is_complex)
        return Scalar(self.recording, is_complex)._assign(form, self, other)

    def __add__(self, other: Operand) -> Scalar:
        return self._with("{} + {}", other)

    def __sub__(self, other: Operand) -> Scalar:
        return self._with("{} + -{}", other)

    def __neg__(self) -> Scalar:
        return self._with("-{}", self)

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, Vector):
            return Combination(Term(1.0, self.name, other.number))
        return self._with("{} * {}", other)

    __rmul__ = __mul__

    def __truediv__(self, other: Operand) -> Scalar:
        return self._with("ratio({}, {})", other)

    def __rtruediv__(self, other: float) -> Scalar:
        return self._with("ratio({1}, {0})", other)

    def __abs__(self) -> Scalar:
        return self._real("magnitude({})")

    def __gt__(self, other: Operand) -> Scalar:
        return self._real("{} > {}", other)

    def __le__(self, other: Operand) -> Scalar:
        return self._real("{} <= {}", other)

    @property
    def real(self) -> Scalar:
        return self._real("real_part({})") if self.is_complex else self

    def is_finite(self) -> Scalar:
        return self._real("magnitude({0} + -{0}) <= 0")

    def sqrt(self) -> Scalar:
        return self._real("sqrt({})")

    def hypot(self, other: Operand) -> Scalar:
        return self._real("hypot({}, {})", other)

    def or_larger(self, other: Operand) -> Scalar:
        return self._real("larger({}, {})", other)


class Combination:
    """A combination is a sum of scaled vectors, which costs nothing until it is assigned."""

    def __init__(self, *terms: Term) -> None:
        self.terms = terms

    def __add__(self, other: Combination) -> Combination:
        return Combination(*self.terms, *other.terms)

    def __sub__(self, other: Combination) -> Combination:
        return Combination(*self.terms, *(Term(-factor, *rest) for factor, *rest in other.terms))  # type: ignore[arg-type]


class Vector(Combination):
    """A recording keeps only its vectors' numbers, so that no cycle holds on to the arrays."""

    def __init__(self, recording: Recording, number: int) -> None:
        self.recording, self.length, self.number = recording, recording.lengths[number], number
        super().__init__(Term(1.0, None, number))

    def set(self, value: Combination | None) -> Vector:
        """Overwrites the vector, with zeros for None."""
        terms = value.terms if value else ()
        scalars, vectors = tuple(each.scalar for each in terms if each.scalar), tuple(each.vector for each in terms)
        self.recording.note(Statement("combine", "", self.number, scalars, vectors, terms))
        return self

    def __iadd__(self, other: Combination) -> Vector:
        return self.set(self + other)

    def __isub__(self, other: Combination) -> Vector:
        return self.set(self - other)

    def set_product(self, diagonal: Vector, x: Vector, conjugate: bool = False) -> None:
        vectors = diagonal.number, x.number
        self.recording.note(Statement("scale", vector=self.number, vectors=vectors, number=conjugate))

    def dot(self, other: Vector) -> Scalar:
        """Gives conj(self) . other. Its first use ends the pass, so take all of a pass's dot products before that."""
        result = Scalar(self.recording, self.recording.dtype.kind == "c")
        self.recording.note(Statement("dot", result.name, vectors=(self.number, other.number)))
        return result


class Recording:
    """A recording holds a method's sections, and the arrays and operators that their numbers stand for."""

    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype
        self.sections: dict[str, list[Statement]] = {}
        self.scalars: list[bool] = []  # whether each is complex
        self.variables: dict[str, Any] = {}  # each with a function that gives its value for a run, or None
        self.lengths: list[int] = []
        self.sources: list[Array | Operator | None] = []  # of each vector; None if the machine is to allocate it
        self.dtypes: dict[int, DType] = {}  # of those that have a source
        self.outputs: set[int] = set()  # the vectors that the host reads
        self.operators: list[Operator] = []
        self.basis: Basis | None = None
        self._given: dict[int, int] = {}
        self._made: dict[Hashable, Operator] = {}
        self._gathered: dict[Operator, tuple[int, ...]] = {}

    @contextmanager
    def section(self, name: str) -> Iterator[None]:
        self.sections[name] = []
        self.note = self.sections[name].append
        yield

    def variable(self, is_complex: bool = False, read: Any = None) -> Scalar:
        """Gives a scalar that lasts between sections, and that the host can read and set. It starts as 0."""
        made = Scalar(self, is_complex and self.dtype.kind == "c")
        self.variables[made.name] = read
        return made

    def constant(self, value: float) -> Scalar:
        """Gives a number that stays out of the code, so that other values need no new compilation."""
        return self.variable(read=lambda: value)

    def once(self, key: Hashable, make: Callable[[], Operator]) -> Operator:
        """Gives an operator that this recording's statements share, and no other's."""
        return self._made.get(key) or self._made.setdefault(key, make())

    def vector(self, length: int) -> Vector:
        """Gives a vector for the method alone. What no later pass reads of it is never stored."""
        return Vector(self, self._new_vector(length, None))

    def output(self, length: int) -> Vector:
        """Gives a vector that the host can read and write too."""
        self.outputs.add((made := self.vector(length)).number)
        return made

    def given(self, array: Array) -> Vector:
        """Gives a vector on a contiguous array, which may have a narrower type if it is only read."""
        if id(array) not in self._given:  # under two numbers, a pass would not see its own writes
            number = self._given[id(array)] = self._new_vector(len(array), array)
            self.outputs.add(number)
            self.dtypes[number] = array.dtype
        return Vector(self, self._given[id(array)])

    def stop_unless(self, condition: Scalar, status: Status) -> None:
        self.note(Statement("stop", scalars=(condition.name,), number=int(status)))

    def end_iteration(self, residual: Scalar, has_converged: Scalar) -> None:
        """It must be the last statement of its section."""
        self.note(Statement("count", scalars=(residual.name, has_converged.name)))

    def apply(self, operator: Operator, x: Vector, y: Vector) -> None:
        """Notes y = operator @ x. A GPU may run it again after a stop, so y must depend on nothing else."""
        self.note(Statement("apply", vector=y.number, vectors=(x.number,), number=self._number_of(operator)))

    def gather(self, operator: Operator, dtypes: list[DType], x: Vector, y: Vector) -> None:
        """Notes y = operator @ x, as a part of a pass that reads the operator's `arrays`."""
        self._number_of(operator)
        if operator not in self._gathered:
            self._gathered[operator] = tuple(self._new_vector(0, operator) for _ in dtypes)
            self.dtypes.update(zip(self._gathered[operator], dtypes, strict=True))
        self.note(Statement("gather", vector=y.number, vectors=(x.number, *self._gathered[operator])))

    def extend(self, basis: Basis, w: Vector) -> None:
        """Notes a step of Arnoldi's process, with w = A @ basis.newest. It ends an iteration."""
        self.basis = basis
        self.note(Statement("extend", vectors=(w.number,)))

    def _new_vector(self, length: int, source: Array | Operator | None) -> int:
        self.lengths.append(length)
        self.sources.append(source)
        return len(self.lengths) - 1

    def _number_of(self, operator: Operator) -> int:
        if operator not in self.operators:
            self.operators.append(operator)
        return self.operators.index(operator)
