"""PyTorch's own functions, with a plait matrix in the place of a tensor."""

import numpy as np
import pytest

from tests.helpers import random_sparse, random_values
from tests.pytorch.helpers import assert_same_gradients, leaf


def products(torch, a, x, bias):
    """`a` is 3 x 4, and `x` is 2 x 2 x 4. A dense `a` gives the same."""
    linear, columns = torch.nn.functional.linear, x[0].T
    found = [
        torch.sparse.mm(a, columns).flatten(),
        linear(x, a, bias),
        linear(x[0, 0], weight=a),
        linear(a, x[0], bias=bias[:2]),
        torch.mm(x[0], a.T),
        torch.matmul(a, columns),
        torch.addmm(bias[:, None], a, columns, beta=2, alpha=3),
        torch.addmm(bias[:, None].detach() / 0, a, columns, beta=0),
    ]
    return torch.cat([each.view(-1) for each in found])


@pytest.mark.parametrize("is_compiled", [False, True])
def test_products(torch, place, rng, is_compiled):
    source = random_sparse(rng, (3, 4), "float64", 0.6)
    a, positions = place.matrix(source), [torch.tensor(each, device=place.device) for each in source.tocoo().coords]

    def function(values, *others):
        return products(torch, a.with_values(values), *others)

    def reference(values, *others):
        return products(torch, values.new_zeros(3, 4).index_put(positions, values), *others)

    tensors = [
        leaf(torch, place, each) for each in (source, *(random_values(rng, s, "float64") for s in [(2, 2, 4), 3]))
    ]
    function = torch.compile(function, fullgraph=True, backend="aot_eager") if is_compiled else function
    assert_same_gradients(torch, reference, function, tensors)


def test_a_reduction(torch, place):
    a, x = place.matrix(np.array([[0, 7], [1, 2]], "float32")), torch.tensor([[1.0], [3]], device=place.device)
    found = [torch.sparse.mm(a, x, reduce).flatten().tolist() for reduce in ("sum", "mean", "amax", "amin")]
    assert found == [[21, 7], [21, 3.5], [21, 6], [21, 1]]


def test_the_other_sparse_products(torch, place):
    def function(a, x):
        return torch.spmm(a, x), torch.sparse.addmm(x, a, x, alpha=2)

    a, x = place.matrix(np.array([[0, 7], [1, 2]], "float32")), torch.tensor([[1.0, 2], [3, 5]], device=place.device)
    for each in (function, torch.compile(function, fullgraph=True, backend="eager")):
        torch.testing.assert_close(each(a, x), function(a.to_torch(), x))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_operators_keep_their_order(torch, place, is_compiled):
    def function(a, x):
        return a @ x, x @ a, a - x, x - a, x + a, x[0, 1] * a @ x, a / x[0, 1] @ x

    x = torch.tensor([[1.0, 2], [3, 5]], device=place.device)
    function_used = torch.compile(function, backend="eager") if is_compiled else function
    a = place.matrix(np.array([[0, 7], [1, 2]], "float32"))
    torch.testing.assert_close(function_used(a, x), function(a.to_torch().to_dense(), x))
    with pytest.raises(TypeError, match="write @ for a product"):
        x * a


def test_what_is_refused(torch, place):
    a, x = place.matrix(np.eye(2, dtype="float32")), torch.ones(2, 2, device=place.device)
    with pytest.raises(ValueError, match="two dimensions"):
        torch.sparse.mm(a, x[0])
    with pytest.raises(ValueError, match="does not fit"):
        torch.nn.functional.linear(x[:, :1], a)
    with pytest.raises(TypeError, match="no out="):
        torch.mm(a, x, out=x)
    with pytest.raises(TypeError, match="dense bias"):
        torch.nn.functional.linear(x, x, a)
    with pytest.raises(TypeError, match="one factor only"):
        torch.addmm(a, x, x)
    with pytest.raises(TypeError):
        torch.sin(a)
