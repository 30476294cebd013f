"""What an operation asks of the kernels for batches, and how the axes of its arrays become those of stacks."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple

from plait._errors import InvalidTypeError, InvalidValueError
from plait._execution.call import MatrixOperation
from plait._matrix.view import View
from plait._problems.batches import BatchProblem
from plait._runtime.arrays import Array, DType

Shape = tuple[int, ...]


class Axes(Enum):
    """These are the last axes of an array. Rows are what the pattern's rows, columns or entries number."""

    ROWS, COLUMNS, VECTOR = "rows, width", "width, rows", "rows"


ROWS, COLUMNS, VECTOR = Axes


class Task(NamedTuple):
    problem_type: type[BatchProblem]
    entries: View  # whose pattern the kernel walks
    inputs: Sequence[View | Axes]  # values on that pattern as it is stored, or else the call's next dense operand
    result: Axes = VECTOR
    width: int = 1
    variant: str = ""
    is_linear: bool = False  # in the values, so that the view's scale can go into alpha


class BatchOperation(MatrixOperation):
    only_real = ""  # its name, if it refuses complex numbers

    def check_result_type(self, dtype: DType) -> None:
        if dtype.kind == "c" and self.only_real:
            raise InvalidTypeError(f"{self.only_real} takes real numbers, but the result would be {dtype}")

    @abstractmethod
    def task(self, operands: Sequence[Any]) -> Task:
        """The operands are matrices and `Dense`s."""

    def formula(self, *matrices: str) -> str:
        return type(self).__name__


def broadcast(*shapes: Shape) -> Shape:
    """Gives the leading axes of a result. Under a compiler the extents may be symbols."""
    result = shapes[0]
    for shape in shapes[1:]:
        if not result or not shape:
            result = result or shape
            continue
        rank = max(len(result), len(shape))
        pairs = zip((1,) * (rank - len(result)) + result, (1,) * (rank - len(shape)) + shape, strict=True)
        result = tuple([other if own == 1 else own for own, other in pairs])
    return result


def check_leading_axes(**leading: Shape) -> None:
    result = broadcast(*leading.values())
    for shape in leading.values():
        if shape != result and any(own not in (1, all_) for own, all_ in zip(shape[::-1], result[::-1], strict=False)):
            found = " and ".join(f"{axes} of {name}" for name, axes in leading.items() if axes)
            raise InvalidValueError(
                f"the leading axes do not broadcast: {found}. For an array of nodes x heads x features, pass a view "
                "with the heads first"
            )


def stack_strides(shape: Shape, strides: Shape, axes: Axes, rank: int) -> list[int]:
    """Gives the strides along `rank` leading axes, the rows and the width. They are 0 where there is one element."""
    own = [stride if extent > 1 else 0 for extent, stride in zip(shape, strides, strict=True)]
    if axes is VECTOR:
        own.append(0)
    elif axes is COLUMNS:
        own[-2], own[-1] = own[-1], own[-2]
    return own if len(own) == rank + 2 else [0] * (rank + 2 - len(own)) + own


def as_stack(array: Array, axes: Axes) -> Array:
    return array[..., None] if axes is VECTOR else array.swapaxes(-1, -2) if axes is COLUMNS else array


def memory_order(model: list[int], axes: Axes) -> list[int] | None:
    """Gives a result's axes from the outermost in, or None for their usual order. `model` has an operand's strides.

    So the result of an array that is stored as nodes x heads x features is stored so too.
    """
    *leading, down, across = map(abs, model)
    if axes is VECTOR:
        own = [*leading, down]
    elif down and across:
        own = [*leading, down, across] if axes is ROWS else [*leading, across, down]
    else:  # rows or columns that are broadcast, or single, have no say
        own = [*leading, down or across, -1]
    order = sorted(range(len(own)), key=lambda axis: -(own[axis] or 1 << 63))
    return None if order == [*range(len(own))] else order
