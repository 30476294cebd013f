"""`plait.as_linear_operator`."""

from typing import Any
from weakref import ref

from plait._core.plan import Plan
from plait._linalg.operators import PlanOperator
from plait._matrix.matrix import SparseMatrix, matrix
from plait._runtime.devices import CPU
from plait._runtime.numbers.sparse_types import sum_dtype


def as_linear_operator(a: Any, /) -> Any:
    """Gives SciPy's `LinearOperator` for a matrix or a plan on the CPU, and CuPy's on a GPU. It follows new values.

    A plan must have one dense operand. Its axes count as one, as do those of its result, and it has no adjoint.
    """
    shown: Any
    if isinstance(a, Plan):
        shown = PlanOperator(a, "the operator")
        products = {"matvec": lambda x: shown.product(x).reshape(-1)}
        shape = shown.shape
    else:
        shown = a if isinstance(a, SparseMatrix) else matrix(a)
        products = {name: getattr(shown, name) for name in ("matvec", "rmatvec", "matmat", "rmatmat")}
        shape = shown._view.shape
    if shown.device in ("cpu", CPU):
        from scipy.sparse.linalg import LinearOperator
    else:
        from cupyx.scipy.sparse.linalg import LinearOperator
    # The solvers make their vectors of this type, and take no halves.
    made = LinearOperator(shape, dtype=sum_dtype(shown.dtype), **products)
    made._followed = a._followed if isinstance(a, Plan) else [ref(shown._view.storage)]  # as a plan has
    return made
