from itertools import compress

import numpy as np
import pytest
import scipy.sparse

import plait
from tests.helpers import random_sparse, random_values, solvable


def values_of(result):
    return result.values if isinstance(result, plait.SparseMatrix) else result


def leaf(torch, place, array):
    array = array.data if scipy.sparse.issparse(array) else array
    return torch.tensor(np.asarray(array), device=place.device, requires_grad=True)


# Each takes two square matrices, two tensors of three columns and a vector.
CALLS = {
    "A @ x": lambda a, b, x, y, v: a @ x,
    "A @ v": lambda a, b, x, y, v: a @ v,
    "x @ A": lambda a, b, x, y, v: x.T @ a,
    "v @ A": lambda a, b, x, y, v: v @ a,
    "multiply": lambda a, b, x, y, v: plait.multiply(a.H, x.conj(), alpha=-2, deterministic=True),
    "alpha": lambda a, b, x, y, v: plait.multiply(0.5 * a.symmetric("lower"), x, alpha=v[0]),
    "A @ B": lambda a, b, x, y, v: a.T @ b,
    "A - B": lambda a, b, x, y, v: (a - b.T) @ x,
    "solve": lambda a, b, x, y, v: plait.triangular_solve(a.triangle("lower"), x, alpha=2.0),
    "unit solve": lambda a, b, x, y, v: plait.triangular_solve(a.triangle("upper", unit_diagonal=True).H, v),
    "sampled": lambda a, b, x, y, v: plait.sampled_multiply(a.T, x, y.T, alpha=3),
    "attention": lambda a, b, x, y, v: a.with_values(plait.sampled_multiply(a, x, y.T).values.tanh()) @ x,
    "convolution": lambda a, b, x, y, v: plait.einsum("ij,jk,lk->il", a, x, y[:2]),
    "einsum sampled": lambda a, b, x, y, v: plait.einsum("ij,ik,jk->ji", a, x, y),
    "einsum chain": lambda a, b, x, y, v: plait.einsum("ij,jk", a, b) @ v,
    "einsum of matrices": lambda a, b, x, y, v: plait.einsum("ij,ij->i", a, b),
    "dense einsum": lambda a, b, x, y, v: plait.einsum("ia,ja,j,ib->b", x, y, v, x),
    "interleaved": lambda a, b, x, y, v: plait.einsum(a, [0, 1], x, [1, ...], [..., 0], optimize=[(0, 1)]),
}


def example(torch, place, rng, name, dtype="float64", size=5):
    """A function of tensors alone, and tensors for it."""
    sources = [solvable(rng, size, dtype, 0.4), random_sparse(rng, (size, size), dtype, 0.4)]
    a, b = map(place.matrix, sources)
    arrays = [*sources, *(random_values(rng, shape, dtype) for shape in [(size, 3), (size, 3), size])]

    call = CALLS[name]

    def function(of_a, of_b, *dense):
        return values_of(call(a.with_values(of_a), b.with_values(of_b), *dense))

    return function, [leaf(torch, place, each) for each in arrays]


def gradients_of(torch, result, tensors):
    weights = torch.linspace(1, 2, result.numel(), device=result.device).reshape(result.shape)
    return torch.autograd.grad((result * weights).abs().sum(), tensors, allow_unused=True, materialize_grads=True)


def assert_same_gradients(torch, function, other, tensors):
    results = function(*tensors), other(*tensors)
    torch.testing.assert_close(*results)
    wanted = [each for each in tensors if each.requires_grad]
    torch.testing.assert_close(*(gradients_of(torch, result, wanted) for result in results))


def check_gradients(torch, function, tensors, twice=False):
    """Compares with a central difference of one random sum of the results, along one random direction.

    Any wrong element shows in that. Even `gradcheck`'s fast mode makes up to eight calls for each tensor.
    """
    generator = torch.Generator().manual_seed(0)

    def random_like(tensor):
        return torch.randn(tensor.shape, dtype=tensor.dtype, generator=generator).to(tensor.device)

    def results_of(*own):
        return found if isinstance(found := function(*own), tuple) else (found,)

    def backward(results, own, weights, **options):
        wanted = [each.requires_grad for each in results]
        results, weights = [*compress(results, wanted)], [*compress(weights, wanted)]
        return torch.autograd.grad(results, own, weights, retain_graph=True, materialize_grads=True, **options)

    def inner(firsts, seconds):
        return sum((first.conj() * second).real.sum().item() for first, second in zip(firsts, seconds, strict=True))

    def moved(step):
        own = [(each + step * way).detach().requires_grad_() for each, way in zip(tensors, direction, strict=True)]
        return inner(weights, results_of(*own))

    class NoGradient(torch.autograd.Function):
        forward = staticmethod(lambda context, result: result.clone())
        backward = staticmethod(lambda context, gradient: None)

    results = results_of(*tensors)
    weights, direction = [*map(random_like, results)], [*map(random_like, tensors)]
    gradients = backward(results, tensors, weights)
    assert inner(gradients, direction) == pytest.approx((moved(1e-6) - moved(-1e-6)) / 2e-6, rel=1e-5, abs=1e-5)
    # Atomic adds on a GPU may differ in the last bits from one backward pass to the next.
    torch.testing.assert_close(backward(results, tensors, weights), gradients, rtol=1e-10, atol=1e-10)
    assert not any(each.any() for each in backward([*map(NoGradient.apply, results)], tensors, weights))
    if twice:
        count = len(tensors)

        def gradients_at(*own):
            return backward(results_of(*own[:count]), own[:count], own[count:], create_graph=True)

        check_gradients(torch, gradients_at, [*tensors, *(each.requires_grad_() for each in weights)])
