"""The back ends of a step on block tensors. They are listed apart, so that dense work does not import them."""

from typing import Any

from plait._backends.cublas import blocks as cublas
from plait._backends.cutensor import blocks as cutensor
from plait._backends.native import blocks as native
from plait._backends.numpy.blocks import BlockProducts
from plait._core.choice import Backend, only
from plait._problems.block_step import BlockStep

# `auto` asks them in this order.
ON_GPU: dict[str, Backend[Any]] = {
    "native": Backend(on_gpu=True, table={BlockStep: native.offers}),
    "cublas": Backend(on_gpu=True, table={BlockStep: cublas.offers}),
    "cutensor": Backend(on_gpu=True, table={BlockStep: cutensor.offers}),
}
ON_HOST: dict[str, Backend[Any]] = {"numpy": Backend(on_gpu=False, table={BlockStep: only("blocks", BlockProducts)})}
BLOCK_BACKENDS = {**ON_HOST, **ON_GPU}
