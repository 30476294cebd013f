"""The contract of every kernel: out = alpha * f(inputs) + beta * out, for any number of inputs.

A kernel's problem says what f is, and which operands and scalars it may meet.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from plait._runtime.arrays import Array
from plait._runtime.cuda.launch import Node
from plait._runtime.numbers.scalars import Factor, Scalar
from plait._runtime.places import Place

if TYPE_CHECKING:
    from plait._runtime.cuda.graphs import Graph

Strides: TypeAlias = tuple[int, int]  # between rows and between columns, in bytes; the latter is 0 for one column
# (addresses, strides, alpha, beta, stream). The addresses are those of the inputs, of the output, and of the scratch
# memory if the kernel asks for some. The strides are the operands', or none if the problem has fixed them.
Run: TypeAlias = Callable[[Sequence[int], Sequence[Strides], Any, Any, int], None]
Commit: TypeAlias = Callable[[], None]


class Kernel:
    """A kernel is a back end's prepared work. Its constructor opens `place.allocating` to allocate, and then waits."""

    description = ""

    @property
    def workspace_bytes(self) -> int:
        """Gives the size of the memory that it holds."""
        return 0

    def stage(self, values: Array, place: Place, captured: bool) -> Commit:
        """Does all that can fail to take new values for its problem's matrix, and changes nothing until the commit.

        A kernel that is `captured` in a graph must keep its buffers and its encoding, or refuse.
        """
        raise NotImplementedError


class HostKernel(Kernel):
    def run(self, inputs: Sequence[Array], out: Array | None, alpha: Scalar, beta: Scalar) -> Array:
        """Gives `out`, or without one a new array. Several threads may call at once."""
        raise NotImplementedError


class GpuKernel(Kernel):
    scratch_bytes = 0  # that each run borrows
    exclusive = False  # whether it writes to memory that it holds, so that its runs must not overlap
    is_refined = False  # whether it has more than the same candidate has without a plan
    can_refresh = True  # whether `refresh` takes any values, and neither allocates nor waits
    has_nodes = False  # whether it has `nodes`; any other enters a graph by a capture, which fixes its addresses

    # Queues the work. The output has elements, and overlaps nothing. One thread calls at a time, with the GPU current.
    run: Run

    def nodes(self, addresses: Sequence[int], alpha: Factor, beta: Factor) -> Iterator[Node]:
        """Gives the launches that `run` would queue. Each one's arguments hold until the next is asked for."""
        raise NotImplementedError

    def add_to_graph(
        self, graph: Graph, after: Sequence[int], addresses: Sequence[int], strides: Sequence[Strides]
    ) -> None:
        """Makes an unscaled run the graph's next step. It waits for the steps numbered in `after`."""
        if self.has_nodes:
            graph.add_nodes(self.nodes(addresses, 1, 0), after)
        else:
            graph.add_captured(partial(self.run, addresses, strides, 1, 0), after)

    def refresh(self, stream: int) -> None:
        """Queues the update of what it has derived from its problem's matrix, whose values were overwritten."""

    def stage(self, values: Array, place: Place, captured: bool) -> Commit:
        return lambda: self.refresh(place.stream)


class FunctionKernel(GpuKernel):
    """This makes a kernel of a function that holds all it needs."""

    def __init__(self, run: Run, description: str = "", scratch_bytes: int = 0) -> None:
        self.run, self.description, self.scratch_bytes = run, description, scratch_bytes
