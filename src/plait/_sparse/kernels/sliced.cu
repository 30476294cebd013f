// y = alpha * A x + beta * y, with A in the layout of sliced_layout.cuh.
//
// One warp owns one slice. It starts the loads of UNROLL steps before it uses any, since only loads in flight
// fill the memory bus. `Stored` is `Value`, or a byte that picks from `table`.
//
// No atomic adds of values: repeated runs agree bit for bit. Where columns are scattered at random, the time goes
// into gathering x, and this layout gains little.
#include "sliced_layout.cuh"
#include "split_rows.cuh"

template <int UNROLL, class Column, class Stored, class Value, class In, class Out>
__device__ Out lane_sum(const Vectors<In, Out>& vectors, const Column* columns, const Stored* stored,
                        const Value* table, int column, int steps, int length, bool conjugate) {
  Out sum{};
  Cursor cursor;
  for (int step = 0; step < steps; step += UNROLL) {
    Column code[UNROLL];
    Stored entry[UNROLL];
    In x[UNROLL];
#pragma unroll
    for (int ahead = 0; ahead < UNROLL; ++ahead) {
      const bool going = step + ahead < length;
      const int place = cursor.advance(going);
      code[ahead] = going ? load_streamed(columns + place) : 0;
      entry[ahead] = going ? load_streamed(stored + place) : Stored{};
    }
#pragma unroll
    for (int ahead = 0; ahead < UNROLL; ++ahead) {
      column = sizeof(Column) == 2 ? column + code[ahead] : code[ahead];
      x[ahead] = step + ahead < length ? vectors.x_at(column) : In{};
    }
#pragma unroll
    for (int ahead = 0; ahead < UNROLL; ++ahead) {
      Value value;
      if constexpr (sizeof(Stored) == 1) value = step + ahead < length ? load_cached(table + entry[ahead]) : Value{};
      else value = entry[ahead];
      sum = multiply_add(conjugate_if(conjugate, value), x[ahead], sum);
    }
  }
  return sum;
}

template <class Stored, class Value, class In, class Out, int UNROLL>
__global__ void __launch_bounds__(BLOCK)
sliced(Vectors<In, Out> vectors, const Slice* slices, int slice_count, const Piece* pieces, int piece_count,
       const unsigned char* lengths, const int* words, const Stored* stored, const Value* table, bool conjugate,
       Out* piece_sums, int* arrived) {
  const int index = warp_index();
  if (index >= slice_count) return;
  const Slice slice = load_cached(slices + index);
  const bool is_piece = index < piece_count;
  const int row = (index - piece_count) * WARP + lane_index();
  const int mark = is_piece ? lane_length(load_cached(pieces + index)) : load_cached(lengths + row);
  const int length = mark == SET_APART ? 0 : mark;

  words += slice.first_word;
  stored += slice.first_entry;
  Out sum = slice.base_column == WIDE
                ? lane_sum<UNROLL>(vectors, words, stored, table, 0, slice.steps, length, conjugate)
                : lane_sum<UNROLL>(vectors, reinterpret_cast<const unsigned short*>(words), stored, table,
                                   slice.base_column, slice.steps, length, conjugate);
  if (!is_piece) {
    if (mark != SET_APART) vectors.finish_row(row, sum);
    return;
  }
  const Piece piece = load_cached(pieces + index);
  sum = group_sum(sum);
  if (piece.pieces_of_row > 1)
    finish_piece(vectors, piece.row, sum, index - piece.first_of_row, piece.pieces_of_row,
                 piece_sums + piece.first_of_row, arrived + piece.first_of_row);
  else if (lane_index() == 0)
    vectors.finish_row(piece.row, sum);
}
