"""`torch.func`'s transforms, against plain autograd in a loop over the members."""

import numpy as np
import pytest

import plait
from tests.helpers import SMALL, random_values, refused, solvable
from tests.pytorch import test_batches
from tests.pytorch.helpers import CALLS, leaf, values_of

ROWS, COLUMNS = [0, 4, 1, 1, 2], [0, 1, 2, 2, 4]


def _from_coo(data):
    rows, columns = (data.new_tensor(each).real.long() for each in (np.array(ROWS), np.array(COLUMNS)))
    return plait.SparseMatrix.from_coo(rows, columns, data, (5, 5))


def _blocks(x, y, v):
    b = plait.BlockTensor.from_blocks({(0, 0): x[:3], (1, 1): y[:2, :2]})
    return plait.einsum("ij,jk,k->i", b, b, v).to_dense()


# Each takes two square matrices, two tensors of three columns and a vector.
SINGLE = {
    **{name: CALLS[name] for name in ("A @ v", "v @ A", "alpha", "A @ B", "A - B", "unit solve", "convolution")},
    "diagonals": lambda a, b, x, y, v: plait.einsum("ii,i,jk->ik", x @ y.T, v, x),
    "linalg.solve": lambda a, b, x, y, v: plait.linalg.solve(a.T, x, rtol=1e-13),
    "from_coo": lambda a, b, x, y, v: _from_coo(v).T @ x + _from_coo(v).with_values(y[:, 0], order="source") @ x,
    "arrays": lambda a, b, x, y, v: v[a.indices] * v[a.row_indices] * a.with_values(1j * a.values).values,
    "entries": lambda a, b, x, y, v: (2 * a.T).toarray() + b.with_diagonal(v).multiply(x[:, 0]).sum(0) + a[1:, 2].sum(),
    "blocks": lambda a, b, x, y, v: _blocks(x, y, v),
}
# Each takes a matrix, a batch of two on its pattern, an array of 2 x 5 x 3, and one of 5 x 3.
BATCHES = {
    **{name: test_batches.CALLS[name] for name in ("B @ v", "X @ B", "mean", "sampled_add", "solve", "members")},
    **{name: test_batches.REAL_CALLS[name] for name in ("min of a view", "max of a vector", "attention")},
}


def example(torch, place, rng, name, dtype):
    a = place.matrix(source := solvable(rng, 5, dtype, 0.4))
    shapes = [(5, 3), (5, 3), 5] if name in SINGLE else [(2, 5, 3), (5, 3)]
    others = source.data * (1 + random_values(rng, source.nnz if name in SINGLE else (2, source.nnz)) / 8)
    arrays = source.data, others, *(random_values(rng, shape, dtype) for shape in shapes)

    def loss(of_a, of_b, *dense):
        result = values_of({**SINGLE, **BATCHES}[name](a.with_values(of_a), a.with_values(of_b), *dense))
        weights = torch.linspace(1, 2, result.numel(), device=result.device).reshape(result.shape)
        return (result * weights + 1).abs().square().sum()

    return loss, [leaf(torch, place, each) for each in arrays]


def autograd(torch, result, tensors, **options):
    return torch.autograd.grad(result, tensors, allow_unused=True, materialize_grads=True, **options)


@pytest.mark.parametrize("name", [*SINGLE, *BATCHES])
def test_gradients_for_each_member(torch, place, rng, name):
    loss, tensors = example(torch, place, rng, name, "float64" if name in test_batches.REAL_CALLS else "complex128")
    gradient = torch.func.grad(loss, tuple(range(len(tensors))))
    for axes in ([0, -1, None, None, None], [None, None, -1, 0, 0]):
        axes = tuple(axes[: len(tensors)])
        members = tensors, [each if axis is None else 1.25 * each for each, axis in zip(tensors, axes, strict=True)]
        stacked = [
            own[0] if axis is None else torch.stack(own, axis) for *own, axis in zip(*members, axes, strict=True)
        ]
        expected = zip(*(autograd(torch, loss(*own), own) for own in members), strict=True)
        torch.testing.assert_close(torch.func.vmap(gradient, axes)(*stacked), [*map(torch.stack, expected)])


@pytest.mark.parametrize("name", ["attention", "min of a view", "convolution"])
def test_compositions(torch, place, rng, name):
    func, (loss, (values, other, x, *rest)) = torch.func, example(torch, place, rng, name, "float64")

    def function(values, x):
        return loss(values, other * values[0] * x.sum(), x, *rest)

    hessian = torch.autograd.functional.hessian(lambda own: function(own, x), values, vectorize=True)
    torch.testing.assert_close(func.jacrev(func.grad(function))(values, x), hessian)
    (first,) = autograd(torch, function(values, x), [values], create_graph=True)
    torch.testing.assert_close(autograd(torch, first[1], [values])[0], hessian[1])
    torch.testing.assert_close(func.grad(lambda own: func.grad(function)(own, x)[1])(values), hessian[1])

    def mapped(values):
        twice = func.vmap(func.vmap(function, (0, None)), (None, 0), 1)
        return twice(torch.stack([values, 2 * values]), torch.stack([x, -x, 3 * x]))[1, 2]

    expected = autograd(torch, function(2 * values, 3 * x), [values])[0]
    torch.testing.assert_close(func.grad(mapped)(values), expected)
    torch.testing.assert_close(autograd(torch, mapped(values), [values])[0], expected)
    result, backward = func.vjp(mapped, values)
    torch.testing.assert_close(backward(torch.ones_like(result))[0], expected)


@pytest.fixture
def a(place):
    return place.matrix(SMALL)


@pytest.fixture
def w(torch, place):
    return torch.arange(1.0, 6.0, dtype=torch.float64, device=place.device)


def test_vmap_makes_one_call(torch, a, w, monkeypatch):
    from plait._frameworks.torch.autograd import TensorStep

    calls, compute = [], TensorStep.compute
    monkeypatch.setattr(TensorStep, "compute", lambda *arguments: calls.append(1) or compute(*arguments))

    def loss(w):
        x = plait.einsum("i,j->ij", w[:3], w[3:])
        b = plait.softmax(plait.sampled_add(a, w[:3], w[2:]).T)
        y = plait.multiply(plait.sampled_multiply(a, b @ x, x.T), x, reduce="max")
        y = plait.triangular_solve(a.with_values(w).triangle("lower", unit_diagonal=True), y)
        return plait.linalg.solve(a, y).sum()

    def count(members):
        calls.clear()
        torch.func.vmap(torch.func.grad(loss))(w.expand(members, 5))
        return len(calls)

    assert count(1) == count(3)


def test_fast_calls_take_no_wrapper(torch, a, w):
    b, x = a.with_values(w), w[:3]
    for operand in (x, torch.stack([x, x], 1)):
        for _ in range(20):
            expected = b @ operand

        def loss(own, operand=operand):
            product = b @ operand
            product += own[0]  # only a tensor that was made under the transform allows it
            return (product * own[1]).sum() + (b @ (own[2] * operand)).sum() + (a.with_values(0 * own) @ operand).sum()

        total, count = expected.sum().item(), expected.numel()
        assert torch.func.grad(loss)(w).tolist() == [2 * count, total + count, total, 0, 0]
        torch.testing.assert_close(torch.func.vmap(b.__matmul__)(torch.stack([operand, -operand]))[1], -expected)


def test_no_gradient_is_dropped_or_invented(torch, a, w):
    def changed_later(own):
        b = a.with_values(values := torch.ones_like(own))
        values.mul_(own)
        return b.sum()

    def without_gradients(own):
        with torch.no_grad():
            constant = (a @ own[:3]).sum()
        return constant * own.sum()

    grad = torch.func.grad
    assert grad(changed_later)(w).tolist() == [1] * 5
    assert grad(lambda own: plait.hstack(a.with_values(own * k) for k in (1, 2)).sum())(w).tolist() == [3] * 5
    assert grad(lambda own: grad(lambda scale: scale * a.with_values(own * 2).sum())(w[0]))(w).tolist() == [2] * 5
    assert grad(lambda own: grad(without_gradients)(own).sum())(w).tolist() == [0] * 5
    assert grad(lambda own: a.with_values(own).prune(2.5).sum())(w).tolist() == [0, 0, 1, 1, 1]
    assert grad(lambda own: plait.einsum("ij->", a, alpha=own))(w[0]) == a.sum().item()


def test_a_lazy_conjugate_keeps_its_second_gradient(torch, a, w):
    def second(conjugate):
        u = (w[:3] + 1j).requires_grad_()
        values = plait.sampled_add(a, u, u).values
        (first,) = torch.autograd.grad(values, u, conjugate(values), create_graph=True)
        return torch.autograd.grad(first.abs().sum(), u)

    torch.testing.assert_close(second(torch.conj), second(torch.conj_physical))


def test_modules_and_ensembles(torch, a, w, compiled):
    import plait.nn

    def loss(parameters, buffers, x):
        return (torch.func.functional_call(modules[0], (parameters, buffers)) @ x).square().sum()

    modules = [plait.nn.Matrix(a.with_values(scale * w), trainable=True) for scale in (1, 2)]
    function, state = torch.func.vmap(torch.func.grad(loss), (0, 0, None)), torch.func.stack_module_state(modules)
    expected = [torch.autograd.grad((each() @ w[:3]).square().sum(), each.weight)[0] for each in modules]
    for each in (function, compiled(function, backend="eager")):
        torch.testing.assert_close(each(*state, w[:3])["weight"], torch.stack(expected))


def test_no_members(torch, a, w):
    assert torch.func.vmap(lambda own: (a.with_values(own) + a) @ own[:3])(w.expand(0, 5)).shape == (0, 3)


def test_a_transform_that_cannot_be_compiled_runs_eagerly(torch, a, w, compiled):
    gradient = torch.func.vmap(torch.func.grad(lambda own: a.with_values(a @ own[:3] @ own[:3] * own).sum()))
    torch.testing.assert_close(compiled(gradient, fullgraph=False)(w[None]), gradient(w[None]))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # PyTorch's own, as it prepares forward mode
def test_what_is_refused(torch, a, w):
    grad, vmap, x, kept = torch.func.grad, torch.func.vmap, w[:3], []
    plan = plait.plan(plait.multiply, a, x)
    for function in (
        lambda own: plan(own[:3]),
        lambda own: plait.multiply(a, own[:3], out=torch.empty_like(x)),
        lambda own: plait.matrix(a.with_values(own)),
        lambda own: a.copy().set_values(own),
        lambda own: plait.linalg.cg(a.with_values(own), x),
    ):
        for transform, argument in ((grad, w), (vmap, w[None])):
            with refused(ValueError, "outside the transformed function"):
                transform(function)(argument)
    for function, words in (
        (lambda own: a @ own[0], "at least one dimension"),  # the three members would pass for a vector
        (lambda own: a.with_values(own).prune(1), "one pattern"),
        (lambda own: plait.SparseMatrix.from_coo(own.long(), own.long(), None, (9, 9)), "one pattern"),
        (lambda own: plait.linalg.solve(a, x, x0=own[:3]), "x0 must be the same"),
    ):
        with refused(ValueError, words):
            vmap(function)(w.expand(3, 5))
    with refused(ValueError, "no forward mode"):
        torch.func.jvp(a.__matmul__, (x,), (x,))
    vmap(lambda own: kept.append(a.with_values(own)) or own)(w[None])
    with refused(ValueError, "beyond the function"):
        kept[0] @ x
