"""Which steps a call of each public operation takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from plait._errors import OutOfMemoryError
from plait._pytorch import contractions
from plait._pytorch.cuts import tape_for_einsum
from plait._pytorch.steps import Multiply, Options, Sample, Solve, Step
from plait._pytorch.tape import Tape
from plait._sparse.matrix import SparseMatrix

STEPS: dict[str, type[Step]] = {
    "multiply": Multiply,
    "triangular_solve": Solve,
    "sampled_multiply": Sample,
    "add": contractions.Sum,
    "einsum": contractions.Contract,
}


def run_tape(
    run: Callable[[Tape, Sequence[Any]], Any],
    name: str,
    subscripts: Any,
    operands: Sequence[Any],
    options: Options,
    wanted: Sequence[bool],
) -> tuple[Tape, Any]:
    """The call's tape, and what `run` gives. Intermediates that the free memory cannot hold after all are not saved."""
    tape = _tape_for(name, subscripts, operands, options, wanted)
    if len(tape.steps) > 1 and options.get("memory_limit") is None and not options.get("deterministic"):
        with suppress(OutOfMemoryError):
            return tape, run(tape, operands)
        tape = _tape_for(name, subscripts, operands, options, [False] * len(wanted))
    return tape, run(tape, operands)


def _tape_for(name: str, subscripts: Any, operands: Sequence[Any], options: Options, wanted: Sequence[bool]) -> Tape:
    """`wanted` says which operands need a gradient."""
    places = range(len(operands))
    if name == "einsum":
        return tape_for_einsum(subscripts, operands, options, wanted)
    if name == "sampled_multiply":  # the matrix's values play no part
        return Tape([(Sample(options, operands[0]), places[1:])])
    is_sparse_product = name == "multiply" and all(isinstance(each, SparseMatrix) for each in operands)
    kind: Any = contractions.SparseProduct if is_sparse_product else STEPS[name]
    return Tape([(kind(options), places)])
