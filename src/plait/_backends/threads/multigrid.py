"""The steps of multigrid's cycle on all cores."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from plait._backends.shared.multigrid import Step
from plait._backends.threads import operands, pool
from plait._backends.threads.code import why_no_numba
from plait._backends.threads.jobs import Instance, StepJob
from plait._errors import DeviceError
from plait._runtime.host.thread_limits import thread_count

_FEWEST_VALUES, _VALUES_A_TASK = 1 << 20, 1 << 15


def prepared(step: Step) -> Callable[[Any], object] | None:
    """Gives None where SciPy serves. The size decides that, and not what the process has done before."""
    kind, a, x, y, b, weights, factor, first = step
    if a.values.size < _FEWEST_VALUES or thread_count() == 1 or why_no_numba():
        return None
    index, count, values = a.pattern.indices.dtype, a.values.size // _VALUES_A_TASK, operands.plain(a.values)
    shares = np.linspace(0, a.pattern.nnz, count + 1).astype(index)
    cuts = np.append(a.pattern.indptr.searchsorted(shares[:-1]), a.pattern.shape[0])
    types = dict.fromkeys(["x", "y", "b"], y.dtype) | dict.fromkeys(["values", "weights"], values.dtype)
    with suppress(DeviceError):
        function = operands.load(Instance.of("cycle_step", indptr=index, indices=index, **types))
        vectors = x, y, *(0 if each is None else each for each in (b, weights))
        job = StepJob._make(
            (cuts, *operands.plain_csr(a.pattern, index), values, *vectors, *a.block, kind, factor, first)
        )
        return lambda stream: pool.run(function, job, count, thread_count())
    return None
