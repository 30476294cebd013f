import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import plait
from tests.helpers import (
    DTYPES,
    SMALL,
    SMALL_X,
    VIEWS,
    assert_product,
    both_ways,
    host,
    listed,
    random_sparse,
    random_values,
    refused,
    with_row_lengths,
)


def test_operators(place):
    a, x = place.matrix(SMALL), place.array(SMALL_X)
    assert listed(a @ x) == [7, 6, 19]
    assert listed(a.T @ x) == listed(x @ a) == listed(plait.multiply(x, a)) == [13, 6, 17]
    assert listed(np.float64(2) * a @ x) == [14, 12, 38]
    assert listed(-a @ [1, 2, 3]) == [-7, -6, -19]


@both_ways
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("view", VIEWS)
def test_views(target, rng, planned, dtype, view):
    source = random_sparse(rng, (37, 53), dtype)
    a, dense = VIEWS[view][0](target.matrix(source)), VIEWS[view][1](source.toarray().astype("complex128"))
    x = target.array(random_values(rng, a.shape[1], dtype))
    y = target.call(planned, a, x)
    assert type(y) is type(x)
    assert y.dtype == a.dtype
    assert_product(y, dense, x)


@both_ways
@given(
    shape=st.tuples(st.integers(0, 70), st.integers(0, 70)),
    density=st.sampled_from([0, 0.05, 0.5, 1]),
    dtype=st.sampled_from(["float32", "complex128"]),
    view=st.sampled_from(["plain", "T", "H"]),
    scalars=st.tuples(st.sampled_from([1, 0, -2.5]), st.sampled_from([0, 1, 0.5])),
    steps=st.tuples(st.sampled_from([1, 3, -1]), st.sampled_from([1, 2, -2])),
    offset=st.integers(0, 3),
)
def test_against_dense(target, planned, shape, density, dtype, view, scalars, steps, offset):
    rng = np.random.default_rng([*shape, offset])
    source = random_sparse(rng, shape, dtype, density)
    a, dense = VIEWS[view][0](target.matrix(source)), VIEWS[view][1](source.toarray())
    buffers = [target.array(random_values(rng, 220, dtype)) for _ in steps]
    x, y = (buffer[offset:][::step][:n] for buffer, step, n in zip(buffers, steps, a.shape[::-1], strict=True))
    old_x, old_y, untouched = host(x).copy(), host(y).copy(), host(buffers[1]).copy()
    assert target.call(planned, a, x, out=y, alpha=scalars[0], beta=scalars[1]) is y
    assert_product(y, dense, old_x, *scalars, old_y)
    untouched[offset:][:: steps[1]][: len(y)] = host(y)
    assert listed(buffers[1]) == untouched.tolist()
    assert listed(x) == old_x.tolist()


@both_ways
@pytest.mark.parametrize(
    ("dtype", "x_dtype"),
    [
        *[("float32", other) for other in ("float64", "complex64", "complex128", "float16", "int8", "int64", "bool")],
        *[("float64", "float32"), ("float64", "complex64"), ("complex64", "float64"), ("complex128", "float32")],
    ],
)
def test_promotion_is_numpys(target, rng, planned, dtype, x_dtype):
    source = random_sparse(rng, (20, 30), dtype)
    x = target.array(random_values(rng, 30, x_dtype))
    y = target.call(planned, target.matrix(source), x)
    assert y.dtype == np.result_type(dtype, x_dtype)
    assert_product(y, source.toarray(), x)


def test_scalars_promote_as_in_numpy(target):
    a, x = target.matrix(SMALL, dtype="float32"), target.array(SMALL_X, "float32")
    assert target.multiply(a, x, alpha=2.0).dtype == "float32"
    assert target.multiply(a, x, alpha=np.float64(2)).dtype == "float64"
    assert listed(target.multiply(a, x, alpha=1j)) == [7j, 6j, 19j]
    assert listed(target.multiply(a, x, alpha=np.float64(2), out=x.copy())) == [14, 12, 38]


@both_ways
def test_complex_scalars(target, rng, planned):
    source, (x, old) = random_sparse(rng, (9, 9), "complex128"), random_values(rng, (2, 9), "complex128")
    y = target.call(planned, target.matrix(source), target.array(x), out=target.array(old), alpha=2 - 1j, beta=0.5j)
    assert_product(y, source.toarray(), x, 2 - 1j, 0.5j, old)


def test_a_wider_out_sets_the_precision(target):
    a = target.matrix(np.array([[1, 2**-30]], "float32"))
    assert listed(target.multiply(a, target.array([1, 1], "float32"), out=target.array([0.0]))) == [1 + 2**-30]


@both_ways
@pytest.mark.parametrize("view", ["plain", "T"])
@pytest.mark.parametrize("dense", [SMALL, SMALL * [[1], [0], [1]], SMALL * 0], ids=["full", "empty row", "empty"])
def test_beta_zero_never_reads_out(target, planned, view, dense):
    y = target.array([np.nan, np.inf, np.nan])
    target.call(planned, VIEWS[view][0](target.matrix(dense)), target.array(SMALL_X), out=y)
    assert listed(y) == (VIEWS[view][1](dense) @ SMALL_X).tolist()


@pytest.mark.filterwarnings("ignore:invalid value")
def test_stored_zeros_and_a_zero_alpha_still_multiply(target):
    a = plait.SparseMatrix.from_coo([0, 1], [0, 1], [0.0, 1.0], (2, 2), device=target.device)
    x = target.array([np.inf, 1])
    np.testing.assert_array_equal(host(target.multiply(a, x)), [np.nan, 1])
    np.testing.assert_array_equal(host(target.multiply(a, x, alpha=0)), [np.nan, 0])


@both_ways
@pytest.mark.parametrize(
    ("x_part", "y_part"),
    [np.s_[:3000, :3000], np.s_[:3000, 7:3007], np.s_[2999::-1, :3000], np.s_[::2, 1::2], np.s_[::2, 2999:5999]],
)
def test_out_may_overlap_x(target, rng, planned, x_part, y_part):
    source, before = with_row_lengths(rng, [5] * 3000, 3000), random_values(rng, 6000)
    buffer = target.array(before)
    target.call(planned, target.matrix(source), buffer[x_part], out=buffer[y_part], beta=2)
    assert_product(buffer[y_part], source, before[x_part], 1, 2, before[y_part])


@both_ways
def test_a_broadcast_x(target, planned):
    x = target.xp.broadcast_to(target.array(2.0), (3,))
    assert listed(target.call(planned, target.matrix(SMALL), x)) == [6, 6, 18]


@both_ways
@pytest.mark.parametrize("shape", [(0, 0), (0, 4), (4, 0), (4, 4)])
@pytest.mark.parametrize("view", ["plain", "T"])
def test_no_entries(target, planned, shape, view):
    a = VIEWS[view][0](target.matrix(scipy.sparse.csr_array(shape)))
    x, y = target.xp.ones(a.shape[1]), target.xp.ones(a.shape[0])
    assert listed(target.call(planned, a, x)) == [0] * a.shape[0]
    assert listed(target.call(planned, a, x, out=y, beta=3)) == [3] * a.shape[0]


@both_ways
@pytest.mark.parametrize("view", ["plain", "T"])
def test_deterministic_gives_the_same_bits(target, rng, planned, view):
    source = with_row_lengths(rng, [*rng.integers(0, 200, 2000), 9000], 9000, "float32")
    x = target.array(random_values(rng, source.shape[view == "plain"], "float32"))
    results = {
        host(target.call(planned, VIEWS[view][0](target.matrix(source)), x, deterministic=True)).tobytes()
        for _ in range(8)
    }
    assert len(results) == 1


def test_a_foreign_matrix_is_read_as_it_is_now(target):
    source = target.matrix(SMALL).to_scipy() if target.device == "cpu" else target.matrix(SMALL).to_cupy()
    x = target.array(SMALL_X)
    plan = target.plan(source, x)
    assert listed(target.multiply(source, x)) == [7, 6, 19]
    source.data *= 2
    assert listed(target.multiply(source, x)) == [14, 12, 38]
    assert listed(plan(x)) == [7, 6, 19]
    assert listed(target.multiply(source, x, out=source.data[:3])) == [14, 12, 38]


@pytest.mark.slow
def test_real_matrices(target, rng, workloads):
    for file in sorted((workloads / "real").glob("*.npz")):
        a, source = plait.read_matrix(file, device=target.device), scipy.sparse.load_npz(file)
        for view, reference in [(a, source), (a.H, source.conj().T)]:
            x = target.array(random_values(rng, view.shape[1], a.dtype))
            assert_product(target.call(False, view, x), reference, x)
            assert_product(target.call(True, view, x), reference, x)


@pytest.mark.gpu
@both_ways
def test_host_operands_of_gpu_work_come_back(gpu_target, planned):
    for a in (gpu_target.matrix(SMALL), plait.matrix(SMALL), scipy.sparse.csr_array(SMALL)):
        y = gpu_target.call(planned, a, SMALL_X, device="cuda")
        assert isinstance(y, np.ndarray)
        assert y.tolist() == [7, 6, 19]
        assert gpu_target.call(planned, a, SMALL_X, out=y[::-1], beta=1, device="cuda").tolist() == [26, 12, 26]


@pytest.mark.gpu
def test_gpu_operands_of_cpu_work_name_both_places(cupy):
    with refused(ValueError, "work is on cpu.*x is on cuda:0"):
        plait.matrix(SMALL) @ cupy.ones(3)
    with refused(ValueError, "work is on cpu.*out is on cuda:0"):
        plait.multiply(plait.matrix(SMALL), SMALL_X, out=cupy.ones(3))
    with refused(ValueError, "work is on cpu.*the matrix is on cuda:0"):
        plait.multiply(plait.matrix(SMALL, device="cuda"), SMALL_X, device="cpu")


@pytest.mark.parametrize(
    ("x", "options", "kind", "message"),
    [
        (np.ones(2), {}, ValueError, r"shape \(2, 3\) times an array of shape \(2,\).*must be 3.*\.T"),
        (np.ones((3, 1, 1)), {}, ValueError, "last but one dimension must be 3"),
        (np.array(["a", "b", "c"]), {}, TypeError, "the dense operand is <U1"),
        (np.ma.ones(3), {}, TypeError, "MaskedArray"),
        ("abc", {}, TypeError, "x is a str"),
        (SMALL_X, {"out": np.ones(3)}, ValueError, r"out has shape \(3,\)"),
        (SMALL_X, {"out": np.ones(2, "float32")}, TypeError, "out is float32"),
        (SMALL_X, {"out": np.ones(2), "alpha": 1j}, TypeError, "is complex128"),
        (SMALL_X, {"out": np.broadcast_to(0.0, 2)}, ValueError, "read-only"),
        (SMALL_X, {"out": np.lib.stride_tricks.as_strided(np.ones(1), (2,), (0,))}, ValueError, "broadcast"),
        (SMALL_X, {"out": [0, 0]}, TypeError, "out is a list"),
        (SMALL_X, {"beta": 1}, ValueError, "no out"),
        (SMALL_X, {"alpha": "2"}, TypeError, "alpha is a str"),
        (SMALL_X, {"backend": "mkl"}, ValueError, "choose from auto, native, cusparse, threads, scipy"),
        (SMALL_X, {"device": "gpu"}, ValueError, "not a device"),
        (SMALL_X, {"stream": "default"}, TypeError, "not a stream"),
        (SMALL_X, {"allocator": 5}, TypeError, "allocator is a int"),
    ],
)
def test_bad_calls(place, x, options, kind, message):
    a = place.matrix(SMALL[:2])
    with refused(kind, message):
        plait.multiply(a, x, **options)
    assert (a @ SMALL_X).tolist() == [7, 6]


def test_a_named_back_end_runs_or_raises(place):
    other = "native" if place.device == "cpu" else "scipy"
    with refused(ValueError, f"{other}: declined: it runs on"):
        plait.multiply(place.matrix(SMALL), SMALL_X, backend=other)
