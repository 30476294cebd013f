"""The kernels of contractions compile for each kind of GPU that the installed NVRTC serves. No GPU is needed."""

import ml_dtypes
import numpy as np
import pytest

from plait._backends.native.contractions.patches import PATCHES
from plait._backends.native.contractions.tilings import TILES
from plait._kernels import kernel
from plait._runtime.numbers.contraction_types import accumulator_dtype
from tests.compiling import assert_compiles

pytest.importorskip("cuda.bindings", reason="`make kernels` installs NVRTC and runs these")

from plait._runtime.cuda import compiler

I32, I64, F32, F64 = map(np.dtype, ["i4", "i8", "f4", "f8"])
TYPES = [
    (each, accumulator_dtype(each), each)
    for each in map(np.dtype, ["?", "i1", "i8", "f2", ml_dtypes.bfloat16, "f4", "c8", "c16"])
]

INSTANCES = [
    *(kernel("tiles", I32, 12, *[F64 if tile.down * tile.across < 10 else F32] * 3, *tile[:3], 3, 2) for tile in TILES),
    *(kernel("boxes", F64, F64, F64, *patch, 3) for patch in PATCHES),
    *(kernel("boxes", *types, *PATCHES[0], 3) for types in TYPES),
    *(kernel("boxes", *types, *PATCHES[-2], 2) for types in (*TYPES[3:5], TYPES[-1])),
    *(kernel("tiles", I64, 52, *types, *TILES[-1][:3], 3, 2) for types in TYPES),
    *(kernel("loop", I32, 12, *types, 2, 1, 4) for types in TYPES),
    *(kernel("strided", *types) for types in TYPES[3:]),
    *(kernel("block_sparse", I32, 2, *[each] * 3, 1) for each in (F64, TYPES[-1][0])),
    kernel("block_sparse", I64, 2, *TYPES[-2], 1),
    kernel("block_sparse", I32, 2, *TYPES[0], 0),
    kernel("block_sparse", I32, 1, *TYPES[4], 0),
    kernel("loop", I64, 52, F64, F64, F64, 4, 4, 1),
    kernel("loop", I32, 12, np.dtype("f2"), *TYPES[-1][1:], 1, 4, 0),
]


@pytest.mark.parametrize("which", ["oldest", "Ampere", "newest"])
@pytest.mark.parametrize("instance", INSTANCES, ids=lambda instance: instance.instance)
def test_compiles(instance, which):
    known = compiler.architectures()
    assert_compiles(instance, {"oldest": known[0], "Ampere": 80, "newest": known[-1]}[which])
