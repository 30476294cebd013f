"""Eigenvalues and the exponential, which both come from a Krylov basis."""
