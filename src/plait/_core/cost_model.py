"""The rough costs that rules share. They were measured on an H100 and its host, and scale with a GPU's attributes.

A wrong figure here costs time, never a right result. What suits only one kernel, such as a tile's size, is beside it.
"""

from typing import NamedTuple

import numpy as np

from plait._runtime.arrays import DType
from plait._runtime.cuda.attributes import Attributes
from plait._runtime.devices import CPU, open_gpu

# The shares of `Attributes.bytes_a_second` at which a kernel gets through its input.
COPYING_SHARE = 0.4643  # it also writes each byte
FIRST_PRODUCT_SHARE = 0.7143  # a sparse product with no plan
ADDING_SHARE = 0.9107  # adding up partial sums

SHORTEST_KERNEL_SECONDS = 3e-6
SHORTEST_LIBRARY_SECONDS = 1e-5  # a call of cuBLAS or cuTENSOR
LIBRARY_PENALTY_SECONDS = 3e-6  # calling one takes longer, and a graph cannot follow its operands to new addresses
CALL_SECONDS = 1.2e-5  # Python's part of a repeated call


class Machine(NamedTuple):
    """These rates order a contraction. They matter only by their ratios, and for the time that a search deserves."""

    products: float  # a second, in large matrix products
    elements: float  # moved in a second
    step_seconds: float  # the least that a step takes
    issue_seconds: float  # the least that it takes beside other steps


HOST = Machine(products=3e10, elements=6e8, step_seconds=3e-6, issue_seconds=3e-6)


def gpu_machine(gpu: Attributes, dtype: DType) -> Machine:
    """Gives a GPU's rates. Every dtype counts as float32 or as float64, which most GPUs multiply far more slowly."""
    products = gpu.products_a_second(np.dtype(np.float64 if dtype.char in "dD" else np.float32))
    # Steps reach these shares of the rates, which count elements of 8 bytes.
    return Machine(6 / 7 * products, 6 / 7 * gpu.bytes_a_second / 8, step_seconds=4e-6, issue_seconds=1.5e-6)


def machine_for(device: int, dtype: DType) -> Machine:
    return HOST if device == CPU else gpu_machine(open_gpu(device), dtype)
