"""A whole network as one step, by cuTensorNet. It has no scalars: alpha must be 1, and beta 0 or 1."""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import c_int64
from functools import partial
from typing import Any

from opt_einsum.paths import ssa_to_linear

from plait._backends.cutensornet.library import Library, open_library
from plait._backends.cutensornet.network import Network
from plait._backends.shared.contractions.staging import irregular_tensors, with_copies
from plait._core.choice import Candidate, Declined
from plait._core.kernel import FunctionKernel, GpuKernel, Strides
from plait._problems.step import Offers, Step, rounded_up
from plait._runtime.cuda.bindings import c_array
from plait._runtime.numbers.contraction_types import LIBRARY_CODES


def offers(step: Step) -> Offers:
    if isinstance(library := open_library(step.gpu.architecture), str):
        return [Declined(library)]
    return [Candidate("network", partial(with_copies, step, irregular_tensors(step), partial(prepare, library)))]


def prepare(library: Library, step: Step) -> GpuKernel:
    """Plans the step in cuTensorNet. The step must have no `irregular_tensors`."""
    extents, terms, own_strides = [mode.extent for mode in step.modes], [], []
    for tensor in range(len(step.tensors)):
        own = sorted((mode.strides[tensor], label) for label, mode in enumerate(step.modes) if mode.strides[tensor])
        if not own and tensor < step.inputs:  # it refuses a scalar
            own = [(1, len(extents))]
            extents.append(1)
        terms.append([label for _, label in own])
        own_strides.append(c_array(c_int64, [stride for stride, _ in own]))
    conjugated = [tensor.conjugated for tensor in step.tensors[:-1]]
    network = Network(
        library, terms[:-1], terms[-1], extents, LIBRARY_CODES[step.dtype.name], step.gpu.finalize, conjugated
    )
    room = step.whole_room
    if step.path:
        network.set_path(ssa_to_linear(step.path))
    else:
        network.find_path(room)
    least, preferred = network.scratch_bytes()
    step.require_room(least)
    scratch_bytes = min(rounded_up(preferred), room)
    network.set_scratch(0, scratch_bytes)
    network.prepare()
    known: list[int | None] = [None] * len(step.tensors)

    def run(addresses: Sequence[int], strides: Sequence[Strides], alpha: Any, beta: Any, stream: int) -> None:
        assert alpha == 1 and beta in (0, 1)
        for tensor, address in enumerate(addresses[: len(known)]):
            if known[tensor] != address:
                network.set_tensor(tensor, address, own_strides[tensor])
                known[tensor] = address
        network.set_scratch(addresses[-1] if scratch_bytes else 0, scratch_bytes)
        network.contract(bool(beta), stream)

    return FunctionKernel(run, "network", scratch_bytes)
