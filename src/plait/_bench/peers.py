"""Each operation as users of SciPy, CuPy, PyTorch and nvmath write it."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse.linalg

from plait._bench.case import Add, Case, Sddmm, Spsv
from plait._matrix.building.foreign import is_foreign_sparse
from plait._matrix.matrix import SparseMatrix, matrix

# A function that computes the result and returns it, and a word on how.
Prepared: TypeAlias = tuple[Callable[[], Any], str]


def _operator_for(case: Case) -> Callable[..., Any]:
    return operator.add if isinstance(case, Add) else operator.matmul


def with_scipy(case: Case, cleanup: ExitStack) -> Prepared:
    if isinstance(case, Sddmm):
        return partial(_gathered, *case.on_host), "rows gathered by NumPy"
    function = scipy.sparse.linalg.spsolve_triangular if isinstance(case, Spsv) else _operator_for(case)
    return partial(function, *case.on_host), ""


def _gathered(a: Any, u: Any, v: Any) -> Any:
    values = np.einsum("ij,ij->i", np.repeat(u, np.diff(a.indptr), axis=0), v.T[a.indices])
    return scipy.sparse.csr_array((values, a.indices, a.indptr), shape=a.shape)


def with_scipy_sorted(case: Case, cleanup: ExitStack) -> Prepared:
    def run() -> Any:
        product = case.on_host[0] @ case.on_host[1]
        product.sort_indices()
        return product

    return run, "with sort_indices"


def with_cupy(case: Case, cleanup: ExitStack) -> Prepared:
    from cupyx.scipy.sparse.linalg import spsolve_triangular

    operands = [
        matrix(each).to_cupy() if is_foreign_sparse(each) else case.place.xp.asarray(each) for each in case.on_host
    ]
    return partial(spsolve_triangular if isinstance(case, Spsv) else _operator_for(case), *operands), ""


def with_pytorch(case: Case, cleanup: ExitStack) -> Prepared:
    import torch

    with warnings.catch_warnings(action="ignore"):  # "sparse CSR support is in beta"
        operands = [
            each.to_torch() if isinstance(each, SparseMatrix) else torch.from_dlpack(each) for each in case.operands
        ]
    if isinstance(case, Sddmm):
        return partial(torch.sparse.sampled_addmm, *operands, beta=0), ""
    return partial(_operator_for(case), *operands), ""


def with_nvmath(case: Case, cleanup: ExitStack) -> Prepared:
    from nvmath.sparse import Matmul

    a, x = case.operands
    y = case.place.xp.zeros((a.shape[0], *x.shape[1:]), a.dtype)
    product = cleanup.enter_context(Matmul(a.to_cupy(), x, y, beta=0))
    product.plan()
    return product.execute, "planned"
