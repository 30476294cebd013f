// The sliced layout. A slice is one warp's work: 32 lanes, each with a list of entries in rising columns.
//
//   A slice of rows   32 consecutive rows, a row for each lane. A row marked SET_APART is left out.
//   A piece           a run of entries of one such row, dealt out to the lanes in turn.
//
// The pieces come first, so that the longest work starts first. A slice stores the first entry of every lane,
// then the second of every lane that has one, and so on. Loads coalesce, and there is no padding: a lane finds
// its place by counting the lanes before it that are still going.
//
// A narrow slice stores each column in 16 bits, as the distance from the lane's previous one (at first, from
// `base_column`). Any other stores the column itself in 32 bits.
#pragma once
#include "warp.cuh"

constexpr int SET_APART = 255;  // in place of a row's length
constexpr int WIDE = -1;        // in place of `base_column`

struct alignas(16) Slice {
  int first_entry;  // in the values
  int first_word;   // in the columns, counted in 32 bits
  int base_column;
  int steps;  // the length of the longest lane
};

struct alignas(16) Piece {
  int row;
  int entries;
  int first_of_row;  // the index of the row's first piece
  int pieces_of_row;
};

__device__ inline int lane_length(Piece piece) { return (piece.entries - lane_index() + WARP - 1) / WARP; }

// Walks through a slice, a step at a time. All lanes must call `advance` together.
struct Cursor {
  const unsigned lanes_before = (1u << lane_index()) - 1;
  unsigned passed = 0;

  // This lane's place in the slice at the next step, if it is `going`.
  __device__ unsigned advance(bool going) {
    const unsigned lanes = __ballot_sync(ALL_LANES, going);
    const unsigned place = passed + __popc(lanes & lanes_before);
    passed += __popc(lanes);
    return place;
  }
};
