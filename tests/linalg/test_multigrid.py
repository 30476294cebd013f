"""`amg` is a good preconditioner for what it is meant for, and a harmless one for the rest."""

import gc
import re
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg as theirs

import plait
from plait import linalg
from plait._backends.scipy.multigrid import chunks
from plait._backends.threads import multigrid as threads
from plait._bench import systems
from plait._errors import UnsuitableMatrixError
from tests.emulator import not_emulated
from tests.helpers import DTYPES, counted_calls, host, keep_busy, random_values, refused
from tests.linalg.problems import (
    assert_solves,
    badly_scaled,
    convection,
    in_type,
    neumann,
    poisson,
    relative_residual,
    right_side,
    second_difference,
    tolerance_for,
)


def iterations(place, a, m, b=None, method="cg"):
    b, rtol = right_side(a) if b is None else b, 10 * tolerance_for(a.dtype)
    options = {"method": method, "preconditioner": m, "rtol": rtol, "maxiter": 1000}
    with plait.plan(linalg.solve, place.matrix(a), place.array(b), **options) as plan:
        assert relative_residual(a, plan(place.array(b)), b) <= 1.05 * rtol
        return plan.iterations


def levels(m):
    """Gives the rows of each."""
    return [int(each.replace(",", "")) for each in re.findall(r"^ +\d+ +([\d,]+)", m.explain(), re.MULTILINE)]


def laplacian(graph, shift=0.0):
    graph = sp.triu(graph, 1) + sp.triu(graph, 1).T
    return sp.csr_array(sp.diags_array(graph.sum(axis=1) + shift) - graph)


def star(nodes):
    return sp.coo_array((np.ones(nodes), (np.zeros(nodes, int), np.arange(nodes))), shape=(nodes, nodes))


def elastic_cube(side):
    a, modes = systems.elastic_cube(np, side)
    return a.to_scipy(), modes


def phases_of(a):
    """Gives the near-null vector that `in_type` makes of the constant."""
    return np.exp(1j * np.arange(a.shape[0]) ** 2) if a.dtype.kind == "c" else None


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("make", "method"), [(poisson, "cg"), (convection, "gmres")])
def test_a_few_iterations_in_every_type(place, make, method, dtype):
    a = in_type(make(36), dtype)
    m = linalg.amg(place.matrix(a), phases_of(a))
    assert len(levels(m)) == 3 and m.dtype == dtype
    assert iterations(place, a, m, method=method) <= 15


HARD = {
    "jumps": lambda: (systems.jumps(np, 16, 4).to_scipy(), {}),
    "rough": lambda: (systems.jumps(np, 14, 1).to_scipy(), {}),
    "anisotropy": lambda: (systems.anisotropic(np, 16).to_scipy(), {}),
    "scaled rows": lambda: (badly_scaled(poisson(14, 3), 1), {}),
    "negative": lambda: (-poisson(40), {}),
    "elasticity": lambda: ((made := elastic_cube(10))[0], {"near_nullspace": made[1], "block_size": 3}),
}


@pytest.mark.parametrize("name", [*HARD, "wang4"])
def test_about_as_few_iterations_as_pyamg(place, request, name):
    pyamg = pytest.importorskip("pyamg")
    if name in HARD:
        a, options = HARD[name]()
    else:
        a, options = sp.csr_array(sp.load_npz(request.getfixturevalue("workloads") / "systems" / f"{name}.npz")), {}
    smoother, symmetry, method = ("jacobi", {"iterations": 2, "omega": 4 / 3}), "hermitian", "cg"
    if name == "wang4":
        symmetry, method = "nonsymmetric", "gmres"
    peer = pyamg.smoothed_aggregation_solver(
        sp.bsr_matrix(a, blocksize=(3, 3)) if options else sp.csr_matrix(a), options.get("near_nullspace"),
        symmetry=symmetry, presmoother=smoother, postsmoother=smoother, max_coarse=50,
    )  # fmt: skip
    allowed = 1.5 * iterations(type(place)("scipy"), a, peer.aspreconditioner(), method=method)
    assert iterations(place, a, linalg.amg(place.matrix(a), **options), method=method) <= allowed


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_the_cycle_is_hermitian_and_definite_and_has_its_adjoint(place, dtype):
    a = in_type(poisson(13), dtype)
    dense = linalg.amg(place.matrix(a), phases_of(a)) @ np.eye(169)
    np.testing.assert_allclose(dense, dense.conj().T, atol=1e-13)
    values = np.linalg.eigvals(dense @ a).real
    assert values.min() > 0.4 and values.max() < 1.201
    a = in_type(convection(36), dtype)
    m, (x, y) = linalg.amg(place.matrix(a), block_size=2), right_side(a, 2).T
    np.testing.assert_allclose(np.vdot(y, m @ x), np.vdot(m.rmatvec(y), x), rtol=1e-11)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["rough", "elasticity"])
def test_a_gpu_makes_the_hosts_hierarchy(name):
    a, options = HARD[name]()
    a = badly_scaled(a, 0.01)  # so that no two connections tie
    here, there = (linalg.amg(a, **options, device=device) for device in ("cpu", "cuda"))
    assert levels(here)[:2] == levels(there)[:2]
    # Their estimates of the eigenvalues start from different vectors.
    assert np.linalg.norm(here @ (b := right_side(a)) - there @ b) <= 0.1 * np.linalg.norm(here @ b)


def test_rigid_body_modes_pay_wherever_the_body_is(place):
    a, modes = elastic_cube(8)
    far = modes + 1e6 * np.roll(modes, 3, axis=1) * (np.arange(6) >= 3)
    counts = [iterations(place, a, linalg.amg(place.matrix(a), each, 3)) for each in (None, modes, place.array(far))]
    assert counts[0] >= 1.3 * counts[1] and abs(counts[2] - counts[1]) <= 1


def test_incomplete_blocks_fixed_unknowns_and_repeated_modes(place):
    a, modes = elastic_cube(7)
    is_free = sp.diags_array(1.0 * ~np.isin(np.arange(a.shape[0]), 3 * np.arange(0, 343, 7)))
    a = sp.csr_array(1e9 * (is_free @ a @ is_free) + (sp.eye_array(a.shape[0]) - is_free))
    a.eliminate_zeros()
    assert iterations(place, a, linalg.amg(place.matrix(a), np.c_[modes, modes[:, 1] - modes[:, 4]], 3)) <= 20


@pytest.mark.parametrize(("block", "extra"), [(9, 11), (9, 100_000), (0, 100_000), (1000, 3000)])
def test_decoupled_rows_are_left_to_the_smoother(place, block, extra):
    a = sp.block_diag([*[second_difference(block or 1)] * bool(block), 4 * sp.eye_array(extra)], format="csr")
    m, b = linalg.amg(place.matrix(a)), np.ones(block + extra)
    assert max(levels(m)[1:], default=0) <= block / 2
    x, info = linalg.cg(place.matrix(a), place.array(b), M=m, rtol=1e-10, maxiter=30)
    steps = np.arange(1, block + 1)
    np.testing.assert_allclose(host(x), np.r_[steps * (block + 1 - steps) / 2, np.full(extra, 0.25)], rtol=1e-7)
    assert not info


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("sides", [[9], [40], [30, 3, 2, 2, 12], [3] * 200], ids=["dense", "one", "five", "many"])
def test_singular_neumann_problems(place, sides, dtype):
    a = sp.block_diag([0.1 * (1 + number) * neumann(side) for number, side in enumerate(sides)], "csr", dtype)
    assert iterations(place, a, linalg.amg(place.matrix(a)), a @ right_side(a)) <= 17


def test_islands_that_conduct_far_better_than_single_precision_resolves(place):
    islands = np.kron(np.pad(np.random.default_rng(0).random((10, 10)) < 0.2, 1), np.ones((4, 4)))
    a = systems.diffusion(np, np.pi * 1e10**islands).to_scipy()
    m, x = linalg.amg(place.matrix(a)), np.sin(np.arange(a.shape[0]) / 300)
    found, _ = linalg.cg(place.matrix(a), a @ x, rtol=1e-15, maxiter=30, M=m)
    np.testing.assert_allclose(found, x, atol=1e-3)


def test_a_floating_elastic_body(place):
    a, modes = elastic_cube(6)
    pull = a @ modes  # only at the clamped face
    a = sp.csr_array(a - sp.csr_array(pull.round(12)) @ sp.csr_array(np.linalg.solve(modes.T @ pull, pull.T.round(12))))
    assert iterations(place, a, linalg.amg(place.matrix(a), modes, 3), a @ right_side(a)) <= 25


def test_matrices_that_are_not_like_meshes(place, rng):
    ends = rng.integers(0, 3000, (2, 24_000))
    for a, said in [
        (laplacian(sp.coo_array((rng.random(24_000), ends), shape=(3000, 3000)), 1e-3), "plain aggregates"),
        (laplacian(star(5000), 1e-3), "dense inverse"),
        (laplacian(1e-2 * star(5000) + sp.eye_array(5000, k=1), 1e-6), "dense inverse"),
        (poisson(30) + 100 * sp.eye_array(900), "only smoothed"),
        (sp.block_diag([poisson(20), sp.csr_array((300, 300))], format="csr"), "dense inverse"),
    ]:
        m = linalg.amg(place.matrix(a))
        assert said in m.explain() and float(re.search(r"complexity: (\S+)", m.explain())[1]) < 2.5
        assert iterations(place, a, m, a @ right_side(a)) <= 20


def test_a_node_of_blocks_with_many_neighbours(place):
    a = laplacian(sp.eye_array(1700, k=1) + 0.01 * star(1700), 1e-4)
    a = sp.csr_array(sp.kron(a, [[2.0, 1], [1, 2]]))
    assert iterations(place, a, linalg.amg(place.matrix(a), block_size=2)) <= 25


def test_more_modes_than_an_aggregate_has_rows(place):
    m = linalg.amg(place.matrix(a := second_difference(300)), np.vander(np.linspace(-1, 1, 300), 5))
    assert levels(m)[1] > 300 and iterations(place, a, m) <= 10


@pytest.mark.parametrize("sizes", [(1, 0.03), (1, 1, 0.03), (1, 0.03, 0.03)])
def test_stretched_elements(place, sizes):
    side = 50 if len(sizes) == 2 else 14
    mass = abs(stiffness := second_difference(side)) + 2 * sp.eye_array(side)
    terms = [
        [stiffness / size if axis == own else mass * size for axis, size in enumerate(sizes)]
        for own in range(len(sizes))
    ]
    a = sum(reduce(partial(sp.kron, format="csr"), each) for each in terms)
    assert iterations(place, a, linalg.amg(place.matrix(a))) <= 23


@pytest.mark.parametrize("axis", ["rows", "columns"])
def test_a_laplacian_that_is_scaled_on_one_side(place, axis):
    """The checkerboard looks the same backwards, which must not pass for symmetry."""
    scales = sp.diags_array(np.kron(1e3 ** (np.indices((4, 4)).sum(axis=0) % 2), np.ones((9, 9))).ravel())
    a = sp.csr_array(scales @ poisson(36) if axis == "rows" else poisson(36) @ scales).sorted_indices()
    m, (x, y) = linalg.amg(matrix := place.matrix(a)), right_side(a, 2).T
    assert f"Scaled: the {axis}" in m.explain() and iterations(place, a, m, method="gmres") <= 16
    np.testing.assert_allclose(y @ (before := m @ x), m.rmatvec(y) @ x, rtol=1e-9)
    matrix *= 4
    m.update()
    np.testing.assert_allclose(4 * (m @ x), before, rtol=1e-12)


@pytest.mark.parametrize("name", ["rough", "elasticity", "convection"])
def test_update_keeps_the_aggregates_and_follows_the_values(place, name):
    a, options = HARD[name]() if name in HARD else (convection(36), {})
    m, b = linalg.amg(matrix := place.matrix(a), **options), right_side(a)
    before, rows = m @ b, levels(m)
    method = "cg" if name in HARD else "gmres"
    plan = plait.plan(linalg.solve, matrix, b, preconditioner=m, method=method, maxiter=20)
    plan(b)
    matrix *= 4
    np.testing.assert_array_equal(m @ b, before)
    m.update()
    np.testing.assert_allclose(4 * (m @ b), before, rtol=1e-10)
    changed = a.copy()
    changed.setdiag(a.diagonal() * np.linspace(1, 3, len(b)))
    matrix.set_values(place.array(changed.data))
    m.update()
    assert levels(m) == rows and relative_residual(changed, plan(b), b) <= 1e-8


def test_an_update_frees_the_old_levels_or_changes_nothing(place):
    m, b = linalg.amg(matrix := place.matrix(a := poisson(20))), np.ones(400)
    before, old = m @ b, weakref.ref(m._approximation._made.hierarchy)
    m.update()
    gc.collect(0)
    assert not old()
    for values, message in [(a.data * (a.data < 0), "row 0, which has 0.0 on the diagonal"), (a.data * np.inf, "NaN")]:
        matrix.set_values(place.array(values))
        with refused(UnsuitableMatrixError, message):
            m.update()
        np.testing.assert_array_equal(m @ b, before)


def test_odd_operands(place, rng):
    a, b = poisson(20), random_values(rng, 400, "complex128")
    expected = linalg.amg(place.matrix(a)) @ b
    csr = a.indptr.astype("q"), a.indices.astype("q"), a.data
    wide = plait.SparseMatrix.from_csr(*map(place.array, csr), a.shape, copy=False)
    for factor, m in [(1, linalg.amg(wide)), (1, linalg.amg(place.matrix(a, dtype="f"))), (2, linalg.amg(2 * wide.T))]:
        np.testing.assert_allclose(factor * (m @ b), expected, atol=1e-4)
    for size in (1e-150, 1e150):
        np.testing.assert_allclose(size * (linalg.amg(size * wide) @ b), expected, atol=1e-4)
    assert iterations(place, a, linalg.amg(wide, np.ones(400, int), 4)) <= 30
    small = convection(5)
    np.testing.assert_allclose(linalg.amg(place.matrix(small)) @ small.toarray(), np.eye(25), atol=1e-13)
    assert (linalg.amg(place.matrix(sp.csr_array((0, 0)))) @ np.zeros(0)).shape == (0,)
    assert not (linalg.amg(place.matrix(sp.csr_array((200, 200)))) @ np.ones(200)).any()


def test_what_is_refused(place):
    a = place.matrix(poisson(6))
    for message, arguments in [
        ("block_size=5 must divide A's 36 rows", (None, 5)),
        ("at most 16", (None, 18)),
        ("block_size=0 is too small", (None, 0)),
        (r"but it has shape \(6, 36\)", (np.ones((6, 36)),)),
        (r"but it has shape \(36, 17\)", (np.ones((36, 17)),)),
        ("only zeros", (np.zeros(36),)),
        ("a NaN", (np.full(36, np.nan),)),
        ("is complex, but A is real", (np.full(36, 1j),)),
    ]:
        with refused(ValueError, message):
            linalg.amg(a, *arguments)


def test_from_several_threads_and_in_scipys_solver(place):
    a, b = poisson(20), right_side(poisson(20))
    m = linalg.amg(place.matrix(a))
    expected = m @ b
    with ThreadPoolExecutor(3) as pool:
        for task in [pool.submit(*each) for each in [(m.matvec, b), (m.update,)] * 3][::2]:
            np.testing.assert_array_equal(task.result(), expected)
    assert_solves(a, theirs.cg(a, b, rtol=1e-8, maxiter=15, M=m), b, 1e-8)


@pytest.mark.parametrize("name", ["scaled rows", "elasticity"])
def test_the_hosts_chunks_change_no_bit(monkeypatch, name):
    a, options = HARD[name]()
    expected = linalg.amg(a, **options) @ (b := right_side(a))
    monkeypatch.setattr(chunks, "_MOST_NUMBERS", 20_000)
    monkeypatch.setattr(chunks, "thread_count", lambda: 3)
    np.testing.assert_array_equal(linalg.amg(a, **options) @ b, expected)


@pytest.mark.parametrize(
    ("name", "dtype"), [("rough", "float64"), ("elasticity", "float64"), ("anisotropy", "complex128")]
)
def test_the_threads_cycle_is_scipys(monkeypatch, rng, name, dtype):
    pytest.importorskip("numba")
    a, options = HARD[name]()
    expected = linalg.amg(a, **options) @ (b := random_values(rng, a.shape[0], dtype))
    for constant, value in [("_FEWEST_VALUES", 500), ("_VALUES_A_TASK", 500), ("thread_count", lambda: 2)]:
        monkeypatch.setattr(threads, constant, value)
    runs = counted_calls(monkeypatch, threads.pool, "run")
    np.testing.assert_allclose(linalg.amg(a, **options) @ b, expected, atol=1e-8 * abs(expected).max())
    assert len(runs) > 6


@pytest.mark.gpu
@not_emulated
def test_large_on_the_callers_stream_and_in_cupys_solver(cupy):
    from cupyx.scipy.sparse import linalg as of_cupy

    matrix, b = systems.jumps(cupy, 80), cupy.ones(80**3)
    expected = linalg.amg(matrix) @ b
    with cupy.cuda.Stream(non_blocking=True) as stream:
        keep_busy(cupy, stream)
        matrix *= 4
        m = linalg.amg(matrix)
        assert (4 * (m @ b) == expected).all()
    x, info = of_cupy.cg(matrix.to_cupy(), b, rtol=1e-6, maxiter=25, M=m)
    assert not info and cupy.linalg.norm(matrix @ x - b) <= 2e-6 * cupy.linalg.norm(b)
