import numpy as np
import scipy.sparse

import plait
from tests.helpers import host

ALL_DTYPES = ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]


def whole_numbers(rng, shape, dtype="float64", density=0.3):
    """Small ones, which every type holds, and adds and multiplies exactly. Halves come as float32."""
    values = rng.integers(1, 4, shape) * rng.choice([-1, 1], shape)
    values = values + 1j * rng.integers(-2, 3, shape) if "complex" in dtype else values
    return scipy.sparse.csr_array(
        (values * (rng.random(shape) < density)).astype(dtype.replace("bfloat16", "float16").replace("16", "32"))
    )


def assert_canonical(a):
    pattern = a._view.storage.pattern
    indptr, indices = host(a.indptr), host(a.indices)
    checked = scipy.sparse.csr_array((np.ones(len(indices)), indices, indptr), shape=a.shape)
    checked.check_format()
    assert checked.has_canonical_format and checked.nnz == a.nnz
    assert indptr.dtype == indices.dtype == (np.int32 if max(a.shape) < 2**30 else np.int64)
    assert pattern.longest_row == np.diff(indptr).max(initial=0)


def dense(found):
    if isinstance(found, plait.SparseMatrix | plait.SparseVector):
        found = found.to_scipy()
    found = found.toarray() if scipy.sparse.issparse(found) else host(found)
    return found.astype(np.result_type(np.float64 if found.dtype.kind == "V" else found.dtype, np.float64))


def assert_same(found, expected, rtol=0):
    """The same elements as SciPy's result, and like it sparse or dense."""
    assert found.shape == expected.shape
    assert isinstance(found, plait.SparseMatrix | plait.SparseVector) == scipy.sparse.issparse(expected)
    np.testing.assert_allclose(dense(found), dense(expected), rtol=rtol)
    if isinstance(found, plait.SparseMatrix) and found._view.is_plain:
        assert_canonical(found)
