"""`BlockTensor`: a layout over one flat array."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any, NoReturn

import numpy as np

from plait._blocks.arrays import described, is_tensor, joined, moved
from plait._blocks.layout import BlockLayout, checked_permutation
from plait._blocks.sectors import Sectors
from plait._errors import InvalidIndexError, InvalidTypeError, InvalidValueError, MissingAttributeError
from plait._runtime.arrays import DType, framework_of
from plait._runtime.devices import device_name
from plait._runtime.numbers.scalars import host_number, is_scalar


class BlockTensor:
    """A tensor of dense blocks, which lie in `data` as `layout` says. The array is not copied.

    Each axis is cut into sectors, and a block has one sector of each axis. An absent block is zero.
    """

    __module__ = "plait"  # so that a pickle holds only public names
    __slots__ = ("_is_conjugate", "_layout", "_stored")
    __array_ufunc__ = None  # so that `numpy.float64(2) * T` comes here

    def __init__(self, layout: BlockLayout, data: Any) -> None:
        if not isinstance(layout, BlockLayout):
            raise InvalidTypeError(
                f"layout is a {type(layout).__name__}; pass a plait.BlockLayout, or use BlockTensor.from_blocks"
            )
        if not framework_of(data):
            raise InvalidTypeError(f"data is a {type(data).__name__}; pass an array of NumPy, CuPy or PyTorch")
        if (shape := described(data, "data").shape) != (layout.size,):
            raise InvalidValueError(f"data has shape {shape}, but the layout needs a flat array of {layout.size}")
        self._layout, self._stored, self._is_conjugate = layout, data, False

    @classmethod
    def _of(cls, layout: BlockLayout, stored: Any, is_conjugate: bool = False) -> BlockTensor:
        made = object.__new__(cls)
        made._layout, made._stored, made._is_conjugate = layout, stored, is_conjugate
        return made

    @classmethod
    def from_blocks(
        cls,
        blocks: Mapping[tuple[Any, ...], Any],
        device: Any = None,
        *,
        sectors: Sequence[Mapping[Any, int]] | None = None,
    ) -> BlockTensor:
        """Copies the blocks into one array, sorted by key. A block's key has a sortable sector key for each axis.

        `sectors` maps keys to sizes for each axis, and so may add sectors that have no block.
        """
        if not isinstance(blocks, Mapping):
            raise InvalidTypeError(f"blocks is a {type(blocks).__name__}; map tuples of sector keys to arrays")
        dense = {key: described(block, f"block {key!r}") for key, block in blocks.items()}
        own = _sectors_of({key: each.shape for key, each in dense.items()}, sectors)
        keys = sorted(dense)
        flat = joined([blocks[key] for key in keys], [dense[key] for key in keys], device)
        return cls._of(BlockLayout(own, keys), flat)

    @property
    def layout(self) -> BlockLayout:
        return self._layout

    @property
    def data(self) -> Any:
        """The flat array. That of a lazy conjugate is computed, so a write to it changes no tensor."""
        return _conjugate(self._stored) if self._is_conjugate else self._stored

    @data.setter
    def data(self, array: Any) -> None:
        if array is not self._stored:  # which `T.data *= 2` gives back
            raise MissingAttributeError("a block tensor keeps its array; write into it, or use T.with_data(array)")

    @property
    def _lazy_data(self) -> Any:
        """Gives `data`, with no copy where PyTorch can note the conjugation."""
        return self._stored.conj() if self._is_conjugate else self._stored

    @property
    def blocks(self) -> _Blocks:
        """A mapping from each block's key to a view of it. Assigning to a key writes into that block."""
        return _Blocks(self)

    @property
    def sectors(self) -> tuple[Sectors, ...]:
        """For each axis, a mapping from keys to sizes, sorted by key."""
        return self._layout.sectors

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def ndim(self) -> int:
        return self._layout.ndim

    @property
    def dtype(self) -> DType:
        return described(self._stored, "data").dtype

    @property
    def device(self) -> str:
        return device_name(described(self._stored, "data").device)

    @property
    def requires_grad(self) -> bool:
        return getattr(self._stored, "requires_grad", False)

    def with_data(self, data: Any) -> BlockTensor:
        """Gives a tensor of this layout over another flat array, which is not copied."""
        return BlockTensor(self._layout, data)

    def conj(self) -> BlockTensor:
        """Gives the conjugate, over the same memory."""
        return self._of(self._layout, self._stored, not self._is_conjugate) if self.dtype.kind == "c" else self

    def transpose(self, *axes: Any) -> BlockTensor:
        """Permutes the axes as NumPy does, over the same memory."""
        given = axes[0] if len(axes) == 1 and not isinstance(axes[0], int | np.integer) else axes or None
        order = checked_permutation(range(self.ndim)[::-1] if given is None else given, self.ndim, "axes")
        return self._of(self._layout._transposed(order), self._stored, self._is_conjugate)

    def copy(self) -> BlockTensor:
        stored = self._stored.clone() if is_tensor(self._stored) else self._stored.copy()
        return self._of(self._layout, stored, self._is_conjugate)

    def detach(self) -> BlockTensor:
        """Gives the tensor over the same memory, without PyTorch's gradient."""
        return self._of(self._layout, self._stored.detach(), self._is_conjugate) if is_tensor(self._stored) else self

    def to(self, device: Any) -> BlockTensor:
        """Gives the tensor on `device`. It shares this one's memory if that is there."""
        return self._of(self._layout, moved(self._stored, device), self._is_conjugate)

    def to_dense(self) -> Any:
        """Gives a new array of the kind of `data`, with the sectors of each axis in sorted order."""
        from plait._einsum.blocks.methods import to_dense

        return to_dense(self)

    def _combined(self, other: Any, combine: Callable[[Any, Any], Any]) -> BlockTensor:
        if not isinstance(other, BlockTensor):
            raise InvalidTypeError(
                f"only another block tensor can be added to one, but this is a {type(other).__name__}; use to_dense()"
            )
        from plait._einsum.blocks.methods import in_one_layout

        layout, first, second = in_one_layout(self, other)
        return self._of(layout, combine(first, second))

    def __add__(self, other: BlockTensor) -> BlockTensor:
        return self._combined(other, operator.add)

    def __sub__(self, other: BlockTensor) -> BlockTensor:
        return self._combined(other, operator.sub)

    def __radd__(self, other: Any) -> BlockTensor:
        return self.copy() if type(other) is int and not other else self + other  # `sum` starts from 0

    def __neg__(self) -> BlockTensor:
        return self._of(self._layout, -self._stored, self._is_conjugate)

    def __mul__(self, number: Any) -> BlockTensor:
        return self._of(self._layout, self.data * self._factor(number))

    __rmul__ = __mul__

    def __truediv__(self, number: Any) -> BlockTensor:
        return self._of(self._layout, self.data / self._factor(number))

    def _factor(self, number: Any) -> Any:
        if not is_scalar(number) and not (framework_of(number) and number.ndim == 0):
            raise InvalidTypeError(
                f"a block tensor can only be scaled by a number, but this is a {type(number).__name__}; "
                "plait.einsum has the products of tensors"
            )
        if type(framework_of(number)) is type(framework_of(self._stored)):
            return number
        number = host_number(number)  # which refuses one whose gradient would be lost
        if is_tensor(self._stored) and isinstance(number, np.generic):  # PyTorch takes most complex ones as real
            return complex(number) if number.dtype.kind == "c" else number.item()
        return number

    def __array__(self, *arguments: Any, **options: Any) -> NoReturn:
        raise InvalidTypeError("a block tensor is no array; take its .data, or make it dense with .to_dense()")

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockTensor, (self._layout, self._lazy_data)

    def __deepcopy__(self, memo: dict[int, Any]) -> BlockTensor:
        return self._of(self._layout, deepcopy(self._stored, memo), self._is_conjugate)

    def __repr__(self) -> str:
        return f"<plait.BlockTensor: {self._layout._summary}, {self.dtype} on {self.device}>"


def _conjugate(array: Any) -> Any:
    found = array.conj().resolve_conj() if is_tensor(array) else array.conj()
    if isinstance(found, np.ndarray):
        found.setflags(write=False)  # a write would be lost
    return found


class _Blocks(Mapping[tuple[Any, ...], Any]):
    """This makes each view when it is asked for, since a tensor may have a hundred thousand blocks."""

    def __init__(self, tensor: BlockTensor) -> None:
        self._tensor, self._layout = tensor, tensor._layout

    def __getitem__(self, key: tuple[Any, ...]) -> Any:
        return _conjugate(self._stored(key)) if self._tensor._is_conjugate else self._stored(key)

    def __setitem__(self, key: tuple[Any, ...], values: Any) -> None:
        if key not in self._layout._numbers:
            raise InvalidIndexError(
                f"the tensor has no block {key!r}, and its layout is fixed; add a tensor that has it"
            )
        is_conjugate = self._tensor._is_conjugate
        self._stored(key)[...] = (
            (values.conj() if hasattr(values, "conj") else np.conj(values)) if is_conjugate else values
        )

    def _stored(self, key: tuple[Any, ...]) -> Any:
        table, number, stored = self._layout._table, self._layout._numbers[key], self._tensor._stored
        start, end = table.offsets[number : number + 2].tolist()
        block = stored[start:end].reshape(table.extents[:, number].tolist())
        return (block.permute if is_tensor(block) else block.transpose)(self._layout._rows)

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        return iter(self._layout.keys)

    def __len__(self) -> int:
        return len(self._layout._table.offsets) - 1

    def __repr__(self) -> str:
        return repr(dict(self))


def _sectors_of(shapes: Mapping[Any, tuple[int, ...]], given: Sequence[Mapping[Any, int]] | None) -> list[Sectors]:
    """Gives each axis' sectors, from the blocks' shapes and any that are `given`."""
    if given is None and not shapes:
        raise InvalidValueError("there are no blocks to tell the axes; pass sectors=, with a {key: size} for each axis")
    stated = [{}] * len(next(iter(shapes.values()))) if given is None else BlockLayout(given, ()).sectors
    found = [{key: (size, None) for key, size in each.items()} for each in stated]
    for key, shape in shapes.items():
        if not isinstance(key, tuple) or not len(key) == len(shape) == len(found):
            raise InvalidValueError(
                f"block {key!r} has shape {shape}, but each block needs {len(found)} axes, and as its key a tuple of "
                f"{len(found)} sector keys"
            )
        for axis, (sizes, sector, size) in enumerate(zip(found, key, shape, strict=True)):
            known, source = sizes.setdefault(sector, (size, key))  # type: ignore[arg-type]
            if known != size:
                raise InvalidValueError(
                    f"sector {sector!r} of axis {axis} has the size {known} in "
                    f"{'sectors=' if source is None else f'block {source!r}'}, but {size} in block {key!r}"
                )
    own = [
        Sectors._checked({key: size for key, (size, _) in sizes.items()}, f"axis {axis}")
        for axis, sizes in enumerate(found)
    ]
    return [
        old if isinstance(old, Sectors) and len(old) == len(new) else new for old, new in zip(stated, own, strict=True)
    ]
