"""`linalg.solve` and its plan: what they choose, and that they solve or raise."""

import csv
import pickle
import re

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg as theirs

import plait
from plait import linalg
from plait._linalg.preconditioners.incomplete import IncompleteFactors
from tests.helpers import DTYPES, counted_calls, host, refused
from tests.linalg.problems import (
    convection,
    in_type,
    poisson,
    relative_residual,
    right_side,
    saddle_point,
    second_difference,
    unevenly_scaled,
)

WITH_PENALTY = sp.diags_array(np.r_[1e30, np.zeros(63)])
CHOICES = {
    "definite": (unevenly_scaled(poisson(8)), "cg with Jacobi, because A is Hermitian"),
    "negative": (-poisson(8), "cg with Jacobi"),
    "indefinite": (poisson(8) - 1.7 * sp.eye_array(64), "minres"),
    "saddle point": (saddle_point(6), "minres .* zeros or both signs"),
    "convection": (convection(8), r"bicgstab with ILU\(0\).* not Hermitian"),
    "one uneven entry": (poisson(8) + sp.coo_array(([1e-3], ([9], [10])), (64, 64)) + WITH_PENALTY, "bicgstab"),
    "no pivots": (sp.csr_array(np.roll(np.eye(40), 1, axis=0)), "long gmres with a scaling"),
}


@pytest.mark.parametrize("name", CHOICES)
def test_it_chooses_from_the_matrix_and_says_why(place, name):
    a, chosen = CHOICES[name]
    b = right_side(a)
    with plait.plan(linalg.solve, place.matrix(a), b) as plan:
        for _ in range(2):
            assert relative_residual(a, plan(b), b) <= 1e-8
        assert plan.explain().count("after") == 1  # the second solve has tried only what served
        assert re.search(f"Chosen: {chosen}", plan.explain())
        assert len(plan.residuals) == plan.iterations + 1 > 1
        assert plan.residuals[0] == pytest.approx(np.linalg.norm(b)) and plan.residuals[-1] <= 1e-8 * plan.residuals[0]
        assert plan.workspace_bytes > b.nbytes


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("make", [poisson, convection])
def test_the_default_tolerance_suits_the_type(place, dtype, make):
    a = in_type(make(10), dtype)
    b = place.array(right_side(a, 2))
    x = linalg.solve(place.matrix(a), b)
    assert relative_residual(a, x, b) <= (1e-8 if np.finfo(dtype).bits == 64 else 1.05e-4)
    assert (type(x), x.dtype, x.shape) == (type(b), b.dtype, b.shape)


def test_a_complex_symmetric_matrix_is_not_hermitian(place):
    a = poisson(8) + 1j * sp.eye_array(64)
    assert "not Hermitian" in plait.plan(linalg.solve, place.matrix(a), np.ones(64)).explain()


@pytest.mark.parametrize("method", ["auto", "cg", "minres", "bicgstab", "gmres"])
@pytest.mark.parametrize("preconditioner", ["auto", None, "chebyshev", "ic0", "own"])
def test_each_method_and_preconditioner_can_be_asked_for(place, method, preconditioner):
    a = unevenly_scaled(poisson(6))
    b, m = right_side(a), sp.diags_array(1 / a.diagonal()) if preconditioner == "own" else preconditioner
    assert relative_residual(a, linalg.solve(place.matrix(a), b, method=method, preconditioner=m), b) <= 1e-8


def test_operators_without_entries_are_tested_for_symmetry_too(place):
    for a, chosen in [(poisson(6), "Chosen: cg,"), (convection(6), "Chosen: bicgstab,")]:
        plan = plait.plan(linalg.solve, theirs.aslinearoperator(a), b := place.array(right_side(a)))
        assert relative_residual(a, plan(b), b) <= 1e-8 and chosen in plan.explain()
    with refused(ValueError, "needs A's entries"):
        linalg.solve(theirs.aslinearoperator(a), b, preconditioner="ilu0")


def test_a_method_that_wanders_leaves_the_others_their_turn(place):
    skew = sp.random(80, 80, 0.05, random_state=np.random.default_rng(0))
    a = sp.csr_array(skew - skew.T + 0.01 * sp.eye_array(80))
    assert relative_residual(a, linalg.solve(place.matrix(a), np.ones(80)), np.ones(80)) <= 1e-8


def test_a_failure_has_the_last_iterate(place):
    a = poisson(12)
    b = right_side(a)
    with pytest.raises(linalg.ConvergenceError, match="cg with Jacobi ran out after 5 iterations") as caught:
        linalg.solve(place.matrix(a), b, maxiter=5)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.iterations, len(error.residuals)) == (5, 6)
    assert np.linalg.norm(b - a @ error.x) == pytest.approx(error.residuals[-1])


def test_what_has_no_solution_raises(place):
    neumann = second_difference(30) - sp.diags_array(np.eye(30)[0] + np.eye(30)[-1])
    for a, b, options, message in [
        (neumann, np.ones(30) + np.eye(30)[3], {}, "may be singular"),
        (sp.csr_array((3, 3)), np.ones(3), {}, "may be singular"),
        (poisson(3) * np.nan, np.ones(9), {}, "infinities and NaNs"),
        (poisson(3), np.full(9, np.inf), {}, "infinities and NaNs"),
        (poisson(9).astype("float32"), right_side(poisson(9)).astype("float32"), {"rtol": 1e-9}, "use float64"),
        (poisson(3), np.c_[np.zeros(9), np.arange(9)], {"maxiter": 1}, "for column 1 of b"),
    ]:
        with refused(linalg.ConvergenceError, message):
            linalg.solve(place.matrix(a), b, **options)


@pytest.mark.parametrize("in_place", [False, True], ids=["set_values", "with_values"])
def test_a_plan_follows_values_that_need_other_methods(place, in_place):
    first = poisson(8)
    values, b = place.array(first.data), right_side(first)
    matrix = place.matrix(first).with_values(values) if in_place else place.matrix(first)
    plan = plait.plan(linalg.solve, matrix, b)
    for a in (first, unevenly_scaled(first), convection(8), unevenly_scaled(convection(8, speed=9.0)), -first):
        values[...] = place.array(a.sorted_indices().data)
        if not in_place:
            matrix.set_values(values)
        assert relative_residual(a, plan(b), b) <= 1e-8


def test_factors_are_renewed_only_when_that_pays(place, monkeypatch):
    a, updates = convection(12), counted_calls(monkeypatch, IncompleteFactors, "_take")
    matrix, b = place.matrix(a), right_side(a)
    plan = plait.plan(linalg.solve, matrix, b)
    for scale in (1, 2, 4):
        matrix.set_values(scale * a.data)
        assert relative_residual(scale * a, plan(b), b) <= 1e-8
    assert len(updates) == 1
    other = unevenly_scaled(unevenly_scaled(a)).sorted_indices()
    matrix.set_values(other.data)
    assert relative_residual(other, plan(b), b) <= 1e-8
    assert len(updates) == 2


def test_the_calls_of_a_plan(place):
    a = poisson(8)
    b = place.array(right_side(a))
    with plait.plan(linalg.solve, place.matrix(a), b) as plan:
        x, other = plan(b), plan(2 * b)
        np.testing.assert_allclose(host(other), 2 * host(x))
        assert plan(b, x0=x, out=other) is other and plan.iterations == 0
        assert np.array_equal(host(other), host(x))
        assert linalg.gmres(place.matrix(a), b, M=plan, maxiter=1, restart=2)[1] == 0
        with refused(ValueError, r"the plan takes b of shape \(64,\)"):
            plan(b[1:])
    with refused(ValueError, "the plan is closed"):
        plan(b)
    assert plan.workspace_bytes == 0


def test_mistakes_are_named():
    with refused(ValueError, "method='lu' is none of 'auto', 'cg'"):
        linalg.solve(poisson(3), np.ones(9), method="lu")
    with refused(ValueError, "preconditioner='ssor' is none of"):
        linalg.solve(poisson(3), np.ones(9), preconditioner="ssor")
    with refused(ValueError, "that of row 36 is 0"):
        linalg.solve(saddle_point(6), np.ones(48), preconditioner="jacobi")


@pytest.mark.parametrize("name", ["apache1", "bcsstk18", "wang4", "bcircuit"])
def test_real_systems(place, workloads, name):
    """index.csv has the iterations that SciPy takes with Jacobi's preconditioner, or "no"."""
    a = sp.csr_array(sp.load_npz(workloads / "systems" / f"{name}.npz"), dtype=float)
    (row,) = (
        each
        for each in csv.DictReader((workloads / "systems/index.csv").read_text().splitlines())
        if each["name"] == name
    )
    matrix, b = place.matrix(a), a @ np.ones(a.shape[0])
    try:
        x = linalg.solve(matrix, b, maxiter=5000)
    except linalg.ConvergenceError as error:
        assert row["iters_jacobi"].startswith("no") and relative_residual(a, error.x, b) > 1e-8
    else:
        assert relative_residual(a, x, b) <= 1.05e-8
