"""Every use of SciPy's private names is here. They are tested with SciPy 1.17 and 1.18.

Its public operators check and convert the arrays again, make a new array for each result, and hide dropped zeros.
"""

from scipy.sparse import _sparsetools as kernels

__all__ = ["kernels"]
