"""Launches of the kernels whose first argument is `Vectors` or `Pair` (vectors.cuh): only that ever changes."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from plait._core.kernel import Run, Strides
from plait._kernels import kernel
from plait._problems.layouts import Shape
from plait._runtime.arrays import DType
from plait._runtime.cuda.launch import KernelName, Node, blocks_for, pack
from plait._runtime.numbers.scalars import REALS, factor_fields

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu

_VECTORS = struct.Struct("<6q2d2q2d2q")
_REAL_VECTORS = struct.Struct("<6qd24xd24x")  # the same, with real scalars of the host
_SECOND = struct.Struct("<3q")


def bind(gpu: Gpu, name: KernelName, blocks: int, *arguments: Any, is_pair: bool = False, **block: Any) -> Run:
    """Gives a function that launches the kernel. Keep arrays in `arguments` alive. `block` is for `Gpu.launcher`.

    `Vectors` has the one input and the output. A `Pair` has the first input and the last, which may be the same.
    """
    packed = pack(gpu, [[0] * ((_VECTORS.size + _SECOND.size * is_pair) // 8), *arguments])
    launch, buffer, write = gpu.launcher(name, blocks, packed, **block), packed.buffer, _REAL_VECTORS.pack_into

    written_strides = written_alpha = written_beta = None

    def run(addresses: Sequence[int], strides: Sequence[Strides], alpha: Any, beta: Any, stream: int) -> None:
        nonlocal written_strides, written_alpha, written_beta
        if strides is written_strides and alpha is written_alpha and beta is written_beta:  # as in most loops
            buffer[0], buffer[3] = addresses
            return launch(stream)
        (x, y), ((x_down, x_across), (y_down, y_across)), written_strides = addresses, strides, None
        if type(alpha) in REALS and type(beta) in REALS:
            write(buffer, 0, x, x_down, x_across, y, y_down, y_across, alpha, beta)
            written_alpha, written_beta, written_strides = alpha, beta, strides if type(strides) is tuple else None
        else:
            scalars = *factor_fields(alpha), *factor_fields(beta)
            _VECTORS.pack_into(buffer, 0, x, x_down, x_across, y, y_down, y_across, *scalars)
        launch(stream)

    def run_pair(addresses: Sequence[int], strides: Sequence[Strides], alpha: Any, beta: Any, stream: int) -> None:
        _SECOND.pack_into(buffer, _VECTORS.size, addresses[-2], *strides[-2])
        run((addresses[0], addresses[-1]), (strides[0], strides[-1]), alpha, beta, stream)

    return run_pair if is_pair else run


class VectorsLaunch:
    """This is a launch as `bind` gives it, which can also be a node of a graph."""

    def __init__(self, gpu: Gpu, name: KernelName, blocks: int, *arguments: Any) -> None:
        self.node = Node(name, blocks, pack(gpu, [[0] * (_VECTORS.size // 8), *arguments]), 0)
        self._launch = gpu.launcher(name, blocks, self.node.arguments)

    def aim(self, addresses: Sequence[int], strides: Sequence[Strides], alpha: Any, beta: Any) -> None:
        operands = addresses[0], *strides[0], addresses[1], *strides[1]
        _VECTORS.pack_into(self.node.arguments.buffer, 0, *operands, *factor_fields(alpha), *factor_fields(beta))

    def run(self, addresses: Sequence[int], strides: Sequence[Strides], alpha: Any, beta: Any, stream: int) -> None:
        self.aim(addresses, strides, alpha, beta)
        self._launch(stream)


def bind_scale(gpu: Gpu, dtype: DType, shape: Shape) -> Run:
    """Gives a function that queues out = beta out, and reads no input."""
    scale = bind(gpu, kernel("scale_dense", dtype), blocks_for(shape[0] * shape[1]), *shape)
    return lambda addresses, strides, *rest: scale((0, addresses[-1]), ((0, 0), strides[-1]), *rest)


def bind_add(gpu: Gpu, x_dtype: DType, y_dtype: DType, shape: Shape) -> Run:
    """Gives a function that queues y = alpha x + beta y."""
    return bind(gpu, kernel("add_dense", x_dtype, y_dtype), blocks_for(shape[0] * shape[1]), *shape)


def after_scaling(scale: Run, accumulate: Run) -> Run:
    """Gives a whole run, from one that only adds its terms to the output."""

    def run(addresses: Sequence[int], strides: Sequence[Strides], alpha: Any, beta: Any, stream: int) -> None:
        if beta != 1:
            scale(addresses, strides, alpha, beta, stream)
        accumulate(addresses, strides, alpha, beta, stream)

    return run
