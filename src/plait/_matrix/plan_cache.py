"""What a matrix and its views remember between single calls: their products, and a fast call for each signature."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

from plait._errors import PlaitError
from plait._matrix.view import View
from plait._runtime.arrays import known_framework
from plait._runtime.hook import needs_gradient

# Takes ((x,), out, alpha, beta, stream, product, the view's scale, its storage), and gives None for the general way.
# Only a shared product needs the storage.
FastCall: TypeAlias = Callable[..., Any]
Key: TypeAlias = tuple[Any, ...]
History: TypeAlias = Any  # a `CallHistory` of auto_plan.py

# Each width and layout of x is a kind of its own, and each kind may hold a copy of the values.
_FEWEST_KINDS, _MOST_KINDS = 4, 12
_MOST_MATRICES_KEPT = 3  # beyond the fewest kinds
_MOST_FAST_CALLS = 64


def signature_and_address(array: Any) -> tuple[Hashable, int]:
    """Works as `Framework.signature_of` does, but gives (None, 0) for what only the general way can take or refuse."""
    framework = known_framework(type(array))
    if not framework or (getattr(array, "requires_grad", False) and needs_gradient(array)):
        return None, 0
    try:
        return framework.signature_of(array)
    except PlaitError:
        return None, 0


def signature(operation: Hashable, view: View, x: Any, out: Any) -> tuple[Key, int]:
    """Gives what selects a fast call, and the address of a GPU's x with two axes, of which that says all else.

    Of a vector, the dtype is enough: its fast call checks the rest itself.
    """
    if getattr(x, "ndim", None) == 1:
        of_x, address, of_out = getattr(x, "dtype", None), 0, True if out is None else getattr(out, "dtype", None)
    else:
        (of_x, address), of_out = signature_and_address(x), True if out is None else signature_and_address(out)[0]
    return (operation, view.transposed, view.conjugated, view.parts, view.dtype, type(x), of_x, of_out), address


class PlanCache:
    first_calls = 0  # the products so far that could do without preparation

    def __init__(self, shared: PlanCache | None = None) -> None:
        """A sibling finds in `shared` the products that others on its pattern can use too."""
        self.shared = shared
        self.histories: dict[Key, History] = {}
        self.fast_calls: dict[Key, tuple[History, FastCall, bool]] = {}

    def repeat(
        self,
        operation: Hashable,
        view: View,
        x: Any,
        out: Any = None,
        alpha: Any = 1.0,
        beta: Any = 0.0,
        stream: int | None = None,
    ) -> Any:
        """Gives the result if a call of this signature has left a fast call, and otherwise None."""
        if out is None and getattr(x, "ndim", None) == 1:  # `A @ x` is spared the call of `signature`
            of_x, address = getattr(x, "dtype", None), 0
            key = operation, view.transposed, view.conjugated, view.parts, view.dtype, type(x), of_x, True
        elif not self.fast_calls and not (self.shared and self.shared.fast_calls):
            return None
        else:
            key, address = signature(operation, view, x, out)
        if known := (self.shared and self.shared.fast_calls.get(key)) or self.fast_calls.get(key):
            history, call, by_address = known
            if history.calls < history.review_at:
                operands = (address if by_address else x,)
                result = call(operands, out, alpha, beta, stream, history.current, view.scale, view.storage)
                if result is not None:
                    history.calls += 1
                    return result
        return None

    def add_fast_call(self, key: Key, history: History, call: FastCall, by_address: bool) -> None:
        if len(self.fast_calls) >= _MOST_FAST_CALLS:
            self.fast_calls = {}
        self.fast_calls[key] = history, call, by_address

    def remember(self, key: Key, history: History, matrix_bytes: int) -> History:
        history = self.histories.setdefault(key, history)
        latest_first = [(old, kept) for old, kept in reversed(self.histories.items()) if not kept.first.captured]
        held = 0
        for count, (old, kept) in enumerate(latest_first, 1):
            held += sum(each.workspace_bytes for each in {kept.first, kept.current})
            if count > (_MOST_KINDS if held <= _MOST_MATRICES_KEPT * matrix_bytes else _FEWEST_KINDS):
                del self.histories[old]
                self.fast_calls = {}
        return history

    def before_new_values(self, *, in_place: bool = False) -> None:
        for history in [*self.histories.values()]:
            history.before_new_values(in_place)

    def forget(self) -> None:
        self.histories, self.fast_calls = {}, {}
