"""A sparse matrix times a dense one, and scalars that are arrays."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import plait
from tests.helpers import (
    LAYOUTS,
    SMALL,
    SMALL_X,
    assert_product,
    both_ways,
    host,
    keep_busy,
    listed,
    random_sparse,
    random_values,
    refused,
    viewed,
    with_row_lengths,
)


@both_ways
@pytest.mark.parametrize("x_layout", LAYOUTS)
@pytest.mark.parametrize("y_layout", LAYOUTS)
def test_layouts(target, rng, planned, x_layout, y_layout):
    source, x, old = random_sparse(rng, (9, 14)), random_values(rng, (14, 6)), random_values(rng, (9, 6))
    y = LAYOUTS[y_layout](target.array(old))
    assert target.call(planned, target.matrix(source), LAYOUTS[x_layout](target.array(x)), out=y, alpha=2, beta=-1) is y
    assert_product(y, source, x, 2, -1, old)


@pytest.mark.parametrize("planned_for", ["row-major", "padded columns", "strided"])
def test_a_plan_takes_other_layouts(target, rng, planned_for):
    source, x = random_sparse(rng, (9, 14), "float32"), target.array(random_values(rng, (14, 8), "float32"))
    plan = target.plan(target.matrix(source), LAYOUTS[planned_for](x))
    for layout in LAYOUTS.values():
        assert_product(plan(layout(x)), source, x)
        assert_product(plan(x, out=layout(target.xp.full((9, 8), np.nan, "float32"))), source, x)


@both_ways
@given(
    shape=st.tuples(st.integers(0, 20), st.integers(0, 20)),
    width=st.sampled_from([0, 1, 2, 5, 16, 70]),
    density=st.sampled_from([0, 0.3, 1]),
    dtype=st.sampled_from(["float32", "complex128"]),
    view=st.sampled_from(["plain", "T", "H", "scaled"]),
    layouts=st.tuples(*[st.sampled_from([*LAYOUTS])] * 2),
    scalars=st.tuples(st.sampled_from([1, 0, -2.5]), st.sampled_from([0, 1, 0.5])),
    from_left=st.booleans(),
)
def test_against_dense(target, planned, shape, width, density, dtype, view, layouts, scalars, from_left):
    rng = np.random.default_rng([*shape, width])
    source = random_sparse(rng, shape, dtype, density)
    a, dense = viewed(view, target.matrix(source), source)
    dense = dense.T if from_left else dense
    old, x = (random_values(rng, (rows, width), dtype) for rows in dense.shape)
    given_x, y = (
        LAYOUTS[layout](target.array(each.T if from_left else each))
        for layout, each in zip(layouts, (x, old), strict=True)
    )
    operands = (given_x, a) if from_left else (a, given_x)
    fresh = target.run(planned, plait.multiply, *operands)
    assert target.run(planned, plait.multiply, *operands, out=y, alpha=scalars[0], beta=scalars[1]) is y
    assert_product(fresh.T if from_left else fresh, dense, x)
    assert_product(y.T if from_left else y, dense, x, *scalars, old)


@both_ways
@pytest.mark.parametrize(
    ("dtype", "x_dtype"),
    [
        ("float32", "float64"),
        ("float64", "complex64"),
        ("complex64", "float64"),
        ("float32", "float16"),
        ("float32", "int8"),
    ],
)
def test_promotion_is_numpys(target, rng, planned, dtype, x_dtype):
    source, x = random_sparse(rng, (20, 30), dtype), target.array(random_values(rng, (4, 30), x_dtype))
    for operand in (x.T, x.T.copy()):
        y = target.call(planned, target.matrix(source), operand)
        assert y.dtype == np.result_type(dtype, x_dtype)
        assert_product(y, source.toarray(), operand)


def test_operators(place):
    a, x = place.matrix(SMALL), place.array(SMALL.T + 1)
    for _ in range(2):
        assert listed(a @ x) == (SMALL @ (SMALL.T + 1)).tolist()
        assert listed(x @ a) == ((SMALL.T + 1) @ SMALL).tolist()
        assert listed(a @ x[0]) == (SMALL @ (SMALL.T + 1)[0]).tolist()
    assert ([[1, 2, 3]] @ a).tolist() == [[13, 6, 17]]


@both_ways
@pytest.mark.parametrize("y_part", [np.s_[:, :4], np.s_[:, 2:6], np.s_[:, 4:], np.s_[::-1, 3:7]])
def test_out_may_overlap_x(target, rng, planned, y_part):
    source, before = with_row_lengths(rng, [5] * 2000, 2000), random_values(rng, (2000, 8))
    buffer = target.array(before)
    target.call(planned, target.matrix(source), buffer[:, :4], out=buffer[y_part], beta=2)
    assert_product(buffer[y_part], source, before[:, :4], 1, 2, before[y_part])


@both_ways
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_nans_spread_as_in_scipy(target, planned, order):
    a, x = target.matrix([[1, 0], [0, 1], [0, 0]]), target.xp.array([[np.nan, 1], [2, 3]], order=order)
    y = target.xp.full((3, 2), np.nan, order=order)
    np.testing.assert_array_equal(host(target.call(planned, a, x, out=y)), [[np.nan, 1], [2, 3], [0, 0]])
    np.testing.assert_array_equal(host(target.call(planned, a, x, alpha=0)), [[np.nan, 0], [0, 0], [0, 0]])
    a, x = target.matrix(np.eye(2, dtype="f4")), x.astype("f4")
    np.testing.assert_array_equal(host(target.call(planned, a, x, alpha=1e-50)), [[np.nan, 0], [0, 0]])


@both_ways
@pytest.mark.parametrize("view", ["plain", "T"])
def test_long_rows_give_the_same_bits(target, rng, planned, view):
    source = with_row_lengths(rng, [*rng.integers(0, 200, 600), 9000], 9000, "float32")
    a, reference = (target.matrix(source), source) if view == "plain" else (target.matrix(source).T, source.T)
    x = target.array(random_values(rng, (a.shape[1], 12), "float32"))
    results = [target.call(planned, a, x, deterministic=True) for _ in range(5)]
    assert len({host(each).tobytes() for each in results}) == 1
    assert_product(results[0], reference, x)


def test_a_matrix_remembers_only_so_many_widths(place):
    a = place.matrix(SMALL)
    for width in range(1, 40):
        assert listed(a.T @ place.xp.ones((3, width))) == [[5] * width, [3] * width, [7] * width]
    assert len(a._plans.histories) <= (1 if place.device == "cpu" else 12)


def test_a_matrix_keeps_only_so_many_copies(place):
    a = place.matrix(np.ones((60, 60)))
    for scale in range(2, 14):
        assert listed((scale * a).triangle("upper", unit_diagonal=True) @ np.ones(60))[-2] == scale + 1
    assert len(a._plans.histories) == 4


@pytest.mark.gpu
def test_buffers_leave_out_the_padding_of_a_few_columns(cupy, gpu_target):
    a, wide = gpu_target.matrix(scipy.sparse.eye_array(1000)), cupy.ones((1000, 2000))
    for operation, matrix in [(plait.multiply, a), (plait.triangular_solve, a.triangle("lower"))]:
        with plait.plan(operation, matrix, wide[:, :4], out=wide[:, 4:8], backend=gpu_target.backend) as plan:
            assert set(listed(plan(wide[:, :4], out=wide[:, 4:8], alpha=cupy.array(2.0)).ravel())) == {2}
            assert plan.workspace_bytes < wide.nbytes / 20


@pytest.mark.slow
def test_real_matrices(target, rng, workloads):
    for file in sorted((workloads / "real").glob("*.npz")):
        a, source = plait.read_matrix(file, device=target.device), scipy.sparse.load_npz(file)
        x = target.array(random_values(rng, (a.shape[0], 3), a.dtype))
        assert_product(target.multiply(a.H, x), source.conj().T, x)


@pytest.mark.gpu
@both_ways
def test_host_operands_of_gpu_work_come_back(gpu_target, planned):
    y = gpu_target.run(planned, plait.multiply, SMALL[:2], plait.matrix(SMALL), device="cuda")
    assert isinstance(y, np.ndarray)
    assert y.tolist() == (SMALL[:2] @ SMALL).tolist()


@pytest.mark.parametrize(
    ("operands", "out", "message"),
    [
        (lambda a: (a, np.ones((2, 5))), None, r"shape \(2, 3\) times an array of shape \(2, 5\)"),
        (lambda a: (np.ones((5, 3)), a), None, r"array of shape \(5, 3\) times a matrix of shape \(2, 3\)"),
        (lambda a: (np.ones((5, 2)), a), np.ones((3, 5)), r"out has shape \(3, 5\).*gives \(5, 3\)"),
        (lambda a: (a, np.ones((3, 1))), np.ones(2), r"out has shape \(2,\).*gives \(2, 1\)"),
    ],
)
def test_shapes_that_do_not_fit(operands, out, message):
    with refused(ValueError, message):
        plait.multiply(*operands(plait.matrix(SMALL[:2])), out=out)


@both_ways
@pytest.mark.parametrize("x", [SMALL_X, SMALL], ids=["vector", "matrix"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128", "int32", "int64"])
def test_scalars_may_be_arrays(target, planned, x, dtype):
    alpha, beta = target.array(2 + 1j if dtype[0] == "c" else 2, dtype), target.array([-3], dtype)
    y = target.xp.ones(x.shape, complex)
    target.call(planned, 0.5j * target.matrix(SMALL), target.array(x), out=y, alpha=alpha, beta=beta)
    assert listed(y) == (0.5j * alpha.item() * SMALL @ x - 3).tolist()


def test_a_plan_reads_array_scalars_at_each_call(target):
    x, y, (alpha, beta) = target.array(SMALL_X), target.xp.full(3, np.nan), (target.array(2.0), target.array(0.0))
    plan = target.plan(target.matrix(SMALL), x, out=y, alpha=alpha, beta=beta)
    assert listed(plan(x, out=y)) == [14, 12, 38]
    alpha[...], beta[...] = -1, 1
    assert listed(plan(x, out=y)) == [7, 6, 19]
    assert listed(plan(x, out=y, alpha=y[:1], beta=y[1:2])) == [91, 78, 247]


@pytest.mark.gpu
@both_ways
@pytest.mark.parametrize("x", [SMALL_X, SMALL], ids=["vector", "matrix"])
def test_the_host_does_not_wait_for_a_scalar(cupy, gpu_target, planned, x):
    a, given, y, alpha = gpu_target.matrix(SMALL), cupy.array(x), cupy.zeros(x.shape), cupy.ones(())
    call = (
        gpu_target.plan(a, given, alpha=alpha) if planned else lambda x, **options: gpu_target.multiply(a, x, **options)
    )
    with cupy.cuda.Stream() as stream:
        for milliseconds in (0, 200):
            keep_busy(cupy, stream, milliseconds)
            alpha += 1
            call(given, out=y, alpha=alpha)
        assert not stream.done
        assert listed(y) == (3 * SMALL @ x).tolist()


@pytest.mark.gpu
def test_scalars_of_pytorch_and_their_refusals(cupy, gpu_target):
    torch = pytest.importorskip("torch")
    a, x, alpha = gpu_target.matrix(SMALL), torch.tensor(SMALL_X, device="cuda"), torch.tensor(1 + 2j, device="cuda")
    assert listed(gpu_target.multiply(a, x, alpha=alpha.conj())) == [7 - 14j, 6 - 12j, 19 - 38j]
    assert listed(gpu_target.multiply(a, x, alpha=alpha.conj().imag)) == [-14, -12, -38]
    with refused(ValueError, "work is on cpu.*alpha is on cuda:0"):
        plait.multiply(plait.matrix(SMALL), SMALL_X, alpha=alpha)
    with refused(ValueError, "plan works on cpu.*alpha is on cuda:0"):
        plait.plan(plait.multiply, plait.matrix(SMALL), SMALL_X)(SMALL_X, alpha=alpha.real)
    with refused(TypeError, "alpha is float16"):
        plait.multiply(a, x, alpha=cupy.ones((), "float16"))


def test_bad_scalars(place):
    a = place.matrix(SMALL)
    with refused(ValueError, r"alpha has shape \(2,\)"):
        plait.multiply(a, SMALL_X, alpha=place.xp.ones(2))
    with refused(TypeError, "alpha is an array of object"):
        plait.multiply(a, SMALL_X, alpha=np.array([1j], object))
    with refused(ValueError, "alpha is too large"):
        plait.multiply(a, SMALL_X, alpha=10**400)
