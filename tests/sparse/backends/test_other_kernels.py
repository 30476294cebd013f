"""The native kernels of every operation but SpMV, on the patterns that reach their edges."""

from dataclasses import dataclass

import numpy as np
import pytest
import scipy.sparse

from plait._backends.native import for_matrices as native
from plait._backends.native.sparse_results.sums import merge
from plait._backends.shared.matrices import values as product_values
from plait._core.choice import Candidate
from plait._einsum.sparse.lowering.hole_steps import copy_with_zeros, zero_rows
from plait._matrix.derived.csr import DerivedCsr, Step
from plait._matrix.derived.selection import select
from plait._matrix.on_gpu.checking import take_indices
from plait._matrix.on_gpu.sorting import sort_entries, without_duplicates
from plait._matrix.pattern import Pattern
from plait._problems.dense_results import MultiplyProblem, OperandLayouts, SolveProblem
from plait._problems.layouts import DenseLayout
from plait._problems.sparse_results import (
    EntrywiseProblem,
    MaskedProblem,
    ProductProblem,
    SampledProblem,
    SumProblem,
)
from plait._runtime.devices import open_gpu
from plait._runtime.places import Place
from tests.helpers import (
    LAYOUTS,
    assert_product,
    assert_solution,
    host,
    mirrored,
    random_sparse,
    random_values,
    solvable,
    with_row_lengths,
)

widths = pytest.mark.parametrize(("index", "dtype"), [("int32", "float32"), ("int64", "complex128")])


@dataclass
class Rig:
    gpu: object

    @property
    def place(self):
        return Place(self.gpu)

    def take(self, matrix, index):
        arrays = (self.gpu.xp.asarray(array.astype(index)) for array in (matrix.indptr, matrix.indices))
        return Pattern.of(matrix.shape, *arrays), self.gpu.xp.asarray(matrix.data)

    def build(self, problem):
        return next(offer for offer in native.BACKEND.offers(problem) if isinstance(offer, Candidate)).build()

    def operands(self, *arrays):
        return [*map(self.gpu.address, arrays)], [(*array.strides, 0)[:2] for array in arrays]

    def dense_result(self, kind, matrix, index, x, old, *scalars, **traits):
        x, y = self.gpu.xp.asarray(x), self.gpu.xp.array(old)
        layouts = OperandLayouts(x.dtype, y.dtype, x.shape[1], x.strides, y.strides)
        kernel = self.build(kind(self.place, *self.take(matrix, index), False, False, layouts, **traits))
        kernel.run(*self.operands(x, y), *scalars, 0)
        return y

    def sparse_result(self, problem, first, second, *scalars):
        kernel = self.build(problem)
        values = self.gpu.xp.full(kernel.pattern.nnz, np.nan, problem.dtype)
        kernel.run(*self.operands(first, second, values), *scalars, 0)
        indptr, indices = map(host, kernel.pattern.csr)
        assert kernel.pattern.longest_row == np.diff(indptr).max()
        return scipy.sparse.csr_array((host(values), indices, indptr), shape=kernel.pattern.shape)


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def rig(request):
    return Rig(request.getfixturevalue("emulated_gpu") if request.param == "emulated" else open_gpu(0))


def assert_same(found, expected, magnitude):
    """`magnitude` has the right pattern, since nothing cancels in it."""
    magnitude.sort_indices()
    assert (found.indptr.tolist(), found.indices.tolist()) == (magnitude.indptr.tolist(), magnitude.indices.tolist())
    assert (abs(found - expected) - 32 * np.finfo(found.dtype).eps * magnitude).max() <= 0
    assert np.isfinite(found.data).all()


@widths
@pytest.mark.parametrize("width", [3, 33])
def test_column_major_operands(rig, rng, index, dtype, width):
    matrix = with_row_lengths(rng, [0, 1, 3, 4, 5, 128, 129, 0, 1100, 2, 130], 1200, dtype)
    x, old = (np.asfortranarray(random_values(rng, (rows, width), dtype)) for rows in (1200, 11))
    assert_product(rig.dense_result(MultiplyProblem, matrix, index, x, old, -2.0, 0.5), matrix, x, -2, 0.5, old)


def test_rows_that_are_4_gib_apart(rig):
    x = rig.gpu.xp.empty((2, 2**29))[:, :2]  # on the host, what is never touched takes no memory
    x[0], x[1] = 1, 2
    matrix, old = scipy.sparse.csr_array([[1.0, 0], [3, 1]]), np.zeros((2, 2))
    assert host(rig.dense_result(MultiplyProblem, matrix, "int32", x, old, 1.0, 0.0)).tolist() == [[1, 1], [5, 5]]
    assert host(rig.dense_result(SolveProblem, matrix, "int32", x, old, 1.0, 0.0)).tolist() == [[1, 1], [-1, -1]]
    layouts = DenseLayout(x.shape, x.dtype, x.strides)
    problem = SampledProblem(rig.place, x.dtype, False, rig.take(matrix, "int32")[0], layouts, layouts)
    assert rig.sparse_result(problem, x, x, 1.0, 0.0).data.tolist() == [2, 4, 8]


@widths
@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize(
    ("size", "density", "width"), [(1, 1, 1), (90, 1, 1), (300, 0.01, 1), (300, 0, 2), (40, 0.3, 7)]
)
def test_solves(rig, rng, index, dtype, lower, size, density, width):
    matrix = (scipy.sparse.tril if lower else scipy.sparse.triu)(solvable(rng, size, dtype, density), format="csr")
    b = random_values(rng, (size, width), dtype)
    assert_solution(rig.dense_result(SolveProblem, matrix, index, b, b, 3.0, 0.0, stored_lower=lower), matrix, b, 3)


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_a_solve_does_not_wait_for_ever_on_a_nan_with_every_bit_set(rig, dtype):
    matrix = scipy.sparse.csr_array(np.array([[1, 0, 0], [1, 1, 0], [0, 0, 2]], dtype))
    b = np.ones((3, 1), dtype)
    b[0].view(np.uint8)[...] = 255
    found = host(rig.dense_result(SolveProblem, matrix, "int32", b, b, 1.0, 0.0))[:, 0]
    assert np.isnan(found[:2]).all() and found[2] == 0.5


@widths
@pytest.mark.parametrize("depth", [1, 2, 7, 8, 40, 300])
@pytest.mark.parametrize(("planned", "layout"), [(False, "row-major"), (True, "row-major"), (True, "offset")])
def test_sampled_products(rig, rng, index, dtype, depth, planned, layout):
    matrix = with_row_lengths(rng, [0, 0, 5, 600, 0, 1, 40, *[1, 0, 2, 3] * 20, 420, 0], 600, dtype)
    u, w = (rig.gpu.xp.asarray(random_values(rng, (rows, depth), dtype)) for rows in matrix.shape)
    forms = [DenseLayout(each.shape, each.dtype, each.strides) for each in (u, w)]
    problem = SampledProblem(rig.place, u.dtype, planned, rig.take(matrix, index)[0], *forms)
    w = LAYOUTS[layout](w)
    mask, u, w, found = matrix != 0, host(u), host(w), rig.sparse_result(problem, u, w, 2.0, 0.0)
    assert_same(found, mask.multiply(2 * u.astype(complex) @ w.T), mask.multiply(2 * abs(u) @ abs(w).T).tocsr())


@widths
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([3, 0, 1500, 0, 9], [0, 4, 1400, 0, 1]),
        ([0, 0], [2, 0]),
        ([1] * 1100, [1] * 1100),
        ([1, 5], [0, 0]),
        ([0] * 4500 + [7], [3] + [0] * 4500),
        ([9, 4000, 3], [2037, 3000, 0]),
        ([1000, 1], [1047, 1]),
    ],
)
def test_sums(rig, rng, index, dtype, first, second):
    a, b = (with_row_lengths(rng, lengths, 4100, dtype) for lengths in (first, second))
    (a_pattern, a_values), (b_pattern, b_values) = rig.take(a, index), rig.take(b, "int32")
    problem = SumProblem(rig.place, a.dtype, False, a_pattern, b_pattern)
    assert_same(
        found := rig.sparse_result(problem, a_values, b_values, 2.0, -0.5), 2 * a - 0.5 * b, 2 * abs(a) + abs(b)
    )
    pattern, values = merge(rig.place, a_pattern, b_pattern, a.dtype, (a_values, b_values, 2.0, -0.5), planned=True)
    assert pattern.longest_row == found.count_nonzero(axis=1).max()
    assert [host(each).tolist() for each in (*pattern.csr, values)] == [
        each.tolist() for each in (found.indptr, found.indices, found.data)
    ]


PRODUCTS = {
    "merged": ([2, 0, 3, 4, 1] * 20, [3, 0, 5, 1] * 10, 50),
    "a full warp of cursors": ([32, 31, 33, 30, 32], [4] * 40, 60),
    "too many products to merge": ([2, 2, 1], [1025, 1024, 1024], 1500),
    "long among short": ([1] * 40 + [90] + [0] * 30, [2, 0, 9] * 30, 3000),
    "hashed, far apart": ([40, 3], [3] * 45, 1_000_000),
    "several windows": ([40, 3], [9] * 45, 1_000_000),
    "too many products to hash": ([40, 35, 2], [220] * 40, 240),
    "many products an entry": ([1500], [2] * 1500, 2),
    "all on one entry": ([100, 0, 100], [1] * 100, 1),
    "nearly all rows of B empty": ([40, 1], [0] * 39 + [1], 9),
}


@widths
@pytest.mark.parametrize("case", PRODUCTS.values(), ids=PRODUCTS)
@pytest.mark.parametrize("way", ["atomic", "by spans", "by rows"])
def test_products(rig, rng, monkeypatch, index, dtype, case, way):
    def lanes_a_row(gpu, a, b, c, dtype):
        return way == "by rows" and (4 if c.longest_row < 30 else 32 * (c.longest_row < 250))

    monkeypatch.setattr(product_values, "_LONGEST_ROW_OF_A_WARP", 0 if way == "atomic" else 2**15)
    monkeypatch.setattr(product_values, "_lanes_a_row", lanes_a_row)
    a, b = with_row_lengths(rng, case[0], len(case[1]), dtype), with_row_lengths(rng, case[1], case[2], dtype)
    (a_pattern, a_values), (b_pattern, b_values) = rig.take(a, "int32"), rig.take(b, index)
    problem = ProductProblem(rig.place, a.dtype, False, a_pattern, b_pattern, None)
    found = rig.sparse_result(problem, a_values, b_values, -2.0, 0.0)
    assert_same(found, -2 * a.astype(complex) @ b, 2 * abs(a) @ abs(b))


@pytest.mark.parametrize("gap", [262_143, 262_144, 262_145])
def test_columns_at_the_edge_of_a_window(rig, gap):
    a = scipy.sparse.csr_array(np.ones((1, 1100)))  # too long to hash
    b = scipy.sparse.csr_array((np.ones(1100), [7] * 1098 + [7 + gap, 7 + 2 * gap], np.arange(1101)))
    (a_pattern, a_values), (b_pattern, b_values) = rig.take(a, "int32"), rig.take(b, "int32")
    problem = ProductProblem(rig.place, a.dtype, False, a_pattern, b_pattern, None)
    assert_same(rig.sparse_result(problem, a_values, b_values, 1.0, 0.0), a @ b, a @ b)


@pytest.mark.parametrize(
    ("layout", "first", "second", "expected"),
    [
        ("csr", [1, 3, 3, 5], [2, 3, 1, 3], "sorted"),
        ("csr", [1, 1, 5, 5], [1, 2, 3, 3], "unsorted"),
        ("csr", [1, 3, 3, 5], [3, 2, 1, 3], "unsorted"),
        ("csr", [1, 3, 3, 5], [2, 3, 1, 4], "invalid"),
        ("csr", [1, 3, 3, 5], [0, 3, 1, 3], "invalid"),
        ("csr", [2, 3, 3, 5], [2, 3, 1, 3], "invalid"),
        ("csr", [1, 3, 3, 4], [2, 3, 1, 3], "invalid"),
        ("csr", [1, 4, 3, 5], [2, 3, 1, 3], "invalid"),
        ("csr", [1, 2**40, 2**41, 5], [2, 3, 1, 3], "invalid"),
        ("coo", [1, 1, 3], [2, 3, 1], "sorted"),
        ("coo", [1, 1, 3], [2, 2, 1], "unsorted"),
        ("coo", [1, 3, 2], [2, 2, 3], "unsorted"),
        ("coo", [1, 2**32 + 1, 3], [2, 3, 1], "invalid"),
        ("coo", [1, 1, 3], [2, 3, -(2**63)], "invalid"),
    ],
)
def test_checking_indices_that_count_from_one(rig, layout, first, second, expected):
    given = (rig.gpu.xp.asarray(np.array(each, "int64")) for each in (first, second))
    *taken, found = take_indices(rig.place, layout, *given, (3, 3), 1, np.dtype("int32"), (False, False))
    assert ("invalid" if found.invalid else "unsorted" if found.unsorted else "sorted") == expected
    if not found.invalid:
        assert [(host(each) + 1).tolist() for each in taken] == [first, second]
        assert layout == "coo" or found.longest == np.diff(first).max()


def take_radix_sort(monkeypatch, wanted):
    """Makes the rule for large matrices choose it wherever there is a long row."""
    if wanted:
        for name in ("FEWEST_FOR_RADIX", "_MOST_PASSES_BY_ROWS", "_MOST_PASSES_BY_BOTH"):
            monkeypatch.setattr(f"plait._matrix.on_gpu.sorting.{name}", 0)


SORTED = {
    "nothing": ([0, 0], 5),
    "short rows with duplicates": ([0, 3, 1, 64, 0, 0, 9] * 30, 40),
    "one pass more": ([65, 2, 512, 0], 10**6),
    "rows that take one to three passes, with duplicates": ([5, 513, 70, 2300, 1], 1500),
    "rows that share a slot": ([3] + [0] * 2047 + [70] + [0] * 2047 + [2], 10**6),
}


@pytest.mark.parametrize("index", ["int32", "int64"])
@pytest.mark.parametrize(("lengths", "width"), SORTED.values(), ids=SORTED)
@pytest.mark.parametrize("by_radix", [False, True])
def test_sorting(rig, rng, monkeypatch, index, lengths, width, by_radix):
    take_radix_sort(monkeypatch, by_radix)
    rows = rng.permutation(np.repeat(np.arange(len(lengths)), lengths)).astype(index)
    columns = rng.integers(width, size=len(rows)).astype(index)
    found = sort_entries(rig.place, (len(lengths), width), *map(rig.gpu.xp.asarray, (rows, columns)))
    order = np.lexsort([columns, rows])
    assert (host(found.order).tolist(), host(found.indices).tolist()) == (order.tolist(), columns[order].tolist())
    assert (np.diff(host(found.indptr)).tolist(), found.longest_row) == (lengths, max(lengths))
    keys, firsts = np.unique((rows.astype(int) * width + columns)[order], return_index=True)
    assert by_radix or found.may_have_duplicates == (len(keys) < len(rows))
    found, starts = without_duplicates(rig.place, found)
    kept = np.bincount(keys // width, minlength=len(lengths))
    assert starts is None if len(keys) == len(rows) else host(starts).tolist() == [*firsts, len(rows)]
    assert host(found.indices).tolist() == (keys % width).tolist()
    assert (np.diff(host(found.indptr)).tolist(), found.longest_row) == (kept.tolist(), kept.max())


@pytest.mark.parametrize("index", ["int32", "int64"])
@pytest.mark.parametrize(("lengths", "width"), [([0, 0], 3), ([0, 4000, 2, 0], 5000), ([2, 0, 3] * 400, 3)])
@pytest.mark.parametrize("by_radix", [False, True])
def test_transposing(rig, rng, monkeypatch, index, lengths, width, by_radix):
    take_radix_sort(monkeypatch, by_radix)
    matrix = with_row_lengths(rng, lengths, width)
    (pattern, order), expected = rig.take(matrix, index)[0].transposed(rig.place), matrix.tocsc()
    assert [host(each).tolist() for each in pattern.csr] == [expected.indptr.tolist(), expected.indices.tolist()]
    assert matrix.data[host(order)].tolist() == expected.data.tolist()
    assert pattern.longest_row == np.diff(expected.indptr).max()
    for dtype in ("float16", "float32", "float64", "complex128")[: 1 if pattern.longest_row > 64 else 4]:
        values = rig.take(matrix, index)[0].transposed(rig.place, rig.gpu.xp.asarray(matrix.data.astype(dtype)))[1]
        assert host(values).tolist() == expected.data.astype(dtype).tolist()


def test_selected_values(rig, rng):
    matrix = random_sparse(rng, (30, 30), "complex64", 0.5)
    pattern, values = rig.take(matrix, "int32")
    step = Step(select(rig.place, pattern, "hermitian", True), np.dtype(complex), 2j, conjugate=True)
    csr = DerivedCsr(rig.place, pattern, values, [step])
    values *= 4
    csr.refresh(0)
    found = scipy.sparse.csr_array(tuple(map(host, (csr.values, csr.pattern.indices, csr.pattern.indptr))))
    expected = mirrored(
        2j * scipy.sparse.csr_array((host(values), matrix.indices, matrix.indptr)).toarray(), "lower", True
    )
    np.testing.assert_array_equal(found.toarray(), expected.conj())


@widths
@pytest.mark.parametrize(
    "lengths", [[0, 1, 2, 3] * 5, [0, 40, 7, 300, 1] * 4, [290] * 20], ids=["short", "mixed", "long"]
)
def test_masked_and_entrywise_products(rig, rng, index, dtype, lengths):
    sources = [with_row_lengths(rng, each, 300, dtype) for each in (lengths, lengths[:2:-1])]
    (u, of_u), (w, of_w) = rig.take(sources[0], index), rig.take(sources[1], "int32")
    stored = random_sparse(rng, (20, 17), density=0.9)
    problem = MaskedProblem(rig.place, of_u.dtype, False, rig.take(stored, index)[0], u, w)
    found, (rows, columns) = rig.sparse_result(problem, of_u, of_w, 2.0, 0.0), stored.nonzero()
    np.testing.assert_allclose(found.data, (2 * sources[0] @ sources[1].T).toarray()[rows, columns], atol=1e-4)
    for power in (1, 2):
        problem = EntrywiseProblem(rig.place, of_u.dtype, False, u, has_b=power == 2)
        np.testing.assert_allclose(
            rig.sparse_result(problem, of_u, of_u, -1.0, 0.0).data, -(sources[0].data ** power), 1e-6
        )


@pytest.mark.parametrize(("dtype", "offset"), [("float16", 0), ("float32", 0), ("float32", 1), ("float32", 2)])
def test_zeroing_rows(rig, rng, dtype, offset):
    for shape, axis in [((700,), 0), ((90, 4), 0), ((9, 300), 0), ((5, 30), 1), ((3, 11, 2, 6), 1)]:
        expected, places = np.ones(np.prod(shape) + 4, dtype), np.flatnonzero(rng.random(shape[axis]) < 0.5)
        whole, part = rig.gpu.xp.array(expected), slice(offset, offset - 4)
        expected[part].reshape(shape).swapaxes(0, axis)[places] = 0
        zero_rows(rig.gpu, whole[part].reshape(shape), rig.gpu.xp.asarray(places), axis, 0)
        np.testing.assert_array_equal(host(whole), expected)


@pytest.mark.parametrize("dtype", ["float32", "complex64", "complex128"])
@pytest.mark.parametrize("count", [1, 2048, 4500])
def test_copying_with_zeros(rig, rng, dtype, count):
    source, mask = random_values(rng, count, dtype), rng.random(count) < 0.5
    source[mask] = np.nan
    target = rig.gpu.xp.array(np.ones(count + 1, dtype))
    copy_with_zeros(rig.gpu, rig.gpu.xp.array(source), rig.gpu.xp.array(mask), target[:-1], 0)
    np.testing.assert_array_equal(host(target), [*np.where(mask, 0, source), 1])
