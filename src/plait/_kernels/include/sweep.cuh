// One pass over a triangle's rows with no barriers: each row polls the results of the rows that it depends on.
//
// Blocks take their work by ticket, so whatever one waits for has started. Within a warp, groups take turns and none
// blocks another. The time is about one trip through the L2 cache for each row of the longest chain.
#pragma once
#include "csr.cuh"

// All bits set: a NaN, or -1.
template <class T>
__device__ bool is_pending(T number) {
  if constexpr (is_complex<T>) return is_pending(number.re) || is_pending(number.im);
  else return same_bits<Word<T>>(number) == Word<T>(-1);
}

template <class T>
__device__ T poll(const T* address) {
  if constexpr (is_complex<T>) return {poll(&address->re), poll(&address->im)};
  else return *static_cast<const volatile T*>(address);
}

template <class T>
__device__ void publish(T* address, T number) {
  if constexpr (is_complex<T>) publish(&address->re, number.re), publish(&address->im, number.im);
  else *static_cast<volatile T*>(address) = is_pending(number) ? same_bits<T>(Word<T>(Word<T>(-1) >> 1)) : number;
}

// The block's turn. `tickets` is zero at the start.
__device__ inline int64 take_ticket(unsigned* tickets) {
  __shared__ unsigned ticket;
  if (threadIdx.x == 0) ticket = atomicAdd(tickets, 1u);
  __syncthreads();
  return ticket;
}

// The triangle has its whole diagonal. A group of `lanes` threads takes one row, for one of `width` columns.
template <class Index>
struct Sweep {
  Csr<Index> triangle;
  const Index* order;  // of the rows; if null, as they stand
  unsigned* tickets;
  int64 rows, width, lanes, lower;

  template <class Task>
  __device__ void run(Task task) const {
    const int size = int(lanes), member = threadIdx.x % size, step = lower ? size : -size;
    const int64 element = (take_ticket(tickets) * BLOCK + threadIdx.x) / size;
    const int64 rank = element / width, column = element % width;
    bool finished = rank >= rows;
    Index row = 0, entry = 0, left = 0, needed = 0;
    if (!finished) {
      row = order ? order[rank] : Index(lower ? rank : rows - 1 - rank);
      const Index start = triangle.start(row), last = triangle.end(row) - 1;
      // From the far end towards the diagonal, whose neighbours are likely the last to be ready.
      entry = lower ? start + member : last - member, left = last - start - member;
      task.begin(row, column, lower ? last : start);
      if (left > 0) needed = triangle.column(entry), task.load(entry);
    }

    const unsigned group = (ALL_LANES >> (WARP - size)) << (lane_index() - member);
    while (__ballot_sync(ALL_LANES, !finished)) {
      while (left > 0 && task.take(needed, column)) {
        entry += step, left -= size;
        if (left > 0) needed = triangle.column(entry), task.load(entry);
      }
      const bool finishing = !(__ballot_sync(ALL_LANES, left > 0) & group) && !finished;
      if (__ballot_sync(ALL_LANES, finishing)) task.finish(row, column, size, finishing && member == 0);
      finished |= finishing;
    }
  }
};
