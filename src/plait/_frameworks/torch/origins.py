"""How a running graph, which passes only tensors and numbers, finds a matrix.

Its *origin* is the handle of a matrix, or the *token* of the call that gave it: a tensor of one byte, whose memory
keeps the call's tape alive and whose address finds it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from plait._errors import InvalidValueError
from plait._frameworks.tape import Tape
from plait._frameworks.torch.saved_matrix import from_values, reading_instead
from plait._matrix.handles import held_by
from plait._matrix.matrix import SparseMatrix, from_view
from plait._runtime.arrays.torch_arrays import NOT_TRACEABLE

Changes: TypeAlias = Sequence[tuple[str, ...]]  # each is a view or `with_values`, with its arguments

# Every operator has these. A replay would skip the Python that follows a matrix's new values and builds its plans.
TAGS = (torch.Tag.cudagraph_unsafe,)


class _TokenMemory(bytearray):
    __slots__ = ("__weakref__", "tape")
    tape: Tape


_tokens = WeakValueDictionary[int, _TokenMemory]()


def token_for(tape: Tape) -> Tensor:
    memory = _TokenMemory(1)
    memory.tape, token = tape, torch.frombuffer(memory, dtype=torch.uint8)
    _tokens[token.data_ptr()] = memory
    return token


def tape_of(token: Tensor) -> Tape:
    if (memory := _tokens.get(token.data_ptr())) is None:
        raise InvalidValueError(
            "a hook has copied what a compiled call of plait saved; leave its tensors where they are"
        )
    return memory.tape


def refuse_export() -> None:
    """An exported graph would name matrices of this process."""
    if torch.compiler.is_exporting():
        raise InvalidValueError(NOT_TRACEABLE)


def matrix_of(handle: Tensor) -> SparseMatrix:
    view, products = held_by(handle)
    view.storage.handles[id(handle)] = handle
    return from_view(view, products)


def has_new_values(changes: Changes) -> bool:
    return any(change[0] == "with_values" for change in changes)


def rebuilt(origin: Tensor, changes: Changes, tensor: Tensor | None) -> SparseMatrix:
    """Gives the matrix that a `TracedMatrix` stands for. Call with gradients off."""
    if origin.dtype is torch.uint8:
        step = tape_of(origin).last
        assert step.pattern
        matrix = from_values(step.pattern, tensor, step.family)
    else:
        matrix = matrix_of(origin)
        if tensor is not None and not has_new_values(changes):
            matrix = reading_instead(matrix, tensor)
    for change, *arguments in changes:
        if change == "with_values":
            matrix = matrix.with_values(tensor, order="source" if arguments == ["source"] else "canonical")
            matrix._any_view.storage.is_result = arguments == ["result"]
        elif change == "times":
            matrix = matrix * (complex(arguments[0]) if "j" in arguments[0] else float(arguments[0]))
        else:
            matrix = matrix._changed(change, *arguments)
    return matrix
