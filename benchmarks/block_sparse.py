"""`einsum` on the block structures of $PLAIT_WORKLOADS: on a GPU, or with --cpu. Name cases to run only those.

Each time is a median of whole calls. A first call has layouts that plait has not seen, and kernels that are compiled.
Every result is compared with each peer's.
"""

import statistics
import sys
import time
from functools import partial

import numpy as np
from block_peers import CASES, BlockLoop, Cutensor, layouts_of
from tables import print_table, verdict

import plait

NAMES = [name for name in CASES if name in sys.argv] or [*CASES]
_SAMPLED_BLOCKS = 200


def seconds_of(call, wait=lambda: None, prepare=lambda: (), budget=1.0, most=7):
    times = []
    while len(times) < most and sum(times) < budget:
        arguments = prepare()
        wait()
        start = time.perf_counter()
        call(*arguments)
        wait()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def random_tensors(case, xp, dtype):
    generator, parts = xp.random.default_rng(0), np.dtype(dtype).itemsize // 8
    return [
        plait.BlockTensor(each, generator.standard_normal(parts * each.size).view(dtype)) for each in layouts_of(case)
    ]


def renamed(tensors, serial=iter(range(1, 10**9))):  # noqa: B008
    """The same tensors with keys that no cache has."""
    shift, found = 1000 * next(serial), []
    for tensor in tensors:
        sectors = [{key + shift: size for key, size in each.items()} for each in tensor.sectors]
        keys = [tuple(each + shift for each in key) for key in tensor.layout.keys]
        found.append(plait.BlockTensor(plait.BlockLayout(sectors, keys), tensor.data))
    return found


def check_blocks(found, expected):
    assert {*found.blocks} == {*expected}
    for key in [*expected][:: len(expected) // _SAMPLED_BLOCKS + 1]:
        assert abs(found.blocks[key] - expected[key]).max() <= 1e-12 * abs(expected[key]).max()


def gpu_times(case, dtype):
    """Gives the seconds of plait's plan, cuTENSOR's, the loop, plait's first call, and cuTENSOR's."""
    import cupy
    import torch
    from turns import seconds_in_turns

    tensors, wait = random_tensors(case, cupy, dtype), cupy.cuda.Device().synchronize
    with plait.plan(plait.einsum, case.expression, *tensors) as plan:
        out = plan(*tensors)
        peer = Cutensor(case, [*(each.data for each in tensors), theirs := cupy.empty_like(out.data)])
        peer.plan()
        peer()
        for found in (out, plait.einsum(case.expression, *tensors)):
            assert abs(found.data - theirs).max() <= 1e-12 * abs(theirs).max()
        *in_torch, result = (each.with_data(torch.from_dlpack(each.data)) for each in (*tensors, out))
        loop = BlockLoop(case, *in_torch, torch)
        check_blocks(result, loop())
        calls = [partial(plan, *tensors, out=out), peer]
        looping = seconds_of(loop, wait, budget=0.1)
        own, cutensor, *again = seconds_in_turns(calls + [loop] * (looping < 0.1), rounds=3)
    first = seconds_of(partial(plait.einsum, case.expression), wait, partial(renamed, tensors), budget=0.3)
    return own, cutensor, *(again or [looping]), first, seconds_of(lambda: (peer.plan(), peer()), wait, budget=0.3)


def on_gpu():
    import cupy

    print(cupy.cuda.runtime.getDeviceProperties(0)["name"].decode(), "\n")
    met, cases = [], {name: CASES[name]() for name in NAMES}
    for dtype in ("float64", "complex128"):
        times = np.array([gpu_times(case, dtype) for case in cases.values()])
        rows = [[name, *(f"{1e3 * each:.3g}" for each in own)] for name, own in zip(cases, times, strict=True)]
        print_table(
            [f"{dtype}, ms", "Plan", "cuTENSOR", "PyTorch's loop", "First call", "cuTENSOR's, with planning"], rows
        )
        own, cutensor, loop, first, their_first = times.T
        met += [
            verdict("Geometric mean over cuTENSOR", statistics.geometric_mean(cutensor / own), 3),
            verdict("Least over the best peer", min(np.minimum(cutensor, loop) / own), 0.95),
            verdict("Least for a first call", min(their_first / first), 1),
        ]
    return met


def on_cpu():
    rows, ratios = [], []
    for name in NAMES:
        tensors = random_tensors(case := CASES[name](), np, "float64")
        contract, loop = partial(plait.einsum, case.expression), BlockLoop(case, *tensors, np)
        check_blocks(contract(*tensors), loop())
        times = [
            seconds_of(partial(contract, *tensors)),
            seconds_of(contract, prepare=partial(renamed, tensors)),
            seconds_of(loop),
        ]
        rows.append([name, *(f"{1e3 * each:,.1f}" for each in times)])
        ratios.append(times[2] / times[0])
    print_table(["float64, ms", "einsum", "First call", "NumPy's loop"], rows)
    return [verdict("Least over the loop", min(ratios), 1)]


if __name__ == "__main__":
    sys.exit(not all(on_cpu() if "--cpu" in sys.argv else on_gpu()))
