import gc
import itertools
import subprocess
import sys
import weakref
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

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


def triangle(dense, side, unit_diagonal=False):
    part = (np.tril if side == "lower" else np.triu)(dense).copy()
    if unit_diagonal:
        np.fill_diagonal(part, 1)
    return part


def mirrored(dense, side, hermitian=False):
    strict = np.tril(dense, -1) if side == "lower" else np.triu(dense, 1)
    diagonal = np.diag(np.diag(dense))
    return strict + (strict.conj().T + diagonal.real if hermitian else strict.T + diagonal)


SIDES = ("lower", "upper")
TRIANGLES = {
    **{
        f"{'unit ' * unit}{side}": (
            lambda a, side=side, unit=unit: a.triangle(side, unit_diagonal=unit),
            lambda dense, side=side, unit=unit: triangle(dense, side, unit),
        )
        for side in SIDES
        for unit in (False, True)
    },
    "lower of T": (lambda a: a.T.triangle("lower"), lambda dense: triangle(dense.T, "lower")),
    "H of scaled unit": (
        lambda a: (2j * a.triangle("upper", unit_diagonal=True)).H,
        lambda dense: (2j * triangle(dense, "upper", True)).conj().T,
    ),
    "unit of scaled H": (
        lambda a: ((0.5 + 0.25j) * a.H).triangle("lower", unit_diagonal=True),
        lambda dense: triangle((0.5 + 0.25j) * dense.conj().T, "lower", True),
    ),
    "diagonal": (lambda a: a.triangle("lower").triangle("upper"), lambda dense: np.diag(np.diag(dense))),
    "upper of hermitian": (
        lambda a: a.hermitian("lower").triangle("upper"),
        lambda dense: triangle(mirrored(dense, "lower", True), "upper"),
    ),
}
# For square matrices.
PARTS = {
    **TRIANGLES,
    **{
        f"{kind} {side}": (
            lambda a, kind=kind, side=side: getattr(a, kind)(side),
            lambda dense, kind=kind, side=side: mirrored(dense, side, kind == "hermitian"),
        )
        for kind in ("symmetric", "hermitian")
        for side in SIDES
    },
    "hermitian of scaled T": (
        lambda a: ((1 + 2j) * a.T).hermitian("upper"),
        lambda dense: mirrored((1 + 2j) * dense.T, "upper", True),
    ),
    "conj of symmetric": (lambda a: -a.symmetric("upper").conj(), lambda dense: -mirrored(dense, "upper").conj()),
}
EVERY_VIEW = {**VIEWS, **PARTS}


def viewed(name, a, source):
    """A view, and the dense matrix that it stands for."""
    shown, dense = EVERY_VIEW[name]
    return shown(a), dense(source.toarray().astype("complex128"))


def positions(name, source):
    """Where that view stores an entry."""
    marks = source.copy().astype("complex128")
    marks.data[:] = 1 + 0.3j
    return EVERY_VIEW[name][1](marks.toarray()) != 0


def padded(array, before=0, after=3):
    """The same matrix, as a slice of a wider one."""
    xp = np if isinstance(array, np.ndarray) else sys.modules["cupy"]
    wide = xp.full((array.shape[0], before + array.shape[1] + after), np.nan, array.dtype)
    part = wide[:, before : before + array.shape[1]]
    part[...] = array
    return part


LAYOUTS = {
    "row-major": lambda array: array.copy(),
    "column-major": lambda array: array.T.copy().T,
    "padded rows": padded,
    "padded columns": lambda array: padded(array.T).T,
    "offset": lambda array: padded(array, before=1),
    "strided": lambda array: array.repeat(2, 0).repeat(3, 1)[::2, ::3],
    "reversed": lambda array: array[::-1, ::-1].copy()[::-1, ::-1],
}


@dataclass(frozen=True)
class Target:
    """A back end, and its device."""

    backend: str

    @property
    def device(self):
        return "cpu" if self.backend in ("scipy", "threads") else "cuda:0"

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

    def run(self, planned, operation, *operands, **options):
        """Any operation, as one call or through a plan."""
        if not planned:
            return operation(*operands, backend=self.backend, **options)
        with plait.plan(operation, *operands, backend=self.backend, **options) as plan:
            dense = [each for each in operands if not hasattr(type(each), "nnz")]
            return plan(*dense, out=options.get("out"))

    def call(self, planned, a, x, **options):
        return self.run(planned, plait.multiply, a, x, **options)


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
    assert not wrong.any(), f"at {np.argwhere(wrong)[:8].tolist()}: {found[wrong][:8]} for {expected[wrong][:8]}"


def assert_sparse(found, expected, stored, magnitude=None):
    """`stored` says where the entries must be, and `magnitude` is the sum of each one's terms' sizes."""
    assert found.shape == expected.shape
    rows, columns = stored.nonzero()
    assert (listed(found.row_indices), listed(found.indices)) == (rows.tolist(), columns.tolist())
    bound = 32 * np.finfo(found.dtype).eps * (abs(expected) if magnitude is None else magnitude)[rows, columns]
    assert (abs(host(found.values) - expected[rows, columns]) <= bound).all()


def solvable(rng, size, dtype="float64", density=0.144):
    """Well conditioned in either triangle, with its own diagonal or a unit one."""
    off_diagonal = random_sparse(rng, (size, size), dtype, density) / (2 + 2 * density * size)
    return (off_diagonal + scipy.sparse.diags_array(2 + random_values(rng, size, dtype) / 2)).astype(dtype).tocsr()


def assert_solution(found, dense, b, alpha=1):
    """By the residual of each element, as substitution bounds it."""
    found, b = host(found), alpha * host(b).astype(np.complex128)
    assert found.shape == b.shape
    bound = 32 * np.finfo(found.dtype).eps * (abs(dense) @ abs(found) + abs(b))
    assert (abs(dense @ found.astype(np.complex128) - b) <= bound).all()


@contextmanager
def refused(kind, match):
    with pytest.raises(kind, match=match) as caught:
        yield
    assert isinstance(caught.value, plait.PlaitError)


def every_tuned_plan(operation, *operands, **options):
    """A plan of a product or a solve for each candidate that tuning could find the fastest."""
    for winner in itertools.count():
        times = itertools.chain([1.0] * winner, [0.1], itertools.repeat(1.0))
        clock = mock.Mock(side_effect=times)
        with mock.patch("plait._execution.choice.quick_seconds", clock):
            plan = plait.plan(operation, *operands, **options)
        with plan:
            if winner and clock.call_count <= winner:
                return
            yield plan


def counted_calls(monkeypatch, owner, name):
    """Gives a list that grows by one at each call of the method."""
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **named: calls.append(None) or method(*given, **named))
    return calls


def run_python(program, env=None):
    finished = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True, timeout=120)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


@contextmanager
def capturing(cupy):
    """Gives a list that holds the graph afterwards. The mode is the strictest: any allocation or wait breaks it."""
    stream, graphs = cupy.cuda.Stream(non_blocking=True), []
    cupy.cuda.Device().synchronize()
    gc.disable()  # collecting an earlier test's graph or memory pool would break the capture
    with stream:
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        try:
            yield graphs
        finally:
            try:
                graphs.append(stream.end_capture())
            finally:
                gc.enable()


def keep_busy(cupy, stream, milliseconds=30):
    """Queues a kernel that only spins, so that work queued after it is still waiting when the test goes on."""
    source = 'extern "C" __global__ void spin(long long n) { long long t = clock64(); while (clock64() - t < n); }'
    cupy.RawKernel(source, "spin")((1,), (1,), (np.int64(milliseconds * 2_000_000),), stream=stream)


class Block:
    def __init__(self, memory, offset):
        self.memory, self.ptr = memory, memory.ptr + offset


class Tracking:
    """An allocator that is apart from CuPy's pool."""

    def __init__(self, cupy, offset=0):
        self._pool, self._offset = cupy.cuda.MemoryPool(), offset
        self.calls, self.peak, self.live = 0, 0, weakref.WeakSet()

    def __call__(self, size):
        self.calls += 1
        block = Block(self._pool.malloc(size + self._offset), self._offset)
        self.live.add(block)
        self.peak = max(self.peak, self._pool.used_bytes())
        return block


@contextmanager
def pool_forbidden(cupy):
    def refuse(size):
        raise AssertionError(f"{size} bytes were taken from CuPy's pool")

    with cupy.cuda.using_allocator(refuse):
        yield
