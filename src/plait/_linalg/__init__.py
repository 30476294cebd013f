"""Solvers, eigenvalues and preconditioners. `plait.linalg` has their public names."""
