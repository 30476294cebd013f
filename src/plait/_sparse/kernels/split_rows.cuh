// Rows too long for one warp or block are summed in pieces. Each piece leaves its sum in scratch memory, and
// the one that arrives last adds them up in a fixed order: one launch, and the same bits in every run.
//
// The counters start at zero and are left at zero. Two launches must never use one scratch at the same time.
#pragma once
#include "vectors.cuh"

// Called by one whole warp for each piece; lane 0 holds `sum`. `sums` and `arrived` are the row's own.
template <class In, class Out>
__device__ void finish_piece(const Vectors<In, Out>& vectors, int64 row, Out sum, int piece, int pieces,
                             Out* sums, int* arrived) {
  int earlier = 0;
  if (lane_index() == 0) {
    sums[piece] = sum;
    __threadfence();
    earlier = atomicAdd(arrived, 1);
  }
  if (__shfl_sync(ALL_LANES, earlier, 0) != pieces - 1) return;
  __threadfence();
  Out total{};
  for (int other = lane_index(); other < pieces; other += WARP) total = total + load_fresh(sums + other);
  total = group_sum(total);
  if (lane_index() == 0) {
    vectors.finish_row(row, total);
    *arrived = 0;
  }
}
