"""The QR factorisation of a tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from plait._decompositions.call import kernel_for, operand_for
from plait._problems.decompositions import QrProblem
from plait._runtime.hook import untraced


@untraced
def qr(subscripts: str, tensor: Any, /, label: Callable[[tuple[Any, ...]], Any] | None = None) -> tuple[Any, Any]:
    """Gives Q and R, which contract to the tensor as `subscripts` such as "asb->ask,kb" say.

    The tensor is a dense array or a `BlockTensor`. Q is orthonormal along the new index. R is an upper triangle for
    each connected group of sectors, with a diagonal that is real and not negative. `label` takes the tuple of a row's
    sector keys, in the order of Q's indices, and gives the new index's key. Without it the groups are numbered.
    """
    operand = operand_for("qr", subscripts, tensor, label)
    problem = QrProblem(operand.place, operand.dtype, operand.rows, operand.columns)
    with operand.place.allocating("qr") as xp:
        if len(problem.rows):
            vectors = kernel_for(problem).run(operand.matrices(problem))
        else:
            vectors = xp.empty(0, operand.dtype)
        q, _, r = operand.factors(problem, vectors, problem.ranks, None, False)
    return q, r
