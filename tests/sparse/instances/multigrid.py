"""Instances of multigrid's kernels."""

from plait._kernels import kernel
from tests.sparse.instances.dtypes import C64, C128, F32, F64, I32, I64

_PAIRS = (I32, F64), (I64, C64)
_OF_A_MATRIX = "fill_blocks", "size_rows", "fill_adjoint", "invert_level", "find_strengths"
_OF_A_PATTERN = "spread_keys", "decide_keys", "join_aggregates", "prolongator_pattern"
_STEPS = (I32, F64, F64, 1, 1), (I32, F32, F64, 3, 6), (I64, F32, C128, 1, 1), (I32, C64, C64, 2, 2)
INSTANCES = [
    *(kernel(name, *types) for name in _OF_A_MATRIX for types in _PAIRS),
    *(kernel(name, index) for name in _OF_A_PATTERN for index in (I32, I64)),
    *(kernel(name, dtype) for name in ("lanczos_sums", "lanczos_next") for dtype in (F32, C128)),
    *(kernel("cycle_step", *arguments) for arguments in _STEPS),
    *(kernel("multiply_blocks", *arguments) for arguments in [(I32, F64, 6, 3, 3), (I64, C64, 2, 2, 1)]),
    *(kernel("prolongator_values", *arguments) for arguments in [(I32, F64, 1), (I32, F32, 6), (I64, C64, 2)]),
    *(kernel("orthonormalize_modes", *arguments) for arguments in [(I32, F64, 6), (I64, C128, 1)]),
]
