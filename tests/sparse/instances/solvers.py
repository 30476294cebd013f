"""Instances of the solvers' kernels, with the passes that are written for each method."""

import numpy as np
import scipy.sparse as sp

from plait import linalg
from plait._core.options import DEFAULTS
from plait._kernels import kernel
from plait._linalg.choice import METHODS, method_for
from plait._linalg.engine.cuda_source import compiled
from plait._linalg.methods.lsmr import Lsmr
from plait._linalg.setting import Setting
from tests.sparse.instances.dtypes import C64, C128, F32, F64, I32, I64

_TYPES = F32, F64, C64, C128


def _passes(name, dtype):
    a = sp.eye_array(2, dtype=dtype, format="csr")
    setting = Setting(a, {}, DEFAULTS, linalg.chebyshev(a, 1))
    setting.a.record = lambda x, y: x.recording.gather(setting.a, [I32, I32, np.dtype(dtype)], x, y)
    setting.machine = lambda recording: compiled(recording).kernel
    return (Lsmr(setting, 0, 0, 0, 0) if name == "lsmr" else method_for(name, setting, setting.m, False)).machine


_OF_ONE_TYPE = "project", "orthogonalize", "subtract_projection", "combine_basis", "invert_blocks"
INSTANCES = [
    *(_passes(name, dtype) for name in (*METHODS, "lsmr") for dtype in (F64, C64)),
    *(kernel(name, dtype) for name in _OF_ONE_TYPE for dtype in _TYPES),
    *(kernel("fill_with_noise", dtype) for dtype in (F32, F64)),
    *(kernel("find_colors", index) for index in (I32, I64)),
    *(kernel("factorize_rows", *types) for types in [(I32, F64), (I32, C64), (I64, F32), (I64, C128)]),
    *(kernel("substitute_color", *types) for types in [(I32, F64, F64), (I32, F32, C128), (I64, C64, C64)]),
    kernel("end_loop_if_stopped"),
]
