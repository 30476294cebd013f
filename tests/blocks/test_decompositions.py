import itertools
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import scipy.linalg

import plait
from plait._backends import cusolver
from plait._backends.cusolver import polar, small
from plait._backends.cusolver.library import Solver
from plait._decompositions.truncation import Limits
from plait._runtime.devices import open_gpu
from tests.emulator import not_emulated
from tests.helpers import DTYPES, host

pytestmark = not_emulated
every_dtype = pytest.mark.parametrize("dtype", DTYPES)
SPLIT = "astb->ask,ktb"


def random(rng, shape, dtype="float64"):
    values = rng.standard_normal(shape)
    return np.asarray(values + 1j * rng.standard_normal(shape) if "complex" in dtype else values, dtype)


def with_spectrum(rng, shape, values, dtype="float64"):
    wide = "complex128" if "complex" in dtype else "float64"
    u, v = (np.linalg.qr(random(rng, (side, len(values)), wide))[0] for side in shape)
    return ((u * values) @ v.T).astype(dtype)


def hard_matrices(rng, shape, dtype):
    rank, plain = min(shape), random(rng, shape, dtype)
    decades = 1.5 * np.finfo(dtype).precision
    yield "random", plain
    yield "steep", with_spectrum(rng, shape, np.logspace(0, -decades, rank), dtype)
    yield "half of the rank", with_spectrum(rng, shape, np.ones(rank // 2), dtype)
    yield "equal values", with_spectrum(rng, shape, np.ones(rank), dtype)
    grades = [np.geomspace(1, float(np.finfo(dtype).tiny), side) for side in shape]
    yield "graded rows", (plain * grades[0][::-1, None]).astype(dtype)
    yield "graded columns", (plain * grades[1]).astype(dtype)
    yield "graded both ways", (plain * np.outer(grades[0], grades[1]) ** 0.5).astype(dtype)
    yield "zero rows and columns", plain * (np.arange(shape[0])[:, None] % 3 > 0) * (np.arange(shape[1]) % 2 > 0)
    yield "ones", np.ones(shape, dtype)
    yield "identity", np.eye(*shape, dtype=dtype)
    yield "zero", np.zeros(shape, dtype)


def dense(tensor):
    """Gives any result on the host, in double precision."""
    if not isinstance(tensor, plait.BlockTensor):
        return host(tensor) * np.float64(1)
    whole = np.zeros(tensor.shape, np.result_type(tensor.dtype, float))
    starts = [dict(zip(axis, np.cumsum([0, *axis.values()]), strict=False)) for axis in tensor.sectors]
    for key, block in plait.BlockTensor(tensor.layout, host(tensor.data)).blocks.items():
        corner = [axis[each] for axis, each in zip(starts, key, strict=True)]
        whole[tuple(slice(start, start + size) for start, size in zip(corner, block.shape, strict=True))] = block
    return whole


def tolerance(dtype, size):
    """LAPACK itself needs most of this for a matrix of ones, whose roundings all lean one way."""
    return (20 + 9 * size**0.5) * float(np.finfo(dtype).eps)


def assert_orthonormal(factor, axis, dtype, name=""):
    vectors = np.moveaxis(factor, axis, 0).reshape(factor.shape[axis], -1)
    error = abs(vectors @ vectors.conj().T - np.eye(len(vectors))).max()
    assert error <= tolerance(dtype, vectors.shape[1]), name


def product(subscripts, left, right, values=None):
    whole, factors = subscripts.split("->")
    left = left if values is None else np.moveaxis(np.moveaxis(left, axis := factors.index("k"), -1) * values, -1, axis)
    return np.einsum(f"{factors}->{whole}", left, right, optimize=True)


def checked_svd(subscripts, tensor, name="", **options):
    """Checks the result against NumPy's SVD of the dense tensor, and gives it."""
    u, s, vh, discarded = result = plait.svd(subscripts, tensor, **options)
    whole, (left, right) = dense(tensor), subscripts.split("->")[1].split(",")
    matrix = np.einsum(f"{subscripts.split('->')[0]}->{(left + right).replace('k', '')}", whole)
    expected = np.linalg.svd(matrix := matrix.reshape(dense(u).size // s.shape[0], -1), compute_uv=False)
    norm, values = np.linalg.norm(expected) or 1, dense(s)
    error = tolerance(u.dtype, max(matrix.shape))
    assert u.dtype == vh.dtype and s.dtype == np.finfo(u.dtype).dtype and type(discarded) is float
    assert abs(np.sort(values)[::-1] - expected[: len(values)]).max() <= error * expected[0], name
    for part in s.blocks.values() if isinstance(s, plait.BlockTensor) else [s]:
        assert (np.diff(host(part), append=0) <= 0).all(), name
    assert_orthonormal(dense(u), left.index("k"), u.dtype, name)
    assert_orthonormal(dense(vh), right.index("k"), u.dtype, name)
    residual = np.linalg.norm(product(subscripts, dense(u), dense(vh), values) - whole) / norm
    assert abs(residual - np.linalg.norm(expected[len(values) :]) / norm) <= error, name
    assert abs(residual - discarded**0.5) <= error, name
    return result


def checked_qr(subscripts, tensor, name="", **options):
    q, r = plait.qr(subscripts, tensor, **options)
    whole = dense(tensor)
    assert_orthonormal(dense(q), subscripts.split("->")[1].index("k"), q.dtype, name)
    residual = np.linalg.norm(product(subscripts, dense(q), dense(r)) - whole)
    assert residual <= tolerance(q.dtype, max(whole.shape, default=1)) * np.linalg.norm(whole), name
    return q, r


def two_sites(rng, device, dtype="float64", bond=(2, 5, 7, 3, 1)):
    """Gives a tensor astb whose charges obey a + s + t = b."""
    charges = itertools.product(range(len(bond)), (0, 1), (0, 1))
    shapes = {(a, s, t, a + s + t): (bond[a], 1 + s, 2, bond[(a + s + t) % len(bond)]) for a, s, t in charges}
    return plait.BlockTensor.from_blocks({key: random(rng, shape, dtype) for key, shape in shapes.items()}, device)


def with_spectra(rng, device, *spectra):
    blocks = {(key, key): with_spectrum(rng, (len(each) + 1, len(each)), each) for key, each in enumerate(spectra)}
    return plait.BlockTensor.from_blocks(blocks, device)


def check_hard_matrices(place, rng, shape, dtype):
    for name, matrix in hard_matrices(rng, shape, dtype):
        assert checked_svd("ij->ik,kj", place.array(matrix), name)[1].shape == (min(shape),)
        r = host(checked_qr("ij->ik,kj", place.array(matrix), name)[1])
        assert r.dtype == dtype and not np.tril(r, -1).any(), name
        assert (r.diagonal().real >= 0).all() and not r.diagonal().imag.any(), name


@every_dtype
@pytest.mark.parametrize("shape", [(1, 1), (7, 1), (2, 9), (33, 20), (21, 40)], ids=str)
def test_hard_matrices(place, rng, shape, dtype):
    check_hard_matrices(place, rng, shape, dtype)


@pytest.mark.gpu
@every_dtype
@pytest.mark.parametrize("shape", [(83, 83), (117, 118), (128, 128), (5000, 3)], ids=str)
def test_the_largest_matrices_that_fit_a_block(cupy, rng, monkeypatch, shape, dtype):
    for costs in "_QR", "_SVD":
        monkeypatch.setattr(small, costs, getattr(small, costs)._replace(start=1))
    check_hard_matrices(cupy, rng, shape, dtype)


@pytest.mark.gpu
@every_dtype
@pytest.mark.parametrize("method", ["polar", "gesvd"])
@pytest.mark.parametrize("shape", [(1, 1), (30, 21), (257, 130), (200, 331), (3, 5000)], ids=str)
def test_each_method_of_the_libraries(cupy, rng, monkeypatch, shape, method, dtype):
    for costs in "_QR", "_SVD":
        monkeypatch.setattr(small, costs, getattr(small, costs)._replace(product=1))
    monkeypatch.setattr(cusolver.svd, "_methods_for_large", lambda problem, tall: [method])
    check_hard_matrices(cupy, rng, shape, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "dtype"), [((1100, 1030), "float64"), ((530, 4100), "complex64")], ids=str)
def test_large_matrices_need_no_second_method(cupy, rng, monkeypatch, shape, dtype):
    monkeypatch.setattr(cusolver.svd, "_GESVD_SECONDS", 1)
    matrix = cupy.array(with_spectrum(rng, shape, np.logspace(0, -20, min(shape)), dtype))
    with mock.patch.object(Solver, "svd", side_effect=AssertionError):
        checked_svd("ij->ik,kj", matrix, max_rank=500)


@pytest.mark.gpu
def test_threads_may_call_at_once(rng):
    tensors = [two_sites(rng, "cuda", bond=(70, 75, 72 + each)) for each in range(3)]
    with ThreadPoolExecutor() as threads:
        assert all(threads.map(lambda tensor: checked_svd(SPLIT, tensor, max_rank=99)[1].shape == (99,), tensors))


@pytest.mark.parametrize(
    "subscripts", [SPLIT, "astb->kbs,atk", "astb->tka,bks", "astb->k,bkast", "astb->satbk,k", "astb->bk,kast"]
)
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_any_order_of_indices(place, rng, subscripts, dtype):
    array = place.array(random(rng, (5, 6, 2, 4), dtype))[::-1, ::2]
    blocks = two_sites(rng, place.device, dtype)
    for tensor in array, array.transpose(2, 0, 3, 1), blocks, blocks.conj().transpose(2, 0, 3, 1):
        before = dense(tensor)
        checked_svd(subscripts, tensor)
        checked_svd(subscripts, tensor, max_rank=2)
        checked_qr(subscripts, tensor)
        assert (dense(tensor) == before).all()


@pytest.mark.gpu
@every_dtype
def test_large_and_small_groups_side_by_side(cupy, rng, dtype):
    tensor = two_sites(rng, "cuda", dtype, (2, 30, 70, 75, 60, 9, 1))
    with (stream := cupy.cuda.Stream(non_blocking=True)):
        results = [checked_svd(SPLIT, tensor, max_rank=300, label=sum) for _ in range(2)]
        checked_qr(SPLIT, tensor)
        assert (results[0][0].data == results[1][0].data).all()
    stream.synchronize()


def test_random_patterns_of_blocks(place, rng):
    for _ in range(12):
        sectors = [dict(enumerate(rng.integers(0, 4, 6).tolist())) for _ in range(3)]
        keys = [(0, 0, 0), *{tuple(key) for key in rng.integers(1, 6, (rng.integers(12), 3)).tolist()}]
        layout = plait.BlockLayout([each | {0: 2} for each in sectors], keys, rng.permutation(3))
        tensor = plait.BlockTensor(layout, place.array(random(rng, layout.size)))
        for label in None, lambda keys: "all":
            u, _, vh, _ = checked_svd("abc->akc,bk", tensor, max_rank=7, label=label)
            assert (u.sectors[0], vh.sectors[0], u.sectors[2]) == tensor.sectors
            checked_qr("abc->bk,cka", tensor, label=label)


def test_a_chain_of_blocks_is_one_group(rng):
    rows, columns = rng.permutation(40).tolist(), rng.permutation(41).tolist()
    blocks = {(rows[at], columns[at + step]): random(rng, (1, 1)) for at in range(40) for step in (0, 1)}
    assert checked_svd("ij->ik,kj", plait.BlockTensor.from_blocks(blocks))[1].sectors == ({0: 40},)


def test_labels(place, rng):
    tensor = two_sites(rng, place.device)
    u, s, vh, _ = checked_svd(SPLIT, tensor, label=sum)
    assert [*s.sectors[0]] == [*range(6)] and u.sectors[2] == vh.sectors[0] == s.sectors[0]
    assert all(a + s == k for a, s, k in u.blocks) and all(k + t == b for k, t, b in vh.blocks)
    q, _ = checked_qr("astb->sak,ktb", tensor, label=lambda keys: f"charge {keys[0] + keys[1]}")
    assert all(k == f"charge {a + s}" for s, a, k in q.blocks)
    merged = checked_svd(SPLIT, tensor, max_rank=20, label=lambda keys: sum(keys) % 2)[1]
    assert [*merged.sectors[0]] == [0, 1] and merged.shape == (20,)
    with pytest.raises(ValueError, match=r"label gives 0 for the row \(0, 1\) and 1 for \(1, 0\)"):
        plait.svd(SPLIT, tensor, label=lambda keys: keys[0])
    with pytest.raises(TypeError, match="takes one tuple"):
        plait.qr(SPLIT, tensor, label=lambda a, s: a + s)
    with pytest.raises(TypeError, match="cannot be sorted"):
        plait.qr(SPLIT, tensor, label=lambda keys: sum(keys) or "none")


@pytest.mark.parametrize(("absorb", "powers"), [("left", (1, 0)), ("right", (0, 1)), ("both", (0.5, 0.5))])
def test_absorb(place, rng, absorb, powers):
    for tensor in two_sites(rng, place.device, "complex128"), place.array(random(rng, (3, 2, 4, 5))):
        u, s, vh, discarded = plait.svd(SPLIT, tensor, max_rank=5)
        left, nothing, right, same = plait.svd(SPLIT, tensor, max_rank=5, absorb=absorb)
        assert nothing is None and same == discarded
        np.testing.assert_allclose(dense(left), dense(u) * dense(s) ** powers[0], atol=1e-13)
        np.testing.assert_allclose(dense(right), dense(vh) * dense(s)[:, None, None] ** powers[1], atol=1e-13)


@pytest.mark.parametrize(
    ("options", "sectors"),
    [
        ({}, {0: 3, 1: 2, 2: 2}),
        ({"max_rank": 100}, {0: 3, 1: 2, 2: 2}),
        ({"max_rank": 5}, {0: 2, 1: 2, 2: 1}),
        ({"max_rank": 4}, {0: 1, 1: 1}),
        ({"max_rank": 3}, {0: 1, 1: 1}),
        ({"max_rank": 1}, {1: 1}),
        ({"cutoff": 0.9 / 38.25}, {0: 3, 1: 2, 2: 1}),
        ({"cutoff": 10 / 38.25}, {0: 2, 1: 2, 2: 1}),
        ({"cutoff": 10 / 38.25, "max_rank": 4}, {0: 1, 1: 1}),
        ({"cutoff": 1}, {1: 1}),
    ],
    ids=str,
)
def test_truncation_keeps_a_multiplet_together(place, rng, options, sectors):
    tensor = with_spectra(rng, place.device, [3, 2, 1], [4, 2], [2, 0.5])
    u, s, vh, discarded = checked_svd("ij->ik,kj", tensor, **options)
    assert s.sectors == (sectors,) and [*u.blocks] == [*vh.blocks] == [(key, key) for key in sectors]
    assert "max_rank" in options or discarded <= options.get("cutoff", 0)


@pytest.mark.parametrize("size", [6, 150])
def test_a_leading_multiplet_is_split_with_a_warning(place, rng, size):
    tensor = with_spectra(rng, place.device, np.ones(size), [1, 0.5])
    for max_rank in 1, size:
        with pytest.warns(RuntimeWarning, match=f"more than max_rank={max_rank} of the largest"):
            assert checked_svd("ij->ik,kj", tensor, max_rank=max_rank)[1].shape == (max_rank,)
    assert plait.svd("ij->ik,kj", tensor, cutoff=0.9)[1].shape == (size + 1,)


def test_noise_is_no_multiplet(place, rng):
    with warnings.catch_warnings(action="error"):
        for matrix in with_spectrum(rng, (30, 30), [2, 1]), np.diag([1.0] + [0] * 29), np.zeros((30, 30)):
            assert checked_svd("ij->ik,kj", place.array(matrix), max_rank=12)[1].shape == (12,)
        assert plait.svd("ij->ik,kj", place.array(np.zeros((4, 4))), cutoff=1e-9)[1].shape == (1,)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_crowded_spectrum_of_pairs_keeps_nearly_max_rank(rng, dtype):
    exact = np.logspace(0, -20, 4000)
    values = np.concatenate([exact, exact * (1 + 4 * float(np.finfo(dtype).eps) * rng.random(4000))])
    for max_rank in range(101, 8000, 106):
        counts = Limits(max_rank, 0).cut(values, np.array([4000, 4000]), np.dtype(dtype)).counts
        assert max_rank - 12 <= counts.sum() <= max_rank
        assert counts[0] == counts[1] or exact[counts[0]] < 200 * np.finfo(dtype).eps


@every_dtype
@pytest.mark.parametrize("size", [5, 140])
def test_huge_and_tiny_scales(place, rng, dtype, size):
    limits, matrix = np.finfo(dtype), rng.integers(-8, 9, (size + 1, size)).astype(dtype)
    _, s, _, discarded = plait.svd("ij->ik,kj", place.array(matrix), max_rank=3)
    r = dense(plait.qr("ij->ik,kj", place.array(matrix))[1])
    for exponent in limits.maxexp - 9, limits.minexp - 4:  # the second makes them subnormal
        scaled, error = place.array(matrix * 2.0**exponent), 100 * tolerance(dtype, size)
        _, found, _, share = plait.svd("ij->ik,kj", scaled, max_rank=3)
        np.testing.assert_allclose(np.ldexp(dense(found), -exponent), dense(s), rtol=error)
        assert share == pytest.approx(discarded, rel=error)
        absorbed = dense(plait.svd("ij->ik,kj", scaled, max_rank=3, absorb="left")[0])
        np.testing.assert_allclose(np.linalg.norm(np.ldexp(abs(absorbed), -exponent), axis=0), dense(s), rtol=error)
        found = np.ldexp(dense(plait.qr("ij->ik,kj", scaled)[1]).real, -exponent)
        np.testing.assert_allclose(found, r.real, atol=error * abs(r).max())


@every_dtype
@pytest.mark.parametrize("function", [plait.svd, plait.qr])
def test_what_is_not_finite_is_refused(place, rng, function, dtype):
    for size, bad in itertools.product((3, 150), (np.nan, np.inf, -np.inf)):
        matrix = np.zeros((size, size), dtype)
        matrix[-1, 1] = bad
        with pytest.raises(ValueError, match="a NaN or an infinity"):
            function("ij->ik,kj", plait.BlockTensor.from_blocks({(0, 0): matrix[:1, :1], (1, 1): matrix}, place.device))
    with pytest.raises(ValueError, match="overflows"):
        function("ij->ik,kj", place.array(np.full((9, 2), np.finfo(dtype).max / 2, dtype)))


def test_empty_tensors(place):
    u, s, vh, discarded = plait.svd("abc->kab,ck", place.array(np.ones((2, 0, 3))), max_rank=1, cutoff=0.1)
    assert (u.shape, s.shape, vh.shape, discarded) == ((0, 2, 0), (0,), (3, 0), 0)
    assert [each.shape for each in plait.qr("ab->ak,kb", place.array(np.ones((2, 0))))] == [(2, 0), (0, 0)]
    for blocks in {}, {(0, 1): np.ones((2, 0))}:
        tensor = plait.BlockTensor.from_blocks(blocks, place.device, sectors=[{0: 2}, {0: 3, 1: 0}])
        u, s, vh, discarded = plait.svd("ab->ak,kb", tensor, max_rank=1, label=sum)
        assert (u.shape, s.shape, vh.shape, discarded, len(u.blocks)) == ((2, 0), (0,), (0, 3), 0, 0)
        assert [each.shape for each in plait.qr("ab->ak,kb", tensor)] == [(2, 0), (0, 3)]
    checked_svd("->k,k", place.array(-3.0))


@pytest.mark.parametrize(("given", "taken"), [("int32", "float64"), ("bool", "float64"), ("float16", "float32")])
def test_other_types_are_promoted(place, given, taken):
    matrix = place.array([[1, 0, 2], [3, 1, 0]], given)
    for tensor in matrix, plait.BlockTensor.from_blocks({(0, 0): matrix}):
        assert checked_svd("ij->ik,kj", tensor)[0].dtype == checked_qr("ij->ik,kj", tensor)[0].dtype == taken


def test_tensors_of_pytorch(place, rng):
    torch = pytest.importorskip("torch")
    array = torch.tensor(random(rng, (3, 2, 2, 4), "complex128"), device=place.device).conj()
    blocks = two_sites(rng, "cpu")
    blocks = blocks.with_data(torch.tensor(blocks.data, device=place.device))
    for tensor, data in (array, lambda each: each), (blocks, lambda each: each.data):
        (u, s, vh, _), (q, r) = plait.svd(SPLIT, tensor), plait.qr(SPLIT, tensor)
        assert all(type(data(each)) is torch.Tensor and data(each).device == array.device for each in (u, s, vh, q, r))
        np.testing.assert_allclose(product(SPLIT, dense(u), dense(vh), dense(s)), dense(tensor), atol=1e-13)
        np.testing.assert_allclose(product(SPLIT, dense(q), dense(r)), dense(tensor), atol=1e-13)
    for tensor in array.clone().requires_grad_(), blocks.with_data(blocks.data.requires_grad_()):
        for function in plait.svd, plait.qr:
            with pytest.raises(ValueError, match=f"requires a gradient, and {function.__name__} has none"):
                function(SPLIT, tensor)
            with torch.no_grad():
                assert function(SPLIT, tensor)[0].ndim == 3


@pytest.mark.gpu
def test_work_follows_the_stream_of_pytorch(rng):
    torch = pytest.importorskip("torch")
    matrix = random(rng, (200, 150))
    source, tensor = torch.tensor(matrix, device="cuda"), torch.zeros(200, 150, dtype=torch.float64, device="cuda")
    plait.svd("ij->ik,kj", source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        left, _, right, _ = plait.svd("ij->ik,kj", tensor.copy_(source), absorb="both")
        np.testing.assert_allclose(host(left @ right), matrix, atol=1e-12)


def test_arrays_of_jax(place, rng):
    jax = pytest.importorskip("jax")
    device = jax.devices("cpu" if place.device == "cpu" else "gpu")[0]
    array = jax.device_put(random(rng, (3, 2, 2, 4), "float32"), device)
    results = *checked_svd(SPLIT, array)[:3], *checked_qr(SPLIT, array)
    assert all(isinstance(each, jax.Array) and each.devices() == {device} for each in results)


def test_lapack_recovers(rng):
    def failing(*drivers):
        def svd(*arguments, lapack_driver, real=scipy.linalg.svd, **options):
            if lapack_driver in drivers:
                raise np.linalg.LinAlgError
            return real(*arguments, lapack_driver=lapack_driver, **options)

        return mock.patch.object(scipy.linalg, "svd", svd)

    with failing("gesdd"):
        checked_svd(SPLIT, two_sites(rng, "cpu"))
    with failing("gesdd", "gesvd"), pytest.raises(np.linalg.LinAlgError, match="did not converge") as raised:
        plait.svd("ij->ik,kj", np.eye(2))
    assert isinstance(raised.value, plait.PlaitError)


@pytest.mark.gpu
@every_dtype
@pytest.mark.parametrize("fault", ["sweeps", "eigenvalues", "iteration", "orthogonality"])
def test_a_gpu_recovers(rng, monkeypatch, dtype, fault):
    shapes = (20, 9), (150, 140), (133, 160)
    tensor = plait.BlockTensor.from_blocks(
        {(at, at): random(rng, each, dtype) for at, each in enumerate(shapes)}, "cuda"
    )
    monkeypatch.setattr(small, "MOST_SWEEPS", 1)
    monkeypatch.setattr(cusolver.svd, "_GESVD_SECONDS", 1)
    if fault == "eigenvalues":
        monkeypatch.setattr(Solver, "eigh", lambda *arguments: False)
    if fault == "iteration":  # which nothing reports, so only the check of the result can find it
        monkeypatch.setattr(polar, "steps_for", lambda dtype: [(1.5, 0.5)] * 5)
    if fault == "orthogonality":

        def eigh(solver, matrix, values, real=Solver.eigh):
            has_converged = real(solver, matrix, values)
            matrix[1] += matrix[0] / 100
            return has_converged

        monkeypatch.setattr(Solver, "eigh", eigh)
    with mock.patch.object(Solver, "svd", autospec=True, side_effect=Solver.svd) as gesvd:
        checked_svd("ij->ik,kj", tensor, max_rank=279)
    assert gesvd.call_count == (0 if fault == "sweeps" else 3)
    if fault != "sweeps":
        monkeypatch.setattr(Solver, "svd", lambda *arguments: False)
        with pytest.raises(np.linalg.LinAlgError, match="did not converge"):
            plait.svd("ij->ik,kj", tensor)


@pytest.mark.gpu
def test_a_gpu_with_slow_products_takes_gesvd(cupy, rng, monkeypatch):
    monkeypatch.setattr(type(open_gpu()), "products_a_second", lambda gpu, dtype: 1e10)
    monkeypatch.setattr(Solver, "eigh", mock.Mock(side_effect=AssertionError))
    checked_svd("ij->ik,kj", cupy.array(random(rng, (131, 150))))


@pytest.mark.parametrize(
    ("subscripts", "options", "error", "message"),
    [
        ("ij", {}, ValueError, "needs '->' and then two factors"),
        ("ij->ik,kl,lj", {}, ValueError, "two factors"),
        ("ij->ik,lj", {}, ValueError, "exactly one new index"),
        ("ij->i,j", {}, ValueError, "exactly one new index"),
        ("ij->ijk,kj", {}, ValueError, "'j' must be in exactly one factor"),
        ("ij->ik,k", {}, ValueError, "'j' must be in exactly one factor"),
        ("ii->ik,k", {}, ValueError, "'i' is repeated"),
        ("...j->...k,kj", {}, ValueError, "not a letter"),
        ("ijl->ik,kjl", {}, ValueError, r"names 3 axes, but the tensor has shape \(2, 2\)"),
        (np.eye(2), {}, TypeError, "takes subscripts"),
        ("ij->ik,kj", {"max_rank": 0}, ValueError, "would keep nothing"),
        ("ij->ik,kj", {"max_rank": 1.5}, TypeError, "not a whole number"),
        ("ij->ik,kj", {"cutoff": np.nan}, ValueError, "from 0 to 1"),
        ("ij->ik,kj", {"cutoff": -1}, ValueError, "from 0 to 1"),
        ("ij->ik,kj", {"cutoff": "small"}, TypeError, "not a real number"),
        ("ij->ik,kj", {"absorb": ["left"]}, ValueError, "choose from"),
        ("ij->ik,kj", {"label": sum}, ValueError, "has no sectors"),
    ],
)
def test_bad_arguments(subscripts, options, error, message):
    with pytest.raises(error, match=message) as raised:
        plait.svd(subscripts, np.eye(2), **options)
    assert isinstance(raised.value, plait.PlaitError)


@pytest.mark.parametrize("dtype", ["longdouble", "str", "object"])
def test_bad_types(dtype):
    with pytest.raises(TypeError, match="convert it to float32"):
        plait.qr("ij->ik,kj", np.eye(2).astype(dtype))
