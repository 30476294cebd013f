"""A training step and a small product's two passes against torch.sparse, and a backward pass's memory. Needs a GPU.

A step has the forward pass, the loss, the backward pass and Adam. The same code runs on a torch.sparse CSR tensor with
either type of index, and the faster counts. The loss and the gradients must agree with PyTorch's.

A small product's time is that of Python and of the launches. Its peer is the fastest of torch.sparse's layouts that
gives the same gradients. For the values' gradient, plait makes a new matrix at each step, and PyTorch need not.
"""

import copy
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import cupy
import scipy.sparse
import torch
from tables import ceiling, print_table, verdict
from turns import seconds_in_turns

import plait
from plait._bench.matrices import SUITE

FEATURES, COMMUNITIES = 64, 16
GRAPHS = "social", "mesh"
IDENTITY_ROWS = 110_000
WARM_UP_STEPS = 100  # `A @ x` builds its plans within these
SMALL_ROWS, SMALL_ENTRIES = 2708, 13_264  # as in Cora, with its loops
SMALL_WIDTHS = (), (128,)


class GraphNetwork(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = torch.nn.Linear(FEATURES, FEATURES, bias=False)
        self.second = torch.nn.Linear(FEATURES, COMMUNITIES, bias=False)

    def forward(self, adjacency: Any, features: torch.Tensor) -> torch.Tensor:
        return adjacency @ self.second((adjacency @ self.first(features)).relu_())


def training_step(
    network: GraphNetwork, optimiser: Any, adjacency: Any, features: torch.Tensor, communities: torch.Tensor
) -> torch.Tensor:
    """Learns from every seventh node, and gives the loss."""
    optimiser.zero_grad()
    loss = torch.nn.functional.cross_entropy(network(adjacency, features)[::7], communities[::7])
    loss.backward()
    optimiser.step()
    return loss.detach()


def training_steps(name: str) -> list[float]:
    """Seconds with torch.sparse, on 64-bit and on 32-bit indices, and with plait."""
    edges = SUITE[name](cupy).astype("float32")
    adjacency = plait.einsum("i,ij->ij", 1 / cupy.maximum(plait.einsum("ij->i", edges), 1), edges)
    narrow, nodes = adjacency.to_torch(), adjacency.shape[0]
    wide = torch.sparse_csr_tensor(
        narrow.crow_indices().long(), narrow.col_indices().long(), narrow.values(), narrow.shape
    )
    torch.manual_seed(0)
    features = torch.randn(nodes, FEATURES, device="cuda")
    communities = torch.randint(COMMUNITIES, (nodes,), device="cuda")
    networks = [first := GraphNetwork().cuda(), copy.deepcopy(first), copy.deepcopy(first)]
    steps = [
        partial(training_step, network, torch.optim.Adam(network.parameters()), matrix, features, communities)
        for network, matrix in zip(networks, (wide, narrow, adjacency), strict=True)
    ]
    for _ in range(WARM_UP_STEPS):
        steps[-1]()

    start, found = copy.deepcopy(first.state_dict()), []
    for network, step in zip(networks, steps, strict=True):
        network.load_state_dict(start)
        found.append([step(), *(weights.grad for weights in network.parameters())])
    for ours, theirs in zip(found[-1], found[0], strict=True):
        if not (ours - theirs).norm() <= 1e-3 * theirs.norm():
            sys.exit(f"the loss or a gradient differs on {name}")
    return seconds_in_turns(steps)


def small_passes(width: tuple[int, ...], trains_values: bool) -> dict[str, float]:
    """Seconds for a product and its gradients, with plait and with each of PyTorch's layouts that has them."""
    density = SMALL_ENTRIES / SMALL_ROWS**2
    a = plait.matrix(scipy.sparse.random_array((SMALL_ROWS,) * 2, density=density, dtype="f", rng=0), device="cuda")
    narrow = a.to_torch()
    x, of_y = (torch.randn(SMALL_ROWS, *width, device="cuda") for _ in range(2))
    x.requires_grad_()
    values = narrow.values().clone().requires_grad_()

    def ours() -> tuple[torch.Tensor, ...]:
        if trains_values:
            return torch.autograd.grad(a.with_values(values) @ x, (x, values), of_y)
        return torch.autograd.grad(a @ x, x, of_y)

    def theirs(multiply: Callable[..., torch.Tensor], matrix: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(multiply(matrix, x), (x, matrix) if trains_values else x, of_y)

    def sparse_mm(matrix: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return torch.sparse.mm(matrix, x) if width else torch.sparse.mm(matrix, x[:, None])[:, 0]

    wide = torch.sparse_csr_tensor(narrow.crow_indices().long(), narrow.col_indices().long(), values.data, a.shape)
    layouts = {"CSR, int32": narrow, "CSR": wide, "CSC": wide.to_sparse_csc(), "COO": wide.to_sparse_coo().coalesce()}
    calls = {}
    for layout, matrix in layouts.items():
        for name, multiply in {"@": torch.matmul, "sparse.mm": sparse_mm}.items():
            call = partial(theirs, multiply, matrix.detach().requires_grad_(trains_values))
            with suppress(RuntimeError):  # not every layout has every gradient
                call()
                calls[f"{layout}, {name}"] = call
    for _ in range(WARM_UP_STEPS * 10):
        found = ours()
    dense = wide.to_dense().requires_grad_()
    of_x, of_dense = torch.autograd.grad(dense @ x, (x, dense), of_y)
    expected = of_x, of_dense[tuple(layouts["COO"].indices())]
    torch.testing.assert_close(found, expected[: len(found)], rtol=1e-4, atol=1e-4)
    return dict(zip(["plait", *calls], seconds_in_turns([ours, *calls.values()], rounds=3), strict=True))


def small_products() -> list[bool]:
    rows, speedups = [], {}
    for width in SMALL_WIDTHS:
        for wanted in ("X", "values and X"):
            times = small_passes(width, trains_values=wanted != "X")
            ours, peer = times.pop("plait"), min(times, key=times.get)
            operand = f"{width[0]} columns" if width else "a vector"
            speedups[f"Both passes with {operand}, for {wanted}"] = speedup = times[peer] / ours
            rows.append([operand, wanted, peer, f"{times[peer] * 1e6:.0f}", f"{ours * 1e6:.0f}", f"{speedup:.2f}"])
    print(f"A product with {SMALL_ENTRIES} entries and its backward pass; microseconds\n")
    print_table(["X", "Gradients", "The fastest of torch.sparse", "Its time", "plait", "Speed-up"], rows)
    return [verdict(name, speedup, 1) for name, speedup in speedups.items()]


def backward_mebibytes() -> float:
    """The growth of PyTorch's peak and of CuPy's pool, from the first call on."""
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    before = torch.cuda.memory_allocated() + pool.total_bytes()
    torch.cuda.reset_peak_memory_stats()
    identity = plait.matrix(scipy.sparse.eye_array(IDENTITY_ROWS), device="cuda")
    weights = torch.ones(IDENTITY_ROWS, device="cuda", requires_grad=True)
    x = torch.ones(IDENTITY_ROWS, 4, device="cuda", requires_grad=True)
    (identity.with_values(weights) @ x).sum().backward()
    used = torch.cuda.max_memory_allocated() + pool.total_bytes() - before
    if not ((weights.grad == 4).all() and (x.grad == 1).all()):
        sys.exit("the identity's gradients are wrong")
    return used / 2**20


def main() -> bool:
    warnings.filterwarnings("ignore", "Sparse")
    mebibytes, times = backward_mebibytes(), {name: training_steps(name) for name in GRAPHS}
    speedups = {name: min(row[:2]) / row[2] for name, row in times.items()}
    print(f"A training step on {torch.cuda.get_device_name()}, PyTorch {torch.__version__}; milliseconds\n")
    print_table(
        ["Graph", "torch.sparse, int64", "torch.sparse, int32", "plait", "Speed-up"],
        [[name, *(f"{each * 1e3:.1f}" for each in row), f"{speedups[name]:.2f}"] for name, row in times.items()],
    )
    verdicts = [verdict(f"Training step on {name}", speedup, 1.5) for name, speedup in speedups.items()]
    return all([*verdicts, ceiling("The identity's backward pass, MiB", mebibytes, 100), *small_products()])


if __name__ == "__main__":
    sys.exit(not main())
