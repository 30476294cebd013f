"""The baseline: a preprocessed cusparseSpMV with nothing around it, not even plait's back end."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

from plait._bench.case import Case
from plait._sparse.backends.cusparse.library import INDEX_CODES, VALUE_CODES, open_library


def bare_cusparse(case: Case, cleanup: ExitStack, algorithm: str) -> tuple[Callable[[], Any], str]:
    assert case.place.gpu
    library, storage = open_library(case.place.gpu.architecture), case.operands[0]._view.storage
    api, pattern, x = library.api, storage.pattern, case.operands[1]
    y = case.poisoned_result()
    code, index_code = VALUE_CODES[storage.dtype], INDEX_CODES[pattern.indices.dtype]
    handle = library.take_handle(storage.device)
    cleanup.callback(library.give_back, storage.device, handle)
    api.set_stream(handle, case.place.stream)
    arrays = (array.data.ptr for array in (pattern.indptr, pattern.indices, storage.values))
    matrix = api.create_csr(*pattern.shape, pattern.nnz, *arrays, index_code, index_code, 0, code)
    cleanup.callback(api.destroy_sp_mat, matrix)
    x_vector, y_vector = (api.create_dn_vec(len(vector), vector.data.ptr, code) for vector in (x, y))
    cleanup.callback(api.destroy_dn_vec, x_vector)
    cleanup.callback(api.destroy_dn_vec, y_vector)

    scalars = np.array([1, 0], storage.dtype)
    alpha, beta = scalars.ctypes.data, scalars[1:].ctypes.data
    call: tuple[int, ...] = handle, 0, alpha, matrix, x_vector, beta, y_vector, code, int(api.SpMVAlg[algorithm])
    buffer = case.place.xp.empty(max(api.sp_mv_buffer_size(*call), 16), np.uint8)
    cleanup.callback(lambda: (scalars, buffer))  # alive until then
    call += (buffer.data.ptr,)
    if library.exports("cusparseSpMV_preprocess"):
        api.sp_mv_preprocess(*call)
    sp_mv = api.sp_mv

    def run() -> Any:
        sp_mv(*call)
        return y

    return run, f"version {library.version}"
