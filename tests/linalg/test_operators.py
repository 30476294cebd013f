"""All that a solver takes as A or as M."""

import gc
import os
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg as theirs

import plait
from plait import linalg
from plait._linalg.engine.recording import Recording
from tests.emulator import not_emulated
from tests.helpers import VIEWS, capturing, host, refused
from tests.linalg.problems import assert_solves, convection, in_type, poisson, right_side, second_difference

A = in_type(convection(9), "complex128")
B = right_side(A)


@pytest.mark.parametrize("view", VIEWS)
def test_views(place, view):
    of_matrix, of_dense = VIEWS[view]
    assert_solves(of_dense(A.toarray()), linalg.bicgstab(of_matrix(place.matrix(A)), B), B, 1e-5)


def test_one_stored_triangle(place):
    a = in_type(poisson(9), "complex128")
    matrix = place.matrix(sp.tril(a)).hermitian("lower")
    assert_solves(a, linalg.cg(matrix, B, M=linalg.ic0(matrix)), B, 1e-5)


def test_long_rows(place):
    a = poisson(9) + sp.csr_array(np.full((81, 81), 0.01))
    assert_solves(a, linalg.cg(place.matrix(a), B.real), B.real, 1e-5)


def test_values_that_change_in_place(place):
    values = place.array(A.data)
    matrix = place.matrix(A).with_values(values)
    for scale in (1, 2):
        values *= scale
        assert_solves(scale * A, linalg.gmres(matrix, B), B, 1e-5)


def test_other_libraries_matrices_and_dense_ones(place):
    for a in (A, sp.coo_matrix(A), A.toarray(), A.toarray().tolist()):
        assert_solves(A, linalg.bicgstab(a, place.array(B), device=place.device), B, 1e-5)


def test_linear_operators(place):
    matrix, inverse = place.matrix(A), sp.diags_array(1 / A.diagonal())
    own = SimpleNamespace(shape=A.shape, matvec=matrix.matvec, dtype=A.dtype)
    for a, m in [(own, None), (theirs.aslinearoperator(A), inverse), (matrix, theirs.aslinearoperator(inverse))]:
        assert_solves(A, linalg.gmres(a, place.array(B), M=m), B, 1e-5)


def test_an_operator_may_keep_change_or_give_back_its_operand(place):
    def doubled(x):
        x *= 2
        return x

    a = SimpleNamespace(shape=(81, 81), matvec=doubled)
    np.testing.assert_allclose(host(linalg.cg(a, place.array(B), M=a)[0]), B / 2)


def test_an_operator_that_breaks_its_word_is_named(place):
    b = place.array(np.ones(4))
    with refused(ValueError, r"A has 4 rows, but gave a result of shape \(3,\)"):
        linalg.cg(SimpleNamespace(shape=(4, 4), matvec=lambda x: x[1:]), b)
    with refused(TypeError, "A gave a complex result"):
        linalg.cg(SimpleNamespace(shape=(4, 4), matvec=lambda x: 1j * x), b)


def test_plans(place):
    real, b = poisson(9), place.array(B)
    with place.plan(place.matrix(real), b.real.copy()) as plan:
        assert_solves(real, linalg.cg(plan, b.real), B.real, 1e-5)
        assert_solves(real, linalg.cg(plan, b), B, 1e-5)
    with refused(ValueError, "the plan is closed"):
        linalg.cg(plan, b)
    with plait.plan(plait.triangular_solve, place.matrix(A).triangle("lower"), b) as gauss_seidel:
        assert_solves(A, linalg.gmres(place.matrix(A), b, M=gauss_seidel), B, 1e-5)
    with place.plan(place.matrix(A), b, out=b.copy(), beta=1) as plan, refused(ValueError, "a plan with a beta"):
        linalg.gmres(plan, b)


def test_a_planned_einsum_is_a_hamiltonian(place, rng):
    left, right = (each + each.T for each in (rng.normal(size=(6, 6)), rng.normal(size=(7, 7))))
    state = place.array(rng.normal(size=(6, 7)))
    operands = "ia,jb,ab->ij", place.array(left), place.array(right), state
    with plait.plan(plait.einsum, *operands, constants=[0, 1]) as plan:
        values, vectors = linalg.eigsh(plan, 2, which="SA", v0=state)
        np.testing.assert_allclose(host(values), np.linalg.eigvalsh(np.kron(left, right))[:2], rtol=1e-12)
        assert vectors.shape == (42, 2)
        x = linalg.solve(plan, state, rtol=1e-10)
        np.testing.assert_allclose(left @ host(x) @ right, host(state), atol=1e-8)
    with plait.plan(plait.einsum, *operands) as plan, refused(ValueError, "3 dense operands.*constants="):
        linalg.eigsh(plan, 2)


@not_emulated
def test_a_plan_becomes_a_linear_operator(place):
    with place.plan(place.matrix(A), place.array(B)) as plan:
        operator = plait.as_linear_operator(plan)
        assert (operator.shape, operator.dtype) == (A.shape, A.dtype)
        np.testing.assert_allclose(host(operator @ place.array(np.stack([B, 2 * B], 1)))[:, 1], 2 * A @ B, atol=1e-13)
        assert_solves(A, linalg.gmres(operator, place.array(B)), B, 1e-5)


def test_threads_share_a_matrix_and_a_preconditioner(place):
    matrix = place.matrix(A)
    m = linalg.ilu0(matrix)
    with ThreadPoolExecutor(4) as pool:
        results = [*pool.map(lambda scale: linalg.bicgstab(matrix, scale * B, M=m), range(1, 9))]
    for scale, result in enumerate(results, 1):
        assert_solves(A, result, scale * B, 1e-5)


def test_values_that_change_during_a_solve_are_seen(place):
    a = poisson(9) + sp.csr_array(np.full((81, 81), 0.01))
    matrix, changes = place.matrix(a), [2 * a.data]
    result = linalg.gmres(matrix, B.real, progress=lambda *report: changes and matrix.set_values(changes.pop()))
    assert_solves(2 * a, result, B.real, 1e-5)


@pytest.mark.parametrize(
    "name", ["cg", "minres", "bicgstab", "gmres", "lsmr", "solve", "expm_multiply", "eigsh", "chebyshev"]
)
def test_no_cycle_keeps_a_calls_vectors(place, monkeypatch, name):
    made, start = [], Recording.__init__
    monkeypatch.setattr(Recording, "__init__", lambda own, dtype: made.append(weakref.ref(own)) or start(own, dtype))
    matrix, b = place.matrix(poisson(4)), np.ones(16)
    gc.disable()
    try:
        linalg.chebyshev(matrix) @ b if name == "chebyshev" else getattr(linalg, name)(
            matrix, 2 if name == "eigsh" else b
        )
        assert made and not any(each() for each in made)
    finally:
        gc.enable()


@not_emulated
def test_ctrl_c_stops_a_long_solve(place):
    a = place.matrix(second_difference(300_000))
    linalg.cg(a, np.ones(300_000), maxiter=5)
    timer = threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        linalg.gmres(a, np.ones(300_000), rtol=1e-12, maxiter=10**6)
    assert linalg.cg(a, np.ones(300_000), maxiter=5)[1] == 5


@pytest.mark.gpu
def test_streams_devices_and_captures(cupy):
    matrix, b, stream = plait.matrix(A, device="cuda"), cupy.asarray(B), cupy.cuda.Stream(non_blocking=True)
    m = linalg.ilu0(matrix)
    assert_solves(A, linalg.gmres(matrix, b, M=m, stream=stream), B, 1e-5)
    with stream:
        matrix.set_values(cupy.asarray(2 * A.data))
        m.update()
    assert_solves(2 * A, linalg.bicgstab(matrix, b, M=m), B, 1e-5)
    assert_solves(A, linalg.bicgstab(plait.matrix(A), B, device="cuda"), B, 1e-5)
    with refused(ValueError, "the work is on cpu.*b is on cuda:0"):
        linalg.cg(plait.matrix(A), b)
    with refused(ValueError, "the work is on cuda:0, but M is on cpu"):
        linalg.cg(matrix, b, M=linalg.jacobi(A))
    with capturing(cupy), refused(ValueError, "cannot be captured"):
        linalg.cg(matrix, b)
