import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pytest
import scipy.sparse

import plait

DTYPES = ["float32", "float64", "complex64", "complex128"]

SMALL = np.array([[1.0, 0, 2], [0, 3, 0], [4, 0, 5]])
SMALL_X = np.array([1.0, 2, 3])

VIEWS = {
    "plain": (lambda a: a, lambda dense: dense),
    "T": (lambda a: a.T, lambda dense: dense.T),
    "H": (lambda a: a.H, lambda dense: dense.conj().T),
    "conj": (lambda a: a.conj(), lambda dense: dense.conj()),
    "scaled": (lambda a: -(2.5 * a), lambda dense: -2.5 * dense),
    "scaled then H": (lambda a: (a * (1 + 2j)).H, lambda dense: (dense * (1 + 2j)).conj().T),
}


@dataclass(frozen=True)
class Target:
    """A back end, and its device."""

    backend: str

    @property
    def device(self):
        return "cpu" if self.backend == "scipy" else "cuda:0"

    @property
    def xp(self):
        if self.device == "cpu":
            return np
        import cupy

        return cupy

    def array(self, values, dtype=None):
        return self.xp.array(values, dtype)

    def matrix(self, source, **options):
        return plait.matrix(source, device=self.device, **options)

    def multiply(self, *operands, **options):
        return plait.multiply(*operands, backend=self.backend, **options)

    def plan(self, *operands, **options):
        return plait.plan(plait.multiply, *operands, backend=self.backend, **options)

    def call(self, planned, a, x, **options):
        if not planned:
            return self.multiply(a, x, **options)
        with self.plan(a, x, **options) as plan:
            return plan(x, out=options.get("out"))


both_ways = pytest.mark.parametrize("planned", [False, True], ids=["one call", "plan"])


def host(array):
    if hasattr(array, "resolve_conj"):
        return array.numpy(force=True)
    return array.get() if hasattr(array, "get") else np.asarray(array)


def listed(array):
    return host(array).tolist()


def random_values(rng, shape, dtype="float64"):
    values = rng.uniform(0.5, 1.5, shape) * rng.choice([-1, 1], shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.uniform(-1, 1, shape)
    return values.astype(dtype)


def random_sparse(rng, shape, dtype="float64", density=0.3):
    return scipy.sparse.csr_array(random_values(rng, shape, dtype) * (rng.random(shape) < density))


def with_row_lengths(rng, lengths, columns, dtype="float64"):
    indices = [np.sort(rng.choice(columns, length, replace=False)) for length in lengths]
    indptr = np.concatenate([[0], np.cumsum(lengths)])
    arrays = random_values(rng, indptr[-1], dtype), np.concatenate(indices), indptr
    return scipy.sparse.csr_array(arrays, shape=(len(lengths), columns))


def assert_product(found, matrix, x, alpha=1, beta=0, old=0):
    """Against a double-precision reference, element by element, within the rounding of the found type."""
    found, x = host(found), host(x).astype(np.complex128)
    expected = alpha * (matrix @ x) + beta * old
    magnitude = abs(alpha) * (abs(matrix) @ abs(x)) + abs(beta * old)
    assert found.shape == expected.shape
    wrong = ~(abs(found - expected) <= 32 * np.finfo(found.dtype).eps * magnitude)
    assert not wrong.any(), f"rows {np.flatnonzero(wrong)[:8]}: {found[wrong][:8]} for {expected[wrong][:8]}"


@contextmanager
def refused(kind, match):
    with pytest.raises(kind, match=match) as caught:
        yield
    assert isinstance(caught.value, plait.PlaitError)


def run_python(program, env=None):
    finished = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True, timeout=120)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


@contextmanager
def capturing(cupy):
    """Gives a list that holds the graph afterwards. The mode is the strictest: any allocation or wait breaks it."""
    stream, graphs = cupy.cuda.Stream(non_blocking=True), []
    cupy.cuda.Device().synchronize()
    with stream:
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        try:
            yield graphs
        finally:
            graphs.append(stream.end_capture())


def keep_busy(cupy, stream, milliseconds=30):
    """Queues a kernel that only spins, so that work queued after it is still waiting when the test goes on."""
    source = 'extern "C" __global__ void spin(long long n) { long long t = clock64(); while (clock64() - t < n); }'
    cupy.RawKernel(source, "spin")((1,), (1,), (np.int64(milliseconds * 2_000_000),), stream=stream)
