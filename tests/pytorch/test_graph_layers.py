"""Graph layers on plait against PyG's, in values and gradients, and the rules in which the two differ."""

import math
from functools import partial
from typing import Any, NamedTuple

import pytest

import plait

pytestmark = pytest.mark.filterwarnings("ignore:The usage of `scatter", "ignore:.*torch.jit.script.*deprecated")
INPUTS, HEADS, PER_HEAD = 5, 3, 2
OUTPUTS = HEADS * PER_HEAD
SQUARE = ["karate", "multigraph"]
EVERY = [*SQUARE, "wide", "tall"]
SHAPES = {"multigraph": (23, 23), "wide": (9, 40), "tall": (40, 9)}


class Graph(NamedTuple):
    edges: Any
    shape: tuple[int, int]  # targets, sources

    def matrix(self, weights=None):
        return plait.SparseMatrix.from_coo(self.edges[1], self.edges[0], weights, self.shape)


@pytest.fixture
def pyg(torch):
    torch.manual_seed(0)
    return pytest.importorskip("torch_geometric")


@pytest.fixture
def example(pyg):
    from examples import graph_network

    return graph_network


@pytest.fixture
def graph(request, torch, pyg, place):
    """The generated ones are unsorted, with isolated nodes, a hub, repeated edges and repeated loops."""
    if request.param == "karate":
        return Graph(pyg.datasets.KarateClub()[0].edge_index.to(place.device), (34, 34))
    targets, sources = shape = SHAPES[request.param]
    edges = torch.stack([torch.randint(1, sources - 1, (150,)), torch.randint(1, targets - 1, (150,))])
    edges[1, :50] = 3
    edges = torch.cat([edges, edges[:, 40:70], torch.tensor([2, 2, 5]).expand(2, 3)], 1)
    return Graph(edges[:, torch.randperm(edges.shape[1])].to(place.device), shape)


@pytest.fixture
def tensor(torch, place):
    return partial(torch.tensor, device=place.device)


@pytest.fixture
def normal(torch, place):
    return lambda *shape: torch.randn(shape).to(place.device).requires_grad_()


@pytest.fixture
def randomised(torch, place):
    """Gives a layer random parameters, since a bias starts as zeros."""

    def randomise(layer):
        for each in layer.parameters():
            torch.nn.init.normal_(each, std=0.5)
        return layer.to(place.device)

    return randomise


@pytest.fixture
def assert_same(torch):
    def compare(ours, theirs, leaves, their_leaves=None):
        close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4, equal_nan=True)
        close(ours, theirs)
        of_result = torch.randn(ours.shape).to(ours.device)
        found = torch.autograd.grad(ours, leaves, of_result, retain_graph=True)
        close(found, torch.autograd.grad(theirs, their_leaves or leaves, of_result))

    return compare


def on(graphs):
    return pytest.mark.parametrize("graph", graphs, indirect=True)


def aggregated(pyg, graph, x, reduce, weights=None):
    """Gives what PyG's message passing does."""
    messages = x[graph.edges[0]] if weights is None else weights[:, None] * x[graph.edges[0]]
    return pyg.utils.scatter(messages, graph.edges[1], 0, graph.shape[0], reduce)


def attend(counts, scores, h):
    attention = plait.softmax(counts.with_values(scores + counts.values.log()))
    return (attention @ h.transpose(0, 1)).transpose(0, 1).flatten(1)


def by_head(x):
    return x.unflatten(1, (HEADS, PER_HEAD))


@on(SQUARE)
@pytest.mark.parametrize("name", ["GCN", "GraphSAGE", "GAT"])
def test_two_layers_of_the_example(pyg, example, graph, name, normal, randomised, assert_same):
    ours, theirs = {
        "GCN": (example.GCN, partial(pyg.nn.GCNConv, out_channels=OUTPUTS)),
        "GraphSAGE": (example.GraphSAGE, partial(pyg.nn.SAGEConv, out_channels=OUTPUTS, aggr="max")),
        "GAT": (partial(example.GAT, heads=HEADS), partial(pyg.nn.GATConv, out_channels=PER_HEAD, heads=HEADS)),
    }[name]
    ours = randomised(example.Network(ours(INPUTS, OUTPUTS), ours(OUTPUTS, OUTPUTS)))
    theirs = randomised(example.Network(theirs(INPUTS), theirs(OUTPUTS)))
    ours.load_state_dict(theirs.state_dict())
    x, matrix = normal(graph.shape[0], INPUTS), ours.first.matrix(graph.edges, graph.shape[0])
    leaves = ([x, *map(network.get_parameter, ours.state_dict())] for network in (ours, theirs))
    assert_same(ours(x, matrix), theirs(x, graph.edges), *leaves)


@on(SQUARE)
@pytest.mark.parametrize("way", ["from_coo", "with_values"])
def test_gcn_with_edge_weights(torch, pyg, graph, way, normal, randomised, assert_same):
    layer, nodes = randomised(pyg.nn.GCNConv(INPUTS, OUTPUTS, add_self_loops=False)), graph.shape[0]
    x, logits = normal(nodes, INPUTS), normal(graph.edges.shape[1])
    weights = logits.exp()
    a = graph.matrix(weights) if way == "from_coo" else graph.matrix().with_values(weights, order="source")
    degrees = a.sum(1)
    scales = torch.where(degrees > 0, degrees, torch.inf).rsqrt()
    ours = a.with_values(scales[a.row_indices] * a.values * scales[a.indices]) @ layer.lin(x) + layer.bias
    assert_same(ours, layer(x, graph.edges, weights), [x, logits, *layer.parameters()])


@on(EVERY)
@pytest.mark.parametrize("reduce", ["mean", "max", "min"])
def test_graphsage(torch, pyg, graph, reduce, normal, randomised, assert_same):
    layer = randomised(pyg.nn.SAGEConv((INPUTS, 2), OUTPUTS, aggr=reduce))
    sources, targets, counts = normal(graph.shape[1], INPUTS), normal(graph.shape[0], 2), graph.matrix()
    if reduce == "mean":
        gathered = counts @ sources / counts.sum(1).clamp(min=1)[:, None]
    else:
        gathered = plait.multiply(counts.with_values(torch.ones_like(counts.values)), sources, reduce=reduce)
    ours = layer.lin_l(gathered) + layer.lin_r(targets)
    assert_same(ours, layer((sources, targets), graph.edges), [sources, targets, *layer.parameters()])


@on(EVERY)
def test_gat_without_added_loops(torch, pyg, graph, normal, randomised, assert_same):
    layer = randomised(pyg.nn.GATConv((INPUTS, 2), PER_HEAD, HEADS, add_self_loops=False))
    sources, targets, counts = normal(graph.shape[1], INPUTS), normal(graph.shape[0], 2), graph.matrix()
    h = by_head(layer.lin_src(sources))
    u, v = (by_head(layer.lin_dst(targets)) * layer.att_dst).sum(2), (h * layer.att_src).sum(2)
    scores = torch.nn.functional.leaky_relu(plait.sampled_add(counts, u.T, v.T).values, 0.2)
    theirs = layer((sources, targets), graph.edges)
    assert_same(attend(counts, scores, h) + layer.bias, theirs, [sources, targets, *layer.parameters()])


@on(EVERY)
def test_dot_product_attention(pyg, graph, normal, randomised, assert_same):
    layer = randomised(pyg.nn.TransformerConv((INPUTS, 2), PER_HEAD, HEADS))
    sources, targets, counts = normal(graph.shape[1], INPUTS), normal(graph.shape[0], 2), graph.matrix()
    queries, keys = by_head(layer.lin_query(targets)), by_head(layer.lin_key(sources))
    scores = plait.sampled_multiply(counts, queries.transpose(0, 1), keys.permute(1, 2, 0), alpha=PER_HEAD**-0.5)
    ours = attend(counts, scores.values, by_head(layer.lin_value(sources))) + layer.lin_skip(targets)
    assert_same(ours, layer((sources, targets), graph.edges), [sources, targets, *layer.parameters()])


@on(["karate", "wide"])
@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize("has_ties", [False, True])
def test_weighted_reductions_without_repeated_edges(torch, pyg, graph, reduce, has_ties, normal, assert_same):
    graph = Graph(graph.edges.unique(dim=1).flip(1), graph.shape)
    x, weights = normal(graph.shape[1], INPUTS), normal(graph.edges.shape[1])
    if has_ties:
        x, weights = (each.detach().sign().requires_grad_() for each in (x, weights))
    ours = plait.multiply(graph.matrix().with_values(weights, order="source"), x, reduce=reduce)
    assert_same(ours, aggregated(pyg, graph, x, reduce, weights), [x, weights])


@on(EVERY)
@pytest.mark.parametrize("kind", ["plain", "huge", "masked"])
def test_softmax(torch, pyg, graph, kind, normal, assert_same):
    a = graph.matrix()
    leaf, rows = normal(a.nnz, HEADS), a.row_indices
    scores = leaf + 1e4 if kind == "huge" else leaf
    if kind == "masked":  # a third of the entries, and in one head all those of a row
        mask = torch.where(torch.rand(leaf.shape) < 1 / 3, -torch.inf, 0).to(leaf.device)
        mask[rows == 3, 0] = -torch.inf
        scores = leaf + mask
    ours = plait.softmax(a.with_values(scores.T)).values.T
    assert ours[rows == 3, 0].isnan().all() == (kind == "masked")
    assert_same(ours, pyg.utils.softmax(scores, rows, num_nodes=graph.shape[0]), [leaf])


@pytest.mark.parametrize(("reduce", "sign"), [("max", -1), ("min", 1)])
def test_an_infinite_extreme_is_not_taken_for_an_empty_row(pyg, tensor, reduce, sign):
    graph, x = Graph(tensor([[0, 1], [0, 0]]), (2, 2)), tensor([[sign * math.inf]] * 2)
    ours = plait.multiply(graph.matrix(), x, reduce=reduce)
    assert ours.tolist() == aggregated(pyg, graph, x, reduce).tolist() == [[sign * math.inf], [0]]


# The differences that docs/graphs.md lists.


@pytest.fixture
def doubled(tensor):
    """One target, with two edges from source 0 and one from source 1."""
    return Graph(tensor([[0, 1, 0], [0, 0, 0]]), (1, 2))


def gradient(torch, result, x):
    return torch.autograd.grad(result.sum(), x)[0].flatten().tolist()


@pytest.mark.parametrize(
    ("reduce", "ours", "theirs"), [("sum", 15, 15), ("mean", 7.5, 5), ("max", 8, 7), ("min", 7, 4)]
)
def test_a_repeated_edge_is_one_term(pyg, doubled, tensor, reduce, ours, theirs):
    x = tensor([[4.0], [7.0]])
    assert plait.multiply(doubled.matrix(), x, reduce=reduce).item() == pytest.approx(ours)
    assert aggregated(pyg, doubled, x, reduce).item() == pytest.approx(theirs)


def test_the_scores_of_a_repeated_edge_are_summed_before_the_softmax(pyg, doubled, tensor):
    scores = tensor([math.log(3)] * 3)
    ours = plait.softmax(doubled.matrix().with_values(scores, order="source"))
    assert ours.values.tolist() == pytest.approx([9 / 12, 3 / 12])
    assert pyg.utils.softmax(scores, doubled.edges[1]).tolist() == pytest.approx([1 / 3] * 3)


@pytest.mark.parametrize("reduce", ["max", "min"])
def test_a_tie_is_shared_by_entries_and_not_by_edges(torch, pyg, doubled, tensor, reduce):
    x, ones = tensor([[4.0], [4.0]], requires_grad=True), doubled.matrix().with_values(tensor([1.0, 1.0]))
    assert gradient(torch, plait.multiply(ones, x, reduce=reduce), x) == [0.5, 0.5]
    assert gradient(torch, aggregated(pyg, doubled, x, reduce), x) == pytest.approx([2 / 3, 1 / 3])


@pytest.mark.parametrize("reduce", ["max", "min"])
def test_an_extreme_of_zero_keeps_its_whole_gradient(torch, pyg, tensor, reduce):
    graph, x = Graph(tensor([[0, 1], [0, 0]]), (1, 2)), tensor([[0.0], [0.0]], requires_grad=True)
    assert gradient(torch, plait.multiply(graph.matrix(), x, reduce=reduce), x) == [0.5, 0.5]
    # scatter_reduce counts the zero that its output started from as a third.
    assert gradient(torch, aggregated(pyg, graph, x, reduce), x) == pytest.approx([1 / 3, 1 / 3])
