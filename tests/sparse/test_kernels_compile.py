"""Every kernel compiles for the oldest and the newest GPU that the installed NVRTC serves. No GPU is needed."""

import re

import numpy as np
import pytest

from plait._sparse.backends.native.csr import items_a_thread
from plait._sparse.backends.native.sliced import UNROLLS
from plait._sparse.kernels import SOURCES, kernel
from plait._sparse.sparse_result.values import longest_span

pytest.importorskip("cuda.bindings", reason="`make kernels` installs NVRTC and runs these")

from plait._runtime import compiler

I32, I64, U8, F32, F64, C64, C128 = map(np.dtype, ["i4", "i8", "u1", "f4", "f8", "c8", "c16"])
VALUES = [F32, F64, C64, C128]
INDEX_PAIRS = [(I32, I32), (I32, I64), (I64, I32), (I64, I64)]
PRODUCTS = [*((each,) * 3 for each in VALUES), (F64, C128, C128), (C64, F64, C128), (F32, np.dtype(bool), C64)]

INSTANCES = [
    *(kernel("csr_tiles", index, *types, items_a_thread(types[2])) for index in (I32, I64) for types in PRODUCTS),
    *(kernel("csr_scatter", index, *types) for index in (I32, I64) for types in PRODUCTS),
    *(kernel("sliced", stored, *types, UNROLLS[0]) for types in PRODUCTS for stored in (U8, types[0])),
    *(kernel("sliced", value, value, value, value, UNROLLS[1]) for value in (F32, F64, C64)),
    *(kernel("add_dense", x, y) for _, x, y in PRODUCTS),
    *(kernel("pack_values", stored, value) for value in VALUES for stored in (U8, value)),
    *(kernel("sum_duplicates", index, value) for index in (I32, I64) for value in VALUES),
    *(kernel(name, value) for name in ("scale_dense", "start_solve", "find_missing") for value in VALUES),
    *(
        kernel("csr_columns", index, *types, run)
        for index in (I32, I64)
        for types in PRODUCTS
        for run in {1, 16 // types[2].itemsize}
    ),
    *(
        kernel(name, index, *types)
        for name in ("solve_triangle", "sampled_product")
        for index in (I32, I64)
        for types in PRODUCTS
    ),
    *(kernel("select_values", index, value, y) for index in (I32, I64) for value, _, y in PRODUCTS),
    *(
        kernel(name, index, value)
        for name in ("read_diagonal", "sum_values")
        for index in (I32, I64)
        for value in VALUES
    ),
    *(
        kernel(name, index)
        for name in ("find_levels", "mark_new_entries", "count_sum_rows", "running_sum")
        for index in (I32, I64)
    ),
    *(kernel(name, *indices) for name in ("product_pattern", "place_entries") for indices in INDEX_PAIRS),
    *(kernel("product_scatter", *indices, value) for indices in INDEX_PAIRS for value in VALUES),
    *(kernel("product_values", *indices, value, longest_span(value)) for indices in INDEX_PAIRS for value in VALUES),
    *(kernel(name) for name in ("choose_rows", "measure_slices", "pack_columns")),
]


def test_no_kernel_is_left_out():
    sources = [path.read_text() for path in INSTANCES[0].source.parent.glob("*.cu")]
    defined = {name for source in sources for name in re.findall(r"__global__ void [^;{]*?\)\s(\w+)\(", source)}
    assert defined == set(SOURCES) == {instance.function for instance in INSTANCES}


@pytest.mark.parametrize("which", [0, -1], ids=["oldest", "newest"])
@pytest.mark.parametrize("instance", INSTANCES, ids=lambda instance: instance.instance)
def test_compiles(instance, which):
    name, cubin = compiler.compile_kernel(instance, compiler.architectures()[which])
    assert cubin.startswith(b"\x7fELF")
    assert name in cubin
