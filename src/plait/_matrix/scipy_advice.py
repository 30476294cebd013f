"""What a `SparseMatrix` says to code that takes it for one of SciPy's matrices, and to SciPy's own functions.

SciPy has no protocol for other libraries' matrices, so this module goes by the names of the functions that ask. They
are tested with SciPy 1.17 and 1.18. Under other names an error is only less clear.
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

import numpy as np
import scipy.sparse

from plait._errors import InvalidTypeError, MissingAttributeError
from plait._matrix.external import one_matrix_only

_ON_THE_HOST = "A.to_scipy() gives SciPy's csr_array, on the host"
_WAYS = {
    "data": "a write to it would be lost. Read A.values, and write with A.set_values(values), A.assemble or A *= c",
    "todense A": "write A.toarray()",
    "tocoo": "its coordinates are A.row_indices, A.indices and A.values; A.to_scipy().tocoo() is SciPy's",
    "row col coords": "the coordinates are A.row_indices and A.indices",
    "nonzero": "write B = A.prune(), and take B.row_indices and B.indices",
    "tocsc": "A.T is a view, and A.T.copy() has the arrays of CSC; A.to_scipy().tocsc() is SciPy's",
    "tolil todok": "a pattern never changes in place; write A.with_diagonal(d), A.with_identity_rows(rows) or A + B",
    "format asformat getformat tobsr todia": f"it is always CSR; {_ON_THE_HOST}",
    "eliminate_zeros": "a pattern never changes in place; write A = A.prune()",
    "setdiag": "a pattern never changes in place; write A = A.with_diagonal(d)",
    "resize": "a pattern never changes in place; write A[:m, :n], or pad it with plait.block",
    "sort_indices sorted_indices sum_duplicates has_sorted_indices has_canonical_format check_format": (
        "its rows are always sorted and free of duplicates, so leave this step out"
    ),
    "size getnnz": "write A.nnz, or for each row A.indptr[1:] - A.indptr[:-1]",
    "getrow getcol": "write A[[i]] or A[:, [j]]",
    "getH conjugate": "write A.H or A.conj()",
    "get": "write A.to_scipy()",
    "sqrt": "write A.power(0.5)",
    "maximum minimum": "write A.multiply(A > 0) for the positive part, or A.with_values(numpy.minimum(A.values, c))",
    "sin tan sinh tanh arcsin arctan arcsinh arctanh expm1 log1p sign ceil floor rint trunc deg2rad rad2deg": (
        "write A.with_values(numpy.{name}(A.values))"
    ),
}
_ADVICE = {name: way for names, way in _WAYS.items() for name in names.split()}

# These ask whether a matrix is SciPy's, and would then make it dense, or fail without saying what to do.
_WOULD_GO_WRONG = {
    "_ident_like": "pass A.to_scipy(), or use plait.linalg.expm_multiply",
    "__init__": "pass A.to_scipy()",
    "norm": "pass A.to_scipy(), or use plait.linalg.norm",
}


def _is_scipys(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("scipy.sparse.")


class ScipyAdvice:
    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        if name == "_view":  # a slot, since a property would slow every call
            raise one_matrix_only(self.shape)
        if hasattr(type(self), name) and name != "data":  # a property or a slot has failed, and says why
            return object.__getattribute__(self, name)
        is_scipys = hasattr(scipy.sparse.csr_matrix, name) or _is_scipys(sys._getframe(1))
        way = _ADVICE.get(name) or (is_scipys and _ON_THE_HOST)
        raise MissingAttributeError(f"a SparseMatrix has no {name!r}" + (f": {way.format(name=name)}" if way else ""))

    def _no_data(self, *value: object) -> Any:
        return self.__getattr__("data")

    data = property(_no_data, _no_data)

    def __array__(self, *arguments: object, **options: object) -> Any:
        if _is_scipys(caller := sys._getframe(1)) and caller.f_code.co_name in ("_matmul_dispatch", "_comparison"):
            return np.empty((), object)  # for which SciPy's operator gives way to plait's
        raise InvalidTypeError(
            "a SparseMatrix is not a dense array. For SciPy's functions pass A.to_scipy(), or use plait's own, such as "
            "plait.vstack and plait.write_matrix. For a product write A @ x, and for a dense array A.toarray()."
        )

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` reads this when the answer would be no, which is all that plait hears of `issparse`."""
        caller = sys._getframe(1)
        while caller.f_code.co_name in ("__instancecheck__", "issparse") and caller.f_back:
            caller = caller.f_back
        if (way := _WOULD_GO_WRONG.get(caller.f_code.co_name)) and _is_scipys(caller):
            raise InvalidTypeError(f"this function of SciPy's takes only its own sparse matrices; {way}")
        return type(self)
