"""The CUDA sources, and the name of each kernel in them."""

from pathlib import Path

from plait._runtime.arrays import DType
from plait._runtime.launch import KernelName

SOURCES = {
    "add_vector": "vectors.cu",
    "scale_vector": "vectors.cu",
    "sum_duplicates": "assemble.cu",
    "csr_tiles": "csr_tiles.cu",
    "csr_scatter": "csr_scatter.cu",
    "sliced": "sliced.cu",
    "choose_rows": "sliced_build.cu",
    "measure_slices": "sliced_build.cu",
    "pack_columns": "sliced_build.cu",
    "pack_values": "sliced_build.cu",
    "find_missing": "value_table.cu",
}
_FOLDER = Path(__file__).parent


def kernel(function: str, *template_arguments: DType | int) -> KernelName:
    return KernelName(_FOLDER / SOURCES[function], function, template_arguments)
