"""What the engine needs of a linear operator, and of the ranks among which its vectors are split."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

from plait._errors import InvalidTypeError
from plait._linalg.engine.recording import Vector
from plait._matrix.storage import Storage
from plait._runtime.arrays import Array, DType
from plait._runtime.places import Place

Apply: TypeAlias = Callable[[Array, Array, Any], object]  # (x, y, stream) writes y


class Ranks:
    """This base stands for a process that works alone."""

    are_several = False

    def together(self) -> AbstractContextManager[None]:
        """Gives a context for a whole call. An error in it on one rank is raised on all."""
        return nullcontext()

    def agree(self, facts: dict[str, object]) -> None:
        """Raises on all ranks unless they all have those facts."""

    def batch(self) -> AbstractContextManager[None]:
        """Gives a context in which every rank goes on sending and receiving, whatever fails."""
        return nullcontext()

    def guarded(self, apply: Apply) -> Apply:
        """Makes an operator's errors wait for the end of the batch."""
        return apply

    def total(self, own: Any) -> Any:
        """Gives the sum of the ranks' numbers or host arrays, with the same bits on all."""
        return own


ALONE = Ranks()


class Operator:
    shape: tuple[int, int]  # of this rank's part
    dtype: DType
    device: int | None = None  # None if it works wherever the vectors are
    storages: Sequence[Storage] = ()  # that it reads
    is_foreign = False  # whether it takes vectors of any precision, so that its own does not count
    fits_a_graph = False  # whether it only launches plait's kernels, and so can take a `Chain` as its stream
    has_many_threaded_steps = False  # on the CPU, each of which would wait for a core that BLAS spins on
    passes = 1  # of a solver, that a product on a GPU costs about as much as

    @property
    def order(self) -> int:
        """Gives the number of rows on all ranks together."""
        return self.shape[0]

    def __call__(self, x: Vector, out: Vector | None = None) -> Vector:
        """Notes the product in x's recording."""
        self.record(x, out := out or x.recording.vector(self.shape[0]))
        return out

    def record(self, x: Vector, y: Vector) -> None:
        """Notes y = self @ x, by default as one call of what `ready` gives. The two are different vectors."""
        x.recording.apply(self, x, y)

    def adjoint(self) -> Operator:
        raise InvalidTypeError("this operator has no adjoint; pass a matrix, or a LinearOperator with an rmatvec")

    def recorded_by(self, record: Callable[[Vector, Vector], None]) -> Operator:
        """Gives an operator of this one's shape and type, which that function records."""
        other = Operator()
        vars(other).update(shape=self.shape, dtype=self.dtype, device=self.device, record=record)
        return other

    def refresh(self) -> None:
        """Reads the values that may have changed unannounced. It comes before each solve."""

    def ready(self, place: Place, dtype: DType, calls: int) -> AbstractContextManager[tuple[Apply, Hashable]]:
        """Gives the product for about that many calls, and a mark that changes if its launches or `arrays` do."""
        return nullcontext((self.apply, None))

    def apply(self, x: Array, y: Array, stream: Any) -> None:
        raise NotImplementedError

    def arrays(self) -> list[Array]:
        """Gives the CSR arrays that `Recording.gather` reads."""
        raise NotImplementedError
