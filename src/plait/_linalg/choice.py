"""Which methods and preconditioners `solve` tries, in which order, and why."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from plait._errors import InvalidValueError, UnsuitableMatrixError
from plait._linalg.direct.cost import widest_front
from plait._linalg.engine.operator import Operator
from plait._linalg.matrix_operator import MatrixOperator, snapshot
from plait._linalg.methods.bicgstab import BiCgStab
from plait._linalg.methods.cg import ConjugateGradients
from plait._linalg.methods.gmres import Gmres
from plait._linalg.methods.method import Method
from plait._linalg.methods.minres import Minres
from plait._linalg.preconditioners.amg import Multigrid
from plait._linalg.preconditioners.chebyshev import Chebyshev
from plait._linalg.preconditioners.direct import Factors, why_no_cudss
from plait._linalg.preconditioners.incomplete import IncompleteFactors
from plait._linalg.preconditioners.jacobi import Jacobi, RowSizes
from plait._linalg.preconditioners.preconditioner import Approximation
from plait._linalg.setting import Setting
from plait._linalg.symmetry import has_hermitian_entries, is_hermitian
from plait._matrix.matrix import SparseMatrix

METHODS = "cg", "minres", "bicgstab", "gmres"
PRECONDITIONERS = "jacobi", "chebyshev", "ilu0", "ic0", "amg", "factorize"
GIVEN = "given"  # stands for the user's own preconditioner
_MAKERS: dict[str, Callable[[SparseMatrix, int], Approximation]] = {
    "jacobi": Jacobi,
    "row sizes": RowSizes,
    "chebyshev": partial(Chebyshev, degree=3),
    "ilu0": partial(IncompleteFactors, ordering="auto", is_cholesky=False),
    "ic0": partial(IncompleteFactors, ordering="auto", is_cholesky=True),
    "amg": partial(Multigrid, block_size=None),
}
# The widest fronts for SuperLU and for cuDSS: the first take some seconds at most, and the second some minutes.
_WIDEST_FRONTS = {"small factors": (1000, 5000), "large factors": (5000, 20_000)}
DIRECT = "factorize", *_WIDEST_FRONTS

_LONG_GMRES = "long gmres"  # with as many vectors as are cheap: slower where the usual number serves, but surer
_USUAL_VECTORS, _MOST_VECTORS, _BASIS_BYTES = 30, 300, 1 << 30
# A trial is worth about as many iterations as the next attempt costs. A plan shares that one's set-up among its calls.
_TRIAL, _TRIAL_OF_A_PLAN = 300, 120
_OF_MULTIGRID_ON_A_GPU = 4  # times as many, since the analysis of factors gains far less from a GPU than a cycle does
# On a GPU, multigrid costs so many iterations for each entry. Its launches and waits, and those of an iteration, cost
# as much as so many more entries.
_SET_UP, _ENTRIES_OF_A_SET_UP, _ENTRIES_OF_AN_ITERATION = 200, 8_000_000, 1_500_000
_LONG_TRIAL = 30_000  # before large factors


class Attempt(NamedTuple):
    method: str
    preconditioner: str | None
    budget: float = math.inf  # of further iterations; it is given up once its progress says that it needs more


class Choice(NamedTuple):
    reason: str
    attempts: tuple[Attempt, ...]


def _budgets(setting: Setting, is_planned: bool) -> dict[str, int]:
    """Gives those of the trials of `cg`, by preconditioner."""
    assert isinstance(setting.a, MatrixOperator)
    usual = _TRIAL_OF_A_PLAN if is_planned else _TRIAL
    budgets = dict.fromkeys(["jacobi", "row sizes", "amg", "ilu0"], usual)
    if setting.place.gpu:
        budgets["amg"] *= _OF_MULTIGRID_ON_A_GPU
        if not is_planned:
            entries = setting.a.matrix.nnz
            budgets["jacobi"] = _SET_UP * (entries + _ENTRIES_OF_A_SET_UP) // (entries + _ENTRIES_OF_AN_ITERATION)
    return budgets


def _trials(method: str, names: Sequence[str], budgets: dict[str, int]) -> list[Attempt]:
    """An iteration of another method than `cg` costs about twice as much."""
    return [Attempt(method, name, budgets[name] // (1 if method == "cg" else 2)) for name in names]


def _automatic(first: str, budgets: dict[str, int]) -> list[Attempt]:
    """Gives the trials from the cheapest set-up on, and then what is slow but sure."""
    small, large = (Attempt("gmres", name) for name in _WIDEST_FRONTS)
    if first == "bicgstab":
        trials, sure = _trials(first, ["jacobi", "amg", "ilu0"], budgets), [Attempt(first, "ilu0")]
    elif first == "cg":
        trials = _trials(first, ["jacobi", "amg"], budgets)
        sure = [Attempt(first, "jacobi"), Attempt("minres", "row sizes")]
    else:
        trials, sure = [Attempt(first, "row sizes", 3 * budgets["row sizes"])], [Attempt(first, "row sizes")]
    last = Attempt("gmres", "ilu0"), Attempt(_LONG_GMRES, "ilu0"), Attempt(_LONG_GMRES, "row sizes")
    return [*trials, small, *(each._replace(budget=_LONG_TRIAL) for each in sure), large, *sure, *last]


def _for_a_given(method: str, budgets: dict[str, int]) -> list[Attempt]:
    if method == "minres":
        return [Attempt(method, "row sizes")]
    trials = _trials(method, ["jacobi", "amg"], budgets)
    if method == "gmres":
        return [*trials, Attempt(method, "ilu0"), Attempt(_LONG_GMRES, "ilu0"), Attempt(_LONG_GMRES, "row sizes")]
    return trials + [Attempt(method, name) for name in (("jacobi", None) if method == "cg" else ("ilu0", "row sizes"))]


def check_names(method: Any, preconditioner: Any) -> None:
    if method != "auto" and method not in METHODS:
        raise InvalidValueError(f"method={method!r} is none of 'auto', {', '.join(map(repr, METHODS))}")
    if isinstance(preconditioner, str) and preconditioner != "auto" and preconditioner not in PRECONDITIONERS:
        raise InvalidValueError(
            f"preconditioner={preconditioner!r} is none of 'auto', {', '.join(map(repr, PRECONDITIONERS))}; "
            "it may also be None, or an operator"
        )


def choose(setting: Setting, method: str, preconditioner: str | None, is_planned: bool) -> Choice:
    has_entries = isinstance(setting.a, MatrixOperator)
    if preconditioner in PRECONDITIONERS and not has_entries:
        raise InvalidValueError(f"preconditioner={preconditioner!r} needs A's entries; pass A as a sparse matrix")
    reason, methods = ("it was asked for", [method]) if method != "auto" else _methods_for(setting, preconditioner)
    if preconditioner == "auto" and has_entries:
        attempts = _automatic if method == "auto" else _for_a_given
        return Choice(reason, tuple(attempts(methods[0], _budgets(setting, is_planned))))
    methods += [_LONG_GMRES] * (methods[-1] == "gmres")
    return Choice(
        reason, tuple(Attempt(each, None if preconditioner == "auto" else preconditioner) for each in methods)
    )


def _methods_for(setting: Setting, preconditioner: str | None) -> tuple[str, list[str]]:
    if preconditioner == "factorize":
        return "it serves with the factors of any matrix", ["gmres"]
    if isinstance(setting.a, MatrixOperator):
        a = snapshot(setting.a.matrix, setting.device)
        if not has_hermitian_entries(setting, a):
            return "A is not Hermitian", ["bicgstab", "gmres"]
        diagonal = a.diagonal().real
        may_be_definite = bool((diagonal > 0).all() or (diagonal < 0).all())
        reason = "A is Hermitian, and its diagonal has " + ("one sign" if may_be_definite else "zeros or both signs")
    elif is_hermitian(setting, setting.a):
        reason, may_be_definite = "A acts as Hermitian on random vectors", True
    else:
        return "A does not act as Hermitian on random vectors", ["bicgstab", "gmres"]
    if preconditioner == "ilu0" or (setting.m and not is_hermitian(setting, setting.m)):
        return f"{reason}, but the preconditioner may not be Hermitian and definite", ["bicgstab", "gmres"]
    return reason, ["cg"] * may_be_definite + ["minres", "gmres"]


def preconditioner_for(name: str, setting: Setting) -> Approximation:
    """Gives one of plait's own, which has not yet taken the values."""
    assert isinstance(setting.a, MatrixOperator)
    a, device = setting.a.matrix, setting.device
    if name not in DIRECT:
        return _MAKERS[name](a, device)
    if name in _WIDEST_FRONTS:
        has_cudss = bool(setting.place.gpu) and not why_no_cudss(device)
        most = _WIDEST_FRONTS[name][has_cudss]
        if (
            a.shape[0] > most
            and (front := widest_front(setting.place, snapshot(a, device)._view.storage.pattern)) > most
        ):
            raise UnsuitableMatrixError(
                f"A's factors would have a dense part of about {front} rows, and "
                f"{'cuDSS' if has_cudss else 'SuperLU'} is tried here for {most} at most"
            )
    return Factors(a, device, setting.options.deterministic)


def method_for(name: str, setting: Setting, m: Operator | None, has_alternative: bool) -> Method:
    if name == "cg":
        return ConjugateGradients(setting, m, insists_on_definite=has_alternative)
    if name in ("gmres", _LONG_GMRES):
        cheap = _BASIS_BYTES // max(setting.a.order * setting.dtype.itemsize, 1) * (name == _LONG_GMRES)
        return Gmres(setting, m, max(min(max(cheap, _USUAL_VECTORS), _MOST_VECTORS, setting.a.order), 1))
    return Minres(setting, m) if name == "minres" else BiCgStab(setting, m)
