"""A matrix as part of a PyTorch module. Only this module of plait imports PyTorch by itself."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from plait._errors import InvalidValueError
from plait._frameworks.torch import fingerprints
from plait._frameworks.torch.saved_matrix import copy_as_tensor
from plait._frameworks.torch.wrapped import is_wrapper
from plait._matrix.matrix import SparseMatrix, from_view, matrix
from plait._runtime.hook import is_traced, needs_gradient, untraced
from plait._runtime.pytorch.private import ModuleHooks

__all__ = ["Matrix"]


class Matrix(ModuleHooks, torch.nn.Module):  # type: ignore[misc]
    """Holds a matrix in a module, and gives it when called: `self.adjacency() @ x`.

    `weight` is a copy of the matrix's values, as a buffer, or if `trainable` as a parameter. The pattern never changes.
    It is in the `state_dict`, and a state with another one is refused.
    """

    _more_names = ("rows", "columns", "shape")
    weight: Tensor
    fingerprint: Tensor

    def __init__(self, a: Any, *, trainable: bool = False) -> None:
        super().__init__()
        if needs_gradient(a):
            raise InvalidValueError(
                "the matrix's values need a gradient, which the module's copy would not pass on; make the module under "
                "torch.no_grad(), with trainable=True to train the copy"
            )
        if not isinstance(a, SparseMatrix):
            a = matrix(a)
        elif not a._any_view.is_whole or a._any_view.storage.pattern.is_lent:
            a = a.copy()
        values = a.values
        if isinstance(values, Tensor):
            values = values.detach().clone(memory_format=torch.contiguous_format)
        else:
            values = copy_as_tensor(values, "a matrix's values")
        if trainable:
            self.weight = torch.nn.Parameter(values)
        else:
            self.register_buffer("weight", values)
        # A tensor, since the compiler would make a graph for each number.
        self._expected = torch.tensor(fingerprints.fingerprint_of(a), device="cpu")
        self.register_buffer("fingerprint", self._new_fingerprint(values.device, torch.float32))
        self._matrix = a
        self._follow_values()

    def forward(self) -> SparseMatrix:
        if is_traced():
            values = self.weight  # only once, since a parametrisation computes it
            if torch.device(self._matrix.device) == values.device:
                return fingerprints.vouched_for(self._matrix, self.fingerprint, self._expected).with_values(values)
        return self._current()

    @untraced
    def _current(self) -> SparseMatrix:
        fingerprints.check(self.fingerprint, self._expected)
        values, kept = self.weight, self._matrix
        if values is kept._any_view.storage.tensor and _memory_of(values) == self._memory:
            return from_view(kept._any_view, kept._plans, ())  # a new one, since `*=` changes it
        if values.is_meta:
            raise InvalidValueError(
                "this plait.nn.Matrix is on the meta device, and has no values; load a state with assign=True, or "
                "call to_empty first"
            )
        return self._pattern_on(values.device).with_values(values)

    def _pattern_on(self, device: torch.device) -> SparseMatrix:
        return self._matrix if self._matrix.device == str(device) else self._bare_copy(device)

    def _bare_copy(self, device: Any) -> SparseMatrix:
        """Copies the pattern and its order of building, without reading the values, which may have moved."""
        zeros = torch.zeros(self._matrix.nnz, dtype=torch.float16, device=self._matrix.device)
        return matrix(self._matrix.with_values(zeros), device=device)

    def _follow_values(self) -> None:
        """Keeps a matrix that reads the values as they lie now, and with it the products that it will prepare."""
        # Reading `weight` would run a parametrisation, and after pruning it stays behind until the next call.
        name, values = next(
            each for each in chain(self.named_parameters(), self.named_buffers()) if each[0] != "fingerprint"
        )
        self._memory = None
        if not values.is_meta:
            self._matrix = self._pattern_on(values.device)
            is_plain = type(values) in (Tensor, torch.nn.Parameter) and values.is_leaf and not is_wrapper(values)
            if name == "weight" and is_plain:
                self._matrix, self._memory = self._matrix.with_values(values), _memory_of(values)

    def _convert_tensors(self, convert: Callable[[], object]) -> None:
        fingerprints.check(self.fingerprint, self._expected)
        before = self.fingerprint
        convert()
        if self.fingerprint is not before:  # `to_empty` does not keep its value
            self.fingerprint = self._new_fingerprint(self.fingerprint.device, self.fingerprint.dtype)
        self._follow_values()

    def _new_fingerprint(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        return torch.tensor(fingerprints.signs_of(self._expected), dtype=dtype, device=device)

    def _more_state(self) -> dict[str, Tensor]:
        shape = torch.tensor(self._matrix.shape[-2:], device=self._matrix.device)
        return dict(zip(self._more_names, (*fingerprints.listed_entries(self._matrix), shape), strict=True))

    def _load_state(self, state: Mapping[str, Any], load: Callable[[], object]) -> str | None:
        if state and (fault := self._fault_of(state)):
            return fault
        load()
        self._follow_values()
        return None

    def _fault_of(self, state: Mapping[str, Any]) -> str | None:
        if "fingerprint" not in state and not all(name in state for name in self._more_names):
            return (
                "the state does not say which pattern its values belong to; save the module's whole state_dict, or "
                "at least its fingerprint"
            )
        own = {**self._more_state(), "fingerprint": self._expected}
        for name in ("shape", "rows", "columns", "fingerprint"):
            agrees = fingerprints.agrees if name == "fingerprint" else _is_equal
            if name in state and not agrees(state[name], own[name]):
                return (
                    f"the state has another pattern, or lists its entries in another order: `{name}` differs from "
                    f"that of this module ({self.extra_repr()}). To take the state's pattern, make the module from "
                    "SparseMatrix.from_coo(rows, columns, None, shape) with the state's tensors, and load again"
                )
        return None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_matrix": self._bare_copy(None)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._expected = self._expected.cpu()  # whatever `map_location` says
        self._follow_values()

    def extra_repr(self) -> str:
        shape = " x ".join(map(str, self._matrix.shape))
        return f"{shape}, {self._matrix.nnz} entries, trainable={bool([*self.parameters()])}"


def __dir__() -> list[str]:
    return __all__


def _memory_of(values: Tensor) -> tuple[Any, ...]:
    """Assigning to `.data` changes these, and leaves the tensor the same object."""
    return values.data_ptr(), values.dtype, values.shape, values.stride()


def _is_equal(given: Any, own: Tensor) -> bool:
    is_comparable = isinstance(given, Tensor) and given.layout is torch.strided and not given.is_meta
    is_comparable = is_comparable and given.dtype in (torch.int32, torch.int64) and given.shape == own.shape
    return is_comparable and bool((given.to(own.device) == own).all())
