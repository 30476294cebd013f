"""QR on a GPU, by Householder's reflections."""

from __future__ import annotations

import numpy as np

from plait._backends.cusolver import small
from plait._backends.cusolver.library import Library, Solver
from plait._backends.cusolver.scaling import normalize, scale, sizes_of
from plait._kernels import kernel
from plait._problems.decompositions import DecompositionProblem, QrKernel, rows_at
from plait._runtime.arrays import Array
from plait._runtime.cuda.launch import blocks_for, launch


def factorize(solver: Solver, matrix: Array, q: Array | None, r: Array) -> None:
    """Writes the row-major R of a column-major matrix, which it overwrites, and Q if asked. `q` may be `matrix`."""
    (columns, rows), rank, gpu = matrix.shape, min(matrix.shape), solver.gpu
    weights, phases = solver.find_reflectors(matrix), gpu.xp.empty(rank, matrix.dtype)
    taking, giving = kernel("take_triangle", matrix.dtype), kernel("give_phases", matrix.dtype)
    launch(gpu, taking, blocks_for(rank * columns), solver.stream, matrix, rows, columns, r, phases)
    if q is not None:
        solver.form_q(matrix, weights)
        launch(gpu, giving, blocks_for(rows * rank), solver.stream, matrix, rows, rank, phases, q)


class Qr(QrKernel):
    def __init__(self, problem: DecompositionProblem, library: Library) -> None:
        self._problem, self._library = problem, library

    def run(self, matrices: Array) -> Array:
        problem, place = self._problem, self._problem.place
        exponents = normalize(problem, matrices)
        vectors = place.xp.empty(int(problem.left_offsets[-1]), problem.dtype)
        fields = problem.offsets[:-1], problem.rows, problem.columns, problem.left_offsets[:-1], problem.right_offsets
        tasks, is_small = np.array(fields).T, small.suits_qr(problem)

        def factorize_large(solver: Solver, task: list[int]) -> None:
            offset, rows, columns, q_offset, r_offset = task
            factorize(solver, rows_at(matrices, offset, columns, rows), vectors[q_offset:], vectors[r_offset:])

        if is_small.any():
            small.queue_qr(problem, tasks[is_small], matrices, vectors)
        large = sorted(tasks[~is_small].tolist(), key=lambda task: -task[1] * task[2])
        self._library.side_by_side(place, factorize_large, large)
        scale(place, vectors, problem.right_offsets, problem.ranks * problem.columns, np.ones(len(tasks)), exponents)
        may_overflow = exponents.max() >= np.finfo(problem.dtype).maxexp
        if may_overflow and not np.isfinite(sizes_of(place, vectors, problem.left_offsets).fractions).all():
            raise problem.overflow()
        return vectors
