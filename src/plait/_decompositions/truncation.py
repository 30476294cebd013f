"""Decides how many singular values to keep, over all matrices together."""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple

import numpy as np

from plait._blocks.sectors import Integers
from plait._errors import InvalidTypeError, InvalidValueError
from plait._problems.decompositions import Reals
from plait._runtime.arrays import DType

# Values that differ by more than this share are not equal, however near to the rounding they are. Without this, the
# crowded tail of a steep spectrum would be one multiplet.
_WIDEST_MULTIPLET = 0.05


class Cut(NamedTuple):
    counts: Integers  # of the values that each matrix keeps
    discarded: float
    splits_multiplet: bool


class Limits(NamedTuple):
    max_rank: int | None
    cutoff: float

    @classmethod
    def checked(cls, max_rank: Any, cutoff: Any) -> Limits:
        try:
            rank = None if max_rank is None else operator.index(max_rank)
        except TypeError:
            raise InvalidTypeError(f"max_rank={max_rank!r} is not a whole number; pass one, or None") from None
        if rank is not None and rank < 1:
            raise InvalidValueError(f"max_rank={max_rank!r} would keep nothing; pass at least 1, or None")
        if not isinstance(cutoff, int | float | np.integer | np.floating):
            raise InvalidTypeError(f"cutoff={cutoff!r} is not a real number; pass one such as 1e-12, or 0")
        if not 0 <= cutoff <= 1:
            raise InvalidValueError(f"cutoff={cutoff!r} is not a share of the squared singular values, from 0 to 1")
        return cls(rank, float(cutoff))

    def cut(self, values: Reals, ranks: Integers, dtype: DType) -> Cut:
        """Takes the values of matrices that have `ranks` of them, each matrix's in falling order."""
        most = len(values) if self.max_rank is None else self.max_rank
        if not len(values) or (most >= len(values) and not self.cutoff):
            return Cut(ranks, 0.0, False)
        order = np.argsort(-values, kind="stable")
        with np.errstate(under="ignore"):
            falling = values[order] / (values[order[0]] or 1)
            tails = np.append(np.cumsum(falling[::-1] ** 2)[::-1], 0)
            tails /= tails[0] or 1  # the share that each count discards
        # What two computed values of one multiplet may differ by.
        rounding = (16 + 2 * math.sqrt(ranks.max())) * float(np.finfo(dtype).eps)
        count = len(values)
        if self.cutoff:
            count = _after_multiplet(falling, max(int(np.count_nonzero(tails > self.cutoff)), 1), rounding)
        whole = _before_multiplet(falling, most, rounding) if count > most else count
        count = whole or most
        owners = np.arange(len(ranks)).repeat(ranks)[order[:count]]
        return Cut(np.bincount(owners, minlength=len(ranks)), float(tails[count]), not whole)


def _tolerance(falling: Reals, count: int, rounding: float) -> float | None:
    """Gives the width of the multiplet that keeping `count` values would split, if there is one."""
    if count == len(falling) or falling[count] <= rounding:  # noise around zero has no multiplets
        return None
    tolerance = min(rounding, _WIDEST_MULTIPLET * falling[count])
    return tolerance if falling[count - 1] - falling[count] <= tolerance else None


# Both move the cut to the widest gap among the values that are equal to those beside it. Equality is not passed on
# from neighbour to neighbour, so a dense spectrum loses few values, and still no pair in it is split.
def _before_multiplet(falling: Reals, count: int, rounding: float) -> int:
    if (tolerance := _tolerance(falling, count, rounding)) is None:
        return count
    first = int(np.count_nonzero(falling - falling[count] > tolerance))
    return count - int((falling[first - 1 : count] - falling[first : count + 1])[::-1].argmax()) if first else 0


def _after_multiplet(falling: Reals, count: int, rounding: float) -> int:
    if (tolerance := _tolerance(falling, count, rounding)) is None:
        return count
    last = int(np.count_nonzero(falling[count - 1] - falling <= tolerance))
    if last == len(falling):
        return last
    return count + int((falling[count - 1 : last] - falling[count : last + 1]).argmax())
