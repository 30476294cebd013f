// What the kernels on entries share.
#pragma once
#include "csr.cuh"

constexpr int ITEMS = 8;  // the most entries that a thread takes, a block apart; as in `span_for` of rows.py

// The rows or columns that an index picks: a range, or a user's list. The fields are those of `_fields` in gpu.py.
struct Picks {
  const void* listed;
  int64 bytes, first, step, count, extent;

  // Gives -1 for a listed index that is out of range. A negative one counts from the end.
  __device__ int64 operator[](int64 place) const {
    if (!listed) return first + place * step;
    int64 pick = bytes == 4 ? static_cast<const int*>(listed)[place] : static_cast<const int64*>(listed)[place];
    pick += pick < 0 ? extent : 0;
    return pick >= 0 && pick < extent ? pick : -1;
  }
};

// The row of each of this thread's entries in its block's share. The whole block must call it.
// The searches advance together, so that their loads overlap.
template <class Index>
__device__ void find_rows(Csr<Index> a, int64 rows, int64 entries, int span, Index (&found)[ITEMS]) {
  const Share<Index> share(a, rows, entries, span);
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) found[item] = share.first_row;
  for (Index left = share.last_row - share.first_row + 1; left > 1; left -= left / 2)
#pragma unroll
    for (int item = 0; item < ITEMS; ++item)
      if (a.start(found[item] + left / 2) <= share.first + Index(threadIdx.x) + item * BLOCK) found[item] += left / 2;
}
