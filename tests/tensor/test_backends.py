import os
from types import SimpleNamespace

import numpy as np
import pytest

import plait
from plait._backends.for_contractions import STEP_BACKENDS
from plait._backends.shared.contractions.gemm import cheapest_copies
from plait._einsum.dense.gpu import lowering
from plait._einsum.dense.layouts import packed_layout
from plait._errors import DeviceError
from plait._problems.step import Mode, Step
from tests.helpers import refused, run_python
from tests.tensor.helpers import assert_einsum, operands_for

only_cutensor = pytest.mark.parametrize(
    "gpu_contractor", [pytest.param("cutensor", marks=pytest.mark.gpu)], indirect=True
)


def packed_step(subscripts, extent=40):
    terms = [tuple(map(ord, term)) for term in subscripts.replace("->", ",").split(",")]
    layouts = [packed_layout(term, [extent] * 128, np.dtype(float)) for term in terms]
    labels = sorted({label for term in terms for label in term})
    modes = tuple(Mode(extent, tuple(dict(layout.strides).get(label, 0) for layout in layouts)) for label in labels)
    return Step(SimpleNamespace(), modes, tuple(layout.tensor for layout in layouts), 0)


@pytest.mark.parametrize(
    ("subscripts", "copied"),
    [
        ("ab,bc->ac", []),
        ("ba,cb->ca", []),
        ("abc,cd->abd", []),
        ("zab,zcb->zac", []),
        ("abc,bd->adc", []),
        ("abc,cbd->ad", [0]),
        ("abcd,ce->bdae", [2]),
        ("abz,bcz->acz", [0, 1, 2]),
    ],
)
def test_cublas_copies_only_what_strides_force(subscripts, copied):
    found = cheapest_copies(packed_step(subscripts))
    assert len(found) == len(copied) and (len(copied) == 1 or sorted(found) == copied)


@pytest.mark.gpu
def test_without_cutensor_everything_runs_and_explain_says_why(tmp_path):
    program = """
import plait, numpy as np
a = np.ones((50, 50))
plan = plait.plan(plait.einsum, "ab,bc,cd->da", a, a, a, device="cuda")
assert (plan(a, a, a) == 2500).all()
print(plan.explain())
try:
    plait.einsum("ab,bc", a, a, device="cuda", backend="cutensor")
except ValueError as error:
    print("named:", error)"""
    (broken := tmp_path / "libcutensor.so.2").write_bytes(b"no library")
    text = run_python(program, {**os.environ, "PLAIT_CUTENSOR_PATH": str(broken)})
    explained, _, error = text.partition("named:")
    assert "cutensor: declined: " in explained and "PLAIT_CUTENSOR_PATH" in explained
    assert "backend='cutensor' cannot compute" in error


@only_cutensor
@pytest.mark.parametrize("failing", ["create_plan", "contract"])
def test_a_step_on_which_cutensor_fails_goes_to_another_back_end(gpu_contractor, rng, monkeypatch, failing):
    from nvmath.bindings import cutensor

    def fail(*arguments):
        raise cutensor.cuTENSORError(14)

    monkeypatch.setattr(cutensor, failing, fail)
    monkeypatch.setattr(lowering, "STEP_BACKENDS", dict(reversed(STEP_BACKENDS.items())))  # so that it is asked first
    subscripts = "ab,bc,cd,de->ae"
    operands = gpu_contractor.arrays(*operands_for(rng, subscripts, 11))
    for tune in (False, True):
        plan = plait.plan(plait.einsum, subscripts, *operands, tune=tune)
        assert_einsum(plan(*operands), subscripts, *operands)
        assert "cutensor contraction: failed" in plan.explain() and plan.backend != "cutensor"
    with refused(DeviceError, "cuTENSOR .* reports INTERNAL_ERROR"):
        gpu_contractor.run(True, subscripts, *operands)
