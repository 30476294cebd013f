"""`linalg.amg` and `linalg.solve` on a GPU, or with --cpu against PyAMG. Name parts to run only those.

All is float64, and CG runs to 1e-8. Each time is the median of whole calls on a new matrix, with the set-up and with
the kernels compiled. Every result is checked by its true residual. b is random, but ones for Poisson's problem.
"""

import os
import re
import sys
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pyamg
import scipy.sparse as sp
from solvers import ON_CPU, RTOL, compared, residual, timed, xp
from tables import ceiling, print_table, verdict

import plait
from plait import linalg
from plait._bench import systems
from plait._bench.matrices import convection, poisson7

POISSON_MILLISECONDS = {64: 20, 128: 40, 256: 230}
MOST_ITERATIONS = 800


def poisson(side):
    return poisson7(xp, (side / 200) ** 3), {}


def elasticity(side):
    a, modes = systems.elastic_cube(xp, side)
    return a, {"near_nullspace": modes, "block_size": 3}


def hard_problems(side, side_of_elasticity):
    yield f"Jumps of 1e6, {side}³", systems.jumps(xp, side), {}
    yield f"Anisotropy of 1e3 along one axis, {side}³", systems.anisotropic(xp, side), {}
    yield f"Anisotropy of 1e3 along two, {side}³", systems.anisotropic(xp, side, (1, 1e3, 1e3)), {}
    yield f"Elasticity, 3 x {side_of_elasticity}³", *elasticity(side_of_elasticity)


def real_systems():
    for path in (
        sorted(Path(os.environ["PLAIT_WORKLOADS"], "systems").glob("*.npz")) if "PLAIT_WORKLOADS" in os.environ else []
    ):
        yield path.stem, plait.matrix(sp.load_npz(path), device="cpu" if ON_CPU else "cuda"), {}


def random_b(a):
    return xp.asarray(np.random.default_rng(0).standard_normal(a.shape[0]))


def whole_time(a, b, call):
    seconds, x = timed(call, lambda: [a.copy()])
    assert residual(a, x, b) <= 1.01 * RTOL
    return seconds


def cg_with(a, b, make):
    return whole_time(a, b, lambda new: linalg.cg(new, b, rtol=RTOL, M=make(new))[0])


def iterations_of(a, b, m, method="cg", maxiter=MOST_ITERATIONS):
    with plait.plan(linalg.solve, a, b, method=method, preconditioner=m, maxiter=maxiter) as plan:
        plan(b)
        return plan.iterations


def measured(name, a, options, b):
    """Gives the seconds of set-up and solve, the iterations, and whether an update and the memory are within bounds."""
    make = partial(linalg.amg, **options)
    seconds, (set_up, m) = cg_with(a, b, make), timed(make, lambda: [a.copy()])
    update, steps = timed(m.update)[0], iterations_of(a, b, m)
    plain = whole_time(a, b, lambda new: linalg.solve(new, b))
    print(f"{name}: {1e3 * seconds:.1f} ms with a set-up of {1e3 * set_up:.1f} and {steps} iterations")
    print(
        f"    update {1e3 * update:.1f} ms; solve(A, b) {1e3 * plain:.1f} ms; {re.search('Operator.*', m.explain())[0]}"
    )
    memory = m._approximation.nbytes / (a.values.nbytes + a.indices.nbytes + a.indptr.nbytes)
    return (
        seconds,
        steps,
        [ceiling("    update over set-up", update / set_up, 0.4), ceiling("    memory over CSR", memory, 3)],
    )


def poisson_sizes():
    met, times, steps = [], {}, {}
    for side in (64, 119, 128, 138, 256):
        times[side], steps[side], more = measured(f"Poisson, {side}³", *poisson(side), xp.ones(side**3))
        if side in POISSON_MILLISECONDS:
            met += [*more, ceiling("    milliseconds", 1e3 * times[side], POISSON_MILLISECONDS[side])]
    met.append(ceiling("Iterations at 256³ over those at 64³", steps[256] / steps[64], 1.5))
    return met + [
        ceiling(f"Time at {large}³ over {small}³", times[large] / times[small], 15)
        for small, large in [(64, 138), (119, 256)]
    ]


def hard():
    met = []
    for name, a, options in [*hard_problems(100, 70), *islice(hard_problems(200, 0), 3)]:
        seconds, _, more = measured(name, a, options, b := random_b(a))
        jacobi = cg_with(a, b, linalg.jacobi)
        met += [*more, verdict(f"    Jacobi's {1e3 * jacobi:.1f} ms over that", jacobi / seconds, 3)]
    return met


def peer_for(a, options, **more):
    host = a.to_scipy()
    if not options:
        return partial(pyamg.smoothed_aggregation_solver, sp.csr_matrix(host), **more)
    modes = options["near_nullspace"]
    return partial(
        pyamg.smoothed_aggregation_solver,
        sp.bsr_matrix(host, blocksize=(3, 3)),
        modes if ON_CPU else modes.get(),
        **more,
    )


def iterations():
    """PyAMG gets two sweeps of Jacobi, which take it fewer iterations than its own Chebyshev of that degree."""
    met, smoother = [], ("jacobi", {"iterations": 2, "omega": 4 / 3})
    for name, a, options in [("Poisson, 48³", *poisson(48)), *hard_problems(48, 24), *real_systems()]:
        b, is_symmetric = random_b(a), not (a - a.T).values.any()
        method, symmetry = ("cg", "hermitian") if is_symmetric or options else ("gmres", "nonsymmetric")
        ours, theirs = iterations_of(a, b, linalg.amg(a, **options), method), np.inf
        for theta in (0.02, 0):
            peer = peer_for(a, options, presmoother=smoother, postsmoother=smoother, symmetry=symmetry, max_coarse=50)
            m = peer(strength=("symmetric", {"theta": theta})).aspreconditioner()
            limit = min(theirs, MOST_ITERATIONS)  # only the best counts, and a run that fails would take a minute
            with suppress(linalg.ConvergenceError):
                theirs = min(theirs, iterations_of(a.to("cpu"), b if ON_CPU else b.get(), m, method, limit))
        met.append(ceiling(f"{name}: {ours} iterations, over PyAMG's best of {theirs}", ours / theirs, 1.5))
    return met


def automatic():
    rows, flows = (
        [],
        [("Convection, 100³", convection(xp, 1 / 8)), ("Convection, 1000²", convection(xp, 1 / 8, 0.01, 2))],
    )
    for name, a, *_ in [*real_systems(), *flows]:
        with plait.plan(linalg.solve, a, b := random_b(a)) as plan:
            plan(b)
            chosen = plan.explain().splitlines()[1].removeprefix("Chosen: ").split(", because")[0]
            times = whole_time(a, b, partial(lambda b, new: linalg.solve(new, b), b)), timed(partial(plan, b))[0]
        rows.append([name, *(f"{1e3 * each:,.1f}" for each in times), chosen])
    print_table(["solve(A, b)", "ms", "Planned", "The plan's choice"], rows)
    return []


def on_cpu():
    """PyAMG has its own defaults, whose Gauss-Seidel is its quickest smoother."""
    met = []
    for name, a, options in [("Poisson, 100³", *poisson(100)), ("Elasticity, 3 x 40³", *elasticity(40))]:
        b, peer = random_b(a), peer_for(a, options)
        plait.plan(plait.multiply, a, b)  # it compiles the kernel that single calls only load
        theirs, x = timed(lambda b=b, peer=peer: peer().solve(b, tol=RTOL, accel="cg"), warm_up=False)
        assert residual(a, x, b) <= 2 * RTOL
        met.append(compared(name, cg_with(a, b, partial(linalg.amg, **options)), theirs, 5))
    return met


if __name__ == "__main__":
    if not ON_CPU:
        print(xp.cuda.runtime.getDeviceProperties(0)["name"].decode(), f"with CuPy {xp.__version__}\n")
    parts = {each.__name__: each for each in (poisson_sizes, hard, iterations, automatic, on_cpu)}
    usual = ["on_cpu"] if ON_CPU else [*parts][:-1]
    met = [each for name in [name for name in sys.argv if name in parts] or usual for each in parts[name]()]
    sys.exit(not all(met))
