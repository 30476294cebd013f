"""The instances of the kernels for batches that the tests compile."""

from plait._kernels import kernel
from tests.sparse.instances.dtypes import ALL_PRODUCTS, C128, F32, F64, HALVES, I32, I64

(HALF, _, _), (BRAIN, _, _) = HALVES
_REAL = [(I32, F32, 4), (I64, F64, 2), (I32, BRAIN, 1)]
INSTANCES = [
    *(kernel("batch_product", I32, *types, 1, 0) for types in ALL_PRODUCTS),
    *(kernel("batch_product", index, *[each] * 3, run, extreme) for index, each, run in _REAL for extreme in (0, 1)),
    kernel("batch_product", I32, HALF, HALF, HALF, 8, 1),
    *(kernel("chosen_product", index, *[each] * 6, run, side) for index, each, run in _REAL for side in (0, 1)),
    kernel("chosen_product", I32, HALF, HALF, HALF, F32, F32, F32, 4, 0),
    *(kernel("chosen_sampled_product", index, *[each] * 6, run) for index, each, run in _REAL),
    *(kernel("batch_sampled_product", index, *[each] * 3, run) for index, each, run in [*_REAL, (I32, C128, 1)]),
    kernel("batch_sampled_product", I32, HALF, HALF, F32, 8),
    *(kernel("sampled_add", I32, *types) for types in ALL_PRODUCTS),
    *(kernel("scatter_product", index, F32, each, F32) for index, each in [(I32, F32), (I64, HALF)]),
    *(kernel("softmax", index, each) for index, each, _ in _REAL),
    *(kernel("softmax_gradient", index, *[each] * 3) for index, each, _ in _REAL),
]
