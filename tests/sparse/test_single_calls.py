"""The fast calls of sums, sparse products and other libraries' matrices, and matrices of many tiles, on a GPU."""

import numpy as np
import pytest
import scipy.sparse

import plait
from tests.helpers import (
    DTYPES,
    assert_product,
    host,
    keep_busy,
    random_sparse,
    random_values,
    refused,
    with_row_lengths,
)

pytestmark = pytest.mark.gpu


def arrays_of(matrix):
    return [host(each).tobytes() for each in (matrix.indptr, matrix.indices, matrix.values)]


def assert_equals(found, expected):
    expected = expected.tocsr()
    expected.sum_duplicates()
    assert found._view.storage.pattern.longest_row == np.diff(expected.indptr).max()
    for own, other in zip((found.indptr, found.indices, found.values), ("indptr", "indices", "data"), strict=True):
        np.testing.assert_array_equal(host(own), getattr(expected, other))


@pytest.fixture(params=["cupy", "torch"])
def foreign(request, cupy):
    """Gives a function that makes the library's CSR matrix with CuPy's view of its arrays, and one for its arrays."""

    def of_cupy(source):
        import cupyx.scipy.sparse

        made = cupyx.scipy.sparse.csr_matrix(scipy.sparse.csr_matrix(source))
        return made, (made.indptr, made.indices, made.data)

    def of_torch(source):
        arrays = cupy.asarray(source.indptr, "int64"), cupy.asarray(source.indices, "int64"), cupy.asarray(source.data)
        return torch.sparse_csr_tensor(*map(torch.from_dlpack, arrays), source.shape, check_invariants=False), arrays

    if request.param == "cupy":
        return of_cupy, cupy.asarray
    torch = pytest.importorskip("torch")
    return of_torch, lambda array: torch.as_tensor(array, device="cuda")


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor", "ignore:Sparse invariant checks")
@pytest.mark.parametrize("width", [(), (1,), (5,)])
def test_a_foreign_matrix_may_change_in_any_way_between_calls(cupy, foreign, rng, width):
    (make, array), shape = foreign, (100, 6000)
    even, skewed = (with_row_lengths(rng, each, shape[1]) for each in ([60] * 100, [5901] + [1] * 99))
    unsorted = scipy.sparse.csr_array((even.data, rng.integers(shape[1], size=even.nnz), even.indptr), shape)
    (matrix, arrays), x = make(even), array(random_values(rng, (shape[1], *width)))
    for source in even, with_row_lengths(rng, [60] * 100, shape[1]), skewed, 2 * skewed, unsorted, even:
        for own, new in zip(arrays, (source.indptr, source.indices, source.data), strict=True):
            own[...] = cupy.asarray(new)
        for alpha in 1, -0.5:
            found = plait.multiply(matrix, x, alpha=alpha)
            assert type(found) is type(x)
            assert_product(found, source.copy(), x, alpha)
    arrays[1][7] = shape[1]
    with refused(ValueError, r"indices\[7\] is 6000"):
        plait.multiply(matrix, x)
    arrays[1][7], arrays[0][50] = 0, 10**6
    with refused(ValueError, "indptr falls"):
        plait.multiply(matrix, x)


def test_a_foreign_matrix_is_not_kept(cupy, rng):
    import cupyx.scipy.sparse

    source, x = scipy.sparse.csr_matrix(random_sparse(rng, (300, 300))), cupy.ones(300)

    def used_bytes():
        cupy.cuda.Device().synchronize()
        plait.matrix(source[:1], device="cuda")  # which lets go of what work in flight has held
        return cupy.get_default_memory_pool().used_bytes()

    used = used_bytes()
    plait.multiply(cupyx.scipy.sparse.csr_matrix(source), x)
    assert used_bytes() <= used


@pytest.mark.parametrize("dtype", DTYPES)
def test_fast_calls_give_the_bits_of_plans(rng, dtype):
    a, b = (plait.matrix(random_sparse(rng, (90, 90), dtype, 0.1), device="cuda") for _ in range(2))
    assert arrays_of(plait.add(a, b, alpha=0.3, beta=-7)) == arrays_of(
        plait.plan(plait.add, a, b, alpha=0.3, beta=-7)()
    )
    for left, right in (0.1 * a, b / 3), (1j * a, b), (a.conj(), np.float64(2) * b):
        assert arrays_of(left - right) == arrays_of(plait.plan(plait.add, left, right, beta=-1)())
        assert arrays_of(left @ right) == arrays_of(plait.plan(plait.multiply, left, right, tune=False)())
    assert arrays_of(a @ b) == arrays_of(plait.plan(plait.multiply, a, b, tune=False)())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [3000, 2**33])
def test_sums_and_products_of_each_type(rng, dtype, width):
    def listed(rows, columns, count):
        indices = rng.integers(rows, size=count), rng.integers(3000, size=count) * (columns // 3000)
        return scipy.sparse.coo_array((rng.integers(1, 9, count).astype(dtype), indices), (rows, columns)).tocsr()

    first, second, left = listed(3000, width, 20_000), listed(3000, width, 30_000), listed(100, 3000, 3000)
    a, b, r = (plait.matrix(each, device="cuda") for each in (first, second, left))
    assert_equals(a + 2 * b, first + 2 * second)
    assert_equals(plait.add(a, b, backend="native"), first + second)
    product = (
        left @ scipy.sparse.csr_array((first.data, first.indices // (width // 3000), first.indptr))
    ).sorted_indices()
    spread = product.data, product.indices.astype(int) * (width // 3000), product.indptr
    assert_equals(plait.multiply(r, a, backend="native"), scipy.sparse.csr_array(spread, (100, width)))


def test_fast_calls_wait_for_new_values_on_another_stream(cupy, rng):
    first, second = (random_sparse(rng, (40, 40)).sign() for _ in range(2))
    a, b = (plait.matrix(each, device="cuda") for each in (first, second))
    calls = [
        (lambda: a + b, second.__radd__),
        (lambda: a @ b, second.__rmatmul__),
        (lambda: plait.matrix(a.T), np.transpose),
    ]
    for factor, (call, reference) in enumerate(calls, 3):
        call()
        values, writing = cupy.asarray(factor * first.data), cupy.cuda.Stream(non_blocking=True)
        cupy.cuda.Device().synchronize()
        keep_busy(cupy, writing)
        a.set_values(values, stream=writing)
        with cupy.cuda.Stream(non_blocking=True):
            found = call()
        np.testing.assert_array_equal(found.to_scipy().toarray(), reference(factor * first).toarray())


@pytest.mark.parametrize("skew", [1, 2, 8])
@pytest.mark.parametrize(("size", "count"), [(9_000_000, 400_000), (50_000, 1_200_000)])
def test_matrices_of_many_tiles(rng, size, count, skew):
    rows, columns = (size * rng.random((2, count)) ** skew).astype("int32")
    data = rng.integers(1, 9, count).astype(float)
    expected = scipy.sparse.coo_array((data, (rows, columns)), (size, size)).tocsr()
    a = plait.SparseMatrix.from_coo(rows, columns, data, (size, size), device="cuda")
    assert_equals(a, expected)
    assert_equals(transposed := plait.matrix(a.T), expected.T)
    assert_equals(a + transposed, expected + expected.T)
    assert_equals(a + a.T, expected + expected.T)
