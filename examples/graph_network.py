"""Trains a two-layer graph convolutional network to find the communities of a generated graph. Needs PyTorch."""

from typing import Any

import numpy as np
import torch

import plait

FEATURES, COMMUNITIES = 64, 16


def community_graph(nodes: int, device: str) -> tuple[plait.SparseMatrix, torch.Tensor, torch.Tensor]:
    """The adjacency matrix, the nodes' features and their communities. Alone, a node's features say little."""
    rng = np.random.default_rng(0)
    sources = rng.integers(0, nodes, 8 * nodes)
    steps = rng.integers(0, nodes, len(sources))
    targets = (sources + np.where(rng.random(len(sources)) < 0.8, COMMUNITIES * steps, steps)) % nodes
    every, communities = np.arange(nodes), np.arange(nodes) % COMMUNITIES
    rows, columns = np.concatenate([sources, targets, every]), np.concatenate([targets, sources, every])
    edges = plait.SparseMatrix.from_coo(rows, columns, np.ones(len(rows), "f"), (nodes, nodes), device=device)
    features = 0.15 * rng.normal(size=(COMMUNITIES, FEATURES))[communities] + rng.normal(size=(nodes, FEATURES))
    return edges, torch.tensor(features, dtype=torch.float32, device=device), torch.tensor(communities, device=device)


def normalised(edges: plait.SparseMatrix) -> plait.SparseMatrix:
    """Each entry is divided by the roots of its two nodes' degrees."""
    scales = plait.einsum("ij->i", edges) ** -0.5
    return plait.einsum("i,ij,j->ij", scales, edges, scales)


class GraphNetwork(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = torch.nn.Linear(FEATURES, FEATURES, bias=False)
        self.second = torch.nn.Linear(FEATURES, COMMUNITIES, bias=False)

    def forward(self, adjacency: Any, features: torch.Tensor) -> torch.Tensor:
        hidden = (adjacency @ self.first(features)).relu_()
        return adjacency @ self.second(hidden)


def training_step(
    network: torch.nn.Module,
    optimiser: torch.optim.Optimizer,
    adjacency: Any,
    features: torch.Tensor,
    communities: torch.Tensor,
) -> torch.Tensor:
    """Learns from every seventh node, and gives the loss."""
    optimiser.zero_grad()
    loss = torch.nn.functional.cross_entropy(network(adjacency, features)[::7], communities[::7])
    loss.backward()
    optimiser.step()
    return loss.detach()


def train(nodes: int, device: str, steps: int = 60) -> float:
    """The share of all nodes whose community it then finds."""
    torch.manual_seed(0)
    edges, features, communities = community_graph(nodes, device)
    adjacency, network = normalised(edges), GraphNetwork().to(device)
    optimiser = torch.optim.Adam(network.parameters(), lr=0.01)
    for _ in range(steps):
        training_step(network, optimiser, adjacency, features, communities)
    with torch.no_grad():
        return float((network(adjacency, features).argmax(1) == communities).float().mean())


if __name__ == "__main__":
    print(f"accuracy: {train(16_000, 'cuda' if torch.cuda.is_available() else 'cpu'):.1%}")
