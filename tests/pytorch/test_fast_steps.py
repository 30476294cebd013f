"""The fast calls on batches and new matrices give the general way's results and gradients."""

import pytest

import plait
from plait._execution.call import Call
from tests.helpers import Target, counted_calls, refused, with_row_lengths
from tests.pytorch.helpers import values_of

pytestmark = pytest.mark.gpu

ROWS, COLUMNS, HEADS = 150, 300, 3


def heads_first(array):
    return array.transpose(0, 1)


# Each takes a matrix with values of its own, values of entries x heads, and arrays of nodes x heads x features.
CALLS = {
    "own": lambda a, w, x, y, **options: plait.multiply(a, x[:, 0], **options),
    "own, transposed": lambda a, w, x, y, **options: plait.multiply(a.T, heads_first(y), **options),
    "one": lambda a, w, x, y, **options: plait.multiply(a.with_values(w[:, 1]), x.flatten(1), **options),
    "heads": lambda a, w, x, y, **options: plait.multiply(a.with_values(w.T), heads_first(x), **options),
    "heads, transposed": lambda a, w, x, y, **options: plait.multiply(a.with_values(w.T).T, y[:, 0, 1:], **options),
    "mean": lambda a, w, x, y, **options: plait.multiply(a.with_values(w.T), x[:, 0], reduce="mean", **options),
    "mean, transposed": lambda a, w, x, y, **options: plait.multiply(a.T, y[:, 0], reduce="mean", **options),
    "max": lambda a, w, x, y, **options: plait.multiply(a.with_values(w.T), x[:, 0].round(), reduce="max", **options),
    "min": lambda a, w, x, y, **options: plait.multiply(a, heads_first(x), reduce="min", **options),
    "sampled": lambda a, w, x, y, **options: plait.sampled_multiply(a, heads_first(y), heads_first(x).mT, **options),
    "sampled, one": lambda a, w, x, y, **options: plait.sampled_multiply(a, y[:, 0], x[:, 0].T, **options),
    "sampled_add": lambda a, w, x, y, **options: plait.sampled_add(a, y[..., 0].T, x[:, 0, 0], **options),
    "softmax": lambda a, w, x, y, **options: plait.softmax(a.with_values(w.T.contiguous()), **options),
    "softmax, one": lambda a, w, x, y, **options: plait.softmax(a.with_values(w[:, 0]), **options),
}


@pytest.fixture
def place():
    return Target("native")


@pytest.fixture
def a(place, rng, request, monkeypatch):
    if getattr(request, "param", None) == "int64":
        monkeypatch.setattr("plait._runtime.numbers.sparse_types._MOST_IN_INT32", ROWS)
    return place.matrix(with_row_lengths(rng, [0, 290, *rng.integers(1, 9, ROWS - 2)], COLUMNS, "float32"))


def leaves(torch, a, dtype):
    torch.manual_seed(0)
    shapes = (a.nnz, HEADS), (COLUMNS, HEADS, 8), (ROWS, HEADS, 8)
    return [torch.randn(shape, dtype=getattr(torch, dtype), device="cuda", requires_grad=True) for shape in shapes]


@pytest.mark.parametrize(
    ("a", "dtype"),
    [("int32", "float32"), ("int32", "float64"), ("int32", "bfloat16"), ("int64", "float32")],
    indirect=["a"],
)
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_both_passes_are_fast_and_right(torch, monkeypatch, a, call, dtype):
    tensors = leaves(torch, a, dtype)

    def both_passes(**options):
        result = values_of(call(a, *tensors, **options))
        weights = torch.linspace(-1, 2, result.numel(), device="cuda").reshape(result.shape).to(result.dtype)
        return result, torch.autograd.grad(result, tensors, weights, allow_unused=True, materialize_grads=True)

    torch.ones(1, device="cuda", requires_grad=True).square().backward()  # autograd's thread takes the GPU
    general_calls = counted_calls(monkeypatch, Call, "__init__")
    tolerance = {"float64": 1e-5, "float32": 1e-4, "bfloat16": 3e-2}[dtype]  # the matrix's own values are float32
    # The first gradients may add atomically, and the later ones use the transposition.
    first, *_, last = (both_passes() for _ in range(18))
    assert not general_calls
    for found in first, last:
        torch.testing.assert_close(found, both_passes(backend="native"), rtol=tolerance, atol=tolerance)


def test_new_values_before_the_backward_pass_are_refused(torch, a):
    y = a @ leaves(torch, a, "float32")[1][:, 0]
    a.set_values(2 * a.values)
    with refused(ValueError, "new values between"):
        y.sum().backward()


def test_deterministic_algorithms_add_nothing_atomically(torch, a):
    x = leaves(torch, a, "float32")[1][:, 0]
    torch.use_deterministic_algorithms(True)
    try:
        first, *others = (torch.autograd.grad((a @ x).square().sum(), x)[0] for _ in range(18))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(first, each) for each in others)


def test_a_view_that_is_scaled_later_keeps_its_gradient(torch, a):
    view, y = a.T, leaves(torch, a, "float32")[2][:, 0]
    result = view @ y
    view *= 2
    (found,) = torch.autograd.grad(result.sum(), y, create_graph=True)
    torch.testing.assert_close(found, a @ torch.ones_like(result))


def test_a_checkpoint_may_need_the_general_gradients(torch, a):
    from torch.utils.checkpoint import checkpoint

    x = leaves(torch, a, "float32")[1][:, 0]
    result = checkpoint(lambda x: plait.multiply(a, x, reduce="max"), x, use_reentrant=False)
    (found,) = torch.autograd.grad(result.sum(), x, create_graph=True)
    (expected,) = torch.autograd.grad(plait.multiply(a, x, reduce="max").sum(), x)
    torch.testing.assert_close(found, expected)
