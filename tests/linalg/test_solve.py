"""`linalg.solve` and its plan: what they choose, and that they solve or raise."""

import pickle
import re

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg as theirs

import plait
from plait import linalg
from plait._bench import systems
from plait._linalg import choice
from plait._linalg.direct.cost import widest_front
from plait._linalg.preconditioners.amg import Multigrid
from plait._linalg.preconditioners.direct import Factors
from plait._linalg.preconditioners.incomplete import IncompleteFactors
from plait._runtime.places import Place
from tests.helpers import DTYPES, counted_calls, host, refused
from tests.linalg.problems import (
    convection,
    in_type,
    neumann,
    poisson,
    relative_residual,
    right_side,
    saddle_point,
    second_difference,
    unevenly_scaled,
)


def biharmonic(side):
    return poisson(side) @ poisson(side)


WITH_PENALTY = sp.diags_array(np.r_[1e30, np.zeros(63)])
CHOICES = {
    "definite": (unevenly_scaled(poisson(8)), "cg with Jacobi, because A is Hermitian"),
    "negative": (-poisson(8), "cg with Jacobi"),
    "hard": (second_difference(600), "cg with multigrid"),
    "too hard": (biharmonic(60), "gmres with (SuperLU|cuDSS)"),
    "indefinite": (poisson(8) - 1.7 * sp.eye_array(64), "gmres with (SuperLU|cuDSS)"),
    "easy saddle point": (saddle_point(3), "minres .* zeros or both signs"),
    "saddle point": (saddle_point(30), "gmres with (SuperLU|cuDSS)"),
    "convection": (convection(8), "bicgstab with Jacobi.* not Hermitian"),
    "much convection": (convection(50, speed=0.05), "bicgstab with multigrid"),
    "one uneven entry": (poisson(8) + sp.coo_array(([1e-3], ([9], [10])), (64, 64)) + WITH_PENALTY, "bicgstab"),
    "no pivots": (sp.csr_array(np.roll(np.eye(40), 1, axis=0)), "gmres with (SuperLU|cuDSS)"),
}


@pytest.fixture
def short_trials(monkeypatch):
    monkeypatch.setattr(choice, "_OF_MULTIGRID_ON_A_GPU", 1)


@pytest.mark.parametrize("name", CHOICES)
def test_it_chooses_from_the_matrix_and_says_why(place, short_trials, name):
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
@pytest.mark.parametrize("preconditioner", ["auto", None, "chebyshev", "ic0", "amg", "factorize", "own"])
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
    for a, b, options, message in [
        (neumann(30, 1), np.ones(30) + np.eye(30)[3], {}, "may be singular"),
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


@pytest.mark.parametrize(("name", "kind"), [("ilu0", IncompleteFactors), ("amg", Multigrid), ("factorize", Factors)])
def test_a_preconditioner_is_renewed_only_when_that_pays(place, monkeypatch, name, kind):
    a, updates = convection(12), counted_calls(monkeypatch, kind, "_take")
    matrix, b = place.matrix(a), right_side(a)
    plan = plait.plan(linalg.solve, matrix, b, preconditioner=name)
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
    a = sp.csr_array(sp.load_npz(workloads / "systems" / f"{name}.npz"), dtype=float)
    assert relative_residual(a, linalg.solve(place.matrix(a), b := right_side(a)), b) <= 1.05e-8


def solved(place, a, b):
    """Gives what it says of its attempts."""
    with plait.plan(linalg.solve, place.matrix(a), b) as plan:
        assert relative_residual(a, plan(b), b) <= 1e-8
        return plan.explain().split("Last solve:")[1]


def test_it_says_what_it_tried(place, short_trials):
    a = biharmonic(60)
    assert re.search("(?s)Jacobi was too slow.*levels was too slow.*entries converged", solved(place, a, right_side(a)))


def test_factors_that_are_too_large_or_do_not_fit_are_passed_over(place, monkeypatch):
    def fail(*arguments):
        raise MemoryError("no room")

    a = poisson(12) - 1.7 * sp.eye_array(144)
    with monkeypatch.context() as patch:
        patch.setitem(choice._WIDEST_FRONTS, "small factors", (5, 5))
        assert re.search("(?s)dense part of about 1. rows.*minres .* converged", solved(place, a, right_side(a)))
    monkeypatch.setattr(Factors, "_take", fail)
    assert re.search("(?s)out of memory.*minres .* converged", solved(place, a, right_side(a)))


def test_the_front_is_that_of_a_good_order(rng):
    tree = sp.coo_array(
        (np.ones(5000), (np.arange(5000), (rng.random(5000) * np.arange(5000)).astype(int))), (5000, 5000)
    )
    for a, least, most in [
        (sp.block_array([[poisson(30), np.ones((900, 1))], [None, np.ones((1, 1))]]), 30, 45),
        (poisson(30)[rng.permutation(900)], 30, 70),
        (tree + sp.eye_array(5000), 0, 0),
        (np.ones((120, 120)), 120, 120),
    ]:
        assert least <= widest_front(Place(), plait.matrix(sp.csr_array(a))._view.storage.pattern) <= most


def test_a_plan_aggregates_anew_when_an_update_is_not_enough(place):
    a = poisson(50)
    matrix, b = place.matrix(a + 1e3 * sp.eye_array(2500)), right_side(a)
    with plait.plan(linalg.solve, matrix, b, preconditioner="amg") as plan:
        plan(b)
        matrix.set_values(a.data)
        for _ in range(2):
            assert relative_residual(a, plan(b), b) <= 1e-8
        assert plan.iterations <= 13 and "of 3 levels" in plan.explain()


def test_a_consistent_singular_system(place):
    a = neumann(60)
    assert "multigrid of 3 levels converged" in solved(place, a, a @ np.linspace(0, 1, 3600) ** 2)


def test_its_multigrid_finds_the_nodes_of_a_pattern(place):
    for a, said in [
        (systems.elastic_cube(np, 5)[0], "blocks of 3"),
        (sp.kron(*[second_difference(12)] * 2, "csr"), ""),
    ]:
        (m := Multigrid(matrix := place.matrix(a), matrix._view.storage.device, block_size=None)).update()
        assert "".join(re.findall(r"blocks of \d", m.details()[1])) == said
