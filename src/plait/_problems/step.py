"""One step of a contraction on a GPU, as back ends see it: modes and strides, with no labels and no arrays."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from plait._core.choice import Candidate, Declined
from plait._core.kernel import GpuKernel
from plait._core.problem import Problem
from plait._errors import OutOfMemoryError
from plait._runtime.arrays import ALIGNMENT, DType
from plait._runtime.memory import format_bytes

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu

OUTPUT = -1  # the last of a step's tensors
ALIGN = -1  # a gap among the modes of a packed tensor
SCRATCH_ALIGNMENT = 256  # what cuBLAS and cuTENSOR need of a workspace


class Mode(NamedTuple):
    """A mode is an index of a step. A tensor lacks it where its stride is 0; it is summed if the output lacks it."""

    extent: int
    strides: tuple[int, ...]  # in elements, for each input and the output


class Tensor(NamedTuple):
    dtype: DType
    alignment: int = ALIGNMENT
    conjugated: bool = False


@dataclass(frozen=True)
class Step(Problem):
    """output = alpha * (sum of the inputs' product) + beta * output. The inputs share a dtype.

    A library's kernel, which has no nodes, gets only scalars of the host.
    """

    name = "step of a contraction"
    on_gpu = True

    gpu: Gpu
    modes: tuple[Mode, ...]  # none has extent 1
    tensors: tuple[Tensor, ...]
    room: int  # the most scratch memory that a kernel may take
    path: tuple[tuple[int, int], ...] | None = None  # the user's order, if the step is a whole network
    devices: tuple[int, ...] = ()  # the GPUs over which to spread it

    @property
    def inputs(self) -> int:
        return len(self.tensors) - 1

    @property
    def dtype(self) -> DType:
        return self.tensors[OUTPUT].dtype

    @property
    def whole_room(self) -> int:
        return self.room - self.room % SCRATCH_ALIGNMENT

    @cached_property
    def kept(self) -> list[Mode]:
        return [mode for mode in self.modes if mode.strides[OUTPUT]]

    @cached_property
    def summed(self) -> list[Mode]:
        return [mode for mode in self.modes if not mode.strides[OUTPUT]]

    @cached_property
    def groups(self) -> Groups:
        """Groups the modes of a step with two inputs. A mode that neither of them has counts as a row."""
        return Groups(
            rows=[mode for mode in self.kept if not mode.strides[1]],
            columns=[mode for mode in self.kept if mode.strides[1] and not mode.strides[0]],
            terms=self.summed,
            batches=[mode for mode in self.kept if mode.strides[0] and mode.strides[1]],
        )

    @cached_property
    def sizes(self) -> tuple[int, int, int, int]:
        """These count the rows, the columns, the terms and the batches."""
        rows, columns, terms, batches = map(volume, self.groups)
        return rows, columns, terms, batches

    def require_room(self, nbytes: int) -> None:
        if nbytes > self.whole_room:
            raise OutOfMemoryError(f"it needs {format_bytes(nbytes)}, and {format_bytes(self.room)} is left for it")

    def modes_of(self, tensor: int) -> list[Mode]:
        """Gives the tensor's modes, fastest first."""
        return [self.modes[place] for place in self.places_of(tensor)]

    def places_of(self, tensor: int) -> list[int]:
        """Gives the places of the tensor's modes among the step's, fastest first."""
        own = [place for place, mode in enumerate(self.modes) if mode.strides[tensor]]
        return sorted(own, key=lambda place: abs(self.modes[place].strides[tensor]))

    def bytes_of(self, tensor: int) -> int:
        return (
            math.prod(extent for extent, strides in self.modes if strides[tensor]) * self.tensors[tensor].dtype.itemsize
        )

    def span_of(self, tensor: int) -> int:
        """Gives the distance between the tensor's outermost elements, in elements."""
        return sum(abs(mode.strides[tensor]) * (mode.extent - 1) for mode in self.modes)

    @property
    def has_reuse(self) -> bool:
        """Says whether the step multiplies a matrix by a matrix or a vector, and is not just dots or element-wise."""
        return self.inputs == 2 and bool(self.summed) and bool(self.groups.rows or self.groups.columns)

    @cached_property
    def least_seconds_of_each(self) -> tuple[float, float]:
        """The GPU needs this long for the products, and this long for the bytes."""
        nbytes = sum(map(self.bytes_of, range(len(self.tensors))))
        return volume(self.modes) / self.gpu.products_a_second(self.dtype), nbytes / self.gpu.bytes_a_second

    @property
    def least_seconds(self) -> float:
        """No kernel is faster. Rules compare their candidates with it."""
        return max(self.least_seconds_of_each)

    def swapped(self) -> Step:
        """Gives this step with its two inputs exchanged."""
        modes = tuple(Mode(extent, (b, a, c)) for extent, (a, b, c) in self.modes)
        return replace(self, modes=modes, tensors=(self.tensors[1], self.tensors[0], self.tensors[2]))

    def __str__(self) -> str:
        return f"a step with {self.inputs} {self.tensors[0].dtype} input{'s' * (self.inputs != 1)}"


class Groups(NamedTuple):
    """This sorts the modes of a contraction into those of a batch of matrix products."""

    rows: list[Mode]
    columns: list[Mode]
    terms: list[Mode]
    batches: list[Mode]


Offers: TypeAlias = Iterable[Candidate[GpuKernel] | Declined]


def volume(modes: Iterable[Mode]) -> int:
    return math.prod(mode.extent for mode in modes)


def by_stride(modes: Iterable[Mode], tensor: int) -> list[Mode]:
    """Sorts the modes by their stride in the tensor: fastest first, and last those that it lacks."""
    return sorted(modes, key=lambda mode: abs(mode.strides[tensor]) or math.inf)


def merged(modes: Iterable[Mode]) -> list[Mode]:
    """Joins each mode to the one before it, where it carries on from there in every tensor."""
    runs: list[Mode] = []
    for mode in modes:
        if runs and mode.strides == tuple(stride * runs[-1].extent for stride in runs[-1].strides):
            runs[-1] = Mode(runs[-1].extent * mode.extent, runs[-1].strides)
        else:
            runs.append(mode)
    return runs


def packed_strides(extents: Iterable[int]) -> list[int]:
    """Gives the strides of a packed tensor whose extents come fastest first."""
    strides, stride = [], 1
    for extent in extents:
        strides.append(stride)
        stride *= extent
    return strides


def row_major_byte_strides(shape: Sequence[int], dtype: DType) -> tuple[int, ...]:
    return tuple([each * dtype.itemsize for each in reversed(packed_strides(shape[::-1]))])


def restrided(modes: Sequence[Mode], tensor: int, order: Sequence[int], multiple: int = 1) -> tuple[Mode, ...]:
    """Gives the modes with one tensor packed. `order` has the places of its modes among `modes`, fastest first.

    An `ALIGN` among them rounds the next stride up to a `multiple`.
    """
    new, stride = {}, 1
    for place in order:
        new[place] = stride
        stride = rounded_up(stride, multiple) if place == ALIGN else stride * modes[place].extent
    tensor %= len(modes[0].strides) if modes else 1
    return tuple(
        Mode(extent, (*strides[:tensor], new.get(place, 0), *strides[tensor + 1 :]))
        for place, (extent, strides) in enumerate(modes)
    )


def overlapped(*seconds: float) -> float:
    """Estimates the time of parts that run side by side: the longest one's, and more if another is nearly as long."""
    return float(sum(each**3 for each in seconds) ** (1 / 3))


def rounded_up(count: int, multiple: int = SCRATCH_ALIGNMENT) -> int:
    return count + -count % multiple
