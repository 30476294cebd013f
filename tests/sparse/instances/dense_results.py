"""Instances of the kernels that give dense results, and of those that build their layouts."""

from plait._backends.native.layouts.sliced_layout import USES_ANY_COLUMNS, USES_ENCODED_VALUES
from plait._backends.native.products.csr import items_a_thread
from plait._backends.native.products.runs import longest_run
from plait._kernels import kernel
from tests.sparse.instances.dtypes import (
    ALL_PRODUCTS,
    F64,
    HALVES,
    I32,
    I64,
    PRODUCTS,
    STORED,
    VALUES,
)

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
    *(kernel(name, value) for name in ("scale_dense", "start_solve") for value in VALUES),
    *(
        instance
        for types in ALL_PRODUCTS
        for index, run, lanes, rows in [(I32, longest_run(8, *types), 8, 3), (I64, 1, 1, 1)]
        for instance in (
            kernel("csr_columns", index, *types, run, 1, lanes, rows, 2 + 2 * (rows > 1), 1, 128 * (1 + (rows == 1))),
            kernel("sampled_product", index, *types, run, lanes),
        )
    ),
    *(kernel("csr_columns", I32, *types, 1, 2, 16, 1, 2, 1, 128) for types in [PRODUCTS[0], *HALVES]),
    *(
        kernel("clusters", value, y, run, 8, 512, 3)
        for value, x, y in ALL_PRODUCTS
        if x == y
        for run in (1, 16 // y.itemsize)
    ),
    *(kernel("sweep", value, y, 8) for value, x, y in ALL_PRODUCTS if x == y),
    *(kernel("finish_sweeps", value, 2) for value in STORED),
    *(kernel(name, value) for name in ("pack_cluster_values", "pack_sweeps") for value in STORED),
    *(kernel(name) for name in ("spread_seeds", "cut_clusters", "list_clusters")),
    *(kernel("pad_rows", x, y) for _, x, y in ALL_PRODUCTS),
    *(kernel("fill_dense", I32, value, y) for value, _, y in ALL_PRODUCTS),
    *(kernel("finish_dense", I32, *types, types[2]) for types in ALL_PRODUCTS),
    *(kernel("finish_dense", I64, *types, PRODUCTS[0][0]) for types in HALVES),
    *(kernel("mend_dense", I64, value, value) for value in STORED),
    *(kernel("solve_triangle", index, *types) for index in (I32, I64) for types in PRODUCTS),
    *(kernel(name) for name in ("choose_rows", "choose_columns", "split_parts", "pack_columns")),
    *(kernel(name) for name in ("count_buckets", "place_in_panels")),
    *(kernel(name, index) for name in ("find_levels", "find_twins") for index in (I32, I64)),
]
