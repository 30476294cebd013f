"""Indexing, stacking, kron, reductions and row scaling, against CuPy on a GPU, or with --cpu against SciPy.

Each figure is the median wall time of one call and the wait for its result. A is the 7-point Laplacian on a grid, in
float64. Where the peer has several ways, its figure is the fastest one's. Its results may have unsorted rows.
"""

import statistics
import sys
from collections.abc import Callable

import numpy as np
import scipy.sparse
from tables import ceiling, print_table, verdict

import plait
from plait._bench.matrices import poisson7
from plait._core.timing import batch_seconds

ROUNDS, SECONDS_A_TURN = 4, 0.01

Call = Callable[[], object]


def cases(xp, sparse, side: int) -> dict[str, tuple[Call, ...]]:
    """Gives plait's call of each, and then the peer's."""
    own = poisson7(xp, (side / 200) ** 3)
    a, n, rng = own.to_scipy() if xp is np else own.to_cupy(), own.shape[0], np.random.default_rng(0)
    shuffled, d = rng.permutation(n)[: n // 2], xp.asarray(rng.random(n))
    shuffled, ordered, mask = map(xp.asarray, (shuffled, np.sort(shuffled), rng.random(n) < 0.9))
    small = type(a)(scipy.sparse.csr_matrix([[2.0, 1], [0, 3]]))
    own_small, half, ones = plait.matrix(small), slice(n // 4, 3 * n // 4), xp.ones(n)

    def both(work: Callable) -> tuple[Call, Call]:
        return lambda: work(own), lambda: work(a)

    return {
        "A[i:j]": both(lambda m: m[half]),
        "A[::2]": both(lambda m: m[::2]),
        "A[rows], shuffled": both(lambda m: m[shuffled]),
        "A[mask]": both(lambda m: m[mask]),
        "A[:, i:j]": both(lambda m: m[:, half]),
        "A[:, columns], in order": both(lambda m: m[:, ordered]),
        "A[:, columns], shuffled": both(lambda m: m[:, shuffled]),
        "A[free][:, free]": both(lambda m: m[ordered][:, ordered]),
        "vstack": (lambda: plait.vstack([own, own]), lambda: sparse.vstack([a, a], format="csr")),
        "hstack": (lambda: plait.hstack([own, own]), lambda: sparse.hstack([a, a], format="csr")),
        "block": (
            lambda: plait.block([[own, own], [own, None]]),
            lambda: sparse.bmat([[a, a], [a, None]], format="csr"),
        ),
        "kron with 2 x 2": (lambda: plait.kron(own, own_small), lambda: sparse.kron(a, small, format="csr")),
        "sum()": (*both(lambda m: m.sum()), lambda: a.data.sum()),
        "sum(axis=1)": (*both(lambda m: m.sum(axis=1)), *[lambda: a @ ones] * (xp is not np)),
        "sum(axis=0)": both(lambda m: m.sum(axis=0)),
        "max(axis=1)": both(lambda m: m.max(axis=1)),
        "max(axis=0)": both(lambda m: m.max(axis=0)),
        "Row scaling": (*both(lambda m: m.multiply(d[:, None])), lambda: sparse.diags(d, format="csr") @ a),
    }


def check(name: str, found, expected) -> None:
    if isinstance(found, plait.SparseMatrix):
        expected = plait.matrix(expected)
        if not ((found.indptr == expected.indptr).all() and (found.indices == expected.indices).all()):
            sys.exit(f"{name}: the patterns differ")
        found, expected = found.values, expected.values
    expected = expected.toarray() if hasattr(expected, "toarray") else expected
    if not abs(found.ravel() - expected.ravel()).max() <= 1e-13 * abs(expected).max():
        sys.exit(f"{name}: the values differ")


def measure(xp, sparse, side: int) -> dict[str, tuple[float, float]]:
    """Gives plait's microseconds and the peer's. They take turns."""
    wait, found = int if xp is np else xp.cuda.Device().synchronize, {}
    for name, calls in cases(xp, sparse, side).items():
        ours, *theirs = (call() for call in calls)
        for each in theirs:
            check(name, ours, each)
        del ours, theirs, each
        times = [[] for _ in calls]
        for _ in range(ROUNDS):
            for call, own in zip(calls, times, strict=True):
                taken = []
                while sum(taken) < SECONDS_A_TURN:
                    taken.append(batch_seconds(call, wait, 1))
                own += taken
        ours, *theirs = (1e6 * statistics.median(each) for each in times)
        found[name] = ours, min(theirs)
    rows = [[name, f"{ours:,.0f}", f"{theirs:,.0f}", f"{theirs / ours:.2f}"] for name, (ours, theirs) in found.items()]
    print_table([f"Poisson {side}³", "plait, us", "Peer, us", "Peer over plait"], rows)
    return found


def growth(smaller: dict, larger: dict) -> bool:
    name = max(larger, key=lambda name: larger[name][0] / smaller[name][0])
    return ceiling(f"Ten times the entries, the worst ({name})", larger[name][0] / smaller[name][0], 12)


def on_cpu() -> list[bool]:
    million, larger = (measure(np, scipy.sparse, side) for side in (53, 114))
    met = [ceiling(f"{name}, over SciPy's time", ours / theirs, 1.3) for name, (ours, theirs) in million.items()]
    return [*met, growth(million, larger)]


def on_gpu() -> list[bool]:
    import cupy
    import cupyx.scipy.sparse

    print(cupy.cuda.runtime.getDeviceProperties(0)["name"].decode(), end="\n\n")
    times, met = {side: measure(cupy, cupyx.scipy.sparse, side) for side in (30, 75, 160)}, []
    for side in (30, 160):
        ratios = {name: theirs / ours for name, (ours, theirs) in times[side].items()}
        met.append(verdict(f"{side}³, the lowest ({min(ratios, key=ratios.get)})", min(ratios.values()), 1.0))
        met.append(verdict(f"{side}³, the geometric mean", statistics.geometric_mean(ratios.values()), 2.0))
    return [*met, growth(times[75], times[160])]


if __name__ == "__main__":
    sys.exit(not all(on_cpu() if "--cpu" in sys.argv else on_gpu()))
