"""cuSPARSE's sliced ELLPACK: slices of rows, each padded to its longest row and stored column by column."""

from contextlib import ExitStack
from typing import NamedTuple

from plait._backends.cusparse.library import INDEX_CODES
from plait._bench.bare_cusparse import ZERO_BASED, Setup, spmv_call
from plait._bench.contenders import Contender
from plait._bench.peers import Prepared
from plait._bench.workload import Unfit, Workload
from plait._matrix.matrix import SparseMatrix
from plait._runtime.arrays import Array
from plait._runtime.places import Place

SLICE_ROWS = 32
_PADDING_COLUMN = -1
_MOST_SLOTS_AN_ENTRY = 4


class SlicedEll(NamedTuple):
    offsets: Array  # of each slice's first slot, and of the end
    columns: Array
    values: Array


def sliced_ell(place: Place, matrix: SparseMatrix) -> SlicedEll:
    xp, indptr = place.xp, matrix.indptr
    slices = -(-matrix.shape[0] // SLICE_ROWS)
    lengths = xp.zeros(slices * SLICE_ROWS, "int64")
    lengths[: matrix.shape[0]] = indptr[1:] - indptr[:-1]
    offsets = xp.zeros(slices + 1, "int64")
    offsets[1:] = xp.cumsum(lengths.reshape(slices, SLICE_ROWS).max(axis=1) * SLICE_ROWS)
    slots = int(offsets[-1])
    if slots > _MOST_SLOTS_AN_ENTRY * matrix.nnz:
        raise Unfit(f"padding would make it {slots / matrix.nnz:.1f} times the entries")

    rows = matrix.row_indices
    slot = offsets[rows // SLICE_ROWS] + (xp.arange(matrix.nnz) - indptr[rows]) * SLICE_ROWS + rows % SLICE_ROWS
    index_dtype = indptr.dtype if slots < 2**31 else offsets.dtype
    columns, values = xp.full(slots, _PADDING_COLUMN, index_dtype), xp.zeros(slots, matrix.dtype)
    columns[slot], values[slot] = matrix.indices, matrix.values
    return SlicedEll(offsets.astype(index_dtype), columns, values)


def _spmv(case: Workload, cleanup: ExitStack) -> Prepared:
    """Prepares SpMV on sliced ELLPACK. The conversion to that format is its only preprocessing."""
    own, source = Setup(case, cleanup), case.matrix
    sell = sliced_ell(case.place, source)
    sizes, index_code = (*source.shape, source.nnz, len(sell.values), SLICE_ROWS), INDEX_CODES[sell.columns.dtype]
    matrix = own.api.create_sliced_ell(*sizes, *map(own.address, sell), index_code, index_code, ZERO_BASED, own.code)
    own.own(matrix, own.api.destroy_sp_mat)
    return own.prepared(own.api.sp_mv, *spmv_call(own, matrix, case.operands[1], "SELL_ALG1"))


BARE_SELL = Contender("cuSPARSE SELL", _spmv, plans=True, enters=lambda case: bool(case.place.gpu))
