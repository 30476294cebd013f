"""Planned einsum with sparse operands, against the same steps as plans of their own. Needs a GPU."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import cupy
from tables import ceiling, print_table
from turns import seconds_in_turns

import plait
from plait._bench.matrices import SUITE

LARGE = [("social", 1.0), ("mesh", 1.0)]
SMALL = ("mesh", 0.001)
MOST_FOR_A_SQUARE = 0.1  # of the mesh; the square of the social graph would not fit

Case = tuple[str, list[Any], Callable[[], Any]]  # subscripts, operands, and the steps called directly


def random(*shape: int) -> Any:
    return cupy.random.default_rng(shape).random(shape, "float32")


def dense_step(subscripts: str, *operands: Any) -> tuple[plait.Plan, Any]:
    plan = plait.plan(plait.einsum, subscripts, *operands)
    return plan, plan(*operands)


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
    c, y = plan(u, v.T), cupy.empty_like(values)
    return "ij,ik,jk->ij", [a, u, v], lambda: cupy.multiply(plan(u, v.T, out=c).values, values, out=y)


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
    ones = cupy.ones(a.shape[1], "float32")
    plan, y = product(a, ones)
    return "ij->i", [a], lambda: plan(ones, out=y)


def diagonal(a: plait.SparseMatrix) -> Case:
    return "ii->i", [a], a.diagonal


def square(a: plait.SparseMatrix) -> Case:
    plan = plait.plan(plait.multiply, a, a)
    c = plan()
    return "ij,jk->ik", [a, a], lambda: plan(out=c)


def cases(name: str, size: float) -> Iterator[Case]:
    a = SUITE[name](cupy, size).astype("float32")
    for make in (convolution, one_leg, sampled, quadratic_form, inner_product, row_sums, diagonal):
        yield make(a)
    if name == "mesh":
        yield square(SUITE[name](cupy, min(size, MOST_FOR_A_SQUARE)).astype("float32"))


def times(name: str, size: float) -> dict[str, list[float]]:
    """Seconds of the steps, the plan and a single call."""
    found = {}
    for subscripts, operands, directly in cases(name, size):
        dense = [each for each in operands if not isinstance(each, plait.SparseMatrix)]
        with plait.plan(plait.einsum, subscripts, *operands) as plan:
            out = plan(*dense)
            calls = [directly, lambda: plan(*dense, out=out), lambda: plait.einsum(subscripts, *operands)]  # noqa: B023
            found[subscripts] = seconds_in_turns(calls)
            expected, *ours = (getattr(result, "values", result) for result in (call() for call in calls))
            if not all(cupy.allclose(each, expected, rtol=1e-3) for each in ours):
                sys.exit(f"{subscripts} is wrong on {name}")
    return found


def main() -> bool:
    results = {f"{name}, size {size:g}": times(name, size) for name, size in [*LARGE, SMALL]}
    print(f"{cupy.cuda.runtime.getDeviceProperties(0)['name'].decode()}; microseconds\n")
    print_table(
        ["Matrix", "Expression", "The steps", "The plan", "Ratio", "A single call"],
        [
            [
                matrix,
                f"`{subscripts}`",
                f"{steps * 1e6:,.0f}",
                f"{plan * 1e6:,.0f}",
                f"{plan / steps:.2f}",
                f"{once * 1e6:,.0f}",
            ]
            for matrix, rows in results.items()
            for subscripts, (steps, plan, once) in rows.items()
        ],
    )
    worst = {matrix: max(plan / steps for steps, plan, _ in rows.values()) for matrix, rows in results.items()}
    verdicts = [
        ceiling(f"The plan over its steps on {matrix}, at worst", ratio, 1.1) for matrix, ratio in worst.items()
    ]
    return all(verdicts)


if __name__ == "__main__":
    sys.exit(not main())
