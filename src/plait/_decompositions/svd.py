"""The truncated singular value decomposition of a tensor."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from plait._blocks.sectors import Integers
from plait._decompositions.call import kernel_for, operand_for
from plait._decompositions.truncation import Cut, Limits
from plait._errors import InvalidValueError
from plait._problems.decompositions import Reals, SvdProblem
from plait._runtime.hook import untraced

_POWERS = {None: (0.0, 0.0), "left": (1.0, 0.0), "right": (0.0, 1.0), "both": (0.5, 0.5)}


@untraced
def svd(
    subscripts: str,
    tensor: Any,
    /,
    max_rank: int | None = None,
    cutoff: float = 0,
    absorb: str | None = None,
    label: Callable[[tuple[Any, ...]], Any] | None = None,
) -> tuple[Any, Any, Any, float]:
    """Gives U, S, Vh and the discarded share of the squared singular values, for `subscripts` like "astb->ask,ktb".

    The tensor is a dense array or a `BlockTensor`. Over all sectors together, the fewest values are kept that discard
    at most `cutoff`, and at most `max_rank` of them. Equal values are kept or dropped together. With `absorb` "left",
    "right" or "both", the factors take the values and S is None. `label` takes the tuple of a row's sector keys, in the
    order of U's indices, and gives the new index's key. Without it the connected groups of sectors are numbered.
    """
    limits = Limits.checked(max_rank, cutoff)
    if not isinstance(absorb, str | None) or absorb not in _POWERS:
        raise InvalidValueError(f"absorb={absorb!r} is unknown; choose from 'left', 'right', 'both' and None")
    operand = operand_for("svd", subscripts, tensor, label)
    problem = SvdProblem(operand.place, operand.dtype, operand.rows, operand.columns, _POWERS[absorb])
    values, cut = np.empty(0), Cut(problem.ranks, 0.0, False)

    def keep(found: Reals) -> Integers:
        nonlocal values, cut
        if not found.max() <= np.finfo(problem.dtype).max:
            raise problem.overflow()
        values, cut = found, limits.cut(found, problem.ranks, problem.dtype)
        return cut.counts

    with operand.place.allocating("svd") as xp:
        if len(problem.rows):
            vectors = kernel_for(problem).run(operand.matrices(problem), keep)
        else:
            vectors = xp.empty(0, operand.dtype)
        u, s, vh = operand.factors(problem, vectors, cut.counts, values, absorb is None)
    if cut.splits_multiplet:
        warnings.warn(
            f"svd: more than max_rank={max_rank} of the largest singular values are equal, so rounding chose which to "
            "keep. A larger max_rank keeps them all.",
            RuntimeWarning,
            stacklevel=3,
        )
    return u, s, vh, cut.discarded
