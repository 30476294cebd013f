"""Makes and moves the flat array of a block tensor, in the kind of the user's arrays."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from plait._errors import InvalidTypeError
from plait._runtime.arrays import Dense, as_array, describe, framework_of
from plait._runtime.arrays.torch_arrays import PyTorch
from plait._runtime.devices import CPU, device_name, resolve_device
from plait._runtime.hook import needs_gradient, pytorch, untraced
from plait._runtime.numbers.contraction_types import require_numbers
from plait._runtime.numbers.halves import common_dtype
from plait._runtime.places import Place


def is_tensor(array: Any) -> bool:
    return isinstance(framework_of(array), PyTorch)


@untraced
def described(array: Any, role: str) -> Dense:
    """Describes an array of numbers, which may need a gradient."""
    dense = pytorch().described(array, role) if is_tensor(array) and needs_gradient(array) else None
    dense = dense or describe(array.detach() if is_tensor(array) else as_array(array), role)
    require_numbers(dense.dtype, role)
    return dense


@untraced
def joined(blocks: Sequence[Any], dense: Sequence[Dense], device: Any) -> Any:
    """Gives a new array with the blocks' elements, one block after the other. `dense` describes them."""
    dtype = common_dtype({each.dtype for each in dense} or [np.dtype(float)])
    home = max((each.device for each in dense), default=CPU)
    if any(map(is_tensor, blocks)):  # PyTorch's own operations keep the gradients
        torch, name = sys.modules["torch"], device_name(resolve_device(device, home))
        own = getattr(torch, dtype.name)
        return torch.cat([_as_tensor(*each).to(name, own).reshape(-1) for each in zip(blocks, dense, strict=True)])
    place = Place.for_own_result(home, *dense)
    with place.allocating("making a block tensor") as xp:
        flat = xp.concatenate([xp.empty(0, dtype), *(place.fetch(each).astype(dtype).ravel() for each in dense)])
        if not all(each.is_stream_ordered or each.device == CPU for each in dense):
            place.wait()
        if device is None and (
            model := next((x for x in dense if x.framework.is_immutable and x.device == home), None)
        ):
            return model.framework.adopt(flat, model)
    return moved(flat, device)


def _as_tensor(block: Any, dense: Dense) -> Any:
    if is_tensor(block):
        return block
    if dense.device != CPU:
        raise InvalidTypeError(f"some blocks are tensors and one is a {type(block).__name__}; use one library for all")
    return sys.modules["torch"].from_numpy(np.array(dense.framework.read(dense)))


@untraced
def moved(array: Any, device: Any) -> Any:
    """Gives the array on `device`, or the array itself if it is there. A tensor stays one."""
    dense = described(array, "data")
    if (target := resolve_device(device, dense.device)) == dense.device:
        return array
    if is_tensor(array):
        return array.to(device_name(target))
    place = Place.for_own_result(target)
    with place.allocating("moving a block tensor"):
        return place.fetch(dense)
