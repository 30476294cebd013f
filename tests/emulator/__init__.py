"""Runs plait's GPU code on the host. `EmulatedGpu` is enough for a kernel; `installation.py` emulates all of CUDA."""

import os
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

from plait._runtime.cuda.attributes import Attributes
from plait._runtime.cuda.launch import BLOCK
from tests.emulator.kernels import host_kernel
from tests.gpus import figures_of

IS_EMULATED = os.environ.get("PLAIT_EMULATE_GPU") == "1"
not_emulated = pytest.mark.skipif(IS_EMULATED, reason="the emulator has neither NVIDIA's libraries nor PyTorch's CUDA")

FIGURES = figures_of(
    "H100",
    MULTIPROCESSOR_COUNT=2,
    MAX_THREADS_PER_MULTIPROCESSOR=128,  # few, so that small matrices get the long slices that large ones get on a GPU
    MAX_SHARED_MEMORY_PER_BLOCK_OPTIN=1 << 17,  # as in cuda_on_host.h
    L2_CACHE_SIZE=1 << 20,
)


class EmulatedGpu(Attributes):
    """A stand-in for `Gpu` that runs the real CUDA sources at once, over NumPy arrays."""

    xp = np
    index = 0

    def __init__(self):
        super().__init__(FIGURES.__getitem__)

    def allocating(self, stream, doing, allocator=None):
        return nullcontext(np)

    def making_results(self):
        return nullcontext()

    def wait(self, stream):
        pass

    def hold_until_done(self, held, stream):
        pass

    def address(self, array):
        return array.ctypes.data

    def lasting_zeros(self, nbytes):
        return SimpleNamespace(memory=(memory := np.zeros(nbytes, np.uint8)), ptr=memory.ctypes.data)

    pinned = lasting_zeros

    def to_host(self, array):
        return array

    def launcher(self, kernel, blocks, arguments, shared_bytes=0, threads=BLOCK, waits_itself=False):
        built = host_kernel(kernel, False)
        return lambda stream: built.run(blocks, threads, built.copy_arguments(arguments.address))

    def launcher_of_any_size(self, kernel, arguments, threads):
        return lambda blocks, stream: self.launcher(kernel, blocks, arguments, threads=threads)(stream)
