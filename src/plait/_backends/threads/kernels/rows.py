"""Cuts the rows into tasks where they are worked on, since a single call has no time to do that in Python."""

from typing import Any

from plait._backends.threads.kernels.machine import inlined


@inlined
def first_row(first: Any, second: Any, rows: int, task: int, tasks: int) -> int:
    """Gives the row at which a task begins, so that all have about as many rows and entries of the two `indptr`s."""
    wanted, low, high = (rows + first[rows] + second[rows]) * task // tasks, 0, rows
    while low < high:
        middle = (low + high) >> 1
        if middle + first[middle] + second[middle] < wanted:
            low = middle + 1
        else:
            high = middle
    return low
