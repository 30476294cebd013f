"""Faults that users of other libraries have reported. The inputs are reduced from the reports."""

import numpy as np
import pytest

import plait
from tests.helpers import listed
from tests.tensor.helpers import grid


def test_similar_contractions_in_turn(contractor):  # cupy#7812, cupy#7318
    a, b = contractor.arrays(np.arange(16.0).reshape(2, 2, 2, 2), [[1.0, 2], [3, 4]])
    assert listed(contractor.einsum("ijkl,ik->jl", a, b)) == [[68, 78], [108, 118]]
    assert listed(contractor.einsum("ijkl,jl->ik", a, b)) == [[34, 54], [114, 134]]


def test_no_silent_tf32(contractor):  # pytorch#78275, jax#22557
    z, identity = contractor.array([0, 3.14], "float32"), contractor.xp.eye(2, dtype="float32")
    assert float(contractor.einsum("i,ij,j->", z, identity, z)) == pytest.approx(9.8596, rel=3e-7)
    a = contractor.xp.full((512, 512), 1 + 2**-20, "float32")
    assert (contractor.run(True, "ij,jk", a, contractor.xp.eye(512, dtype="float32")) == a).all()


def test_a_diagonal_times_a_matrix(contractor):  # Cytnx#21
    assert listed(contractor.einsum("i,ij->ij", *contractor.arrays([1.0, 2], [[1.0, 2], [3, 4]]))) == [[1, 2], [6, 8]]


def test_views_at_an_offset_after_aligned_ones(contractor):  # CUDA.jl#2407, ITensors.jl#1451
    x, buffer = contractor.xp.arange(16, dtype="float32"), contractor.xp.zeros(8, "float32")
    a = x[0:4].reshape(4, 1)
    assert listed(contractor.einsum("ik,jk->ji", a, x[4:5].reshape(1, 1), out=buffer[:4].reshape(1, 4))) == [
        [0, 4, 8, 12]
    ]
    assert listed(contractor.einsum("ik,jk->ji", a, x[3:4].reshape(1, 1), out=buffer[2:6].reshape(1, 4))) == [
        [0, 3, 6, 9]
    ]


def test_a_zero_stride_on_a_new_axis(contractor):  # gpu4pyscf#614
    assert listed(
        contractor.einsum("mn,ln->ml", contractor.array([1.0, 2, 3])[None, :], contractor.xp.ones((2, 3)))
    ) == [[6, 6]]


def test_bonds_of_extent_one(contractor):  # cuQuantum#201
    arguments = []
    for layer in ("ket", "bra"):
        for site, bonds in enumerate(grid(4)[:-2].split(",")):
            arguments += contractor.xp.ones((2,) + (1,) * len(bonds)), [site, *((layer, bond) for bond in bonds)]
    assert float(contractor.einsum(*arguments, [])) == 2**16


def test_more_than_25_axes(gpu_contractor):  # pytorch#64865, pytorch#70388
    a, b = (gpu_contractor.xp.ones((2,) * axes, "float32") for axes in (24, 28))
    found = gpu_contractor.einsum("abcdefghijklmnopqrstuvwx,egmpfybhdzAiqcBjaCrntoswxuDv->acijkluvwyzABCD", a, b)
    assert found.shape == (2,) * 15 and (found == 32768).all()


def test_a_tiny_contraction(contractor):  # CUDA.jl#2881
    a, b = contractor.xp.ones((5, 3, 4), "float32"), contractor.xp.ones((5, 3), "float32")
    assert listed(contractor.einsum("abc,ab->c", a, b)) == [15] * 4


def test_a_sum_over_no_axes(contractor):  # cupy#4023
    assert listed(contractor.einsum("i->i", contractor.xp.arange(8.0))) == [*range(8)]


def test_a_large_intermediate_is_sliced(contractor):  # cupy#4834, cupy#7180
    ones = contractor.xp.ones
    assert listed(contractor.einsum("ab,cbe,ae->ac", ones((4, 3)), ones((2, 3, 3)), ones((4, 3)))) == [[9, 9]] * 4
    rows = ones((100_000 if contractor.on_gpu else 10_000, 100))
    operands = rows, ones((20, 100, 100)), rows
    with contractor.plan("ab,cbe,ae->ac", *operands, memory_limit=64 << 20, tune=False) as plan:
        assert plan.workspace_bytes <= 64 << 20
        assert (plan(*operands) == 10_000).all()


def test_row_wise_dots_are_no_matrix_products(contractor):  # pytorch#101249, cupy#2904
    a = contractor.xp.ones((2**20, 2))
    for subscripts, expected in (("ab,ab->a", 2), ("ab,ab->ab", 1)):
        with contractor.plan(subscripts, a, a, tune=False) as plan:
            assert (plan(a, a) == expected).all()
            assert "gemm" not in plan.explain() and "matmul" not in plan.explain()


@pytest.mark.parametrize("gpu_contractor", [pytest.param("cutensor", marks=pytest.mark.gpu)], indirect=True)
def test_one_handle_serves_every_call(gpu_contractor, monkeypatch):  # Cytnx#1132
    from nvmath.bindings import cutensor

    a = gpu_contractor.xp.arange(512.0).reshape(8, 8, 8)
    monkeypatch.delattr(cutensor, "create")
    found = a
    for _ in range(999):
        found = gpu_contractor.einsum("abc->bca", found)
    assert (found == a).all()


def test_three_operands_go_in_pairs(contractor):  # nvmath-python#3
    a, b = contractor.xp.ones((512, 16384 if contractor.on_gpu else 1024)), contractor.xp.ones((512, 512))
    with contractor.plan("ig,ij,jg->g", a, b, a, tune=False) as plan:
        assert (plan(a, b, a) == 262144).all()
        assert contractor.backend == "cutensornet" or "  2. " in plan.explain()


@pytest.mark.gpu
def test_over_two_billion_elements(cupy):
    if cupy.cuda.Device().mem_info[0] < 12 << 30:
        pytest.skip("needs 12 GB")
    a = cupy.zeros((2**16 + 1, 2**15 + 8), "int8")
    a[-1, -1] = a[0, 1] = 3
    assert int(plait.einsum("ij->ji", a)[-1, -1]) == 3
    assert int(plait.einsum("ij,ij", a, a)) == 18
    product = plait.einsum("ij,jk->ik", a, cupy.ones((2**15 + 8, 8), "int8"))
    assert listed(product[[0, 1, -1]]) == [[3] * 8, [0] * 8, [3] * 8]
