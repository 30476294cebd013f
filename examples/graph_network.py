"""Trains GCN, GraphSAGE and GAT in mini-batches to find the communities of a generated graph. Needs PyTorch.

The layers give the results of PyG's GCNConv, SAGEConv(aggr="max") and GATConv, and load their `state_dict`.
`edges` is PyG's `edge_index`: a row of sources over a row of targets, in any order and with repeats.
Each layer's `matrix` turns it into a matrix with a row for each target, which all layers of that kind can share.
"""

from functools import partial

import torch
from torch.nn.functional import cross_entropy, leaky_relu
from torch.utils.data import DataLoader

import plait

FEATURES, HIDDEN, COMMUNITIES = 32, 64, 8
NEIGHBOURS, SAMPLED_NEIGHBOURS = 16, 5
UNLABELLED = -100  # which cross_entropy ignores


def with_loops(edges: torch.Tensor, nodes: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Gives the targets, sources and weights once each node has exactly one loop. The loops that it had weigh 0."""
    sources, targets = torch.cat([edges, torch.arange(nodes, device=edges.device).expand(2, nodes)], 1)
    weights = (sources != targets).float()
    weights[edges.shape[1] :] = 1
    return targets, sources, weights


class GCN(torch.nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.lin = torch.nn.Linear(inputs, outputs, bias=False)
        self.bias = torch.nn.Parameter(torch.zeros(outputs))

    @staticmethod
    def matrix(edges: torch.Tensor, nodes: int) -> plait.SparseMatrix:
        """Each edge is divided by the roots of its two nodes' degrees."""
        targets, sources, weights = with_loops(edges, nodes)
        scales = weights.new_zeros(nodes).index_add_(0, targets, weights).rsqrt_()
        weights.mul_(scales.take(targets)).mul_(scales.take(sources))
        return plait.SparseMatrix.from_coo(targets, sources, weights, (nodes, nodes))

    def forward(self, x: torch.Tensor, matrix: plait.SparseMatrix) -> torch.Tensor:
        return matrix @ self.lin(x) + self.bias


class GraphSAGE(torch.nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.lin_l = torch.nn.Linear(inputs, outputs)
        self.lin_r = torch.nn.Linear(inputs, outputs, bias=False)

    @staticmethod
    def matrix(edges: torch.Tensor, nodes: int) -> plait.SparseMatrix:
        """The values are ones, or a repeated edge would scale its term of the maximum."""
        counts = plait.SparseMatrix.from_coo(edges[1], edges[0], None, (nodes, nodes))
        return counts.with_values(torch.ones(counts.nnz, device=edges.device))

    def forward(self, x: torch.Tensor, matrix: plait.SparseMatrix) -> torch.Tensor:
        return self.lin_l(plait.multiply(matrix, x, reduce="max")) + self.lin_r(x)


class GAT(torch.nn.Module):
    """The heads are concatenated, so each has `outputs // heads` features."""

    def __init__(self, inputs: int, outputs: int, heads: int = 4) -> None:
        super().__init__()
        self.lin = torch.nn.Linear(inputs, outputs, bias=False)
        self.att_src = torch.nn.Parameter(0.1 * torch.randn(1, heads, outputs // heads))
        self.att_dst = torch.nn.Parameter(0.1 * torch.randn(1, heads, outputs // heads))
        self.bias = torch.nn.Parameter(torch.zeros(outputs))

    @staticmethod
    def matrix(edges: torch.Tensor, nodes: int) -> plait.SparseMatrix:
        """The values are added to the scores: with log(k), an entry counts k times in the softmax."""
        counts = plait.SparseMatrix.from_coo(*with_loops(edges, nodes), (nodes, nodes))
        return counts.with_values(counts.values.log())

    def forward(self, x: torch.Tensor, matrix: plait.SparseMatrix) -> torch.Tensor:
        h = self.lin(x).unflatten(1, self.att_src.shape[1:])  # nodes x heads x features
        scores = plait.sampled_add(matrix, (h * self.att_dst).sum(2).T, (h * self.att_src).sum(2).T).values
        attention = plait.softmax(matrix.with_values(leaky_relu(scores, 0.2) + matrix.values))  # a matrix for each head
        return (attention @ h.transpose(0, 1)).transpose(0, 1).flatten(1) + self.bias


class Network(torch.nn.Module):
    def __init__(self, first: torch.nn.Module, second: torch.nn.Module) -> None:
        super().__init__()
        self.first, self.second = first, second

    def forward(self, x: torch.Tensor, *graph: object) -> torch.Tensor:
        return self.second(self.first(x, *graph).relu_(), *graph)


def community_graph(nodes: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Gives each node's neighbours, features and community. Alone, a node's features say little."""
    every, steps = torch.arange(nodes), torch.randint(nodes, (nodes, NEIGHBOURS))
    neighbours = (every[:, None] + torch.where(torch.rand(steps.shape) < 0.9, COMMUNITIES * steps, steps)) % nodes
    communities = every % COMMUNITIES
    features = 0.3 * torch.randn(COMMUNITIES, FEATURES)[communities] + torch.randn(nodes, FEATURES)
    return neighbours, features, communities


def subgraph(
    neighbours: torch.Tensor, features: torch.Tensor, communities: torch.Tensor, seeds: list[int]
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Samples two hops around the seeds, and gives the edges, the features and the seeds' labels."""
    hops, targets = [], torch.tensor(seeds)
    for _ in range(2):
        targets = targets.repeat_interleave(SAMPLED_NEIGHBOURS)
        sources = neighbours[targets, torch.randint_like(targets, NEIGHBOURS)]
        hops.append(torch.stack([sources, targets]))
        targets = sources.unique()
    nodes, edges = torch.cat(hops, 1).unique(return_inverse=True)
    return edges, features[nodes], torch.where(torch.isin(nodes, torch.tensor(seeds)), communities[nodes], UNLABELLED)


def train(layer: type, nodes: int, device: str, epochs: int = 3, workers: int = 2) -> float:
    """Learns from half of the nodes, and gives the share of the others whose community it then finds."""
    torch.manual_seed(0)
    sample = partial(subgraph, *community_graph(nodes))
    # The workers only sample. The matrix is built on the training device, at each step.
    loader = DataLoader(
        range(nodes // 2), 64, shuffle=True, collate_fn=sample, num_workers=workers, persistent_workers=workers > 0
    )
    network = Network(layer(FEATURES, HIDDEN), layer(HIDDEN, COMMUNITIES)).to(device)
    optimiser = torch.optim.Adam(network.parameters(), lr=0.01)

    def predict(batch: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, torch.Tensor]:
        edges, features, labels = (each.to(device) for each in batch)
        return network(features, layer.matrix(edges, len(features))), labels

    for _ in range(epochs):
        for batch in loader:
            optimiser.zero_grad()
            cross_entropy(*predict(batch)).backward()
            optimiser.step()
    with torch.no_grad():
        scores, labels = predict(sample(list(range(nodes // 2, nodes))))
    return float((scores.argmax(1) == labels).sum() / (labels != UNLABELLED).sum())


if __name__ == "__main__":
    for layer in GCN, GraphSAGE, GAT:
        print(f"{layer.__name__}: accuracy {train(layer, 8000, 'cuda' if torch.cuda.is_available() else 'cpu'):.1%}")
