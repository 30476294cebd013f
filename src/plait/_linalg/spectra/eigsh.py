"""`eigsh`: checks its arguments, and then its results."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from plait._core.progress import Progress, check_progress, reporting
from plait._errors import InvalidValueError
from plait._linalg.errors import ConvergenceError
from plait._linalg.methods.method import norm
from plait._linalg.setting import Setting, checked_count, checked_tolerance, options_of
from plait._linalg.spectra.lanczos import Lanczos
from plait._runtime.arrays import Array
from plait._runtime.numbers.sparse_types import real_dtype
from plait._runtime.pytorch.hook import untraced

_ROUNDINGS = 1000  # of A's norm, that a residual may always have
_FEWEST_VECTORS = 20
_MOST_ROWS_FOR_INNER_VALUES = 1000


@untraced
def eigsh(
    A: Any, k: int = 6, M: Any = None, sigma: Any = None, which: str = "LM", v0: Any = None, ncv: int | None = None,
    maxiter: int | None = None, tol: float = 0, return_eigenvectors: bool = True,
    Minv: Any = None, OPinv: Any = None, mode: str = "normal", rng: Any = None, *,
    progress: Progress = False, device: Any = None, stream: Any = None, deterministic: bool = False,
) -> Any:  # fmt: skip
    """Gives k eigenvalues of a Hermitian A in ascending order, repeated ones too, and their vectors as columns.

    `which` is "LA" or "SA" for the largest or the smallest, "LM" or "SM" for those in magnitude, or "BE" for both ends.
    Each pair's true residual is within `tol` times its value, or rounding. Otherwise it raises `ConvergenceError`.
    """
    if any(each is not None for each in (M, sigma, Minv, OPinv)) or mode != "normal":
        raise InvalidValueError(
            "eigsh takes neither M nor sigma. For the lowest eigenvalues pass which='SA'; for inner ones, pass an "
            "operator that solves with A - sigma I"
        )
    if which not in ("LM", "SM", "LA", "SA", "BE"):
        raise InvalidValueError(f"which={which!r} is none of 'LM', 'SM', 'LA', 'SA' and 'BE'")
    setting = Setting(A, {"v0": v0}, options_of(device, stream, deterministic))
    length, count, tol = (
        setting.require_square("eigsh"),
        checked_count(k, "k", 6, least=1),
        checked_tolerance(tol, "tol"),
    )
    if count > length:
        raise InvalidValueError(f"k={count} is more than the {length} eigenvalues that A has")
    room = max(checked_count(ncv, "ncv", max(2 * count + 1, _FEWEST_VECTORS), least=min(count + 1, length)), 3)
    most_cycles = checked_count(maxiter, "maxiter", 10 * length + 100, least=1)
    check_progress(progress)
    with setting.working("eigsh"), reporting(progress, "eigsh") as report:
        start = None if v0 is None else setting.columns("v0", length)
        if start is not None and start.shape[1] != 1:
            raise InvalidValueError(f"v0 has {start.shape[1]} columns; pass one vector")
        seed = 0 if rng is None else int(np.random.default_rng(rng).integers(1 << 20))
        search = _Search(setting, count, None if start is None else start[:, 0], tol)
        make = partial(
            Lanczos, setting, count, seed=seed, most_cycles=most_cycles, report=lambda done: report(done, count)
        )
        lanczos, values = search.smallest(make, room) if which == "SM" else search.checked(make(room), which)
        report(count, count)
        order = np.argsort(values, kind="stable")
        result = setting.deliver(setting.place.bring(values[order].astype(real_dtype(setting.dtype))))
        if not return_eigenvectors:
            return result
        vectors = setting.place.result((count, length), setting.dtype)
        for row, source in enumerate(order.tolist()):
            vectors[row] = lanczos.basis.vectors[source]
        return result, setting.deliver(vectors.T)


class _Search(NamedTuple):
    setting: Setting
    wanted: int
    start: Array | None
    tol: float

    def checked(self, lanczos: Lanczos, which: str) -> tuple[Lanczos, Array]:
        """Gives the values, in the order of the first vectors of the basis."""
        count, setting = self.wanted, self.setting
        for tol in (self.tol, 0):
            lanczos.found = 0
            if which == "BE":  # the second end's vectors take up the residuals of the first's
                lanczos.find("LA", count - count // 2, self.start, tol * (count == 1))
                if count > 1:
                    lanczos.find("SA", count // 2, None, tol)
            else:
                lanczos.find(which, count, self.start, tol)
            size = lanczos.norm or 1.0
            values, shares = _rayleigh_quotients(setting, lanczos, size)
            if np.all(shares <= np.maximum(self.tol * abs(values) / size, _ROUNDINGS * setting.eps)):
                return lanczos, values
            lanczos.may_filter = False  # which costs some digits
        raise ConvergenceError(
            f"eigsh's vectors have a residual of {shares.max():.1e} of A's norm, which misses tol={self.tol:g}. A must "
            "be Hermitian and linear, and its products as precise as their type; otherwise raise tol",
            iterations=lanczos.cycles,
            residuals=shares * size,
        )

    def smallest(self, make: Callable[[int], Lanczos], room: int) -> tuple[Lanczos, Array]:
        """Lanczos can vouch only for the ends of a spectrum, unless its basis spans the whole space."""
        setting, lanczos, length = self.setting, make(room), self.setting.a.shape[0]
        lanczos.basis.vectors[0], lanczos.found = setting.noise(0), 1
        sign = 1 if _rayleigh_quotients(setting, lanczos, 1.0)[0][0] >= 0 else -1
        values = sign * self.checked(lanczos, "SA" if sign > 0 else "LA")[1]
        if -values.min() <= values.max() + 2 * _ROUNDINGS * setting.eps * lanczos.norm:  # all others lie further out
            return lanczos, sign * values
        if length > _MOST_ROWS_FOR_INNER_VALUES:
            raise ConvergenceError(
                f"A is indefinite, and with over {_MOST_ROWS_FOR_INNER_VALUES} rows which='SM' could miss its inner "
                "eigenvalues. They are the reciprocals of those with which='LM' of an operator that solves with A"
            )
        return self.checked(make(length), "SM")


def _rayleigh_quotients(setting: Setting, lanczos: Lanczos, size: float) -> tuple[Array, Array]:
    """Gives the value of each vector that was found, and its residual over `size`."""
    run, basis = setting.recording(), lanczos.basis
    v, value, share, scale = run.given(basis.newest), run.variable(), run.variable(), run.constant(1 / size)
    with run.section("check"):
        w = setting.a(v)
        along, squares = v.dot(w), v.dot(v)
        value.set(along.real / squares.real)
        share.set(norm(w.set(scale * w - (scale * value) * v)))
    machine, found = setting.machine(run), []
    for row in range(lanczos.found):
        basis.newest[...] = basis.vectors[row]
        machine.run("check")
        found.append((machine[value], machine[share]))
    values, shares = np.array(found).T
    return values, shares
