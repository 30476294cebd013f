import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import plait
from plait._einsum.dense.single import call as dense
from tests.helpers import Tracking, capturing, host, keep_busy, listed, pool_forbidden, random_values, refused
from tests.tensor.helpers import assert_einsum, chain, grid, operands_for, scrambled

NETWORK = "abcd,eaf,gdh,eibj,igck->fjkh"
EXTENTS = {**dict.fromkeys("adfh", 12), **dict.fromkeys("bcjk", 2), **dict.fromkeys("egi", 5)}


@pytest.fixture
def operands(rng):
    return operands_for(rng, NETWORK, EXTENTS)


@pytest.mark.parametrize("tune", [False, True])
def test_a_plan_takes_new_operands_of_any_layout(contractor, operands, rng, tune):
    with contractor.plan(NETWORK, *contractor.arrays(*operands), alpha=2, tune=tune) as plan:
        for round_ in range(6):
            fresh = operands_for(rng, NETWORK, EXTENTS)
            arrays = (
                contractor.arrays(*fresh) if round_ < 4 else [scrambled(rng, contractor.xp, each) for each in fresh]
            )
            assert_einsum(plan(*arrays), NETWORK, *arrays, alpha=2)
        old = random_values(rng, (12, 2, 2, 12))
        for alpha in (3, 0):
            assert_einsum(
                plan(*arrays, out=contractor.array(old), alpha=alpha, beta=1),
                NETWORK,
                *arrays,
                alpha=alpha,
                beta=1,
                old=old,
            )


def test_planning_leaves_out_alone(contractor, operands):
    out = contractor.xp.full((12, 2, 2, 12), 7.0)
    contractor.plan(NETWORK, *contractor.arrays(*operands), out=out, beta=1)
    assert (out == 7).all()


def test_a_plan_refuses_what_it_was_not_made_for(anywhere):
    a = anywhere.xp.ones((2, 2))
    plan = anywhere.plan("ij,jk", a, a, constants=[0])
    with refused(ValueError, r"takes operand 1 of shape \(2, 2\)"):
        plan(a[:1])
    with refused(TypeError, "float32"):
        plan(a.astype("float32"))
    with refused(TypeError, r"takes 1 dense operand \(operand 1\), but got 2"):
        plan(a, a)
    with refused(ValueError, "takes out of shape"):
        plan(a, out=a[0])
    with refused(TypeError, "plan with a complex alpha"):
        plan(a, alpha=1j)
    plan.close()
    plan.close()
    with refused(ValueError, "closed"):
        plan(a)
    with refused(ValueError, "names operand 2"):
        anywhere.plan("ij,jk", a, a, constants=[2])
    with refused(TypeError, "constants"):
        anywhere.plan("ij,jk", a, a, constants=0)
    with refused(TypeError, "constants"):
        anywhere.plan("ij,jk", a, a, constants=[False, True])


@pytest.mark.parametrize("constants", [[1], [3, 4], [1, 2, 3, 4], [0, -1], range(5)])
def test_constants_are_copied_in(contractor, operands, rng, constants):
    arrays = contractor.arrays(*operands)
    plan = contractor.plan(NETWORK, *arrays, constants=constants, tune=False)
    variables = [place for place in range(5) if place not in constants and place - 5 not in constants]
    for place, array in enumerate(arrays):
        array[...] = np.nan
        if place in variables:
            operands[place] = random_values(rng, array.shape)
    for _ in range(2):
        found = plan(*(contractor.array(operands[place]) for place in variables))
        assert_einsum(found, NETWORK, *operands)
        found[...] = 0


def test_a_plan_lets_go_of_the_users_constants(anywhere):
    constant, x = anywhere.xp.eye(3), anywhere.xp.ones(3)
    plan, alive = anywhere.plan("ij,j", constant, x, constants=[0]), weakref.ref(constant)
    del constant
    assert alive() is None and listed(plan(x)) == [1, 1, 1]


def test_constants_are_contracted_once(anywhere, rng):
    operands = anywhere.arrays(*operands_for(rng, "ab,bc,cd,d->a", 40))
    plan = anywhere.plan("ab,bc,cd,d->a", *operands, constants=[0, 1, 2])
    assert "Constants: 3, held as 1 in 12.8 kB" in plan.explain()
    assert "Flops: 3.2e+03" in plan.explain()
    assert_einsum(plan(operands[3]), "ab,bc,cd,d->a", *operands)


def test_contracted_constants_keep_within_the_limit(anywhere, rng):
    operands = anywhere.arrays(*operands_for(rng, "ab,bc,c->a", {"a": 200, "b": 2, "c": 200}))
    plan = anywhere.plan("ab,bc,c->a", *operands, constants=[0, 1], optimize=False, memory_limit=50_000)
    assert plan.workspace_bytes <= 50_000
    assert_einsum(plan(operands[2]), "ab,bc,c->a", *operands)


def test_the_result_is_of_the_operands_kind_whatever_the_constants(anywhere):
    torch = pytest.importorskip("torch")
    a, x = anywhere.xp.eye(2), torch.ones(2, dtype=torch.float64, device=anywhere.device)
    assert isinstance(anywhere.plan("ij,j", a, x, constants=[0])(x), torch.Tensor)
    assert isinstance(anywhere.plan("i,i", x, x, constants=[0, 1])(), torch.Tensor)
    assert isinstance(anywhere.plan("i,i", x, np.ones(2), constants=[0])(np.ones(2)), torch.Tensor)


def test_intermediates_share_memory(anywhere):
    matrices = [anywhere.xp.eye(100)] * 30
    plan = anywhere.plan(chain(30), *matrices, optimize=False, tune=False)
    assert 160_000 <= plan.workspace_bytes <= 5 * 80_000 or "parts" in plan.explain()
    assert listed(plan(*matrices)) == listed(matrices[0])


def test_explain(contractor, operands):
    plan = contractor.plan(NETWORK, *contractor.arrays(*operands))
    text = plan.explain()
    assert text.startswith(f'einsum("{NETWORK}"): float64 on {contractor.device}')
    assert all(heading in text for heading in ("Order: ", "Flops: ", "Peak memory: ", "Slices: none", "  1. "))
    assert f": {plan.backend} " in text
    assert contractor.backend in ("auto", plan.backend)


def test_deterministic_runs_agree_bit_for_bit(contractor, rng):
    operands = contractor.arrays(*operands_for(rng, "ab,ac,ad->bcd", {"a": 20_000, "b": 5, "c": 6, "d": 7}, "float32"))
    runs = [contractor.run(True, "ab,ac,ad->bcd", *operands, deterministic=True) for _ in range(3)]
    assert len({host(run).tobytes() for run in runs}) == 1


def test_a_repeated_call_prepares_nothing(anywhere, operands, monkeypatch):
    plait.einsum(NETWORK, *anywhere.arrays(*operands), deterministic=True)
    monkeypatch.delattr(dense, "Preparation")
    for _ in range(5):  # on a GPU, the later ones replay a graph
        operands = [each * 2 for each in operands]
        arrays = anywhere.arrays(*operands)
        assert_einsum(plait.einsum(NETWORK, *arrays, deterministic=True), NETWORK, *operands)


def test_threads_share_a_plan_and_the_cache(contractor, operands):
    plan = contractor.plan(NETWORK, *contractor.arrays(*operands), tune=False)

    def work(scale):
        with contractor.xp.cuda.Stream(non_blocking=True) if contractor.on_gpu else np.errstate():
            arrays = contractor.arrays(scale * operands[0], *operands[1:])
            results = [
                call(*arrays) for _ in range(10) for call in (plan, lambda *given: contractor.einsum(NETWORK, *given))
            ]
            return [*map(host, results)]

    with ThreadPoolExecutor(4) as pool:
        for scale, results in enumerate(pool.map(work, range(4))):
            for found in results:
                assert_einsum(found, NETWORK, *operands, alpha=scale)


@pytest.mark.parametrize("tune", [False, True])
def test_a_network_replays_as_a_graph_with_parallel_branches(gpu_contractor, rng, tune):
    subscripts = grid(4)
    operands = gpu_contractor.arrays(*operands_for(rng, subscripts, 5))
    plan = gpu_contractor.plan(subscripts, *operands, tune=tune)
    assert ("Replayed as a CUDA graph" in plan.explain()) == (gpu_contractor.backend != "cutensornet")
    earlier = []
    for place in (0, 0, 7, 15):
        assert_einsum(plan(*operands), subscripts, *operands)
        earlier.append(operands[place])
        operands[place] = operands[place] * 3


@pytest.mark.parametrize("memory_limit", [None, 100_000])
def test_a_plan_can_be_captured(gpu_contractor, rng, cupy, memory_limit):
    if memory_limit and gpu_contractor.backend == "cutensornet":
        pytest.skip("it needs more memory for itself")
    subscripts = "ab,bc,cd,de->ea"
    arrays, out = gpu_contractor.arrays(*operands_for(rng, subscripts, 96)), cupy.zeros((96, 96))
    plan = gpu_contractor.plan(subscripts, *arrays, constants=[2], memory_limit=memory_limit)
    variables = [arrays[0], arrays[1], arrays[3]]
    with capturing(cupy) as graphs, pool_forbidden(cupy):
        plan(*variables, out=out)
        for operands, options in [
            (variables, {}),
            ([each.T for each in variables], {"out": out}),
            (variables, {"out": arrays[0]}),
        ]:
            with refused(ValueError, "cannot be captured"):
                plan(*operands, **options)
    del plan
    gc.collect()
    arrays[0] *= 2
    litter = [cupy.full(96 * 96, np.nan) for _ in range(20)]
    graphs[0].launch()
    assert_einsum(out, subscripts, *arrays)
    assert all(cupy.isnan(each).all() for each in litter)


def test_dropping_a_plan_does_not_break_a_capture(gpu_contractor, operands, cupy):
    arrays, out = gpu_contractor.arrays(*operands), cupy.zeros((12, 2, 2, 12))
    dropped, plan = (gpu_contractor.plan(NETWORK, *arrays, tune=False) for _ in range(2))
    dropped(*arrays)
    with capturing(cupy) as graphs:
        del dropped
        gc.collect()
        plan(*arrays, out=out)
    graphs[0].launch()
    assert_einsum(out, NETWORK, *operands)


def test_work_stays_on_its_stream(gpu_contractor, operands, cupy):
    arrays, stream = gpu_contractor.arrays(*operands), cupy.cuda.Stream(non_blocking=True)
    plan = gpu_contractor.plan(NETWORK, *arrays, tune=False)
    gpu_contractor.einsum(NETWORK, *arrays)
    cupy.cuda.Device().synchronize()
    with stream:
        keep_busy(cupy, stream)
        arrays[0] *= 2
        current = plan(*arrays), gpu_contractor.einsum(NETWORK, *arrays)
    named = plan(*arrays, stream=stream), gpu_contractor.einsum(NETWORK, *arrays, stream=stream)
    stream.synchronize()
    for found in (*current, *named):
        assert_einsum(found, NETWORK, *operands, alpha=2)


@pytest.mark.gpu
def test_pytorchs_current_stream(operands, cupy):
    torch = pytest.importorskip("torch")
    arrays, stream = [torch.tensor(each, device="cuda") for each in operands], torch.cuda.Stream()
    plan = plait.plan(plait.einsum, NETWORK, *arrays, constants=[3, 4])
    plait.einsum(NETWORK, *arrays)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        arrays[0] *= 2
        results = plan(*arrays[:3]), plait.einsum(NETWORK, *arrays)
    stream.synchronize()
    for found in results:
        assert_einsum(found, NETWORK, *operands, alpha=2)


@pytest.mark.parametrize("offset", [0, 16])
def test_the_workspace_comes_from_the_allocator_until_the_plan_closes(gpu_contractor, operands, cupy, offset):
    arrays, allocator, stream = gpu_contractor.arrays(*operands), Tracking(cupy, offset), cupy.cuda.Stream()
    out = cupy.empty((12, 2, 2, 12))
    with pool_forbidden(cupy):
        plan = gpu_contractor.plan(NETWORK, *arrays, allocator=allocator, constants=[3, 4], tune=False)
        keep_busy(cupy, stream)
        gpu_contractor.einsum(NETWORK, *arrays, out=out, allocator=allocator, stream=stream)
        plan(*arrays[:3], out=out, beta=1, stream=stream)
    assert allocator.live
    plan.close()
    assert stream.done and not allocator.live
    assert_einsum(out, NETWORK, *operands, alpha=2)
