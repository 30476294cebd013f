// Shares out the rows of a pattern that nothing has been prepared for, however unlike their lengths are.
//
// A group of lanes spans a stripe of the columns of all members, so they share one reading of the pattern. A team of
// groups takes a short row. A longer one is cut where the entries' numbers are multiples of a power of two: a warp
// for each multiple searches for its row, and leaves if that is short. The pieces' results meet in a second launch.
#pragma once
#include "csr.cuh"
#include "stacks.cuh"

constexpr int THREADS = 128;  // as in launches.py, like the fields below

template <class Index>
struct Rows {
  Csr<Index> csr;
  const Index* order;  // where each entry's value is stored, or null
  int64 count, entries, columns, piece_bits, lane_bits, team_bits, piece_blocks, blocks_a_stripe, is_second_launch;
  void* pieces;  // what they leave for the second launch

  __device__ int64 stored_at(Index entry) const { return order ? load_cached(order + entry) : entry; }
};

// What one thread does. Even without a row it must join its warp's shuffles.
template <class Index>
struct Team {
  Index row = 0, start = 0, end = 0, length = 0;  // the last is that of the whole row
  Index slot = 0, first_slot = 0, last_slot = 0, slot_step = 1;  // where the pieces of its row leave their results
  int64 column;
  int size, lanes, group, groups;
  bool is_piece, has_row = false, has_column;

  __device__ explicit Team(const Rows<Index>& rows) {
    const unsigned stripe = blockIdx.x / unsigned(rows.blocks_a_stripe);
    const unsigned block = blockIdx.x - stripe * unsigned(rows.blocks_a_stripe);
    is_piece = block < unsigned(rows.piece_blocks);
    const int lane_bits = int(rows.lane_bits), team_bits = is_piece ? 5 : int(rows.team_bits);
    size = 1 << team_bits, lanes = 1 << lane_bits, groups = size >> lane_bits;
    group = (threadIdx.x & (size - 1)) >> lane_bits;
    column = (int64(stripe) << lane_bits) + (threadIdx.x & (lanes - 1));
    has_column = column < rows.columns;
    if (!has_column) column = rows.columns - 1;
    if (is_piece) find_piece(rows, int64(block) * (THREADS / WARP) + warp_in_block());
    else find_row(rows, int64(block - unsigned(rows.piece_blocks)) * (THREADS >> team_bits) + (threadIdx.x >> team_bits));
  }

  __device__ void find_row(const Rows<Index>& rows, int64 number) {
    if (number >= rows.count) return;
    row = Index(number), start = rows.csr.start(row), length = rows.csr.end(row) - start;
    has_row = length <= Index(1) << rows.piece_bits;
    end = has_row ? start + length : start;
  }

  __device__ void find_piece(const Rows<Index>& rows, int64 number) {
    const int bits = int(rows.piece_bits);
    if (number << bits >= rows.entries) return;
    row = rows.csr.row_of(number << bits, rows.count);
    const Index first = rows.csr.start(row), last = rows.csr.end(row) - 1;
    if ((length = last + 1 - first) <= Index(1) << bits) return;
    // In a very long row, pieces are joined until they are about as long as they are many.
    while ((int64(slot_step) << bits) * (int64(slot_step) << bits) * 4 < length) slot_step *= 2;
    slot = Index(number), first_slot = Index((first + (int64(1) << bits) - 1) >> bits), last_slot = last >> bits;
    has_row = ((slot - first_slot) & (slot_step - 1)) == 0;
    start = slot == first_slot ? first : slot << bits;
    end = Index(smaller((number + slot_step) << bits, int64(last) + 1));
  }

  // Gives each lane the join of its like in the team's groups, in a fixed order.
  template <class T, class Join>
  __device__ T joined(T own, Join join) const {
    for (int distance = size / 2; distance >= lanes; distance /= 2) own = join(own, from_lane_at_xor(own, distance));
    return own;
  }

  template <class T>
  __device__ void leave(const Rows<Index>& rows, T own) const {
    if (group == 0 && has_column) static_cast<T*>(rows.pieces)[slot * rows.columns + column] = own;
  }

  // Calls `visit` with this thread's share of what the row's pieces have left.
  template <class T, class Visit>
  __device__ void for_pieces(const Rows<Index>& rows, Visit visit) const {
#pragma unroll 4
    for (int64 at = first_slot + int64(group) * slot_step; at <= last_slot; at += int64(groups) * slot_step)
      visit(static_cast<const T*>(rows.pieces)[at * rows.columns + column]);
  }
};
