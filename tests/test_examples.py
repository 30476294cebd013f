import runpy
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from examples import dmrg, heat, lanczos, pagerank
from plait import linalg
from tests.helpers import host, listed


def test_pagerank(place):
    links = pagerank.random_links(300, place.device)
    dense = links.to_scipy().toarray()
    assert not dense.any(axis=1).all()
    dense[~dense.any(axis=1)] = 1
    expected = np.linalg.solve(np.eye(300) - 0.85 * (dense.T / dense.sum(axis=1)), np.full(300, 0.15 / 300))
    np.testing.assert_allclose(host(pagerank.pagerank(links)), expected, rtol=1e-7)


def test_the_heisenberg_ring(place):
    for spins, expected in [(4, [-2, -1, -1, -1]), (6, [-2.802776, *[-2.118034] * 3])]:
        energies = linalg.eigsh(lanczos.heisenberg_ring(spins, place.device), 4, which="SA")[0]
        assert listed(energies) == pytest.approx(expected)


def test_dmrg_against_exact_diagonalisation(place):
    assert dmrg.exact_energy(2) == pytest.approx(-0.75)
    assert dmrg.ground_energy(10, 32, place.device) == pytest.approx(dmrg.exact_energy(10), abs=1e-9)
    assert 1e-6 < dmrg.ground_energy(10, 4, place.device) - dmrg.exact_energy(10) < 1e-2


def test_heat_against_the_steady_state(place):
    x, temperatures = map(host, heat.temperatures(30, 12, 1.0, place.xp))
    np.testing.assert_allclose(temperatures, heat.steady(x), atol=2e-3)


@pytest.mark.parametrize(("layer", "workers"), [("GCN", 1), ("GraphSAGE", 0), ("GAT", 0)])
def test_the_graph_network_finds_the_communities(place, layer, workers, request):
    torch = pytest.importorskip("torch")
    from examples import graph_network

    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # on busy cores, waiting for a second thread takes ten times as long as the work
    assert graph_network.train(getattr(graph_network, layer), 512, place.device, epochs=2, workers=workers) > 0.7


def test_the_inverse_problem_finds_the_conductivity():
    jax = pytest.importorskip("jax")
    from examples import inverse_problem

    with jax.enable_x64(True):
        assert inverse_problem.fit(8, 40) < 0.02


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("conjugate_gradient", "IC(0)"),
        ("dmrg", "DMRG:  -6.026724"),
        ("heat", "e-04 of the steady state"),
        ("pagerank", "page 0: "),
        ("lanczos", "energy a site: -0.447396"),
    ],
)
def test_each_runs_as_a_script(capsys, name, printed):
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"), run_name="__main__")
    assert printed in capsys.readouterr().out
