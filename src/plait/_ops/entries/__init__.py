"""The operations that are written in `Routines`, with the meaning that they have for SciPy's `csr_array`."""
