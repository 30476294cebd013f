"""A training step of GCN, GAT and GraphSAGE against PyG, on fixed graphs and on a new one at each step. Needs a GPU.

    python benchmarks/graph_learning.py [cora] [large] [new] [gcn] [gat] [sage]

A step has two layers, 128 wide, cross-entropy on every node, the backward pass and Adam, in float32. GAT has four
heads, and GraphSAGE takes the maximum. The loss and all gradients must agree with PyG's.

PyG's time is that of its fastest route, and its memory that of its leanest. Each side adds loops, normalises and builds
its matrix once for a fixed graph, and within each step for a new one. Memory is PyTorch's peak plus CuPy's pool, with
the graph and the features.

To profile one step: `step = Training("gat", "plait", generated("large"))`, then `step()`.
"""

import gc
import runpy
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import cupy
import torch
import torch_geometric
from tables import ceiling, print_table, verdict
from torch_geometric.nn import GATConv, GCNConv, SAGEConv
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import add_self_loops, remove_self_loops, to_torch_csr_tensor, to_undirected
from turns import seconds_in_turns

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples/graph_network.py"))
LAYERS = {"gcn": EXAMPLE["GCN"], "gat": EXAMPLE["GAT"], "sage": EXAMPLE["GraphSAGE"]}
WIDTH, HEADS = 128, 4
# The nodes and edges of each graph that the steps cycle through. The large one has the size of ogbn-arxiv.
SIZES = {
    "cora": [(2708, 10_556)],
    "new": [(nodes, int(13.5 * nodes)) for nodes in (20_011, 19_304, 20_777, 19_650, 20_402, 19_123, 20_930, 19_868)],
    "large": [(170_000, 2_300_000)],
}
PLAIT, EDGE_LIST, CSR, IN_EACH_LAYER = ROUTES = "plait", "edge list", "CSR", "edge list, loops in each layer"
WARM_UP_STEPS = 8  # once through the new graphs
ROUNDS = 21  # the host's speed drifts by a tenth
PLANNING_STEPS = 100  # `A @ x` builds its plans within these
SPEEDUPS = {
    ("cora", "gcn"): 1,
    ("cora", "gat"): 1,
    ("new", "gcn"): 1,
    ("new", "gat"): 1,
    ("large", "gcn"): 1.3,
    ("large", "gat"): 3,
    ("large", "sage"): 2,
}
MEMORY_SHARES = {("large", "gat"): 0.25}


class Graph(NamedTuple):
    edges: torch.Tensor
    features: torch.Tensor
    labels: torch.Tensor


def citations(nodes: int, edges: int, device: str) -> torch.Tensor:
    """Gives sorted edges in both directions, without loops or repeats, which PyG's two routes would treat differently.

    One end follows a power law, so that the largest hub is about Cora's at Cora's size, and 9,000 on the large graph.
    """
    drawn = int(0.55 * edges)
    shares = (torch.arange(1, nodes + 1, device=device, dtype=torch.float64) ** -0.7).cumsum(0)
    cited = torch.searchsorted(shares, shares[-1] * torch.rand(drawn, device=device, dtype=torch.float64))
    pairs = torch.stack([torch.randperm(nodes, device=device)[cited], torch.randint_like(cited, nodes)])
    pairs = to_undirected(pairs, num_nodes=nodes)
    pairs = pairs[:, pairs[0] < pairs[1]]
    return to_undirected(shuffled(pairs)[:, : edges // 2], num_nodes=nodes)


def shuffled(edges: torch.Tensor) -> torch.Tensor:
    return edges[:, torch.randperm(edges.shape[1], device=edges.device)]


def generated(name: str, device: str = "cuda") -> list[Graph]:
    torch.manual_seed(0)
    graphs = []
    for nodes, count in SIZES[name]:
        edges = citations(nodes, count, device)
        features, labels = torch.randn(nodes, WIDTH, device=device), torch.randint(WIDTH, (nodes,), device=device)
        graphs.append(Graph(shuffled(edges) if name == "new" else edges, features, labels))
    return graphs


def new_layer(model: str, route: str) -> torch.nn.Module:
    if route == PLAIT:
        return LAYERS[model](WIDTH, WIDTH)
    if model == "gcn":
        return GCNConv(WIDTH, WIDTH, normalize=route == IN_EACH_LAYER)
    if model == "gat":
        return GATConv(WIDTH, WIDTH // HEADS, HEADS, add_self_loops=route == IN_EACH_LAYER)
    return SAGEConv(WIDTH, WIDTH, aggr="max")


def prepared(model: str, route: str, edges: torch.Tensor, nodes: int) -> tuple[object, ...]:
    """Gives what the route's layers take after the features."""
    if route == PLAIT:
        return (LAYERS[model].matrix(edges, nodes),)
    weights = None
    if route != IN_EACH_LAYER and model == "gcn":
        edges, weights = gcn_norm(edges, None, nodes)
    if route != IN_EACH_LAYER and model == "gat":
        edges, _ = add_self_loops(remove_self_loops(edges)[0], num_nodes=nodes)
    if route == CSR:
        return (to_torch_csr_tensor(edges.flip(0), weights, nodes),)
    return (edges,) if weights is None else (edges, weights)


class Training:
    """A call takes one step, on the next of the graphs, and gives the loss. Only a lone graph is prepared ahead."""

    def __init__(self, model: str, route: str, graphs: list[Graph]) -> None:
        self.model, self.route, self.graphs, self.steps = model, route, graphs, 0
        edges, features, _ = graphs[0]
        self.network = EXAMPLE["Network"](new_layer(model, route), new_layer(model, route)).to(features.device)
        self.optimiser = torch.optim.Adam(self.network.parameters())
        # From a copy, so that a route that keeps the edge list is charged for it.
        self.fixed = prepared(model, route, edges.clone(), len(features)) if len(graphs) == 1 else None

    def __call__(self) -> torch.Tensor:
        edges, features, labels = self.graphs[self.steps % len(self.graphs)]
        self.steps += 1
        graph = self.fixed or prepared(self.model, self.route, edges, len(features))
        self.optimiser.zero_grad()
        loss = torch.nn.functional.cross_entropy(self.network(features, *graph), labels)
        loss.backward()
        self.optimiser.step()
        return loss.detach()

    def loss_and_gradients(self, weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Takes a step from these weights, on the first graph."""
        self.network.load_state_dict(weights)
        self.steps = 0
        return {"loss": self(), **{name: each.grad for name, each in self.network.named_parameters()}}


def routes_for(model: str, is_fixed: bool) -> list[str]:
    if model == "sage":  # it has no loops, and torch.sparse has no maximum on a GPU
        return [PLAIT, EDGE_LIST]
    return [PLAIT, EDGE_LIST, CSR, *[IN_EACH_LAYER] * (not is_fixed)]


def warmed_up(model: str, route: str, graphs: list[Graph]) -> tuple[Training, float]:
    """Gives the training, and the MiB that its later steps need at their peak."""
    pool, is_fixed = cupy.get_default_memory_pool(), len(graphs) == 1
    gc.collect()
    pool.free_all_blocks()
    before = torch.cuda.memory_allocated() + pool.used_bytes()
    step = Training(model, route, graphs)
    for _ in range(PLANNING_STEPS if route == PLAIT and is_fixed else WARM_UP_STEPS):
        step()
    pool.free_all_blocks()
    torch.cuda.reset_peak_memory_stats()
    for _ in graphs:
        step()
    peak = torch.cuda.max_memory_allocated() + (pool.total_bytes() if route == PLAIT else pool.used_bytes())
    edges, features, labels = max(graphs, key=lambda graph: len(graph.features))
    return step, (peak - before + features.nbytes + labels.nbytes + (0 if is_fixed else edges.nbytes)) / 2**20


def check(steps: dict[str, Training], case: str) -> None:
    weights = {name: each.clone() for name, each in steps[EDGE_LIST].network.state_dict().items()}
    found = {route: step.loss_and_gradients(weights) for route, step in steps.items()}
    for route, results in found.items():
        for name, expected in found[EDGE_LIST].items():
            # Rounding moves a few units across ReLU's kink, and each changes the gradient by a whole term.
            error = float((results[name] - expected).norm() / expected.norm())
            if not error <= (1e-5 if name == "loss" else 5e-3):
                sys.exit(f"{case}: {name} of the route '{route}' differs from PyG's edge list's by {error:.1e}")


def compare(name: str, model: str, graphs: list[Graph]) -> tuple[dict[str, float], dict[str, float]]:
    """Gives each route's seconds, and its MiB."""
    steps, mebibytes = {}, {}
    for route in routes_for(model, len(graphs) == 1):
        steps[route], mebibytes[route] = warmed_up(model, route, graphs)
    check(steps, f"{model} on {name}")
    seconds = seconds_in_turns([*steps.values()], WARM_UP_STEPS, ROUNDS)
    return dict(zip(steps, seconds, strict=True)), mebibytes


def main(words: list[str], device: str = "cuda") -> bool:
    if unknown := set(words) - {*SIZES, *LAYERS}:
        sys.exit(f"unknown: {', '.join(sorted(unknown))}; choose from {', '.join([*SIZES, *LAYERS])}")
    names, models = ([each for each in known if each in words] or list(known) for known in (SIZES, LAYERS))
    warnings.filterwarnings("ignore", "Sparse|The usage of `scatter")
    # cuBLAS takes its workspaces from PyTorch at the first use, which would count against the first route.
    torch.nn.Linear(WIDTH, WIDTH, device=device)(torch.ones(WIDTH, WIDTH, device=device)).sum().backward()
    gc.freeze()  # or each collection would walk through PyTorch and PyG
    rows, speedups, shares = [], {}, {}
    for name in names:
        graphs = generated(name, device)
        edges, features, _ = graphs[0]
        print(f"{name}: {len(features)} nodes, {edges.shape[1]} edges, a hub of {int(edges[1].bincount().max())}")
        for model in models:
            seconds, mebibytes = compare(name, model, graphs)
            times = [f"{seconds[route] * 1e3:.2f}" if route in seconds else "" for route in ROUTES]
            our_seconds, ours = seconds.pop(PLAIT), mebibytes.pop(PLAIT)
            theirs = min(mebibytes.values())
            speedups[name, model], shares[name, model] = min(seconds.values()) / our_seconds, ours / theirs
            rows.append([name, model, *times, f"{speedups[name, model]:.2f}", f"{ours:.0f}", f"{theirs:.0f}"])
    versions = f"PyTorch {torch.__version__}, PyG {torch_geometric.__version__}"
    print(f"\nA training step on {torch.cuda.get_device_name()}, {versions}; milliseconds\n")
    peers = [f"PyG, {route}" for route in ROUTES[1:]]
    print_table(["Graph", "Model", PLAIT, *peers, "Speed-up", "plait, MiB", "PyG, MiB"], rows)
    verdicts = [
        judge(f"{title} of {model} on {name}", measured[name, model], target)
        for title, judge, measured, targets in [
            ("Speed-up", verdict, speedups, SPEEDUPS),
            ("Share of PyG's memory", ceiling, shares, MEMORY_SHARES),
        ]
        for (name, model), target in targets.items()
        if (name, model) in measured
    ]
    return all(verdicts)


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
