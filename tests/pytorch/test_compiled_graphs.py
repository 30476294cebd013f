"""Graph learning under torch.compile: building, batches, and one compilation for every graph."""

import pytest

import plait
from tests.helpers import listed
from tests.pytorch.helpers import gradients_of, leaf

EDGES = [[2, 0, 1, 0, 1], [0, 2, 1, 2, 2]]  # out of order, and one is there twice


def graph(edges, nodes, data=None):
    return plait.SparseMatrix.from_coo(edges[0], edges[1], data, (nodes, nodes))


def attention(a, x, w):
    """`view` needs the result to lie as nodes x heads x features."""
    heads = x.view(-1, 2, 2).transpose(0, 1)
    scores = (
        plait.sampled_add(a, heads[..., 0], heads[..., 1]).values * plait.sampled_multiply(a, heads, heads.mT).values
    )
    return (plait.softmax(a.with_values(scores)) @ heads).transpose(0, 1).view(x.shape)


def convolution(a, x, w):
    degrees = a.sum(1) + 1
    return plait.multiply(a.with_values(a.values / degrees[a.row_indices] / degrees[a.indices]), x, reduce="max")


def weights_in_a_batch(a, x, w):
    b = a.with_values(w.expand(2, -1), order="source")
    return plait.triangular_solve(b.triangle("lower", unit_diagonal=True), x) * b.shape[0] / b.nnz


@pytest.mark.parametrize(
    ("layer", "is_built_inside"), [(attention, False), (convolution, True), (weights_in_a_batch, False)]
)
def test_one_compilation_serves_every_graph(torch, place, rng, compiled, layer, is_built_inside):
    def function(given, x, w):
        return layer(graph(given, len(x), w) if is_built_inside else given, x, w)

    fast = compiled(function)
    for step, (nodes, count) in enumerate([(7, 20), (9, 31), (5, 5)]):
        edges = torch.tensor(rng.integers(nodes, size=(2, count)), device=place.device)
        x, w = (torch.tensor(rng.random(each), device=place.device, requires_grad=True) for each in [(nodes, 4), count])
        for tensor, axis in [(edges, 1), (x, 0), (w, 0)]:  # or else PyTorch waits for the first change
            torch._dynamo.maybe_mark_dynamic(tensor, axis)
        given = edges if is_built_inside else graph(edges, nodes)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            results = fast(given, x, w), function(given, x, w)
        torch.testing.assert_close(*([each, *gradients_of(torch, each, [x, w])] for each in results))


def product(a, x, w):
    return plait.multiply(plait.softmax(a.with_values(w, order="source")), x, reduce="max")


@pytest.mark.parametrize(
    ("place", "layer", "backend"),
    [
        ("scipy", product, "aot_eager"),
        pytest.param("native", product, "inductor", marks=pytest.mark.gpu),
        *(pytest.param("native", each, "aot_eager", marks=pytest.mark.gpu) for each in (attention, weights_in_a_batch)),
    ],
    indirect=["place"],
)
def test_transforms_in_one_compilation(torch, place, rng, compiled, layer, backend):
    """The gradients of the result are second derivatives."""

    def loss(a, x, w):
        return layer(a, x, w).square().sum()

    function = torch.func.vmap(torch.func.grad(loss, (1, 2)), (None, None, 1))
    fast = compiled(function, backend=backend)
    for step, (nodes, count) in enumerate([(7, 20), (9, 31)]):
        a = graph(torch.tensor(rng.integers(nodes, size=(2, count)), device=place.device), nodes)
        x, w = (leaf(torch, place, rng.random(each)) for each in [(nodes, 4), (count, 3)])
        for tensor in (x, w):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            results = fast(a, x, w), function(a, x, w)
        torch.testing.assert_close(*([*each, *gradients_of(torch, each[0], [x, w])] for each in results))


def test_transforms_of_what_the_graph_builds(torch, place, compiled):
    def loss(w, edges):
        a = graph(edges, 3, w)
        return (a.values * a.indices).square().sum()

    function, edges = torch.func.vmap(torch.func.grad(loss), (0, None)), torch.tensor(EDGES, device=place.device)
    w = torch.arange(10.0, device=place.device).view(2, 5)
    torch.testing.assert_close(compiled(function, backend="eager")(w, edges), function(w, edges))
    with pytest.raises(RuntimeError, match="one pattern"):
        compiled(torch.func.vmap(lambda own: graph(own, 3).values))(edges[None])


def test_the_arrays(torch, place, compiled):
    def function(a, indptr, indices):
        by_rows = plait.SparseMatrix.from_csr(indptr, indices, indices, (2, 3), base=1)
        by_columns = plait.SparseMatrix.from_csc(indptr, indices, None, (3, 2), base=1, dtype="bfloat16")
        return a.indptr, a.values, a.sum(0), a.triangle("lower").nnz, by_rows.values, by_columns.values

    edges, indptr, indices = (torch.tensor(each, device=place.device) for each in (EDGES, [1, 4, 5], [3, 1, 3, 2]))
    fast, a = compiled(function, backend="eager"), graph(edges, 3)
    for _ in range(2):
        torch.testing.assert_close(fast(a, indptr, indices), function(a, indptr, indices))
        a *= 2
    with pytest.raises(ValueError, match="outside the matrix"):
        fast(a, indptr, indices + 1)


def test_what_was_built_may_leave_the_graph(torch, place, compiled):
    def function(edges, w):
        a = graph(edges, 3)
        return a, graph(edges, 3), a.T, graph(edges, 3, w[0]), a.with_values(w, order="source")

    w = torch.arange(10.0, device=place.device).view(2, 5).requires_grad_()
    a, twin, view, weighted, batch = compiled(function)(torch.tensor(EDGES, device=place.device), w)
    a *= 2
    assert (listed(a.values), listed(twin.values), view.sum().item()) == ([4, 2, 2, 2], [2, 1, 1, 1], 10)
    assert (batch.shape, listed(batch.values.detach())) == ((2, 3, 3), [[4, 2, 4, 0], [14, 7, 9, 5]])
    assert listed(weighted.with_values(w[1].detach(), order="source").values) == [14, 7, 9, 5]
    assert listed(torch.autograd.grad(weighted.sum() + batch.values.sum(), w)[0]) == [[2] * 5, [1] * 5]
    with pytest.raises(TypeError, match="takes one matrix"):
        batch.diagonal()


def test_edges_that_are_in_order_already(torch, place, compiled):
    """The gradient of the weights is then that of the values itself."""
    edges, w = torch.tensor([[0, 1]] * 2, device=place.device), torch.ones(2, device=place.device, requires_grad=True)
    values = compiled(lambda w: graph(edges, 2, w).values * 3)(w)
    assert listed(torch.autograd.grad(values.sum(), w)[0]) == [3, 3]


def test_a_shape_whose_product_overflows(torch, place, compiled):
    rows, columns = torch.tensor([[0, 0], [1, 2**62 - 1]], device=place.device)
    a = plait.SparseMatrix.from_coo(rows, columns, None, (3, 2**62))
    found = compiled(lambda a: plait.softmax(a).T, backend="eager")(a)
    assert (found.shape, listed(found.T.values)) == ((2**62, 3), [0.5, 0.5])
