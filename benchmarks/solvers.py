"""plait.linalg against CuPy's solvers on a GPU, or with --cpu against SciPy's. Name parts to run only those.

All is float64, b is random, and each time is the median of whole calls after one that warms up. Every result is checked
by its true residual. The time of an iteration is the difference between a longer and a shorter solve, over that of
their iterations. A new matrix is a copy that has never been multiplied, with the kernels compiled.
"""

import statistics
import sys
import time
from contextlib import suppress
from functools import partial
from itertools import product

import numpy as np
import scipy.sparse.linalg
from tables import ceiling, print_table, verdict

from plait import linalg
from plait._bench.matrices import convection, heisenberg, poisson7

ON_CPU = "--cpu" in sys.argv
if ON_CPU:
    xp, peers, wait = np, scipy.sparse.linalg, lambda: None
else:
    import cupy as xp
    import cupyx.scipy.sparse.linalg as peers

    wait = xp.cuda.runtime.deviceSynchronize
RTOL, MOST_SECONDS = 1e-8, 0.5


def timed(call, before=tuple, warm_up=True):
    """Gives the seconds and the result. `before` makes the arguments of each call, outside its time."""
    times = []
    # A kernel may be compiled only in the second call, when a loop has repaid it.
    while len(times) < (4 if warm_up else 1) or (len(times) < 8 and sum(times[warm_up:]) < MOST_SECONDS):
        arguments = before()
        wait()
        start = time.perf_counter()
        result = call(*arguments)
        wait()
        times.append(time.perf_counter() - start)
    return statistics.median(times[warm_up:]), result


def system(own):
    b = xp.asarray(np.random.default_rng(0).standard_normal(own.shape[0]))
    return own, own.to_scipy() if ON_CPU else own.to_cupy(), b


def poisson(side):
    return system(poisson7(xp, (side / 200) ** 3))


def residual(a, x, b):
    return float(xp.linalg.norm(b - a @ x) / xp.linalg.norm(b))


def compared(name, ours, theirs, target, scale=1e3):
    print(f"{name}: plait {scale * ours:,.1f}, peer {scale * theirs:,.1f} {'ms' if scale == 1e3 else 'us'}")
    return verdict("    peer over plait", theirs / ours, target)


def iterations(name, targets, counts, steps=1, **options):
    met = []
    for side, target in targets.items():
        (own, a, b), times, residuals = poisson(side), [], []
        for solver, matrix, unit in [(linalg, own, 1), (peers, a, steps)]:  # CuPy's maxiter counts no cycles
            run = partial(getattr(solver, name), matrix, b, rtol=1e-30, **options)
            (short, (x, _)), (long, _) = (timed(partial(run, maxiter=count * unit)) for count in counts)
            times.append((long - short) / (counts[1] - counts[0]) / steps)
            residuals.append(residual(a, x, b))
        assert residuals[0] <= 1.01 * residuals[1], residuals
        met.append(compared(f"An iteration of {name}, {side}³", *times, target, 1e6))
    return met


def cg():
    met = iterations("cg", {46: 20, 100: 6, 160: 3}, (50, 200))
    for side, target in {46: 5, 160: 2.5}.items():
        own, a, b = poisson(side)
        ours, (x, info) = timed(lambda new, b=b: linalg.cg(new, b, rtol=RTOL), lambda own=own: [own.copy()])
        theirs, (y, _) = timed(partial(peers.cg, a, b, rtol=RTOL))
        assert not info and residual(a, x, b) <= RTOL and residual(a, y, b) <= 1.01 * RTOL
        met.append(compared(f"cg on a new matrix, {side}³", ours, theirs, target))
    return met


def gmres():
    return iterations("gmres", {46: 4, 160: 1.6}, (2, 7), steps=30, restart=30)


def eigsh():
    met = []
    for name, which, own in [
        ("46³", "LA", poisson7(xp, 0.23**3)),
        ("160³", "LA", poisson7(xp, 0.8**3)),
        ("heisenberg", "SA", heisenberg(xp)),
    ]:
        a, times = own.to_cupy(), []
        for solver, matrix in [(linalg, own), (peers, a)]:
            call = partial(solver.eigsh, matrix, 4, which=which)
            # CuPy's tolerance is absolute, and plait's relative to the eigenvalue, which is near 12 or -10.
            seconds, (values, vectors) = timed(
                partial(call, tol=1e-6 / (12 if solver is linalg else 1)), warm_up=solver is linalg or not met
            )
            worst = float(xp.linalg.norm(a @ vectors - vectors * values, axis=0).max())
            print(f"    {solver.__name__}: {np.round(values.get(), 7)}, with a residual of {worst:.1e}")
            assert solver is peers or worst <= 1e-6
            times.append(seconds)
        met.append(compared(f"eigsh, {name}", *times, 3))
    return met


def ilu():
    def peer(name, a, b, preconditioner, most_seconds, **options):
        """It is given up once it has taken longer than one that has finished."""
        end, m = time.perf_counter() + most_seconds, None
        if preconditioner == "Jacobi":
            inverse = 1 / a.diagonal()
            m = peers.LinearOperator(a.shape, lambda r: inverse * r, dtype=float)
        elif preconditioner == "ILU(0)":
            m = peers.LinearOperator(a.shape, peers.spilu(a, fill_factor=1).solve, dtype=float)

        def watch(value):
            if time.perf_counter() > end:
                raise TimeoutError

        with suppress(TimeoutError):
            return getattr(peers, name)(a, b, rtol=RTOL, M=m, callback=watch, **options)[0]

    def ours(b, ordering, new):
        return linalg.bicgstab(new, b, rtol=RTOL, M=ordering and linalg.ilu0(new, ordering))[0]

    met = []
    for side, dimensions, peclet in [(100, 3, 0.1), (1000, 2, 0.01)]:
        (own, a, b), rows, best = system(convection(xp, 1 / 8, peclet, dimensions)), [], 4.0
        for name, m in product(("bicgstab", "cgs", "gmres"), ("plain", "Jacobi", "ILU(0)")):
            peer(name, a, b, m, 1, maxiter=1)
            seconds, x = timed(partial(peer, name, a, b, m, 1.5 * best), warm_up=False)
            found = np.inf if x is None else residual(a, x, b)
            rows.append([f"CuPy: {name}, {m}", f"{'over ' * (x is None)}{1e3 * seconds:,.0f}", f"{found:.1e}"])
            best = min(best, seconds) if found <= 2 * RTOL else best
        calls = {f"bicgstab, {each or 'plain'}": partial(ours, b, each) for each in ("auto", "natural", None)}
        times = {}
        for name, call in (calls | {"solve": lambda new, b=b: linalg.solve(new, b)}).items():
            times[name], x = timed(call, lambda own=own: [own.copy()], warm_up=not met)
            found = residual(a, x, b)
            assert found <= 1.01 * RTOL
            rows.append([f"plait: {name}", f"{1e3 * times[name]:,.1f}", f"{found:.1e}"])
        print_table([f"Convection on {side}^{dimensions}", "ms", "Residual"], rows)
        met.append(compared("With ILU and its set-up", times["bicgstab, auto"], best, 3))
    return met


def count(solver, *arguments, **options):
    calls = []
    solver(*arguments, callback=lambda value: calls.append(None), **options)
    return len(calls)


def on_cpu():
    met = []
    for side in (12, 46):
        symmetric, general = poisson(side), system(convection(xp, (side / 200) ** 3))
        for name, (own, a, b), options, preconditioner in [
            *[("cg", symmetric, {}, each) for each in (None, linalg.jacobi, linalg.ic0)],
            *[("bicgstab", general, {}, each) for each in (None, linalg.ilu0)],
            *[("gmres", general, {"restart": 30, "callback_type": "pr_norm"}, each) for each in (None, linalg.ilu0)],
        ]:
            options = {**options, "rtol": RTOL, "M": preconditioner and preconditioner(own)}
            calls = partial(getattr(linalg, name), own, b, **options), partial(getattr(peers, name), a, b, **options)
            (ours, (x, _)), (theirs, _) = map(timed, calls)
            assert residual(a, x, b) <= RTOL
            title = f"{name}{f' with {preconditioner.__name__}' if preconditioner else ''}, {side}³"
            met += [compared(title, ours, theirs, 1), ceiling("    iterations", count(calls[0]) / count(calls[1]), 1.1)]
        own, a, b = symmetric
        for name, ours, theirs in [
            (
                "minres",
                partial(linalg.minres, own, b, rtol=0, maxiter=50),
                partial(peers.minres, a, b, rtol=0, maxiter=50),
            ),
            ("lsmr", partial(linalg.lsmr, own, b, maxiter=100), partial(peers.lsmr, a, b, maxiter=100)),
            ("eigsh", partial(linalg.eigsh, own, 4, tol=1e-6), partial(peers.eigsh, a, 4, tol=1e-6)),
            ("expm_multiply", partial(linalg.expm_multiply, -own, b), partial(peers.expm_multiply, -a, b)),
            (
                "expm_multiply of 100 A",
                partial(linalg.expm_multiply, -100 * own, b),
                partial(peers.expm_multiply, -100 * a, b),
            ),
        ]:
            (ours, found), (theirs, expected) = timed(ours), timed(theirs)
            if name != "eigsh":  # ARPACK may miss copies of an eigenvalue
                found, expected = (each[0] if isinstance(each, tuple) else each for each in (found, expected))
                assert np.linalg.norm(found - expected) <= 1e-3 * np.linalg.norm(expected)
            met.append(compared(f"{name}, {side}³", ours, theirs, 1))
    return met


if __name__ == "__main__":
    if not ON_CPU:
        print(xp.cuda.runtime.getDeviceProperties(0)["name"].decode(), f"with CuPy {xp.__version__}\n")
    parts = (
        [on_cpu]
        if ON_CPU
        else [each for each in (cg, gmres, eigsh, ilu) if each.__name__ in (sys.argv[1:] or [each.__name__])]
    )
    met = [each for part in parts for each in part()]
    sys.exit(not all(met))
