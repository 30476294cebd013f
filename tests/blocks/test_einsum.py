"""einsum on block tensors, on every back end, against the dense contraction."""

import pickle
import re
import weakref
from collections import namedtuple
from string import ascii_letters

import numpy as np
import pytest
import scipy.sparse

import plait
from plait import BlockTensor
from tests.blocks.helpers import (
    assert_blocks,
    dense,
    keys_with_a_term,
    random_sectors,
    random_tensor,
    tensors_for,
    united_sectors,
)
from tests.conftest import contractor_for, on_gpu
from tests.helpers import host, random_values
from tests.tensor.helpers import chain, random_expression

SMALL = {0: 2, 1: 3, 2: 1}


@pytest.fixture(params=["numpy", *map(on_gpu, ["auto", "cublas", "cutensor"])])
def backend(request):
    return contractor_for(request.param)


def contracted(backend, subscripts, *operands, **options):
    """cuTENSOR has no batches of blocks and no scalars, and needs a megabyte of workspace. It says so."""
    try:
        return backend.einsum(subscripts, *operands, **options)
    except plait.PlaitError as error:
        if backend.backend != "cutensor" or not re.search(
            "exactly two|have elements|without axes|of workspace", str(error)
        ):
            raise
        return plait.einsum(subscripts, *operands, **options)


def test_by_hand(backend):
    a = BlockTensor.from_blocks({(0, "x"): [[1.0, 2]], (1, "y"): [[3.0], [4]], (1, "z"): [[9.0], [9]]}, backend.device)
    b = BlockTensor.from_blocks({("x", 5): [[1.0], [10]], ("y", 5): [[2.0]], ("y", 6): [[1.0, -1]]}, backend.device)
    c = backend.einsum("ij,jk->ki", a, b)
    assert {key: host(block).tolist() for key, block in c.blocks.items()} == {
        (5, 0): [[21]],
        (5, 1): [[6, 8]],
        (6, 1): [[3, 4], [-3, -4]],
    }
    assert c.sectors == ({5: 1, 6: 2}, {0: 1, 1: 2})
    assert c.device == backend.device


@pytest.mark.parametrize("dtype", ["float64", "complex128", "float32", "complex64"])
def test_random_expressions(backend, rng, dtype):
    """With diagonals, sums, batches, sectors that some operands lack, lazy views and dense operands."""
    for trial in range(60 if dtype == "float64" else 20):
        subscripts, labels = random_expression(rng, most_operands=4)
        sectors = {label: random_sectors(rng, (0, 1, 2) if trial % 7 == 0 else (1, 1, 2, 3), 3) for label in labels}
        terms, operands = subscripts.partition("->")[0].split(","), []
        for term in terms:
            own = {index: {k: size for k, size in sectors[index].items() if rng.random() < 0.9} for index in term}
            order = rng.permutation(len(term))
            stored = random_tensor(rng, [own[term[axis]] for axis in order], backend.device, dtype, 0.8)
            operands.append((stored.conj() if rng.random() < 0.3 else stored).transpose(np.argsort(order)))
        found = contracted(backend, subscripts, *operands)
        assert_blocks(found, subscripts, *operands)
        if subscripts.endswith(">"):
            assert np.shape(found) == ()
        else:
            assert [*found.blocks] == keys_with_a_term(subscripts, operands)
        if len(terms) > 1:
            known = united_sectors(",".join(terms[1:]), operands[1:])
            shape = [sum(known.get(index, {0: 2}).values()) for index in terms[0]]
            operands[0] = backend.array(random_values(rng, shape, dtype))
            assert_blocks(contracted(backend, subscripts, *operands), subscripts, *operands)


@pytest.mark.parametrize("dtype", ["float64", "complex128", "float32", "complex64"])
@pytest.mark.parametrize(
    ("subscripts", "sizes"),
    [
        ("ik,kj->ij", {"i": (1, 7, 150), "j": (3, 33, 70), "k": (2, 61)}),
        ("ki,jk->ji", {"i": (40, 129), "j": (9, 65), "k": (5, 50)}),
        ("akbl,lck->cab", {"a": (3, 14), "b": (2, 9), "c": (1, 60), "k": (3, 9), "l": (7,)}),
        ("bik,bkj->ibj", {"b": (1, 2), "i": (20, 120), "j": (60,), "k": (49,)}),
        ("xcb,xy->cyb", {"x": (2, 4), "y": (1, 4), "c": (3, 50), "b": (2, 41)}),
        ("yx,xb->yb", {"x": (1, 11), "y": (3, 5), "b": (1, 700)}),
        ("ik,kj->ij", {"i": (123,), "j": (62,), "k": (260, 281)}),
        ("ik,jk->ij", {"i": (2, 19), "j": (12,), "k": (700, 1100)}),
        ("ik,k->i", {"i": (1, 37), "k": (3, 300)}),
        ("ij,ij->", {"i": (3, 130), "j": (1, 70, 90)}),
        ("ijk->j", {"i": (90, 3), "j": (1, 2), "k": (70, 100)}),
    ],
)
def test_blocks_of_every_path(backend, rng, subscripts, sizes, dtype):
    sectors = {index: dict(enumerate(own)) for index, own in sizes.items()}
    operands = tensors_for(rng, subscripts, sectors, backend.device, dtype, fill=0.95)
    assert_blocks(contracted(backend, subscripts, *operands), subscripts, *operands)
    operands[-1 if dtype == "complex64" else 0] = operands[-1 if dtype == "complex64" else 0].conj()
    out = contracted(backend, subscripts, *operands)
    out = out if isinstance(out, BlockTensor) else backend.array(out)
    old = dense(out).copy()
    assert contracted(backend, subscripts, *operands, out=out, alpha=-2, beta=0.5) is out
    assert_blocks(out, subscripts, *operands, alpha=-2, beta=0.5, old=old)


def test_many_small_blocks(backend, rng):
    sectors = {index: dict(enumerate([1, 2, 2, 2, 3, 3, 2, 2])) for index in "abcd"}
    a, b = tensors_for(rng, "abc,cbd->da", sectors, backend.device, fill=0.4)
    assert_blocks(out := backend.einsum("abc,cbd->da", a, b), "abc,cbd->da", a, b)
    old = dense(out).copy()
    assert_blocks(backend.einsum("abc,cbd->da", a, b, out=out, beta=3), "abc,cbd->da", a, b, beta=3, old=old)
    assert np.array_equal(dense(backend.einsum("abc->cab", a)), dense(a).transpose(2, 0, 1))


@pytest.mark.parametrize(
    "dtypes",
    [("int8", "int8"), ("int32", "int64"), ("bool", "bool"), ("float16", "float16"), ("float32", "complex128")],
)
def test_types_are_numpy_s(anywhere, rng, dtypes):
    shapes = [random_tensor(rng, [SMALL, SMALL], fill=0.9) for _ in range(3)]
    tensors = [
        each.with_data(rng.integers(0, 6, each.data.shape).astype(dtypes[at % 2])) for at, each in enumerate(shapes)
    ]
    for subscripts, operands in [("ij,jk->ik", tensors[:2]), ("ij,jk,kl->l", tensors), ("ij->j", tensors[:1])]:
        expected = np.einsum(subscripts, *map(dense, operands))
        found = anywhere.einsum(subscripts, *(each.to(anywhere.device) for each in operands))
        assert found.dtype == expected.dtype
        if dtypes[0] == "float16":  # NumPy rounds every sum, and plait only the result
            expected = np.einsum(subscripts, *map(dense, operands), dtype=float).astype(np.float16)
        assert np.array_equal(dense(found), expected)


def test_a_scalar_may_widen_the_result(anywhere, rng):
    a, b = tensors_for(rng, "ij,jk", dict.fromkeys("ijk", SMALL), anywhere.device)
    assert_blocks(anywhere.einsum("ij,jk->ik", a, b, alpha=2j), "ij,jk->ik", a, b, alpha=2j)
    assert_blocks(anywhere.einsum("ij,jk->ik", a, b, alpha=anywhere.array(3.0)), "ij,jk->ik", a, b, alpha=3)


def test_an_absent_block_touches_nothing(backend):
    a = BlockTensor.from_blocks({(0, 0): [[2.0]], (0, 1): [[np.nan]], (1, 0): [[np.inf]]}, backend.device)
    b = BlockTensor.from_blocks({(0, 0): [[3.0]]}, backend.device, sectors=[{0: 1, 1: 1}] * 2)
    assert dense(backend.einsum("ij,jk->ik", a, b)).tolist() == [[6, 0], [np.inf, 0]]


def test_a_huge_shape_stays_in_blocks(anywhere):
    """Its combinations of sectors overflow 64 bits."""
    axes, keys = ascii_letters[:40], range(5)
    a = BlockTensor.from_blocks({(key,) * 40: np.full((1,) * 40, key + 1.0) for key in keys}, anywhere.device)
    assert float(anywhere.einsum(f"{axes},{axes}->", a, a)) == 55
    assert host(anywhere.einsum(f"{axes},{axes[::-1]}->{axes}", a, a).data).tolist() == [1, 4, 9, 16, 25]


def test_dense_operands_broadcast_and_add_axes(anywhere, rng):
    a = random_tensor(rng, [SMALL, SMALL], anywhere.device)
    for subscripts, shape in [("ij,jk->ik", (6, 4)), ("ij,ij->ji", (1, 6)), ("ij,ijk->k", (6, 6, 2)), ("ij,->i", ())]:
        x = anywhere.array(random_values(rng, shape[::-1], "float64")).T
        found = anywhere.einsum(subscripts, a, x)
        assert isinstance(found, BlockTensor) == (subscripts != "ij,ijk->k")
        np.testing.assert_allclose(dense(found), np.einsum(subscripts, dense(a), host(x)), atol=1e-13)
    assert anywhere.einsum("ij,jk->ik", a, np.ones((6, 4))).sectors == (SMALL, {0: 4})
    np.testing.assert_allclose(dense(anywhere.einsum(a, [0, ...], [...])), dense(a).sum(axis=0), atol=1e-13)


def test_out_keeps_its_layout_and_may_overlap(backend, rng):
    a, b = tensors_for(rng, "ij,jk", dict.fromkeys("ijk", SMALL), backend.device, fill=0.4)
    out = random_tensor(rng, [SMALL, SMALL], backend.device, fill=1).transpose()
    old = dense(out).copy()
    assert_blocks(backend.einsum("ij,jk->ik", a, b, out=out, beta=2), "ij,jk->ik", a, b, beta=2, old=old)
    out.data[:] = np.nan
    assert_blocks(backend.einsum("ij,jk->ik", a, b, out=out), "ij,jk->ik", a, b)
    before = out.copy()
    assert_blocks(backend.einsum("ij,jk->ki", out, b, out=out), "ij,jk->ki", before, b)

    wide = backend.xp.zeros((out.layout.size, 2))
    wide[:, 0] = before.data
    backend.einsum("ij,jk->ki", out.with_data(wide[:, 0]), b, out=out.with_data(wide[:, 1]))
    assert_blocks(out.with_data(wide[:, 1]), "ij,jk->ki", before, b)


def test_the_same_call_follows_new_values_and_repeats_its_bits(anywhere, rng):
    a, b = tensors_for(rng, "ik,jk", {"i": SMALL, "j": SMALL, "k": {0: 900, 1: 50}}, anywhere.device)
    first = host(anywhere.einsum("ik,jk->ij", a, b, deterministic=True).data)
    a.data[:] *= 2
    assert np.array_equal(host(anywhere.einsum("ik,jk->ij", a, b, deterministic=True).data), 2 * first)


@pytest.mark.parametrize("output", ["ad", "", "da"])
def test_a_memory_limit_slices(backend, rng, output):
    subscripts, sectors = f"ab,bce,ced->{output}", {index: {0: 3, 1: 7, 2: 2} for index in "abcde"}
    operands, seen = tensors_for(rng, subscripts, sectors, backend.device, fill=0.7), []
    options = {"memory_limit": 1500 if output else 400, "optimize": [(0, 1), (0, 1)]}
    found = contracted(backend, subscripts, *operands, progress=lambda *report: seen.append(report), **options)
    assert_blocks(found, subscripts, *operands)
    assert seen[-1][1] == seen[-1][2] > 1
    out = found if output else backend.array(found)
    old = dense(out).copy()
    contracted(backend, subscripts, *operands, out=out, alpha=2, beta=-3, **options)
    assert_blocks(out, subscripts, *operands, alpha=2, beta=-3, old=old)
    with pytest.raises(MemoryError, match="raise memory_limit"):
        plait.einsum(subscripts, *operands, memory_limit=1)


def test_the_order_follows_the_blocks_and_not_the_shapes(rng):
    """As dense matrices, the last two would go first."""
    wide, narrow = dict.fromkeys(range(40), 40), {0: 1500}
    diagonal = BlockTensor.from_blocks({(key, key): rng.random((40, 40)) for key in wide})
    corner = BlockTensor.from_blocks({(0, 0): rng.random((40, 40))}, sectors=[wide, wide])
    full = random_tensor(rng, [wide, narrow], fill=1)
    with plait.plan(plait.einsum, "ab,bc,cd->ad", corner, diagonal, full) as plan:
        assert "1. ab,bc->" in plan.explain() or "1. bc,ab->" in plan.explain()
        assert "Flops: 4.93e+06" in plan.explain()


def test_a_long_network(anywhere, rng):
    subscripts = chain(12)
    operands = [random_tensor(rng, [SMALL, SMALL], anywhere.device, fill=0.7) for _ in range(12)]
    assert_blocks(anywhere.einsum(subscripts, *operands), subscripts, *operands)


def test_mistakes_are_named(rng):
    a = random_tensor(rng, [SMALL, SMALL], fill=1)
    other, part = random_tensor(rng, [{1: 4}, SMALL]), BlockTensor.from_blocks({(0, 0): np.ones((2, 2))})
    for kind, message, arguments, options in [
        (ValueError, "sector 1 of index 'j' has the size 3 in operand 0, but 4 in operand 1", ("ij,jk", a, other), {}),
        (ValueError, "3 in operand 0, but 4 in out", ("ij->ij", a), {"out": other}),
        (ValueError, "size 4 in operand 0, but 3 in operand 0", ("ii", other), {}),
        (ValueError, "'j' is 5 in operand 1.*3 sectors add up to 6", ("ij,j", a, np.ones(5)), {}),
        (ValueError, r"shape \(6, 6\), so 2 axes", ("ijk", a), {}),
        (ValueError, r"block \(0, 1\) and 7 more, which out lacks", ("ij->ij", a), {"out": part}),
        (ValueError, "gives 1 axes, but out has 2", ("ij->i", a), {"out": a}),
        (TypeError, "out is a dense array", ("ij->ij", a), {"out": np.ones((6, 6))}),
        (ValueError, "lazy conjugate", ("ij->ij", a), {"out": (1j * a).conj()}),
        (TypeError, "out is float64", ("ij->ij", 1j * a), {"out": a}),
        (TypeError, "operand 1 is a sparse matrix", ("ij,jk", a, scipy.sparse.eye_array(6)), {}),
        (TypeError, "operand 0 is a sparse matrix", ("ij,jk", plait.eye(6), a), {}),
        (ValueError, "has no block tensors", ("ij->ij", a), {"backend": "cutensornet"}),
        (ValueError, "runs on a GPU", ("ij->ij", a), {"backend": "native"}),
        (ValueError, "there is no out", ("ij->ij", a), {"beta": 1}),
    ]:
        with pytest.raises(kind, match=message) as caught:
            plait.einsum(*arguments, **options)
        assert isinstance(caught.value, plait.PlaitError)


@pytest.mark.gpu
def test_operands_may_lie_on_the_host(rng, cupy):
    a, b = tensors_for(rng, "ij,jk", dict.fromkeys("ijk", SMALL))
    found = plait.einsum("ij,jk->ik", a, b, device="cuda")
    assert isinstance(found.data, np.ndarray)
    assert_blocks(found, "ij,jk->ik", a, b)
    found = plait.einsum("ij,jk->ik", a, b.to("cuda"))
    assert isinstance(found.data, cupy.ndarray)
    assert_blocks(found, "ij,jk->ik", a, b)


def test_an_axis_from_a_dense_operand_is_cut_by_later_sectors(backend, rng):
    spin, bond = {-1: 1, 1: 1}, {-1: 2, 1: 3}
    state = random_tensor(rng, [bond, spin, bond], backend.device, fill=1)
    gate, wide = (backend.array(rng.random((size, size))) for size in (2, 5))
    turned = pickle.loads(pickle.dumps(backend.einsum("asb,ts,bc->atc", state, gate, wide).to("cpu"))).to(
        backend.device
    )
    expected = np.einsum("asb,ts,bc->atc", dense(state), host(gate), host(wide))
    overlap = backend.einsum("atc,dtc->ad", turned, state)
    np.testing.assert_allclose(dense(overlap), np.einsum("atc,dtc->ad", expected, dense(state)))
    np.testing.assert_allclose(dense(turned.transpose() - state), expected.transpose() - dense(state))
    np.testing.assert_allclose(dense(plait.einsum("ata->t", turned)), np.einsum("ata->t", expected))
    assert np.array_equal(dense(plait.einsum("asb->asb", state, out=turned)), dense(state))
    with pytest.raises(ValueError, match="5 in operand 0, which has it from a dense array, but 2 in operand 1"):
        plait.einsum("atc,dce->atde", turned, state)


def test_long_sums_for_empty_blocks(anywhere):
    a = BlockTensor.from_blocks({(0, 0): np.ones((0, 5000)), (1, 1): np.ones((2, 3))}, anywhere.device)
    out = BlockTensor.from_blocks({(0,): np.ones(0), (1,): np.ones(2)}, anywhere.device)
    x = BlockTensor.from_blocks({(0,): np.ones(5000)}, anywhere.device)
    assert host(plait.einsum("ab,b->a", a, x, out=out, beta=3).data).tolist() == [3, 3]


def test_a_result_has_the_keys_of_its_own_call():
    for key in [(1, 0), namedtuple("Charges", "n sz")(1, 0), (1.0, 0.0)]:
        a = BlockTensor.from_blocks({(key, key): np.eye(2)})
        assert repr(plait.einsum("ab,bc", a, a).layout.keys) == repr(((key, key),))


def test_large_layouts_are_not_kept_for_long(monkeypatch):
    monkeypatch.setattr("plait._einsum.blocks.single._LARGE_BYTES", 0)
    layouts = weakref.WeakSet()
    for key in range(20):
        layouts.add((a := BlockTensor.from_blocks({(key, "kept"): np.eye(2)})).layout)
        plait.einsum("ab,ab", a, a)
    assert len(layouts) == 8
