"""One step of a contraction on the CPU, as back ends see it."""

from collections.abc import Sequence
from dataclasses import dataclass

from plait._core.kernel import HostKernel
from plait._core.problem import Problem
from plait._problems.network import Term
from plait._runtime.arrays import DType


@dataclass(frozen=True)
class HostStep(Problem):
    """The inputs of a product are of `dtype` already, and each summed label is in both."""

    name = "step of a contraction on the CPU"
    on_gpu = False

    terms: Sequence[Term]
    result: Term  # a kernel may give these labels in another order
    extents: Sequence[int]
    dtype: DType


class HostStepKernel(HostKernel):
    """Such a kernel takes arrays whose axes are the inputs' labels. It is never scaled."""

    term: Term  # of the result
