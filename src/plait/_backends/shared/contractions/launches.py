"""Launches of the kernels whose first argument is `Operands` (operands.cuh): only that ever changes."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from plait._core.kernel import GpuKernel, Strides
from plait._core.program import Launch, Program, Slot
from plait._problems.step import Step
from plait._runtime.arrays import DType
from plait._runtime.cuda.launch import KernelName, Node, pack
from plait._runtime.numbers.contraction_types import accumulator_dtype
from plait._runtime.numbers.scalars import REALS, Factor, factor_fields

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu

_FACTOR_FIELDS = 4


class OperandsLaunch(GpuKernel):
    has_nodes = True

    def __init__(
        self, gpu: Gpu, count: int, dtype: DType, name: KernelName, blocks: int, fields: list[int], shared_bytes: int
    ) -> None:
        """It takes `count` tensors, of which the last has `dtype`. `fields` are those of the second argument."""
        arguments = pack(gpu, [[0] * (2 * _FACTOR_FIELDS + count), fields])
        self._node, self._buffer = Node(name, blocks, arguments, shared_bytes), arguments.buffer
        self._launch, self._is_integer = gpu.launcher(*self._node), accumulator_dtype(dtype).kind == "u"
        self._write_reals = struct.Struct(f"<d24xd24x{count}q").pack_into
        self._write_any = struct.Struct(f"<2d2q2d2q{count}q").pack_into

    def run(self, addresses: Sequence[int], strides: Sequence[Strides], alpha: Any, beta: Any, stream: int) -> None:
        if not self._is_integer and type(alpha) in REALS and type(beta) in REALS:
            self._write_reals(self._buffer, 0, alpha, beta, *addresses)
        else:
            self._write(addresses, alpha, beta)
        self._launch(stream)

    def nodes(self, addresses: Sequence[int], alpha: Factor, beta: Factor) -> Iterator[Node]:
        self._write(addresses, alpha, beta)
        yield self._node

    def _write(self, addresses: Sequence[int], alpha: Any, beta: Any) -> None:
        if self._is_integer:
            struct.pack_into(f"<Q24xQ24x{len(addresses)}q", self._buffer, 0, alpha % 2**64, beta % 2**64, *addresses)
        else:
            self._write_any(self._buffer, 0, *factor_fields(alpha), *factor_fields(beta), *addresses)


class OneLaunch(OperandsLaunch):
    """This is the launch of a dense step."""

    def __init__(
        self, step: Step, description: str, name: KernelName, blocks: int, fields: list[int], shared_bytes: int = 0
    ) -> None:
        super().__init__(step.gpu, len(step.tensors), step.dtype, name, blocks, fields, shared_bytes)
        self.description = description


def conjugation_bits(step: Step) -> int:
    return sum(tensor.conjugated << place for place, tensor in enumerate(step.tensors))


def with_inputs_swapped(step: Step, build: Callable[[Step], GpuKernel]) -> GpuKernel:
    """Builds a kernel for the step with its two inputs exchanged, which takes them in the step's own order."""
    inner = build(step.swapped())
    swapping = Launch(inner, [Slot(1), Slot(0), Slot(2)], is_scaled=True, scratch=Slot(3))
    return Program(step.gpu, [swapping], inner.description, inner.scratch_bytes)
