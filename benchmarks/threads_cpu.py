"""The `threads` back end against SciPy, and against Intel's MKL if sparse_dot_mkl is installed.

Target, on 16 cores and the ten generated matrices at size 0.25: for each operation, a geometric mean of at least 4
times SciPy. SciPy has no sampled product, so there the baseline is the `scipy` back end, which gathers with NumPy.

X and U are row-major, and V is column-major. Single calls are timed once they have moved to the threads. MKL is
`dot_product_mkl`, which makes a handle at each call and does not use MKL's analysis.

Usage: threads_cpu.py [SIZE]. With --start, it times how a loop in a new process moves to the threads, with the kernel
cache as it is; an empty PLAIT_CACHE_DIR gives a machine's first run.
"""

import importlib.util
import math
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from tables import print_table, verdict

import plait
from plait._bench.matrices import SUITE
from plait._core.timing import batch_seconds
from plait._runtime.host.thread_limits import thread_count

COLUMNS = 16
BATCH_SECONDS, BATCHES = 0.03, 3
MKL_SPINS_SECONDS = 0.25  # after its last call, which would slow whoever comes next

Contenders = dict[str, Callable[[], object]]


def products(a: plait.SparseMatrix, *columns: int) -> Contenders:
    """Without `columns`, with a vector."""
    source, x = a.to_scipy(), random(a.shape[1], *columns)
    plan, blank = plait.plan(plait.multiply, a, x), partial(np.full, (a.shape[0], *columns), np.nan)
    assert plan.backend == "threads", plan.explain()
    contenders = {
        "SciPy": lambda: source @ x,
        "one call": lambda: a @ x,
        "plan with out": partial(plan, x, out=blank()),
    }
    if importlib.util.find_spec("sparse_dot_mkl"):
        from sparse_dot_mkl import dot_product_mkl

        contenders["MKL"] = partial(dot_product_mkl, source, x)
        contenders["MKL with out"] = partial(dot_product_mkl, source, x, out=blank(), out_scalar=0.0)
    return contenders


def sampling(a: plait.SparseMatrix) -> Contenders:
    u, v = random(a.shape[0], COLUMNS), random(a.shape[1], COLUMNS).T
    plan = plait.plan(plait.sampled_multiply, a, u, v)
    assert plan.backend == "threads", plan.explain()
    return {
        "SciPy": partial(plait.sampled_multiply, a, u, v, backend="scipy"),
        "one call": partial(plait.sampled_multiply, a, u, v),
        "plan with out": partial(plan, u, v, out=plait.matrix(a)),
    }


def random(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).random(shape)


def checked_seconds(contenders: Contenders) -> dict[str, float]:
    """The median of a few batches, after a call whose result is compared with the first contender's."""
    seconds, expected = {}, None
    for name, call in contenders.items():
        found = call()
        found = found.values if isinstance(found, plait.SparseMatrix) else found
        expected = found if expected is None else expected
        if found is not expected and not abs(found - expected).max() <= 1e-12 * abs(expected).max():
            sys.exit(f"{name} gave a wrong result")
        batch = partial(batch_seconds, call, lambda: None)
        calls = math.ceil(BATCH_SECONDS / batch(1))
        seconds[name] = statistics.median(batch(calls) for _ in range(BATCHES))
    time.sleep(MKL_SPINS_SECONDS * ("MKL" in contenders))
    return seconds


def start() -> int:
    """The move is the last call before the loop first runs at over twice the speed of its first calls."""
    a = SUITE["stencil27"](np, 0.25)
    product, times = partial(a.__matmul__, random(a.shape[1])), []
    while len(times) < 4 or times[-1] > min(times[:3]) / 2:
        if sum(times) > 60:
            sys.exit("the loop did not become twice as fast within a minute")
        times.append(batch_seconds(product, int, 1))
    print(f"{a.nnz:,} entries: it moves after {sum(times[:-2]):.2f} s, in a call of {times[-2] * 1e3:,.0f} ms")
    return 0


def main(size: float = 0.25) -> int:
    with ThreadPoolExecutor(thread_count()) as pool:
        matrices = dict(zip(SUITE, pool.map(lambda make: make(np, size), SUITE.values()), strict=True))
    print(f"{thread_count()} threads, size {size}, float64, {COLUMNS} columns. Speed-ups over SciPy.\n")
    means = {}
    for operation, prepare in {"SpMV": products, "SpMM": lambda a: products(a, COLUMNS), "SDDMM": sampling}.items():
        rows, speedups = [], {}
        for name, a in matrices.items():
            seconds = checked_seconds(prepare(a))
            baseline = seconds.pop("SciPy")
            for contender, own in seconds.items():
                speedups.setdefault(contender, []).append(baseline / own)
            rows.append([name, f"{baseline * 1e3:.1f}", *(f"{baseline / own:.1f}" for own in seconds.values())])
        rows.append(["Geometric mean", "", *(f"{statistics.geometric_mean(each):.1f}" for each in speedups.values())])
        print_table([operation, "SciPy, ms", *speedups], rows)
        means[operation] = statistics.geometric_mean(speedups["one call"])
    met = [verdict(f"{operation}, one call", mean, 4) for operation, mean in means.items()]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(start() if "--start" in sys.argv else main(*map(float, sys.argv[1:])))
