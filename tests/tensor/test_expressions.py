import numpy as np
import pytest

import plait
from tests.helpers import DTYPES, both_ways, host, listed, random_values, refused
from tests.tensor.helpers import assert_einsum, chain, operands_for, published, random_expression, scrambled


def test_the_expressions_of_numpys_and_opt_einsums_tests(contractor, workloads, rng):
    cases = published(workloads, "einsum-tests")
    assert len(cases) == 69
    for case in cases:
        operands = operands_for(rng, case["expr"], case["extents"])
        assert_einsum(contractor.einsum(case["expr"], *contractor.arrays(*operands)), case["expr"], *operands)


def test_published_contractions_with_small_extents(contractor, workloads, rng):
    for case in published(workloads, "tccg", "dmrg", "peps", "user-report", "cutensor-sample"):
        if case["operands"] < 10 and len(case["extents"]) < 20:
            extents = {label: 3 + extent % 5 for label, extent in case["extents"].items()}
            operands = operands_for(rng, case["expr"], extents)
            assert_einsum(contractor.einsum(case["expr"], *contractor.arrays(*operands)), case["expr"], *operands)


@pytest.mark.parametrize("dtype", DTYPES)
def test_random_expressions_on_views(contractor, dtype):
    rng = np.random.default_rng(DTYPES.index(dtype))
    for _ in range(50):
        subscripts, extents = random_expression(rng)
        operands = [scrambled(rng, contractor.xp, each) for each in operands_for(rng, subscripts, extents, dtype)]
        assert_einsum(contractor.einsum(subscripts, *operands), subscripts, *operands)
        old = np.asarray(random_values(rng, [extents[label] for label in subscripts.partition("->")[2]], dtype))
        out = scrambled(rng, contractor.xp, old, writable=True)
        assert contractor.einsum(subscripts, *operands, out=out, alpha=-1.5, beta=0.5) is out
        assert_einsum(out, subscripts, *operands, alpha=-1.5, beta=0.5, old=old)


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
def test_random_pairs_with_longer_axes(contractor, dtype):
    rng = np.random.default_rng(7)
    for _ in range(25):
        extents = dict(zip("abcdef", rng.permutation([2, 3, 8, 9, 17, 24]).tolist(), strict=True))
        owners = {label: rng.choice(["AC", "BC", "AB", "ABC"], p=[0.35, 0.3, 0.25, 0.1]) for label in extents}
        a, b, c = ("".join(rng.permutation([label for label in extents if each in owners[label]])) for each in "ABC")
        operands = operands_for(rng, subscripts := f"{a},{b}->{c}", extents, dtype)
        assert_einsum(contractor.einsum(subscripts, *contractor.arrays(*operands)), subscripts, *operands)
        views = [scrambled(rng, contractor.xp, each) for each in operands]
        assert_einsum(contractor.einsum(subscripts, *views), subscripts, *views)


@both_ways
@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ij,jk", [(2, 3), (3, 4)]),
        ("ba", [(2, 3)]),
        ("aB", [(2, 3)]),
        ("ii", [(3, 3)]),
        ("iij->ji", [(3, 3, 2)]),
        (" i j , j k -> k i ", [(2, 3), (3, 4)]),
        ("...ij,...jk", [(5, 1, 2, 3), (4, 3, 2)]),
        ("i...,...i->...", [(3, 2, 1), (4, 3)]),
        ("i...i", [(3, 2, 4, 3)]),
        ("...,...", [(), (3,)]),
        ("ij->...ji", [(2, 3)]),
        ("ij,ij->ij", [(1, 3), (2, 1)]),
        ("ij,jk->ik", [(2, 1), (3, 4)]),
        ("bij,jb->bi", [(3, 30, 30), (30, 3)]),
        ("ijk,ilk->jl", [(20, 20, 2), (20, 20, 2)]),
        ("ij,j->", [(1, 1), (1,)]),
        (",", [(), ()]),
        ("", [()]),
        ("ij,jk->ik", [(2, 0), (0, 3)]),
        ("ij,jk->ik", [(0, 2), (2, 3)]),
        ("ij,j,k->k", [(2, 0), (1,), (3,)]),
        ("i->", [(0,)]),
    ],
)
def test_numpys_meaning(contractor, planned, rng, subscripts, shapes):
    operands = [np.asarray(random_values(rng, shape)) for shape in shapes]
    found, expected = (
        contractor.run(planned, subscripts, *contractor.arrays(*operands)),
        np.einsum(subscripts, *operands),
    )
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(host(found), expected, atol=1e-13)


def test_the_interleaved_form(anywhere, rng):
    a, b = random_values(rng, (5, 2, 3)), random_values(rng, (3, 4))
    x, y = anywhere.arrays(a, b)
    for first, second, *output in [
        ([..., 30, 1], [1, 2]),
        ([0, 1, 2], [2, 3], [3, 0]),
        ((..., 0, 1), (1, 2), (2, ..., 0)),
    ]:
        expected = np.einsum(a, [*first], b, [*second], *map(list, output))
        np.testing.assert_allclose(host(plait.einsum(x, first, y, second, *output)), expected)
    named = plait.einsum(x, ["batch", "left", ("bond", 1)], y, [("bond", 1), 1000], [1000, "left"])
    np.testing.assert_allclose(host(named), np.einsum("abc,cd->db", a, b))
    np.testing.assert_allclose(host(plait.einsum(x, np.arange(3), y, range(2, 4))), a @ b)


def test_tensors_that_hold_integers_are_labels():
    torch = pytest.importorskip("torch")
    assert plait.einsum(np.ones(3), [*torch.tensor([0])], np.ones(3), [*torch.tensor([0])]) == 3


def test_more_operands_and_labels_than_numpy_takes(contractor, rng):
    matrices = [np.linalg.qr(random_values(rng, (3, 3)))[0] for _ in range(120)]
    found = contractor.einsum(chain(120), *contractor.arrays(*matrices))
    np.testing.assert_allclose(host(found), np.linalg.multi_dot(matrices), atol=1e-12)


def test_a_label_that_a_thousand_operands_share():
    found = plait.einsum(",".join("i" * 1000) + "->i", *[np.array([1.0, -1.0, 1.001])] * 1000)
    np.testing.assert_allclose(found, [1, 1, 1.001**1000])


def test_sixty_axes(anywhere, rng):
    shape = [2 if axis % 5 == 0 else 1 for axis in range(60)]
    a, order = random_values(rng, shape), rng.permutation(60).tolist()
    found = plait.einsum(anywhere.array(a), range(60), anywhere.array(a), range(60), order)
    np.testing.assert_allclose(host(found), (a * a).transpose(order))


def test_numbers_and_lists_are_operands(anywhere):
    found = plait.einsum(",i,ij->j", 2, [1, 2], anywhere.array([[1.0, 0], [1, 1]]))
    assert isinstance(found, anywhere.xp.ndarray)
    assert listed(found) == [6, 4]
    assert type(plait.einsum("i,i", [1.0, 2], [3, 4])) is np.float64


def test_the_result_is_never_a_view(contractor):
    a = contractor.array([[1.0, 2], [3, 4]])
    for subscripts in ("ij->ij", "ij->ji", "ii->i"):
        contractor.einsum(subscripts, a)[...] = 0
    assert listed(a) == [[1, 2], [3, 4]]


@both_ways
@pytest.mark.parametrize("subscripts", ["ij,jk->ik", "ij,ij->ij", "ij,jk,ki->ik", "ij->ji", "ij,jk->ki"])
def test_out_may_be_an_operand(contractor, planned, rng, subscripts):
    operands = operands_for(rng, subscripts, 70)
    arrays = contractor.arrays(*operands)
    contractor.run(planned, subscripts, *arrays, out=arrays[0], beta=2)
    assert_einsum(arrays[0], subscripts, *operands, beta=2, old=operands[0])


@pytest.mark.parametrize("subscripts", ["ij,jk->ik", "ij->ji", "ijk->ki", "ij,jk,kl->il", "i,j->ij"])
def test_a_zero_beta_never_reads_out_and_a_zero_alpha_keeps_a_nan(contractor, rng, subscripts):
    operands = operands_for(rng, subscripts, 9)
    out = contractor.xp.full((9, 9), np.nan)
    assert_einsum(contractor.einsum(subscripts, *contractor.arrays(*operands), out=out), subscripts, *operands)
    operands[0].flat[0] = np.nan
    found = contractor.einsum(subscripts, *contractor.arrays(*operands), alpha=0)
    np.testing.assert_array_equal(host(found), 0 * np.einsum(subscripts, *operands))


def test_an_alpha_that_rounds_to_zero_keeps_a_nan(contractor):
    a, b = contractor.arrays(np.array([[np.nan, 1], [2, 3]], "f4"), np.ones((2, 2), "f4"))
    for alpha, total in [(0.5, 2.5), (0.5, 2.5), (1e-50, 0)]:
        found = contractor.einsum("ij,jk->ik", a, b, alpha=alpha)
        np.testing.assert_array_equal(host(found), [[np.nan] * 2, [total] * 2])


def test_a_sum_of_nothing_only_scales_out(contractor):
    out = contractor.array([1.0, 2])
    contractor.einsum("ij,j,->i", *contractor.arrays(np.ones((2, 0)), np.ones(0), np.nan), out=out, beta=3)
    assert listed(out) == [3, 6]


def test_an_infinity_stays_where_it_belongs(contractor):
    a, b = np.ones((37, 21)), np.ones((21, 19))
    a[0, 0] = np.inf
    np.testing.assert_array_equal(host(contractor.einsum("ij,jk->ik", *contractor.arrays(a, b))), a @ b)


def test_overlapping_windows(contractor):
    signal = contractor.xp.arange(40.0)
    windows = contractor.xp.lib.stride_tricks.as_strided(signal, (33, 8), (8, 8))
    found = contractor.einsum("ij,jk->ik", windows, contractor.xp.ones((8, 5)))
    assert listed(found) == [[8 * start + 28] * 5 for start in range(33)]


@pytest.mark.parametrize(
    ("subscripts", "shapes", "message"),
    [
        ("ij,jk->ik", [(2, 3), (4, 3)], r"'j' is 3 in operand 0, shape \(2, 3\), but 4 in operand 1, shape \(4, 3\)"),
        ("...i,...i", [(2, 3), (4, 3)], r"axis -1 of '...' is 2 in operand 0.* but 4 in operand 1"),
        ("ii", [(1, 3)], "index 'i' is both 1 and 3 in operand 0"),
        ("ij,jk", [(2, 3)], "name 2 operands, but 1 were given"),
        ("ij,j", [(2, 3), (3, 1)], r"operand 1 has shape \(3, 1\), so 2 axes, but 1 indices"),
        ("ijk...", [(2, 3)], "2 axes, but 3 indices"),
        ("ij->ik", [(2, 3)], "index 'k' is in the output, but in no operand"),
        ("ij->ii", [(2, 3)], "index 'i' appears 2 times in the output"),
        ("...j->j", [(2, 3)], "the output needs it too"),
        ("...i...", [(2, 3)], "operand 0 has more than one '...'"),
        ("i..j", [(2, 3)], "'.' in 'i..j' is not an index"),
        ("ij->j->i", [(2, 3)], "'-' in 'j->i' is not an index"),
        ("ij=>j", [(2, 3)], "'=' in"),
        ("ij\u2192j", [(2, 3)], "'\u2192' counts as an index"),
    ],
)
def test_a_bad_expression_names_its_fault(subscripts, shapes, message):
    with refused(ValueError, message):
        plait.einsum(subscripts, *map(np.ones, shapes))


@pytest.mark.parametrize(
    ("kind", "message", "arguments", "options"),
    [
        (ValueError, "takes subscripts and operands", ["i"], {}),
        (TypeError, "subscripts of operand 0 are a ndarray", [np.ones(2), np.ones(2)], {}),
        (ValueError, "cannot be sorted", [np.ones((2, 2)), [0, "a"]], {}),
        (TypeError, "operand 1 is a dict", ["i,i", np.ones(2), {}], {}),
        (TypeError, "operand 0 is an array of <U1", ["i", ["a"]], {}),
        (TypeError, "operand 0 is a MaskedArray", ["i", np.ma.ones(2)], {}),
        (ValueError, r"gives shape \(2,\), but out has shape \(3,\)", ["i", np.ones(2)], {"out": np.ones(3)}),
        (TypeError, "out is a list", ["i", np.ones(2)], {"out": [0, 0]}),
        (ValueError, "out is read-only", ["i", np.ones(2)], {"out": np.broadcast_to(0.0, 2)}),
        (ValueError, "there is no out", ["i", np.ones(2)], {"beta": 1}),
        (TypeError, "alpha is a str", ["i", np.ones(2)], {"alpha": "2"}),
        (ValueError, "is unknown; choose from auto, numpy", ["i", np.ones(2)], {"backend": "scipy"}),
        (ValueError, "is unknown", ["i", np.ones(2)], {"backend": ["numpy"]}),
        (ValueError, "runs on a GPU, but the work is on cpu", ["i", np.ones(2)], {"backend": "cublas"}),
        (TypeError, "not a number of bytes", ["i", np.ones(2)], {"memory_limit": "1GB"}),
        (TypeError, "neither True, False nor a function", ["i", np.ones(2)], {"progress": "yes"}),
    ],
)
def test_bad_arguments(kind, message, arguments, options):
    with refused(kind, message):
        plait.einsum(*arguments, **options)
