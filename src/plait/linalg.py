"""Solvers, eigenvalues and preconditioners, on the CPU or a GPU."""

from plait._linalg.errors import ConvergenceError
from plait._linalg.methods.lsmr import lsmr
from plait._linalg.methods.systems import bicgstab, cg, gmres, minres
from plait._linalg.norm import norm
from plait._linalg.preconditioners.amg import amg
from plait._linalg.preconditioners.chebyshev import chebyshev
from plait._linalg.preconditioners.direct import factorize
from plait._linalg.preconditioners.incomplete import ic0, ilu0
from plait._linalg.preconditioners.jacobi import jacobi
from plait._linalg.preconditioners.preconditioner import Preconditioner
from plait._linalg.solve import solve
from plait._linalg.spectra.eigsh import eigsh
from plait._linalg.spectra.exponential import expm_multiply

__all__ = [
    "ConvergenceError",
    "Preconditioner",
    "amg",
    "bicgstab",
    "cg",
    "chebyshev",
    "eigsh",
    "expm_multiply",
    "factorize",
    "gmres",
    "ic0",
    "ilu0",
    "jacobi",
    "lsmr",
    "minres",
    "norm",
    "solve",
]
