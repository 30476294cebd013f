"""The layouts that only products with several columns have: clusters, sweeps and a dense copy."""

import numpy as np
import pytest
import scipy.sparse

import plait
from plait._backends.native.layouts import cluster_cut, sweep_layout
from plait._bench import matrices
from tests.emulator import not_emulated
from tests.helpers import LAYOUTS, assert_product, host, random_sparse, random_values, with_row_lengths
from tests.sparse.backends.rigs import rigs

LENGTHS = [0, 1, 3, 4, 5, 128, 129, 0, 1100, 2, 257, *[2, 9, 0] * 70]
every_layout = rigs("native clusters", "native sweeps", "native dense")


@pytest.fixture
def small_gpu(rig, monkeypatch):
    monkeypatch.setattr(rig.gpu, "multiprocessors", 1)
    monkeypatch.setattr(cluster_cut, "_BLOCK_BYTES", 20 << 10)
    monkeypatch.setattr(sweep_layout, "_MOST_SLOTS", 2)


@every_layout
@pytest.mark.parametrize(("dtype", "width"), [("f4", 5), ("f4", 47), ("f4", 64), ("f4", 164), ("c16", 9)])
def test_widths(rig, small_gpu, rng, dtype, width):
    rig.check(rng, with_row_lengths(rng, LENGTHS, 1200, dtype), width=width, conjugated=True)


@every_layout
def test_a_real_matrix_times_complex_columns(rig, rng):
    rig.check(rng, with_row_lengths(rng, LENGTHS, 1200, "f4"), "c8", width=2)


@every_layout
@pytest.mark.parametrize("width", [3, 72])
def test_halves(rig, small_gpu, rng, width):
    matrix = with_row_lengths(rng, LENGTHS, 1200, "f4")
    matrix.data, x = np.sign(matrix.data), rng.integers(-99, 100, (1200, width)).astype("f2")
    halves = matrix.copy()
    halves.data = halves.data.astype("f2")
    kernel, exact = rig.build(halves, width=width, may_capture=width < 8), matrix @ x.astype("f4")
    assert (rig.run(kernel, x) == exact.astype("f2")).all()
    assert (rig.run(kernel, x, 3.0, 1.0, 1) == (3 * exact + 1).astype("f2")).all()


@every_layout
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_other_layouts_than_the_planned_one(rig, rng, layout):
    matrix = with_row_lengths(rng, LENGTHS, 1200, "f4")
    rig.check_kernel(rng, rig.build(matrix, width=8), matrix, layout=layout)


@every_layout
@pytest.mark.parametrize("transposed", [False, True])
def test_new_values(rig, rng, transposed):
    matrix = with_row_lengths(rng, LENGTHS, 1200, "f4")
    kernel, stored = rig.build(matrix, width=8, transposed=transposed), matrix.T.tocsr() if transposed else matrix
    rig.set_values(kernel, stored, stored.data[::-1].copy())
    rig.check_kernel(rng, kernel, stored.T if transposed else stored)


@every_layout
@pytest.mark.parametrize("width", [5, 8])
@pytest.mark.parametrize(("alpha", "beta"), [(2.0, 0.0), (2.0, 1.0), (0.0, 0.0), (1e-50, 0.0)])
def test_what_is_not_finite_reaches_only_the_rows_that_store_its_column(rig, rng, width, alpha, beta):
    matrix, x = random_sparse(rng, (61, 50), "f4", 0.2), random_values(rng, (50, width), "f4")
    x[0, 0], x[7, 1], x[49, 4], matrix.data[-1] = np.nan, np.inf, -np.inf, np.inf
    with np.errstate(invalid="ignore"):
        expected = alpha * (matrix @ x) + beta
    np.testing.assert_allclose(rig.run(rig.build(matrix, width=width), x, alpha, beta, 1), expected, 1e-5, 1e-5)


@rigs("native clusters")
def test_rows_are_reordered_where_that_saves_loads(rig, small_gpu, rng, monkeypatch):
    monkeypatch.setattr(cluster_cut, "_CELL_ROWS", (64, 512))
    monkeypatch.setattr(cluster_cut, "_SEGMENT_ROWS", 700)
    grid = matrices.stencil27(np, 0.0008).to_scipy().astype("f4")
    order = rng.permutation(grid.shape[0])
    band = scipy.sparse.diags_array([1.0] * 5, offsets=range(5), shape=(900, 900), format="csr", dtype="f4")
    assert "reordered" in rig.check(rng, grid[order][:, order].sorted_indices(), width=32).description
    assert "neighbouring" in rig.check(rng, band, width=32).description


@rigs("native clusters")
def test_many_empty_rows(rig, rng):
    rig.check(rng, with_row_lengths(rng, [*[0] * 2500, 3, 1], 9, "f4"), width=8)


@rigs("native sweeps")
def test_several_sweeps(rig, small_gpu, rng):
    assert "3 sweeps" in rig.check(rng, with_row_lengths(rng, [*LENGTHS, *[7] * 400], 1200, "f4"), width=32).description


@rigs("native dense")
@pytest.mark.parametrize("column_major", [False, True])
@pytest.mark.parametrize("x_dtype", ["f4", "f8", "i1", "c8"])
def test_a_dense_copy_with_any_operand(rig, rng, column_major, x_dtype):
    matrix, layout = random_sparse(rng, (64, 200), "f4"), LAYOUTS["column-major" if column_major else "row-major"]
    kernel = rig.build(matrix, x_dtype, width=8, column_major=column_major, index_dtype="int64")
    rig.check_kernel(rng, kernel, matrix, layout=layout)


@pytest.mark.gpu
@not_emulated
def test_a_plan_for_a_pruned_layer_follows_operands_scalars_and_values(cupy, rng):
    source = random_sparse(rng, (700, 1500), "f4", 0.4)
    a, xs = plait.matrix(source, device="cuda"), [cupy.asarray(random_values(rng, (1500, 147), "f4")) for _ in range(3)]
    plan, y = plait.plan(plait.multiply, a, xs[0], tune=False), cupy.zeros((700, 147), "f4")
    assert "cuBLAS in a graph" in plan.explain()
    for x, found in zip(xs * 2, [plan(x) for x in xs * 2], strict=True):
        assert_product(found, source, x)
    assert_product(plan(xs[0], out=y, alpha=cupy.asarray(3, "f4")), source, xs[0], 3)
    old = host(y)
    a.set_values(a.values * 2)
    assert_product(plan(xs[0], out=y, beta=-1), source, xs[0], 2, -1, old)

    values = cupy.array(a.values)
    following = plait.plan(plait.multiply, a.with_values(values), xs[0], tune=False)
    values *= 2
    assert "cuBLAS" in following.explain()
    assert_product(following(xs[1]), source, xs[1], 4)

    stream = cupy.cuda.Stream(non_blocking=True)
    with stream:
        stream.begin_capture()
        plan(xs[1], out=y)
        graph = stream.end_capture()
        graph.launch()
    stream.synchronize()
    assert_product(y, source, xs[1], 2)
    plan.close()


@pytest.mark.gpu
@not_emulated
def test_a_memory_limit_rules_out_the_dense_copy_and_not_the_plan(cupy, rng):
    source, x = random_sparse(rng, (700, 1500), "f4", 0.4), cupy.asarray(random_values(rng, (1500, 128), "f4"))
    a = plait.matrix(source, device="cuda")
    with plait.plan(plait.einsum, "ij,jk->ik", a, x, memory_limit=8 << 20, tune=False) as plan:
        assert "single calls" not in plan.explain()
        assert plan.workspace_bytes <= 8 << 20
        assert_product(plan(x), source, x)
