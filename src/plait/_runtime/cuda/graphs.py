"""CUDA graphs that are built node by node, so that independent steps overlap and arguments can change in place."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from cuda.bindings import driver as cuda

from plait._runtime.cuda import compiler
from plait._runtime.cuda.driver import check
from plait._runtime.cuda.launch import Node

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu

_NON_BLOCKING = int(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)
_RELAXED = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


def has_while_nodes() -> bool:
    return bool(check(cuda.cuDriverGetVersion()) >= 12040 and compiler.version() >= (12, 4))


def _with_edges(name: str) -> Any:
    """Gives the version of a function that takes the edges' data. CUDA 13 gave it the plain name."""
    return getattr(cuda, f"{name}_v2", None) or getattr(cuda, name)


def _parameters(gpu: Gpu, launch: Node) -> Any:
    parameters = cuda.CUDA_KERNEL_NODE_PARAMS()
    parameters.func, parameters.kernelParams = gpu.function(launch.kernel), launch.arguments.address
    parameters.gridDimX, parameters.blockDimX = launch.blocks, launch.threads
    parameters.gridDimY = parameters.gridDimZ = parameters.blockDimY = parameters.blockDimZ = 1
    parameters.sharedMemBytes = launch.shared_bytes
    return parameters


class Chain:
    """A chain takes launches as a stream does, and makes them nodes that follow each other. It needs no capture."""

    def __init__(self, gpu: Gpu, graph: Any, may_overlap: bool = False) -> None:
        self._gpu, self._graph, self._may_overlap = gpu, graph, may_overlap
        self._last: list[Any] = []

    def append(self, launch: Node) -> None:
        overlaps = self._last and self._may_overlap and launch.waits_itself
        before = [] if overlaps else self._last
        node = check(cuda.cuGraphAddKernelNode(self._graph, before, len(before), _parameters(self._gpu, launch)))
        if overlaps:
            edge = cuda.CUgraphEdgeData()
            edge.type = int(cuda.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
            edge.from_port = cuda.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
            check(_with_edges("cuGraphAddDependencies")(self._graph, self._last, [node], [edge], 1))
        self._last = [node]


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
        for launch in launches:
            parameters = _parameters(self._gpu, launch)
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

    def chain(self) -> Chain:
        """Gives the whole of an empty graph as a chain."""
        return Chain(self._gpu, self._graph)

    def while_loop(self) -> tuple[Chain, int]:
        """Makes an empty graph one loop. Gives its body, and the condition that a kernel there must clear to end it."""
        context = cuda.CUcontext(self._gpu.context_address)
        starts_true = 1, cuda.CU_GRAPH_COND_ASSIGN_DEFAULT
        condition = check(cuda.cuGraphConditionalHandleCreate(self._graph, context, *starts_true))
        node = cuda.CUgraphNodeParams()
        node.type = cuda.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        node.conditional.type = cuda.CUgraphConditionalNodeType.CU_GRAPH_COND_TYPE_WHILE
        node.conditional.handle, node.conditional.ctx, node.conditional.size = condition, context, 1
        check(_with_edges("cuGraphAddNode")(self._graph, None, None, 0, node))
        return Chain(self._gpu, node.conditional.phGraph_out[0], self._gpu.architecture >= 90), int(condition)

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
