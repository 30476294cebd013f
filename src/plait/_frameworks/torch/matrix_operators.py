"""The operators of a compiled graph that build a matrix or read it. None has a gradient."""

from __future__ import annotations

import ast
from functools import lru_cache
from typing import Any, NoReturn

import torch
from torch import Tensor

from plait._errors import InvalidValueError
from plait._frameworks.torch.origins import TAGS, rebuilt, refuse_export
from plait._matrix.building.foreign import RawMatrix
from plait._matrix.building.ingest import ingest
from plait._matrix.handles import start_giving
from plait._matrix.matrix import wrap

_parsed = lru_cache(1024)(ast.literal_eval)


def _fake_handle() -> Tensor:
    refuse_export()
    return torch.empty(1, dtype=torch.int64, device="cpu")


@torch.library.custom_op("plait::build", mutates_args=(), tags=TAGS)  # type: ignore[untyped-decorator]
def build(spelled: str, first: Tensor, second: Tensor, data: Tensor | None, shape: list[int], unique: Tensor) -> Tensor:
    """Gives the new matrix's handle. `unique`, from `torch.empty`, keeps the compiler from merging equal calls."""
    layout, base, device, dtype = _parsed(spelled)
    start_giving()
    with torch.no_grad():  # it copies, since the compiler may use the tensors' memory again
        return wrap(ingest(RawMatrix(layout, first, second, data, shape, base), device, dtype, copy=True))._handle


@build.register_fake  # type: ignore[untyped-decorator]
def _(*arguments: Any) -> Tensor:
    return _fake_handle()


@build.register_vmap  # type: ignore[untyped-decorator]
def _(*arguments: Any) -> NoReturn:
    raise mapped_indices()


def mapped_indices() -> InvalidValueError:
    return InvalidValueError(
        "under torch.func.vmap all members must have one pattern, but these indices are mapped; pass them "
        "with in_dims=None, or join the graphs in one matrix with plait.block_diag"
    )


@torch.library.custom_op("plait::array", mutates_args=(), tags=TAGS)  # type: ignore[untyped-decorator]
def array(
    name: str, changes: str, origin: Tensor, tensor: Tensor | None, shape: list[int], dtype: torch.dtype,
    device: torch.device,
) -> Tensor:  # fmt: skip
    """Gives a copy of the matrix's array of that name. For "nnz" it gives a tensor of shape (nnz, 0).

    In `shape`, -1 stands for a number of entries that is not known while tracing.
    """
    with torch.no_grad():
        found = getattr(rebuilt(origin, _parsed(changes), tensor), name)
    return torch.empty((found, 0), dtype=dtype, device=device) if name == "nnz" else found


@array.register_fake  # type: ignore[untyped-decorator]
def _(
    name: str, changes: str, origin: Tensor, tensor: Tensor | None, shape: list[int], dtype: torch.dtype,
    device: torch.device,
) -> Tensor:  # fmt: skip
    refuse_export()
    return torch.empty([*map(known_or_new, shape)], dtype=dtype, device=device)


@array.register_vmap  # type: ignore[untyped-decorator]
def _(facts: Any, axes: Any, name: str, changes: str, origin: Tensor, values: Any, *rest: Any) -> tuple[Tensor, None]:
    """Beside a tensor it reads only the pattern, which all members share."""
    return array(name, changes, origin, values.new_empty(values.movedim(axes[3], 0).shape[1:]), *rest), None


def known_or_new(size: int) -> int:
    """Gives the size, or for -1 a symbol that gets its value when the graph runs."""
    return torch.library.get_ctx().new_dynamic_size() if isinstance(size, int) and size < 0 else size
