"""The solvers' engine on a GPU: graphs with and without a loop, and vectors longer than one round of its blocks."""

import numpy as np
import pytest

import plait
from plait import linalg
from tests.emulator import IS_EMULATED
from tests.helpers import host
from tests.linalg.problems import assert_solves, convection, in_type, poisson, right_side, tolerance_for

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("has_loops", [True, False], ids=["loop", "no loop"])
@pytest.mark.parametrize("name", ["cg", "gmres"])
def test_graphs_stop_where_single_launches_do(monkeypatch, name, has_loops):
    from plait._runtime.cuda import graphs

    if not has_loops:
        monkeypatch.setattr(graphs, "has_while_nodes", lambda: False)
    a, method = poisson(9), getattr(linalg, name)
    matrix, b = plait.matrix(a, device="cuda").symmetric("lower"), right_side(a)
    m = linalg.ic0(matrix)
    in_graphs = method(matrix, b, M=m, rtol=1e-12, deterministic=True)
    assert_solves(a, in_graphs, b, 1e-12)
    monkeypatch.setattr("plait._linalg.engine.gpu._FEWEST_FOR_A_GRAPH", np.inf)
    assert np.array_equal(method(matrix, b, M=m, rtol=1e-12, deterministic=True)[0], in_graphs[0])


@pytest.mark.parametrize("name", ["bicgstab"] if IS_EMULATED else ["cg", "minres", "bicgstab", "gmres"])
@pytest.mark.parametrize("dtype", ["float32"] if IS_EMULATED else ["float32", "complex128"])
def test_long_vectors_take_the_steps_of_the_cpu(name, dtype):
    side, steps = (91, 3) if IS_EMULATED else (901, 40)
    a = in_type((poisson if name in ("cg", "minres") else convection)(side), dtype)
    a.setdiag(a.diagonal() + 1)
    b, options = right_side(a), {"restart": steps, "maxiter": 1} if name == "gmres" else {"maxiter": steps}
    found = []
    for device in ("cuda", "cpu"):
        matrix = plait.matrix(a, device=device)
        found.append(getattr(linalg, name)(matrix, b, rtol=0, M=linalg.ilu0(matrix, "colors"), **options)[0])
    np.testing.assert_allclose(*found, atol=tolerance_for(dtype))


def test_a_graph_follows_multigrid_to_its_new_levels():
    a = poisson(14)
    matrix, b = plait.matrix(a, device="cuda"), right_side(a)
    m = linalg.amg(matrix)
    np.testing.assert_allclose(m @ b, linalg.amg(a) @ b, atol=1e-5)
    with plait.plan(linalg.solve, matrix, b, method="cg", preconditioner=m, maxiter=12) as plan:
        for _ in range(2):
            assert_solves(a, (plan(b), 0), b, 1e-8)
            a.setdiag(100 * a.diagonal())
            matrix.set_values(a.data)
            m.update()


def test_a_basis_too_large_for_shared_memory():
    a = poisson(60, 1)
    values = linalg.eigsh(plait.matrix(a, device="cuda"), 1, ncv=55, tol=1e-3, return_eigenvectors=False)
    np.testing.assert_allclose(host(values), np.linalg.eigvalsh(a.toarray())[-1:], rtol=1e-5)
