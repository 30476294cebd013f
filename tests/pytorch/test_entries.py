"""Gradients of indexing, stacking, reductions and element-wise operations, and matrices that PyTorch pickles."""

import io

import numpy as np
import pytest

import plait
from tests.helpers import SMALL, host, listed, random_sparse, random_values, refused
from tests.pytorch.helpers import check_gradients, leaf, values_of

# Each takes two matrices of 5 x 5, and a tensor of that shape.
CALLS = {
    "rows": lambda a, b, x: a[[4, 0, 0]][1:],
    "columns": lambda a, b, x: a.H[::2, [3, 3, 1]][:, ::-1],
    "pairs": lambda a, b, x: a[[0, 1, 1, 4], [0, 2, 2, 3]] + a.T[2, 1],
    "a column": lambda a, b, x: a[:, 2] @ x,
    "copies": lambda a, b, x: (2 * a.symmetric("lower")).copy() + a.copy()[:],
    "toarray": lambda a, b, x: a.T.toarray(),
    "diagonal": lambda a, b, x: a.diagonal(1) * b.trace(),
    "sums": lambda a, b, x: a.sum(0) * b.mean(1) + a.triangle("upper", unit_diagonal=True).sum(),
    "extremes": lambda a, b, x: a.real.max(1) + abs(b).max() * a.imag.min(0) + (-abs(a)).min(),
    "abs": lambda a, b, x: abs(a).power(1.5) + a.power(3),
    "times a matrix": lambda a, b, x: a.multiply(b.T) + a.multiply(a),
    "times arrays": lambda a, b, x: a.multiply(x).multiply(x[0]).multiply(x[:, :1]).multiply(np.arange(5)),
    "numbers": lambda a, b, x: (x[0, 0] * a / b.sum()).multiply(2) / x[1],
    "a constant times an array": lambda a, b, x: plait.matrix(np.eye(5), device=a.device).multiply(x),
    "plus an array": lambda a, b, x: (x[0] - a) * (b - x) * (a[:1] + x),
    "prune": lambda a, b, x: a.prune(1.0).multiply(b != 0),
    "triangles": lambda a, b, x: plait.tril(a, 1) + plait.triu(b),
    "diags": lambda a, b, x: plait.diags([x[0], x[1, :4], 2.0], [0, -1, 2]),
    "new diagonals": lambda a, b, x: a.with_diagonal(x[0]).with_identity_rows([1], columns=True),
    "stacking": lambda a, b, x: plait.block([[a, b.T], [None, plait.eye(5)]]) + plait.block_diag([b, a]),
    "kron": lambda a, b, x: plait.kron(a[:2], b),
}


def example(torch, place, rng, name, dtype):
    sources = [random_sparse(rng, (5, 5), dtype, 0.6) for _ in range(2)]
    a, b = map(place.matrix, sources)

    def function(of_a, of_b, x):
        return values_of(CALLS[name](a.with_values(of_a), b.with_values(of_b), x))

    return function, [leaf(torch, place, each) for each in (*sources, random_values(rng, (5, 5), dtype))]


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("name", CALLS)
def test_gradients(torch, place, rng, name, dtype):
    function, tensors = example(torch, place, rng, name, dtype)
    with torch.no_grad():
        expected = function(*tensors)
    found = function(*tensors)
    assert found.requires_grad
    torch.testing.assert_close(found, expected)
    check_gradients(torch, function, tensors, twice=True)


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["rows", "sums", "toarray", "kron", "times a matrix", "stacking"])
def test_halves(torch, place, rng, name, half):
    function, tensors = example(torch, place, rng, name, "float64")
    halves = [each.detach().to(getattr(torch, half)).requires_grad_() for each in tensors]
    with torch.no_grad():
        expected = function(*halves)
    torch.testing.assert_close(function(*halves), expected)
    found, right = (torch.autograd.grad(function(*each).sum(), each[0])[0] for each in (halves, tensors))
    torch.testing.assert_close(found.double(), right, rtol=0.03, atol=0.1)


def test_what_has_no_gradient_takes_a_matrix_that_has_one(torch, place):
    a = place.matrix(SMALL).with_values(leaf(torch, place, [1.0, 0, 3, 4, 5]))
    assert (a.count_nonzero(), listed(a.T.count_nonzero(0)), (a != a.T).nnz) == (4, [1, 1, 2], 2)
    assert not (a > 3).requires_grad


def test_tensors_as_indices_and_numbers(torch, place):
    a, rows = place.matrix(SMALL), torch.tensor([2, 0], device=place.device)
    assert isinstance(a[rows, rows], place.xp.ndarray)
    assert listed((a[rows] / rows.double().sum()).toarray()) == (SMALL[[2, 0]] / 2).tolist()
    assert isinstance(a + torch.ones(3, device=place.device), torch.Tensor)


def test_they_run_between_compiled_graphs(torch, place, rng):
    function, tensors = example(torch, place, rng, "sums", "float64")
    found = torch.compile(function, backend="eager")(*tensors)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), tensors[:2]) for each in (found, function(*tensors))))


def test_a_saved_matrix_reads_the_saved_parameter(torch, place):
    weights, file = torch.nn.Parameter(torch.ones(5, device=place.device)), io.BytesIO()
    a = place.matrix(SMALL).with_values(weights)
    torch.save((a, weights), file)
    with refused(TypeError, "would lose that"):
        torch.save(a.T, io.BytesIO())
    file.seek(0)
    a, weights = torch.load(file, map_location="cpu")
    a.sum(0)[0].backward()
    assert (a.device, listed(weights.grad)) == ("cpu", [1, 0, 0, 1, 0])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_data_loaders_workers():
    torch = pytest.importorskip("torch")
    graphs = [plait.eye(size) * size for size in (1, 2, 3, 4)]
    loader = torch.utils.data.DataLoader(graphs, batch_size=2, num_workers=1, collate_fn=plait.block_diag)
    assert [host(batch.diagonal()).tolist() for batch in loader] == [[1, 2, 2], [3, 3, 3, 4, 4, 4, 4]]
