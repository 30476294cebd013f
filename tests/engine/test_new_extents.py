"""Single contractions on extents that are new, and the routes that their loops take."""

import math
import os
import threading

import numpy as np
import pytest

import plait
from plait._backends.shared.cublas import Cublas
from plait._core.kernel import FunctionKernel
from plait._einsum.dense.gpu import contraction, tuning
from plait._einsum.dense.single import call, gpu_outline, history
from plait._einsum.dense.single.preparation import Preparation
from plait._errors import DeviceError
from plait._runtime.host.allowance import require_time
from tests.emulator import cublas as emulated
from tests.helpers import capturing, counted_calls, host, random_values, refused
from tests.tensor.helpers import assert_einsum, forget_contractions, operands_for, random_expression

DMRG = "astb,axc,xyus,yzvt,bzd->cuvd"
EXPRESSIONS = ["asb,btc->astc", "abc,dbe->edca", "bij,bkj->bik", "ij,ij->ij", "ij,ij->i", "ij,ij->", "ijk->ki", DMRG]


@pytest.fixture(autouse=True)
def _fresh(monkeypatch):
    forget_contractions(monkeypatch)
    if os.environ.get("PLAIT_EMULATE_GPU"):
        monkeypatch.setattr(
            "plait._backends.cublas.resizable.open_cublas", lambda *_: Cublas(emulated.API, 0, threading.Lock())
        )


@pytest.fixture(params=["small", "large"])
def any_size(request, monkeypatch):
    """Tiny operands then take the launches of large ones too."""
    if request.param == "large":
        monkeypatch.setattr(gpu_outline, "_FEW_TERMS", 0)


@pytest.fixture
def preparations(monkeypatch):
    return counted_calls(monkeypatch, Preparation, "__init__")


@pytest.fixture
def tunings(monkeypatch):
    """A loop then repays its tuning within 20 calls."""
    calls, tune = [], contraction.GpuContraction.tune
    monkeypatch.setattr(history, "tuning_seconds", lambda seconds: 20 * history.CALL_SECONDS)
    monkeypatch.setattr(contraction.GpuContraction, "tune", lambda *given: tune(*given) or calls.append(None))
    monkeypatch.setattr("plait._runtime.cuda.compiler.COMPILING_SECONDS", -math.inf)
    return calls


def extents_for(rng, subscripts, least=2, most=6):
    return {label: int(rng.integers(least, most)) for label in sorted({*subscripts})}


@pytest.mark.parametrize("subscripts", EXPRESSIONS)
@pytest.mark.parametrize("dtype", ["float64", "complex64"])
def test_only_the_first_extents_are_prepared(anywhere, any_size, rng, preparations, subscripts, dtype):
    seen = set()
    for turn in range(6):
        extents = extents_for(rng, subscripts, most=4 if subscripts == DMRG else 6)
        operands = operands_for(rng, subscripts, extents, dtype)
        if (shapes := tuple(each.shape for each in operands)) not in seen or not turn:
            assert_einsum(plait.einsum(subscripts, *anywhere.arrays(*operands)), subscripts, *operands)
        seen.add(shapes)
    assert len(seen) > 3
    assert len(preparations) == 1


def laid_out(xp, array, order, pads, is_broadcast):
    """The array with its axes in that order in memory, and NaN after the end of each."""
    wide = xp.full([array.shape[axis] + pads[axis] for axis in order], np.nan, array.dtype)
    view = wide.transpose(np.argsort(order).tolist())[(*map(slice, array.shape), ...)]
    view[...] = xp.asarray(array)
    return xp.broadcast_to(view[:1], view.shape) if is_broadcast and view.ndim else view


@pytest.mark.parametrize("seed", range(24))
def test_any_expression_and_layout_on_changing_extents(anywhere, any_size, seed):
    rng = np.random.default_rng(seed)
    subscripts, _ = random_expression(rng, most_operands=3)
    terms = subscripts.replace("->", ",").split(",")
    dtypes = rng.choice(["float64", "complex128"], len(terms) - 1, p=[0.8, 0.2]).tolist()
    for turn in range(6):
        if turn in (0, 4):
            layouts = [(rng.permutation(len(term)), rng.choice([0, 0, 2], len(term))) for term in terms]
            broadcast = [*(rng.random(len(dtypes)) < 0.1), False]
        extents = extents_for(rng, subscripts, least=1 if turn in (2, 4) else 2, most=5)
        *operands, out = (
            laid_out(
                anywhere.xp, np.asarray(random_values(rng, [*map(extents.get, term)], dtype)), *layout, is_broadcast
            )
            for term, dtype, layout, is_broadcast in zip(
                terms, [*dtypes, np.result_type(*dtypes)], layouts, broadcast, strict=True
            )
        )
        old = host(out).copy()
        assert plait.einsum(subscripts, *operands, out=out, alpha=2, beta=-1) is out
        assert_einsum(out, subscripts, *operands, alpha=2, beta=-1, old=old)
        assert_einsum(plait.einsum(subscripts, *operands), subscripts, *operands)


def test_new_extents_are_checked_like_the_first(anywhere):
    ones = anywhere.xp.ones
    plait.einsum("ab,bc->ac", ones((2, 3)), ones((3, 4)), out=ones((2, 4)))
    with refused(ValueError, "index 'b' is 5 in operand 0"):
        plait.einsum("ab,bc->ac", ones((2, 5)), ones((3, 4)), out=ones((2, 4)))
    with refused(ValueError, "but out has shape"):
        plait.einsum("ab,bc->ac", ones((3, 3)), ones((3, 4)), out=ones((2, 4)))
    for a, b, total in [((2, 1), (3, 4), 3), ((2, 0), (0, 4), 0)]:
        assert (host(plait.einsum("ab,bc->ac", ones(a), ones(b), out=ones((2, 4)))) == total).all()


@pytest.mark.parametrize(("subscripts", "place"), [("ab,bc->ac", 1), ("ki,kj,j->i", 2), ("ab->ba", 0)])
def test_out_may_be_an_operand(anywhere, any_size, rng, subscripts, place):
    for extent in (3, 5, 4):
        operands = operands_for(rng, subscripts, extent)
        arrays = anywhere.arrays(*operands)
        assert_einsum(plait.einsum(subscripts, *arrays, out=arrays[place]), subscripts, *operands)


def test_halves_on_new_extents_are_scaled_before_they_are_rounded(anywhere, any_size):
    for terms in (600, 640, 608):
        a, b = anywhere.xp.full((3, 2, terms), 16, "f2"), anywhere.xp.full((terms, 4, 5), 16, "f2")
        out = anywhere.xp.full((3, 4, 2, 5), np.nan, "f2")
        assert (host(plait.einsum("abk,kcd->acbd", a, b, out=out, alpha=0.25)) == 64 * terms).all()
        assert (host(plait.einsum("abk,kcd->acbd", a, b, out=out, alpha=0.5, beta=-3)) == -64 * terms).all()


@pytest.mark.gpu
def test_a_call_is_prepared_if_its_outline_fails(cupy, monkeypatch):
    def fail(*arguments):
        raise DeviceError("no memory of its own")

    monkeypatch.setattr("plait._backends.cublas.resizable.gemm_kernel", lambda *_: FunctionKernel(fail))
    monkeypatch.setattr(gpu_outline, "_FEW_TERMS", 0)
    for terms in (3, 4):
        assert (host(plait.einsum("ab,bc->ac", cupy.ones((5, terms)), cupy.ones((terms, 6)))) == terms).all()
    assert len(call._prepared) == 2


def test_extents_that_never_recur_take_bounded_memory_and_spare_the_others(anywhere, monkeypatch, preparations):
    forget_contractions(monkeypatch, capacity=4)
    for length in [*sorted([*range(2, 20)] * 2), 2]:
        assert float(plait.einsum("i->", anywhere.xp.ones(length))) == length
    assert (len(call._prepared), len(call._outlined), len(call._seen_once)) == (1, 4, 4)
    assert len(preparations) == 1 + anywhere.on_gpu


def test_an_order_that_has_gone_bad_is_replaced(rng):
    """The first order would form a matrix of 8,000 x 8,000."""
    for a, b in [(2, 50), (8000, 2), (2, 40), (7000, 3)]:
        operands = operands_for(rng, "ab,bc,cd->ad", {"a": a, "b": b, "c": a, "d": b})
        assert_einsum(plait.einsum("ab,bc,cd->ad", *operands), "ab,bc,cd->ad", *operands)
    (expression,) = call._expressions._entries.values()
    assert len({outline.path for outline in expression.outlines}) == len(expression.outlines) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_loop_tunes_itself_once_unless_it_must_repeat_its_bits(cupy, rng, tunings, deterministic):
    operands = operands_for(rng, "ab,bc,cd->ad", 5)
    arrays = [*map(cupy.asarray, operands)]
    for turn in range(60):
        assert_einsum(plait.einsum("ab,bc,cd->ad", *arrays, deterministic=deterministic), "ab,bc,cd->ad", *operands)
        assert turn > 18 or not tunings
    assert len(tunings) == (not deterministic)


@pytest.mark.gpu
def test_nothing_is_compiled_before_the_calls_have_taken_as_long(cupy, monkeypatch):
    built, kernel = [], contraction.Lowering._kernel
    monkeypatch.setattr(
        contraction.Lowering, "_kernel", lambda *given: require_time(0.05) or built.append(None) or kernel(*given)
    )
    monkeypatch.setattr(gpu_outline, "CALL_SECONDS", 0.005)
    a = cupy.ones((3, 3))
    for turn in range(200):
        assert (host(plait.einsum("ab,bc->ac", a, a)) == 3).all()
        assert turn >= 10 or not built
    assert built


@pytest.mark.gpu
def test_a_first_call_that_would_lose_much_time_is_prepared(cupy, rng, monkeypatch):
    monkeypatch.setattr(gpu_outline, "lost_seconds", lambda step: [(1.0, 1)])
    operands = operands_for(rng, "ab,bc->ac", 3)
    assert_einsum(plait.einsum("ab,bc->ac", *map(cupy.asarray, operands)), "ab,bc->ac", *operands)
    assert (len(call._prepared), len(call._outlined)) == (1, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("calls_before", [1, 20])
def test_a_capture_gets_a_prepared_route_and_is_never_tuned(cupy, rng, tunings, calls_before):
    operands = operands_for(rng, "abc,dbe->edca", 3)
    arrays, out = [*map(cupy.asarray, operands)], cupy.zeros((3,) * 4)
    for _ in range(calls_before):
        plait.einsum("abc,dbe->edca", *arrays, out=out, beta=1)
    cupy.cuda.Device().synchronize()
    with capturing(cupy) as graphs:
        for _ in range(40):
            plait.einsum("abc,dbe->edca", *arrays, out=out, beta=1)
    assert not tunings
    graphs[0].launch()
    cupy.cuda.Device().synchronize()
    expected = (40 + calls_before) * np.einsum("abc,dbe->edca", *operands)
    np.testing.assert_allclose(host(out), expected, rtol=1e-12, atol=1e-12)


@pytest.mark.gpu
def test_a_loop_goes_on_if_tuning_fails(cupy, tunings, monkeypatch):
    failures = []

    def fail(*arguments):
        failures.append(None)
        raise plait.PlaitError("no room")

    monkeypatch.setattr(tuning.Tuner, "timer", fail)
    a = cupy.ones((3, 3))
    for _ in range(100):
        assert (host(plait.einsum("ab,bc->ac", a, a)) == 3).all()
    assert len(failures) == 2
