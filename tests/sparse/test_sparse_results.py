"""Sums, products of two sparse matrices, and sampled products."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import plait
from tests.helpers import (
    DTYPES,
    EVERY_VIEW,
    LAYOUTS,
    SMALL,
    Target,
    assert_sparse,
    both_ways,
    host,
    listed,
    positions,
    random_sparse,
    random_values,
    refused,
    viewed,
    with_row_lengths,
)

densities = st.sampled_from([0, 0.1, 0.5, 1])


def check_pair(target, planned, sources, names, alpha=2, beta=-1):
    (a, first), (b, second) = (
        viewed(name, target.matrix(each), each) for name, each in zip(names, sources, strict=True)
    )
    in_a, in_b = (positions(name, each) for name, each in zip(names, sources, strict=True))
    if a.shape == b.shape:
        total = target.run(planned, plait.add, a, b, alpha=alpha, beta=beta)
        assert total.dtype == np.result_type(a.dtype, b.dtype)
        assert_sparse(total, alpha * first + beta * second, in_a | in_b, abs(alpha * first) + abs(beta * second))
    if a.shape[1] == b.shape[0]:
        product = target.run(planned, plait.multiply, a, b, alpha=alpha)
        assert (product.dtype, product.device) == (np.result_type(a.dtype, b.dtype), target.device)
        assert_sparse(product, alpha * first @ second, in_a @ in_b, abs(alpha * first) @ abs(second))


@both_ways
@pytest.mark.parametrize("name", EVERY_VIEW)
def test_sums_and_products_under_every_view(target, rng, planned, name):
    sources = random_sparse(rng, (17, 17), "complex128"), random_sparse(rng, (17, 17))
    check_pair(target, planned, sources, [name, "plain"])
    check_pair(target, planned, sources[::-1], ["T", name])


@both_ways
@pytest.mark.parametrize("first", DTYPES)
@pytest.mark.parametrize("second", DTYPES)
def test_types(target, rng, planned, first, second):
    check_pair(target, planned, [random_sparse(rng, (12, 12), dtype) for dtype in (first, second)], ["plain"] * 2)


@both_ways
@given(
    sizes=st.tuples(*[st.integers(0, 45)] * 3),
    fill=st.tuples(densities, densities),
    scalars=st.tuples(*[st.sampled_from([0, 1, -1, 2.5])] * 2),
)
def test_against_dense(target, planned, sizes, fill, scalars):
    rng = np.random.default_rng(sizes)
    for shapes in ((sizes[:2], sizes[1:]), (sizes[:2], sizes[:2])):
        sources = [random_sparse(rng, shape, density=density) for shape, density in zip(shapes, fill, strict=True)]
        check_pair(target, planned, sources, ["plain"] * 2, *scalars)


def test_operators(place):
    a, foreign = place.matrix(SMALL), scipy.sparse.coo_array(SMALL.T)
    for found, expected in [
        (a + a.T, SMALL + SMALL.T),
        (a - 2 * a.T, SMALL - 2 * SMALL.T),
        (a @ a, SMALL @ SMALL),
        (sum([a, a.T]), SMALL + SMALL.T),
        (a @ foreign, SMALL @ SMALL.T),
        (a - foreign, SMALL - SMALL.T),
        (foreign - a, SMALL.T - SMALL),
        (plait.multiply(foreign, a), SMALL.T @ SMALL),
    ]:
        assert (found.device, found.to_scipy().toarray().tolist()) == (a.device, expected.tolist())


@both_ways
@pytest.mark.parametrize("rows", [1, 40], ids=["alone", "among others"])
def test_a_computed_zero_stays_stored(target, planned, rows):
    a = target.matrix([[1.0, 2, 0], *[[4, 0, 0]] * (rows - 1)])
    b = target.matrix([[0, -2.0, 3], *[[0, 0, 5]] * (rows - 1)])
    assert listed(target.run(planned, plait.add, a, b).values) == [1, 0, 3, *[4, 5] * (rows - 1)]
    assert listed(target.run(planned, plait.add, a, a, beta=-1).values) == [0] * a.nnz
    assert listed(target.run(planned, plait.add, a, b, alpha=0).values) == [0, -2, 3, *[0, 5] * (rows - 1)]
    product = target.run(planned, plait.multiply, a, target.matrix([[0, 2, 1], [5, -1, 0], [0, 0, 0]]))
    assert (listed(product.indices[:3]), listed(product.values[:3])) == ([0, 1, 2], [10, 0, 1])


@both_ways
@pytest.mark.filterwarnings("ignore:invalid value")
def test_infinities_touch_only_their_own_entries(target, planned):
    a, b = target.matrix([[np.inf, 0], [0, 1]]), target.matrix([[0, 1], [1, 1]])
    assert listed(target.run(planned, plait.add, a, b).values) == [np.inf, 1, 1, 2]
    np.testing.assert_array_equal(host(target.run(planned, plait.add, a, b, alpha=0).values), [np.nan, 1, 1, 1])
    assert listed(target.run(planned, plait.multiply, a, b).values) == [np.inf, 1, 1]


@pytest.mark.parametrize("operation", [plait.add, plait.multiply])
def test_a_plan_keeps_the_pattern_and_reads_the_present_values(target, rng, operation):
    first, second = (random_sparse(rng, (25, 25)) for _ in range(2))
    a, b = target.matrix(first), target.matrix(second)
    plan = plait.plan(operation, a.T, b, alpha=2, backend=target.backend)
    c, x = plan(), target.xp.ones(25)
    earlier, follower = plan(), target.plan(c.T, x)
    before, stored = listed(earlier.values), c.to_scipy().toarray() != 0
    for values in (rng.integers(-1, 2, first.nnz), rng.random(first.nnz)):
        first.data, second.data = values.astype(float), rng.integers(-1, 2, second.nnz).astype(float)
        a.set_values(first.data)
        b.set_values(second.data)
        expected = (2 * first.T + second if operation is plait.add else 2 * first.T @ second).toarray()
        assert plan(out=c) is c
        assert_sparse(c, expected, stored, np.full(c.shape, 50))
        assert listed(follower(x)) == pytest.approx(expected.sum(axis=0))
    assert listed(earlier.values) == before
    assert c._view.storage.pattern is earlier._view.storage.pattern


def test_a_galerkin_product(target, rng):
    fine, prolongation = random_sparse(rng, (40, 40)), random_sparse(rng, (40, 9), density=0.1)
    a, p = target.matrix(fine), target.matrix(prolongation)
    first = target.plan(a, p)
    second = target.plan(p.T, ap := first())
    coarse = second()
    a.set_values(3 * fine.data)
    first(out=ap)
    second(out=coarse)
    np.testing.assert_allclose(
        coarse.to_scipy().toarray(), (3 * prolongation.T @ fine @ prolongation).toarray(), atol=1e-12
    )


@both_ways
def test_out_may_be_an_operand_or_scaled(target, planned):
    a, b, expected = target.matrix(SMALL), target.matrix(np.eye(3)), SMALL + 2 * np.eye(3)
    assert target.run(planned, plait.add, a, b, out=a, beta=2) is a
    assert a.to_scipy().toarray().tolist() == expected.tolist()
    target.run(planned, plait.multiply, a, a, out=a, beta=-1)
    assert a.to_scipy().toarray().tolist() == (expected @ expected - expected).tolist()
    wide = target.matrix(SMALL, dtype=complex)
    target.run(
        planned, plait.multiply, b, target.matrix(SMALL), out=wide, alpha=target.array(2j), beta=target.array(3.0)
    )
    assert listed(wide.values) == [(3 + 2j) * value for value in range(1, 6)]


def test_out_never_reaches_a_lent_array(target):
    data = target.array([1.0, 2, 3, 4, 5])
    c = plait.SparseMatrix.from_csr(target.array([0, 2, 3, 5]), target.array([0, 2, 1, 0, 2]), data, (3, 3), copy=False)
    target.run(False, plait.add, target.matrix(SMALL), target.matrix(SMALL), out=c)
    assert (listed(c.values), listed(data)) == ([2, 4, 6, 8, 10], [1, 2, 3, 4, 5])


def test_a_result_shares_nothing_with_another_librarys_matrix(target):
    source = target.matrix(SMALL).to_scipy() if target.device == "cpu" else target.matrix(SMALL).to_cupy()
    ones = target.xp.ones((3, 3))
    results = [
        target.run(False, plait.add, source, source),
        target.run(False, plait.sampled_multiply, source, ones, ones),
    ]
    lent = plait.matrix(source, copy=False)
    results += [target.run(False, plait.add, lent, lent), target.run(False, plait.sampled_multiply, lent, ones, ones)]
    del lent
    source.indices[:] = 0
    assert [listed(each.indices) for each in results] == [[0, 2, 1, 0, 2]] * 4


@both_ways
def test_columns_past_2_to_the_31(target, planned):
    far = 2**33
    a = plait.SparseMatrix.from_coo([0, 0, 1], [5, far, 7], [1, 2, 3], (2, far + 1), device=target.device)
    b = plait.SparseMatrix.from_coo([0, 1], [far, far - 1], [10, 20], (2, far + 1), device=target.device)
    total = target.run(planned, plait.add, a, b)
    assert (listed(total.indices), listed(total.values)) == ([5, far, 7, far - 1], [1, 12, 3, 20])
    product = target.run(planned, plait.multiply, target.matrix([[1, 2]]), total)
    assert (listed(product.indices), listed(product.values)) == ([5, 7, far - 1, far], [1, 6, 40, 12])


@both_ways
def test_a_memory_limit_changes_no_result(target, rng, planned):
    source = with_row_lengths(rng, [*rng.integers(0, 30, 2999), 400], 3000)
    a, expected = target.matrix(source), source @ source
    found = target.run(planned, plait.multiply, a, a, memory_limit=4e6).to_scipy()
    assert found.has_canonical_format and found.nnz == expected.nnz
    assert abs(found - expected).max() < 1e-12


@pytest.mark.parametrize("backend", ["scipy", pytest.param("cusparse", marks=pytest.mark.gpu)])
def test_a_memory_limit_below_one_row(backend):
    a = plait.matrix(np.ones((50, 50)), device="cpu" if backend == "scipy" else "cuda")
    with refused(MemoryError, "memory_limit=100"):
        plait.multiply(a, a, memory_limit=100, backend=backend)


@both_ways
def test_the_hosts_workspace_keeps_within_its_limit(rng, planned):
    source = with_row_lengths(rng, [10] * 5000, 5000)
    source.data[::1000] = 0
    a, limit = plait.matrix(source), 400_000
    tracemalloc.start()
    try:
        found = Target("scipy").run(planned, plait.multiply, a, a, memory_limit=limit)
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held > 10 * limit and peak - held < limit
    assert abs(found.to_scipy() - source @ source).max() < 1e-14


@both_ways
@pytest.mark.parametrize("size", [1e20, 1e-25])
def test_views_are_scaled_before_they_are_multiplied(target, planned, size):
    a = (1 / size) * target.matrix(size * np.array([[1, 2], [0, 3]], "float32"))
    assert listed(target.run(planned, plait.multiply, a, a).values) == pytest.approx([1, 8, 9], rel=1e-6)


@both_ways
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_very_long_row(target, rng, planned, deterministic):
    source = scipy.sparse.vstack(
        [random_values(rng, (1, 40_000)), scipy.sparse.eye_array(39_999, 40_000, k=1)], format="csr"
    )
    a, expected = target.matrix(source), source @ source
    c = target.run(planned, plait.multiply, a, a, deterministic=deterministic)
    target.run(planned, plait.multiply, a, a, out=c, alpha=2, beta=3, deterministic=deterministic)
    assert c.nnz == expected.nnz and abs(c.to_scipy() - 5 * expected).max() < 1e-13


@both_ways
def test_the_same_bits(target, rng, planned):
    a = target.matrix(with_row_lengths(rng, [*rng.integers(0, 90, 399), 400], 400, "float32"))
    u = target.array(random_values(rng, (400, 50), "float32"))
    for operation, operands in [
        (plait.multiply, (a.T, a)),
        (plait.add, (a.T, a)),
        (plait.sampled_multiply, (a.T, u, u.T)),
    ]:
        runs = (target.run(planned, operation, *operands, deterministic=True) for _ in range(4))
        assert len({host(each.values).tobytes() for each in runs}) == 1


@pytest.mark.slow
def test_real_matrices(target, workloads):
    for file in sorted((workloads / "real").glob("*.npz")):
        a, source = plait.read_matrix(file, device=target.device), scipy.sparse.csr_array(scipy.sparse.load_npz(file))
        if source.shape[0] != source.shape[1] or (target.device == "cpu" and source.nnz > 600_000):
            continue
        ones = scipy.sparse.csr_array((np.ones(source.nnz), source.indices, source.indptr), source.shape)
        x = np.random.default_rng(0).random(source.shape[0])
        for found, pattern, expected, magnitude in [
            (target.multiply(a, a), ones @ ones, source @ (source @ x), abs(source) @ (abs(source) @ x)),
            (
                target.run(False, plait.add, a, a.T),
                ones + ones.T,
                (source + source.T) @ x,
                (abs(source) + abs(source.T)) @ x,
            ),
        ]:
            found = found.to_scipy()
            pattern.sort_indices()
            assert np.array_equal(found.indptr, pattern.indptr) and np.array_equal(found.indices, pattern.indices)
            assert (abs(found @ x - expected) <= 1e-13 * magnitude).all()


@both_ways
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["plain", "H", "scaled", "unit lower", "symmetric upper"])
def test_sampled_products(target, rng, planned, dtype, name):
    source, u, v = random_sparse(rng, (19, 19)), random_values(rng, (19, 6), dtype), random_values(rng, (6, 19), dtype)
    view = EVERY_VIEW[name][0](target.matrix(source))
    found = target.run(planned, plait.sampled_multiply, view, target.array(u), target.array(v))
    assert found.dtype == dtype
    assert_sparse(found, u.astype(complex) @ v, positions(name, source), abs(u) @ abs(v))


@both_ways
@given(
    shape=st.tuples(st.integers(0, 25), st.integers(0, 25)),
    depth=st.sampled_from([0, 1, 2, 9, 70]),
    density=densities,
    layouts=st.tuples(*[st.sampled_from([*LAYOUTS])] * 2),
    scalars=st.tuples(st.sampled_from([1, 0, -2.5]), st.sampled_from([0, 1, 0.5])),
)
def test_sampled_products_against_dense(target, planned, shape, depth, density, layouts, scalars):
    rng = np.random.default_rng([*shape, depth])
    source, u, v = (
        random_sparse(rng, shape, density=density),
        random_values(rng, (shape[0], depth)),
        random_values(rng, (depth, shape[1])),
    )
    s, (alpha, beta), old = target.matrix(source), scalars, source.toarray()
    if not beta:
        s.set_values(np.full(s.nnz, np.nan))
    operands = (LAYOUTS[layout](target.array(each)) for layout, each in zip(layouts, (u, v), strict=True))
    assert target.run(planned, plait.sampled_multiply, s, *operands, out=s, alpha=alpha, beta=beta) is s
    assert_sparse(s, alpha * u @ v + beta * old, old != 0, abs(alpha * u) @ abs(v) + abs(old))


@both_ways
@pytest.mark.parametrize(
    ("dtypes", "expected"), [(("float32", "complex128"), "complex128"), (("int8", "float16"), "float64")]
)
def test_sampled_products_of_mixed_types_on_the_host(target, planned, dtypes, expected):
    u, v = (SMALL.astype(dtype) for dtype in dtypes)
    found = target.run(planned, plait.sampled_multiply, target.matrix(np.eye(3)), u, v)
    assert (found.dtype, found.device, listed(found.values)) == (expected, target.device, [9, 9, 33])


def test_a_sampled_plan_takes_other_layouts_and_refuses_other_shapes(target, rng):
    source, u, v = random_sparse(rng, (20, 30)), random_values(rng, (20, 8)), random_values(rng, (8, 30))
    operands = target.array(u), target.array(v)
    plan = plait.plan(plait.sampled_multiply, target.matrix(source), *operands, backend=target.backend)
    for layout in LAYOUTS.values():
        assert_sparse(plan(*map(layout, operands), alpha=2), 2 * u @ v, source.toarray() != 0, 2 * abs(u) @ abs(v))
    with refused(ValueError, r"V of shape \(8, 30\).*\(8, 29\)"):
        plan(operands[0], operands[1][:, 1:])
    with refused(TypeError, r"takes 2 dense operands \(U, V\)"):
        plan()
    assert target.backend in plan.explain()
    plan.close()
    with refused(ValueError, "closed"):
        plan(*operands)


@pytest.mark.gpu
@both_ways
def test_matrices_on_the_host_in_gpu_work(gpu_target, planned):
    on_host, out = plait.matrix(SMALL), plait.matrix(SMALL)
    assert gpu_target.run(planned, plait.add, on_host, gpu_target.matrix(SMALL)).device == "cuda:0"
    gpu_target.run(planned, plait.multiply, on_host, on_host, out=out, beta=1, device="cuda")
    assert (out.device, out.to_scipy().toarray().tolist()) == ("cpu", (SMALL @ SMALL + SMALL).tolist())
    with refused(ValueError, "work is on cpu.*matrix is on cuda:0"):
        plait.add(on_host, gpu_target.matrix(SMALL), device="cpu")


@pytest.mark.parametrize(
    ("attempt", "kind", "message"),
    [
        (lambda a, wide: a + wide, ValueError, r"\(3, 3\).*\(2, 3\)"),
        (lambda a, wide: a @ wide, ValueError, r"\(3, 3\).*\(2, 3\)"),
        (lambda a, wide: plait.add(a, 1), TypeError, "got a int"),
        (lambda a, wide: plait.add(SMALL, a), TypeError, "got a ndarray"),
        (lambda a, wide: plait.sampled_multiply(wide, SMALL, SMALL), ValueError, r"\(2, 3\).*\(3, 3\).*\(3, 3\)"),
        (lambda a, wide: plait.sampled_multiply(a, SMALL[:, :2], SMALL[:, :2]), ValueError, "pass V.T"),
        (lambda a, wide: plait.sampled_multiply(a, SMALL[0], SMALL[0]), ValueError, r"U has shape \(3,\)"),
        (lambda a, wide: plait.sampled_multiply(a, np.array(1.0), SMALL[0]), ValueError, r"U has shape \(\)"),
        (lambda a, wide: plait.sampled_multiply(SMALL, SMALL, SMALL), TypeError, "sparse matrix as S"),
        (lambda a, wide: plait.add(a, a, out=wide), ValueError, r"out has shape \(2, 3\).*\(3, 3\)"),
        (lambda a, wide: plait.add(a, a, out=a.T), ValueError, "view"),
        (lambda a, wide: plait.add(a, a, out=SMALL), TypeError, "result is sparse"),
        (lambda a, wide: plait.multiply(a, SMALL, out=a), TypeError, "result is dense"),
        (lambda a, wide: plait.add(a, a, out=a.astype("float32")), TypeError, "out is float32"),
        (lambda a, wide: plait.add(a, a, out=plait.matrix(SMALL[[1, 0, 2]], device=a.device)), ValueError, "pattern"),
        (lambda a, wide: plait.multiply(a, a, beta=1), ValueError, "no out"),
        (lambda a, wide: plait.multiply(a, a, memory_limit="1 GB"), TypeError, "number of bytes"),
        (lambda a, wide: plait.multiply(a, a, memory_limit=0), ValueError, "no room"),
        (lambda a, wide: plait.plan(plait.add, a, a)(a), TypeError, "takes no operands"),
        (lambda a, wide: plait.plan(plait.add, a, a)(alpha=1j), TypeError, "complex"),
    ],
)
def test_bad_calls(place, attempt, kind, message):
    a = place.matrix(SMALL)
    with refused(kind, message):
        attempt(a, place.matrix(SMALL[:2]))
    assert listed(a.values) == [1, 2, 3, 4, 5]
