"""How a graph of `torch.compile`, which passes only tensors and numbers, refers to a matrix.

A matrix's *handle* is a tensor with one key, in memory that keeps its view and its plans alive. A bare number would not
do: the compiler would make a graph for each, and a backward pass would not hold its matrix. Its sizes
are the shape of another tensor, its *extents*, since those are the only numbers that can be marked as free to change.
"""

from __future__ import annotations

import sys
from array import array
from itertools import count
from typing import Any
from weakref import WeakValueDictionary, ref

from plait._runtime.hook import is_transforming, pytorch
from plait._runtime.pytorch.private import mark_dynamic


class _Memory(array):  # type: ignore[type-arg]
    __slots__ = ("held",)
    held: Any


class _Waiting(ref):  # type: ignore[type-arg]
    """Unlike a plain reference, it never compares the matrices."""

    __slots__ = ()
    __hash__, __eq__ = object.__hash__, object.__eq__


_by_key, _keys = WeakValueDictionary[int, _Memory](), count()
_waiting: set[ref[Any]] = set()  # a `WeakSet` is four times as slow
_stop_waiting, _are_needed = _waiting.discard, False


def give_handle(matrix: Any) -> None:
    """Sets the matrix's `_handle` and `_extents`, now or at `start_giving`: most programs never compile."""
    if not _are_needed:
        _waiting.add(_Waiting(matrix, _stop_waiting))
        if not _are_needed:  # or another thread has started meanwhile
            return
    if is_transforming():  # the compiler cannot read a handle that `torch.func.grad` has wrapped
        pytorch().suspended(give_handle, matrix)
        return
    torch, key = sys.modules["torch"], next(_keys)
    memory = _by_key[key] = _Memory("q", (key,))
    memory.held = matrix._any_view, matrix._plans
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):
            _set_tensors(torch, matrix, memory)
    else:
        _set_tensors(torch, matrix, memory)


def _set_tensors(torch: Any, matrix: Any, memory: _Memory) -> None:
    view = matrix._any_view
    matrix._handle = handle = torch.frombuffer(memory, dtype=torch.int64)
    matrix._extents = handle.new_empty_strided((0, *view.shape, view.storage.nnz), (0, 0, 0, 0))
    mark_dynamic(matrix._extents, {1, 2, 3})


def start_giving() -> None:
    global _are_needed
    _are_needed = True
    for waiting in _waiting.copy():
        if (matrix := waiting()) is not None:
            give_handle(matrix)
    _waiting.clear()


def held_by(handle: Any) -> Any:
    return _by_key[handle.item()].held
