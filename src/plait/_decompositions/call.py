"""What `svd` and `qr` share: the kind of operand, and the back end."""

from __future__ import annotations

from typing import Any

from plait._blocks.tensor import BlockTensor
from plait._core.choice import choose
from plait._decompositions.blocks import BlockOperand
from plait._decompositions.dense import DenseOperand
from plait._decompositions.operand import Operand
from plait._errors import InvalidTypeError, InvalidValueError
from plait._problems.decompositions import DecompositionProblem


def operand_for(function: str, subscripts: Any, tensor: Any, label: Any) -> Operand:
    if not isinstance(tensor, BlockTensor):
        if label is not None:
            raise InvalidValueError(f"{function} got label= with a dense array, which has no sectors; leave it away")
        return DenseOperand(function, subscripts, tensor)
    if label is not None and not callable(label):
        raise InvalidTypeError(f"label is a {type(label).__name__}; pass a function of a tuple of keys, such as sum")
    return BlockOperand(function, subscripts, tensor, label)


def kernel_for(problem: DecompositionProblem) -> Any:
    # Each is imported when it is needed, since SciPy's LAPACK alone takes a fifth of a second.
    if problem.on_gpu:
        from plait._backends import cusolver

        return choose(problem, {"cusolver": cusolver.BACKEND}, "auto")[0]
    from plait._backends.scipy import decompositions

    return choose(problem, {"scipy": decompositions.BACKEND}, "auto")[0]
