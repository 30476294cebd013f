"""The CUDA sources, and the name of each kernel in them."""

from functools import cache
from pathlib import Path

from plait._runtime.arrays import DType
from plait._runtime.cuda.launch import KernelName

_FUNCTIONS = {
    "contractions/loop.cu": ["loop"],
    "contractions/tiles.cu": ["tiles"],
    "layouts/panels.cu": ["panels"],
    "layouts/panels_build.cu": ["count_buckets", "place_in_panels", "pack_panel_values"],
    "layouts/sliced.cu": ["sliced"],
    "layouts/sliced_columns.cu": ["choose_rows", "choose_columns", "split_parts", "pack_columns"],
    "layouts/sliced_values.cu": ["choose_values", "pack_values"],
    "layouts/value_table.cu": ["find_missing"],
    "products/csr_columns.cu": ["csr_columns"],
    "products/csr_scatter.cu": ["csr_scatter"],
    "products/csr_tiles.cu": ["csr_tiles"],
    "products/csr_tiles_build.cu": ["describe_tiles"],
    "products/solve.cu": ["find_levels", "start_solve", "solve_triangle"],
    "products/twins.cu": ["find_twins"],
    "sparse_results/entrywise.cu": ["entrywise_product"],
    "sparse_results/masked.cu": ["masked_product"],
    "sparse_results/product_pattern.cu": ["product_pattern"],
    "sparse_results/product_scatter.cu": ["product_scatter"],
    "sparse_results/product_values.cu": ["product_values"],
    "sparse_results/running_sum.cu": ["running_sum"],
    "sparse_results/sampled.cu": ["sampled_product"],
    "sparse_results/sum.cu": ["mark_new_entries", "count_sum_rows", "place_entries", "sum_values"],
    "values/assemble.cu": ["sum_duplicates"],
    "values/select.cu": ["select_values", "read_diagonal"],
    "values/vectors.cu": ["add_dense", "scale_dense"],
    "values/zero_rows.cu": ["zero_rows", "copy_with_zeros"],
}
_FOLDER = Path(__file__).parent
SOURCES = {function: _FOLDER / file for file, functions in _FUNCTIONS.items() for function in functions}


@cache
def kernel(function: str, *template_arguments: DType | int) -> KernelName:
    return KernelName(SOURCES[function], function, template_arguments)
