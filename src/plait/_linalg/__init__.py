"""The iterative solvers and their preconditioners. `plait.linalg` has their public names."""
