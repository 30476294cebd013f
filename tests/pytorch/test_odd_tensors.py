"""Tensors with no elements of their own, tracers that cannot see plait, and modules whose parameters are replaced."""

from functools import partial

import numpy as np
import pytest
import scipy.sparse

import plait
from tests.helpers import SMALL, SMALL_X, listed, refused, run_python

pytestmark = pytest.mark.filterwarnings("ignore:Sparse", "ignore:.*torch.jit", "ignore:.*nested tensors")


@pytest.fixture(params=["@", "plan", "solve", "sampled", "einsum", "sparse einsum", "with_values"])
def linear(request, place, torch):
    """A linear function of a vector of three, which has run often enough to take its quickest way."""
    a, x = place.matrix(SMALL), torch.ones(3, dtype=torch.float64, device=place.device)
    dense, eye = torch.tensor(SMALL, device=place.device), place.matrix(np.eye(3))
    function = {
        "@": lambda: a.__matmul__,
        "plan": lambda: plait.plan(plait.multiply, a, x),
        "solve": lambda: lambda v: plait.triangular_solve(a.triangle("lower"), v),
        "sampled": lambda: lambda v: plait.sampled_multiply(eye, v[:, None], x[None]).values,
        "einsum": lambda: lambda v: plait.einsum("ij,j->i", dense, v),
        "sparse einsum": lambda: lambda v: plait.einsum("ij,j->i", a, v),
        "with_values": lambda: lambda v: eye.with_values(v) @ x,
    }[request.param]()
    for _ in range(3):
        function(x)
    return function


@pytest.fixture
def x(place, torch):
    return torch.tensor(SMALL_X, device=place.device)


def with_gradient(linear):
    if isinstance(linear, plait.Plan):
        pytest.skip("a plan has no gradient")
    return linear


def test_a_gradient_that_is_a_zero_tensor(linear, x):
    with_gradient(linear)(x.requires_grad_()).sgn().sum().backward()
    assert listed(x.grad) == [0, 0, 0]


def test_a_second_derivative_through_abs(torch, linear, x):
    (first,) = torch.autograd.grad(with_gradient(linear)(x.requires_grad_()).abs().sum(), x, create_graph=True)
    (second,) = torch.autograd.grad((first * x).sum(), x)
    np.testing.assert_allclose(listed(second), listed(first))


def test_a_zero_tensor_as_an_operand_a_scalar_and_out(place, torch, x):
    a, zeros = place.matrix(SMALL), torch._efficientzerotensor(4, dtype=x.dtype, device=x.device)
    plan = plait.plan(plait.multiply, a, x)
    for function in (a.__matmul__, plan, lambda v: plait.einsum("i,i->i", x, v), lambda v: plait.einsum("ij,j", a, v)):
        function(x), function(x)
        assert listed(function(zeros[:3])) == listed(function(zeros[1:])) == [0, 0, 0]
    assert listed(plait.multiply(a, x, alpha=zeros[0])) == [0, 0, 0]
    with refused(ValueError, "no memory"):
        plan(x, out=zeros[:3])


def test_a_wrapper_subclass_is_refused(torch, linear, x):
    from torch.testing._internal.two_tensor import TwoTensor

    with refused(TypeError, "TwoTensor wraps other tensors"):
        linear(TwoTensor(x, x))


def test_an_ordinary_subclass_is_taken(torch, linear, x):
    class Tagged(torch.Tensor):
        pass

    assert listed(linear(x.as_subclass(Tagged))) == listed(linear(x))


@pytest.mark.parametrize("offset", [0, 2])
def test_a_tensor_whose_memory_was_freed_is_refused(torch, place, offset):
    a, x = place.matrix(SMALL), torch.ones(5, dtype=torch.float64, device=place.device)[offset : offset + 3]
    calls = [lambda: a @ x, lambda: plait.einsum("i,i", x, x), lambda: plait.einsum("ij,j", a, x)]
    [call() for call in 2 * calls]
    x.untyped_storage().resize_(0) if x.untyped_storage().resizable() else pytest.skip("NumPy has pinned it")
    for call in calls:
        with refused(ValueError, "memory has been freed"):
            call()


def test_a_nested_tensor_is_refused(place, torch, x):
    nested = torch.nested.nested_tensor([x, x[:2]])
    for call in (lambda: place.matrix(SMALL) @ nested, lambda: plait.einsum("ij->i", nested)):
        with refused(TypeError, "nested"):
            call()


@pytest.mark.parametrize("tracer", ["jit", "jit with a gradient", "make_fx", "export"])
def test_a_tracer_that_would_freeze_the_result_is_refused(torch, linear, x, tracer):
    from torch.fx.experimental.proxy_tensor import make_fx

    class Module(torch.nn.Module):
        def forward(self, x):
            return linear(x)

    with refused(ValueError, "use torch.compile"):
        {
            "jit": lambda: torch.jit.trace(Module(), x),
            "jit with a gradient": lambda: torch.jit.trace(Module(), x.requires_grad_()),
            "make_fx": lambda: make_fx(Module())(x),
            "export": lambda: torch.export.export(Module(), (x,)),
        }[tracer]()


def test_a_strict_export_names_the_cause(place, torch, x):
    a = place.matrix(SMALL)

    class Module(torch.nn.Module):
        def forward(self, x):
            return a @ x

    with pytest.raises(Exception, match=r"use torch\.compile"):
        torch.export.export(Module(), (x,), strict=True)


def test_a_mode_that_only_watches_is_no_tracer(place, torch, x):
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False):
        assert listed(place.matrix(SMALL) @ x) == [7, 6, 19]


def test_a_vectorised_jacobian(torch, linear, x):
    jacobian, function = torch.autograd.functional.jacobian, with_gradient(linear)
    torch.testing.assert_close(jacobian(function, x, vectorize=True), jacobian(function, x))


def test_a_list_of_tensors_with_gradients_is_refused(place, x):
    x.requires_grad_()
    for call in (
        lambda: plait.einsum("i,i->", [x, x]),
        lambda: plait.einsum("ij->", (x, x)),
        lambda: plait.einsum("i,i->", [*x], x),
        lambda: place.matrix(SMALL) @ [*x],
    ):
        with refused(TypeError, r"Stack them.*\*operands"):
            call()


@pytest.mark.parametrize("layout", ["bsr", "bsc"])
def test_a_tensor_of_blocks_is_taken(place, torch, layout):
    dense = np.kron([[1.0, 0, 2], [0, 0, 0], [0, 3, 4]], [[1, 0, 2], [3, 4, 5]])
    tensor = torch.tensor(dense, device=place.device).to_sparse(
        layout=getattr(torch, f"sparse_{layout}"), blocksize=(2, 3)
    )
    a = plait.matrix(tensor)
    assert (a.device, a.nnz, a.to_scipy().toarray().tolist()) == (place.device, 24, dense.tolist())
    a.assemble(2 * tensor.values().reshape(-1))
    assert a.to_scipy().toarray().tolist() == (2 * dense).tolist()
    assert scipy.sparse.bsr_array(dense, blocksize=(2, 3)).nnz == a.nnz


def test_the_advice_for_a_hybrid_tensor_works(torch):
    hybrid = torch.tensor(SMALL).to_sparse(1)
    with refused(TypeError, r"\.to_dense\(\)"):
        plait.matrix(hybrid)
    assert plait.matrix(hybrid.to_dense()).nnz == 5


def test_a_module_that_calls_with_values_in_forward_follows_new_parameters(place, torch, x):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.pattern, self.weights = place.matrix(SMALL), torch.nn.Parameter(x.new_ones(5))

        def forward(self, x):
            return self.pattern.with_values(self.weights) @ x

    layer, other = Layer(), x.new_full((5,), 3).requires_grad_()
    layer.load_state_dict({"weights": x.new_full((5,), 2)}, assign=True)
    assert listed(layer(x)) == [8, 4, 8]
    torch.func.functional_call(layer, {"weights": other}, x).sum().backward()
    assert listed(other.grad) == [1, 3, 2, 1, 3]


@pytest.mark.parametrize("compiled", [False, True])
def test_scaling_in_place_keeps_gradients(place, torch, x, compiled):
    a, weights = place.matrix(SMALL), x.new_ones(5).requires_grad_()

    def scaled(weights):
        b = a.with_values(weights)
        b *= 8
        b /= 2
        return b

    def product(b, x):
        return b @ x

    if compiled:
        scaled, product = (torch.compile(each, backend="aot_eager", fullgraph=True) for each in (scaled, product))
    b = scaled(weights)
    b *= 2
    y = product(b, x)
    y.sum().backward()
    assert listed(y) == listed(b @ x) == [32, 16, 32] and listed(weights.grad) == [8, 24, 16, 8, 24]
    assert listed(a.values) == [1, 2, 3, 4, 5]


def test_scaling_in_place_inside_a_compiled_function_reaches_the_matrix(place, torch, x):
    a = place.matrix(SMALL)

    @torch.compile(backend="aot_eager")
    def doubled(a, x):
        a *= 2
        return a @ x

    assert [listed(doubled(a, x)) for _ in range(2)] == [[14, 12, 38], [28, 24, 76]]
    assert listed(a.values) == [4, 8, 12, 16, 20]


def test_scaling_a_matrix_that_a_compiled_function_made_reaches_its_other_names(place, torch, x):
    a, compiled = place.matrix(SMALL), partial(torch.compile, backend="aot_eager", fullgraph=True)

    def double(b):
        b *= 2

    def sampled(x):
        b = plait.sampled_multiply(a, x[:, None], x[None])
        double(b)
        return b @ x, b

    y, b = compiled(sampled)(x)
    assert listed(y) == listed(b @ x) == [20, 16, 60]
    torch.compile(double, backend="aot_eager")(b)
    assert listed(b @ x) == listed(compiled(lambda b: b @ x)(b)) == [40, 32, 120]


def test_scaling_leaves_no_view_of_a_compiled_function_behind(place, torch, x):
    a, compiled = place.matrix(SMALL), partial(torch.compile, backend="aot_eager")

    def squared(x):
        b = a @ a
        view = b.T
        b *= 2
        return view @ x

    with pytest.raises(Exception, match="could not follow"):
        compiled(squared, fullgraph=True)(x)
    outer = a.T
    inner = compiled(lambda b: b.T)(outer)
    assert listed(inner @ x) == [7, 6, 19]
    with refused(ValueError, "could not follow"):
        outer *= 2


@pytest.mark.parametrize("tracer", ["jit", "export"])
def test_the_advice_for_tracers_works(torch, tracer):
    class Module(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("a", plait.matrix(SMALL).to_torch())

        def forward(self, x):
            return self.a @ x

    x = torch.ones(3, dtype=torch.float64)
    traced = torch.jit.trace(Module(), x) if tracer == "jit" else torch.export.export(Module(), (x,)).module()
    assert listed(traced(torch.tensor(SMALL_X))) == [7, 6, 19]


def test_an_old_pytorch_is_told_which_version_is_needed():
    pytest.importorskip("torch")
    said = run_python("""if True:
        import gc; gc.disable()  # collecting is slow
        import numpy as np, torch, plait
        a = plait.matrix(np.eye(2))
        for torch.__version__, x in [("2.2.2", torch.ones(2)), ("2.7.1+cu126", torch.ones(2, requires_grad=True))]:
            try:
                a @ x
            except plait.PlaitError as error:
                print(error)
        print((a @ x.detach()).tolist())
        gc.freeze()
    """)
    assert all(each in said for each in ["PyTorch 2.3 or later", "PyTorch 2.8 or later for gradients", "[1.0, 1.0]"])
