"""Bugs that other libraries' users have reported, as they bear on a matrix times a vector."""

import numpy as np
import pytest
import scipy.sparse

import plait
from tests.helpers import SMALL, SMALL_X, both_ways, host, listed, random_sparse, random_values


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
