// Puts matrices one below the other, each moved some columns to the right. Values are moved as words of their size.
//
// Each block copies a tile of one piece's entries and rows. The pieces are arguments, so nothing is uploaded.
#include "picks.cuh"

template <class Index, class Value>
struct Piece {
  Csr<Index> csr;
  const Value* values;
  int64 rows, entries, first_row, first_entry, first_column, first_block;
};

template <class Index, class Value, int PIECES>
struct Pieces {
  Piece<Index, Value> each[PIECES];
};

template <class Index, class Value, int PIECES>
__global__ void __launch_bounds__(BLOCK)
concatenate_rows(Index* indptr, Index* indices, Value* values, int count,
                 const __grid_constant__ Pieces<Index, Value, PIECES> pieces) {
  int number = 0;
  while (number + 1 < count && pieces.each[number + 1].first_block <= blockIdx.x) ++number;
  const Piece<Index, Value> piece = pieces.each[number];
  const int64 first = (blockIdx.x - piece.first_block) * (ITEMS * BLOCK) + threadIdx.x;
  Index columns[ITEMS], ends[ITEMS];
  Value moved[ITEMS];
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    const int64 at = first + item * BLOCK;
    columns[item] = load_cached_if(at < piece.entries, piece.csr.indices + at);
    moved[item] = load_cached_if(at < piece.entries, piece.values + at);
    ends[item] = load_cached_if(at < piece.rows, piece.csr.indptr + at + 1);
  }
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    const int64 at = first + item * BLOCK;
    if (at < piece.entries) {
      indices[piece.first_entry + at] = columns[item] + Index(piece.first_column);
      values[piece.first_entry + at] = moved[item];
    }
    if (at < piece.rows) indptr[piece.first_row + at + 1] = ends[item] + Index(piece.first_entry);
  }
  if (thread_index() == 0) indptr[0] = 0;
}
