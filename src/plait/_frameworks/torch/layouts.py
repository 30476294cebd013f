"""The strides of what an operator gives, which the compiler must know beforehand. It reads `memory_order`.

They follow an operand's, as the kernels' results do, so that nodes x heads x features is seldom copied.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false


def memory_order(tensor: Tensor) -> list[int]:
    """Gives the axes from the outermost in, as far as that is known while tracing. A broadcast one stays in place."""
    strides = tensor.stride()
    order: list[int] = []
    for axis, stride in enumerate(strides):
        place = len(order)
        while place and _is_inside(strides[order[place - 1]], stride):
            place -= 1
        order.insert(place, axis)
    return order


def _is_inside(stride: int, other: int) -> bool:
    return guard_or_false(stride < other) and not guard_or_false(stride == 0)


def packed(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """Gives the tensor without gaps, with its axes in that order, or in the usual one if that has too few."""
    order = [axis for axis in order if axis < tensor.ndim]
    if len(order) < tensor.ndim or order == sorted(order):
        return tensor.contiguous()
    return tensor.permute(order).contiguous().permute(sorted(range(len(order)), key=order.__getitem__))
