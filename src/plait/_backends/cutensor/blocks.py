"""A step on blocks by cuTENSOR's block-sparse contraction."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from plait._backends.cutensor.library import IDENTITY, Library, open_library
from plait._blocks.sectors import Integers
from plait._core.choice import Candidate, Declined, Offers
from plait._core.kernel import GpuKernel, Strides
from plait._errors import DeviceError, OutOfMemoryError
from plait._problems.block_step import Blocks, BlockStep
from plait._problems.step import rounded_up
from plait._runtime.memory import format_bytes
from plait._runtime.numbers.contraction_types import LIBRARY_CODES, HostScalars

_FIRST_VERSION, _WIDER_VERSION = 20300, 20700  # the latter takes 32 modes, and can repeat its bits
_REPRODUCIBLE = 14


def offers(step: BlockStep) -> Offers[GpuKernel]:
    if len(step.inputs) != 2:
        return [Declined("it contracts only pairs of block tensors")]
    if step.output.dtype.name not in LIBRARY_CODES:
        return [Declined(f"cuTENSOR has no {step.output.dtype}")]
    if any(each.is_conjugate for each in step.inputs):
        return [Declined("it cannot conjugate blocks")]
    if any(sum(label in each.labels for each in step.tensors) != 2 for each in step.tensors for label in each.labels):
        return [Declined("each index must be in exactly two of the three tensors")]
    if not all(each.labels for each in step.tensors):
        return [Declined("it takes no block tensor without axes")]
    if not all(map(_is_row_major, step.tensors)):
        return [Declined("it needs whole, row-major blocks that have elements")]
    return [Candidate("block-sparse", partial(_Contraction, step), unless_asked="it is slower than plait's own kernel")]


def _is_row_major(blocks: Blocks) -> bool:
    spans = np.vstack([blocks.extents * blocks.strides, np.ones(len(blocks.offsets), np.int64)])
    return bool((blocks.strides == spans[1:]).all() and blocks.extents.all())


class _Contraction(GpuKernel):
    description = "block-sparse contraction"

    def __init__(self, step: BlockStep) -> None:
        assert step.place.gpu
        if isinstance(library := open_library(step.place.gpu), str):
            raise DeviceError(library)
        _require_version(library, step)
        self._library, self._adds, self._scalars = library, step.adds, HostScalars(step.output.dtype)
        self._offsets = [each.offsets * each.dtype.itemsize for each in step.tensors]
        sections = _sections(step)
        with library.calling() as api, ExitStack() as cleanup:
            a, b, c = (self._describe(each, sections, cleanup) for each in step.tensors)
            precision = library.precision(self._scalars.is_double)
            operation = api.create_block_sparse_contraction(
                library.handle, *a, IDENTITY, *b, IDENTITY, *c, IDENTITY, *c, precision
            )
            cleanup.callback(api.destroy_operation_descriptor, operation)
            if step.deterministic:
                flag = ctypes.c_int32(1)
                api.operation_descriptor_set_attribute(
                    library.handle, operation, _REPRODUCIBLE, ctypes.addressof(flag), 4
                )
            self._plan, needed = library.plan(operation)
        step.place.gpu.finalize(self, partial(api.destroy_plan, self._plan))
        if needed > step.room:
            raise OutOfMemoryError(
                f"cuTENSOR needs {format_bytes(needed)} of workspace, which the limit does not leave"
            )
        self.scratch_bytes = rounded_up(needed)

    def _describe(self, blocks: Blocks, sections: dict[int, Integers], cleanup: ExitStack) -> tuple[int, list[int]]:
        """Its blocks are column-major, so the labels are listed in reverse."""
        api, labels = self._library.api, [*blocks.labels[::-1]]
        counts = np.array([len(sections[label]) for label in labels], np.uint32)
        extents = np.concatenate([np.zeros(0, np.int64), *(sections[label] for label in labels)])
        coordinates = np.ascontiguousarray(blocks.coordinates[::-1].T, np.int32)
        descriptor = api.create_block_sparse_tensor_descriptor(
            self._library.handle, len(labels), len(blocks.offsets), counts.ctypes.data, extents.ctypes.data,
            coordinates.ctypes.data, 0, LIBRARY_CODES[blocks.dtype.name],
        )  # fmt: skip
        cleanup.callback(api.destroy_block_sparse_tensor_descriptor, descriptor)
        return descriptor, labels

    def run(self, addresses: Sequence[int], strides: Sequence[Strides], alpha: Any, beta: Any, stream: int) -> None:
        scalars, scratch = self._scalars, addresses[3] if self.scratch_bytes else 0
        pointers = [offsets + address for offsets, address in zip(self._offsets, addresses, strict=False)]
        a, b, c = (each.ctypes.data for each in pointers)
        with self._library.calling() as api:
            scalars.set(alpha, 1 if self._adds else beta)
            api.block_sparse_contract(
                self._library.handle, self._plan, scalars.alpha, a, b, scalars.beta, c, c, scratch, self.scratch_bytes,
                stream,
            )  # fmt: skip


def _require_version(library: Library, step: BlockStep) -> None:
    version, modes = library.api.get_version(), max(len(each.labels) for each in step.tensors)
    if version < _FIRST_VERSION:
        raise DeviceError(f"{library.title} has no block-sparse contraction; install 2.3 or later")
    if modes > (32 if version >= _WIDER_VERSION else 8):
        raise DeviceError(f"{library.title} takes no block tensor of {modes} axes")
    if step.deterministic and version < _WIDER_VERSION:
        raise DeviceError(f"the bits of {library.title} may vary from run to run; deterministic=True needs 2.7")


def _sections(step: BlockStep) -> dict[int, Integers]:
    """Gives the extent of each label's sectors. One that no block has counts as 1."""
    rows = [each for tensor in step.tensors for each in zip(*tensor[:3], strict=True)]
    counts = dict.fromkeys((label for label, _, _ in rows), 1)
    for label, coordinates, _ in rows:
        counts[label] = max(counts[label], int(coordinates.max()) + 1)
    sections = {label: np.ones(count, np.int64) for label, count in counts.items()}
    for label, coordinates, extents in rows:
        sections[label][coordinates] = extents
    return sections
