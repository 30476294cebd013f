"""Conjugate gradients with a symmetric Gauss-Seidel preconditioner, on a Poisson problem.

Every scalar stays in an array, so on a GPU nothing waits, and a batch of iterations replays as one CUDA graph.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import scipy.sparse

import plait

BATCH = 10  # iterations between looks at the residual


def poisson(side: int) -> Any:
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return scipy.sparse.kronsum(line, line, format="csr")


def array_module(a: plait.SparseMatrix) -> Any:
    if a.device == "cpu":
        return np
    import cupy

    return cupy


def gauss_seidel(a: plait.SparseMatrix, like: Any, plans: ExitStack) -> Callable[[Any], Any]:
    """Applies the inverse of (D + L) D^-1 (D + U)."""
    forward, backward = (
        plans.enter_context(plait.plan(plait.triangular_solve, a.triangle(side), like)) for side in ("lower", "upper")
    )
    diagonal, between, z = a.diagonal(), like.copy(), like.copy()

    def apply(r: Any) -> Any:
        forward(r, out=between)
        between[...] *= diagonal
        return backward(between, out=z)

    return apply


def captured(work: Callable[[], None], cleanup: ExitStack) -> Callable[[], None]:
    """Runs `work` once, and gives a function that replays it."""
    import cupy

    # The graph keeps the addresses of CuPy's temporaries, so they come from a pool that nothing else uses.
    pool, stream = cupy.cuda.MemoryPool(), cupy.cuda.Stream()
    cleanup.callback(pool.free_all_blocks)
    stream.wait_event(cupy.cuda.get_current_stream().record())
    with stream, cupy.cuda.using_allocator(pool.malloc):
        work()
        stream.synchronize()
        stream.begin_capture()
        work()
        return stream.end_capture().launch


def conjugate_gradient(
    a: plait.SparseMatrix,
    b: Any,
    *,
    preconditioned: bool = True,
    tolerance: float = 1e-8,
    most_iterations: int = 10_000,
) -> tuple[Any, int]:
    """Solves a x = b for a real, symmetric, positive definite a. Gives x and the number of iterations, which is
    `most_iterations` or more if the tolerance was not reached.
    """
    xp, tiny = array_module(a), np.finfo(b.dtype).tiny  # a batch may go on after the residual is exactly 0
    with ExitStack() as cleanup:
        product = cleanup.enter_context(plait.plan(plait.multiply, a, b, tune=False))
        precondition = gauss_seidel(a, b, cleanup) if preconditioned else lambda r: r
        x, r, q = xp.zeros_like(b), b.copy(), xp.empty_like(b)
        p = precondition(r).copy()
        rho = xp.array((r * p).sum())

        def iterate() -> None:
            for _ in range(BATCH):
                product(p, out=q)
                step = rho / ((p * q).sum() + tiny)
                x[...] += step * p
                r[...] -= step * q
                z = precondition(r)
                new_rho = (r * z).sum()
                xp.add(z, new_rho / (rho + tiny) * p, out=p)
                rho[...] = new_rho

        run_batch, iterations = (iterate, 0) if xp is np else (captured(iterate, cleanup), BATCH)
        enough = tolerance * math.sqrt((b * b).sum())
        while iterations < most_iterations and math.sqrt((r * r).sum()) > enough:
            run_batch()
            iterations += BATCH
        return x, iterations


if __name__ == "__main__":
    A = plait.matrix(poisson(100), device="auto")
    b = array_module(A).ones(A.shape[0])
    for preconditioned in (False, True):
        x, iterations = conjugate_gradient(A, b, preconditioned=preconditioned)
        residual = float(abs(A @ x - b).max())
        print(f"{A.device}, preconditioned={preconditioned}: {iterations} iterations, largest residual {residual:.1e}")
