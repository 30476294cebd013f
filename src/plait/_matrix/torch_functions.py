"""What a `SparseMatrix` says to PyTorch's own functions, and to its compiler, which reads this code."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, TypeVar

from plait._runtime.hook import is_traced, pytorch

Method = TypeVar("Method", bound=Callable[..., Any])

# Of the functions in `_frameworks/torch/functions.py`, whose import an old PyTorch would fail.
_NAMES = ("_sparse_mm", "linear", "matmul", "mm", "spmm", "addmm", "_sparse_addmm")


class TorchFunctions:
    __slots__ = ()

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Sequence[Any] = (), options: dict[str, Any] | None = None
    ) -> Any:
        """Declines the methods of a tensor, so that Python hands `x @ A` and `x + A` to the matrix's operators.

        Taking `Tensor.matmul` would be unsafe: left alone, the tracer passes `A @ x` as `x.matmul(A)`.
        """
        if function.__name__ not in _NAMES:
            return NotImplemented
        return pytorch().torch_function(function, arguments, options or {})


def traced_as(name: str) -> Callable[[Method], Method]:
    """While traced, a call goes to the function of that name in `_frameworks.torch`, with the method in front."""

    def decorate(method: Any) -> Any:
        @wraps(method)
        def call(*arguments: Any, **options: Any) -> Any:
            if is_traced():
                return getattr(pytorch(), name)(method, *arguments, **options)
            return method(*arguments, **options)

        return call

    return decorate
