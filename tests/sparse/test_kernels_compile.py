"""Every kernel compiles for the oldest and the newest GPU that the installed NVRTC serves. No GPU is needed."""

import re

import ml_dtypes
import numpy as np
import pytest

from plait._backends.native.layouts.sliced_layout import USES_ANY_COLUMNS, USES_ENCODED_VALUES
from plait._backends.native.products.csr import items_a_thread
from plait._backends.native.products.runs import longest_run
from plait._backends.shared.matrices.values import longest_span
from plait._kernels import SOURCES, kernel
from tests.compiling import assert_compiles

pytest.importorskip("cuda.bindings", reason="`make kernels` installs NVRTC and runs these")

from plait._runtime.cuda import compiler

I32, I64, U8, F32, F64, C64, C128 = map(np.dtype, ["i4", "i8", "u1", "f4", "f8", "c8", "c16"])
VALUES = [F32, F64, C64, C128]
INDEX_PAIRS = [(I32, I32), (I32, I64), (I64, I32), (I64, I64)]
PRODUCTS = [*((each,) * 3 for each in VALUES), (F64, C128, C128), (C64, F64, C128), (F32, np.dtype(bool), C64)]

HALVES = [(each,) * 3 for each in map(np.dtype, ["f2", ml_dtypes.bfloat16])]
MIXED_HALVES = [(F32, HALVES[0][0], F32), (HALVES[1][0], U8, HALVES[1][0]), (HALVES[0][0], C64, C64)]
ALL_PRODUCTS = PRODUCTS + HALVES + MIXED_HALVES
STORED = [*VALUES, *(each for each, _, _ in HALVES)]

INSTANCES = [
    *(
        kernel("csr_tiles", index, *types, items_a_thread(types[2]), planned)
        for index, planned in [(I32, 0), (I32, 1), (I64, 0)]
        for types in ALL_PRODUCTS
    ),
    *(kernel("describe_tiles", items) for items in (4, 8)),
    *(kernel("csr_scatter", index, *types) for index in (I32, I64) for types in PRODUCTS),
    *(kernel("sliced", *types, USES_ANY_COLUMNS | USES_ENCODED_VALUES, 3) for types in ALL_PRODUCTS),
    *(kernel("sliced", F64, F64, F64, 1 << bit, 8) for bit in range(5)),
    *(kernel("panels", *types, 1, 1) for types in ALL_PRODUCTS),
    *(kernel("panels", *types, 2, 4) for types in [PRODUCTS[0], *HALVES]),
    *(kernel("add_dense", x, y) for _, x, y in PRODUCTS),
    *(kernel("pack_values", value, keeps_codes) for value in STORED for keeps_codes in (0, 1)),
    *(kernel(name, value) for name in ("choose_values", "find_missing", "pack_panel_values") for value in STORED),
    *(kernel("sum_duplicates", index, value) for index in (I32, I64) for value in VALUES),
    *(kernel(name, value) for name in ("scale_dense", "start_solve") for value in VALUES),
    *(
        instance
        for types in ALL_PRODUCTS
        for index, run, lanes, rows in [(I32, longest_run(8, *types), 8, 3), (I64, 1, 1, 1)]
        for instance in (
            kernel("csr_columns", index, *types, run, lanes, rows, 2 + 2 * (rows > 1), 1, 128 * (1 + (rows == 1))),
            kernel("sampled_product", index, *types, run, lanes),
        )
    ),
    *(kernel("solve_triangle", index, *types) for index in (I32, I64) for types in PRODUCTS),
    *(kernel("select_values", index, value, y) for index in (I32, I64) for value, _, y in PRODUCTS),
    *(
        kernel(name, index, value)
        for name in ("read_diagonal", "sum_values")
        for index in (I32, I64)
        for value in VALUES
    ),
    *(
        kernel(name, index)
        for name in ("find_levels", "find_twins", "mark_new_entries", "count_sum_rows", "running_sum")
        for index in (I32, I64)
    ),
    *(kernel(name, *indices) for name in ("product_pattern", "place_entries") for indices in INDEX_PAIRS),
    *(kernel("product_scatter", *indices, value) for indices in INDEX_PAIRS for value in VALUES),
    *(kernel("product_values", *indices, value, longest_span(value)) for indices in INDEX_PAIRS for value in VALUES),
    *(kernel("masked_product", *indices, value) for indices in INDEX_PAIRS for value in VALUES),
    *(kernel("entrywise_product", value, has_b) for value in VALUES for has_b in (0, 1)),
    *(kernel(name) for name in ("choose_rows", "choose_columns", "split_parts", "pack_columns")),
    *(kernel(name) for name in ("count_buckets", "place_in_panels")),
    *(kernel("zero_rows", word, 4) for word in (U8, C128)),
    kernel("copy_with_zeros", C128, 8),
]


def test_no_kernel_is_left_out():
    sources = [path.read_text() for path in INSTANCES[0].source.parents[1].glob("*/*.cu")]
    defined = {name for source in sources for name in re.findall(r"__global__ void [^;{]*?\)\s(\w+)\(", source)}
    assert defined == set(SOURCES)
    of_einsum = {name for name, source in SOURCES.items() if source.parent.name == "contractions"}
    assert defined - of_einsum == {instance.function for instance in INSTANCES}


@pytest.mark.parametrize("which", [0, -1], ids=["oldest", "newest"])
@pytest.mark.parametrize("instance", INSTANCES, ids=lambda instance: instance.instance)
def test_compiles(instance, which):
    assert_compiles(instance, compiler.architectures()[which])
