"""Naming an instance of a kernel template, and laying out its arguments. Nothing here needs CUDA."""

import math
import struct
import threading
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from plait._runtime.cuda.gpu import Gpu

WARP = 32
BLOCK = 256  # threads in a block, unless its kernel says otherwise; as in warp.cuh

_C_TYPES = {
    "bool": "bool",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "int64",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned",
    "uint64": "uint64",
    "float16": "Half",
    "bfloat16": "BrainHalf",
    "float32": "float",
    "float64": "double",
    "complex64": "Complex<float>",
    "complex128": "Complex<double>",
}
SHARED_HEADERS = Path(__file__).parents[2] / "_kernels" / "include"


def has_c_type(dtype: np.dtype[Any]) -> bool:
    return dtype.name in _C_TYPES


def c_type(dtype: np.dtype[Any]) -> str:
    return _C_TYPES[dtype.name]


@dataclass(frozen=True)
class KernelName:
    source: Path
    function: str
    template_arguments: tuple[np.dtype[Any] | int, ...] = ()
    generated: str = ""  # code that plait has written, which follows the file's

    def __hash__(self) -> int:
        return hash((self.function, self.template_arguments, self.generated))  # a path's hash is slow

    @property
    def instance(self) -> str:
        arguments = [str(each) if isinstance(each, int) else c_type(each) for each in self.template_arguments]
        return f"{self.function}<{', '.join(arguments)}>" if arguments else self.function


def blocks_for(work: int, per_block: int = BLOCK) -> int:
    return -(-work // per_block)


def lanes_for(work: float, fewest: int = 1) -> int:
    """Gives the size of a group with a lane for each piece of `work`: a power of two, and at most a warp."""
    return min(max(1 << (math.ceil(work) - 1).bit_length() if work > 1 else 1, fewest), WARP)


class Arguments:
    """This holds a kernel's arguments as the driver takes them: an array of pointers to each.

    Each field gets 8 bytes; little-endian order lets the kernel read fewer. The first argument starts `buffer`,
    so a caller can rewrite it between launches.
    """

    def __init__(self, fields: list[int], starts: list[int]) -> None:
        """`starts` has the first field of each argument."""
        self.buffer = array("q", fields)
        first = self.buffer.buffer_info()[0]
        self._pointers = array("q", [first + 8 * start for start in starts])
        self.address = self._pointers.buffer_info()[0]


class MovableArray:
    """This stands for a vector on the GPU whose address changes between launches. Only `pack` can follow that."""

    def __init__(self, length: int, dtype: np.dtype[Any], stride: int, address: int) -> None:
        self.dtype, self.strides, self.address = dtype, (stride,), address
        self.shape, self.itemsize, self.nbytes = (length,), dtype.itemsize, length * dtype.itemsize
        self.flags = SimpleNamespace(c_contiguous=stride == dtype.itemsize or length == 1)
        # It tells only the alignment, so that a kernel which keeps it faults, and cannot read an earlier array.
        self.data = SimpleNamespace(ptr=address % 16 or 16)
        self.fields: list[tuple[array[int], int]] = []  # of the packed arguments that hold the address

    def __len__(self) -> int:
        return self.shape[0]

    def move_to(self, address: int) -> None:
        self.address = address
        for buffer, place in self.fields:
            buffer[place] = address


class Node(NamedTuple):
    """A node is one launch of a kernel, as a graph takes it."""

    kernel: KernelName
    blocks: int
    arguments: Arguments
    shared_bytes: int
    threads: int = BLOCK
    waits_itself: bool = False  # for the kernel before it, so that a graph may start it early


def pack(gpu: "Gpu", arguments: Sequence[Any]) -> Arguments:
    """Lays out arrays (as their addresses), None (as null), integers, doubles, and lists of those (as structs)."""
    fields: list[Any] = []
    starts, movable = [], []
    for argument in arguments:
        starts.append(len(fields))
        if type(argument) is list:
            fields += argument
        else:
            fields.append(argument)
    for place, value in enumerate(fields):
        if (kind := type(value)) is int or kind is bool:
            continue
        if value is None:
            fields[place] = 0
        elif kind is MovableArray:
            movable.append((value, place))
            fields[place] = value.address
        elif not isinstance(value, (int, float)):
            fields[place] = gpu.address(value)
        elif isinstance(value, float):
            (fields[place],) = struct.unpack("<q", struct.pack("<d", value))
    packed = Arguments(fields, starts)
    for value, place in movable:
        value.fields.append((packed.buffer, place))
    return packed


def launch(gpu: "Gpu", kernel: KernelName, blocks: int, stream: int, *arguments: Any) -> None:
    if blocks:
        gpu.launcher(kernel, blocks, pack(gpu, arguments))(stream)


class ReusedLaunch:
    """This launches a kernel whose arguments are plain numbers, in a third of the time that `launch` takes."""

    def __init__(self, gpu: "Gpu", kernel: KernelName, layout: str, threads: int = BLOCK) -> None:
        """`layout` has a word for each argument, with its fields as `struct` spells them: "q" or "d"."""
        arguments = pack(gpu, [[0] * (struct.calcsize(each) // 8) for each in layout.split()])
        self._write = partial(struct.Struct(f"<{layout}").pack_into, arguments.buffer, 0)
        self._launch, self._lock = gpu.launcher_of_any_size(kernel, arguments, threads), threading.Lock()

    def __call__(self, blocks: int, stream: int, *fields: float) -> None:
        with self._lock:
            self._write(*fields)
            self._launch(blocks, stream)
