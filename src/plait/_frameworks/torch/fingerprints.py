"""A module's proof of the pattern that its values belong to. `torch.compile` reads `vouched_for`.

Loading a state is not the only way in for values: `functional_call` swaps a module's tensors, and DDP overwrites them.
Both bring the buffers along, so a buffer holds a hash of the pattern, which is compared whenever it may have changed.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from plait._errors import InvalidValueError
from plait._frameworks.torch.origins import TAGS, matrix_of, refuse_export
from plait._frameworks.torch.saved_matrix import as_tensor, tensor_on
from plait._frameworks.torch.traced_matrix import as_traced, new_traced, origin_of
from plait._frameworks.torch.wrapped import is_wrapper
from plait._matrix.matrix import SparseMatrix
from plait._matrix.pattern import expand
from plait._runtime.places import Place
from plait._runtime.pytorch.private import version_of

_BITS = 64
# Those of SplitMix64, as signed numbers. Checkpoints hold the hash, so it must never change.
_STEP, _ROUNDS = -0x61C8864680B583EB, ((30, -0x40A7B892E31B1A47), (27, -0x6B2FB644ECCEEE15), (31, 1))


def listed_entries(matrix: SparseMatrix) -> tuple[Tensor, Tensor]:
    """Gives the rows and the columns in the order that the matrix was built from, with any duplicates."""
    storage = matrix._any_view.storage
    pattern, assembly, place = storage.pattern, storage.assembly, Place.on(storage.device, tensor_on(storage.device))
    with storage.reading(place, "listing a matrix's entries", pattern_only=True):
        arrays = expand(place, pattern.indptr, pattern.nnz), pattern.indices, assembly.order, assembly.starts
        rows, columns, order, starts = (None if each is None else as_tensor(place, each) for each in arrays)

    def listed(indices: Any) -> Tensor:
        if starts is not None:
            indices = indices.repeat_interleave(starts.diff(), output_size=assembly.count)
        return indices if order is None else torch.empty_like(indices).index_put_((order,), indices)

    return listed(rows), listed(columns)


def fingerprint_of(matrix: SparseMatrix) -> int:
    """Hashes the shape and the listed entries, on the matrix's device."""
    rows, columns = listed_entries(matrix)
    hashes = torch.arange(1, len(rows) + 1, device=rows.device)
    for indices in (rows, columns):
        hashes = _mixed(hashes, indices)
    total = hashes.sum().cpu()
    for extent in matrix.shape[-2:]:
        total = _mixed(total, extent)
    return int(total)


def _mixed(hashes: Tensor, numbers: Tensor | int) -> Tensor:
    hashes.mul_(_STEP).add_(numbers)
    for shift, factor in _ROUNDS:
        hashes.bitwise_xor_((hashes >> shift).bitwise_and_((1 << 64 - shift) - 1)).mul_(factor)
    return hashes


def signs_of(expected: Tensor) -> list[float]:
    """Gives a hash's bits as 1.0 and -1.0, which survive what programs do to buffers: casting and averaging."""
    bits = expected.item()
    return [1.0 if bits >> bit & 1 else -1.0 for bit in range(_BITS)]


def agrees(found: Any, expected: Tensor) -> bool:
    """Says whether `found` has the hash's signs, once or, as under vmap, several times."""
    is_readable = isinstance(found, Tensor) and found.layout is torch.strided and not found.is_meta
    if not is_readable or found.shape[-1:] != (_BITS,) or not found.numel():
        return False
    return bool((abs(np.array(found.tolist()) - signs_of(expected)) < 0.25).all())


def check(found: Tensor, expected: Tensor) -> None:
    """Compares a buffer with the true hash. That waits for a GPU, so the buffer remembers having passed."""
    if is_wrapper(found):
        found = torch.func.debug_unwrap(found)
    state = id(found), found.data_ptr(), version_of(found), expected.item()
    if state[2] is not None and getattr(found, "_plait_passed", None) == state:
        return
    if not found.is_meta and not agrees(found, expected):
        raise InvalidValueError(
            "the values of a plait.nn.Matrix came with the fingerprint of another pattern, as from functional_call or "
            "from another rank of DDP; build each module from the same entries, in the same order"
        )
    found._plait_passed = state


def vouched_for(matrix: SparseMatrix, found: Tensor, expected: Tensor) -> SparseMatrix:
    """Gives a traced matrix that a graph can use only after the check."""
    own = as_traced(matrix)
    handle = torch.ops.plait.checked(origin_of(own), found, expected)
    return new_traced(handle, (), None, own._shape[-2:], own._entries, own._dtype, own._device, "view")


@torch.library.custom_op("plait::checked", mutates_args=(), tags=TAGS)  # type: ignore[untyped-decorator]
def checked(handle: Tensor, found: Tensor, expected: Tensor) -> Tensor:
    check(found, expected)
    return matrix_of(handle)._handle


@checked.register_fake  # type: ignore[untyped-decorator]
def _(handle: Tensor, found: Tensor, expected: Tensor) -> Tensor:
    refuse_export()
    return torch.empty_like(handle)


@checked.register_vmap  # type: ignore[untyped-decorator]
def _(facts: Any, axes: Any, handle: Tensor, found: Tensor, expected: Tensor) -> tuple[Tensor, None]:
    return checked(handle, found.movedim(axes[1], 0), expected), None
