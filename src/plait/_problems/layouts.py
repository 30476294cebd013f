"""How dense operands lie in GPU memory. Kernels see each as a matrix, and a vector as one column."""

from typing import NamedTuple, TypeAlias

from plait._core.kernel import Strides
from plait._runtime.arrays import ALIGNMENT, Array, Dense, DType
from plait._runtime.numbers.sparse_types import sum_dtype
from plait._runtime.places import Place

Shape: TypeAlias = tuple[int, int]
# The strides of an operand that BLAS could take: aligned, and contiguous along one axis. None for any other.
Layout: TypeAlias = Strides | None

LONGEST_STRIDE = 2**31  # of a vector


class DenseLayout(NamedTuple):
    """This describes the dense operand that a kernel should expect. Other layouts must work, but may allocate."""

    shape: Shape
    dtype: DType
    layout: Layout


def shape_of(dense: Dense) -> Shape:
    return dense.shape[0], dense.shape[1] if len(dense.shape) > 1 else 1


def strides_of(dense: Dense) -> Strides:
    """Gives the operand's strides. That of an axis with one element is arbitrary, so it is set as in `packed`."""
    (rows, width), size = shape_of(dense), dense.dtype.itemsize
    if width == 1:
        return dense.strides[0] if rows > 1 else size, 0
    down, across = dense.strides
    return down if rows > 1 else width * size if across == size else size, across


def packed(shape: Shape, dtype: DType, column_major: bool = False) -> Strides:
    (rows, width), size = shape, dtype.itemsize
    if width == 1:
        return size, 0
    return (size, rows * size) if column_major and rows > 1 else (width * size, size)


def is_column_major(layout: Layout) -> bool:
    return layout is not None and layout[1] > layout[0]


def can_be_read(dense: Dense) -> bool:
    """Says whether a kernel on the array's GPU can read it where it lies."""
    if not dense.strides:
        return False
    return 0 in dense.shape or (
        dense.address != 0 and (shape_of(dense)[1] > 1 or abs(dense.strides[0]) < LONGEST_STRIDE)
    )


def layout_of(dense: Dense) -> Layout:
    """Gives the layout that a kernel will meet: an array that cannot be read where it lies gets a packed copy."""
    shape, size = shape_of(dense), dense.dtype.itemsize
    if not can_be_read(dense) or 0 in shape:
        return packed(shape, dense.dtype)
    strides = down, across = strides_of(dense)
    if shape[1] == 1:
        regular = down == size
    else:
        regular = (across == size and down >= shape[1] * size) or (down == size and across >= shape[0] * size)
    return strides if regular and not dense.address % ALIGNMENT else None


def example_operand(place: Place, shape: Shape, dtype: DType, layout: Layout) -> tuple[Array, Strides]:
    """Gives an array of ones in that layout, to time kernels on, and its strides. Call while `allocating`."""
    down, across = packed(shape, dtype)
    strides = buffer_strides(shape, dtype, layout) if layout else (2 * down, 2 * across)
    return place.xp.ones(elements_spanned(shape, strides, dtype), sum_dtype(dtype)).astype(dtype, copy=False), strides


def buffer_strides(shape: Shape, dtype: DType, layout: Layout) -> Strides:
    """Gives the strides of a buffer that stands in for an operand: its layout, unless most of that is padding."""
    if layout and elements_spanned(shape, layout, dtype) <= 2 * shape[0] * shape[1]:
        return layout
    return packed(shape, dtype, is_column_major(layout))


def elements_spanned(shape: Shape, strides: Strides, dtype: DType) -> int:
    return sum(max(extent - 1, 0) * stride for extent, stride in zip(shape, strides, strict=True)) // dtype.itemsize + 1
