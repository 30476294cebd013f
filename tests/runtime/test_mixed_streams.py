"""Memory and streams of one framework beside another's. A spinning kernel makes a missing wait show."""

import numpy as np
import pytest
import scipy.sparse

import plait
from tests.helpers import SMALL, SMALL_X, Target, both_ways, capturing, host, keep_busy, listed
from tests.runtime.test_frameworks import jax_for, torch_for

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:Sparse")]

GPU = Target("auto")
LOWER = np.tril(SMALL)


def values(result):
    return result.values if isinstance(result, plait.SparseMatrix) else result


# Each takes a matrix, an operand `v` of five elements that is of another framework, and a 3 x 3 operand `x`.
# It gives the operation, its operands and its options.
OPERATIONS = {
    "live product": lambda a, v, x: (plait.multiply, a.with_values(v), x, {}),
    "live solve": lambda a, v, x: (plait.triangular_solve, a.with_values(v).triangle("lower"), x, {}),
    "live sum": lambda a, v, x: (plait.add, a.with_values(x.reshape(-1)[:5]), a.with_values(v), {}),
    "live sparse product": lambda a, v, x: (plait.multiply, a.with_values(x.reshape(-1)[:5]), a.with_values(v), {}),
    "live einsum": lambda a, v, x: (plait.einsum, "ij,jk,kl->il", a.with_values(v), x, x, {}),
    "scalar": lambda a, v, x: (plait.multiply, a, x, {"alpha": v[1]}),
    "vector scalar": lambda a, v, x: (plait.multiply, a, x[0], {"alpha": v[1]}),
    "einsum scalar": lambda a, v, x: (plait.einsum, "ij,jk->ik", x, x, {"alpha": v[1]}),
    "sampled": lambda a, v, x: (plait.sampled_multiply, a, x[:, :1], v[None, :3], {}),
    "einsum": lambda a, v, x: (plait.einsum, "ij,j->i", x, v[:3], {}),
    "sparse einsum": lambda a, v, x: (plait.einsum, "ij,jk,k->i", x, a, v[:3], {}),
}
FIRST, SECOND = np.arange(1.0, 6), np.arange(5.0, 0, -1) * 2


def caller(planned, operation, *arguments):
    *operands, options = arguments
    if not planned:
        return lambda: operation(*operands, **options)
    plan = plait.plan(operation, *operands, **options)
    return lambda: plan(*(each for each in operands if not isinstance(each, str | plait.SparseMatrix)))


def on_host(name, v):
    return host(values(caller(False, *OPERATIONS[name](plait.matrix(SMALL), v, SMALL + 1))()))


class Frameworks:
    """CuPy and PyTorch, each on a stream of its own."""

    def __init__(self, cupy):
        self.cupy, self.torch = cupy, torch_for(GPU)
        self.streams = {name: cupy.cuda.Stream(non_blocking=True) for name in ("cupy", "torch")}

    def array(self, name, source):
        return self.cupy.array(source) if name == "cupy" else self.torch.tensor(source, device="cuda")

    def delay(self, name):
        self.cupy.cuda.Device().synchronize()
        keep_busy(self.cupy, self.streams[name], 100)


@pytest.fixture
def both(cupy):
    frameworks = Frameworks(cupy)
    torch, streams = frameworks.torch, frameworks.streams
    with streams["cupy"], torch.cuda.stream(torch.cuda.ExternalStream(streams["torch"].ptr)):
        yield frameworks
    cupy.cuda.Device().synchronize()


@both_ways
@pytest.mark.parametrize(("first", "other"), [("cupy", "torch"), ("torch", "cupy")])
@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operand_of_another_framework_is_read_in_the_order_of_its_stream(both, planned, name, first, other):
    v, old, new = (both.array(other, each) for each in (FIRST, FIRST, SECOND))
    call = caller(planned, *OPERATIONS[name](GPU.matrix(SMALL), v, both.array(first, SMALL + 1)))
    for _ in range(4):  # so that it takes any quicker way that it can learn
        values(call())
        v[...] = old
    for late in (other, first):
        both.delay(late)
        v[...] = new
        result = call()
        v[...] = old
        np.testing.assert_allclose(host(values(result)), on_host(name, SECOND))


@both_ways
@pytest.mark.parametrize(("first", "other"), [("cupy", "torch"), ("torch", "cupy")])
@pytest.mark.parametrize("operation", ["multiply", "solve", "einsum", "sparse einsum"])
def test_an_out_of_another_framework_is_written_in_the_order_of_its_stream(both, planned, operation, first, other):
    a, x, out = GPU.matrix(LOWER), both.array(first, SMALL_X), both.array(other, np.zeros(3))
    function, *leading = {
        "multiply": (plait.multiply, a),
        "solve": (plait.triangular_solve, GPU.matrix(np.linalg.inv(LOWER)).triangle("lower")),
        "einsum": (plait.einsum, "ij,j->i", both.array(first, LOWER)),
        "sparse einsum": (plait.einsum, "ij,j->i", a),
    }[operation]
    plan = planned and plait.plan(function, *leading, x, out=out)
    dense = [*leading[1:], x] if operation == "einsum" else [x]
    for late in (None, None, None, first, other):
        if late:
            both.delay(late)
        out[...] = 0
        plan(*dense, out=out) if planned else function(*leading, x, out=out)
        np.testing.assert_allclose(host(out), LOWER @ SMALL_X)


@pytest.mark.parametrize(
    "read",
    [lambda b: b.diagonal(), lambda b: b.T.diagonal(), lambda b: b.to_cupy().data[::2], lambda b: b.values[::2] * 1],
)
def test_a_result_is_ready_on_the_stream_of_its_own_kind(both, read):
    weights = both.array("torch", FIRST)
    b = GPU.matrix(SMALL).with_values(weights)
    read(b)
    weights *= 2
    both.delay("torch")
    weights *= 2
    result = read(b)
    weights *= 2
    assert listed(result) == [4, 12, 20]


def test_cupys_values_are_saved_for_a_backward_pass_in_order(both):
    weights, x = both.array("cupy", FIRST), both.array("torch", SMALL_X).requires_grad_()
    b = GPU.matrix(SMALL).with_values(weights)
    (b @ x).sum().backward()
    x.grad, weights[...] = None, 2 * weights
    both.delay("cupy")
    weights[...] = 2 * weights
    (b @ x).sum().backward()
    assert listed(x.grad) == listed(4 * SMALL.sum(0))


def test_another_librarys_matrix_may_change_right_after_the_call(both):
    source, x = both.array("torch", SMALL).to_sparse_csr(), both.array("cupy", SMALL_X)
    plait.multiply(source, x)
    source.values().mul_(1)
    both.delay("cupy")
    y = plait.multiply(source, x)
    source.values().mul_(0)
    assert listed(y) == listed(SMALL @ SMALL_X)


def test_a_capture_on_the_stream_of_any_operand_gets_the_work(cupy):
    torch = torch_for(GPU)
    x, y = torch.tensor(SMALL_X, device="cuda"), cupy.zeros(3)
    with plait.plan(plait.multiply, GPU.matrix(SMALL), x, out=y) as plan:
        with capturing(cupy) as graphs:
            plan(x, out=y)
        x *= 2
        graphs[0].launch()
        assert listed(y) == listed(2 * SMALL @ SMALL_X)


@both_ways
@pytest.mark.parametrize("name", OPERATIONS)
def test_a_jax_operand_may_be_donated_right_after_the_call(cupy, planned, name):
    (jax, device), (operation, *_) = jax_for(GPU), OPERATIONS[name](plait.matrix(SMALL), FIRST, SMALL)
    overwrite, a = jax.jit(lambda v: v + 6, donate_argnums=0), GPU.matrix(SMALL)
    with jax.enable_x64(True), cupy.cuda.Stream(non_blocking=True) as stream:
        for milliseconds in (0, 100):
            arguments = OPERATIONS[name](a, v := jax.device_put(FIRST, device), cupy.array(SMALL + 1))
            call = caller(planned, *arguments)
            keep_busy(cupy, stream, milliseconds)
            result = call()
            for each in {id(each): each for each in (v, *arguments) if isinstance(each, jax.Array)}.values():
                overwrite(each).block_until_ready()
            np.testing.assert_allclose(host(values(result)), on_host(name, FIRST), err_msg=operation.__name__)


@pytest.mark.parametrize("take", ["product", "set_values", "from_csr", "constant"])
def test_jaxs_arrays_may_be_donated_once_they_are_taken(cupy, take):
    (jax, device), source = jax_for(GPU), scipy.sparse.eye_array(3, format="csr", dtype="float32")
    overwrite, a, ones = jax.jit(lambda v: v + 6, donate_argnums=0), GPU.matrix(source), cupy.ones(3, "float32")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        for milliseconds in (0, 100):
            x = jax.device_put(np.ones(3, "float32"), device)
            keep_busy(cupy, stream, milliseconds)
            made = {
                "product": lambda x: a @ x,
                "set_values": a.set_values,
                "from_csr": lambda x: plait.SparseMatrix.from_csr(source.indptr, source.indices, x, (3, 3), copy=False),
                "constant": lambda x: plait.plan(plait.einsum, "i,i->i", ones, x, constants=[1]),
            }[take](x)
            overwrite(x).block_until_ready()
            found = (
                made
                if take == "product"
                else made(ones)
                if take == "constant"
                else (a if made is None else made) @ ones
            )
            assert listed(found) == [1, 1, 1]


def test_a_jax_result_is_in_jaxs_own_memory(cupy):
    """CuPy's pool would lend it again while XLA still has readers queued."""
    (jax, device), a, pool = jax_for(GPU), GPU.matrix(SMALL, dtype="float32"), cupy.cuda.MemoryPool()
    x = jax.device_put(np.float32(SMALL_X), device)
    a @ x
    with cupy.cuda.using_allocator(pool.malloc):
        results = [a @ x, plait.einsum("i,i->i", x, x), plait.einsum("ij,j->i", a, x)]
    jax.numpy.ones(1).block_until_ready()
    assert pool.used_bytes() == 0
    assert [*map(listed, results)] == [[7, 6, 19], [1, 4, 9], [7, 6, 19]]


def test_a_cupy_array_that_is_given_another_shape(cupy):
    a, x, out = GPU.matrix(SMALL), cupy.array(SMALL_X), cupy.empty(3)
    plan = GPU.plan(a, x)
    for _ in range(3):
        a @ x, plan(x, out=out), plait.einsum("ij,j...->i...", a, x)
    x.shape = out.shape = 3, 1
    assert listed(a @ x) == listed(plait.einsum("ij,j...->i...", a, x)) == [[7], [6], [19]]
    for operand, target in [(x, None), (x[:, 0], out)]:
        with pytest.raises(ValueError, match=r"\(3, 1\)"):
            plan(operand, out=target)
