"""MATLAB's .mat files: SuiteSparse's struct `Problem`, or one sparse variable.

Versions 5 to 7 are read here, since `scipy.io.loadmat` crashes the process on a damaged type tag, and inflates a
variable whatever its size. They are trees of elements, each a tag with a type and a size, and then that many bytes.
An array is an element whose own elements are its flags, its shape, its name and then its content.
"""

import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.io
import scipy.sparse

from plait._errors import InvalidValueError
from plait._matrix.building.checks import check_indptr
from plait._matrix.building.foreign import RawMatrix, raw_arrays
from plait._matrix.files.errors import listing
from plait._matrix.files.source import Source
from plait._runtime.arrays import Array
from plait._runtime.memory import require_host_memory

_HEADER = 128
_BYTE_ORDERS = {b"\0\1IM": "<", b"\1\0MI": ">"}  # by the header's last bytes
_VERSION_7_3 = (b"\0\2IM", b"\2\0MI")
_NUMBERS = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8", 12: "i8", 13: "u8"}
_ARRAY, _COMPRESSED = 14, 15  # the other types of element
_STRUCT, _SPARSE = 2, 5  # classes of array, in the lowest byte of its flags
_LOGICAL, _COMPLEX = 0x200, 0x800
_START = 1024  # holds an array's flags, shape and name
_DAMAGED = "the MATLAB file is truncated or damaged"


class Element(NamedTuple):
    type: int
    data: memoryview
    order: str

    def numbers(self, kinds: str = "iu") -> Array:
        dtype = np.dtype(self.order + _NUMBERS.get(self.type, "V1"))
        if dtype.kind not in kinds or len(self.data) % dtype.itemsize:
            raise InvalidValueError(f"{_DAMAGED}: it has {len(self.data)} bytes of type {self.type} for numbers")
        return np.frombuffer(self.data, dtype)

    def parts(self) -> Iterator["Element"]:
        """Gives the elements within this one. Asking for more than there are is an error."""
        at = 0
        while at + 8 <= len(self.data):
            type, size = struct.unpack_from(self.order + "II", self.data, at)
            if type >> 16:  # up to four bytes share the tag's place
                yield Element(type & 0xFFFF, self.data[at + 4 : at + 8][: type >> 16], self.order)
                at += 8
            else:
                yield Element(type, self.data[at + 8 : at + 8 + size], self.order)
                at += 8 + size + -size % 8
        raise InvalidValueError(f"{_DAMAGED}: an array ends early")


class Variable(NamedTuple):
    flags: int
    shape: tuple[int, ...]
    name: str
    content: Iterator[Element]

    @property
    def is_sparse(self) -> bool:
        return self.flags & 0xFF == _SPARSE


def is_matlab(head: bytes) -> bool:
    return head[_HEADER - 4 : _HEADER] in (*_BYTE_ORDERS, *_VERSION_7_3)


def read_matlab(source: Source) -> RawMatrix:
    version = source.take(_HEADER)[-4:]
    if version in _VERSION_7_3:
        raise InvalidValueError(
            "it is a MATLAB 7.3 file, which is HDF5. Save the matrix again in MATLAB, with save('A.mat', 'A', '-v7'), "
            "or take SuiteSparse's Matrix Market archive of it, which also serves for matrices beyond -v7's 2 GB."
        )
    variables = [*_wanted_variables(source, _BYTE_ORDERS[version])]
    for fields in (_fields(each) for each in variables if not each.is_sparse):
        if "A" in fields and (a := _variable(fields["A"])) and a.is_sparse:
            zeros = _variable(fields["Zeros"]) if "Zeros" in fields else None
            return _with_zeros(_sparse(a), _sparse(zeros)) if zeros and zeros.is_sparse else _sparse(a)
    sparse = [each for each in variables if each.is_sparse]
    _check_one([each.name for each in sparse])
    return _sparse(sparse[0])


def _check_one(names: list[str]) -> None:
    if not names:
        raise InvalidValueError(
            "it holds no sparse variable, and no struct Problem with a sparse field A. "
            "For anything else, use plait.matrix(scipy.io.loadmat(path)[name])."
        )
    if len(names) > 1:
        raise InvalidValueError(
            f"it holds several sparse variables: {listing(names)}. "
            f"Take the one that you want, as in plait.matrix(scipy.io.loadmat(path)[{names[0]!r}])."
        )


def _wanted_variables(source: Source, order: str) -> Iterator[Variable]:
    """Gives the sparse variables and the struct `Problem`. No other is inflated beyond its start."""
    while tag := source.take(8):
        type, size = _tag(tag, order)
        require_host_memory(size, "one of its variables")
        source.expect(size + 8)
        stored = source.take(size)
        if len(stored) < size:
            raise InvalidValueError(f"{_DAMAGED}: a variable has {len(stored)} of its {size} bytes")
        if type == _ARRAY:
            content = memoryview(stored)
        else:
            # Deflate's own header is short, so a few times `_START` bytes are enough to give that many.
            start = zlib.decompressobj().decompress(stored[: 64 * _START], _START)
            content, size = memoryview(start)[8:], _tag(start[:8], order)[1]
        variable = _variable(Element(_ARRAY, content, order))
        if variable and (variable.is_sparse or (variable.name == "Problem" and variable.shape == (1, 1))):
            if type == _COMPRESSED:
                require_host_memory(size, f"inflating its variable {variable.name}")
                variable = _variable(Element(_ARRAY, _inflated(stored, size + 8)[8:], order))
            assert variable
            yield variable


def _tag(tag: bytes, order: str) -> tuple[int, int]:
    type, size = struct.unpack(order + "II", tag) if len(tag) == 8 else (0, 0)
    if type not in (_ARRAY, _COMPRESSED):
        raise InvalidValueError(f"{_DAMAGED}: it has {tag!r} where a variable should start")
    return type, size


def _inflated(stored: bytes, size: int) -> memoryview:
    inflater = zlib.decompressobj()
    inflated = inflater.decompress(stored, size + 8)  # with room for padding, so that it gets to the checksum
    if not inflater.eof or len(inflated) < size:
        raise InvalidValueError(f"{_DAMAGED}: a variable does not inflate to the {size} bytes that it announces")
    return memoryview(inflated)


def _variable(array: Element) -> Variable | None:
    """Opens a sparse array or a struct, and gives None for any other."""
    if not array.data:
        return None
    parts = array.parts()
    flags = int(next(parts).numbers()[:1].sum())
    if flags & 0xFF not in (_SPARSE, _STRUCT):
        return None
    shape, name = tuple(next(parts).numbers().tolist()), bytes(next(parts).data).decode(errors="replace")
    return Variable(flags, shape, name, parts)


def _fields(variable: Variable) -> dict[str, Element]:
    width, names = max(int(next(variable.content).numbers().sum()), 1), bytes(next(variable.content).data)
    return {
        names[at : at + width].partition(b"\0")[0].decode(errors="replace"): next(variable.content)
        for at in range(0, len(names), width)
    }


def _sparse(variable: Variable) -> RawMatrix:
    indices, indptr = next(variable.content).numbers(), next(variable.content).numbers()
    if len(variable.shape) != 2 or not 0 <= variable.shape[1] == len(indptr) - 1:
        raise InvalidValueError(f"{_DAMAGED}: an array of shape {variable.shape} has {len(indptr)} column starts")
    count, real = max(int(indptr[-1]), 0), next(variable.content)  # the arrays may have room for more entries
    if variable.flags & _LOGICAL and len(real.data) < 8 * count and _NUMBERS.get(real.type) == "f8":
        real = real._replace(type=2)  # MATLAB writes a byte for each, but calls them doubles
    parts = [real, next(variable.content)] if variable.flags & _COMPLEX else [real]
    numbers = [part.numbers("iuf")[:count] for part in parts]
    if any(len(each) < count for each in (indices, *numbers)):
        raise InvalidValueError(f"{_DAMAGED}: an array has fewer than its {count} entries")
    # Whole numbers are stored in the smallest type that holds them.
    dtype = np.dtype(np.float32 if all(_NUMBERS[part.type] == "f4" for part in parts) else np.float64)
    values = np.stack(numbers, axis=1, dtype=dtype).view(f"c{2 * dtype.itemsize}" if len(parts) == 2 else dtype)
    indptr, indices = (each.astype(each.dtype.newbyteorder("=")) for each in (indptr, indices[:count]))
    return RawMatrix("csc", indptr, indices, values.ravel(), variable.shape)


def _with_zeros(a: RawMatrix, zeros: RawMatrix) -> RawMatrix:
    """MATLAB cannot store a zero, so SuiteSparse keeps their places in a second matrix."""
    if zeros.shape != a.shape:
        raise InvalidValueError(f"Problem.A has shape {a.shape}, but Problem.Zeros has shape {zeros.shape}")
    columns = []
    for each in (a, zeros):
        check_indptr(each.first, len(each.second), base=0)
        columns.append(np.repeat(np.arange(a.shape[1]), np.diff(each.first.astype(np.int64))))
    values = np.concatenate([a.data, np.zeros(len(zeros.data), a.data.dtype)])
    return RawMatrix("coo", np.concatenate([a.second, zeros.second]), np.concatenate(columns), values, a.shape)


def is_matlab_4(head: bytes) -> bool:
    """Version 4 has no mark. It starts with a variable's type, shape, complexity and name, in either byte order."""
    headers = [struct.unpack_from(order + "5I", head) for order in "<>"] if len(head) > 20 else []
    return any(
        type < 1053 and is_complex < 2 and length > 1 and head[20:].find(0) == length - 1
        for type, _, _, is_complex, length in headers
    )


def read_matlab_4(source: Source) -> RawMatrix:
    """SciPy's reader serves here, since it is all Python, and nothing is compressed."""
    try:
        variables = scipy.io.loadmat(source.whole(), spmatrix=False)
    except (scipy.io.matlab.MatReadError, ValueError, TypeError, LookupError) as error:
        raise InvalidValueError(f"{_DAMAGED} ({error})") from None
    names = [name for name, value in variables.items() if scipy.sparse.issparse(value)]
    _check_one(names)
    return raw_arrays(variables[names[0]])
