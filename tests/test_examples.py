import runpy
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse.linalg

from examples import conjugate_gradient, dmrg, lanczos, pagerank
from tests.helpers import host, listed, random_values


def test_conjugate_gradients(place, rng):
    source, b = conjugate_gradient.poisson(40), random_values(rng, 1600)
    counts = []
    for preconditioned in (False, True):
        x, iterations = conjugate_gradient.conjugate_gradient(
            place.matrix(source), place.array(b), preconditioned=preconditioned
        )
        np.testing.assert_allclose(host(x), scipy.sparse.linalg.spsolve(source, b), atol=1e-6)
        counts.append(iterations)
    assert counts[1] < counts[0] / 2


def test_conjugate_gradients_that_converge_within_a_batch(place):
    x, _ = conjugate_gradient.conjugate_gradient(place.matrix(2 * np.eye(3)), place.array([2.0, 4, 6]))
    assert listed(x) == pytest.approx([1, 2, 3])


def test_pagerank(place):
    links = pagerank.random_links(300, place.device)
    dense = links.to_scipy().toarray()
    assert not dense.any(axis=1).all()
    dense[~dense.any(axis=1)] = 1
    expected = np.linalg.solve(np.eye(300) - 0.85 * (dense.T / dense.sum(axis=1)), np.full(300, 0.15 / 300))
    np.testing.assert_allclose(host(pagerank.pagerank(links)), expected, rtol=1e-7)


def test_lanczos(place):
    assert lanczos.ground_state(lanczos.heisenberg_ring(4, place.device))[0] == pytest.approx(-2)
    hamiltonian = lanczos.heisenberg_ring(8, place.device)
    energy, state = lanczos.ground_state(hamiltonian)
    assert energy == pytest.approx(np.linalg.eigvalsh(hamiltonian.to_scipy().toarray())[0], abs=1e-10)
    np.testing.assert_allclose(host(hamiltonian @ state), energy * host(state), atol=1e-9)


def test_lanczos_survives_its_breakdown_on_the_identity(place):  # cupy/cupy#7495
    energy, state = lanczos.ground_state(place.matrix(np.eye(100)))
    assert (energy, np.linalg.norm(host(state))) == pytest.approx((1, 1))


def test_dmrg_against_exact_diagonalisation(place):
    assert dmrg.exact_energy(2) == pytest.approx(-0.75)
    assert dmrg.ground_energy(10, 32, place.xp) == pytest.approx(dmrg.exact_energy(10), abs=1e-9)
    assert 1e-6 < dmrg.ground_energy(10, 4, place.xp) - dmrg.exact_energy(10) < 1e-2


def test_the_graph_network_finds_the_communities(place):
    pytest.importorskip("torch")
    from examples import graph_network

    assert graph_network.train(3200, place.device) > 0.9


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("conjugate_gradient", "preconditioned=True"),
        ("dmrg", "DMRG:  -6.026724"),
        ("pagerank", "page 0: "),
        ("lanczos", "energy a site: -0.447396"),
    ],
)
def test_each_runs_as_a_script(capsys, name, printed):
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"), run_name="__main__")
    assert printed in capsys.readouterr().out
