"""The memory in which the pieces of split rows meet (split_rows.cuh)."""

import numpy as np

from plait._runtime.arrays import Array
from plait._sparse.dense_result.problem import Problem


class Scratch:
    def __init__(self, problem: Problem, slots: int) -> None:
        self.sums: Array = None
        self.counters: Array = None
        self.nbytes = 0
        if slots:
            with problem.place.working("the first product with a matrix that has very long rows") as xp:
                self.sums, self.counters = xp.empty(slots, problem.form.y_dtype), xp.zeros(slots, np.int32)
            self.nbytes = self.sums.nbytes + self.counters.nbytes
