"""Planned einsum with sparse operands, against the same steps as plans of their own.

It runs on the GPU, or with the argument "cpu" on the host.

The steps are plans of the operations that one would call by hand, each with `out=`, and the plan's results are checked
against theirs. Target: the plan at most 10% slower.

Unless it is a single product with a vector or a sparse matrix, a plan spends a few microseconds of Python to recognise
the call's memory and take its turn in the workspace. It gains by not copying `A.values` and by skipping the steps'
checks.
"""

import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from tables import ceiling, print_table

import plait
from plait._bench.matrices import SUITE
from plait._core.timing import batch_seconds

ON_HOST = sys.argv[1:] == ["cpu"]
if ON_HOST:
    import numpy as xp
else:
    import cupy as xp
    from turns import seconds_in_turns

    seconds_on_gpu = partial(seconds_in_turns, rounds=11)  # the host's speed varies, and sets the small cases' times

SOCIAL = ("social", 1 / 16 if ON_HOST else 1.0)
MATRICES = [SOCIAL, ("mesh", 0.05)] if ON_HOST else [SOCIAL, ("mesh", 1.0), ("mesh", 0.001)]
MOST_FOR_A_SQUARE = 0.002 if ON_HOST else 0.1  # of the mesh; the square of the social graph would not fit

Case = tuple[str, list[Any], Callable[[], Any]]  # subscripts, operands, and the steps called directly


def random(*shape: int) -> Any:
    return xp.random.default_rng(shape).random(shape, "float32")


def dense_step(subscripts: str, *operands: Any) -> tuple[plait.Plan, Any]:
    plan = plait.plan(plait.einsum, subscripts, *operands)
    return plan, xp.asarray(plan(*operands))


def product(a: plait.SparseMatrix, x: Any) -> tuple[plait.Plan, Any]:
    plan = plait.plan(plait.multiply, a, x)
    return plan, plan(x)


def convolution(a: plait.SparseMatrix) -> Case:
    x, w = random(a.shape[1], 64), random(64, 32)
    first, h = dense_step("jk,kl->jl", x, w)
    second, y = product(a, h)
    return "ij,jk,kl->il", [a, x, w], lambda: second(first(x, w, out=h), out=y)


def one_leg(a: plait.SparseMatrix) -> Case:
    t = random(4, a.shape[1], 16)
    plan, y = product(a, t[0])[0], random(4, a.shape[0], 16)
    pairs = [*zip(t, y, strict=True)]
    return "ij,ajb->aib", [a, t], lambda: [plan(x, out=part) for x, part in pairs] and y


def sampled(a: plait.SparseMatrix) -> Case:
    u, v = random(a.shape[0], 64), random(a.shape[1], 64)
    plan, values = plait.plan(plait.sampled_multiply, a, u, v.T), a.values
    c, y = plan(u, v.T), xp.empty_like(values)
    return "ij,ik,jk->ij", [a, u, v], lambda: xp.multiply(plan(u, v.T, out=c).values, values, out=y)


def quadratic_form(a: plait.SparseMatrix) -> Case:
    x = random(a.shape[0])
    first, h = product(a, x)
    second, y = dense_step("i,i->", x, h)
    return "i,ij,j->", [x, a, x], lambda: second(x, first(x, out=h), out=y)


def inner_product(a: plait.SparseMatrix) -> Case:
    b = plait.matrix(a)
    plan, y = dense_step("e,e->", a.values, b.values)
    return "ij,ij->", [a, b], lambda: plan(a.values, b.values, out=y)


def row_sums(a: plait.SparseMatrix) -> Case:
    ones = xp.ones(a.shape[1], "float32")
    plan, y = product(a, ones)
    return "ij->i", [a], lambda: plan(ones, out=y)


def diagonal(a: plait.SparseMatrix) -> Case:
    return "ii->i", [a], a.diagonal


def square(a: plait.SparseMatrix) -> Case:
    plan = plait.plan(plait.multiply, a, a)
    c = plan()
    return "ij,jk->ik", [a, a], lambda: plan(out=c)


def widening(a: plait.SparseMatrix) -> Case:
    x, w = random(a.shape[1], 32), random(32, 64)
    first, h = product(a, x)
    second, y = dense_step("ik,kl->il", h, w)
    return "ij,jk,kl->il", [a, x, w], lambda: second(first(x, out=h), w, out=y)


def normalised(a: plait.SparseMatrix) -> Case:
    d, x = random(a.shape[0]), random(a.shape[1], 64)
    first, scaled = dense_step("j,jk->jk", d, x)
    second, h = product(a, scaled)
    third, y = dense_step("i,ik->ik", d, h)
    return "i,ij,j,jk->ik", [d, a, d, x], lambda: third(d, second(first(d, x, out=scaled), out=h), out=y)


def two_hops(a: plait.SparseMatrix) -> Case:
    x = random(a.shape[1])
    plan, h = product(a, x)
    y = xp.empty_like(h)
    return "ij,jk,k->i", [a, a, x], lambda: plan(plan(x, out=h), out=y)


def matrix(name: str, size: float) -> plait.SparseMatrix:
    return SUITE[name](xp, size).astype("float32")


def cases(name: str, size: float) -> Iterator[Case]:
    a = matrix(name, size)
    for make in (convolution, one_leg, sampled, quadratic_form, inner_product, row_sums, diagonal):
        yield make(a)
    if name == "mesh":
        yield square(matrix(name, min(size, MOST_FOR_A_SQUARE)))


def cases_with_holes() -> Iterator[Case]:
    """Their steps do less than einsum: they let an infinity at an empty row spread."""
    a = matrix(*SOCIAL)
    return (make(a) for make in (widening, normalised, two_hops))


def seconds_on_host(calls: list[Callable[[], Any]]) -> list[float]:
    _, *turns = [[batch_seconds(call, lambda: None, 2) for call in calls] for _ in range(8)]
    return [statistics.median(each) for each in zip(*turns, strict=True)]


def times(name: str, own_cases: Iterator[Case]) -> dict[str, list[float]]:
    """Seconds of the steps, the plan and a single call."""
    found = {}
    for subscripts, operands, directly in own_cases:
        dense = [each for each in operands if not isinstance(each, plait.SparseMatrix)]
        with plait.plan(plait.einsum, subscripts, *operands) as plan:
            out = plan(*dense)
            out = xp.asarray(out) if xp.isscalar(out) else out
            calls = [directly, lambda: plan(*dense, out=out), lambda: plait.einsum(subscripts, *operands)]  # noqa: B023
            found[subscripts] = (seconds_on_host if ON_HOST else seconds_on_gpu)(calls)
            expected, *ours = (getattr(result, "values", result) for result in (call() for call in calls))
            if not all(xp.allclose(each, expected, rtol=1e-3) for each in ours):
                sys.exit(f"{subscripts} is wrong on {name}")
    return found


def print_times(results: dict[str, dict[str, list[float]]]) -> None:
    print_table(
        ["Matrix", "Expression", "The steps", "The plan", "Ratio", "A single call"],
        [
            [
                name,
                f"`{subscripts}`",
                f"{steps * 1e6:,.0f}",
                f"{plan * 1e6:,.0f}",
                f"{plan / steps:.2f}",
                f"{once * 1e6:,.0f}",
            ]
            for name, rows in results.items()
            for subscripts, (steps, plan, once) in rows.items()
        ],
    )


def main() -> bool:
    device = "The CPU" if ON_HOST else xp.cuda.runtime.getDeviceProperties(0)["name"].decode()
    print(f"{device}; microseconds\n")
    results = {f"{name}, size {size:.3g}": times(name, cases(name, size)) for name, size in MATRICES}
    results["social, empty rows"] = times(SOCIAL[0], cases_with_holes())
    print_times(results)
    worst = {name: max(plan / steps for steps, plan, _ in rows.values()) for name, rows in results.items()}
    verdicts = [ceiling(f"The plan over its steps on {name}, at worst", ratio, 1.1) for name, ratio in worst.items()]
    return all(verdicts)


if __name__ == "__main__":
    sys.exit(not main())
