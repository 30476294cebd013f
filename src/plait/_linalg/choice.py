"""Which methods and preconditioners `solve` tries, in which order, and why."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from plait._errors import InvalidValueError
from plait._linalg.engine.operator import Operator
from plait._linalg.matrix_operator import MatrixOperator, snapshot
from plait._linalg.methods.bicgstab import BiCgStab
from plait._linalg.methods.cg import ConjugateGradients
from plait._linalg.methods.gmres import Gmres
from plait._linalg.methods.method import Method
from plait._linalg.methods.minres import Minres
from plait._linalg.preconditioners.chebyshev import Chebyshev
from plait._linalg.preconditioners.incomplete import IncompleteFactors
from plait._linalg.preconditioners.jacobi import Jacobi, RowSizes
from plait._linalg.preconditioners.preconditioner import Approximation
from plait._linalg.setting import Setting
from plait._linalg.symmetry import has_hermitian_entries, is_hermitian
from plait._matrix.matrix import SparseMatrix

METHODS = "cg", "minres", "bicgstab", "gmres"
PRECONDITIONERS: dict[str, Callable[[SparseMatrix, int], Approximation]] = {
    "jacobi": Jacobi,
    "chebyshev": partial(Chebyshev, degree=3),
    "ilu0": partial(IncompleteFactors, ordering="auto", is_cholesky=False),
    "ic0": partial(IncompleteFactors, ordering="auto", is_cholesky=True),
}
OWN_PRECONDITIONERS = PRECONDITIONERS | {"row sizes": RowSizes}
GIVEN = "given"  # stands for the user's own preconditioner

_LONG_GMRES = "long gmres"  # with as many vectors as are cheap: slower where the usual number serves, but surer
_USUAL_VECTORS, _MOST_VECTORS, _BASIS_BYTES = 30, 300, 1 << 30
_AUTOMATIC: dict[str, list[str | None]] = {
    "cg": ["jacobi"],
    "minres": ["row sizes"],
    "bicgstab": ["ilu0"],
    "gmres": ["ilu0"],
    _LONG_GMRES: ["ilu0", "row sizes"],
}
_FOR_A_GIVEN_METHOD: dict[str, list[str | None]] = {"cg": ["jacobi", None], "bicgstab": ["ilu0", "row sizes"]}


class Attempt(NamedTuple):
    method: str
    preconditioner: str | None


class Choice(NamedTuple):
    reason: str
    attempts: tuple[Attempt, ...]


def check_names(method: Any, preconditioner: Any) -> None:
    if method != "auto" and method not in METHODS:
        raise InvalidValueError(f"method={method!r} is none of 'auto', {', '.join(map(repr, METHODS))}")
    if isinstance(preconditioner, str) and preconditioner != "auto" and preconditioner not in PRECONDITIONERS:
        raise InvalidValueError(
            f"preconditioner={preconditioner!r} is none of 'auto', {', '.join(map(repr, PRECONDITIONERS))}; "
            "it may also be None, or an operator"
        )


def choose(setting: Setting, method: str, preconditioner: str | None) -> Choice:
    has_entries = isinstance(setting.a, MatrixOperator)
    if preconditioner in PRECONDITIONERS and not has_entries:
        raise InvalidValueError(f"preconditioner={preconditioner!r} needs A's entries; pass A as a sparse matrix")
    reason, methods = ("it was asked for", [method]) if method != "auto" else _methods_for(setting, preconditioner)
    methods += [_LONG_GMRES] * (methods[-1] == "gmres")
    if preconditioner != "auto" or not has_entries:
        return Choice(
            reason, tuple(Attempt(each, None if preconditioner == "auto" else preconditioner) for each in methods)
        )
    own = _AUTOMATIC if method == "auto" else _AUTOMATIC | _FOR_A_GIVEN_METHOD
    return Choice(reason, tuple(Attempt(each, name) for each in methods for name in own[each]))


def _methods_for(setting: Setting, preconditioner: str | None) -> tuple[str, list[str]]:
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


def method_for(name: str, setting: Setting, m: Operator | None, has_alternative: bool) -> Method:
    if name == "cg":
        return ConjugateGradients(setting, m, insists_on_definite=has_alternative)
    if name in ("gmres", _LONG_GMRES):
        cheap = _BASIS_BYTES // max(setting.a.order * setting.dtype.itemsize, 1) * (name == _LONG_GMRES)
        return Gmres(setting, m, max(min(max(cheap, _USUAL_VECTORS), _MOST_VECTORS, setting.a.order), 1))
    return Minres(setting, m) if name == "minres" else BiCgStab(setting, m)
