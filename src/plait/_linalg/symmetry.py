"""Tests whether an operator is Hermitian, by its products with random vectors."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from plait._linalg.engine.operator import Operator
from plait._linalg.matrix_operator import MatrixOperator, snapshot
from plait._linalg.setting import Setting
from plait._matrix.matrix import SparseMatrix
from plait._ops.multiply import multiply

_ROUNDINGS = 64  # by which an assembled matrix and its adjoint may differ


def is_hermitian(setting: Setting, operator: Operator) -> bool:
    with setting.working("testing for symmetry"):
        if isinstance(operator, MatrixOperator):
            return has_hermitian_entries(setting, snapshot(operator.matrix, setting.device))
        return _acts_as_hermitian(setting, operator)


def has_hermitian_entries(setting: Setting, a: SparseMatrix) -> bool:
    """Each row is held to its own size, so that large entries elsewhere hide nothing. `a` is a `snapshot`."""
    x, times = setting.noise(0), partial(multiply, deterministic=setting.options.deterministic)
    difference = abs(times(a, x) - times(a.H, x))
    roundings = _ROUNDINGS + math.sqrt(a._view.storage.pattern.longest_row)
    bound = abs(a).sum(axis=1) * (roundings * float(np.finfo(a.dtype).eps))
    return bool((difference <= bound).all())


def _acts_as_hermitian(setting: Setting, operator: Operator) -> bool:
    run = setting.recording()
    x, y = (run.given(setting.noise(seed)) for seed in range(2))
    defect = run.variable()
    with run.section("test"):
        ax, ay = operator(x), operator(y)
        forth, back, squares = y.dot(ax), ay.dot(x), ax.dot(ax)
        defect.set(abs(forth - back) / squares.real.sqrt())
    machine = setting.machine(run)
    machine.run("test")
    return bool(machine[defect] <= math.sqrt(setting.eps))
