"""The memory in which the pieces of split rows meet (split_rows.cuh)."""

import numpy as np

from plait._runtime.arrays import Array
from plait._sparse.dense_result.problem import Problem
from plait._sparse.dtypes import sum_dtype


class Scratch:
    def __init__(self, problem: Problem, sums: int, counters: int) -> None:
        self.sums: Array = None
        self.counters: Array = None
        self.nbytes = 0
        if sums:
            with problem.place.working("the first product with a matrix that has long rows") as xp:
                self.sums = xp.empty(sums, sum_dtype(problem.form.y_dtype))
                self.counters = xp.zeros(counters, np.int32)
            self.nbytes = self.sums.nbytes + self.counters.nbytes
