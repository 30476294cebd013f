"""Bugs that other libraries' users have reported."""

import os

import numpy as np
import pytest
import scipy.sparse.linalg

import plait
from plait._core.choice import Backend
from tests.helpers import (
    SMALL,
    SMALL_X,
    assert_product,
    both_ways,
    host,
    listed,
    random_sparse,
    random_values,
    solvable,
)


@both_ways
def test_beta_other_than_zero_or_one(target, planned):  # pytorch/pytorch#55917
    a, y = target.matrix(scipy.sparse.coo_array(SMALL)), target.xp.full(3, 10.0)
    assert listed(target.call(planned, a, target.xp.ones(3), out=y, alpha=2, beta=0.5)) == [11, 11, 23]


@both_ways
def test_a_vector_from_a_transposed_array(target, planned):  # jax-ml/jax#7533
    x = target.xp.arange(1.0, 10).reshape(3, 3).T[1]
    assert listed(target.call(planned, target.matrix(SMALL), x)) == [18, 15, 48]


@both_ways
def test_unsorted_triplets(target, planned):  # JuliaGPU/CUDA.jl#1407
    arrays = map(target.array, ([2, 0, 1, 0, 2], [2, 0, 1, 2, 0], [5, 1, 3, 2, 4]))
    a = plait.SparseMatrix.from_coo(*arrays, (3, 3))
    assert listed(target.call(planned, a, target.array(SMALL_X))) == [7, 6, 19]


def test_two_matrices_on_one_workspace_pool(target):  # COPT-Public/cuPDLP-C#32
    options = {} if target.device == "cpu" else {"allocator": target.xp.cuda.MemoryPool().malloc}
    a, b, x = target.matrix(SMALL), target.matrix([[0, 1, 0], [0, 0, 2], [3, 0, 0]]), target.array(SMALL_X)
    plan_a, plan_b = target.plan(a, x, **options), target.plan(b, x, **options)
    for _ in range(5):
        assert listed(plan_a(x)) == listed(target.multiply(a, x, **options)) == [7, 6, 19]
        assert listed(plan_b(x)) == listed(target.multiply(b, x, **options)) == [2, 6, 3]


def test_the_same_bits_fifty_times(target, rng):  # cupy/cupy#9323
    a = target.matrix(random_sparse(rng, (1000, 1000), "float32", 0.25))
    x = target.array(random_values(rng, 1000, "float32"))
    assert len({host(target.multiply(a, x, deterministic=True)).tobytes() for _ in range(50)}) == 1


@both_ways
def test_out_that_is_not_16_byte_aligned(target, planned):  # trilinos/Trilinos#11926
    buffer = target.xp.zeros(4)
    target.call(planned, target.matrix(SMALL), target.array(SMALL_X), out=buffer[1:])
    assert listed(buffer) == [0, 7, 6, 19]


def test_a_column_past_2_to_the_31(target):  # cupy/cupy#9490
    a = plait.SparseMatrix.from_coo([0], [2**31], np.float32([3]), (1, 2**31 + 1), device=target.device)
    assert listed(a.indices) == a.to_scipy().indices.tolist() == [2**31]
    if target.backend == "native":  # the others would copy x, at 8 GB
        x = target.xp.zeros(2**31 + 1, "int8")
        x[-1] = 2
        assert listed(target.multiply(a, x)) == [6]


@both_ways
def test_an_empty_matrix_still_scales_out(target, planned):  # CuPy 14.2 zeroes it
    a, y = target.matrix(scipy.sparse.csr_array((2, 2))), target.array([1.0, 2])
    assert listed(target.call(planned, a, target.xp.ones(2), out=y, beta=3)) == [3, 6]


@both_ways
def test_more_duplicates_than_positions(target, planned):  # cuSPARSE refuses the descriptor
    a = plait.SparseMatrix.from_coo([0] * 5, [0] * 5, [1] * 5, (2, 2), device=target.device)
    assert listed(target.call(planned, a, target.xp.ones(2))) == [5, 0]


@pytest.mark.parametrize("format", ["csr", "csc"])
@both_ways
def test_the_adjoint_of_a_complex_matrix(target, planned, format):  # wrong in cuSPARSE for CSC, seen through CUDA.jl
    a = target.matrix(scipy.sparse.csr_array([[1j, 2], [0, 3 - 1j]]).asformat(format))
    assert listed(target.call(planned, a.H, target.array([1, 1j]))) == [-1j, 1 + 3j]


@both_ways
@pytest.mark.parametrize("rows", [1_048_561, 2**19 + 1])
def test_more_dense_columns_than_a_launch_grid_has(target, planned, rows):  # cupy/cupy#9850
    y = target.run(planned, plait.multiply, target.xp.ones((rows, 2)), target.matrix([[1, 2], [0, 3]]))
    assert (host(y) == [1, 5]).all()


@pytest.mark.gpu
@both_ways
def test_just_over_2_to_the_31_products(gpu_target, planned):  # cupy/cupy#10033
    x = gpu_target.matrix(np.ones((2048, 1025)))
    product = gpu_target.run(planned, plait.multiply, x.T, x)
    assert product.nnz == 1025**2
    assert (host(product.values) == 2048).all()


@both_ways
def test_beta_other_than_zero_or_one_with_two_columns(target, planned):  # pytorch/pytorch#55917
    a, y = target.matrix(scipy.sparse.coo_array(SMALL)), target.xp.full((3, 2), 10.0)
    assert listed(target.call(planned, a, target.xp.ones((3, 2)), out=y, alpha=2, beta=0.5)) == [
        [11, 11],
        [11, 11],
        [23, 23],
    ]


@both_ways
def test_a_transposed_dense_operand(target, rng, planned):  # jax-ml/jax#7533, uxlfoundation/oneMath#527
    x = target.xp.arange(1.0, 10).reshape(3, 3)
    assert listed(target.call(planned, target.matrix(SMALL), x.T)) == [[7, 16, 25], [6, 15, 24], [19, 46, 73]]
    source, x = random_sparse(rng, (4, 6), density=0.8), target.array(random_values(rng, (5, 6)))
    assert_product(target.call(planned, target.matrix(source), x.T, deterministic=True), source, x.T)


def test_the_same_bits_many_times_with_a_thousand_columns(target, rng):  # cupy/cupy#9323
    a = target.matrix(random_sparse(rng, (1000, 1000), "float32", 0.25))
    x = target.array(random_values(rng, (1000, 1000), "float32"))
    turns = 10 if target.device == "cpu" else 50
    assert len({hash(host(target.multiply(a, x, deterministic=True)).tobytes()) for _ in range(turns)}) == 1


@both_ways
def test_a_single_column_of_a_batch(target, planned):  # NVIDIA/CUDALibrarySamples#209
    a, batch = target.matrix(SMALL), target.array([SMALL_X, SMALL_X]).T.copy()
    found = [listed(target.call(planned, view, batch[:, at : at + 1])) for at, view in enumerate([a, 2 * a])]
    assert found == [[[7], [6], [19]], [[14], [12], [38]]]


@both_ways
def test_a_hundred_solves_take_one_analysis(target, rng, monkeypatch, planned):  # cupy/cupy#8580
    source, asked, offers = solvable(rng, 200), [], Backend.offers
    monkeypatch.setattr(Backend, "offers", lambda backend, problem: asked.append(problem) or offers(backend, problem))
    a, sides = target.matrix(source), random_values(rng, (100, 200))
    plan = planned and plait.plan(
        plait.triangular_solve, a.triangle("lower"), target.array(sides[0]), backend=target.backend
    )
    found = [
        host(plan(b) if plan else target.run(False, plait.triangular_solve, a.triangle("lower"), b))
        for b in target.array(sides)
    ]
    assert len(asked) == 1
    expected = scipy.sparse.linalg.spsolve_triangular(scipy.sparse.tril(source, format="csr"), sides.T).T
    np.testing.assert_allclose(found, expected, atol=1e-14)


def test_the_gradient_of_a_large_identity_is_never_dense(target):  # pytorch/pytorch#41128
    identity, ones = target.matrix(scipy.sparse.eye_array(110_000, format="coo")), target.xp.ones((110_000, 4))
    with plait.plan(plait.sampled_multiply, identity, ones, ones.T, backend=target.backend) as plan:
        assert set(listed(plan(ones, ones.T).values)) == {4}
        assert plan.workspace_bytes < 4 * ones.nbytes


def test_a_product_with_over_four_million_rows(target):  # ginkgo-project/ginkgo#1794
    size = 4_194_305
    d = target.matrix(scipy.sparse.diags_array([1.0, -1], offsets=[0, 1], shape=(size, size + 1), format="csr"))
    expected = scipy.sparse.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(size, size), format="csr")
    found = target.multiply(d, d.T).to_scipy()
    assert all(np.array_equal(getattr(found, name), getattr(expected, name)) for name in ("indptr", "indices", "data"))


@pytest.mark.gpu
@pytest.mark.skipif(not os.environ.get("PLAIT_TEST_HUGE"), reason="needs 60 GB of GPU memory; set PLAIT_TEST_HUGE=1")
def test_more_than_2_to_the_31_entries(cupy, gpu_target):  # cupy/cupy#9490
    rows, columns = 2049, 2**20
    cupy.get_default_memory_pool().free_all_blocks()
    indices, values = cupy.empty((rows, columns), "int64"), cupy.ones((rows, columns), "float32")
    indices[...], values[-1] = cupy.arange(columns), 2
    a = plait.SparseMatrix.from_csr(
        cupy.arange(rows + 1) * columns, indices.ravel(), values.ravel(), (rows, columns), copy=False
    )
    assert a.nnz == 2**31 + 2**20
    expected = np.array([columns] * 2048 + [2 * columns])
    x = cupy.ones((columns, 1), "float32") * cupy.array([1, 2, 4, 8], "float32")
    assert listed(gpu_target.multiply(a, x[:, 0].copy())) == expected.tolist()
    a._plans.forget()
    assert listed(gpu_target.multiply(a, x)) == np.outer(expected, [1, 2, 4, 8]).tolist()
    if gpu_target.backend == "native":  # cuSPARSE would need a transposed copy
        assert set(listed(gpu_target.multiply(a.T, cupy.ones(rows, "float32")))) == {2050}
