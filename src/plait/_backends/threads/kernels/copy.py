"""Copies one tile between two matrices of any strides, as bits."""

from typing import Any

import numpy as np

from plait._backends.threads.kernels.lanes import load, store, zeros
from plait._backends.threads.kernels.machine import inlined, pointer_to


def copy(jobs: Any, number: int, thread: int) -> None:
    job = jobs[0]
    words = pointer_to(job.source, np.uint32)
    if job.itemsize == 4:
        _tile(job, number, zeros(words, 1))
    elif job.itemsize == 8:
        _tile(job, number, zeros(words, 2))
    else:
        _tile(job, number, zeros(words, 4))


@inlined
def _tile(job: Any, number: int, element: Any) -> None:
    tiles_across = (job.columns - 1) // job.columns_a_task + 1
    top, left = number // tiles_across * job.rows_a_task, number % tiles_across * job.columns_a_task
    for row in range(top, min(top + job.rows_a_task, job.rows)):
        for column in range(left, min(left + job.columns_a_task, job.columns)):
            source = pointer_to(job.source + row * job.source_down + column * job.source_across, np.uint32)
            target = pointer_to(job.target + row * job.target_down + column * job.target_across, np.uint32)
            store(target, load(source, element))
