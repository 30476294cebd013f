"""A step of multigrid's cycle, as shared/multigrid.py describes it. A task is a run of nodes."""

from __future__ import annotations

from typing import Any

from plait._backends.shared.multigrid import Kind

_ADD, _RESIDUAL, _SWEEP, _TWO_SWEEPS = map(int, (Kind.ADD, Kind.RESIDUAL, Kind.SWEEP, Kind.TWO_SWEEPS))


def cycle_step(jobs: Any, number: int, thread: int) -> None:
    job = jobs[0]
    x, values, weights, height, width, kind = job.x, job.values, job.weights, job.height, job.width, job.kind
    for node in range(job.tasks[number], job.tasks[number + 1]):
        for part in range(height):
            row, total = node * height + part, 0.0
            for entry in range(job.indptr[node], job.indptr[node + 1]):
                at, column = (entry * height + part) * width, job.indices[entry] * width
                if width == 1:  # the loop below would cost more than its one term
                    total += values[at] * (weights[column] * x[column] if kind == _TWO_SWEEPS else x[column])
                    continue
                for each in range(width):
                    known = weights[column + each] * x[column + each] if kind == _TWO_SWEEPS else x[column + each]
                    total += values[at + each] * known
            if kind == _TWO_SWEEPS:
                left = job.b[row] - job.first_real * total
                job.y[row] = weights[row] * (job.first_real * job.b[row] + job.factor_real * left)
            elif kind == _SWEEP:
                job.y[row] = x[row] + job.factor_real * weights[row] * (job.b[row] - total)
            elif kind == _RESIDUAL:
                job.y[row] = job.b[row] - total
            else:
                job.y[row] = job.y[row] + job.factor_real * total if kind == _ADD else total
