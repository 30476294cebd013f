"""A product of matrices on several GPUs, by cuTENSORMg.

The step's own GPU packs the inputs, sends their blocks out, and scales the result as it unpacks it. So the library
meets no strides, conjugates, scalars or uneven blocks.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from ctypes import byref, c_int32, c_int64, c_void_p
from functools import partial
from typing import Any

from plait._backends.cutensormg.blocks import Blocking, Spread, cut
from plait._backends.cutensormg.library import CONSTANTS
from plait._backends.cutensormg.team import Team, open_team
from plait._backends.shared.contractions.staging import with_copies
from plait._core.choice import Candidate, Declined
from plait._core.kernel import GpuKernel, Strides
from plait._errors import OutOfMemoryError
from plait._problems.step import Offers, Step, rounded_up, volume
from plait._runtime.cuda.bindings import c_array
from plait._runtime.memory import format_bytes
from plait._runtime.numbers.contraction_types import LIBRARY_CODES, HostScalars


def offers(step: Step) -> Offers:
    if not step.devices:
        return [Declined("it runs only when it is named")]
    if not step.has_reuse:
        return [Declined("the step is no product of matrices")]
    if max(map(volume, step.groups)) >= 2**31:
        return [Declined("a matrix would have 2^31 rows or columns")]
    blocking = cut(step)
    if isinstance(team := open_team((*blocking.bytes_on,)), str):
        return [Declined(team)]
    copies = {tensor: spread.places for tensor, spread in enumerate(blocking.tensors)}
    return [Candidate("blocks", partial(with_copies, step, copies, partial(_Product, team, blocking)))]


class _Product(GpuKernel):
    """Each GPU's memory has its blocks, and then the library's workspace. On the step's own, that is the scratch."""

    def __init__(self, team: Team, blocking: Blocking, step: Step) -> None:
        self._team, self._blocking, self._step = team, blocking, step
        self._scalars, self._cleanup = HostScalars(step.dtype), ExitStack()
        self._scalars.set(1, 0)
        self.description = f"blocks of {blocking.description}"
        step.gpu.finalize(self, self._cleanup.close)
        with team.calling():
            a, b, c = map(self._describe, blocking.tensors)
            precision = CONSTANTS["CUTENSOR_COMPUTE_64F" if self._scalars.is_double else "CUTENSOR_COMPUTE_32F"]
            problem = self._create("ContractionDescriptor", *a, *b, *c, *c, precision)
            find = self._create("ContractionFind", CONSTANTS["CUTENSORMG_ALGO_DEFAULT"])
            workspaces, host_bytes = self._workspaces(problem, find)
            self._plan = self._create("ContractionPlan", problem, find, workspaces, host_bytes)
        self._host_workspace = step.gpu.pinned(host_bytes)
        self._cleanup.callback(lambda kept: team.wait(), self._host_workspace)  # before any of this is destroyed
        self.scratch_bytes = self._bytes_on.get(step.gpu, 0)

    def _create(self, what: str, *arguments: Any) -> c_void_p:
        library, made = self._team.library, c_void_p()
        library.call(f"Create{what}", self._team.handle, byref(made), *arguments)
        self._cleanup.callback(library.call, f"Destroy{what}", made)
        return made

    def _describe(self, tensor: Spread) -> tuple[c_void_p, Any]:
        extents = [extent * count for extent, count in zip(tensor.block_extents, tensor.counts, strict=True)]
        descriptor = self._create(
            "TensorDescriptor",
            len(extents), c_array(c_int64, extents), None, c_array(c_int64, tensor.block_extents), None,
            c_array(c_int32, tensor.counts),
            len(tensor.blocks), c_array(c_int32, [block.device for block in tensor.blocks]),
            LIBRARY_CODES[self._step.dtype.name],
        )  # fmt: skip
        return descriptor, c_array(c_int32, tensor.labels)

    def _workspaces(self, problem: c_void_p, find: c_void_p) -> tuple[Any, int]:
        """Gives the bytes of workspace on each GPU, and on the host. Asking for the least gives the same."""
        team, step = self._team, self._step
        sizes, on_host, wish = (c_int64 * len(team.gpus))(), c_int64(), CONSTANTS["CUTENSOR_WORKSPACE_DEFAULT"]
        team.library.call("ContractionGetWorkspace", team.handle, problem, find, wish, sizes, on_host)
        self._bytes_on = {}
        for gpu, size in zip(team.gpus, sizes, strict=True):
            self._bytes_on[gpu] = needed = self._blocking.bytes_on[gpu.index] + rounded_up(size)
            step.require_room(needed)
            if gpu is not step.gpu and needed > (free := gpu.free_bytes()):
                raise OutOfMemoryError(
                    f"it needs {format_bytes(needed)} on cuda:{gpu.index}, which has {format_bytes(free)} free"
                )
        return sizes, on_host.value

    def run(self, addresses: Sequence[int], strides: Sequence[Strides], alpha: Any, beta: Any, stream: int) -> None:
        assert alpha == 1 and beta == 0
        team, home, scalars = self._team, self._step.gpu, self._scalars
        members = {gpu.index: (gpu, own) for gpu, own in zip(team.gpus, team.streams, strict=True)}
        with team.calling() as library, home.beside_captures():
            borrowed = {
                at: gpu.borrow(self._bytes_on[gpu], own) for at, (gpu, own) in members.items() if gpu is not home
            }
            bases = {at: borrowed[at].ptr if at in borrowed else addresses[-1] for at in members}
            blocks = [tensor.blocks for tensor in self._blocking.tensors]
            a, b, c = (c_array(c_void_p, [bases[each.device] + each.offset for each in own]) for own in blocks)
            workspaces = c_array(c_void_p, [bases[at] + self._blocking.bytes_on[at] for at in members])
            team.meet((home, stream))
            try:
                for tensor, targets in enumerate((a, b)):
                    for block, target in zip(blocks[tensor], targets, strict=True):
                        gpu, own = members[block.device]
                        gpu.copy(target, addresses[tensor] + block.start, block.nbytes, own)
                team.meet()
                library.call(
                    "Contraction", team.handle, self._plan, scalars.alpha, a, b, scalars.beta, c, c,
                    workspaces, self._host_workspace.ptr, c_array(c_void_p, team.streams),
                )  # fmt: skip
                team.meet()
                for block, source in zip(blocks[2], c, strict=True):
                    gpu, own = members[block.device]
                    gpu.copy(addresses[2] + block.start, source, block.nbytes, own)
            finally:
                team.meet((home, stream))
