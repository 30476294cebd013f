"""Operands and matrices of NumPy, CuPy, PyTorch and JAX."""

import numpy as np
import pytest
import scipy.sparse

import plait
from tests.helpers import SMALL, SMALL_X, both_ways, capturing, keep_busy, listed, refused

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def torch_for(target):
    torch = pytest.importorskip("torch")
    if target.device != "cpu" and not torch.cuda.is_available():
        pytest.skip("this PyTorch is for the CPU")
    return torch


def jax_for(target):
    jax = pytest.importorskip("jax")
    if target.device != "cpu" and jax.default_backend() != "gpu":
        pytest.skip("this JAX is for the CPU")
    return jax, jax.devices("cpu" if target.device == "cpu" else "gpu")[0]


@both_ways
def test_tensors_come_back_in_kind(target, planned):
    torch, a = torch_for(target), target.matrix(SMALL)
    buffer = torch.tensor([0.0, 1, 0, 2, 0, 3], dtype=torch.float64, device=target.device)
    x = buffer[1::2]
    y = target.call(planned, a, x)
    assert (type(y), y.device, y.tolist()) == (torch.Tensor, x.device, [7, 6, 19])
    assert (x @ a).tolist() == [13, 6, 17]
    target.call(planned, a, x, out=buffer[::2])
    assert buffer.tolist() == [7, 1, 6, 2, 19, 3]
    assert target.call(planned, a, x, out=x, beta=1).tolist() == [8, 8, 22]


@both_ways
def test_tensors_of_two_dimensions(target, planned):
    torch, a, dense = torch_for(target), target.matrix(SMALL), np.arange(6).reshape(3, 2) * (1 + 1j)
    x = torch.tensor(dense, device=target.device)
    for operand, values in [(x, dense), (x.T.contiguous().T, dense), (x.conj(), dense.conj())]:
        right, left = target.call(planned, a, operand), target.run(planned, plait.multiply, operand.T, a)
        assert (type(left), left.device) == (torch.Tensor, x.device)
        assert (listed(right), listed(left)) == ((SMALL @ values).tolist(), (values.T @ SMALL).tolist())
        out = torch.ones_like(left).conj()
        assert target.run(planned, plait.multiply, operand.T, a, out=out, beta=1j) is out
        assert listed(out) == (values.T @ SMALL + 1j).tolist()
        sampled = target.run(planned, plait.sampled_multiply, a, operand, operand.T)
        assert listed(sampled.values) == (values @ values.T)[SMALL != 0].tolist()
        solved = target.run(planned, plait.triangular_solve, a.triangle("lower"), operand)
        np.testing.assert_allclose(listed(solved), np.linalg.solve(np.tril(SMALL), values), atol=1e-15)


@both_ways
def test_jax_arrays_in_every_role(target, planned):
    (jax, device), a, dense = (
        jax_for(target),
        target.matrix(SMALL, dtype="float32"),
        np.arange(6, dtype="f4").reshape(3, 2),
    )
    x, two, ones = (jax.device_put(np.float32(each), device) for each in (dense, 2, np.ones(5)))
    left = target.run(planned, plait.multiply, x.T, a, alpha=two)
    assert isinstance(left, jax.Array) and (left.dtype, left.devices()) == ("float32", {device})
    assert listed(left) == (2 * dense.T @ SMALL).tolist()
    assert (
        listed(target.run(planned, plait.sampled_multiply, a, x, x.T).values) == (dense @ dense.T)[SMALL != 0].tolist()
    )
    out = target.xp.zeros(3, "float32")
    assert listed(target.call(planned, a.with_values(ones), target.xp.ones(3, "float32"), out=out)) == [2, 1, 2]


@pytest.mark.gpu
@both_ways
def test_misaligned_matrices(cupy, gpu_target, planned):
    x, y = (cupy.ndarray((3, 2), float, cupy.zeros(64, "uint8").data + 4) for _ in range(2))
    source = np.arange(6.0)
    x.data.copy_from_host(source.ctypes.data, source.nbytes)
    gpu_target.call(planned, gpu_target.matrix(SMALL), x, out=y, beta=1)
    assert listed(y) == (SMALL @ source.reshape(3, 2)).tolist()


def test_an_inference_tensor_as_out():
    torch = pytest.importorskip("torch")
    with torch.inference_mode():
        out = torch.zeros(3, dtype=torch.float64)
    with refused(ValueError, "inference mode"):
        plait.multiply(plait.matrix(SMALL), SMALL_X, out=out)


def test_lazy_conjugates_and_negations(target):
    torch, a = torch_for(target), target.matrix(SMALL)
    x = torch.tensor(SMALL_X * 1j, device=target.device)
    assert listed(target.multiply(a, x.conj())) == [-7j, -6j, -19j]
    assert listed(target.multiply(a, x.conj().imag)) == [-7, -6, -19]
    out = x.clone().conj()
    assert listed(target.multiply(a, x, out=out, beta=1)) == [6j, 4j, 16j]


@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
def test_sparse_tensors(place, layout):
    torch = torch_for(place)
    source = torch.tensor(SMALL, device=place.device).to_sparse(layout=getattr(torch, f"sparse_{layout}"))
    a = plait.matrix(source)
    assert (a.device, a.to_scipy().toarray().tolist()) == (place.device, SMALL.tolist())
    assert plait.multiply(source, torch.tensor(SMALL_X, device=place.device)).tolist() == [7, 6, 19]
    assert plait.matrix(source, device="cpu", dtype=torch.float32).dtype == "float32"
    back = a.T.to_torch()
    assert (back.device, back.to_dense().tolist()) == (source.device, SMALL.T.tolist())


def test_an_uncoalesced_tensor(place):
    torch = torch_for(place)
    a = plait.matrix(torch.sparse_coo_tensor([[1, 0, 1], [0, 1, 0]], [1, 2, 3], (2, 2), device=place.device))
    assert listed(a.values) == [2, 4]


def test_a_tensor_that_requires_a_gradient_where_none_is_recorded(place):
    torch, a = torch_for(place), place.matrix(SMALL)
    x = torch.tensor(SMALL_X, device=place.device, requires_grad=True)
    with torch.no_grad():
        assert (a @ x).tolist() == [7, 6, 19]
    with torch.inference_mode():
        assert plait.multiply(a, x, out=torch.empty_like(x)).tolist() == [7, 6, 19]

    a @ x.detach()
    with torch.autograd.forward_ad.dual_level(), refused(ValueError, "requires a gradient"):
        a @ torch.autograd.forward_ad.make_dual(x.detach(), x.detach())

    saved = torch.ones_like(x)
    loss = (saved * x).sum()
    plait.multiply(a, x.detach(), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_tensors_that_are_refused(place):
    torch, a = torch_for(place), place.matrix(SMALL)
    with refused(TypeError, "float8"):
        a @ torch.empty(3, dtype=torch.float8_e5m2, device=place.device)
    with refused(ValueError, "broadcast"):
        plait.multiply(a, SMALL_X, out=torch.ones(1, dtype=torch.float64, device=place.device).expand(3))
    with refused(ValueError, "meta"):
        a @ torch.ones(3, device="meta")


@both_ways
def test_jax_arrays_come_back_in_kind(target, planned):
    jax, device = jax_for(target)
    x = jax.device_put(SMALL_X.astype("float32"), device)
    y = target.call(planned, target.matrix(SMALL, dtype="float32"), x)
    assert isinstance(y, jax.Array)
    assert (y.devices(), y.dtype, (y + 1).tolist()) == ({device}, "float32", [8, 7, 20])
    assert (x @ target.matrix(SMALL, dtype="float32")).tolist() == [13, 6, 17]


def test_jax_does_not_round_a_float64_result(place):
    jax, device = jax_for(place)
    y = place.matrix([[1 + 2**-40]]) @ jax.device_put(np.ones(1, "float32"), device)
    assert np.asarray(y).tolist() == [1 + 2**-40]


def test_jax_arrays_as_a_matrix_and_its_values(place):
    jax, device = jax_for(place)
    rows, data = (jax.device_put(array, device) for array in (np.int32([0, 1]), np.float32([2, 3])))
    a = plait.SparseMatrix.from_coo(rows, rows, data, (2, 2), copy=False)
    a.set_values(data * 2)
    assert (a.device, listed(a.values), data.tolist()) == (place.device, [4, 6], [2, 3])


def test_jax_arrays_that_are_refused(place):
    (jax, device), a = jax_for(place), place.matrix(SMALL, dtype="float32")
    x = jax.device_put(np.ones(3, "float32"), device)
    with refused(TypeError, "cannot be written"):
        plait.multiply(a, x, out=x)


@both_ways
def test_elements_that_are_not_aligned(target, planned):
    xp = target.xp
    buffers = [xp.zeros(64, "uint8") for _ in range(2)]
    x, y = (buffer[8:56].view("complex128") for buffer in buffers)
    buffers[0][8:56] = xp.asarray((SMALL_X * 1j).view("uint8"))
    target.call(planned, target.matrix(SMALL), x, out=y, beta=1)
    assert np.frombuffer(bytes(listed(buffers[1][8:56])), "complex128").tolist() == [7j, 6j, 19j]


def test_big_endian_vectors(place):
    out = np.zeros(3, ">f8")
    assert plait.multiply(place.matrix(SMALL), SMALL_X.astype(">f8"), out=out, beta=1).tolist() == [7, 6, 19]


@pytest.mark.gpu
@pytest.mark.parametrize("explicit", [False, True])
def test_pytorchs_stream_is_respected(cupy, gpu_target, explicit):
    torch = torch_for(gpu_target)
    x, late = torch.zeros(3, dtype=torch.float64, device="cuda"), torch.tensor(SMALL_X, device="cuda")
    plan, stream = gpu_target.plan(gpu_target.matrix(SMALL), x), torch.cuda.Stream()
    torch.cuda.synchronize()
    keep_busy(cupy, cupy.cuda.Stream.from_external(stream))
    with torch.cuda.stream(stream):
        x.copy_(late)
        y = None if explicit else plan(x)
    y = plan(x, stream=stream) if explicit else y
    stream.synchronize()
    assert y.tolist() == [7, 6, 19]


@pytest.mark.gpu
def test_the_stream_is_outs_where_x_has_none(cupy, gpu_target):
    torch, (jax, device) = torch_for(gpu_target), jax_for(gpu_target)
    a, x = gpu_target.matrix(SMALL, dtype="float32"), jax.device_put(SMALL_X.astype("float32"), device)
    y, stream = gpu_target.multiply(a, x, out=torch.zeros(3, device="cuda")), torch.cuda.Stream()
    torch.cuda.synchronize()
    keep_busy(cupy, cupy.cuda.Stream.from_external(stream), 100)
    with torch.cuda.stream(stream):
        y.fill_(1)
        assert gpu_target.multiply(a, x, out=y, beta=1).tolist() == [8, 7, 20]


@pytest.mark.gpu
def test_pytorch_captures_a_plan(gpu_target):
    torch = torch_for(gpu_target)
    x, y = (torch.ones(3, dtype=torch.float64, device="cuda") for _ in range(2))
    with gpu_target.plan(gpu_target.matrix(SMALL), x) as plan:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            with refused(ValueError, "cannot be captured"):
                gpu_target.multiply(scipy.sparse.csr_array(SMALL), x, out=y, device="cuda")
            plan(x, out=y)
        x.copy_(torch.tensor(SMALL_X))
        graph.replay()
        assert y.tolist() == [7, 6, 19]


def test_a_repeated_call_looks_at_its_tensors_again(target):
    torch, a = torch_for(target), target.matrix(SMALL)
    x, y = (
        torch.tensor(SMALL_X + 0j, device=target.device),
        torch.zeros(3, dtype=torch.complex128, device=target.device),
    )
    plan = target.plan(a, x)
    for call in (lambda x: a @ x, lambda x: plan(x, out=y)):
        for _ in range(2):
            assert listed(call(x)) == [7, 6, 19]
        assert listed(call((1j * x).conj())) == [-7j, -6j, -19j]
        assert listed(call(x.repeat_interleave(2)[::2])) == [7, 6, 19]
        with refused(ValueError, "shape"):
            call(x[:2])
    assert (a @ x.clone().requires_grad_()).requires_grad
    with refused(ValueError, "requires a gradient"):
        plan(x.clone().requires_grad_(), out=y)
    version = y._version
    x.set_(2 * x)
    assert listed(plan(x, out=y)) == [14, 12, 38]
    assert y._version > version


@pytest.mark.gpu
def test_a_stride_of_more_than_32_bits(cupy):
    x = cupy.zeros(2**28 + 1)[:: 2**28]
    x[1] = 2
    assert listed(plait.multiply(plait.matrix([[1, 3], [0, 5]], device="cuda"), x, out=x[::-1])) == [6, 10]
    assert listed(plait.matrix([[1, 3]], device="cuda") @ x) == [28]


@pytest.mark.gpu
def test_strided_operands_are_not_copied(cupy):
    """A capture refuses any copy. Two columns of one array interleave, but do not overlap."""
    block = cupy.asarray(np.stack([SMALL_X, np.zeros(3)], axis=1))
    with plait.plan(plait.multiply, plait.matrix(SMALL, device="cuda"), block[:, 0], backend="native") as plan:
        with capturing(cupy) as graphs:
            plan(block[:, 0], out=block[::-1, 1])
        graphs[0].launch()
    assert listed(block) == [[1, 19], [2, 6], [3, 7]]
