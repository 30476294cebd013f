"""float16 and bfloat16 matrices and operands: they are summed in float32, and rounded once."""

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg

import plait
from plait import SparseMatrix
from plait._kernels import kernel
from tests.compiling import assert_compiles
from tests.helpers import (
    EVERY_VIEW,
    LAYOUTS,
    SMALL,
    SMALL_X,
    both_ways,
    capturing,
    host,
    listed,
    random_sparse,
    random_values,
    refused,
    solvable,
)
from tests.runtime.test_frameworks import jax_for, torch_for

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

F16, BF16, F32, F64, C64, I8, I32 = map(np.dtype, ["f2", ml_dtypes.bfloat16, "f4", "f8", "c8", "i1", "i4"])
HALVES = [F16, BF16]


@pytest.fixture(params=HALVES, ids=str)
def half(request):
    return request.param


def wide(array):
    array = host(array)
    return array.astype("complex128" if array.dtype.kind == "c" else "float64")


def dense_of(a):
    return wide(a.to_scipy().toarray())


def operand(target, rng, shape, dtype):
    return target.array((4 * random_values(rng, shape)).astype(dtype))


def assert_rounded_once(found, dtype, expected, magnitude):
    """Within half a unit of its last place, and the error of a float32 sum of terms whose sizes add to `magnitude`."""
    assert (found.dtype, found.shape) == (dtype, expected.shape)
    last_place = float(ml_dtypes.finfo(dtype).eps) * abs(expected) + float(ml_dtypes.finfo(dtype).smallest_subnormal)
    assert (abs(wide(found) - expected) <= last_place / 2 + 16 * np.finfo(F32).eps * magnitude).all()


def assert_values(found, dtype, expected, magnitude):
    stored = host(found.row_indices), host(found.indices)
    assert found.nnz == np.count_nonzero(magnitude)
    assert_rounded_once(found.values, dtype, expected[stored], magnitude[stored])


def test_making_one(place, half, tmp_path):
    source = scipy.sparse.coo_array(SMALL)
    scipy.sparse.save_npz(tmp_path / "small.npz", source)
    csc, options = source.tocsc(), {"device": place.device}
    for a in (
        place.matrix(source, dtype=half.name),
        place.matrix(source, dtype=half.type),
        place.matrix(source).astype(half),
        plait.matrix(place.array(SMALL.astype(half))),
        plait.matrix(SMALL, dtype=half).to(place.device),
        plait.matrix(place.matrix(SMALL.T, dtype=half).T),
        plait.read_matrix(tmp_path / "small.npz", dtype=half, **options),
        SparseMatrix.from_csc(csc.indptr, csc.indices, csc.data.astype(half), (3, 3), **options),
        SparseMatrix.from_coo(source.row, source.col, source.data.astype(half), (3, 3), **options),
    ):
        assert a.dtype == a.values.dtype == a.diagonal().dtype == a.to("cpu").dtype == half
        assert (listed(wide(a.values)), listed(wide(a.diagonal()))) == ([1, 2, 3, 4, 5], [1, 3, 5])
        assert (a.to_scipy().dtype, listed(dense_of(a))) == (F32, listed(SMALL))
    assert half.name in repr(a)
    for other in (F16, BF16, F64, C64):
        assert (a.astype(other).dtype, listed(dense_of(a.astype(other)))) == (other, listed(SMALL))


def test_values_are_read_only(half):
    with pytest.raises(ValueError, match="WRITEABLE"):
        plait.matrix(SMALL, dtype=half).values.flags.writeable = True


@pytest.mark.gpu
def test_to_cupy(half):
    converted = plait.matrix(SMALL, dtype=half, device="cuda").to_cupy()
    assert (converted.dtype, listed(converted.data)) == (F32, [1, 2, 3, 4, 5])


def test_duplicates_are_summed_in_float32(place, half):
    zeros = np.zeros(4096, int)
    a = SparseMatrix.from_coo(zeros, zeros, np.ones(4096, half), (1, 1), device=place.device)
    assert (a.dtype, listed(wide(a.values))) == (half, [4096])
    a.assemble(place.array(np.r_[4097, np.full(4095, -1)], F32))  # no half holds the first
    assert (a.values.dtype, listed(wide(a.values))) == (half, [2])


@pytest.mark.parametrize("name", EVERY_VIEW)
def test_views(place, half, name, rng):
    a, x = place.matrix(random_sparse(rng, (12, 12)), dtype=half), operand(place, rng, (12, 4), half)
    view, dense = EVERY_VIEW[name][0](a), EVERY_VIEW[name][1](dense_of(a))
    dtype = C64 if dense.dtype.kind == "c" else half
    assert_rounded_once(view @ x, dtype, dense @ wide(x), abs(dense) @ abs(wide(x)))
    assert_rounded_once(view.diagonal(), dtype, np.diag(dense), abs(np.diag(dense)))
    assert_values(plait.matrix(view), dtype, dense, abs(dense))


def test_a_scale_is_not_rounded(place, half, rng):
    a, x = place.matrix(random_sparse(rng, (30, 30)), dtype=half), operand(place, rng, (30, 4), half)
    dense = np.tril(0.3 * dense_of(a), -1) + np.eye(30)
    found = (0.3 * a).triangle("lower", unit_diagonal=True) @ x
    assert_rounded_once(found, half, dense @ wide(x), abs(dense) @ abs(wide(x)))
    assert_values(plait.matrix(0.3 * a), half, 0.3 * dense_of(a), abs(dense_of(a)))


@both_ways
@pytest.mark.parametrize("transposed", [False, True], ids=["plain", "T"])
@pytest.mark.parametrize("width", [(), (8,)], ids=["vector", "matrix"])
def test_products(target, half, planned, transposed, width, rng):
    a = target.matrix(random_sparse(rng, (70, 70)), dtype=half)
    a, x, out = a.T if transposed else a, *(operand(target, rng, (70, *width), half) for _ in range(2))
    product, magnitude, old = dense_of(a) @ wide(x), abs(dense_of(a)) @ abs(wide(x)), wide(out)
    for _ in range(2):  # the second may take a shortcut
        assert_rounded_once(target.call(planned, a, x, alpha=0.3), half, 0.3 * product, magnitude)
        assert_rounded_once((0.3 * a) @ x, half, 0.3 * product, magnitude)
    target.call(planned, a, x, out=out, alpha=0.3, beta=-0.7)
    assert_rounded_once(out, half, 0.3 * product - 0.7 * old, magnitude + abs(old))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(target, layout, rng):
    a = target.matrix(random_sparse(rng, (20, 20)), dtype=F16)
    x, out = (LAYOUTS[layout](operand(target, rng, (20, 8), F16)) for _ in range(2))
    target.multiply(a, x, out=out)
    assert_rounded_once(out, F16, dense_of(a) @ wide(x), abs(dense_of(a)) @ abs(wide(x)))


@pytest.mark.parametrize("width", [(), (8,)], ids=["vector", "matrix"])
@pytest.mark.parametrize(
    ("values", "dense", "expected"),
    [(F16, BF16, F32), (BF16, F32, F32), (F32, BF16, F32), (F64, F16, F64), (BF16, C64, C64), (BF16, I8, BF16)],
    ids=str,
)
def test_promotion(target, values, dense, expected, width, rng):
    a, x = target.matrix(solvable(rng, 20), dtype=values), operand(target, rng, (20, *width), dense)
    assert_rounded_once(target.multiply(a, x), expected, dense_of(a) @ wide(x), abs(dense_of(a)) @ abs(wide(x)))
    solution = np.linalg.solve(np.tril(dense_of(a)), wide(x))
    found = target.run(False, plait.triangular_solve, a.triangle("lower"), x)
    assert_rounded_once(found, expected, solution, abs(solution).max())


def test_scalars_and_out_can_widen(place, half):
    a, x = place.matrix(SMALL, dtype=half), place.array(SMALL_X.astype(half))
    other = F16 if half == BF16 else BF16
    assert [(factor * a).dtype for factor in (2, 2.5, np.int8(2), np.float32(2), 2j)] == [half, half, half, F32, C64]
    assert plait.multiply(a, x, alpha=np.float64(2)).dtype == F64
    assert (a + a.astype(other)).dtype == (a @ a.astype(other)).dtype == F32
    assert listed(plait.multiply(a, x, out=place.xp.empty(3, F32), alpha=4097)) == [7 * 4097, 6 * 4097, 19 * 4097]
    with refused(TypeError, f"out is {other}.*the result is {half}"):
        plait.multiply(a, x, out=place.xp.empty(3, other))
    with refused(TypeError, f"out is {half}.*the result is float32"):
        plait.multiply(a, x.astype(F32), out=x)
    with refused(TypeError, "float8"):
        a @ np.ones(3, ml_dtypes.float8_e5m2)


@both_ways
def test_sums_are_in_float32(target, half, planned):
    """In a half, small terms vanish beside a large one, and in float16 the sum overflows before alpha scales it."""
    terms = np.r_[2.0**15, np.full(8192, 4), 2.0**15, -(2.0**15)][None]
    row, column = (target.matrix(each, dtype=half) for each in (terms, terms.T))
    u, ones = target.array(terms.astype(half)), target.array(np.ones((terms.size, 8), half))
    one, options = target.matrix([[1]], dtype=half), {"alpha": 2**-10}
    results = [
        *(target.call(planned, a, x, **options) for a in (row, column.T) for x in (ones, ones[:, 0])),
        target.run(planned, plait.sampled_multiply, one, u, ones[:, :1], **options).values,
        target.call(planned, row, plait.matrix(ones[:, :1]), **options).values,
    ]
    assert [(each.dtype, {*wide(each).flat}) for each in results] == [(half, {64})] * 6


@both_ways
@pytest.mark.parametrize("width", [(), (3,)], ids=["vector", "matrix"])
def test_solves(target, half, planned, width, rng):
    a, b = target.matrix(solvable(rng, 40), dtype=half), operand(target, rng, (40, *width), half)
    expected = np.linalg.solve(np.tril(dense_of(a)), 0.3 * wide(b))
    found = target.run(planned, plait.triangular_solve, a.triangle("lower"), b, alpha=0.3)
    assert_rounded_once(found, half, expected, abs(expected).max())
    with refused(ValueError, "row 1.* zero"):
        singular = SparseMatrix.from_coo([0, 1], [0, 1], [1, -0.0], (2, 2), dtype=half, device=target.device)
        target.run(planned, plait.triangular_solve, singular.triangle("lower"), b[:2])


@both_ways
def test_sampled_products(target, half, planned, rng):
    s = target.matrix(random_sparse(rng, (30, 20)), dtype=half)
    u, v, old = operand(target, rng, (30, 24), half), operand(target, rng, (24, 20), half), dense_of(s)
    product, magnitude = wide(u) @ wide(v), abs(wide(u)) @ abs(wide(v)) * (old != 0)
    assert_values(target.run(planned, plait.sampled_multiply, s, u, v), half, product, magnitude)
    assert_values(target.run(planned, plait.sampled_multiply, s.astype(F32), u, v), F32, product, magnitude)
    assert_values(target.run(planned, plait.sampled_multiply, s, u, v.astype(F32)), F32, product, magnitude)
    target.run(planned, plait.sampled_multiply, s, u, v, out=s, alpha=0.3, beta=-0.7)
    assert_values(s, half, 0.3 * product - 0.7 * old, magnitude)


@both_ways
def test_sums_and_products_of_two_matrices(target, half, planned, rng):
    a, b = (target.matrix(random_sparse(rng, (25, 25)), dtype=half) for _ in range(2))
    first, second = dense_of(a), dense_of(b).T
    total = target.run(planned, plait.add, a, b.T, alpha=0.3, beta=-0.7)
    assert_values(total, half, 0.3 * first - 0.7 * second, abs(first) + abs(second))
    target.run(planned, plait.add, a, b.T, out=total)
    assert_values(total, half, first + second, abs(first) + abs(second))

    product, magnitude = target.call(planned, a, b.T), abs(first) @ abs(second)
    assert_values(product, half, first @ second, magnitude)
    old = dense_of(product)
    target.call(planned, a, b.T, out=product, alpha=0.3, beta=-0.7)
    assert_values(product, half, 0.3 * first @ second - 0.7 * old, magnitude)


def test_no_entries(target, half):
    a, x = target.matrix(np.zeros((3, 3), half)), target.array(SMALL.astype(half))
    assert listed(wide(target.multiply(a, x, out=x.copy(), beta=2))) == listed(2 * SMALL)
    for result in (target.multiply(a, a), plait.add(a, a), plait.sampled_multiply(a, x, x, backend=target.backend)):
        assert (result.dtype, result.nnz) == (half, 0)


def test_plans_follow_new_values(target, half):
    a, x = target.matrix(SMALL, dtype=half), target.array(SMALL_X.astype(half))
    weights = target.array(np.ones(10, half))[::2]
    live = target.matrix(SMALL).with_values(weights)
    with target.plan(a.T, x) as plan, target.plan(live, x) as live_plan:
        assert listed(wide(live_plan(x))) == [4, 2, 4]
        a.set_values(np.array([2.0, 4, 6, 8, 10]))
        weights[...] = a.values
        assert (listed(wide(plan(x))), listed(wide(live_plan(x)))) == ([26, 12, 34], [14, 12, 38])
        assert live.dtype == live.values.dtype == live_plan(x).dtype == half


def test_iterative_solvers(half):
    a = plait.matrix(np.diag([1.0, 2, 3, 4]), dtype=half)
    largest = scipy.sparse.linalg.eigsh(plait.as_linear_operator(a), 1, v0=np.ones(4), return_eigenvectors=False)
    assert largest == pytest.approx([4], rel=1e-5)
    assert scipy.sparse.linalg.cg(a, np.full(4, 12.0))[0] == pytest.approx([12, 6, 4, 3])


@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
def test_pytorch(place, half, layout):
    torch = torch_for(place)
    dtype = getattr(torch, half.name)
    dense = torch.tensor(SMALL, dtype=dtype)
    tensor = dense.to_sparse(layout=getattr(torch, f"sparse_{layout}")).to(place.device)
    a, x = plait.matrix(tensor), torch.tensor(SMALL_X, dtype=dtype, device=place.device)
    assert a.dtype == place.matrix(SMALL, dtype=dtype).dtype == half
    with place.plan(a, x) as plan:
        for y in (a @ x, a @ x, plait.multiply(tensor, x), plan(x), plan(x, out=torch.empty_like(x))):
            assert (y.dtype, y.device, y.tolist()) == (dtype, x.device, [7, 6, 19])
    assert plait.multiply(a, x, out=x, beta=1).tolist() == [8, 8, 22]
    back = a.to_torch()
    assert (back.dtype, back.device, back.cpu().to_dense().tolist()) == (dtype, x.device, listed(SMALL))


def test_jax(place, half):
    jax, device = jax_for(place)
    a = place.matrix(SMALL, dtype=getattr(jax.numpy, half.name))
    y = a @ jax.device_put(SMALL_X.astype(half), device)
    assert (isinstance(y, jax.Array), y.dtype, y.tolist()) == (True, half, [7, 6, 19])


@pytest.mark.gpu
def test_host_operands_of_gpu_work(half):
    y = plait.multiply(plait.matrix(SMALL, dtype=half), SMALL_X.astype(half), device="cuda")
    assert (type(y), y.dtype, listed(wide(y))) == (np.ndarray, half, [7, 6, 19])


def test_plans_can_be_captured(gpu_target, half, cupy):
    a, x = gpu_target.matrix(SMALL, dtype=half), gpu_target.array(SMALL.astype(half))
    y, sampled, total, options = cupy.empty_like(x), plait.matrix(a), a + a, {"backend": gpu_target.backend}
    with (
        gpu_target.plan(a, x, out=y) as multiply,
        plait.plan(plait.sampled_multiply, a, x, x, out=sampled, **options) as sample,
        plait.plan(plait.add, a, a, out=total, **options) as add,
    ):
        with capturing(cupy) as graphs:
            multiply(x, out=y)
            sample(x, x, out=sampled)
            add(out=total, beta=3)
        x[...] = gpu_target.array((2 * SMALL).astype(half))
        graphs[0].launch()
        cupy.cuda.Device().synchronize()
        assert listed(wide(y)) == listed(2 * SMALL @ SMALL)
        assert (listed(dense_of(sampled)), listed(dense_of(total))) == (listed(4 * SMALL @ SMALL), listed(4 * SMALL))


INSTANCES = [
    instance
    for half in HALVES
    for instance in (
        *(kernel("select_values", I32, *types) for types in ((half, half), (half, F64), (half, C64), (F32, half))),
        *(kernel("add_dense", *types) for types in ((half, half), (half, F64), (half, C64), (F32, half))),
        *(kernel("solve_triangle", I32, *types) for types in ((half, half, F32), (half, C64, C64), (C64, half, C64))),
        kernel("scale_dense", half),
    )
]


@pytest.mark.parametrize("which", [0, -1], ids=["oldest", "newest"])
@pytest.mark.parametrize("instance", INSTANCES, ids=lambda instance: instance.instance)
def test_compiles(instance, which):
    pytest.importorskip("cuda.bindings", reason="`make kernels` installs NVRTC and runs these")
    from plait._runtime.cuda import compiler

    assert_compiles(instance, compiler.architectures()[which])
