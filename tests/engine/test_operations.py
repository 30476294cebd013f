"""What every operation must do, from one table of cases. A new operation adds a row to `cases.py`."""

import numpy as np
import pytest

import plait
from plait._core.operation import PUBLIC, Spec
from tests.engine.cases import CASES, assert_result, every_case
from tests.helpers import both_ways, refused


def test_every_public_operation_has_a_case():
    """`linalg.solve` waits for its work and has no `out=`, so tests/linalg has its own. `gathered` is private."""
    for name in plait.__all__:
        getattr(plait, name)
    assert {*PUBLIC, "einsum"} - {"solve", "gathered"} == {case.operation.__name__ for case in CASES.values()}


@every_case
@both_ways
def test_the_result_and_out(place, rng, case, planned):
    source, operands = case.source(rng), [*map(place.array, case.operands(rng))]
    a = place.matrix(source)
    arguments = case.arguments(a, *operands)
    call = plait.plan(case.operation, *arguments, tune=False) if planned else case.operation
    given = operands if planned else arguments
    found = call(*given)
    assert_result(found, case, source, operands)
    a.set_values(3 * source.data)
    out = found if isinstance(found, plait.SparseMatrix) else place.xp.full(found.shape, np.nan)
    assert call(*given, out=out) is out
    assert_result(out, case, 3 * source, operands)


@every_case
def test_a_plan_counts_its_operands_and_closes(place, rng, case):
    operands = [*map(place.array, case.operands(rng))]
    with plait.plan(case.operation, *case.arguments(place.matrix(case.source(rng)), *operands), tune=False) as plan:
        with refused(TypeError, f"the plan takes .*, but got {len(operands) + 1}"):
            plan(*operands, place.array([1.0]))
        with refused(TypeError, "unexpected keyword argument 'device'"):
            plan(*operands, device="cpu")
        plan(*operands)
    with refused(ValueError, "closed"):
        plan(*operands)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.operation is not plait.einsum])
def test_the_result_is_known_from_shapes_alone(rng, name):
    case = CASES[name]
    arguments = case.arguments(plait.matrix(case.source(rng), dtype="float32"), *case.operands(rng))
    specs = [Spec(each.shape, each.dtype, isinstance(each, plait.SparseMatrix)) for each in arguments]
    operation = PUBLIC[case.operation.__name__].operation_for([spec.is_sparse for spec in specs], {})
    found = case.operation(*arguments)
    assert operation.result(specs) == (found.shape, found.dtype, isinstance(found, plait.SparseMatrix))


@every_case
def test_gradients(rng, case):
    torch = pytest.importorskip("torch")
    source = case.source(rng)
    a = plait.matrix(source)

    def result(values, *operands):
        found = case.operation(*case.arguments(a.with_values(values), *operands))
        return found.values if isinstance(found, plait.SparseMatrix) else found

    tensors = [torch.tensor(each, requires_grad=True) for each in (source.data, *case.operands(rng))]
    assert torch.autograd.gradcheck(result, tensors, fast_mode=True)
