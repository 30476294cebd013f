"""Sparse operands in any expression, against dense NumPy."""

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse

import plait
from tests.helpers import DTYPES, EVERY_VIEW, SMALL, both_ways, host, listed, random_sparse, random_values, refused
from tests.tensor.helpers import assert_einsum, chain, grid, scrambled
from tests.tensor.sparse.helpers import (
    NAMED,
    assert_mixed,
    dense_of,
    einsum,
    mixed_operands,
    placed,
    random_mixed_expression,
    unequal_extents,
)


@both_ways
@pytest.mark.parametrize("subscripts", NAMED)
def test_named_expressions(target, rng, planned, subscripts):
    for dtype in ("float32", "complex128"):
        sources = mixed_operands(rng, subscripts, unequal_extents(subscripts), dtype)
        assert_mixed(einsum(planned, subscripts, *placed(target, sources), backend=target.backend), subscripts, sources)


@pytest.mark.parametrize("seed", range(12))
def test_random_expressions(place, seed):
    rng = np.random.default_rng(seed)
    for _ in range(30):
        subscripts, extents = random_mixed_expression(rng, extents=(0, *[1, 2, 3, 4, 5, 7] * 4))
        sources = mixed_operands(rng, subscripts, extents, rng.choice(DTYPES), rng.choice([0, 0.2, 0.5, 0.5, 1]))
        operands = [
            scrambled(rng, place.xp, source)
            if isinstance(source, np.ndarray)
            else place.matrix(source.T).T
            if rng.random() < 0.3
            else place.matrix(source)
            for source in sources
        ]
        sources = [
            source if scipy.sparse.issparse(source) else host(own)
            for source, own in zip(sources, operands, strict=True)
        ]
        path = [tuple(rng.choice(left, 2, False).tolist()) for left in range(len(sources), 1, -1)]
        optimize = path if path and rng.random() < 0.5 else "auto"
        assert_mixed(einsum(rng.random() < 0.5, subscripts, *operands, optimize=optimize), subscripts, sources)


@pytest.mark.parametrize("name", EVERY_VIEW)
def test_views(place, rng, name):
    source, (shown, dense) = random_sparse(rng, (6, 6), "complex128", 0.5), EVERY_VIEW[name]
    a, x, expected = shown(place.matrix(source)), random_values(rng, (6, 3)), dense(source.toarray())
    for subscripts, others in [("ij,jk", [x]), ("ij,ik,jk->ij", [x, x]), ("ii->i", []), ("ij,ji", [expected])]:
        found = plait.einsum(subscripts, a, *map(place.array, others))
        assert_einsum(dense_of(found), subscripts, expected, *others)
    assert_einsum(plait.einsum("ij,jk,ki", a, a, a), "ij,jk,ki", *[expected] * 3)


def test_by_hand(place):
    a, x = place.matrix(SMALL), place.array([1.0, 2, 3])
    assert listed(plait.einsum("ij->i", a)) == [3, 3, 9]
    assert listed(plait.einsum("ii->i", a)) == [1, 3, 5]
    assert listed(plait.einsum("i,ij,j", x, a, x)) == 76
    assert listed(plait.einsum(a, [0, 1], a, [0, 1])) == 55
    assert listed(plait.einsum("...,...", a, a).values) == [1, 4, 9, 16, 25]
    assert listed(plait.einsum("i,ij,j->ij", x, a, x).values) == [1, 6, 12, 12, 45]


def test_a_pattern_is_structural_and_unstored_entries_touch_nothing(place):
    a, x = place.matrix(SMALL), place.array(np.where(SMALL, 0, np.nan))
    assert listed(plait.einsum("ij,ij->ij", a, x).values) == [0] * 5
    assert listed(plait.einsum("ij,ij", a, x)) == 0
    with_gaps, x = place.matrix([[1.0, 2, 0], [3, 4, 0], [0, 0, 0]]), place.array([1, 1, np.inf])
    for subscripts, expected in {"ij,j->": 10, "ij,i->": 10, "ij,i->i": [3, 7, 0], "ii,i->": 5}.items():
        assert listed(plait.einsum(subscripts, with_gaps, x)) == expected
    cancelling = plait.einsum("ij,jk", place.matrix([[1.0, 1]]), place.matrix([[1.0], [-1]]))
    assert (cancelling.nnz, listed(cancelling.values)) == (1, [0])
    infinite = place.matrix([[np.inf, 0], [0, 1]])
    assert listed(plait.einsum("ij,jk,ik->ik", infinite, infinite, place.matrix(np.ones((2, 2)))).values) == [
        np.inf,
        0,
        0,
        1,
    ]


@pytest.mark.parametrize(
    ("subscripts", "shapes", "entries"),
    [
        ("IJ,ij->ij", [(1, 5), (4, 5)], lambda a: 4 * a.nnz),
        ("IJ,ij->ji", [(4, 1), (4, 5)], lambda a: 5 * a.nnz),
        ("IJ,ij->ij", [(1, 1), (4, 5)], lambda a: 20),
        ("IJ,ij->ij", [(4, 5), (1, 5)], lambda a: a.nnz),
        ("IJ,jk->ik", [(4, 1), (5, 3)], None),
        ("IJ,jk->ik", [(4, 5), (1, 3)], None),
    ],
)
def test_broadcasting(place, rng, subscripts, shapes, entries):
    source, x = random_sparse(rng, shapes[0], density=0.6 + (shapes[0] == (1, 1))), random_values(rng, shapes[1])
    found = plait.einsum(subscripts.lower(), place.matrix(source), place.array(x))
    assert found.nnz == entries(source) if entries else isinstance(found, place.xp.ndarray)
    assert_einsum(dense_of(found), subscripts.lower(), source.toarray(), x)


@pytest.mark.parametrize("subscripts", [chain(9), chain(200), grid(3), grid(4)], ids=["9", "200", "3x3", "4x4"])
def test_many_operands(place, rng, subscripts):
    shapes = [(3,) * len(term) for term in subscripts.partition("->")[0].split(",")]
    sources = [
        random_sparse(rng, shape, density=0.9) if len(shape) == 2 and at % 3 != 1 else random_values(rng, shape)
        for at, shape in enumerate(shapes)
    ]
    assert_einsum(plait.einsum(subscripts, *placed(place, sources)), subscripts, *map(dense_of, sources))


@both_ways
@pytest.mark.parametrize("subscripts", ["IJ,jk,kl->il", "IJ,ajb->aib", "IJ,ik,jk->ij", "IJ,JK->ik", "IJ,IJ->", "II->i"])
def test_out_and_scalars(place, rng, planned, subscripts):
    sources = mixed_operands(rng, subscripts, 9)
    operands = placed(place, sources)
    first = plait.einsum(subscripts.lower(), *operands, alpha=2j)
    assert_mixed(first, subscripts, sources, alpha=2j)
    out = first if isinstance(first, plait.SparseMatrix) else scrambled(rng, place.xp, host(first), writable=True)
    old = dense_of(out).copy()
    assert einsum(planned, subscripts, *operands, out=out, alpha=place.array(-3.0), beta=0.5) is out
    assert_mixed(out, subscripts, sources, alpha=-3, beta=0.5, old=old)
    out.set_values(np.full(out.nnz, np.nan)) if isinstance(out, plait.SparseMatrix) else out.fill(np.nan)
    assert_mixed(einsum(planned, subscripts, *operands, out=out), subscripts, sources)


@both_ways
def test_out_may_be_an_operand(place, rng, planned):
    sources = mixed_operands(rng, "IJ,ajb", {"i": 20, "j": 20, "a": 3, "b": 8})
    a, x = placed(place, sources)
    einsum(planned, "ij,ajb->aib", a, x, out=x[::-1])
    assert_mixed(x[::-1], "IJ,ajb->aib", sources)
    u = place.array(random_values(rng, (20, 300)))
    for limit in (None, 8000):
        before = a.to_scipy()
        einsum(planned, "ij,ik,k,jk->ij", a, u, u[0], u, out=a, beta=1, memory_limit=limit)
        assert_mixed(a, "IJ,ik,k,jk->ij", [before, host(u), host(u[0]), host(u)], beta=1, old=before.toarray())


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    "subscripts", ["IJ,jk->ik", "IJ,jk,kl->il", "IJ,ik,jk->ij", "IJ,ij->i", "IJ,JK,KL->il", "IJ->"]
)
def test_halves_are_rounded_once(place, rng, half, subscripts):
    operands = [each.astype(half) for each in placed(place, mixed_operands(rng, subscripts, 30, "float32"))]
    exact = [dense_of(each).astype(float) for each in operands]
    expected = np.einsum(subscripts.lower(), *exact, optimize=True)
    found = plait.einsum(subscripts.lower(), *operands)
    assert found.dtype == half
    np.testing.assert_allclose(
        dense_of(found).astype(float), expected, rtol=float(ml_dtypes.finfo(half).eps), atol=1e-4
    )
    out, old = found if found.ndim else place.array(found), dense_of(found).astype(float)
    plait.einsum(subscripts.lower(), *operands, out=out, alpha=0.5, beta=-1)
    np.testing.assert_allclose(
        dense_of(out).astype(float), expected / 2 - old, rtol=float(ml_dtypes.finfo(half).eps), atol=1e-4
    )


def test_promotion(place):
    a, large = place.matrix(SMALL, dtype="float32"), place.array(np.full((3, 3), 100, np.int8))
    found = plait.einsum("ij,jk,kl->il", a, large, large, optimize=[(1, 2), (0, 1)])
    assert (found.dtype, listed(found[:, 0])) == ("float32", [90_000, 90_000, 270_000])
    assert plait.einsum("ij,ik,jk->ij", a, large.astype(int), large).dtype == "float64"
    assert plait.einsum("ij,jk", a, 1j * a).dtype == "complex64"
    tiny = place.array([1, 2**-30, 0], "float32")
    assert (
        listed(plait.einsum("ij,j,i", place.matrix(np.ones((3, 3)), dtype="float32"), tiny, place.array([1.0, 0, 0])))
        == 1 + 2**-30
    )


@both_ways
def test_matrices_of_other_libraries_and_of_the_host(place, rng, planned):
    sources = mixed_operands(rng, "IJ,jk,KL->il", 5)
    assert_mixed(einsum(False, "ij,jk,kl->il", *sources, device=place.device), "IJ,jk,KL->il", sources)
    on_host = [plait.matrix(sources[0]), sources[1], plait.matrix(sources[2]).symmetric("lower")]
    found = einsum(planned, "ij,jk,ik->ik", *on_host, device=place.device)
    assert_einsum(dense_of(found), "ij,jk,ik->ik", *map(dense_of, on_host))
    assert isinstance(einsum(planned, "ij,jk->i", *on_host[:2], device=place.device), np.ndarray)


def test_jax_arrays_work_outside_jit(place, rng):
    jax = pytest.importorskip("jax")
    sources = mixed_operands(rng, "IJ,jk,kl->il", 5, "float32")
    a, (x, w) = (
        place.matrix(sources[0]),
        (jax.device_put(each, jax.devices("cpu" if place.device == "cpu" else "gpu")[0]) for each in sources[1:]),
    )
    found = plait.einsum("ij,jk,kl->il", a, x, w)
    assert isinstance(found, jax.Array)
    assert_mixed(found, "IJ,jk,kl->il", sources)


def test_refusals(place):
    a, x = place.matrix(SMALL), place.xp.ones((3, 2))
    with refused(ValueError, "operand 0 has shape .* 2 axes, but 3 indices"):
        plait.einsum("ijk,jl", a, x)
    with refused(ValueError, "index 'j' is 3 in operand 0.*but 2 in operand 1"):
        plait.einsum("ij,kj", a, x)
    with refused(TypeError, "gives a dense array"):
        plait.einsum("ij,jk", a, place.xp.ones((3, 3)), out=a)
    with refused(TypeError, "the result is sparse"):
        plait.einsum("ij,jk", a, a, out=place.xp.ones((3, 3)))
    with refused(ValueError, "the result's pattern"):
        plait.einsum("ij,jk", a, a, out=place.matrix(np.eye(3)))
    with refused(ValueError, r"gives shape \(3, 2\), but out has shape \(2, 3\)"):
        plait.einsum("ij,jk", a, x, out=x.T)
    with refused(TypeError, "out is float32"):
        plait.einsum("ij,jk", a, x, out=x.astype("float32"))
    with refused(ValueError, "there is no out"):
        plait.einsum("ij,jk", a, x, beta=1)
    with refused(ValueError, "runs on (a GPU|the CPU), but the work is on"):
        plait.einsum("ij,jk", a, x, backend="cublas" if place.device == "cpu" else "scipy")
    with refused(TypeError, "with a sparse operand it must be"):
        plait.einsum("ij,j", a, np.ones(3, np.longdouble))
