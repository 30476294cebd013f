"""A step on blocks as one call of cuBLAS for each product. It suits a few large blocks."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from plait._backends.shared.cublas import (
    ADJOINT,
    DEFAULT_ALGORITHM,
    PLAIN,
    TRANSPOSED,
    Cublas,
    advised_scratch,
    open_cublas,
)
from plait._blocks.sectors import Integers
from plait._core.choice import Candidate, Declined, Offers
from plait._core.kernel import GpuKernel, Strides
from plait._errors import DeviceError
from plait._problems.block_step import BlockStep, Mode
from plait._runtime.numbers.contraction_types import LIBRARY_CODES, HostScalars

_LEAST_FLOPS = 5e8  # of an average product, for which a call is worth timing


class _Matrix(NamedTuple):
    """The fields after the first have an element for each product."""

    operation: int
    offsets: Integers  # in bytes
    leading: Integers
    jumps: Integers  # from batch to batch


def offers(step: BlockStep) -> Offers[GpuKernel]:
    assert step.place.gpu
    if len(step.inputs) != 2:
        return [Declined("the step is no product of matrices")]
    if step.output.dtype.name not in LIBRARY_CODES:
        return [Declined(f"cuBLAS has no products of {step.output.dtype}")]
    if max(map(len, step.spaces[1:])) > 1 or not (found := _as_gemms(step, 0) or _as_gemms(step, 1)):
        return [Declined("the blocks do not lie as matrices that it can read")]
    if (
        step.reach >= 2**31
        and max(each.max(initial=0) for each in (*step.volumes, *(x.leading for x in found[1]))) >= 2**31
    ):
        return [Declined("a matrix would have 2^31 rows or columns")]
    is_small = step.flops < _LEAST_FLOPS * len(step.factors[0])
    return [Candidate("gemms", partial(_build, step, *found), unless_asked="the blocks are too small" * is_small)]


def _as_gemms(step: BlockStep, left: int) -> tuple[int, list[_Matrix]] | None:
    """Reads the blocks as column-major matrices, with the output's rows from the input `left`."""
    spaces, blocks = step.spaces, (*step.factors, step.owners)
    rows, columns = (spaces.columns, spaces.rows) if left else (spaces.rows, spaces.columns)
    high, wide = (each[blocks[2]] for each in (step.volumes[1::-1] if left else step.volumes[:2]))
    sides = [
        (left, rows, spaces.terms, high, step.volumes[3]),
        (1 - left, spaces.terms, columns, step.volumes[3], wide),
    ]
    matrices = []
    for at, down, across, height, width in (*sides, (2, rows, columns, high, wide)):
        tensor = step.tensors[at]
        vertical, horizontal, jumps = (_strides(modes, at, blocks[at]) for modes in (down, across, spaces.batches))
        if not tensor.is_conjugate and ((vertical == 1) | (height <= 1)).all():
            operation, leading = PLAIN, np.maximum(np.where(width > 1, horizontal, height), 1)
        elif at != 2 and ((horizontal == 1) | (width <= 1)).all():
            operation = ADJOINT if tensor.is_conjugate else TRANSPOSED
            leading = np.maximum(np.where(height > 1, vertical, width), 1)
        else:
            return None
        matrices.append(_Matrix(operation, tensor.offsets[blocks[at]] * tensor.dtype.itemsize, leading, jumps))
    return left, matrices


def _strides(modes: Sequence[Mode], tensor: int, blocks: Integers) -> Integers:
    strides = modes[0].strides[tensor] if modes else None
    return np.zeros(len(blocks), np.int64) if strides is None else strides[blocks]


def _build(step: BlockStep, left: int, matrices: Sequence[_Matrix]) -> GpuKernel:
    assert step.place.gpu
    if isinstance(library := open_cublas(step.place.gpu, step.output.dtype), str):
        raise DeviceError(library)
    return _Gemms(library, step, left, matrices)


class _Gemms(GpuKernel):
    def __init__(self, library: Cublas, step: BlockStep, left: int, matrices: Sequence[_Matrix]) -> None:
        assert step.place.gpu
        (rows, columns, batches, terms), owners, dtype = step.volumes, step.owners, step.output.dtype
        sides = (columns, rows) if left else (rows, columns)
        is_first = (np.diff(owners, prepend=-1) != 0) & (not step.adds)
        fields = [
            *(each[owners] for each in (*sides, batches)),
            terms,
            is_first,
            *(x for each in matrices for x in each[1:]),
        ]
        self._products = np.array(fields).T[step.outputs[owners] > 0].tolist()
        self._library, self._left, self._operations = library, left, [each.operation for each in matrices[:2]]
        self._code, self._scalars, self._one = LIBRARY_CODES[dtype.name], HostScalars(dtype), HostScalars(dtype)
        self._one.set(1, 1)
        self._compute = library.compute_type(self._scalars)
        self.scratch_bytes = advised_scratch(step.place.gpu) * (step.room >= advised_scratch(step.place.gpu))
        self.description = "gemm for each product"

    def run(self, addresses: Sequence[int], strides: Sequence[Strides], alpha: Any, beta: Any, stream: int) -> None:
        scratch = (addresses[3], self.scratch_bytes) if self.scratch_bytes else None
        self._library.queue(stream, scratch, self._multiply, addresses, alpha, beta)

    def _multiply(self, addresses: Sequence[int], alpha: Any, beta: Any) -> None:
        api, handle, scalars, code = self._library.api, self._library.handle, self._scalars, self._code
        a, b, c = addresses[self._left], addresses[1 - self._left], addresses[2]
        scalars.set(alpha, beta)
        for rows, columns, batches, terms, is_first, *places in self._products:
            at_a, lead_a, jump_a, at_b, lead_b, jump_b, at_c, lead_c, jump_c = places
            api.gemm_strided_batched_ex(
                handle, *self._operations, rows, columns, terms, scalars.alpha,
                a + at_a, code, lead_a, jump_a, b + at_b, code, lead_b, jump_b,
                (scalars if is_first else self._one).beta,
                c + at_c, code, lead_c, jump_c, batches, self._compute, DEFAULT_ALGORITHM,
            )  # fmt: skip
