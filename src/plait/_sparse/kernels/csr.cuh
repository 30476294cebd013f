// Finding one's way in a CSR pattern whose rows are sorted.
#pragma once
#include "warp.cuh"

// The first place from `low` up to `high` that holds `key` or more; `high` if there is none.
template <class Place, class Element, class Key>
__device__ Place lower_bound(const Element* sorted, Place low, Place high, Key key) {
  while (low < high) {
    const Place middle = low + (high - low) / 2;
    if (sorted[middle] < key) low = middle + 1;
    else high = middle;
  }
  return low;
}

template <class Index>
struct Csr {
  const Index* indptr;
  const Index* indices;

  __device__ Index start(int64 row) const { return load_cached(indptr + row); }
  __device__ Index end(int64 row) const { return load_cached(indptr + row + 1); }
  __device__ Index column(int64 entry) const { return load_cached(indices + entry); }

  // The row of an entry, by a whole warp.
  __device__ Index row_of(int64 entry, int64 rows) const {
    return Index(count_below(entry + 1, rows, [this](int64 row) { return end(row); }));
  }

  // The row of an entry that lies in the rows `first` to `last`, by one thread.
  __device__ Index row_among(int64 entry, Index first, Index last) const {
    return lower_bound(indptr + 1, first, last, entry + 1);
  }
};

// A block's equal share of a matrix's entries. The whole block must make it together.
template <class Index>
struct Share {
  int64 first, end;
  Index first_row, last_row;

  __device__ Share(Csr<Index> csr, int64 rows, int64 entries, int span)
      : first(int64(blockIdx.x) * span), end(smaller(first + span, entries)) {
    __shared__ Index bounds[2];
    if (threadIdx.x < 2 * WARP) {
      const int side = threadIdx.x / WARP;
      const Index row = csr.row_of(side ? end - 1 : first, rows);
      if (lane_index() == 0) bounds[side] = row;
    }
    __syncthreads();
    first_row = bounds[0], last_row = bounds[1];
  }
};
