"""A matrix that reads someone else's array at every call."""

import weakref

import numpy as np
import pytest

import plait
from plait._execution.call import Call
from tests.helpers import (
    EVERY_VIEW,
    SMALL,
    SMALL_X,
    assert_product,
    assert_solution,
    both_ways,
    capturing,
    counted_calls,
    listed,
    random_values,
    refused,
    solvable,
)


@pytest.mark.parametrize("name", ["plain", "T", "H", "hermitian lower", "unit of scaled H"])
@pytest.mark.parametrize("step", [1, -2], ids=["contiguous", "strided"])
@pytest.mark.parametrize("shape", [(30,), (30, 4)])
def test_every_call_and_plan_reads_the_array(target, rng, name, step, shape):
    source, x = solvable(rng, 30, "complex128"), target.array(random_values(rng, shape, "complex128"))
    data = target.xp.ones(2 * source.nnz + 1, complex)[1:][::step][: source.nnz]
    view = EVERY_VIEW[name][0](target.matrix(source.real).with_values(data))
    product, square = target.plan(view, x), target.plan(view, view)
    for _ in range(3):
        source.data *= rng.uniform(0.8, 1.2, source.nnz)
        data[...] = target.array(source.data)
        dense = EVERY_VIEW[name][1](source.toarray())
        for y in (product(x), target.multiply(view, x), view @ x):
            assert_product(y, dense, x)
        np.testing.assert_allclose(square().to_scipy().toarray(), dense @ dense, atol=1e-12)
        np.testing.assert_allclose(view.to_scipy().toarray(), dense, atol=1e-14)


@pytest.mark.parametrize("shape", [(40,), (40, 2)])
def test_a_solve_reads_and_checks_the_array(target, rng, shape):
    source, b = solvable(rng, 40), target.array(random_values(rng, shape))
    data = target.array(source.data)
    upper = target.matrix(source).with_values(data).triangle("lower").T
    plan = plait.plan(plait.triangular_solve, upper, b, backend=target.backend)
    data *= 2
    assert_solution(plan(b), np.tril(2 * source.toarray()).T, b)
    data[0] = 0
    with refused(ValueError, "row 0.*is zero"):
        plan(b)


@pytest.mark.gpu
def test_a_mended_diagonal_can_be_captured(cupy):
    data, b, x = cupy.ones(5), cupy.ones(3), cupy.zeros(3)
    with plait.plan(
        plait.triangular_solve, plait.matrix(SMALL, device="cuda").with_values(data).triangle("lower"), b
    ) as plan:
        data[0] = 0
        with refused(ValueError, "row 0"):
            plan(b)
        data[0] = 2
        with capturing(cupy) as graphs:
            plan(b, out=x)
        graphs[0].launch()
        assert listed(x) == [0.5, 1, 0.5]


def test_a_small_slice_of_a_large_array(place):
    data = place.xp.ones(1000)[10:15]
    a, x = place.matrix(SMALL).with_values(data), place.xp.ones(3)
    for value in (1, 2, 3):
        data[...] = value
        assert listed(a @ x) == listed(x @ a) == [2 * value, value, 2 * value]


def test_the_first_matrix_is_untouched_and_the_transpose_is_shared(place):
    a, x = place.matrix(SMALL), place.array(SMALL_X)
    for value in (1, 2):
        b = a.with_values(place.xp.full(5, value, "float32"))
        assert (b.dtype, listed((b.T + b).values)) == ("float32", [2 * value] * 5)
        del b
    assert len(a._view.storage.pattern.kept) == 1
    assert listed(a @ x) == [7, 6, 19]


@both_ways
def test_out_may_be_the_array(target, planned):
    data = target.array([1.0, 2, 3, 4, 5])
    target.call(planned, target.matrix(SMALL).with_values(data), target.array(SMALL_X), out=data[2:])
    assert listed(data) == [1, 2, 7, 6, 19]


def test_an_optimisers_tensor(place):
    torch = pytest.importorskip("torch")
    weights, x = torch.nn.Parameter(torch.ones(5, device=place.device)), torch.ones(3, device=place.device)
    with torch.no_grad():
        a = place.matrix(SMALL).with_values(weights)
        for total in (1, 3, 9):
            assert listed(a @ x) == [2 * total, total, 2 * total]
            weights.mul_(3)
    assert (a @ x).requires_grad
    weights.requires_grad_(False).data = torch.ones(4, device=place.device)
    with refused(ValueError, "has moved, or changed its shape"):
        a @ x


@pytest.mark.gpu
@both_ways
def test_gpu_work_on_an_array_of_the_host(gpu_target, planned):
    data, x = np.ones(5), gpu_target.array(SMALL_X)
    a = plait.matrix(SMALL).with_values(data)
    call = gpu_target.plan(a, x, device="cuda") if planned else lambda x: gpu_target.multiply(a, x, device="cuda")
    total = plait.plan(plait.add, a, a, device="cuda", backend=gpu_target.backend)
    for value in (1, 2, 3):
        data[:] = value
        assert listed(call(x)) == [4 * value, 2 * value, 4 * value]
        data += 1
        assert listed(total().values) == [2 * value + 2] * 5


@pytest.mark.gpu
def test_a_graph_reads_the_array(cupy, gpu_target):
    data, x, y = cupy.ones(5), cupy.asarray(SMALL_X), cupy.zeros(3)
    with gpu_target.plan(gpu_target.matrix(SMALL).with_values(data).symmetric("lower").T, x) as plan:
        with capturing(cupy) as graphs:
            plan(x, out=y)
        data[...] = cupy.arange(1.0, 6)
        graphs[0].launch()
        assert listed(y) == [13, 6, 19]


@pytest.mark.parametrize("name", ["plain", "H", "hermitian lower"])
@pytest.mark.parametrize("shape", [(30,), (30, 4)])
def test_matrices_on_one_pattern_each_read_their_own_array(target, rng, name, shape):
    source, x = solvable(rng, 30, "complex128"), target.array(random_values(rng, shape, "complex128"))
    a, (change, on_dense), cases = target.matrix(source), EVERY_VIEW[name], []
    for step, start, dtype in [(1, 0, "complex128"), (1, 1, "complex64"), (-2, 0, "complex128")] * 2:
        data = target.array(random_values(rng, 2 * source.nnz + 1, dtype))[start:][::step][: source.nnz]
        source.data[:] = listed(data)
        cases.append((change(a.with_values(data)), on_dense(source.toarray())))
    for view, dense in cases * 2:
        assert_product(target.multiply(view, x), dense, x)


@pytest.mark.gpu
def test_a_pattern_shares_its_products_and_holds_no_array(cupy, monkeypatch):
    calls = counted_calls(monkeypatch, Call, "__init__")
    a, x = plait.matrix(SMALL, device="cuda"), cupy.ones(3)
    for value in range(5):
        data = cupy.full(5, float(value))
        seen = weakref.ref(data)
        assert listed(a.with_values(data) @ x) == [2 * value, value, 2 * value]
        del data
        assert seen() is None
    assert len(calls) == 2
    family = weakref.ref(a._view.storage.family)
    del a
    assert family() is None


@pytest.mark.gpu
@pytest.mark.parametrize("transposed", [False, True])
def test_matrices_on_one_pattern_on_other_streams_and_in_a_graph(cupy, transposed):
    a, x, outs = plait.matrix(SMALL, device="cuda"), cupy.ones((3, 2)), [cupy.zeros((3, 2)) for _ in range(7)]
    streams = [cupy.cuda.Stream.null, *(cupy.cuda.Stream(non_blocking=True) for _ in range(2))]
    cupy.cuda.Device().synchronize()

    def made(value):
        b = a.with_values(cupy.full(5, float(value)))
        return b.T if transposed else b

    for value in range(6):
        with streams[value // 2]:  # the product must wait for the values, which must outlast it
            plait.multiply(made(value), x, out=outs[value], stream=streams[value % 3])
            cupy.full(5, -1.0)
    kept = made(6)
    with capturing(cupy) as graphs:
        plait.multiply(kept, x, out=outs[6])
    made(7) @ x
    graphs[0].launch()
    cupy.cuda.Device().synchronize()
    assert [listed(each[:, 0]) for each in outs] == [[2 * value, value, 2 * value] for value in range(7)]


def test_refusals(place):
    a = place.matrix(SMALL)
    a.with_values(place.xp.ones(5))  # after which such arrays skip the checks
    with refused(ValueError, r"must have shape \(5,\)"):
        a.with_values(place.xp.ones(4))
    with refused(TypeError, "does not convert"):
        a.with_values(place.xp.arange(5))
    with refused(TypeError, "data is a list"):
        a.with_values([1.0] * 5)
    with refused(ValueError, "view"):
        a.T.with_values(place.xp.ones(5))
    with refused(ValueError, "write to that array"):
        a.with_values(place.xp.ones(5)).set_values(np.ones(5))
    if place.device != "cpu":
        with refused(ValueError, "matrix is on cuda:0, but data is on cpu"):
            a.with_values(np.ones(5))
