"""Gradients, by finite differences and against dense PyTorch."""

import copy
import gc
import tracemalloc
import weakref

import numpy as np
import pytest
import scipy.sparse

import plait
from plait._matrix.pattern import Pattern
from plait._ops import multiply as operations
from tests.helpers import EVERY_VIEW, SMALL, SMALL_X, TRIANGLES, listed, random_values, refused, run_python, solvable
from tests.pytorch.helpers import CALLS, assert_same_gradients, check_gradients, example, leaf, values_of
from tests.tensor.helpers import chain, grid, operands_for, random_expression
from tests.tensor.sparse.helpers import NAMED, mixed_operands, random_mixed_expression, unequal_extents

real_and_complex = pytest.mark.parametrize("dtype", ["float64", "complex128"])


@real_and_complex
@pytest.mark.parametrize("name", CALLS)
def test_first_and_second_derivatives(torch, place, rng, name, dtype):
    check_gradients(torch, *example(torch, place, rng, name, dtype), twice=True)


@pytest.mark.parametrize("name", CALLS)
def test_each_operand_alone(torch, place, rng, name):
    function, tensors = example(torch, place, rng, name)
    expected = torch.autograd.grad(function(*tensors).sum(), tensors, allow_unused=True)
    for place_of_leaf, gradient in enumerate(expected):
        own = [each if at == place_of_leaf else each.detach() for at, each in enumerate(tensors)]
        if gradient is not None:
            torch.testing.assert_close(torch.autograd.grad(function(*own).sum(), own[place_of_leaf])[0], gradient)


@real_and_complex
@pytest.mark.parametrize("name", EVERY_VIEW)
def test_views(torch, place, rng, name, dtype):
    source = solvable(rng, 5, dtype, 0.5)
    a, tensors = place.matrix(source), [leaf(torch, place, each) for each in (source, random_values(rng, (5, 2)))]

    def function(values, x):
        view = EVERY_VIEW[name][0](a.with_values(values))
        results = [
            view @ x,
            x.T @ view,
            plait.einsum("ij,ik,jk->ij", view, x, x),
            view @ view,
            plait.einsum("ii", view),
        ]
        return tuple(map(values_of, [*results, plait.triangular_solve(view, x)] if name in TRIANGLES else results))

    check_gradients(torch, function, tensors)


def differentiable(torch, place, subscripts, sources):
    matrices = [place.matrix(each) if scipy.sparse.issparse(each) else None for each in sources]

    def function(*tensors, **options):
        operands = [tensor if a is None else a.with_values(tensor) for a, tensor in zip(matrices, tensors, strict=True)]
        return values_of(plait.einsum(subscripts.lower(), *operands, **options))

    tensors = [leaf(torch, place, each) for each in sources]
    with torch.no_grad():
        expected = function(*tensors)
    torch.testing.assert_close(function(*tensors), expected)
    return function, tensors


@pytest.mark.parametrize("subscripts", NAMED)
def test_named_expressions(torch, place, rng, subscripts):
    sources = mixed_operands(rng, subscripts, unequal_extents(subscripts), "complex128", 0.6)
    check_gradients(torch, *differentiable(torch, place, subscripts, sources))


@pytest.mark.parametrize("generate", [random_expression, random_mixed_expression], ids=["dense", "mixed"])
@pytest.mark.parametrize("seed", range(3))
def test_random_expressions(torch, place, seed, generate):
    rng = np.random.default_rng(seed)
    for _ in range(10 if place.device == "cpu" else 15):
        subscripts, extents = generate(rng, extents=(1, 2, 3))
        real, complex_ = (mixed_operands(rng, subscripts, extents, dtype, 0.7) for dtype in ("float64", "complex128"))
        sources = [pair[rng.integers(2)] for pair in zip(real, complex_, strict=True)]
        function, tensors = differentiable(torch, place, subscripts, sources)
        check_gradients(torch, function, tensors)


def test_broadcast_operands(torch, place, rng):
    for subscripts, shapes in [("...ij,...jk", [(2, 1, 3, 4), (5, 1, 2)]), ("ij,ij,i->j", [(1, 3), (4, 1), (4,)])]:
        check_gradients(torch, *differentiable(torch, place, subscripts, [random_values(rng, each) for each in shapes]))
    for subscripts in ("ij,ij->ij", "ij,ik->jk"):
        sources = [scipy.sparse.csr_array([[1.0, 0, 2]]), random_values(rng, (4, 3))]
        check_gradients(torch, *differentiable(torch, place, subscripts, sources))


@pytest.mark.parametrize(
    ("subscripts", "memory_limit"),
    [(chain(30), None), (chain(11), 600), (grid(3), None), (grid(3), 2000)],
    ids=["chain", "chain with a limit", "grid", "grid with a limit"],
)
def test_a_network_with_and_without_its_intermediates(torch, place, rng, subscripts, memory_limit):
    import opt_einsum

    tensors = [leaf(torch, place, each) for each in operands_for(rng, subscripts, 3)]
    assert_same_gradients(
        torch,
        lambda *own: plait.einsum(subscripts, *own, memory_limit=memory_limit),
        lambda *own: opt_einsum.contract(subscripts, *own),
        tensors,
    )


@pytest.mark.parametrize("name", ["A @ x", "A @ B", "solve", "sampled", "convolution"])
def test_a_named_back_end(torch, target, rng, name, monkeypatch):
    calls = {
        "A @ x": lambda a, b, x, y, v: plait.multiply(a, x, backend=target.backend),
        "A @ B": lambda a, b, x, y, v: plait.multiply(a, b, backend=target.backend),
        "solve": lambda a, b, x, y, v: plait.triangular_solve(a.triangle("lower"), x, backend=target.backend),
        "sampled": lambda a, b, x, y, v: plait.sampled_multiply(a, x, y.T, backend=target.backend),
        "convolution": lambda a, b, x, y, v: plait.einsum("ij,jk,lk->il", a, x, y[:2], backend=target.backend),
    }
    monkeypatch.setitem(CALLS, name, calls[name])
    assert torch.autograd.gradcheck(*example(torch, target, rng, name), nondet_tol=1e-12, fast_mode=True)


def test_an_optimiser_updates_the_values_in_place(torch, place):
    weights, x = torch.nn.Parameter(torch.ones(5, device=place.device)), torch.ones(3, 2, device=place.device)
    a, optimiser = place.matrix(SMALL).with_values(weights), torch.optim.SGD([weights], lr=0.125)
    assert a.values is weights and a.requires_grad and listed(a.indices) == [0, 2, 1, 0, 2]
    for step in range(3):
        optimiser.zero_grad()
        y = a.T @ x
        assert listed(y[:, 0]) == [(1 - step / 4) * count for count in (2, 1, 2)]
        y.relu_().sum().backward()
        optimiser.step()


def test_the_values_of_a_result_are_a_tensor_with_or_without_a_gradient(torch, place):
    a, u = place.matrix(SMALL), torch.ones(3, 2, device=place.device, requires_grad=True)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            sampled = plait.sampled_multiply(a, u, 2 * u.T, alpha=0.5)
            for result in (sampled, sampled @ a, a + sampled, plait.einsum("ij,ik,jk->ij", a, u, u)):
                assert result.values.device == u.device
                assert result.values.requires_grad == (mode is torch.enable_grad)
            sampled.values.mul_(2)  # a copy
            assert listed(plait.einsum("ij->i", sampled).detach()) == [4, 2, 4]


def test_other_operands_are_constants(torch, place):
    x = torch.tensor(SMALL_X, device=place.device, requires_grad=True)
    for a in (scipy.sparse.csr_array(SMALL), torch.tensor(SMALL, device=place.device).to_sparse_csr()):
        (gradient,) = torch.autograd.grad(plait.multiply(a, x, device=place.device).sum(), x)
        assert listed(gradient) == [5, 3, 7]
    assert listed(torch.autograd.grad(plait.einsum("i,,i,i", x, 2, SMALL_X, [1, 1, -1]), x)[0]) == [2, 4, -6]
    weights = torch.ones(5, device=place.device, requires_grad=True)
    (place.matrix(SMALL).with_values(weights) @ SMALL_X).sum().backward()
    assert listed(weights.grad) == [1, 3, 2, 1, 3]


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["A @ x", "sampled", "solve", "convolution", "dense einsum"])
def test_autocast_and_halves(torch, place, rng, name, half):
    function, tensors = example(torch, place, rng, name, "float32")
    expected, dtype = (
        torch.autograd.grad(function(*tensors).sum(), tensors, materialize_grads=True),
        getattr(torch, half),
    )
    identity = torch.eye(3, device=place.device)
    with torch.autocast(place.device[:4], dtype):
        mixed = function(*tensors[:2], *(each @ identity for each in tensors[2:4]), tensors[4])
    halves = function(*(each.to(dtype) for each in tensors))
    assert (mixed.dtype, halves.dtype) == (torch.float32, dtype)
    for result in (mixed, halves):
        found = torch.autograd.grad(result.sum(), tensors, materialize_grads=True)
        torch.testing.assert_close(found, expected, rtol=0.05, atol=0.3)


def test_changes_between_the_two_passes_are_noticed(torch, place):
    a, x = place.matrix(SMALL), torch.ones(3, device=place.device, dtype=torch.float64, requires_grad=True)
    weights = torch.ones(5, device=place.device)
    first, second = (a @ x).sum(), (a.with_values(weights) @ x).sum()
    a.set_values(np.ones(5))
    weights += 1
    with refused(ValueError, "new values between the forward pass and the backward pass"):
        first.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        second.backward()


def test_a_backward_pass_needs_no_one_to_hold_the_matrix_and_holds_no_tensor(torch, place):
    weights = torch.ones(5, device=place.device, requires_grad=True)
    x, doubled = torch.ones(3, device=place.device, requires_grad=True), 2 * weights
    loss, seen = (place.matrix(SMALL).with_values(doubled) @ (place.matrix(SMALL) @ x)).sum(), weakref.ref(doubled)
    del doubled
    gc.collect()
    loss.backward()
    assert (listed(weights.grad), listed(x.grad)) == ([6, 18, 6, 6, 18], [20, 6, 28])
    place.matrix(SMALL)  # on a GPU, the next call frees what finished work has used
    assert seen() is None


def test_another_librarys_array_may_change_between_the_passes(torch, place):
    values, x = place.xp.ones(5), torch.ones(3, device=place.device, dtype=torch.float64, requires_grad=True)
    loss = (place.matrix(SMALL).with_values(values).T @ x).sum()
    values *= 10
    loss.backward()
    assert listed(x.grad) == [2, 1, 2]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_alpha_means_the_same_with_a_gradient(torch, place, dtype):
    a = place.matrix(np.full((1, 1000), 100), dtype=dtype)
    x = torch.ones(1000, device=place.device, dtype=getattr(torch, dtype), requires_grad=True)
    trained = a.with_values(100 * x)
    tensors = [torch.tensor(each, device=place.device) for each in (2, 2**-10, 1j)]
    for alpha in (2**-10, 2**-10 * 1j, False, np.int64(2), np.int8(0), np.float32(2**-10), *tensors):
        for operands in [(a, x), (trained, trained.T)]:
            with torch.no_grad():
                expected = values_of(plait.multiply(*operands, alpha=alpha))
            torch.testing.assert_close(values_of(plait.multiply(*operands, alpha=alpha)).detach(), expected)
    flags = torch.ones(1000, device=place.device, dtype=torch.bool)
    assert plait.einsum("i,i", 128 * x, flags, alpha=2**-10).item() == 125
    assert plait.add(trained, a, alpha=np.float64(2)).values.requires_grad


def test_a_copy_of_a_module_reads_its_own_parameter(torch, place):
    module = torch.nn.Module()
    module.weights = torch.nn.Parameter(torch.ones(5, device=place.device))
    module.a = 2 * place.matrix(SMALL).with_values(module.weights).T
    other = copy.deepcopy(module)
    (other.a @ torch.tensor(SMALL_X, device=place.device)).sum().backward()
    assert (listed(other.weights.grad), module.weights.grad) == ([2, 2, 4, 6, 6], None)


def test_checkpointing(torch, place, rng):
    from torch.utils.checkpoint import checkpoint

    function, tensors = example(torch, place, rng, "attention")
    assert_same_gradients(torch, function, lambda *own: checkpoint(function, *own, use_reentrant=False), tensors)


def test_a_gradient_is_never_dropped_silently(torch, place):
    a, x = place.matrix(SMALL), torch.tensor(SMALL_X, device=place.device, requires_grad=True)
    trained, plain = a.with_values(torch.cat([x, x[:2]])), x.detach().clone()
    plans = [
        plait.plan(plait.multiply, a, plain),
        plait.plan(plait.einsum, "ij,j", a, plain),
        plait.plan(plait.einsum, "i->i", plain),
    ]
    with torch.no_grad():
        of_trained = [plait.plan(plait.multiply, trained, plain), plait.plan(plait.einsum, "ij,j", trained, plain)]
    for call in [
        *(lambda plan=plan: plan(x) for plan in plans),
        *(lambda plan=plan: plan(plain) for plan in of_trained),
        lambda: plait.multiply(a, x, out=plain),
        lambda: plait.multiply(trained, plain, out=plain),
        lambda: plait.multiply(a, plain, out=x),
        lambda: plait.multiply(a, x, stream=0),
        lambda: plait.einsum("ij,j", trained, plain, out=plain),
        lambda: plait.einsum("i->i", x, out=plain),
        lambda: plait.add(a, a, alpha=x[0]),
        lambda: plait.matrix(trained),
        lambda: trained.to_torch(),
        lambda: a.set_values(trained.values),
        lambda: plait.multiply(torch.diag(x).to_sparse(), x),
    ]:
        with refused(ValueError, "requires a gradient, which this call would drop"):
            call()
    with torch.autograd.forward_ad.dual_level():
        for primal in (x, plain):
            with refused(ValueError, "requires a gradient"):
                a @ torch.autograd.forward_ad.make_dual(primal, plain)


@pytest.mark.parametrize("shape", [(3,), (3, 4)])
def test_the_transpose_is_kept(torch, place, monkeypatch, shape):
    made, transposed = [], Pattern.transposed
    monkeypatch.setattr(Pattern, "transposed", lambda *arguments: made.append(1) or transposed(*arguments))
    a, x = place.matrix(SMALL), torch.ones(shape, device=place.device, requires_grad=True)
    for step in range(3):
        weights = torch.full((5,), float(step), device=place.device, requires_grad=True)
        (a @ (a.with_values(weights) @ x)).sum().backward()
    assert len(made) == (place.device != "cpu")  # SciPy reads the rows as columns


@real_and_complex
@pytest.mark.parametrize("name", ["plain", "H", "hermitian lower"])
@pytest.mark.parametrize("shape", [(6,), (6, 3)])
def test_a_loop_with_new_values_at_each_step(torch, place, rng, name, shape, dtype):
    source, (change, on_dense) = solvable(rng, 6, dtype, 0.5), EVERY_VIEW[name]
    a, losses = place.matrix(source), []
    for _ in range(4):  # all forward passes come first, so that each backward pass must find its own values
        source.data[:] = random_values(rng, source.nnz, dtype)
        values, x = leaf(torch, place, source), leaf(torch, place, random_values(rng, shape, dtype))
        of_y = leaf(torch, place, random_values(rng, shape, dtype)).detach()
        losses.append((change(a.with_values(values)) @ x, values, x, of_y, on_dense(source.toarray())))
    for y, values, x, of_y, dense in losses:
        of_values, of_x = torch.autograd.grad(y, (values, x), of_y)
        np.testing.assert_allclose(listed(of_x), dense.conj().T @ listed(of_y), atol=1e-12)
        # The product is linear in the values, so any others tell their gradient.
        source.data[:] = random_values(rng, source.nnz, dtype)
        expected = np.vdot(listed(of_y), on_dense(source.toarray()) @ listed(x))
        assert np.vdot(listed(of_values), source.data).real == pytest.approx(expected.real)


def test_pytorchs_switch_for_repeatable_results(torch, place, monkeypatch):
    seen, checked = [], operations.checked_options
    monkeypatch.setattr(operations, "checked_options", lambda *given: seen.append(checked(*given)) or seen[-1])
    x = torch.ones(3, device=place.device, requires_grad=True)
    torch.use_deterministic_algorithms(True)
    try:
        (place.matrix(SMALL).T @ x).sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)
    assert [options.deterministic for options in seen] == [True] * 2


def test_the_backward_pass_of_a_large_identity(torch, place):  # pytorch/pytorch#41128
    weights = torch.ones(110_000, device=place.device, requires_grad=True)
    x = torch.ones(110_000, 4, device=place.device, requires_grad=True)
    loss = (place.matrix(scipy.sparse.eye_array(110_000)).with_values(weights) @ x).sum()
    tracemalloc.start()
    loss.backward()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (set(listed(weights.grad)), set(listed(x.grad.ravel()))) == ({4}, {1})
    assert peak < 20 * 2**20


def test_pytorch_stays_optional():
    calls = "a = plait.matrix([[1.0]]); plait.einsum('ij,j', a.T, a @ [1.0])"
    assert run_python(f"import sys, plait; {calls}; print('torch' in sys.modules)").strip() == "False"
