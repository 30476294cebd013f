"""SVD on a GPU. Each matrix takes the first of these methods that suits it, and the next if that one fails.

- `jacobi`: one block for each small matrix.
- `polar`: V and S from the eigenvectors of the polar factor H. U is the Q of A V, for the kept values alone, and that
  R must be S. This checks the result, along with V^H V = I.
- `gesvd`: cuSOLVER's, which is several times slower where products are fast.

cuSOLVER's other drivers are not accurate enough. On an H100, with 2,000 columns in float64 and a steep spectrum,
`gesvdp` leaves a residual of 1e-5, and `gesvdj` one of 7,000 roundings.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from plait._backends.cusolver import polar, small
from plait._backends.cusolver.library import Library, Solver
from plait._backends.cusolver.products import Products, queue_products
from plait._backends.cusolver.qr import factorize
from plait._backends.cusolver.scaling import normalize, scale, sizes_of
from plait._blocks.sectors import Integers, offsets_of
from plait._problems.decompositions import Keep, Reals, SvdKernel, SvdProblem, Tall, numbered
from plait._runtime.arrays import Array

_TALL = 4  # rows over columns, from which the iteration runs on the R of a QR factorisation
_GESVD_SECONDS = 2e-7  # for each element of V. It is twice what an H100 takes, as a guess for slower cards.


def _methods_for_large(problem: SvdProblem, tall: Tall) -> list[str]:
    """Puts `gesvd` first where the iteration's products take longer, as in float64 on a consumer's card."""
    assert problem.place.gpu
    products = 1.5 * len(polar.steps_for(problem.dtype)) * min(tall.long, _TALL * tall.short)
    is_slow = products / problem.place.gpu.products_a_second(problem.dtype) > _GESVD_SECONDS
    return ["gesvd", "polar"] if is_slow else ["polar", "gesvd"]


def _most_error(problem: SvdProblem, tall: Tall) -> float:
    """Gives several times the error that the polar method is seen to leave, for a matrix of norm 1."""
    return (50 + 5 * math.sqrt(tall.long)) * float(np.finfo(problem.dtype).eps)


def _add_to_diagonal(matrix: Array, numbers: Any) -> None:
    diagonal = matrix.reshape(-1)[:: len(matrix) + 1]
    diagonal += numbers


class Svd(SvdKernel):
    def __init__(self, problem: SvdProblem, library: Library) -> None:
        self._problem, self._library = problem, library

    def run(self, matrices: Array, keep: Keep) -> Array:
        problem = self._problem
        exponents = normalize(problem, matrices).repeat(problem.ranks)
        work = _Work(problem, self._library, matrices)
        is_small = small.suits_svd(problem)
        if is_small.any():
            small.queue_svd(problem, is_small, matrices, work.vectors, work.values)
        pending = np.flatnonzero(~is_small).tolist()
        while True:
            values = work.find_values(pending)
            if pending := np.flatnonzero(~np.isfinite(np.add.reduceat(values, problem.value_offsets[:-1]))).tolist():
                continue
            with np.errstate(over="ignore", under="ignore"):
                values = np.ldexp(values, exponents)
            counts = keep(values)
            if not (pending := work.find_long_vectors(counts)):
                break
        work.conjugate_short_vectors(counts)
        self._absorb(work.vectors, values, counts)
        return work.vectors

    def _absorb(self, vectors: Array, values: Reals, counts: Integers) -> None:
        problem = self._problem
        sides = (problem.left_offsets, problem.rows), (problem.right_offsets, problem.columns)
        for power, (offsets, lengths) in zip(problem.powers, sides, strict=True):
            if power:
                owners, numbers = numbered(counts)
                factors, starts = values[problem.value_offsets[owners] + numbers] ** power, offsets[owners]
                scale(problem.place, vectors, starts + numbers * lengths[owners], lengths[owners], factors, 0 * owners)


class _Work:
    """This holds one run's arrays, and what each matrix that is not left to `jacobi` has tried."""

    def __init__(self, problem: SvdProblem, library: Library, matrices: Array) -> None:
        self._problem, self._place, self._library, self._matrices = problem, problem.place, library, matrices
        self.vectors = problem.place.xp.empty(int(problem.left_offsets[-1]), problem.dtype)
        self.values = problem.place.xp.empty(int(problem.value_offsets[-1]), np.finfo(problem.dtype).dtype)
        self._attempts: dict[int, int] = {}
        self._by_polar: dict[int, Tall] = {}  # by its number, each matrix whose latest method that is

    def find_values(self, pending: Sequence[int]) -> Reals:
        """Tries the next method on these matrices, and gives all values. A matrix that has failed has a NaN."""
        problem, chosen = self._problem, dict[str, list[Tall]](polar=[], gesvd=[])
        for number in sorted(pending, key=lambda number: -problem.ranks[number]):
            tall = Tall(*problem.tall[number].tolist())
            methods, attempt = _methods_for_large(problem, tall), self._attempts.get(number, 0)
            if attempt == len(methods):
                raise problem.not_converged(tall, "the polar iteration or gesvd")
            chosen[methods[attempt]].append(tall)
            self._attempts[number] = attempt + 1
            self._by_polar.pop(number, None)
            if methods[attempt] == "polar":
                self._by_polar[number] = tall
        for talls, method in (chosen["polar"], self._try_polar), (chosen["gesvd"], self._try_gesvd):
            for tall, has_converged in zip(talls, method(talls) if talls else (), strict=True):
                if not has_converged:
                    tall.values(self.values)[...] = np.nan
        assert self._place.gpu
        values = self._place.gpu.to_host(self.values).astype(float)
        for tall in self._by_polar.values():
            tall.values(values)[...] = np.maximum(0 - tall.values(values), 0)  # rounding can give a zero either sign
        return values

    def _try_polar(self, talls: Sequence[Tall]) -> list[bool]:
        def diagonalize(solver: Solver, tall: Tall) -> bool:
            return solver.eigh(tall.short_vectors(self.vectors), tall.values(self.values))

        starts, factors = self._shortened(talls), [tall.short_vectors(self.vectors) for tall in talls]

        def find_factors(products: Products) -> None:
            polar.queue_negated_factors(self._place, products, starts, factors)

        queue_products(self._place, self._library.cublas, self._problem.dtype, find_factors)
        return self._library.side_by_side(self._place, diagonalize, talls)

    def _shortened(self, talls: Sequence[Tall]) -> list[Array]:
        """Gives each matrix, or if it is very tall its R, which has the same S and V."""
        triangles = {}
        for tall in talls:
            if tall.long > _TALL * tall.short and tall.long * tall.short**2 > 2**30:
                tall.long_vectors(self.vectors)[...] = tall.columns(self._matrices)
                triangles[tall] = tall.short_vectors(self.vectors)

        def find_triangle(solver: Solver, tall: Tall) -> None:
            factorize(solver, tall.long_vectors(self.vectors), None, triangles[tall])

        self._library.side_by_side(self._place, find_triangle, [*triangles])
        return [triangles[tall].T.copy() if tall in triangles else tall.columns(self._matrices) for tall in talls]

    def _try_gesvd(self, talls: Sequence[Tall]) -> list[bool]:
        def decompose(solver: Solver, task: tuple[Tall, Array, Array]) -> bool:
            tall, copy, vh = task
            return solver.svd(copy, tall.values(self.values), tall.long_vectors(self.vectors), vh)

        empty, dtype = self._place.xp.empty, self._problem.dtype
        tasks = [(tall, tall.columns(self._matrices).copy(), empty((tall.short, tall.short), dtype)) for tall in talls]
        converged = self._library.side_by_side(self._place, decompose, tasks)
        for tall, _, vh in tasks:
            tall.short_vectors(self.vectors)[...] = vh.T
        return converged

    def find_long_vectors(self, counts: Integers) -> list[int]:
        """Finds the kept columns of U where the polar method has left V. Gives the matrices that fail its check."""
        if not (numbers := [number for number in self._by_polar if counts[number]]):
            return []
        place, talls, kept = self._place, [self._by_polar[number] for number in numbers], counts[numbers]
        offsets = offsets_of((kept**2).repeat(2))
        errors, tasks = place.xp.empty(int(offsets[-1]), self._problem.dtype), list[Any]()

        def multiply(products: Products) -> None:
            for tall, count, offset in zip(talls, kept.tolist(), offsets[::2].tolist(), strict=False):
                u, v = tall.long_vectors(self.vectors)[:count], tall.short_vectors(self.vectors)[:count]
                r, overlaps = errors[offset : offset + 2 * count**2].reshape(2, count, count)
                products.multiply(tall.columns(self._matrices), v, u)
                products.multiply(v, v, overlaps, adjoint=True)
                _add_to_diagonal(overlaps, -1)
                tasks.append((u, r, tall.values(self.values)[:count]))

        def orthonormalize(solver: Solver, task: tuple[Array, Array, Array]) -> None:
            u, r, negated_values = task
            factorize(solver, u, u, r)
            _add_to_diagonal(r, negated_values)

        queue_products(place, self._library.cublas, self._problem.dtype, multiply)
        self._library.side_by_side(place, orthonormalize, tasks)
        fractions, exponents, largest = sizes_of(place, errors, offsets)
        # A NaN in V shows in R too.
        worst = zip(numbers, talls, np.maximum(np.ldexp(fractions, exponents)[::2], largest[1::2]), strict=True)
        return [number for number, tall, error in worst if not error <= _most_error(self._problem, tall)]

    def conjugate_short_vectors(self, counts: Integers) -> None:
        for number, tall in self._by_polar.items() if self._problem.dtype.kind == "c" else ():
            v = tall.short_vectors(self.vectors)[: counts[number]]
            self._place.xp.conjugate(v, v)
