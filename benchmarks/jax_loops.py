"""Products in a jitted loop, and a solve with its gradient, against jax.experimental.sparse on the GPU.

JAX's time is that of its fastest route: BCOO as XLA compiles it, or BCOO or BCSR through cuSPARSE. Its matrices are
arguments, since XLA folds large constants for minutes. plait's is closed over, and in a second column an argument.
Each result is checked against JAX's. The exit status is 1 if a target is missed.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import cupy
import jax
import jax.numpy as jnp
from jax.experimental import sparse
from tables import ceiling, print_table, verdict

import plait
from plait._bench.matrices import SUITE
from plait._bench.systems import diffusion

WORKS = {"SpMV, float64": ("float64", ()), "SpMV, float32": ("float32", ()), "SpMM, float32, 32": ("float32", (32,))}
ROUTES = {"BCOO": False, "BCOO by cuSPARSE": True, "BCSR by cuSPARSE": True}
Call = Callable[[], Any]


def copied(array: cupy.ndarray) -> Any:
    """JAX copies it later, on a stream of its own, so it must be complete and stay until then."""
    cupy.cuda.get_current_stream().synchronize()
    return jnp.array(array).block_until_ready()


def in_jax(a: plait.SparseMatrix, route: str) -> Any:
    data, traits = copied(a.values), {"shape": a.shape, "indices_sorted": True, "unique_indices": True}
    if route.startswith("BCSR"):
        return sparse.BCSR((data, copied(a.indices), copied(a.indptr)), **traits)
    return sparse.BCOO((data, copied(cupy.stack([a.row_indices, a.indices], axis=1))), **traits)


def compiled(own: list[tuple[Any, ...]], peers: dict[str, tuple[Any, ...]]) -> tuple[list[Call], dict[str, Call]]:
    """Each is a function and its arguments. XLA compiles them side by side."""
    lowered = []
    for route, (function, *arguments) in [*(("BCOO", each) for each in own), *peers.items()]:
        jax.config.update("jax_bcoo_cusparse_lowering", ROUTES[route])
        lowered.append((jax.jit(partial(function)).lower(*arguments), arguments))  # a new function, for no cache
    with ThreadPoolExecutor() as pool:
        calls = [*pool.map(lambda each: partial(each[0].compile(), *each[1]), lowered)]
    return calls[: len(own)], dict(zip(peers, calls[len(own) :], strict=True))


def seconds(call: Call) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def race(own: list[Call], peers: dict[str, Call], warm_up: int, tolerance: float) -> tuple[list[float], str]:
    """Gives the median of five turns for each of plait's calls and for the fastest peer, and that one's name."""
    route = min(peers, key=lambda name: min(seconds(peers[name]) for _ in range(2)))
    expected = peers[route]()
    for call in own:
        for _ in range(warm_up):
            found = call()
        for mine, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
            mine, theirs = cupy.from_dlpack(mine), cupy.from_dlpack(theirs)
            assert cupy.linalg.norm((mine - theirs).ravel()) <= tolerance * cupy.linalg.norm(theirs.ravel()), route
    turns = [[seconds(call) for call in (*own, peers[route])] for _ in range(5)]
    return [statistics.median(each) for each in zip(*turns, strict=True)], route


def loop(steps: int, a: Any, x: Any) -> Any:
    """Each step depends on the last, though the matrix need not be square."""

    def step(_: Any, state: tuple[Any, Any]) -> tuple[Any, Any]:
        y = a @ state[0]
        return state[0].at[0].add(1e-6 * y[0]), y

    return jax.lax.fori_loop(0, steps, step, (x, jnp.zeros((a.shape[0], *x.shape[1:]), x.dtype)))[1]


def power(steps: int, a: Any, x: Any) -> Any:
    return jax.lax.fori_loop(0, steps, lambda _, y: a @ y, x)


def products(run: Any, steps: int, a: plait.SparseMatrix, columns: tuple[int, ...]) -> tuple[list[float], str]:
    """Gives the microseconds of a step."""
    x = copied(cupy.random.default_rng(0).random((a.shape[1], *columns), a.dtype))
    run, coo = partial(run, steps), in_jax(a, "BCOO")
    peers = {route: (run, coo if "BCOO" in route else in_jax(a, route), x) for route in ROUTES}
    times, route = race(*compiled([(partial(run, a), x), (run, a, x)], peers), max(200 // steps, 2), 1e-3)
    return [1e6 * each / steps for each in times], route


def large(size: float) -> bool:
    rows, gains = [], {work: [] for work in WORKS}
    for name, make in SUITE.items():
        source = make(cupy, size)
        for work, (dtype, columns) in WORKS.items():
            (closed, passed, peer), route = products(loop, 10, source.astype(dtype), columns)
            gains[work].append((peer / closed, peer / passed))
            rows.append([name, work, f"{closed:.0f}", f"{passed:.0f}", f"{peer:.0f}", route, f"{peer / closed:.2f}"])
            jax.clear_caches()
            cupy.get_default_memory_pool().free_all_blocks()
    print_table(["us a step", "Work", "plait", "As an argument", "JAX", "Its route", "Speed-up"], rows)
    met = []
    for work, found in gains.items():
        closed, passed = zip(*found, strict=True)
        met.append(verdict(f"{work}, mean speed-up (lowest {min(closed):.2f})", statistics.geometric_mean(closed), 1.5))
        print(f"  as an argument: {statistics.geometric_mean(passed):.2f} (lowest {min(passed):.2f})")
    return all(met)


def small() -> bool:
    a, met = diffusion(cupy, cupy.ones((15, 15))), []
    a = plait.eye(a.shape[0], device=a.device) - a / 2000  # so that its powers stay in range
    for columns in ((), (4,)):
        (closed, passed, peer), route = products(power, 2000, a, columns)
        print(f"225 rows, x of shape {(225, *columns)}: {passed:.1f} us as an argument, and {peer:.1f} by {route}")
        met.append(ceiling("  us a step", closed, 20))
    return all(met)


def solve(side: int) -> bool:
    """The gradient is that of |x|², in b and in the matrix's values. They differ at each call, as in a fit."""
    a = diffusion(cupy, cupy.ones((side,) * 3))
    values, b = copied(a.values), copied(cupy.random.default_rng(0).random(a.shape[0]))
    is_diagonal = copied(a.row_indices == a.indices)

    def own(values: Any, b: Any) -> Any:
        return (plait.linalg.solve(a.with_values(values), b, rtol=1e-8) ** 2).sum()

    def peer(values: Any, b: Any, matrix: Any) -> Any:
        _, *indices = jax.tree.leaves(matrix)
        matrix = jax.tree.unflatten(jax.tree.structure(matrix), [values, *indices])
        return (jax.scipy.sparse.linalg.cg(lambda x: matrix @ x, b, tol=1e-8)[0] ** 2).sum()

    def changing(call: Any) -> Call:
        shifted = iter([values + 1e-6 * turn * is_diagonal for turn in (0, 1, 0, 2, 3, 4, 5, 6)])
        return lambda: call.func(next(shifted), *call.args[1:])

    peers = {route: (jax.value_and_grad(peer, (0, 1)), values, b, in_jax(a, route)) for route in ROUTES}
    (mine,), theirs = compiled([(jax.value_and_grad(own, (0, 1)), values, b)], peers)
    first = seconds(mine)
    (ours, peers_time), route = race([changing(mine)], {name: changing(each) for name, each in theirs.items()}, 3, 1e-6)
    print(f"Poisson {side}³, a solve and its gradient: {1e3 * ours:.1f} ms, and {1e3 * first:.0f} at the first call")
    return verdict(f"  speed-up over cg on {route}, at {1e3 * peers_time:.0f} ms", peers_time / ours, 5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["small", "solve", "large"])
    parser.add_argument("--size", type=float, default=1.0, help="of the large matrices")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    parts = {"small": small, "solve": partial(solve, 128), "large": partial(large, options.size)}
    sys.exit(not all([parts[name]() for name in options.parts]))  # noqa: C419, since each must run


if __name__ == "__main__":
    main()
