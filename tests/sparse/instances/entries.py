"""Instances of the kernels that pick, join, map and reduce entries."""

import numpy as np

from plait._kernels import kernel
from plait._matrix.entries.gpu import FEW_PIECES, MOST_PIECES, WORDS
from plait._matrix.entries.routines import Function, Reduction
from plait._runtime.numbers.sparse_types import real_dtype, sum_dtype
from tests.sparse.instances.dtypes import C64, C128, F32, F64, I32, I64, STORED

_WORDS = [*((I32, word) for word in WORDS.values()), (I64, WORDS[8])]
_VALUES = [*((I32, value) for value in STORED[2:]), (I64, F32)]


def _mapping(index, function, value):
    is_unary, real = Function.ABS <= function <= Function.IMAG, real_dtype(sum_dtype(value))
    out = np.dtype(bool) if function >= Function.NOT_EQUAL else real if is_unary and value.kind == "c" else value
    other = real if is_unary or function == Function.NOT_SMALL else sum_dtype(value)
    return kernel("map_values", index, value, other, out, int(function))


INSTANCES = [
    *(
        kernel(name, index)
        for name in ("measure_picked_rows", "measure_neighbours", "map_picked_columns", "mark_entries", "kron_rows")
        for index in (I32, I64)
    ),
    *(kernel(name, *types) for name in ("copy_picked_rows", "move_marked", "look_up_entries") for types in _WORDS),
    *(kernel("concatenate_rows", *types, room) for types in _WORDS[3:] for room in (FEW_PIECES, MOST_PIECES)),
    *(kernel(name, *types) for name in ("kron_entries", "add_to_dense", "add_to_columns") for types in _VALUES),
    *(
        _mapping(index, function, value)
        for function in Function
        for index, value in [(I32, STORED[-1]), (I64, C64)]
        if value.kind != "c" or not Function.LESS <= function <= Function.GREATER_EQUAL
    ),
    *(kernel("map_values", I32, *types, int(Function.MULTIPLY)) for types in [(F32, C128, C128), (C64, F64, C128)]),
    *(
        kernel("reduce_rows", index, value, I64 if kind == Reduction.COUNT else sum_dtype(value), int(kind))
        for kind in Reduction
        for index, value in [(I32, STORED[-2]), (I64, C128)]
    ),
    kernel("reduce_rows", I32, I64, I64, int(Reduction.SUM)),
]
