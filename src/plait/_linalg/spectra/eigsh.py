"""`eigsh`: checks its arguments, and then its results."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from plait._core.progress import Progress, check_progress, reporting
from plait._errors import InvalidValueError, UnsuitableMatrixError
from plait._linalg.errors import ConvergenceError
from plait._linalg.matrix_operator import MatrixOperator
from plait._linalg.setting import Setting, checked_count, checked_real, checked_tolerance, options_of
from plait._linalg.spectra.lanczos import Lanczos
from plait._linalg.spectra.residuals import ROUNDINGS, are_converged, rayleigh_quotients
from plait._linalg.spectra.shift_invert import ShiftInvert
from plait._runtime.arrays import Array
from plait._runtime.hook import untraced
from plait._runtime.numbers.sparse_types import real_dtype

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
    With `sigma` it ranks 1 / (value - sigma), so "LM" gives those nearest to `sigma`. That factorises A - sigma I.
    Each pair's true residual is within `tol` times its value, or rounding. Otherwise it raises `ConvergenceError`.
    """
    if any(each is not None for each in (M, Minv, OPinv)) or mode != "normal":
        raise InvalidValueError("eigsh takes no M, Minv, OPinv or mode; for a generalised problem, use SciPy's")
    if not math.isfinite(shift := 0.0 if sigma is None else checked_real(sigma, "sigma")):
        raise InvalidValueError(f"sigma={sigma!r} is not finite")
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

        def make(on: Setting, room: int = room) -> Lanczos:
            return Lanczos(on, count, room, seed, most_cycles, lambda done: report(done, count))

        if sigma is not None:
            lanczos, values = ShiftInvert(*search).find(make, shift, which)
        else:
            lanczos, values = search.smallest(make) if which == "SM" else search.checked(make(setting), which)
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
            values, shares = rayleigh_quotients(setting, lanczos, size)
            if are_converged(setting, values / size, shares, self.tol).all():
                return lanczos, values
            lanczos.may_filter = False  # which costs some digits
        raise ConvergenceError(
            f"eigsh's vectors have a residual of {shares.max():.1e} of A's norm, which misses tol={self.tol:g}. A must "
            "be Hermitian and linear, and its products as precise as their type; otherwise raise tol",
            iterations=lanczos.cycles,
            residuals=shares * size,
        )

    def smallest(self, make: Callable[..., Lanczos]) -> tuple[Lanczos, Array]:
        """Lanczos can vouch only for the ends of a spectrum, unless its basis spans the whole space."""
        setting, lanczos, length = self.setting, make(self.setting), self.setting.a.shape[0]
        lanczos.basis.vectors[0], lanczos.found = setting.noise(0), 1
        sign = 1 if rayleigh_quotients(setting, lanczos, 1.0)[0][0] >= 0 else -1
        values = sign * self.checked(lanczos, "SA" if sign > 0 else "LA")[1]
        if -values.min() <= values.max() + 2 * ROUNDINGS * setting.eps * lanczos.norm:  # all others lie further out
            return lanczos, sign * values
        if length <= _MOST_ROWS_FOR_INNER_VALUES:
            return self.checked(make(setting, length), "SM")
        if not isinstance(setting.a, MatrixOperator):
            raise ConvergenceError(
                f"A is indefinite, and with over {_MOST_ROWS_FOR_INNER_VALUES} rows which='SM' could miss its inner "
                "eigenvalues. Pass A as a sparse matrix, which eigsh can factorise"
            )
        near_zero = ShiftInvert(*self)
        try:
            return near_zero.find(make, 0.0, "LM")
        except UnsuitableMatrixError:  # a shift within the rounding that is allowed ranks them as well
            return near_zero.find(make, ROUNDINGS / 4 * setting.eps * near_zero.size, "LM")
