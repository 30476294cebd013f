"""What each way of writing a small repeated call costs beside `A @ x`, on the CPU and on any GPU.

Target: none takes more than 3 times as long. The matrix is 200 x 200, with about 7 entries a row, so the time is that
of Python's steps. The calls take turns in short batches, and each figure is the median of its batches.

On a GPU, a new `with_values` and its product take at most 30 us. Each call gets another array of values.
"""

import importlib
import itertools
import statistics
import sys

import numpy as np
import scipy.sparse
from tables import ceiling, print_table

import plait
from plait._core.timing import batch_seconds
from plait._runtime.devices import open_gpu, why_no_gpu

SIZE, COLUMNS = 200, 4
ROUNDS, CALLS = 41, 200
# A solve's rows wait for each other, which on a GPU takes longer than any call. So its triangle has two levels.
HALF = SIZE // 2


def source() -> scipy.sparse.csr_array:
    rng = np.random.default_rng(0)
    below, above = (scipy.sparse.random_array((HALF, HALF), density=6 / HALF, rng=rng) for _ in range(2))
    return (scipy.sparse.block_array([[None, above], [below, None]]) + 4 * scipy.sparse.eye_array(SIZE)).tocsr()


def microseconds(device: str) -> dict[str, float]:
    xp, stored = np if device == "cpu" else open_gpu().xp, source()
    wait = (lambda: None) if device == "cpu" else xp.cuda.Device().synchronize
    a, dense = plait.matrix(stored, device=device), stored.toarray()
    vector, columns = np.linspace(1, 2, SIZE), np.linspace(1, 2, SIZE * COLUMNS).reshape(SIZE, COLUMNS)
    x, wide, y = xp.asarray(vector), xp.asarray(columns), xp.empty(SIZE)
    external, lower = a.with_values(a.values.copy()), a.triangle("lower")
    calls = {
        "A @ x": (lambda: a @ x, dense @ vector),
        "multiply(A, x)": (lambda: plait.multiply(a, x), dense @ vector),
        "multiply(A, x, out=y, alpha=2)": (lambda: plait.multiply(a, x, out=y, alpha=2), 2 * dense @ vector),
        f"A @ X, {COLUMNS} columns": (lambda: a @ wide, dense @ columns),
        'einsum("ij,j->i", A, x)': (lambda: plait.einsum("ij,j->i", a, x), dense @ vector),
        "B @ x, B from with_values": (lambda: external @ x, dense @ vector),
        "triangular_solve(L, x)": (lambda: plait.triangular_solve(lower, x), np.linalg.solve(np.tril(dense), vector)),
    }
    for call, _ in calls.values():
        batch_seconds(call, wait, 3000)  # so that a loop has moved on to its plan
    rounds = [[batch_seconds(call, wait, CALLS) for call, _ in calls.values()] for _ in range(ROUNDS)]
    for name, (call, expected) in calls.items():
        np.testing.assert_allclose(call().tolist(), expected, atol=1e-12, err_msg=name)
    return {name: 1e6 * statistics.median(each) for name, each in zip(calls, zip(*rounds, strict=True), strict=True)}


def with_new_values(library: str) -> dict[str, float]:
    """Microseconds for `A.with_values(v) @ x`, on the GPU arrays of CuPy or PyTorch."""
    xp, stored = importlib.import_module(library), source()
    on_gpu = xp.asarray if library == "cupy" else lambda array: xp.tensor(array, device="cuda")
    a, wait, times = plait.matrix(stored, device="cuda"), open_gpu().xp.cuda.Device().synchronize, {}
    arrays = [on_gpu(scale * stored.data) for scale in range(CALLS)]
    for name, shape in {"a vector": (SIZE,), f"{COLUMNS} columns": (SIZE, COLUMNS)}.items():
        x, values = on_gpu(np.ones(shape)), itertools.cycle(arrays)

        def call(x=x, values=values):
            return a.with_values(next(values)) @ x

        times[f"{library}, {name}"] = 1e6 * statistics.median(batch_seconds(call, wait, CALLS) for _ in range(ROUNDS))
        for scale in range(3):
            np.testing.assert_allclose(call().tolist(), scale * stored @ np.ones(shape), atol=1e-12, err_msg=name)
    return times


def main() -> int:
    met = []
    for device in ["cpu", *["cuda"] * (not why_no_gpu())]:
        times = microseconds(device)
        rows = [[name, f"{each:.1f}", f"{each / times['A @ x']:.2f}"] for name, each in times.items()]
        print_table(["On the CPU" if device == "cpu" else f"On {open_gpu().name}", "us", "Times A @ x"], rows)
        met.append(ceiling(f"The slowest over A @ x, {device}", max(times.values()) / times["A @ x"], 3))
    for library in [] if why_no_gpu() else ["cupy", "torch"]:
        for name, each in with_new_values(library).items():
            met.append(ceiling(f"A new with_values and its product, {name}, us", each, 30))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
