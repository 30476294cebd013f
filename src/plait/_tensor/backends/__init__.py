"""The back ends of a contraction."""

from plait._planning.choice import Backend
from plait._tensor.backends import cublas, cutensor, cutensormg, cutensornet, native
from plait._tensor.step import Kernel, Step

# For each step on a GPU, in the order in which `auto` asks them.
STEP_BACKENDS: dict[str, Backend[Step, Kernel]] = {
    "native": native.offers,
    "cublas": cublas.offers,
    "cutensor": cutensor.offers,
    "cutensormg": cutensormg.offers,
}
# These take a whole network as one step, and only when they are named.
NETWORK_BACKENDS: dict[str, Backend[Step, Kernel]] = {"cutensornet": cutensornet.offers}
TENSOR_BACKENDS = ("numpy", *STEP_BACKENDS, *NETWORK_BACKENDS)
