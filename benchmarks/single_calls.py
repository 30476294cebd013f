"""Single calls that build, transpose, add and multiply sparse matrices, against CuPy. Needs a GPU.

Each figure is the median wall time of one call and the wait for its result. A is the 7-point Laplacian on a grid, in
float64, and B has A's rows, each one further down. P is a smoothed aggregation of 3 x 3 x 3 points, and R its
transpose. A foreign matrix is CuPy's, which plait checks at every call and CuPy does not.
"""

import statistics
import sys
from collections.abc import Callable

import cupy
import cupyx.scipy.sparse as sparse
from tables import ceiling, print_table, verdict

import plait
from plait._bench.matrices import poisson7
from plait._core.timing import batch_seconds

SMALL_SIDE, LARGE_SIDE = 30, 160
ROUNDS, SECONDS_A_TURN = 5, 0.015

Call = Callable[[], object]


def laplacian(side: int) -> sparse.csr_matrix:
    return poisson7(cupy, (side / 200) ** 3).to_cupy()


def prolongator(a: sparse.csr_matrix, side: int) -> sparse.csr_matrix:
    node, coarse = cupy.arange(side**3, dtype="int32"), -(-side // 3)
    aggregate = (node // side**2 // 3 * coarse + node // side % side // 3) * coarse + node % side // 3
    arrays = cupy.ones(side**3), aggregate, cupy.arange(side**3 + 1, dtype="int32")
    tentative = sparse.csr_matrix(arrays, shape=(side**3, coarse**3))
    return tentative - (a @ tentative) / 9


def small_cases() -> dict[str, tuple[Call, Call]]:
    a, rng = laplacian(SMALL_SIDE), cupy.random.RandomState(0)
    b, listed, shuffle = sparse.vstack([a[-1:], a[:-1]], format="csr"), a.tocoo(), rng.permutation(a.nnz)
    rows, columns, data = (each[shuffle] for each in (listed.row, listed.col, listed.data))
    own_a, own_b, x = plait.matrix(a), plait.matrix(b), rng.rand(a.shape[1])
    return {
        "A + B": (lambda: own_a + own_b, lambda: a + b),
        "Transposed copy": (lambda: plait.matrix(own_a.T), lambda: a.T.tocsr()),
        "from_coo, shuffled": (
            lambda: plait.SparseMatrix.from_coo(rows, columns, data, a.shape),
            lambda: sparse.coo_matrix((data, (rows, columns)), shape=a.shape).tocsr(),
        ),
        "plait.matrix of a CSR": (lambda: plait.matrix(a), a.copy),
        "Foreign matrix times a vector": (lambda: plait.multiply(a, x), lambda: a @ x),
    }


def large_cases() -> dict[str, tuple[Call, Call]]:
    p = prolongator(a := laplacian(LARGE_SIDE), LARGE_SIDE)
    own_r, own_a, own_p = map(plait.matrix, (r := p.T.tocsr(), a, p))
    return {
        "Transposed copy": (lambda: plait.matrix(own_a.T), lambda: a.T.tocsr()),
        "R @ A @ P": (lambda: own_r @ own_a @ own_p, lambda: r @ a @ p),
        "R @ (A @ P)": (lambda: own_r @ (own_a @ own_p), lambda: r @ (a @ p)),
    }


def check(name: str, found, expected) -> None:
    if isinstance(found, plait.SparseMatrix):
        expected.sum_duplicates()
        if not (cupy.array_equal(found.indptr, expected.indptr) and cupy.array_equal(found.indices, expected.indices)):
            sys.exit(f"{name}: the patterns differ")
        found, expected = found.values, expected.data
    if not abs(found - expected).max() <= 1e-13 * abs(expected).max():
        sys.exit(f"{name}: the values differ")


def microseconds(*calls: Call) -> list[float]:
    """Gives the median of each. They take turns, and the first turn only warms up."""
    wait, times = cupy.cuda.Device().synchronize, [[] for _ in calls]
    for turn in range(ROUNDS + 1):
        for call, own in zip(calls, times, strict=True):
            taken = []
            while sum(taken) < SECONDS_A_TURN:
                taken.append(batch_seconds(call, wait, 1))
            own += taken if turn else []
    return [1e6 * statistics.median(each) for each in times]


def measure(title: str, cases: dict[str, tuple[Call, Call]]) -> dict[str, list[float]]:
    for name, (ours, theirs) in cases.items():
        check(name, ours(), theirs())
    times = {name: microseconds(*calls) for name, calls in cases.items()}
    print_table(
        [title, "plait, us", "CuPy, us"], [[name, *(f"{t:,.0f}" for t in pair)] for name, pair in times.items()]
    )
    return times


def main() -> int:
    print(cupy.cuda.runtime.getDeviceProperties(0)["name"].decode(), end="\n\n")
    small, large = measure("183,600 entries", small_cases()), measure("28.5 million entries", large_cases())

    def over_cupy(size: str, times: dict[str, list[float]], name: str, at_least: float) -> bool:
        return verdict(f"{name}, {size}, over CuPy", times[name][1] / times[name][0], at_least)

    met = [
        *(over_cupy("small", small, name, 1.0) for name in ("A + B", "Transposed copy", "from_coo, shuffled")),
        ceiling("plait.matrix of a CSR, us", small["plait.matrix of a CSR"][0], 120),
        ceiling("Foreign matrix times a vector, us", small["Foreign matrix times a vector"][0], 150),
        over_cupy("large", large, "Transposed copy", 1.0),
        *(over_cupy("large", large, name, 1.3) for name in ("R @ A @ P", "R @ (A @ P)")),
    ]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
