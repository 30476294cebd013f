"""Checks eigenvectors against A itself."""

from __future__ import annotations

import numpy as np

from plait._linalg.methods.method import norm
from plait._linalg.setting import Setting
from plait._linalg.spectra.lanczos import Lanczos
from plait._runtime.arrays import Array

ROUNDINGS = 1000  # of A's norm, that a residual may always have


def are_converged(setting: Setting, values: Array, residuals: Array, tol: float) -> Array:
    """The values and the residuals are shares of A's norm."""
    return residuals <= np.maximum(tol * abs(values), ROUNDINGS * setting.eps)


def rayleigh_quotients(setting: Setting, lanczos: Lanczos, size: float) -> tuple[Array, Array]:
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
