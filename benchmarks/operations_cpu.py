"""Solves, sums and sparse products on the CPU against SciPy's own, on banded, scattered and skewed matrices.

Target: with the `threads` extra, none is slower than SciPy's on one core, as a single call or as a plan. SciPy's sum
drops the entries that cancel and its product is unsorted, so plait does more for the same result.

A single product of small matrices misses the target by a little. With a thousand entries, its Python takes longer than
its kernel; with rows of some tens of scattered entries, sorting them takes what the kernel gains elsewhere.

With `--without-numba` it times every operation on the `scipy` back end instead, which has no target. Other arguments
name the operations to time, such as `add`.
"""

import os
import sys
from functools import partial

import numpy as np
import scipy.sparse
from tables import print_table, verdict

import plait
from plait._bench.case import CASES, Add, Case, Spgemm, Spsm, Spsv
from plait._bench.contenders import SCIPY, Contender
from plait._bench.matrices import social, stencil27
from plait._bench.measure import Pace, measure
from plait._bench.peers import Prepared
from plait._runtime.host.thread_limits import thread_count

COLUMNS = 8
PACE = Pace(warm_up_seconds=0.005, batch_seconds=0.005, rounds=3)
SMALL = 10_000  # entries


def grid(side: int) -> plait.SparseMatrix:
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    source = scipy.sparse.kronsum(line, line, format="csr")
    source.data *= np.random.default_rng(0).uniform(0.5, 1.5, source.nnz)
    return plait.matrix(source)


def scattered(rows: int) -> plait.SparseMatrix:
    rng = np.random.default_rng(0)
    return plait.matrix(
        scipy.sparse.random_array((rows, rows), density=8 / rows, rng=rng, data_sampler=rng.standard_normal)
    )


def matrices(kind: type[Case]) -> dict[str, plait.SparseMatrix]:
    """Gives smaller ones for a product where its terms would be too many."""
    is_product = kind is Spgemm
    return {
        "grid": grid(448),
        "stencil27": stencil27(np, 0.005 if is_product else 0.02),
        "random": scattered(50_000 if is_product else 125_000),
        "social": social(np, 2**-10 if is_product else 2**-7),
        "small grid": grid(14),
        "small random": scattered(1000),
    }


def contender(backend: str, planned: bool, threads: int) -> Contender:
    def prepare(case: Case, cleanup) -> Prepared:
        function, operands = type(case).function, case.operands
        call = partial(function, *operands, backend=backend)
        if backend == "threads":  # once they are loaded, a user's plain call takes them
            call()
            call = case.one_call()
        os.environ["NUMBA_NUM_THREADS"] = count = str(threads)
        if planned:  # with no `out`, as SciPy has none
            plan = cleanup.enter_context(plait.plan(function, *operands, backend=backend))
            call = partial(plan, *(each for each in operands if not isinstance(each, plait.SparseMatrix)))
        if case.matrix.nnz < SMALL:
            return call, ""

        def on_those_threads():
            os.environ["NUMBA_NUM_THREADS"] = count
            return call()

        return on_those_threads, ""

    return Contender(f"{'Plan' if planned else 'One call'}, {threads}", prepare, is_plait=True)


def main() -> int:
    backend, cores = "scipy" if "--without-numba" in sys.argv else "threads", thread_count()
    rows, worst, sources = [], {}, matrices(Add)
    named = [CASES[name] for name in sys.argv[1:] if name != "--without-numba"]
    for kind in named or (CASES.values() if backend == "scipy" else (Spsv, Spsm, Add, Spgemm)):
        for name, source in (matrices(kind) if kind is Spgemm else sources).items():
            is_small = source.nnz < SMALL
            counts = (1, cores) if backend == "threads" and kind in (Add, Spgemm) and not is_small else (1,)
            ours = [contender(backend, planned, count) for count in counts for planned in (False, True)]
            theirs, *results = measure(case := kind(name, source, COLUMNS), [SCIPY, *ours], PACE)
            if failed := [result for result in (theirs, *results) if not result.correct]:
                sys.exit(f"failed or wrong: {failed}")
            speedups = [result.speedup for result in results]
            figures = [*(f"{each:.2f}" for each in speedups), "", ""][:4]
            rows.append([case.operation, name, f"{case.matrix.nnz:,}", f"{theirs.seconds * 1e3:.3g}", *figures])
            for way, speedup in zip(("one call", "plan"), speedups, strict=False):
                label = f"{case.operation}, {'small' if is_small else 'large'}, {way}"
                worst[label] = min(worst.get(label, np.inf), speedup)
    speedups = ["Speed-up of one call", "Of a plan", f"One call on {cores} cores", f"Plan on {cores} cores"]
    print_table(["Operation", "Matrix", "Entries", "SciPy, ms", *speedups], rows)
    met = [verdict(label, speedup, 1) for label, speedup in worst.items() if backend == "threads"]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
