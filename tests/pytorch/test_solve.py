"""`plait.linalg` on tensors, and the gradients of `solve`."""

from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse as sp

import plait
from plait import linalg
from tests.helpers import counted_calls, host, refused
from tests.linalg.problems import assert_solves, convection, in_type, poisson, right_side
from tests.pytorch.helpers import check_gradients, leaf


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("columns", [(), (2,)])
@pytest.mark.parametrize(
    "view", [lambda a: a, lambda a: (2 * a).H, lambda a: a.hermitian("lower")], ids=["plain", "H", "hermitian"]
)
def test_gradients(torch, place, dtype, columns, view):
    source = in_type(convection(2), dtype).sorted_indices()
    pattern = place.matrix(source)
    operands = leaf(torch, place, source.data), leaf(torch, place, right_side(source, *columns))
    check_gradients(torch, lambda values, b: linalg.solve(view(pattern.with_values(values)), b, rtol=1e-13), operands)


@pytest.mark.parametrize("preconditioner", ["auto", "own", None])
def test_one_adjoint_solve_gives_both_gradients(torch, place, monkeypatch, preconditioner):
    source = convection(5).sorted_indices()
    values, b = leaf(torch, place, source.data), leaf(torch, place, right_side(source))
    a, solves = (
        place.matrix(source).with_values(values),
        counted_calls(monkeypatch, plait._linalg.solve.SolvePlan, "_run"),
    )
    m = linalg.ilu0(a) if preconditioner == "own" else preconditioner
    x = linalg.solve(a, b, preconditioner=m, rtol=1e-12, atol=1e-13, x0=b)
    (1e-20 * x.sum()).backward()
    of_b = 1e-20 * np.linalg.solve(source.toarray().T, np.ones(25))
    np.testing.assert_allclose(host(b.grad), of_b, rtol=1e-9)
    np.testing.assert_allclose(host(values.grad), -np.outer(of_b, host(x))[source.nonzero()], rtol=1e-8)
    assert len(solves) == 2


def test_an_operator_without_entries_refuses_gradients(torch, place):
    source = convection(4)
    b = leaf(torch, place, right_side(source))
    for a in (source.toarray(), plait.as_linear_operator(place.matrix(source))):
        with refused(TypeError, "gradients only for a sparse matrix"):
            linalg.solve(a, b)


def test_tensors_give_tensors_and_other_solvers_refuse_gradients(torch, place):
    source = poisson(5)
    a, b = place.matrix(source), leaf(torch, place, right_side(source))
    result = linalg.cg(a, b.detach(), M=linalg.ic0(a))
    assert_solves(source, result, b, 1e-5)
    for each in (
        result[0],
        *linalg.eigsh(a, 2, v0=b.detach()),
        linalg.expm_multiply(a, b.detach()),
        linalg.jacobi(a) @ b.detach(),
    ):
        assert each.device == b.device
    for call in (lambda: linalg.cg(a, b), lambda: plait.plan(linalg.solve, a, b.detach())(b)):
        with pytest.raises(plait.PlaitError, match="gradient"):
            call()
    with pytest.raises(plait.PlaitError, match="gradient"):
        linalg.eigsh(a.with_values(leaf(torch, place, source.data)))


def test_the_norm_has_a_gradient(torch, place):
    source = sp.csr_array(convection(2))
    pattern = place.matrix(source)
    check_gradients(torch, lambda values: linalg.norm(pattern.with_values(values)), [leaf(torch, place, source.data)])
    with pytest.raises(plait.PlaitError, match="gradient"):
        linalg.norm(pattern.with_values(leaf(torch, place, source.data)), 2)


def test_a_compiled_function_may_solve(torch, place):
    source = poisson(3)
    a, b = place.matrix(source), leaf(torch, place, right_side(source))
    torch.compile(lambda b: linalg.solve(a, 2 * b).sum(), backend="eager")(b).backward()
    np.testing.assert_allclose(host(b.grad), 2 * np.linalg.solve(source.toarray(), np.ones(9)), rtol=1e-7)


def test_an_operator_in_pytorch_on_a_stream_of_its_own(torch, place):
    source = poisson(5)
    dense, b = (torch.tensor(each, device=place.device) for each in (source.toarray(), right_side(source)))
    options, seen = {"stream": torch.cuda.Stream()} if b.is_cuda else {}, []
    if b.is_cuda:
        torch.cuda.synchronize()
    result = linalg.cg(SimpleNamespace(shape=(25, 25), matvec=dense.mv), b, callback=seen.append, **options)
    assert_solves(source, result, b, 1e-5)
    assert torch.equal(seen[-1], result[0])
