import copy

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import plait
from plait import SparseMatrix
from tests.helpers import DTYPES, SMALL, SMALL_X, VIEWS, host, listed, random_sparse, refused


def assert_is_small(a):
    assert (a.shape, a.nnz) == ((3, 3), 5)
    assert listed(a.indptr) == [0, 2, 3, 5]
    assert listed(a.indices) == [0, 2, 1, 0, 2]
    assert listed(a.row_indices) == [0, 0, 1, 2, 2]
    assert listed(a.values) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("format", ["csr", "csc", "coo", "bsr", "dia", "dok", "lil"])
def test_from_scipy(place, format, kind):
    a = place.matrix(getattr(scipy.sparse, f"{format}_{kind}")(SMALL))
    assert_is_small(a)
    assert (a.device, a.dtype) == (place.device, "float64")


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["csr", "csc", "coo", "dia"])
def test_from_cupy(cupy, format):
    import cupyx.scipy.sparse

    source = scipy.sparse.csr_matrix(SMALL).asformat(format)
    if format == "dia":
        source = cupyx.scipy.sparse.dia_matrix((cupy.asarray(source.data), cupy.asarray(source.offsets)), shape=(3, 3))
    else:
        source = getattr(cupyx.scipy.sparse, f"{format}_matrix")(source)
    assert plait.matrix(source).device == "cuda:0"
    assert_is_small(plait.matrix(source))
    assert_is_small(plait.matrix(source, device="cpu"))


def test_from_dense(place):
    assert_is_small(plait.matrix(place.array(SMALL)))


@given(
    entries=st.lists(st.tuples(st.integers(0, 5), st.integers(0, 7), st.integers(-3, 3)), max_size=60),
    format=st.sampled_from(["csr", "csc", "coo"]),
    base=st.sampled_from([0, 1]),
    index_dtype=st.sampled_from(["int32", "int64", "uint8"]),
    dtype=st.sampled_from(["float64", "complex64"]),
)
def test_raw_arrays_in_any_order_with_duplicates(place, entries, format, base, index_dtype, dtype):
    if format != "coo":
        entries = sorted(entries, key=lambda entry: entry[format == "csc"])
    rows, columns, data = np.array(entries, int).reshape(-1, 3).T
    first, second = {
        "coo": (rows, columns),
        "csr": (np.searchsorted(rows, range(7)), columns),
        "csc": (np.searchsorted(columns, range(9)), rows),
    }[format]
    arrays = place.array(first + base, index_dtype), place.array(second + base, index_dtype), place.array(data, dtype)
    a = getattr(SparseMatrix, f"from_{format}")(*arrays, (6, 8), base=base, copy=False)

    positions = sorted({(row, column) for row, column, _ in entries})
    assert [*zip(listed(a.row_indices), listed(a.indices), strict=True)] == positions
    assert listed(a.values) == [sum(value for *at, value in entries if tuple(at) == each) for each in positions]
    a.assemble(place.array(np.arange(len(entries))))
    assert listed(a.values) == [sum(i for i, (*at, _) in enumerate(entries) if tuple(at) == each) for each in positions]
    assert [*map(listed, arrays)] == [(first + base).tolist(), (second + base).tolist(), data.tolist()]


def test_a_duplicate_that_is_nan_or_huge_spoils_no_other_entry(place):
    a = SparseMatrix.from_coo(
        [0, 0, 0, 0, 0, 0], [0, 0, 1, 1, 2, 2], [np.nan, 1, 1e30, 1, 1, 2], (1, 3), device=place.device
    )
    np.testing.assert_array_equal(host(a.values), [np.nan, 1e30, 3])


def test_columns_too_many_to_number_with_the_rows(place):
    a = SparseMatrix.from_coo([7, 0, 7], [2**61, 5, 1], [1, 2, 3], (8, 2**62), device=place.device)
    assert (listed(a.indices), listed(a.values)) == ([5, 1, 2**61], [2, 3, 1])


@pytest.mark.parametrize("found", ["bool", "int8", "uint64", "int64", ">f8"])
def test_promotion_to_float64(place, found):
    a = SparseMatrix.from_coo([0] * 300, [0] * 300, np.ones(300, found), (1, 1), device=place.device)
    assert (a.dtype, listed(a.values)) == ("float64", [300])


@pytest.mark.parametrize("dtype", DTYPES)
def test_dtype_option(place, dtype):
    a = place.matrix(SMALL.astype("float16"), dtype=dtype)
    assert a.dtype == a.values.dtype == dtype
    assert_is_small(a)


def test_it_owns_its_arrays(place):
    arrays = place.array([0, 2, 3, 5], "int32"), place.array([0, 2, 1, 0, 2], "int32"), place.array([1.0, 2, 3, 4, 5])
    a = SparseMatrix.from_csr(*arrays, (3, 3))
    exported = a.to_scipy()
    for array in (*arrays, exported.data, exported.indices, exported.indptr):
        array[...] = 0
    for array in (a.indptr, a.indices, a.row_indices, a.values):
        if place.device == "cpu":
            with pytest.raises(ValueError, match="WRITEABLE"):
                array.flags.writeable = True
        else:
            array[...] = 0
    assert_is_small(a)


def test_copy_false_shares():
    source = scipy.sparse.csr_array(SMALL)
    a = plait.matrix(source, copy=False)
    assert np.shares_memory(a.values, source.data)
    assert np.shares_memory(a.indices, source.indices)
    assert plait.matrix(a, copy=False) is a


@pytest.mark.parametrize("view", VIEWS)
def test_views_convert_to_what_they_stand_for(place, rng, view):
    source = random_sparse(rng, (4, 7), "complex128")
    shown, expected = VIEWS[view][0](place.matrix(source)), VIEWS[view][1](source.toarray())
    assert (shown.shape, shown.nnz, shown.device) == (expected.shape, source.nnz, place.device)
    np.testing.assert_allclose(shown.to_scipy().toarray(), expected)
    assert listed(plait.matrix(shown).indices) == scipy.sparse.csr_array(expected).indices.tolist()


def test_a_view_has_no_arrays(place):
    a = place.matrix(SMALL)
    with refused(ValueError, "view has no arrays"):
        _ = a.T.values
    with refused(ValueError, "view has no arrays"):
        (2 * a).set_values(np.ones(5))
    assert_is_small(a.T.T)


@pytest.mark.parametrize("duplicate", [plait.matrix, copy.copy, copy.deepcopy, lambda a: a.to("cpu").to(a.device)])
def test_copies_keep_the_order_of_assembly(place, duplicate):
    a = SparseMatrix.from_coo([1, 0, 1], [0, 0, 0], [1, 2, 3], (2, 1), device=place.device)
    other = duplicate(a)
    other.assemble([10, 20, 30])
    assert listed(other.values) == [20, 40]
    assert other is a or listed(a.values) == [2, 4]


@pytest.mark.parametrize("view", ["plain", "conj", "scaled"])
def test_a_copy_shares_nothing_that_was_lent(place, view):
    arrays = place.array([0, 1, 2], "int32"), place.array([1, 0], "int32"), place.array([1j, 2])
    shown = VIEWS[view][0](SparseMatrix.from_csr(*arrays, (2, 2), copy=False))
    other = plait.matrix(shown)
    for array in arrays:
        array[...] = 0
    assert other.to_scipy().toarray().tolist() == VIEWS[view][1](np.array([[0, 1j], [2, 0]])).tolist()


@pytest.mark.gpu
def test_to_cupy():
    assert plait.matrix(SMALL).T.to_cupy().get().toarray().tolist() == SMALL.T.tolist()


CSR = {"indptr": [0, 2, 3, 5], "indices": [0, 2, 1, 0, 2], "data": [1, 2, 3, 4, 5], "shape": (3, 3)}


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"indices": [0, 3, 1, 0, 2]}, ValueError, r"indices\[1\] is 3, outside the matrix's 3 columns"),
        ({"indices": [0, 2, -1, 0, 2]}, ValueError, r"indices\[2\] is -1"),
        ({"indices": [0, 2, 2**32 + 1, 0, 2]}, ValueError, "is 4294967297"),
        ({"indices": [0.0, 2, 1, 0, 2]}, TypeError, "must be integers"),
        ({"indices": [[0, 2, 1, 0, 2]]}, ValueError, "one-dimensional"),
        ({"indptr": [0, 4, 3, 5]}, ValueError, r"falls from 4 at \[1\] to 3"),
        ({"indptr": np.uint32([0, 4, 3, 5])}, ValueError, "falls from 4"),
        ({"indptr": [0, 2, 3, 6]}, ValueError, "must end at 5"),
        ({"indptr": [0, 2, 3, 4]}, ValueError, "must end at 5"),
        ({"indptr": [1, 3, 4, 6]}, ValueError, "pass base=1"),
        ({"indptr": [0, 2, 5]}, ValueError, r"must have shape \(4,\)"),
        ({"data": [1, 2, 3]}, ValueError, r"data has shape \(3,\)"),
        ({"data": [*"abcde"]}, TypeError, "<U1"),
        ({"data": np.ones(5, ml_dtypes.float8_e5m2)}, TypeError, "dtype="),
        ({"data": [1j] * 5, "dtype": "float64"}, TypeError, "imaginary"),
        ({"dtype": "int32"}, TypeError, "not supported"),
        ({"dtype": "real"}, TypeError, "not a dtype"),
        ({"shape": (3, -3)}, ValueError, "shape"),
        ({"shape": (3, 3, 3)}, ValueError, "shape"),
        ({"shape": (3.0, 3)}, TypeError, "pair of integers"),
        ({"base": 2}, ValueError, "base=2"),
    ],
)
def test_bad_arrays(place, change, kind, message):
    with refused(kind, message):
        SparseMatrix.from_csr(**CSR | change, device=place.device)
    assert (SparseMatrix.from_csr(**CSR, device=place.device) @ SMALL_X).tolist() == [7, 6, 19]


def test_bad_coordinates(place):
    with refused(ValueError, r"rows\[1\] is 3.*base=1"):
        SparseMatrix.from_coo([1, 3], [1, 1], [1, 1], (3, 3), device=place.device)
    with refused(ValueError, "leave base= away"):
        SparseMatrix.from_coo([1, 2], [0, 1], [1, 1], (3, 3), base=1, device=place.device)
    with refused(ValueError, r"rows has shape \(1,\)"):
        SparseMatrix.from_coo([1], [0, 1], [1, 1], (3, 3), device=place.device)
    with refused(ValueError, "outside the matrix's 2 rows"):
        SparseMatrix.from_csc([0, 1, 1, 1], [2], [1], (2, 3), device=place.device)
    with refused(MemoryError, "memory"):
        SparseMatrix.from_coo([0], [0], [1], (10**14, 1), device=place.device)
    with refused(MemoryError, "a result of"):
        SparseMatrix.from_coo([0], [0], [1], (1, 2**62), device=place.device).T @ [1]


@pytest.mark.parametrize("format", ["csr", "csc", "coo", "bsr"])
def test_a_damaged_scipy_matrix(place, format):
    source = scipy.sparse.csr_array(SMALL).asformat(format)
    (source.col if format == "coo" else source.indices)[0] = 99
    with refused(ValueError, "99"):
        plait.multiply(source, SMALL_X, device=place.device)


def test_what_is_no_matrix():
    for scipys in ([5.0, 6, 7], [0, 1, 1], [0, 2, 3]), (np.ones(2), (np.arange(2), np.arange(2))), (3, 3):
        with refused(TypeError, "from_csr.*from_coo"):
            plait.matrix(scipys)
    with refused(TypeError, "read_matrix"):
        plait.matrix("a.mtx")
    with refused(ValueError, "two dimensions"):
        plait.matrix(scipy.sparse.coo_array(SMALL_X))
    with refused(TypeError, "plait.matrix"):
        plait.multiply(SMALL, SMALL_X)
    with refused(TypeError, "plait.matrix"):
        SparseMatrix(SMALL)
    with refused(TypeError, "write @"):
        plait.matrix(SMALL) * SMALL_X
    with refused(TypeError, "not a dense array"):
        np.dot(plait.matrix(SMALL), SMALL_X)
    with refused(ValueError, "LIL matrix is not valid"):
        damaged = scipy.sparse.lil_array(SMALL)
        damaged.data[0].pop()
        plait.matrix(damaged)
