"""Which steps a call of each public operation takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from plait._core.operation import PUBLIC, Operation
from plait._einsum.operation import Contraction
from plait._errors import OutOfMemoryError
from plait._frameworks.cuts import tape_for_einsum
from plait._frameworks.step import Options
from plait._frameworks.tape import Tape
from plait._frameworks.torch.autograd import TensorStep
from plait._frameworks.torch.transforms import stand_in
from plait._frameworks.torch.wrapped import is_transforming, suspended
from plait._matrix.matrix import SparseMatrix


def operation_for(name: str, subscripts: Any, are_sparse: Sequence[bool], options: Options) -> Operation:
    return Contraction(subscripts) if name == "einsum" else PUBLIC[name].operation_for(are_sparse, options)


def run_tape(
    run: Callable[[Tape, Sequence[Any]], Any],
    name: str,
    subscripts: Any,
    operands: Sequence[Any],
    options: Options,
    wanted: Sequence[bool],
) -> tuple[Tape, Any]:
    """Gives the call's tape and what `run` gives. Intermediates that turn out not to fit in memory are not saved."""
    tape = _tape_for(name, subscripts, operands, options, wanted)
    if len(tape.steps) > 1 and options.get("memory_limit") is None and not options.get("deterministic"):
        with suppress(OutOfMemoryError):
            return tape, run(tape, operands)
        tape = _tape_for(name, subscripts, operands, options, [False] * len(wanted))
    return tape, run(tape, operands)


def _tape_for(name: str, subscripts: Any, operands: Sequence[Any], options: Options, wanted: Sequence[bool]) -> Tape:
    """`wanted` says which operands need a gradient."""
    if name == "einsum" and is_transforming():
        wanted = [own and "memory_limit" not in options for own in wanted]  # vmap's intermediates would exceed it
        return suspended(
            tape_for_einsum, TensorStep, Contraction(subscripts), [*map(stand_in, operands)], options, wanted
        )
    if name == "einsum":
        return tape_for_einsum(TensorStep, Contraction(subscripts), operands, options, wanted)
    operation = operation_for(name, subscripts, [isinstance(each, SparseMatrix) for each in operands], options)
    return Tape([(TensorStep(operation, PUBLIC[name].function, options), range(len(operands)))])
