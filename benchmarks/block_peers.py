"""The cases of block_structures.py in $PLAIT_WORKLOADS, and what a user would run on them without plait."""

import ctypes
import os
import sys

import numpy as np

import plait

sys.path.append(os.environ["PLAIT_WORKLOADS"])
from block_structures import CASES, products

__all__ = ["CASES", "BlockLoop", "Cutensor", "layouts_of"]


def layouts_of(case):
    """Gives new layouts of the two operands."""
    sectors = {index: dict(enumerate(sizes.tolist())) for index, sizes in case.sectors.items()}
    return [
        plait.BlockLayout([sectors[index] for index in term], map(tuple, blocks.tolist()))
        for term, blocks in zip(case.terms[:2], case.blocks, strict=False)
    ]


class BlockLoop:
    """A `tensordot` for each product, of NumPy or PyTorch. The pairs and the views are found beforehand.

    The result is a dictionary, whose blocks stay transposed views where that saves a copy.
    """

    def __init__(self, case, a, b, library):
        first, second, result = case.terms
        shared = [index for index in first if index in second]
        free = [index for index in first + second if index not in shared]
        self._axes = [[term.index(index) for index in shared] for term in (first, second)]
        self._order, self._tensordot = [*map(free.index, result)], library.tensordot
        self._permute = np.transpose if library is np else library.permute
        left, right = ([*each.blocks.values()] for each in (a, b))
        self._products = [(left[i], right[j], key) for i, j, key in products(case.expression, *case.blocks[:2])]

    def __call__(self):
        sums = {}
        for left, right, key in self._products:
            if key in sums:
                sums[key] += self._tensordot(left, right, self._axes)
            else:
                sums[key] = self._tensordot(left, right, self._axes)
        if self._order == sorted(self._order):
            return sums
        return {key: self._permute(block, self._order) for key, block in sums.items()}


class Cutensor:
    """cuTENSOR's block-sparse contraction through nvmath-python. It is given the result's blocks and all pointers."""

    def __init__(self, case, arrays):
        """`arrays` has the flat CuPy arrays of both operands and of the result."""
        from plait._backends.cutensor.library import open_library
        from plait._runtime.devices import open_gpu

        self._library = open_library(open_gpu())
        assert not isinstance(self._library, str), self._library
        self._code, self._scalars = {"d": 1, "D": 5}[arrays[0].dtype.char], np.array([1, 0], arrays[0].dtype)
        self._tensors, self._pointers, self._plan = [], [], None
        for tensor, (term, blocks, array) in enumerate(zip(case.terms, case.blocks, arrays, strict=True)):
            sizes, extents = case.shapes(tensor).prod(axis=1), [case.sectors[index] for index in term[::-1]]
            self._pointers.append(array.data.ptr + (sizes.cumsum() - sizes) * array.itemsize)
            lists = np.array([*map(len, extents)], np.uint32), np.concatenate(extents), blocks[:, ::-1].copy()
            self._tensors.append(([*map(ord, term[::-1])], len(blocks), lists))

    def plan(self):
        import cupy

        api, handle, tensors = self._library.api, self._library.handle, []
        for modes, count, lists in self._tensors:
            addresses = [each.ctypes.data for each in lists]
            descriptor = api.create_block_sparse_tensor_descriptor(handle, len(modes), count, *addresses, 0, self._code)
            tensors += [descriptor, modes, 1]
        operation = api.create_block_sparse_contraction(handle, *tensors, *tensors[6:8], self._library.precision(True))
        preference, needed = api.create_plan_preference(handle, -1, 0), ctypes.c_uint64()
        self._plan = api.create_plan(
            handle, operation, preference, api.estimate_workspace_size(handle, operation, preference, 2)
        )
        api.plan_get_attribute(handle, self._plan, 0, ctypes.addressof(needed), 8)
        self._workspace = cupy.empty(needed.value, np.uint8)

    def __call__(self):
        a, b, c = (each.ctypes.data for each in self._pointers)
        one, zero = self._scalars.ctypes.data, self._scalars[1:].ctypes.data
        workspace = self._workspace.data.ptr, self._workspace.size
        self._library.api.block_sparse_contract(self._library.handle, self._plan, one, a, b, zero, c, c, *workspace, 0)
