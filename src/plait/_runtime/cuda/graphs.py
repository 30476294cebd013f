"""CUDA graphs that are built node by node, so that independent steps overlap and arguments can change in place."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from cuda.bindings import driver as cuda

from plait._runtime.cuda.driver import check
from plait._runtime.cuda.launch import BLOCK, Node

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu

_NON_BLOCKING = int(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)
_RELAXED = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


class Graph:
    """A graph is built by adding its steps and then calling `finish`. Its owner's lock guards it."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._cleanup = gpu, ExitStack()
        gpu.finalize(self, self._cleanup.close)  # the driver waits for launches in flight
        self._graph = check(cuda.cuGraphCreate(0))
        self._cleanup.callback(cuda.cuGraphDestroy, self._graph)
        self._steps: list[list[tuple[Any, Any]]] = []  # the nodes of each, with their parameters

    def _ends(self, steps: Sequence[int]) -> list[Any]:
        return [self._steps[step][-1][0] for step in steps]

    def add_nodes(self, launches: Iterable[Node], after: Sequence[int]) -> None:
        """Adds a step whose launches follow each other."""
        nodes: list[tuple[Any, Any]] = []
        for kernel, blocks, arguments, shared_bytes in launches:
            parameters = cuda.CUDA_KERNEL_NODE_PARAMS()
            parameters.func, parameters.kernelParams = self._gpu.function(kernel), arguments.address
            parameters.gridDimX, parameters.blockDimX, parameters.sharedMemBytes = blocks, BLOCK, shared_bytes
            parameters.gridDimY = parameters.gridDimZ = parameters.blockDimY = parameters.blockDimZ = 1
            before = [nodes[-1][0]] if nodes else self._ends(after)
            nodes.append((check(cuda.cuGraphAddKernelNode(self._graph, before, len(before), parameters)), parameters))
        self._steps.append(nodes)

    def add_captured(self, queue: Callable[[int], None], after: Sequence[int]) -> None:
        """Adds what `queue` puts on a stream. Meanwhile CUDA refuses any thread's wait for the whole GPU."""
        with ExitStack() as cleanup:
            stream = check(cuda.cuStreamCreate(_NON_BLOCKING))
            cleanup.callback(cuda.cuStreamDestroy, stream)
            check(cuda.cuStreamBeginCapture(stream, _RELAXED))
            try:
                queue(int(stream))
            finally:
                ending = cuda.cuStreamEndCapture(stream)
            cleanup.callback(cuda.cuGraphDestroy, child := check(ending))
            before = self._ends(after)
            self._steps.append([(check(cuda.cuGraphAddChildGraphNode(self._graph, before, len(before), child)), None)])

    def finish(self) -> None:
        self._executable = check(cuda.cuGraphInstantiate(self._graph, 0))
        self._cleanup.callback(cuda.cuGraphExecDestroy, self._executable)

    def update(self, step: int, launches: Iterable[Node]) -> None:
        """Gives later replays the arguments that the step's launches now have."""
        for _, node in zip(launches, self._steps[step], strict=True):
            check(cuda.cuGraphExecKernelNodeSetParams(self._executable, *node))

    def launch(self, stream: int) -> None:
        result = cuda.cuGraphLaunch(self._executable, stream)
        if result[0]:
            check(result)
