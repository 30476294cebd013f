"""Gradients with leading axes, of reductions, of the softmax, and of values in the order of their source."""

import numpy as np
import pytest

import plait
from tests.helpers import host, random_values, solvable, with_row_lengths
from tests.pytorch.helpers import assert_same_gradients, check_gradients, leaf, values_of

# Each takes a matrix, a batch of two on its pattern, an array of 2 x 5 x 3, and one of 5 x 3.
CALLS = {
    "B @ X": lambda a, b, x, y: b.H @ x,
    "B @ y": lambda a, b, x, y: (2 * b.symmetric("lower")) @ y,
    "B @ v": lambda a, b, x, y: b @ y[:, 0],
    "v @ B": lambda a, b, x, y: y[:, 0] @ b,
    "A @ X": lambda a, b, x, y: a @ x,
    "X @ A": lambda a, b, x, y: x.mT.contiguous() @ a.T,
    "X @ B": lambda a, b, x, y: x.mT[:, None] @ b,
    "mean": lambda a, b, x, y: plait.multiply(b.T, y, reduce="mean"),
    "mean of a vector": lambda a, b, x, y: plait.multiply(a, y[:, 0], reduce="mean"),
    "sampled": lambda a, b, x, y: plait.sampled_multiply(a.T, x, y.T),
    "sampled_add": lambda a, b, x, y: plait.sampled_add(a, x[..., 0], y[:, 1]),
    "sampled_add of vectors": lambda a, b, x, y: plait.sampled_add(a.T, y[:, 0], y[:, 1]),
    "solve": lambda a, b, x, y: plait.triangular_solve(b.triangle("lower").H, y),
    "solve for a vector": lambda a, b, x, y: plait.triangular_solve(b.triangle("upper", unit_diagonal=True), y[:, 0]),
    "solves with one matrix": lambda a, b, x, y: plait.triangular_solve(a.triangle("lower"), x),
    "members": lambda a, b, x, y: b.T[1] @ y + b.copy().toarray()[0] @ y + b.sum(-1).sum(),
}
REAL_CALLS = {
    "max": lambda a, b, x, y: plait.multiply(b, x, reduce="max"),
    "min of a view": lambda a, b, x, y: plait.multiply(-3 * b.T, y, reduce="min", alpha=2),
    "max of a vector": lambda a, b, x, y: plait.multiply(a, y[:, 0], reduce="max"),
    "softmax": lambda a, b, x, y: plait.softmax(b),
    "softmax of a view": lambda a, b, x, y: plait.softmax(a.T / 2),
    "attention": lambda a, b, x, y: plait.softmax(plait.sampled_multiply(a, x, x.mT)) @ x,
}


@pytest.mark.parametrize("name", [*CALLS, *REAL_CALLS])
def test_gradients_of_first_and_second_order(torch, place, rng, name):
    dtype, call = "complex128" if name in CALLS else "float64", {**CALLS, **REAL_CALLS}[name]
    a = place.matrix(source := solvable(rng, 5, dtype, 0.4))
    arrays = source, source.data * (1 + random_values(rng, (2, source.nnz)) / 4)
    arrays += random_values(rng, (2, 5, 3), dtype), random_values(rng, (5, 3), dtype)

    def function(of_a, of_b, *dense):
        return values_of(call(a.with_values(of_a), a.with_values(of_b), *dense))

    check_gradients(torch, function, [leaf(torch, place, each) for each in arrays], twice=True)


def test_skewed_rows_and_ties_as_in_a_dense_maximum(torch, place, rng):
    source = with_row_lengths(rng, [300, 1, 140, 7], 300)
    a, stored = place.matrix(source), torch.tensor(source.toarray() != 0, device=place.device)

    def dense(values, fill):
        return values.new_full((2, *stored.shape), fill).masked_scatter(stored, values)

    def ours(values, x):
        b = a.with_values(values)
        return plait.multiply(b, x, reduce="max") + plait.softmax(b) @ x

    def theirs(values, x):
        terms = (dense(values, 0)[..., None] * x[:, None]).masked_fill(~stored[..., None], -torch.inf)
        return terms.amax(2) + dense(values, -torch.inf).softmax(-1) @ x

    arrays = rng.integers(1, 3, (2, source.nnz)) * 1.0, rng.integers(-2, 3, (2, 300, 6)) * 1.0
    assert_same_gradients(torch, ours, theirs, [leaf(torch, place, each) for each in arrays])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_halves(torch, place, rng, dtype):
    source, dtype = with_row_lengths(rng, [600, 3], 600), getattr(torch, dtype)
    a = place.matrix(source != 0, dtype=dtype)
    x = torch.ones(600, 8, dtype=dtype, device=place.device, requires_grad=True)
    top = plait.multiply(a, x, reduce="max")
    assert top.dtype is dtype
    (found,) = torch.autograd.grad(top[0].sum(), x)
    assert found.unique().tolist() == [torch.tensor(1 / 600, dtype=dtype).item()]


@pytest.mark.parametrize("heads", [(), (2,)])
@pytest.mark.parametrize("count", [5, 6], ids=["distinct", "repeated"])
def test_source_order(torch, place, rng, heads, count):
    edges = torch.tensor([[2, 0, 1, 0, 1, 2], [1, 2, 1, 0, 0, 1]], device=place.device)[:, :count]
    a = plait.SparseMatrix.from_coo(*edges, None, (3, 3))

    def ours(weights, x):
        b = a.with_values(weights, order="source")
        given = b if heads else plait.SparseMatrix.from_coo(*edges, weights, (3, 3))
        return b @ x + given.T @ x + b.triangle("lower") @ x + b.values[..., :1, None]

    def theirs(weights, x):
        dense = weights.new_zeros(*heads, 9).index_add(-1, 3 * edges[0] + edges[1], weights).reshape(*heads, 3, 3)
        return (dense + dense.mT + dense.tril()) @ x + dense[..., :1, :1]

    tensors = [leaf(torch, place, random_values(rng, shape)) for shape in [(*heads, count), (3, 2)]]
    assert_same_gradients(torch, ours, theirs, tensors)
    check_gradients(torch, ours, tensors, twice=True)


def test_a_matrix_of_tensors_gives_tensors(torch, place):
    edges = torch.tensor([[1, 0, 1], [0, 1, 0]], device=place.device, dtype=torch.int32)
    a = plait.SparseMatrix.from_coo(*edges, None, (2, 2))
    found = a.indptr, a.indices, a.row_indices, a.values, a.sum(1), a.T.copy().indices
    assert [each.dtype for each in found] == [torch.int64] * 3 + [torch.float32] * 2 + [torch.int64]
    assert {str(each.device) for each in found} == {place.device}
    assert [each.tolist() for each in found] == [[0, 1, 2], [1, 0], [0, 1], [1, 2], [1, 2], [1, 0]]
    a.indices.fill_(7)
    np.testing.assert_array_equal(host(a.toarray()), [[0, 1], [2, 0]])


def test_data_with_a_gradient_is_copied(torch, place):
    data = torch.ones(2, device=place.device, requires_grad=True)
    a = plait.SparseMatrix.from_csr([0, 2], [0, 1], data, (1, 2), dtype="float64")
    with torch.no_grad():
        data += 1
    assert (a.requires_grad, a.dtype, a.values.tolist()) == (True, np.float64, [1, 1])
    assert a.with_values(data, order="source").values.tolist() == [2, 2]
