"""Instances of the kernels of `svd` and `qr`."""

from plait._kernels import kernel
from tests.sparse.instances.dtypes import C64, C128, F32, F64

_OF_MATRICES = "small_qr", "small_svd", "make_hermitian", "take_triangle", "give_phases"
INSTANCES = [
    *(kernel(name, dtype) for name in _OF_MATRICES for dtype in (F32, F64, C64, C128)),
    *(kernel(name, dtype) for name in ("measure_runs", "scale_runs") for dtype in (F32, F64)),
]
