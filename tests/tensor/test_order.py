import os
import time

import cotengra
import numpy as np
import opt_einsum
import pytest

import plait
from plait._core.cost_model import gpu_machine
from plait._einsum.order import search
from plait._einsum.order.tree import Tree
from plait._einsum.parse.expression import network_of
from tests.gpus import GPUS
from tests.helpers import refused, run_python
from tests.tensor.helpers import assert_einsum, grid, operands_for, published

CHAIN, EXTENTS = "ij,jk,kl,l->i", {"i": 30, "j": 31, "k": 32, "l": 33}
GPU = gpu_machine(GPUS["H100"], np.dtype(float))


def flops_of(plan):
    return float(plan.explain().partition("Flops: ")[2].split()[0])


def network_for(subscripts, extents):
    return network_of(subscripts, [tuple(map(extents.get, term)) for term in subscripts.partition("->")[0].split(",")])


def products_of(network, path):
    tree = Tree(network, path)
    return sum(network.size(tree.nodes[left].keys() | tree.nodes[right].keys()) for left, right in path)


@pytest.mark.parametrize("optimize", ["auto", True, "greedy", "optimal", "dp", opt_einsum.DynamicProgramming()])
def test_a_chain_is_taken_from_its_vector(rng, optimize):
    plan = plait.plan(plait.einsum, CHAIN, *operands_for(rng, CHAIN, EXTENTS), optimize=optimize)
    assert flops_of(plan) == pytest.approx(2 * (32 * 33 + 31 * 32 + 30 * 31), rel=0.01)


@pytest.mark.parametrize(
    "optimize",
    [
        False,
        [(0, 1), (0, 2), (0, 1)],
        ["einsum_path", (1, 0), (2, 0), (0, 1)],
        [[3], [0, 1], [0, 2], [0, 1]],
        cotengra.ContractionTree.from_path(["ij", "jk", "kl", "l"], "i", EXTENTS, path=[(0, 1), (0, 2), (0, 1)]),
        lambda inputs, output, extents, limit: [(0, 1), (0, 2), (0, 1)],
    ],
)
def test_the_users_own_order_is_followed(contractor, rng, optimize):
    operands = contractor.arrays(*operands_for(rng, CHAIN, EXTENTS))
    plan = contractor.plan(CHAIN, *operands, optimize=optimize, tune=False)
    assert_einsum(plan(*operands), CHAIN, *operands)
    assert flops_of(plan) == pytest.approx(2 * 30 * (31 * 32 + 32 * 33 + 33), rel=0.01)


def test_a_step_of_many_operands(rng):
    operands = operands_for(rng, CHAIN, EXTENTS)
    assert_einsum(plait.einsum(CHAIN, *operands, optimize=[(0, 1, 2, 3)]), CHAIN, *operands)


@pytest.mark.parametrize(
    ("kind", "optimize", "message"),
    [
        (ValueError, "fastest", "is unknown"),
        (TypeError, lambda *problem: None, "the optimizer's None is not an order"),
        (TypeError, 3, "is not an order"),
        (TypeError, [("a", "b")], "is not an order"),
        (ValueError, [(0, 1)], "leaves 3 operands"),
        (ValueError, [(0, 1), (0, 3)], r"step 1 of the path is \(0, 3\)"),
        (ValueError, [(1, 1)], "different places"),
    ],
)
def test_a_bad_order(rng, kind, optimize, message):
    with refused(kind, message):
        plait.einsum(CHAIN, *operands_for(rng, CHAIN, 2), optimize=optimize)


def test_a_lattice_of_a_hundred_tensors(contractor):
    subscripts = grid(10)
    operands = [contractor.xp.ones((2,) * len(term)) for term in subscripts[:-2].split(",")]
    assert float(contractor.einsum(subscripts, *operands)) == 2.0**180


def test_published_networks_come_near_their_published_costs(workloads):
    for case in published(workloads, "einsum-benchmark")[:2]:
        network = network_for(case["expr"], case["extents"])
        (order, _), *_ = search.Search(network, GPU).run(20_000, progress=False, repeatable=True)
        assert 2 * products_of(network, order.path) < 3 * 10 ** case["published_log10_flops"]


def test_a_search_ends_in_time_and_tells_its_progress(monkeypatch):
    monkeypatch.setattr(search, "MOST_SECONDS", 0.5)
    subscripts, seen, start = grid(20), [], time.monotonic()
    network = network_for(subscripts, dict.fromkeys(subscripts, 4))
    found = search.Search(network, GPU).run(1, lambda *state: seen.append(state), repeatable=False)
    assert len(found[0][0].path) == 399
    assert seen[0][:2] == ("searching for an order", 0) and seen[-1][1] == seen[-1][2]
    assert time.monotonic() - start < 30, "only a search that ignores its bound takes this long"


def test_a_hopeless_network_is_refused_without_a_search(rng, monkeypatch):
    monkeypatch.setattr(search.Search, "_repaired", lambda search: pytest.fail("it went on"))
    legs = rng.permutation(np.repeat(np.arange(2000), 2)).reshape(1000, 4)
    with refused(MemoryError, "slices"):
        plait.einsum(*(each for labels in legs for each in (np.ones((2,) * 4), labels)), [])


def test_ctrl_c_stops_a_search(rng):
    def interrupt(task, done, total):
        if done:
            raise KeyboardInterrupt

    operands = operands_for(rng, subscripts := grid(4), 3)
    with pytest.raises(KeyboardInterrupt):
        plait.einsum(subscripts, *operands, progress=interrupt)
    assert_einsum(plait.einsum(subscripts, *operands), subscripts, *operands)


def test_a_deterministic_order_is_the_same_in_every_process():
    program = """
import numpy as np, plait
from tests.tensor.helpers import grid
subscripts = grid(7)
operands = [np.ones((4,) * len(term)) for term in subscripts[:-2].split(",")]
print(ascii(plait.plan(plait.einsum, subscripts, *operands, deterministic=True).explain()))"""
    first, second = (run_python(program, {**os.environ, "PYTHONHASHSEED": seed}) for seed in "12")
    assert "cotengra" in first or "cuTensorNet" in first
    assert first == second


def test_an_order_that_fits_beats_one_that_must_be_sliced():
    a, b = np.ones((300, 2)), np.ones((2, 300))
    plan = plait.plan(plait.einsum, "ij,jk,kl->il", a, b, a, memory_limit=20_000)
    assert "Slices: none" in plan.explain()
