"""Planned products with matrices of 10% to 50% density, against PyTorch's dense product. Needs a GPU and PyTorch.

Target: a plan, tuned or not, has at least 0.7 of the speed of `torch.mm(dense, x, out=y)` in every case. Neither
uses TF32, and both sum halves in float32. Times are those of a call in a loop, so the host sets the shortest. All take
turns between two pairs of x and y.
"""

import statistics
import sys
from collections.abc import Callable
from functools import partial

import torch
from tables import print_table, verdict

import plait
from plait._core.timing import batch_seconds

LAYERS = [(1000, 2048, 0.38), (2048, 512, 0.1), (4096, 4096, 0.2), (777, 3001, 0.5)]  # rows, columns, density
OPERANDS = [
    (torch.float64, 5),
    (torch.float64, 128),
    (torch.float32, 1),
    (torch.float32, 47),
    (torch.float32, 512),
    (torch.complex64, 32),
    (torch.float16, 16),
    (torch.float16, 1024),
    (torch.bfloat16, 100),
]
_CALLS, _ROUNDS = 20, 5


def on_each(pairs: list[tuple[torch.Tensor, torch.Tensor]], product: Callable[..., object]) -> None:
    for x, y in pairs:
        product(x, out=y)


def measure(rows: int, columns: int, density: float, dtype: torch.dtype, width: int) -> tuple[list[float], list[str]]:
    """Gives the seconds of the dense product, the tuned and the untuned plan, and the plans' kernels."""
    random = partial(torch.randn, device="cuda", dtype=dtype)
    dense, x = random(rows, columns) * (torch.rand(rows, columns, device="cuda") < density), random(columns, width)
    matrix, y, exact = (
        plait.matrix(dense.to_sparse_csr()),
        random(rows, width),
        torch.promote_types(dtype, torch.float64),
    )
    expected = dense.to(exact) @ x.to(exact)
    plans = [plait.plan(plait.multiply, matrix, x, tune=tune) for tune in (True, False)]
    pairs = [(x, y), (x.clone(), y.clone())]
    calls = [partial(on_each, pairs, product) for product in (partial(torch.mm, dense), *plans)]
    for call in calls:
        y.fill_(torch.nan)
        batch_seconds(call, torch.cuda.synchronize, 5)
        error = float((y - expected).abs().max() / expected.abs().max())
        if not error < torch.finfo(dtype).eps * (1 if dtype.itemsize == 2 else 50):
            sys.exit(f"{call.args[1]} is wrong by {error:.1e} on {rows} x {columns} with {width} columns of {dtype}")
    turns = [
        [batch_seconds(call, torch.cuda.synchronize, _CALLS) / len(pairs) for call in calls] for _ in range(_ROUNDS)
    ]
    return [*map(statistics.median, zip(*turns, strict=True))], [plan._prepared.chosen.choice.name for plan in plans]


def main() -> int:
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    table, tuned, untuned = [], [], []
    for rows, columns, density in LAYERS:
        for dtype, width in OPERANDS:
            (peer, *ours), kernels = measure(rows, columns, density, dtype, width)
            tuned.append(peer / ours[0])
            untuned.append(peer / ours[1])
            case = [f"{rows} x {columns}, {density:.0%}", f"{width} x {str(dtype).removeprefix('torch.')}"]
            cells = (f"{peer / seconds:.2f} ({kernel})" for seconds, kernel in zip(ours, kernels, strict=True))
            table.append([*case, f"{peer * 1e6:.1f}", *cells])
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    print_table(["Matrix", "X", "Dense, us", "Plan", "`tune=False`"], table)
    print(f"Geometric means: {statistics.geometric_mean(tuned):.2f}, untuned {statistics.geometric_mean(untuned):.2f}")
    met = [verdict("the slowest plan", min(tuned), 0.7), verdict("the slowest untuned plan", min(untuned), 0.7)]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
