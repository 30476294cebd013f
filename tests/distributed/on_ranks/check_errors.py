"""The last rank alone goes wrong. All must raise, and the next call must work."""

import copy
import pickle

import numpy as np
import pytest
import scipy.sparse

import plait
from plait import distributed
from plait.distributed import _einsum, _product
from tests.helpers import listed, random_values, refused

ONES = np.ones((6, 6))


@pytest.fixture
def a(world):
    made = distributed.matrix(ONES[distributed.share(6)])
    yield made
    assert listed(made @ np.ones(6)[made.own_columns]) == [6] * (6 // world.size)


@pytest.fixture
def x(a):
    return np.ones(6)[a.own_columns]


@pytest.fixture
def last(world):
    """Gives its first argument on the last rank, and its second on the others."""
    return lambda odd, usual: odd if world.rank == world.size - 1 else usual


@pytest.fixture
def disagreement(world):
    if world.size == 1:
        pytest.skip("one rank cannot disagree")
    return lambda about: refused(ValueError, f"disagree about {about}.*rank {world.size - 1} has")


def with_bad_index():
    rows = scipy.sparse.csr_array(ONES[:2])
    rows.indices[3] = 99
    return rows


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"rows": with_bad_index()}, ValueError, r"indices\[3\] is 99"),
        ({"rows": None}, TypeError, "NoneType is not a matrix"),
        ({"device": "tpu"}, ValueError, "not a device"),
        ({"dtype": "int8"}, TypeError, "not supported"),
        ({"own_columns": 3}, TypeError, "not a slice"),
        ({"own_columns": slice(-2, None)}, ValueError, "not a run"),
    ],
)
def test_bad_rows(world, a, last, options, kind, message):
    with refused(kind, f"on rank {world.size - 1}: .*{message}"):
        distributed.matrix(**{"rows": ONES[:2]} | last(options, {}))


def test_columns_that_do_not_fit_together(a, last, disagreement):
    with disagreement("the number of columns"):
        distributed.matrix(last(ONES[:2, :5], ONES[:2]))
    with disagreement("own_columns"):
        distributed.matrix(ONES, own_columns=last(a.own_columns, None))
    for own_columns in slice(0, 6), slice(a.own_columns.start, 5), slice(a.own_columns.start + 1, 6):
        with refused(ValueError, "must cover the 6 columns once"):
            distributed.matrix(ONES, own_columns=last(own_columns, a.own_columns))


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"x": np.ones(7)}, ValueError, r"pass only its own part, x\[A.own_columns\]"),
        ({"x": "text"}, TypeError, "x is a str"),
        ({"out": np.ones(7)}, ValueError, r"out has shape \(7,\)"),
        ({"out": None, "beta": 1}, ValueError, "there is no out"),
        ({"alpha": "2"}, TypeError, "alpha is a str"),
        ({"backend": "fastest"}, ValueError, "unknown"),
        ({"backend": "cusparse"}, ValueError, "does not run on cpu"),
    ],
)
def test_bad_operands_leave_out_as_it_was(world, a, x, last, options, kind, message):
    given = {"a": a, "x": x, "out": (out := x * 5)} | last(options, {})
    with refused(kind, f"on rank {world.size - 1}: .*{message}"):
        distributed.multiply(given.pop("a"), given.pop("x"), **given)
    assert (out == 5).all()


def test_no_distributed_matrix(world, a, x, last):
    distributed.einsum("i->", x, comm=world.Split(world.rank))  # a rank alone is no team to wait with
    with refused(TypeError, "takes a DistributedMatrix"):
        distributed.multiply(last(ONES, a), x)


def test_a_bad_scalar_of_a_view(a, x, last):
    with refused(ValueError, "divided by 0"):
        (a / last(0, 2)).T @ x
    with refused(TypeError, "scales a matrix by a number"):
        plait.plan(distributed.multiply, -(a * last("2", 2)), x)


def test_products_that_differ(a, x, last, disagreement):
    other = distributed.matrix(ONES[a.own_rows])
    for view in other, a.T, a.conj():
        with disagreement("the matrix"):
            last(view, a) @ x
    with disagreement("x"):
        a @ last(x[:, None], x)
    with disagreement("the dtype of x"):
        a @ last(x.astype(np.float32), x)
    with disagreement("the dtype of the result"):
        last(1j * a, a) @ x
    with disagreement("the call"):
        last(lambda: distributed.einsum("i", x), lambda: a @ x)()


def test_ranks_that_fail_differently_raise_alike(world, a, x):
    with refused(TypeError, r"on rank 0( \(and \d more\))?: x is a str"):
        a @ (np.ones(7) if world.rank else "text")


def test_plans(a, x, last):
    with refused(ValueError, "pass only its own part"):
        plait.plan(distributed.multiply, a, last(np.ones(7), x))
    plans = plait.plan(distributed.multiply, a, x), plait.plan(distributed.einsum, "ij->j", ONES)
    for plan, operand in zip(plans, (x, ONES), strict=True):
        with refused(TypeError, "but this has shape"):
            plan(last(operand.astype(np.float32), operand))
        with refused(TypeError, "is complex"):
            plan(operand, alpha=last(1j, 1))
        last(plan.close, int)()
        with refused(ValueError, "closed"):
            plan(operand)


def test_bad_new_values_change_no_rank(a, last):
    values = np.zeros(ONES[a.own_rows].size)
    with refused(ValueError, "data has shape"):
        a.set_values(last(values[1:], values))
    with refused(TypeError, "imaginary"):
        a.assemble(last(values + 1j, values))
    with refused(ValueError, "a view has no"):
        last(a.T, a).set_values(values)


@pytest.mark.parametrize(
    ("error", "kind"), [(MemoryError("the cause"), MemoryError), (KeyError("the cause"), RuntimeError)]
)
def test_a_failure_within_the_work(a, x, last, monkeypatch, error, kind):
    def fail(*arguments, **options):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(_product, "multiply", last(fail, plait.multiply))
        patch.setattr(_einsum, "local_einsum", last(fail, plait.einsum))
        for call in (lambda: a @ x), (lambda: a.T @ x), (lambda: distributed.einsum("ij,ij", ONES, ONES)):
            with refused(kind, "on rank .*the cause"):
                call()


def test_bad_contractions(a, last):
    with refused(ValueError, "index 'j' is 6 in operand 0"):
        distributed.einsum("ij,jk", ONES, last(ONES[:5], ONES))
    with refused(TypeError, "operand 1 is sparse"):
        distributed.einsum("ij,jk", ONES, last(plait.matrix(ONES), ONES))
    with refused(ValueError, "on rank 0: the path leaves 2 operands"):
        distributed.einsum("ij,jk,kl", ONES, ONES, ONES, optimize=[(0, 1)])
    with refused(MemoryError, "slicing cannot"):
        distributed.einsum("ij,jk,kl", ONES, ONES, ONES, memory_limit=last(1, None))


def test_contractions_that_differ(a, last, disagreement):
    with disagreement("the subscripts"):
        distributed.einsum(last("ij->ji", "ij->ij"), ONES)
    with disagreement("the operands' shapes"):
        distributed.einsum("ij->", last(ONES[:5], ONES))
    with disagreement("the operands' dtypes"):
        distributed.einsum("ij->", last(ONES.astype(int), ONES))


@pytest.mark.parametrize("side", [6, 400])
def test_operands_whose_values_differ(a, anywhere, rng, last, disagreement, side):
    usual = random_values(rng, (side, side), "complex64")
    nudged = usual.copy()
    nudged[3, 4] += 1e-3j
    flipped, swapped = usual.copy(), usual.copy()
    flipped[:2, 1] *= -1  # their sign bits would cancel in a plain sum
    swapped[1, :2] = usual[1, 1::-1]
    for odd in nudged, flipped, swapped, usual.T, -usual, usual[::-1]:
        with disagreement("the values of operand 1"):
            distributed.einsum("ij,ij", *anywhere.arrays(usual, last(odd, usual)))


def test_what_is_not_collective_raises_where_it_is(a):
    with refused(TypeError, "comm is a str"):
        distributed.matrix(ONES, comm="world")
    with refused(ValueError, "number of items"):
        distributed.share(2.5)
    with refused(ValueError, "only a square matrix"):
        distributed.matrix(np.ones((1, 7))).diagonal()
    for copier in copy.copy, copy.deepcopy, pickle.dumps:
        with refused(TypeError, "cannot be copied"):
            copier(a)
    with refused(TypeError, "use distributed.multiply"):
        plait.multiply(a, np.ones(6))
    with refused(TypeError, "plait.distributed.matrix"):
        distributed.DistributedMatrix()
