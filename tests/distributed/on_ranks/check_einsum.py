import ml_dtypes
import numpy as np
import pytest

import plait
from plait import distributed
from plait.distributed._ranks.team import team_of
from tests.helpers import DTYPES, both_ways, host, keep_busy, listed, random_values
from tests.tensor.helpers import assert_einsum, operands_for, random_expression, scrambled

RING = "abx,bcy,cdz,daw,xyzw->"


def contract(planned, subscripts, *operands, **options):
    if not planned:
        return distributed.einsum(subscripts, *operands, **options)
    with plait.plan(distributed.einsum, subscripts, *operands, tune=False, **options) as plan:
        return plan(*operands, out=options.get("out"))


@both_ways
def test_every_rank_gets_the_one_process_result(world, contractor, rng, planned):
    operands = contractor.arrays(*(np.round(each * 2) for each in operands_for(rng, "abx,bcy,cax->y", 7)))
    found = contract(planned, "abx,bcy,cax->y", *operands, backend=contractor.backend)
    assert isinstance(found, contractor.xp.ndarray)
    assert listed(found) == listed(contractor.einsum("abx,bcy,cax->y", *operands))


@pytest.mark.parametrize("seed", range(15))
def test_random_expressions_and_layouts(world, anywhere, seed):
    rng = np.random.default_rng([seed, world.size])
    (subscripts, extents), dtype = random_expression(rng), rng.choice(DTYPES)
    operands = [scrambled(rng, anywhere.xp, each) for each in operands_for(rng, subscripts, extents, dtype)]
    found = contract(seed % 3 == 0, subscripts, *operands)
    assert_einsum(found, subscripts, *operands)
    assert len({*world.allgather(host(found).tobytes())}) == 1
    old = np.asarray(random_values(rng, found.shape, dtype))
    out = scrambled(rng, anywhere.xp, old, writable=True)
    assert contract(seed % 3 == 1, subscripts, *operands, out=out, alpha=0.5, beta=-2) is out
    assert_einsum(out, subscripts, *operands, alpha=0.5, beta=-2, old=old)


def test_each_rank_does_only_its_slices(world, anywhere, rng):
    def flops(plan):
        return float(plan.explain().partition("Flops: ")[2].split()[0])

    operands = anywhere.arrays(*operands_for(rng, "bij,bjk->ik", {"b": 60, "i": 6, "j": 6, "k": 6}))
    shared, whole = (plait.plan(each, "bij,bjk->ik", *operands) for each in (distributed.einsum, plait.einsum))
    assert flops(shared) == pytest.approx(flops(whole) / world.size, rel=0.01)
    assert "this rank has 1" in shared.explain()


@both_ways
def test_each_rank_slices_further_to_keep_the_limit(anywhere, rng, planned):
    operands = anywhere.arrays(*operands_for(rng, RING, dict.fromkeys("abcd", 23) | dict.fromkeys("xyzw", 5)))
    assert_einsum(contract(planned, RING, *operands, memory_limit=60_000), RING, *operands)
    with plait.plan(distributed.einsum, RING, *operands, memory_limit=60_000, tune=False) as plan:
        assert 0 < plan.workspace_bytes <= 60_000 and "Slices: none" not in plan.explain()


@both_ways
def test_a_rank_with_many_slices_adds_up_those_of_one_part_of_the_result(anywhere, rng, monkeypatch, planned):
    from plait.distributed._einsum import contraction, cut

    monkeypatch.setattr(contraction, "cut_for", lambda *arguments: cut.Cut([(0, 1)], (3, 2, 4)))
    operands = anywhere.arrays(*operands_for(rng, "ij,jk->ik", {"i": 7, "j": 9, "k": 4}))
    assert_einsum(contract(planned, "ij,jk->ik", *operands), "ij,jk->ik", *operands)


@pytest.mark.parametrize("seed", range(12))
def test_any_cut_gives_the_whole_result(anywhere, monkeypatch, seed):
    from plait.distributed._einsum import contraction, cut

    rng, extents = np.random.default_rng(seed), {"i": 7, "j": 3, "k": 5, "l": 2, "u": 1}
    subscripts = "iuj,jkl->" + "".join(rng.permutation([*"iklu"]))

    def random_cut(request, *arguments):
        return cut.Cut([(0, 1)], tuple(int(min(cuts.integers(1, 2 * each), each)) for each in request.network.extents))

    cuts = np.random.default_rng(seed)  # only rank 0 draws from it
    monkeypatch.setattr(contraction, "cut_for", random_cut)
    operands = anywhere.arrays(*operands_for(rng, subscripts, extents))
    assert_einsum(distributed.einsum(subscripts, *operands), subscripts, *operands)


def test_ranks_that_hold_their_own_rows_of_the_result_send_only_those(world, anywhere, rng, monkeypatch):
    from plait.distributed._einsum import replicas

    sent, exchange = [], replicas.Exchange

    def counting(team, place, outgoing, sends, *others, **options):
        sent.append(sum(each.stop - each.start for each in sends))
        return exchange(team, place, outgoing, sends, *others, **options)

    monkeypatch.setattr(replicas, "Exchange", counting)
    operands = anywhere.arrays(*operands_for(rng, "bij,bjk->bik", {"b": 60, "i": 5, "j": 5, "k": 5}))
    assert_einsum(distributed.einsum("bij,bjk->bik", *operands), "bij,bjk->bik", *operands)
    assert sum(sent) == 60 * 5 * 5 // world.size * (world.size - 1)


def test_the_other_forms_of_the_arguments(anywhere, rng):
    a, b, c = anywhere.arrays(random_values(rng, (5, 1, 4)), random_values(rng, (6, 4)), random_values(rng, 4))
    expected = np.einsum("...j,...j,j", *map(host, (a, b, c)))
    for found in (
        distributed.einsum("...j,...j,j", a, b, c, optimize=[(1, 2), (0, 1)]),
        distributed.einsum(a, [..., 9], b, [..., 9], c, [9], optimize="greedy"),
        distributed.einsum(a, [..., "j"], b, [..., "j"], c, ["j"], [...], deterministic=True),
        distributed.einsum("...j,...j,j,", listed(a), host(b), host(c), 1.0, device=anywhere.device),
    ):
        np.testing.assert_allclose(host(found), expected, atol=1e-12)
    assert type(distributed.einsum("j,j", host(c), host(c), device=anywhere.device)) is np.float64


@both_ways
def test_no_elements_and_no_terms(anywhere, planned):
    a, b = anywhere.xp.ones((3, 0)), anywhere.xp.ones((0, 2))
    assert listed(contract(planned, "ij,jk", a, b)) == [[0, 0]] * 3
    assert contract(planned, "ij,ik", a, a).shape == (0, 0)


@both_ways
@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint16, np.int64])
def test_integers_overflow_as_numpys_do(anywhere, rng, planned, dtype):
    a = (rng.integers(0, 120, (64, 70)) * (rng.random((64, 70)) < 0.2)).astype(dtype)
    found = contract(planned, "ij,ik->jk", *anywhere.arrays(a, a))
    assert found.dtype == dtype and listed(found) == np.einsum("ij,ik->jk", a, a).tolist()


@both_ways
@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_halves_are_rounded_once(anywhere, planned, half):
    a, b = anywhere.arrays(np.array([4096, 1, -4096]).astype(half), np.full(3, 32, half))
    found = contract(planned, "i,i->", a, b)
    assert found.dtype == half and float(host(found)) == 32


def test_out_may_be_an_operand_or_wider(anywhere, rng):
    given = random_values(rng, (9, 9), "float32")
    a, wide = anywhere.array(given), anywhere.xp.full((9, 9), np.nan)
    assert_einsum(distributed.einsum("ij,jk->ik", a, a, out=wide), "ij,jk->ik", given, given)
    assert_einsum(distributed.einsum("ij,jk->ik", a, a, out=a, beta=1), "ij,jk->ik", given, given, beta=1, old=given)


def test_the_bits_are_the_same_wherever_and_however_each_ranks_out_lies(world, anywhere, rng):
    a, old = (random_values(rng, (33, 33), "complex64") for _ in range(2))
    out = [anywhere.array(old), old.repeat(2, axis=1)[:, ::2], anywhere.array(old.T.copy()).T][world.rank]
    distributed.einsum("ij,jk->ik", a, a, out=out, alpha=0.3 + 0.7j, beta=0.1 - 0.9j)
    assert_einsum(out, "ij,jk->ik", a, a, alpha=0.3 + 0.7j, beta=0.1 - 0.9j, old=old)
    assert len({*world.allgather(host(out).tobytes())}) == 1


@pytest.mark.parametrize(("dtype", "alpha"), [("int8", 3), ("int8", 0.5), ("float32", 2j), ("float16", 2), ("bool", 0)])
def test_alpha_may_widen_the_result(anywhere, dtype, alpha):
    a = np.arange(12).reshape(3, 4).astype(dtype)
    found, expected = (each("ij->j", anywhere.array(a), alpha=alpha) for each in (distributed.einsum, plait.einsum))
    assert (found.dtype, listed(found)) == (expected.dtype, listed(expected))


def test_a_plan_copies_its_constants_and_keeps_its_scalars(anywhere, rng):
    a, b, new = (random_values(rng, (8, 8)) for _ in range(3))
    constant = anywhere.array(a)
    with plait.plan(distributed.einsum, "ij,jk->ik", constant, b, constants=[0], alpha=3) as plan:
        constant[...] = 0
        found = plan(new)
        assert isinstance(found, anywhere.xp.ndarray)
        assert_einsum(found, "ij,jk->ik", a, new, alpha=3)
        assert_einsum(plan(new, alpha=-1), "ij,jk->ik", a, new, alpha=-1)


@pytest.mark.parametrize("dtype", ["float32", "complex128", "int8"])
def test_equal_operands_may_lie_differently_on_each_rank(world, anywhere, rng, dtype):
    given = random_values(rng, (301, 1, 499), dtype)
    offset = anywhere.array(np.append(given[0, 0, :1], given))[1:].reshape(given.shape)
    a = [offset, given, anywhere.array(given.T.copy()).T][world.rank]  # on a GPU, rank 1 stays on the CPU
    np.testing.assert_allclose(host(distributed.einsum("iaj->j", a)), np.einsum("iaj->j", given), atol=1e-3)


@pytest.mark.parametrize("apart", [False, True], ids=["together", "each with its own communicator"])
def test_ranks_on_one_host_share_its_cores(world, rng, monkeypatch, apart):
    import threadpoolctl

    from plait._runtime.host.thread_limits import thread_count
    from plait.distributed._einsum import einsum

    def threads():
        return max(each["num_threads"] for each in threadpoolctl.threadpool_info() if each["user_api"] == "blas")

    monkeypatch.setattr(einsum, "local_einsum", lambda *arguments, **options: during.append(threads()))
    with threadpoolctl.threadpool_limits(thread_count() + 1, "blas"):  # `make test` leaves it one, which hides a limit
        before, during = threads(), []
        distributed.einsum("ij,jk", *operands_for(rng, "ij,jk", 6), comm=world.Split(world.rank) if apart else world)
        assert threads() == before and during == [before if world.size == 1 else min(before, thread_count())]


@pytest.mark.gpu
@both_ways
def test_work_queued_on_the_stream_comes_first(cupy, rng, planned):
    given, stream = random_values(rng, (40, 40)), cupy.cuda.Stream(non_blocking=True)
    ready, a = cupy.array(given), cupy.zeros((40, 40))
    contract(planned, "ij,jk->ik", a, a)
    cupy.cuda.Device().synchronize()
    with stream:
        keep_busy(cupy, stream)
        a[...] = ready
    found = contract(planned, "ij,jk->ik", a, a, stream=stream)
    stream.synchronize()
    assert_einsum(found, "ij,jk->ik", given, given)


def test_the_ranks_of_a_host_divide_a_containers_memory(world, monkeypatch):
    quota = 2**28
    for name in "memory_quota", "unused_memory_quota":
        monkeypatch.setattr(f"plait._runtime.memory.{name}", lambda: quota)
    for deterministic in False, True:
        with plait.plan(distributed.einsum, "ij->", np.ones((6, 6)), tune=False, deterministic=deterministic) as plan:
            assert 0 < plan._shared.limit.nbytes * world.size <= quota


def test_ranks_share_a_gpu_only_if_its_uuid_is_the_same(world):
    team = team_of(world)
    assert team.ranks_sharing(b"one card") == world.size
    assert team.ranks_sharing(b"MIG slice %d" % (world.rank > 0)) == (world.size - 1 if world.rank else 1)
