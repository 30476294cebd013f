"""Eigenvalues and the exponential."""
