"""Repeated contractions with sparse operands: single calls keep their steps, and on a GPU those become a program."""

import gc
import threading
import weakref

import numpy as np
import pytest
import scipy.sparse

import plait
from plait._einsum.sparse import call as general
from plait._einsum.sparse import single
from tests.helpers import both_ways, capturing, counted_calls, host, listed, random_sparse, random_values, refused
from tests.tensor.sparse.helpers import NAMED, assert_mixed, dense_only, mixed_operands, placed, unequal_extents

CHAIN = "IJ,JK,k,i->i"
CALLS = 4  # enough for the steps to be kept, and then to run as a program


@pytest.fixture
def lowerings(monkeypatch):
    return counted_calls(monkeypatch, general.Call, "slices")


def caller(planned, subscripts, operands):
    """Gives a function of the dense operands, and of options."""
    if planned:
        return plait.plan(plait.einsum, subscripts.lower(), *operands, tune=False)

    def call(*dense, **options):
        rest = iter(dense)
        own = [each if isinstance(each, plait.SparseMatrix) else next(rest) for each in operands]
        return plait.einsum(subscripts.lower(), *own, **options)

    return call


def renewed(rng, sources, operands):
    """Gives new sources and dense operands, and sets the matrices' values."""
    later = [each * rng.uniform(1, 2) for each in sources]
    for operand, source in zip(operands, later, strict=True):
        if isinstance(operand, plait.SparseMatrix):
            operand.set_values(source.data)
    return later, [np.asarray(each) for each in later if not scipy.sparse.issparse(each)]


@both_ways
@pytest.mark.parametrize("subscripts", NAMED)
def test_each_call_sees_new_values_operands_and_scalars(place, rng, planned, subscripts):
    sources = mixed_operands(rng, subscripts, unequal_extents(subscripts))
    operands, kept = placed(place, sources), []
    call = caller(planned, subscripts, operands)
    for number in range(CALLS + 2):
        later, dense = renewed(rng, sources, operands)
        kept.append(dense := [*map(place.array, dense)])  # so that each call has new addresses
        assert_mixed(call(*dense, alpha=number + 2.0), subscripts, later, alpha=number + 2)


@both_ways
@pytest.mark.parametrize("subscripts", [CHAIN, "IJ,jk,kl->il", "i,IJ,j,jk->ik"])
def test_beta_and_an_out_that_overlaps_an_operand(place, rng, planned, subscripts):
    sources = mixed_operands(rng, subscripts, 6, density=0.15)  # with empty rows
    operands = placed(place, sources)
    call, dense = caller(planned, subscripts, operands), dense_only(operands)
    out = call(*dense)
    for beta in [0.5, 0.0] * CALLS + [2.0] * CALLS:
        old = host(out).copy()
        assert call(*dense, out=out, beta=beta) is out
        assert_mixed(out, subscripts, sources, beta=beta, old=old)
    assert_mixed(call(*dense, out=dense[-1], beta=0.0), subscripts, sources)


def test_a_loop_lowers_only_its_first_calls(place, rng, lowerings):
    operands = placed(place, mixed_operands(rng, CHAIN, 6))
    for _ in range(10):
        plait.einsum(CHAIN.lower(), operands[0].T, *operands[1:])
    assert len(lowerings) == 3


@pytest.mark.gpu
@both_ways
def test_only_the_first_call_of_a_layout_takes_the_general_way(gpu_target, rng, monkeypatch, planned):
    sources = mixed_operands(rng, CHAIN, 6)
    operands = placed(gpu_target, sources)
    call = caller(planned, CHAIN, operands)
    for _ in range(CALLS):
        call(*dense_only(operands))
    runs = counted_calls(monkeypatch, general.Call, "run")
    copies = [[each.copy() for each in dense_only(operands)] for _ in range(20)]
    for dense in copies:
        assert_mixed(call(*dense), CHAIN, sources)
    assert not runs


def test_views_and_scaling_in_place_are_told_apart(place, rng):
    source, x = random_sparse(rng, (6, 6), "complex128", 0.5), random_values(rng, 6, "complex128")
    a, on_place, dense = place.matrix(source), place.array(x), source.toarray()
    views = [(lambda: a, dense), (lambda: a.T, dense.T), (lambda: a.conj(), dense.conj()), (lambda: 2 * a, 2 * dense)]
    for view, expected in [*views, (lambda: a.triangle("lower"), np.tril(dense))] * CALLS:
        np.testing.assert_allclose(host(plait.einsum("ij,j,i->i", view(), on_place, on_place)), expected @ x * x)
    a *= 3  # which an open plan would forbid
    np.testing.assert_allclose(host(plait.einsum("ij,j,i->i", a, on_place, on_place)), 3 * dense @ x * x)


@pytest.mark.parametrize("change", ["set_values", "with_values", "out"])
def test_values_that_turn_infinite_touch_nothing_unstored(place, change):
    a, b = place.matrix(np.array([[1.0, 2], [0, 3]])), place.matrix(np.array([[0.0, 0], [0, 5]]))
    x, data = place.array(np.ones(2)), place.array(np.array([1.0, 2, 3]))
    external = a.with_values(data)
    for first in [1] * CALLS + [np.inf] * CALLS + [4]:  # that entry meets only b's empty row
        data[0] = first
        if change == "set_values":
            a.set_values(data)
        elif change == "out":
            plait.add(external, external, alpha=0.5, beta=0.5, out=a)
        for _ in range(2):
            assert listed(plait.einsum("ij,jk,k->i", external if change == "with_values" else a, b, x)) == [10, 15]


def test_values_that_change_externally(place, rng):
    sources = mixed_operands(rng, CHAIN, 6)
    a, *others = placed(place, sources)
    external = a.with_values(data := place.array(sources[0].data))
    for scale in range(1, CALLS + 3):
        data[...] = place.array(scale * sources[0].data)
        assert_mixed(plait.einsum(CHAIN.lower(), external, *others), CHAIN, [scale * sources[0], *sources[1:]])


@pytest.mark.parametrize("dropped", [0, 1, 2])
def test_kept_steps_hold_no_operand_alive(place, rng, dropped):
    operands = placed(place, mixed_operands(rng, CHAIN, 6))
    for _ in range(CALLS):
        result = plait.einsum(CHAIN.lower(), *operands)
    memory = [weakref.ref(each._view.storage if dropped < 2 else each) for each in operands[dropped : dropped + 1]]
    memory.append(weakref.ref(result))
    gc.disable()
    try:
        del operands[dropped], result
        assert [each() for each in memory] == [None, None]
    finally:
        gc.enable()


def test_steps_with_large_intermediates_are_not_kept(place, rng, monkeypatch, lowerings):
    monkeypatch.setattr(single, "_LITTLE_MEMORY", 100)
    operands = placed(place, mixed_operands(rng, "IJ,jk,kl->il", 8))
    for _ in range(CALLS):
        plait.einsum("ij,jk,kl->il", *operands)
    assert len(lowerings) == CALLS


def test_steps_that_turn_out_too_large_are_tried_only_once(place, rng, monkeypatch, lowerings):
    monkeypatch.setattr(single.PreparedSparseContraction, "workspace_bytes", 1 << 30)
    operands = placed(place, mixed_operands(rng, CHAIN, 6))
    for _ in range(10):
        plait.einsum(CHAIN.lower(), *operands)
    assert len(lowerings) == 11


def test_deterministic_calls_keep_their_bits(place):
    a, b = 0.3 * place.matrix(np.array([[0.7, 1], [0, 1.1]])), place.matrix(np.array([[0, 0], [0, 1.3]]))
    x = place.array(np.array([1, 0.7]))
    assert len({(*listed(plait.einsum("ij,jk,k->i", a, b, x, deterministic=True)),) for _ in range(CALLS)}) == 1


def test_kept_steps_do_not_hold_a_scalar(place, rng):
    operands, alpha = placed(place, mixed_operands(rng, CHAIN, 6)), place.array(np.array(2.0))
    for _ in range(CALLS):
        plait.einsum(CHAIN.lower(), *operands, alpha=alpha)
    alpha = weakref.ref(alpha)
    assert alpha() is None


def test_threads_share_a_matrix(place, rng):
    sources, found = mixed_operands(rng, CHAIN, 6), {}
    operands = placed(place, sources[:-1])

    def loop(scale):
        own = place.array(scale * sources[-1])
        found[scale] = [plait.einsum(CHAIN.lower(), *operands, own) for _ in range(20)]

    threads = [threading.Thread(target=loop, args=(scale,)) for scale in (1, 2, 3)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    for scale in (1, 2, 3):
        for result in found[scale]:
            assert_mixed(result, CHAIN, sources, alpha=scale)


@pytest.mark.gpu
def test_a_capture_is_refused_however_often_the_call_has_run(cupy, gpu_target, rng):
    operands = placed(gpu_target, mixed_operands(rng, CHAIN, 6))
    out = cupy.empty(6)
    for _ in range(CALLS + 1):
        with capturing(cupy), refused(ValueError, "no plan cannot be captured"):
            plait.einsum(CHAIN.lower(), *operands, out=out)
        plait.einsum(CHAIN.lower(), *operands, out=out)
