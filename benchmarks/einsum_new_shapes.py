"""Single einsums on extents that neither contender has seen, as in a sweep of DMRG. `--cpu` needs no GPU.

Targets, as means over 150 shapes with an empty kernel cache:
- on a GPU, two operands take at most 1.5 times as long as `torch.einsum`, and five at most as long;
- on the CPU, no longer than `opt_einsum.contract`;
- over 5,000 shapes the last thousand are no slower than the first, and the memory stays bounded.

Each call is timed with its wait. The contenders take turns to go first, since that one pays for cuBLAS's choice.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import opt_einsum
import psutil
from tables import ceiling, print_table

import plait

SHAPES, MANY_SHAPES, WARM_UP = 150, 5000, 2
FIXED = {"s": 2, "t": 2, "u": 2, "v": 2, "x": 5, "y": 5, "z": 5}  # the other extents are from 40 to 200
TWO, FIVE = "asb,btc->astc", "astb,axc,xyus,yzvt,bzd->cuvd"
LARGE = "axcb,bxd->dca"  # which would take the CPU a minute
MOST = {TWO: 1.5, "asb,axc->xcsb": 1.5, LARGE: 1.5, "sab,sab->sa": 1.5, FIVE: 1.0}
DTYPES = ["float64", "complex128", "float32", "complex64", "bfloat16"]


def shapes_for(subscripts: str, count: int, seed: int) -> Iterator[list[list[int]]]:
    rng, terms = np.random.default_rng(seed), subscripts.partition("->")[0].split(",")
    for _ in range(count):
        extents = {label: int(rng.integers(40, 201)) for label in "abcd"} | FIXED
        yield [[extents[label] for label in term] for term in terms]


class Host:
    peer = staticmethod(opt_einsum.contract)

    def __init__(self, dtype: str) -> None:
        self.dtype, self._values = dtype, np.random.default_rng(0).random(200**2 * 5).astype(dtype)

    def operands(self, shapes: list[list[int]]) -> tuple[list[Any], list[Any]]:
        arrays = [self._values[: np.prod(shape)].reshape(shape) for shape in shapes]
        return arrays, arrays

    def wait(self) -> None:
        pass

    def error(self, found: Any, expected: Any) -> float:
        return float(abs(found - expected).max() / abs(expected).max() / np.finfo(self.dtype).eps)


class Gpu:
    def __init__(self, dtype: str, as_cupy: bool) -> None:
        import cupy
        import torch

        self.peer, self.wait, self._torch = torch.einsum, torch.cuda.synchronize, torch
        self._dtype, self._own = getattr(torch, dtype), cupy.from_dlpack if as_cupy else lambda tensor: tensor
        # Both pools get memory to cut up, or the calls that happen to grow one would set the means.
        torch.empty(1 << 32, dtype=torch.uint8, device="cuda")
        [torch.empty(1 << 20, dtype=torch.uint8, device="cuda") for _ in range(64)]
        cupy.empty(1 << 32, np.uint8)

    def operands(self, shapes: list[list[int]]) -> tuple[list[Any], list[Any]]:
        tensors = [self._torch.rand(shape, dtype=self._dtype, device="cuda") for shape in shapes]
        return [*map(self._own, tensors)], tensors

    def error(self, found: Any, expected: Any) -> float:
        difference = self._torch.from_dlpack(found) - expected
        return float(difference.abs().max() / expected.abs().max() / self._torch.finfo(self._dtype).eps)


def timed(
    einsum: Callable[..., Any], subscripts: str, operands: list[Any], wait: Callable[[], None]
) -> tuple[float, Any]:
    wait()
    start = time.perf_counter()
    result = einsum(subscripts, *operands)
    wait()
    return time.perf_counter() - start, result


def measure(place: Any, subscripts: str, count: int, seed: int) -> tuple[list[float], list[float]]:
    """Gives the seconds of plait's calls and of the peer's."""
    seconds: tuple[list[float], list[float]] = [], []
    for turn, shapes in enumerate(shapes_for(subscripts, WARM_UP + count, seed)):
        results, contenders = {}, [*enumerate(zip([plait.einsum, place.peer], place.operands(shapes), strict=True))]
        for side, (einsum, operands) in contenders[:: 1 if turn % 2 else -1]:
            taken, results[side] = timed(einsum, subscripts, operands, place.wait)
            seconds[side].append(taken)
        assert place.error(results[0], results[1]) < 200, f"{subscripts} is wrong on {shapes}"
    return seconds[0][WARM_UP:], seconds[1][WARM_UP:]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    most = {each: 1.0 for each in MOST if each != LARGE} if options.cpu else MOST
    if options.cpu:
        places: dict[str, Any] = {dtype: Host(dtype) for dtype in DTYPES[:4:3]}
    else:
        places = {dtype: Gpu(dtype, as_cupy=False) for dtype in DTYPES} | {"float64, CuPy": Gpu("float64", True)}
    rows, worst = [], dict.fromkeys(most, 0.0)
    for seed, (name, place) in enumerate(places.items(), 100 * options.seed):
        for subscripts in most:
            own, peer = measure(place, subscripts, SHAPES, seed)
            worst[subscripts] = max(worst[subscripts], sum(own) / sum(peer))
            figures = [
                f"{1e6 * kind(each):.0f}" for each in (own, peer) for kind in (statistics.mean, statistics.median, max)
            ]
            rows.append([f"`{subscripts}`", name, *figures, f"{sum(own) / sum(peer):.2f}"])
    print_table(
        ["Expression", "Type", "Mean, us", "Median", "Slowest", "Peer's mean", "Median", "Slowest", "Ratio"], rows
    )
    met = [ceiling(subscripts, worst[subscripts], most[subscripts]) for subscripts in most]

    before = psutil.Process().memory_info().rss
    own, _ = measure(places["float64"], TWO, MANY_SHAPES, seed=99)
    met.append(ceiling("last 1,000 shapes over the first", sum(own[-1000:]) / sum(own[:1000]), 1.1))
    met.append(ceiling("growth over 5,000 shapes, MB", (psutil.Process().memory_info().rss - before) / 1e6, 50))
    return int(not all(met))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["PLAIT_CACHE_DIR"]:
        sys.exit(main())
