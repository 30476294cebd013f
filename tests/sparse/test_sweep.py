"""oneMath's sweep: every type, format and transposition, and within each cell one change at a time.

What it leaves out is here too: no entries, zero dimensions, duplicates, NaN in y, unaligned pointers, long rows and
large sizes. Its variations of algorithm are the candidates, which `test_every_candidate` runs one by one.
"""

import math
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pytest
import scipy.sparse

import plait
from plait._backends.for_matrices import SPARSE_BACKENDS
from plait._core.choice import Candidate
from plait._matrix.building import ingest
from plait._problems.dense_results import MultiplyProblem
from plait._runtime.numbers import sparse_types as dtypes
from tests.helpers import (
    DTYPES,
    EVERY_VIEW,
    LAYOUTS,
    assert_product,
    assert_solution,
    assert_sparse,
    random_sparse,
    random_values,
    solvable,
    viewed,
)

OPERATIONS = ["plain", "T", "H"]
cells = pytest.mark.parametrize(
    ("dtype", "format", "operation"),
    [
        pytest.param(dtype, format, operation, marks=[pytest.mark.slow] * (format == "coo"))
        for dtype in DTYPES
        for format in ("csr", "coo")
        for operation in OPERATIONS
    ],
)


@dataclass(frozen=True)
class Case:
    shape: tuple = (4, 6)
    density: float = 0.8
    width: int = 0  # 0: a vector
    view: str = "plain"
    base: int = 0
    wide_indices: bool = False
    shuffled: bool = False
    duplicated: bool = False
    new_values: bool = False
    alpha: complex = 1
    beta: complex = 0
    scalars_in_arrays: bool = False
    x_operation: str = "plain"
    layouts: tuple = ("column-major", "column-major")
    offset: int = 0


FOR_ALL = [
    {},
    {"new_values": True},
    {"scalars_in_arrays": True, "alpha": 3},
    {"base": 1},
    {"alpha": -2.5},
    {"wide_indices": True},
    {"shuffled": True},
    {"duplicated": True},
    {"offset": 1},
]
FOR_PRODUCTS = [
    *FOR_ALL,
    {"beta": 0.5},
    {"beta": 2, "scalars_in_arrays": True},
    {"alpha": 0, "beta": 3},
    {"alpha": 0, "beta": 0},
    {"wide_indices": True, "shape": (27, 13)},
    {"density": 0, "beta": 2},
    {"shape": (0, 3)},
    {"shape": (3, 0)},
    {"shape": (3, 6000)},
    {"shape": (1500, 1200), "density": 0.02},
    *({"shape": (6, 6), "view": view} for view in EVERY_VIEW if view.split()[-1] in ("lower", "upper")),
]


def source_for(rng, dtype, case):
    """Draws only the stored entries. `random_sparse` would draw millions of values for the large case."""
    size = math.prod(case.shape)
    places = rng.choice(size, rng.binomial(size, case.density), replace=False)
    entries = random_values(rng, len(places), dtype), np.unravel_index(places, case.shape)
    return scipy.sparse.csr_array(entries, shape=case.shape)


def take_in(target, rng, monkeypatch, source, format, case):
    """The matrix, from raw arrays as the case wants them."""
    entries = source.tocoo()
    rows, columns, values = entries.row, entries.col, entries.data
    if case.duplicated:
        rows, columns, values = (array.repeat(2) for array in (rows, columns, values / 2))
    if case.shuffled:
        order = rng.permutation(len(rows))
        order = order[np.argsort(rows[order], kind="stable")] if format == "csr" else order
        rows, columns, values = rows[order], columns[order], values[order]
    first = np.searchsorted(rows, np.arange(source.shape[0] + 1)) if format == "csr" else rows
    index = "int64" if case.wide_indices else "int32"
    arrays = (first + case.base).astype(index), (columns + case.base).astype(index), values * (1 + case.new_values)
    arrays = [target.array(np.concatenate([np.zeros(case.offset, each.dtype), each]))[case.offset :] for each in arrays]
    with monkeypatch.context() as patch:
        if case.wide_indices:  # or a small matrix would be narrowed
            patch.setattr(ingest, "index_dtype", lambda *counts: np.dtype(index))
        a = getattr(plait.SparseMatrix, f"from_{format}")(*arrays, source.shape, base=case.base, copy=False)
    assert a.indices.dtype == index
    return a, values


def operand(target, values, layout, case, operation="plain"):
    if values.ndim == 1:
        return target.array(np.concatenate([np.zeros(case.offset, values.dtype), values]))[case.offset :]
    layout = LAYOUTS["offset" if case.offset else layout]
    if operation == "plain":
        return layout(target.array(values))
    return layout(target.array(values.T)).T if operation == "T" else layout(target.array(values.T.conj())).conj().T


def run(target, rng, monkeypatch, function, source, format, operation, case):
    a, values = take_in(target, rng, monkeypatch, source, format, case)
    # The dense reference of the large case would take longer than all the other cases.
    view, dense = (a, source.astype(complex)) if math.prod(case.shape) > 10**6 else viewed(case.view, a, source)
    view, dense = EVERY_VIEW[operation][0](view), EVERY_VIEW[operation][1](dense)
    old, x = (random_values(rng, (rows, case.width) if case.width else rows, source.dtype) for rows in dense.shape)
    scalars = {"alpha": case.alpha, "beta": case.beta} if function is plait.multiply else {"alpha": case.alpha}
    if case.scalars_in_arrays:
        scalars = {name: target.array(value, source.dtype) for name, value in scalars.items()}
    given = operand(target, x, case.layouts[0], case, case.x_operation)
    for planned in (False, True):
        y = operand(target, old if case.beta else old * np.nan, case.layouts[1], case)
        options = {"out": y, "backend": target.backend, **scalars}
        plan = plait.plan(function, view, given, tune=False, **options) if planned else None
        if case.new_values:
            a.assemble(values)
        plan(given, out=y) if planned else function(view, given, **options)
        if case.new_values:
            a.assemble(2 * values)
        try:
            if function is plait.multiply:
                assert_product(y, dense, x, case.alpha, case.beta, old)
            else:
                assert_solution(y, dense, x, case.alpha)
        except AssertionError as error:
            error.add_note(f"{case}, planned={planned}")
            raise


@cells
def test_spmv(target, rng, monkeypatch, dtype, format, operation):
    for change in FOR_PRODUCTS:
        case = Case(**change)
        source = source_for(rng, dtype, case)
        run(target, rng, monkeypatch, plait.multiply, source, format, operation, case)


@cells
@pytest.mark.parametrize("x_operation", OPERATIONS)
def test_spmm(target, rng, monkeypatch, dtype, format, operation, x_operation):
    layouts = [("padded columns", "column-major"), ("column-major", "padded columns"), ("row-major", "row-major")]
    for change in [*FOR_PRODUCTS, {"shape": (6, 2)}, *({"layouts": each} for each in layouts)]:
        case = Case(width=5, x_operation=x_operation, **change)
        source = source_for(rng, dtype, case)
        run(target, rng, monkeypatch, plait.multiply, source, format, operation, case)


@cells
@pytest.mark.parametrize("width", [0, 3], ids=["spsv", "spsm"])
def test_solves(target, rng, monkeypatch, dtype, format, operation, width):
    views = [{"view": view} for view in ("upper", "unit lower", "unit upper")]
    source_of = cache(lambda size, density: solvable(rng, size, dtype, density))
    for change in [*FOR_ALL, *views, {"wide_indices": True, "shape": (15, 15)}, {"shape": (0, 0)}, {"density": 1}]:
        case = replace(Case((277, 277), 0.144, width, "lower"), **change)
        source = source_of(case.shape[0], case.density)
        run(target, rng, monkeypatch, plait.triangular_solve, source, format, operation, case)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("change", [{"wide_indices": True}, {"offset": 1}], ids=["64-bit", "unaligned"])
@pytest.mark.parametrize("planned", [False, True])
def test_sparse_results(target, rng, monkeypatch, dtype, change, planned):
    source = random_sparse(rng, (27, 27), dtype)
    a, dense = take_in(target, rng, monkeypatch, source, "csr", Case(**change))[0], source.toarray().astype(complex)
    narrow, stored, size = target.matrix(source.T), dense != 0, abs(dense)
    assert narrow.indices.dtype == dtypes.index_dtype(27)
    assert_sparse(target.run(planned, plait.add, a, narrow), dense + dense.T, stored | stored.T, size + size.T)
    assert_sparse(target.run(planned, plait.multiply, a, a), dense @ dense, stored @ stored, size @ size)
    assert_sparse(target.run(planned, plait.multiply, narrow, a), dense.T @ dense, stored.T @ stored, size.T @ size)
    u = target.array(source.toarray())
    assert_sparse(target.run(planned, plait.sampled_multiply, a, u, u), dense @ dense, stored, size @ size)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [0, 5, 64])
@pytest.mark.parametrize("layout", ["row-major", "column-major", "padded rows", "padded columns"])
def test_every_candidate(target, rng, monkeypatch, dtype, width, layout):
    table = SPARSE_BACKENDS[target.backend].table
    offers = table[MultiplyProblem]
    for place in range(4):

        def one_of_them(problem, place=place):
            candidates = [offer for offer in offers(problem) if isinstance(offer, Candidate)]
            return [candidates[place % len(candidates)]]

        monkeypatch.setitem(table, MultiplyProblem, one_of_them)
        source = scipy.sparse.csr_array(random_sparse(rng, (90, 70), dtype))
        for beta, other in [(0, layout), (0.5, "row-major"), (0, "column-major")]:
            case = Case(width=width, alpha=2, beta=beta, layouts=(layout, other))
            run(target, rng, monkeypatch, plait.multiply, source, "csr", "H", case)
