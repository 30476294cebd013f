import ml_dtypes
import numpy as np
import pytest

import plait
from tests.helpers import both_ways, host, listed, random_values, refused
from tests.tensor.helpers import assert_einsum, operands_for

OWN = pytest.mark.parametrize("subscripts", ["ij,jk->ki", "ij,ij,j->i"])


@OWN
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"])
def test_integers_wrap_as_numpys_do(anywhere, rng, subscripts, dtype):
    shapes = [[70] * len(term) for term in subscripts.partition("->")[0].split(",")]
    if dtype == "bool":
        operands = [rng.random(shape) < 0.15 for shape in shapes]
    else:
        operands = [rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype) for shape in shapes]
    found = anywhere.einsum(subscripts, *anywhere.arrays(*operands))
    assert found.dtype == dtype
    assert listed(found) == np.einsum(subscripts, *operands).tolist()


def test_256_true_terms_are_true(anywhere):
    ones = anywhere.xp.ones((2, 256), bool)
    assert listed(anywhere.einsum("ij,kj->ik", ones, ones)) == [[True] * 2] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cublas", "cutensor", "cutensornet"])
def test_a_named_library_refuses_integers(cupy, backend):
    with refused(ValueError, "has no.* int64"):
        plait.einsum("ij,jk", cupy.ones((2, 2), int), cupy.ones((2, 2), int), backend=backend)


@pytest.mark.parametrize(
    "dtypes",
    [("float32", "float64"), ("int32", "float32"), ("float64", "complex64"), ("bool", "float16"), ("int8", "uint8")],
)
def test_mixed_types_are_promoted(contractor, rng, dtypes):
    if dtypes[1] == "uint8" and contractor.backend.startswith("cu"):
        pytest.skip("it has no integers")
    a, b = (rng.integers(-3, 4, shape).astype(dtype) for shape, dtype in zip([(4, 5, 2), (5, 3)], dtypes, strict=True))
    found, expected = contractor.einsum("ijl,jk->ik", *contractor.arrays(a, b)), np.einsum("ijl,jk->ik", a, b)
    assert (found.dtype, listed(found)) == (expected.dtype, expected.tolist())


@OWN
def test_halves_are_summed_in_float32(contractor, rng, subscripts):
    operands = operands_for(rng, subscripts, 96, "float16")
    found = contractor.einsum(subscripts, *contractor.arrays(*operands))
    assert found.dtype == np.float16
    exact = np.einsum(subscripts, *(each.astype(float) for each in operands))
    np.testing.assert_allclose(host(found), exact, rtol=1e-3, atol=1e-4)
    ones = contractor.xp.ones(6000, "float16")
    assert float(contractor.einsum("i,i", ones, ones)) == 6000


def test_an_intermediate_of_halves_does_not_overflow(contractor):
    large, small = contractor.xp.full((2, 2), 512, "float16"), contractor.xp.full((2, 2), 2**-12, "float16")
    found = contractor.einsum("ij,jk,kl->il", large, large, small, optimize=[(0, 1), (0, 1)])
    assert listed(found) == [[256] * 2] * 2


@both_ways
@pytest.mark.parametrize("step", [1, -1])
def test_halves_are_scaled_before_they_are_rounded(contractor, planned, step):
    """The bare sums exceed the largest float16."""
    a, b = contractor.xp.full((3, 2, 640), 16, "f2"), contractor.xp.full((640, 4, 5), 16, "f2")
    out = contractor.xp.full((3, 4, 2, 5), np.nan, "f2")[..., ::step]
    assert (host(contractor.run(planned, "abk,kcd->acbd", a, b, out=out, alpha=0.25)) == 40_960).all()
    assert (host(contractor.run(planned, "abk,kcd->acbd", a, b, out=out, alpha=0.5, beta=-3)) == -40_960).all()


def test_bfloat16(contractor, rng):
    torch = pytest.importorskip("torch")
    a, b = (torch.tensor(random_values(rng, (48, 48)), device=contractor.device).bfloat16() for _ in range(2))
    for subscripts, operands in [
        ("ij,jk->ki", [a, b]),
        ("ij,jk,kl->il", [a, b, a]),
        ("ij->j", [a]),
        ("ij,ij->j", [a, b]),
        ("ij,i->j", [a, b[0]]),
    ]:
        found = contractor.einsum(subscripts, *operands)
        expected = torch.einsum(subscripts, *(each.double() for each in operands))
        torch.testing.assert_close(found, expected.bfloat16(), rtol=2**-7, atol=1e-4)
    out = torch.ones(48, dtype=torch.bfloat16, device=contractor.device)
    contractor.einsum("ii->i", a, out=out, beta=2)
    assert torch.equal(out, a.diagonal() + 2)
    assert contractor.einsum("ij,jk", a, b.half()).dtype == torch.float32


def test_bfloat16_of_numpy(anywhere):
    a = np.array([1, 2, 3], ml_dtypes.bfloat16)
    found = plait.einsum("i,j->ij", a, a, device=anywhere.device)
    assert (found.dtype, found.astype(float).tolist()) == (a.dtype, [[1, 2, 3], [2, 4, 6], [3, 6, 9]])


def test_float8_is_refused():
    with refused(TypeError, "operand 0 is an array of float8_e5m2"):
        plait.einsum("i->", np.ones(3, ml_dtypes.float8_e5m2))


def test_a_long_sum_of_float32_keeps_its_digits(gpu_contractor):
    ones = gpu_contractor.xp.ones(2**25 + 2**20, "float32")
    assert float(gpu_contractor.einsum("i,i", ones, ones)) == ones.size


@pytest.mark.parametrize(
    ("dtype", "alpha", "expected"),
    [
        ("float32", 2.5, "float32"),
        ("float32", np.float64(2.5), "float64"),
        ("float32", 2j, "complex64"),
        ("int32", 3, "int32"),
        ("int32", 1.0, "float64"),
        ("bool", 2, "int64"),
        ("float16", 0.5, "float16"),
        ("float64", np.array(2.0), "float64"),
    ],
)
def test_alpha_promotes_as_in_numpy(anywhere, dtype, alpha, expected):
    a = np.array([1, 0, 1], dtype)
    found = anywhere.einsum("i,i->i", *anywhere.arrays(a, a), alpha=alpha)
    assert (found.dtype, listed(found)) == (expected, (alpha * a).tolist())


@both_ways
def test_the_scalars_do_not_change_the_sum(anywhere, planned):
    flags, small, large = anywhere.xp.ones(5, bool), anywhere.xp.full(5, 100, "int8"), anywhere.xp.full(3, 2**27 + 1)
    assert listed(anywhere.run(planned, "i,i", flags, flags, alpha=2)) == 2
    assert listed(anywhere.run(planned, "i,i", small, small, alpha=0.5)) == 40
    assert listed(anywhere.run(planned, "i,i", large, large, beta=0.0)) == 3 * (2**27 + 1) ** 2


@both_ways
def test_integer_scalars_are_exact(anywhere, planned):
    out = anywhere.array([1, 2])
    anywhere.run(planned, "i->i", anywhere.array([1, -1]), out=out, alpha=2**60 + 1, beta=-3)
    assert listed(out) == [2**60 - 2, -(2**60) - 7]
    with refused(ValueError, "alpha=-1 does not fit the result, which is uint8"):
        anywhere.run(planned, "i->i", anywhere.array([1], "uint8"), alpha=-1)


def test_out_sets_a_wider_type_and_never_a_narrower(anywhere):
    a, out = anywhere.array([1 + 2**-20], "float32"), anywhere.xp.zeros((), "float64")
    assert float(anywhere.einsum("i,i", a, a, out=out)) == (1 + 2**-20) ** 2
    with refused(TypeError, "out is float32, but .* the result is float64"):
        anywhere.einsum("->", out, out=out.astype("float32"))
    with refused(TypeError, "the result is complex64"):
        anywhere.einsum("i->", a, out=out, alpha=1j)


def test_another_byte_order(anywhere):
    a, out = np.array([1.0, 2], ">f8"), np.ones(2, ">f8")
    plait.einsum("i,i->i", a, a, out=out, beta=1, device=anywhere.device)
    assert out.tolist() == [2, 5]


@both_ways
def test_scalars_on_the_gpu_are_read_there(gpu_contractor, planned, rng, cupy):
    operands, old = operands_for(rng, "ij,jk", 20, "complex128"), random_values(rng, (20, 20), "complex128")
    out = cupy.array(old)
    scalars = {"alpha": cupy.array(2 - 1j), "beta": cupy.array([0.5], "float32")}
    gpu_contractor.run(planned, "ij,jk", *gpu_contractor.arrays(*operands), out=out, **scalars)
    assert_einsum(out, "ij,jk", *operands, alpha=2 - 1j, beta=0.5, old=old)


@pytest.mark.gpu
def test_a_scalar_may_lie_in_out(cupy):
    out = cupy.full(100_000, 2.0)
    plait.einsum("i->i", cupy.ones(100_000), out=out, alpha=out[:1], beta=out[-1:])
    assert (out == 6).all()


@both_ways
@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_pytorchs_lazy_conjugates(contractor, planned, rng, dtype):
    torch = pytest.importorskip("torch")
    a, b = (torch.tensor(each, device=contractor.device) for each in operands_for(rng, "ij,jk", 40, dtype))
    for subscripts, operands in [
        ("ij,jk->ik", [a, b]),
        ("ij,jk->ik", [a.conj(), b]),
        ("ij,jk->ik", [a.mH, b.conj()]),
        ("ij,ij->", [a.conj(), a]),
        ("ij->ji", [a.conj()]),
        ("ij,jk,kl->i", [a.conj().imag, b.conj(), b.conj()]),
    ]:
        found = contractor.run(planned, subscripts, *operands)
        assert isinstance(found, torch.Tensor)
        assert_einsum(found, subscripts, *operands)
    out = b.clone().conj()
    contractor.run(planned, "ij,jk->ik", a, a, out=out, beta=1j)
    assert_einsum(out, "ij,jk->ik", a, a, beta=1j, old=host(b).conj())


def test_a_gradient_is_recorded_even_on_a_repeated_call(anywhere):
    torch = pytest.importorskip("torch")
    a = torch.ones(3, device=anywhere.device, requires_grad=True)
    with torch.no_grad():
        assert plait.einsum("i,i", a, a).item() == 3
    assert listed(torch.autograd.grad(plait.einsum("i,i", a, a), a)[0]) == [2, 2, 2]


def test_pytorch_learns_of_each_write(anywhere):
    torch = pytest.importorskip("torch")
    a, out = torch.ones(3, device=anywhere.device), torch.ones(3, device=anywhere.device)
    for _ in range(2):
        version = out._version
        plait.einsum("i->i", a, out=out)
        assert out._version > version


@both_ways
def test_jax(anywhere, planned):
    jax = pytest.importorskip("jax")
    a = jax.device_put(np.array([[1, 2], [3, 4]], "float32"), jax.devices("gpu" if anywhere.on_gpu else "cpu")[0])
    found = anywhere.run(planned, "ij,jk->ki", a, np.eye(2, dtype="float32"))
    assert (found.devices(), found.tolist()) == (a.devices(), [[1, 3], [2, 4]])
    assert anywhere.run(planned, "ii", a).tolist() == 5


@pytest.mark.gpu
@both_ways
def test_host_operands_of_gpu_work(gpu_contractor, planned, cupy):
    a, out = np.array([[1.0, 2], [3, 4]]), np.ones(2)
    found = gpu_contractor.run(planned, "ij,jk->ki", a, a[::-1], device="cuda")
    assert (type(found), found.tolist()) == (np.ndarray, [[5, 13], [8, 20]])
    assert type(gpu_contractor.run(planned, "ij,ij", a, a, device="cuda")) is np.float64
    assert type(gpu_contractor.run(planned, "ij,ij", a, cupy.array(a))) is cupy.ndarray
    gpu_contractor.run(planned, "ij,ij->i", a, cupy.array(a), out=out, beta=1)
    assert out.tolist() == [6, 26]
    with refused(ValueError, "the work is on cpu, as device='cpu' asks, but operand 1 is on cuda:0"):
        plait.einsum("ij,ij", a, cupy.array(a), device="cpu")


@pytest.mark.gpu
def test_misaligned_elements(cupy):
    a = cupy.ndarray((3,), "float64", cupy.zeros(32, "uint8").data + 4)
    plait.einsum("i->i", cupy.arange(3.0), out=a)
    assert float(plait.einsum("i,i", a, a)) == 5
