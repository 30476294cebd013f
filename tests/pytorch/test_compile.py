"""plait under torch.compile, against the same calls without it."""

import gc
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import plait
from tests.helpers import SMALL, SMALL_X, listed, random_sparse, run_python
from tests.pytorch.helpers import CALLS, assert_same_gradients, example, gradients_of

pytestmark = pytest.mark.slow


def cases(names, only_on_gpu):
    """A compilation takes most of a second, so the CPU leaves out those whose paths other cases take too."""
    on_cpu = [pytest.param("scipy", name, id=f"cpu-{name}") for name in names if name not in only_on_gpu]
    on_gpu = [pytest.param("native", name, id=f"cuda-{name}", marks=pytest.mark.gpu) for name in names]
    return pytest.mark.parametrize(("place", "name"), on_cpu + on_gpu, indirect=["place"])


@cases(CALLS, only_on_gpu=["A @ x", "A @ v", "v @ A", "solve", "convolution", "einsum chain"])
def test_one_graph(torch, place, rng, compiled, name):
    """`opcheck` has the compiled gradients of real tensors. It gets the first call of this trace, to spare another."""
    function, tensors = example(torch, place, rng, name, "complex128")
    calls = []

    class Spy(torch.fx.Interpreter):
        def call_function(self, target, arguments, options):
            if target is torch.ops.plait.call:
                calls.append(arguments)
            return super().call_function(target, arguments, options)

    def backend(graph, inputs):
        def run(*arguments):
            Spy(graph).run(*arguments)
            return through_autograd(*arguments)

        through_autograd = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        return run

    assert_same_gradients(torch, function, compiled(function, backend=backend), tensors)
    spelled, given, sizes = calls[0]
    real = [each.detach().real.clone().requires_grad_() if each.is_complex() else each for each in given]
    arguments = spelled.replace("complex128", "float64"), real, list(sizes)
    assert set(torch.library.opcheck(torch.ops.plait.call, arguments).values()) == {"SUCCESS"}


@cases(["A - B", "alpha", "solve", "attention", "convolution", "dense einsum"], ["alpha", "attention", "dense einsum"])
def test_without_gradients(torch, place, rng, compiled, name):
    function, tensors = example(torch, place, rng, name)
    with torch.no_grad():
        torch.testing.assert_close(compiled(function)(*tensors), function(*tensors))


@cases(["attention", "solve", "convolution", "einsum chain"], only_on_gpu=["solve", "convolution"])
def test_inductor(torch, place, rng, compiled, name):
    function, tensors = example(torch, place, rng, name, "float32")

    def between_others(*own):
        return function(*(each.sin() + 2 for each in own)).cos()

    assert_same_gradients(torch, between_others, compiled(between_others, backend="inductor"), tensors)


def test_a_module_with_trained_values_under_autocast(torch, place, compiled):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weights, self.linear = (
                torch.nn.Parameter(torch.ones(5, device=place.device)),
                torch.nn.Linear(2, 2, device=place.device),
            )
            self.a = place.matrix(SMALL).with_values(self.weights)
            self.fixed = place.matrix(SMALL, dtype="bfloat16").triangle("upper").T

        def forward(self, x):
            with torch.autocast(place.device[:4], torch.bfloat16):
                return self.a @ (self.fixed @ self.linear(x)) / self.a.shape[0] + self.a.values.sum() / self.a.nnz

    layer, x = Layer(), torch.ones(3, 2, device=place.device)
    fast, optimiser = compiled(layer), torch.optim.SGD(layer.parameters(), lr=0.1)
    for _ in range(3):
        assert_same_gradients(torch, lambda *_: layer(x), lambda *_: fast(x), [*layer.parameters()])
        fast(x).sum().backward()
        optimiser.step()


@pytest.mark.parametrize("dynamic", [None, True])
def test_each_batch_may_bring_a_new_matrix(torch, place, rng, compiled, dynamic):
    def network(a, x, scale):
        return plait.einsum("ij,jk,lk->il", a, (scale * a.T @ x).tanh(), x[:2])

    fast = compiled(network, dynamic=dynamic)
    for size in range(3, 8):
        source, x = (
            random_sparse(rng, (size, size + 1), density=0.6),
            torch.randn(size, 2, device=place.device, requires_grad=True),
        )
        with torch.compiler.set_stance("fail_on_recompile" if size > 4 else "default"):
            found = fast(place.matrix(source), x, 0.5)
        gc.collect(2 if size < 5 else 1)  # a full collection takes as long as all the other steps
        expected = network(place.matrix(source), x, 0.5)
        torch.testing.assert_close(*([each, *gradients_of(torch, each, [x])] for each in (found, expected)))


def test_a_module_may_get_a_new_matrix(torch, place, compiled):
    class Layer(torch.nn.Module):
        def forward(self, x):
            return (self.a + self.a.T) @ x * (self.a.T.dtype == self.a.dtype)

    layer, x = Layer(), torch.ones(3, device=place.device)
    fast = compiled(layer)
    for factor in range(1, 12):
        layer.a = place.matrix(factor * SMALL)
        with torch.inference_mode(factor > 8):
            assert listed(fast(x)) == [8 * factor, 6 * factor, 16 * factor]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_backward_pass_that_recomputes(torch, place, compiled, backend):
    from torch.utils.checkpoint import checkpoint

    fast = compiled(lambda a, x: checkpoint(lambda x: (a @ x).square(), x, use_reentrant=False), backend=backend)
    x = torch.ones(3, device=place.device, requires_grad=True)
    for factor in (1, 2, 3):
        loss = fast(place.matrix(factor * np.eye(3)).T, x).sum()
        gc.collect()
        assert listed(torch.autograd.grad(loss, x)[0]) == [2 * factor**2] * 3
    loss = fast((a := place.matrix(np.eye(3))).T, x).sum()
    a.set_values(np.zeros(3))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_matrices_may_leave_the_graph_and_enter_another(torch, place, compiled):
    a, u = place.matrix(SMALL), torch.ones(3, 2, device=place.device, requires_grad=True)
    sampled, view = compiled(lambda u: (plait.sampled_multiply(a, u, u.T), -a.T))(u)
    assert (sampled.shape, sampled.nnz, sampled.dtype, sampled.device) == ((3, 3), 5, "float32", place.device)
    assert (listed(sampled.indices), listed(view @ SMALL_X), view.nnz) == ([0, 2, 1, 0, 2], [-13, -6, -17], 5)
    (compiled(lambda b, u: b @ u)(sampled, u.detach()) + sampled.T @ u.detach()).sum().backward()
    assert listed(u.grad) == [[16, 16], [8, 8], [16, 16]]
    assert listed(pickle.loads(pickle.dumps(view)).values) == [-1, -4, -3, -2, -5]


def test_a_matrix_may_be_older_than_the_compiler():
    """A second import of plait then finds the tracer there, which spares a process the seconds of importing it."""
    pytest.importorskip("torch")
    call = "torch.compile(lambda x: plait.einsum('i->', a @ x), fullgraph=True, backend='eager')(torch.ones(2))"
    program = f"import plait; a = plait.matrix([[1, 2]]); import torch; print({call}.item())"
    forget = "[sys.modules.pop(name) for name in [*sys.modules] if name.startswith('plait')]"
    # Collecting garbage would take a third of the time.
    assert run_python(f"import gc, sys; gc.disable(); {program}; {forget}; {program}; gc.freeze()") == "3.0\n3.0\n"


def test_new_values_are_followed(torch, place, compiled):
    a, x = place.matrix(SMALL), torch.tensor(SMALL_X, device=place.device)
    fast = compiled(lambda x: a @ x)
    assert listed(fast(x)) == [7, 6, 19]
    with pytest.raises(RuntimeError, match="one value for each"):
        compiled(lambda x: a.with_values(x).values)(x)
    with pytest.raises(ValueError, match="a view has no arrays"):
        compiled(lambda x: a.T.with_values(x).values, fullgraph=False, backend="eager")(x.new_ones(5))
    a.set_values(np.ones(5))
    assert listed(fast(x)) == [4, 2, 4]


@pytest.mark.parametrize("alpha", [3, 0.1, 2j])
def test_integers_are_promoted_as_without_the_compiler(torch, place, compiled, alpha):
    def function(x):
        return plait.einsum("i,i", x, x, alpha=alpha)

    x = torch.tensor([12345, 67], device=place.device, dtype=torch.int32)
    torch.testing.assert_close(compiled(function)(x), function(x))


def test_a_tensor_beside_its_detached_self(torch, place, compiled):
    def function(x):
        return plait.einsum("ij,ik,jk", place_matrix, x, x.detach())

    place_matrix, x = place.matrix(SMALL), torch.randn(3, 2, device=place.device, requires_grad=True)
    assert_same_gradients(torch, function, compiled(function), [x])


def test_what_cannot_be_in_a_graph_runs_between_two(torch, place, compiled):
    a, x = place.matrix(SMALL), torch.tensor(SMALL_X, device=place.device)
    plans = (
        plait.plan(plait.multiply, a, x),
        plait.plan(plait.einsum, "i,i->i", x, x),
        plait.plan(plait.sampled_multiply, a, x[:, None], x[None]),
        plait.plan(plait.einsum, "ij,j", a, x),
    )

    def function(x):
        out = torch.zeros_like(x)
        plait.multiply(a, x + 1, out=out)
        b = plait.matrix(a.T)
        b.set_values(plans[2](x[:, None], x[None]).values)
        return (
            plait.einsum("ij,j", b, plans[1](plans[3](out), plans[0](x)), device=place.device) + a.triangle("lower").nnz
        )

    expected = function(x)
    for _ in range(2):
        assert listed(compiled(function, fullgraph=False)(x)) == listed(expected)


def test_a_graph_that_another_release_left_on_disk_is_not_taken(torch, tmp_path):
    from plait._frameworks.torch import operators

    graphs, a = [], plait.matrix(SMALL)
    torch.compile(lambda x: a @ x, backend=lambda graph, inputs: graphs.append(graph.code) or graph)(torch.ones(3))
    assert operators.SOURCE in graphs[0]
    changed = shutil.copytree(Path(plait.__file__).parent, tmp_path / "plait", ignore=shutil.ignore_patterns("*.pyc"))
    assert operators.source_digest(changed) == operators.SOURCE
    (changed / "_ops" / "sampled.py").write_text("")
    assert operators.source_digest(changed) != operators.SOURCE
