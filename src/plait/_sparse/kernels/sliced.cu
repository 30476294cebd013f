// y = alpha * A x + beta * y, with A in the layout of sliced_layout.cuh.
//
// One warp owns one slice. It starts the loads of UNROLL steps before it uses any, since only loads in flight
// fill the memory bus. `Stored` is `Value`, or a byte that picks from `table`.
//
// No atomic adds of values: repeated runs agree bit for bit. Where columns are scattered at random, the time goes
// into gathering x, and this layout gains nothing. `words` and `stored` need one readable element past their ends.
#include "sliced_layout.cuh"
#include "split_rows.cuh"

// Nothing here branches: a lane that has ended loads a neighbour's entry and x[0], and drops the product.
template <int UNROLL, class Column, class Stored, class Value, class In, class Out>
__device__ Out lane_sum(const Vectors<In, Out>& vectors, const Column* columns, const Stored* stored,
                        const Value* table, int column, int steps, int length, bool conjugate) {
  keep_in_register(columns);
  keep_in_register(stored);
  Out sum{};
  Cursor cursor;
#pragma unroll 1
  for (int step = 0, left = length; step < steps; step += UNROLL, left -= UNROLL) {
    Column code[UNROLL];
    Stored entry[UNROLL];
    In x[UNROLL];
#pragma unroll
    for (int ahead = 0; ahead < UNROLL; ++ahead) {
      const unsigned place = cursor.advance(ahead < left);
      code[ahead] = load_streamed(columns + place);
      entry[ahead] = load_streamed(stored + place);
    }
#pragma unroll
    for (int ahead = 0; ahead < UNROLL; ++ahead) {
      column = sizeof(Column) == 2 ? int(unsigned(column) + code[ahead]) : code[ahead];
      x[ahead] = vectors.x.at(ahead < left ? column : 0);
    }
#pragma unroll
    for (int ahead = 0; ahead < UNROLL; ++ahead) {
      Value value;
      if constexpr (sizeof(Stored) == 1) value = load_cached(table + entry[ahead]);
      else value = entry[ahead];
      const Out next = multiply_add(conjugate_if(conjugate, value), x[ahead], sum);
      sum = ahead < left ? next : sum;
    }
  }
  return sum;
}

// Left alone, the compiler takes more registers than the entries in flight need, and fewer warps fit.
__device__ constexpr int blocks_to_fit(int bytes_in_flight) { return bytes_in_flight <= 32 ? 8 : 5; }

template <class Stored, class Value, class In, class Out, int UNROLL>
__global__ void __launch_bounds__(BLOCK, blocks_to_fit(UNROLL * sizeof(Out)))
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
