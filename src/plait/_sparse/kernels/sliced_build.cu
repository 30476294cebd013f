// Builds the layout of sliced_layout.cuh from CSR with sorted columns. One warp a slice, in four passes:
// choose_rows, measure_slices, pack_columns and pack_values. New values need only the last.
#include "sliced_layout.cuh"
#include "value_table.cuh"

// What a row set apart costs beyond its own steps, in steps: a warp's start, its sum and its lone store.
constexpr int PIECE_COST = 6;

// Sets the longest rows of each slice apart: as many as make the slice and their pieces cheapest together.
// `lengths` is padded to whole slices, with rows that are set apart and have no pieces.
__global__ void __launch_bounds__(BLOCK)
choose_rows(const int* indptr, int64 rows, int most_steps, int piece_entries, unsigned char* lengths, int* piece_counts) {
  const int64 row = thread_index();
  if (row - lane_index() >= rows) return;
  const int length = row < rows ? indptr[row + 1] - indptr[row] : 0;
  const int cutoff = length <= most_steps ? length : 0;  // each lane tries its own length
  int cost = cutoff;
  for (int lane = 0; lane < WARP; ++lane) {
    const int other = __shfl_sync(ALL_LANES, length, lane);
    if (other > cutoff && other <= most_steps) cost += other / WARP + PIECE_COST;
  }
  const int best_cutoff = warp_min(cost * 256 + cutoff) % 256;
  const bool apart = length > best_cutoff;
  lengths[row] = apart || row >= rows ? SET_APART : length;
  if (row < rows) piece_counts[row] = apart ? (length - 1) / piece_entries + 1 : 0;
}

// Where a lane's entries lie in CSR.
struct Lane {
  int64 start;
  int stride, length;

  __device__ int64 at(int step) const { return start + step * stride; }

  __device__ static Lane of_piece(const int* indptr, Piece piece, int index, int piece_entries) {
    const int64 start = indptr[piece.row] + int64(index - piece.first_of_row) * piece_entries;
    return {start + lane_index(), WARP, lane_length(piece)};
  }

  __device__ static Lane of_row(const int* indptr, const unsigned char* lengths, int slice_of_rows) {
    const int row = slice_of_rows * WARP + lane_index();
    return lengths[row] == SET_APART ? Lane{0, 1, 0} : Lane{indptr[row], 1, lengths[row]};
  }
};

// The arguments that the last three passes share; the fields are those of sliced_layout.py.
struct Layout {
  const int* indptr;
  const unsigned char* lengths;
  Slice* slices;
  Piece* pieces;
  int64 slice_count, piece_count, piece_entries;

  __device__ Lane lane(int index) const {
    return index < piece_count ? Lane::of_piece(indptr, pieces[index], index, int(piece_entries))
                               : Lane::of_row(indptr, lengths, index - int(piece_count));
  }
};

// Describes each piece, chooses each slice's encoding, and gives the room that it needs.
// `piece_ends` is the running sum of choose_rows' counts.
__global__ void __launch_bounds__(BLOCK)
measure_slices(Layout layout, const int* indices, const int* piece_ends, int64 rows, int* entry_counts, int* word_counts) {
  const int index = warp_index();
  if (index >= layout.slice_count) return;
  Lane lane;
  if (index < layout.piece_count) {
    const int row = int(count_below(index + 1, rows, [=](int64 probe) { return piece_ends[probe]; }));
    const int first = row ? piece_ends[row - 1] : 0;
    const int64 left = layout.indptr[row + 1] - layout.indptr[row] - (index - first) * layout.piece_entries;
    const Piece piece{row, int(smaller(left, layout.piece_entries)), first, piece_ends[row] - first};
    if (lane_index() == 0) layout.pieces[index] = piece;
    lane = Lane::of_piece(layout.indptr, piece, index, int(layout.piece_entries));
  } else {
    lane = layout.lane(index);
  }

  const int base_column = warp_min(lane.length ? indices[lane.start] : 0x7fffffff);
  bool far = false;
  for (int step = 0, previous = base_column; step < lane.length && !far; ++step) {
    const int column = indices[lane.at(step)];
    far = column - previous > 0xffff;
    previous = column;
  }
  const bool wide = __ballot_sync(ALL_LANES, far) != 0;
  const int entries = group_sum(lane.length), steps = -warp_min(-lane.length);
  if (lane_index() == 0) {
    layout.slices[index] = {0, 0, wide ? WIDE : base_column, steps};
    entry_counts[index] = entries;
    word_counts[index] = wide ? entries : (entries + 1) / 2;
  }
}

// `entry_ends` and `word_ends` are the running sums of measure_slices' counts.
__global__ void __launch_bounds__(BLOCK)
pack_columns(Layout layout, const int* indices, const int* entry_ends, const int* word_ends, int* words) {
  const int index = warp_index();
  if (index >= layout.slice_count) return;
  Slice& slice = layout.slices[index];
  const int first_word = index ? word_ends[index - 1] : 0, base_column = slice.base_column, steps = slice.steps;
  if (lane_index() == 0) {
    slice.first_entry = index ? entry_ends[index - 1] : 0;
    slice.first_word = first_word;
  }
  const Lane lane = layout.lane(index);
  Cursor cursor;
  for (int step = 0, previous = base_column; step < steps; ++step) {
    const int place = cursor.advance(step < lane.length);
    if (step >= lane.length) continue;
    const int column = indices[lane.at(step)];
    if (base_column == WIDE) words[first_word + place] = column;
    else reinterpret_cast<unsigned short*>(words + first_word)[place] = column - previous;
    previous = column;
  }
}

// `order`, if given, says where in `values` each entry of the CSR matrix stands: the matrix is then a transpose.
template <class Stored, class Value>
__global__ void __launch_bounds__(BLOCK)
pack_values(Layout layout, const Value* values, const int* order, const Value* table, int table_size, Stored* stored) {
  const int index = warp_index();
  if (index >= layout.slice_count) return;
  const Slice slice = layout.slices[index];
  const Lane lane = layout.lane(index);
  Cursor cursor;
  for (int step = 0; step < slice.steps; ++step) {
    const int place = slice.first_entry + cursor.advance(step < lane.length);
    if (step >= lane.length) continue;
    const Value value = values[order ? order[lane.at(step)] : lane.at(step)];
    if constexpr (sizeof(Stored) == 1) stored[place] = table_place(value, table, table_size);
    else stored[place] = value;
  }
}
