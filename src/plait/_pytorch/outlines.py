"""The shape, type and device of a result, for the compiler, which knows only those of the operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from plait._runtime.arrays import DType
from plait._runtime.halves import common_dtype
from plait._sparse.dtypes import named_dtype, sampled_dtype
from plait._tensor.expression import wiring_of
from plait._tensor.sparse.request import gives_sparse

UNKNOWN = -1


class Outline(NamedTuple):
    """The numbers may be symbols."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    entries: int | None = None  # of a matrix; it may be UNKNOWN


def outline_of(name: str, subscripts: Any, operands: Sequence[Outline]) -> Outline:
    """Operands that do not fit are left for the call itself to refuse."""
    dense, matrices = ([each for each in operands if (each.entries is None) == kind] for kind in (True, False))
    dtypes, first, last = [named_dtype(each.dtype) for each in operands], operands[0], operands[-1]
    dtype = _in_torch(sampled_dtype(*dtypes) if name == "sampled_multiply" else common_dtype(dtypes))
    entries: int | None = None if dense else UNKNOWN
    if name == "einsum":
        wiring = wiring_of(subscripts, [each.shape for each in operands])
        shape = tuple(wiring.extents[label] for label in wiring.output_axes)
        entries = UNKNOWN if gives_sparse(wiring, [each.entries is not None for each in operands]) else None
    elif name == "multiply":
        shape = (*first.shape[:-1], *last.shape[1:])
    elif name == "sampled_multiply":
        shape, entries = first.shape, first.entries
    else:
        shape = last.shape
    deciding = (dense or matrices) if entries is None else matrices
    return Outline(shape, dtype, max((each.device for each in deciding), key=lambda each: each.type != "cpu"), entries)


def _in_torch(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)
