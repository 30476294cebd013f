"""The baselines: cuSPARSE's preprocessed calls with nothing around them, not even plait's back end."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
from packaging.version import Version

from plait._backends.cusparse.library import INDEX_CODES, open_library
from plait._bench.peers import Prepared
from plait._bench.workload import FINITE_POISON, Workload, finite_poison
from plait._errors import PlaitError
from plait._runtime.arrays import ALIGNMENT, Array
from plait._runtime.numbers.contraction_types import LIBRARY_CODES
from plait._runtime.numbers.sparse_types import sum_dtype

_PLAIN = ZERO_BASED = 0
_COLUMN_MAJOR, _ROW_MAJOR = 1, 2
_FIRST_WITH_SPMV_OP = Version("12.8.2")  # older ones export the same names, with other arguments


class Setup:
    """This holds a handle, and descriptors and buffers that last until `cleanup` closes."""

    def __init__(self, case: Workload, cleanup: ExitStack) -> None:
        assert case.place.gpu
        self._case, self._cleanup = case, cleanup
        self.library = library = open_library(case.place.gpu.architecture)
        dtype, summed_in = case.matrix.dtype, sum_dtype(case.matrix.dtype)
        self.api, self.code, self.sum_code = library.api, LIBRARY_CODES[dtype.name], LIBRARY_CODES[summed_in.name]
        self.handle = library.take_handle(case.place.device)
        cleanup.callback(library.give_back, case.place.device, self.handle)
        self.api.set_stream(self.handle, case.place.stream)
        scalars = self._keep(np.array([1, 0], summed_in))
        self.alpha, self.beta = scalars.ctypes.data, scalars[1:].ctypes.data

    def _keep(self, array: Array) -> Array:
        self._cleanup.callback(lambda: array)
        return array

    def address(self, array: Array) -> int:
        return int(self._keep(array).data.ptr)

    def own(self, descriptor: int, destroy: Callable[[int], Any]) -> int:
        self._cleanup.callback(destroy, descriptor)
        return descriptor

    def buffer(self, size: int) -> int:
        return self.address(self._case.place.xp.empty(max(size, ALIGNMENT), np.uint8))

    def dense_result(self) -> Array:
        result = self._case.poisoned_result()
        result.fill(finite_poison(result.dtype))
        return result

    def csr(self, values: Array | None = None) -> int:
        storage = self._case.operands[0]._view.storage
        pattern, index_code = storage.pattern, INDEX_CODES[storage.pattern.indices.dtype]
        arrays = map(self.address, (pattern.indptr, pattern.indices, storage.values if values is None else values))
        matrix = self.api.create_csr(
            *pattern.shape, pattern.nnz, *arrays, index_code, index_code, ZERO_BASED, self.code
        )
        return self.own(matrix, self.api.destroy_sp_mat)

    def vector(self, array: Array) -> int:
        return self.own(self.api.create_dn_vec(len(array), self.address(array), self.code), self.api.destroy_dn_vec)

    def row_major(self, array: Array) -> int:
        return self._dense(self._case.place.xp.ascontiguousarray(array), array.shape[1], _ROW_MAJOR)

    def column_major(self, array: Array) -> int:
        return self._dense(self._case.place.xp.asfortranarray(array), array.shape[0], _COLUMN_MAJOR)

    def _dense(self, array: Array, leading: int, order: int) -> int:
        matrix = self.api.create_dn_mat(*array.shape, leading, self.address(array), self.code, order)
        return self.own(matrix, self.api.destroy_dn_mat)

    def prepared(self, function: Callable[..., None], call: tuple[int, ...], result: Any) -> Prepared:
        def run() -> Any:
            function(*call)
            return result

        return run, f"version {self.library.version}"


def spmv(case: Workload, cleanup: ExitStack, algorithm: str) -> Prepared:
    own = Setup(case, cleanup)
    call, y = spmv_call(own, own.csr(), case.operands[1], algorithm)
    if own.library.exports("cusparseSpMV_preprocess"):
        own.api.sp_mv_preprocess(*call)
    return own.prepared(own.api.sp_mv, call, y)


def spmv_call(own: Setup, matrix: int, x: Array, algorithm: str) -> tuple[tuple[int, ...], Array]:
    y = own.dense_result()
    operands = own.alpha, matrix, own.vector(x), own.beta, own.vector(y)
    call = own.handle, _PLAIN, *operands, own.code, int(own.api.SpMVAlg[algorithm])
    return (*call, own.buffer(own.api.sp_mv_buffer_size(*call))), y


def has_spmv_op(case: Workload) -> bool:
    if not case.place.gpu or case.matrix.dtype.kind == "c":
        return False
    try:
        return open_library(case.place.gpu.architecture).version >= _FIRST_WITH_SPMV_OP
    except PlaitError:  # the other baselines report it
        return False


def spmv_op(case: Workload, cleanup: ExitStack, algorithm: str) -> Prepared:
    own = Setup(case, cleanup)
    api, y = own.api, own.dense_result()
    addend = result = own.vector(y)
    vectors = own.vector(case.operands[1]), addend, result
    problem = own.handle, _PLAIN, own.csr(), *vectors, own.code, int(api.SpMVOpAlg[algorithm])
    buffer = own.buffer(api.sp_mv_op_buffer_size(*problem))
    descriptor = own.own(api.sp_mv_op_create_descr(*problem, buffer), api.sp_mv_op_destroy_descr)
    no_epilogue = 0, 0
    plan = own.own(api.sp_mv_op_create_plan(own.handle, descriptor, *no_epilogue), api.sp_mv_op_destroy_plan)
    return own.prepared(api.sp_mv_op, (own.handle, plan, own.alpha, own.beta, *vectors), y)


def spmm(case: Workload, cleanup: ExitStack, algorithm: str) -> Prepared:
    own = Setup(case, cleanup)
    api, y = own.api, own.dense_result()
    operands = own.alpha, own.csr(), own.row_major(case.operands[1]), own.beta, own.row_major(y)
    problem = own.handle, _PLAIN, _PLAIN, *operands, own.sum_code, int(api.SpMMAlg[algorithm])
    size = api.sp_mm_buffer_size(*problem)
    call = *problem, own.buffer(size)
    if size:  # with no buffer there is nothing to preprocess into
        api.sp_mm_preprocess(*call)
    return own.prepared(api.sp_mm, call, y)


def sddmm(case: Workload, cleanup: ExitStack) -> Prepared:
    own = Setup(case, cleanup)
    api, (mask, u, v) = own.api, case.operands
    values = case.place.xp.full(mask.nnz, FINITE_POISON, mask.dtype)
    operands = own.alpha, own.row_major(u), own.column_major(v), own.beta, own.csr(values)
    problem = own.handle, _PLAIN, _PLAIN, *operands, own.code, int(api.SDDMMAlg.DEFAULT)
    size = np.zeros((), np.uint64)
    api.sddmm_buffer_size(*problem, size.ctypes.data)
    call = *problem, own.buffer(int(size))
    api.sddmm_preprocess(*call)
    return own.prepared(api.sddmm, call, mask.with_values(values))
