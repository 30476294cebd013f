// How the blocks of a launch tell each other, and the host, what they have found. The fields are those of reports.py.
//
// Findings go straight to the host's pinned memory, so reading them takes one wait and no copy. What the blocks share
// is zero between launches: the last block to `close` clears it. The whole block must make each call,
// unless it says otherwise.
#pragma once
#include "warp.cuh"

enum Finding { TOTAL, LONGEST, IN_LONG_ROWS, INVALID, UNSORTED, DUPLICATES, FINDINGS };

constexpr int OWN_TILES = 2048;

struct Tally {
  uint64 findings[FINDINGS], tickets, closed, posts[2 * OWN_TILES];
};

struct Report {
  int64* on_host;
  Tally* tally;
  uint64* more_posts;  // two zeros for each tile, if there are more than OWN_TILES

  // Unlike the other calls, this one needs no `close`.
  __device__ void flag(Finding finding, bool holds) const {
    if (__syncthreads_or(holds) && threadIdx.x == 0) on_host[finding] = 1;
  }

  __device__ void keep_greatest(Finding finding, int64 number) const {
    number = -block_min(-number);
    if (threadIdx.x == 0 && number > 0) atomicMax(tally->findings + finding, uint64(number));
  }

  __device__ void add(Finding finding, int64 number) const {
    block_running_sum(number, number);
    if (threadIdx.x == 0 && number) atomicAdd(tally->findings + finding, uint64(number));
  }

  // Tiles go by ticket, so whatever a block waits for in `sum_before` has started.
  __device__ int64 take_tile() const {
    __shared__ int64 ticket;
    if (threadIdx.x == 0) ticket = int64(atomicAdd(&tally->tickets, uint64(1)));
    __syncthreads();
    return ticket;
  }

  // The sum of the earlier tiles' `own`. Each tile posts its own at once and its running sum when it knows it, so a
  // block looks back only as far as the nearest running sum.
  __device__ int64 sum_before(int64 tile, int64 own) const {
    if (threadIdx.x == 0) post(SUM, tile, 2 * own);
    int64 before = 0, part;
    for (int64 other = tile - 1 - threadIdx.x, nearest = BLOCK; nearest == BLOCK; other -= BLOCK, before += part) {
      const int64 sum = other < 0 ? 1 : posted(SUM, other);  // odd if it is a running sum
      nearest = block_min(sum & 1 ? int(threadIdx.x) : BLOCK);
      block_running_sum(threadIdx.x <= nearest ? sum >> 1 : 0, part);
    }
    if (threadIdx.x == 0) post(SUM, tile, 2 * (before + own) + 1);
    return before;
  }

  // Only thread 0 may post a number, which is not negative. Any thread of a later tile may wait for it.
  enum Channel { SUM, NOTE };

  __device__ void post(Channel channel, int64 tile, int64 number) const { *post_of(channel, tile) = number + 1; }

  __device__ int64 posted(Channel channel, int64 tile) const {
    uint64 found;
    while (!(found = *post_of(channel, tile))) {}
    return int64(found - 1);
  }

  __device__ volatile uint64* post_of(Channel channel, int64 tile) const {
    return (more_posts ? more_posts : tally->posts) + channel * int64(gridDim.x) + tile;
  }

  __device__ void close() const {
    bool is_last = false;
    if (threadIdx.x == 0) {
      __threadfence();
      is_last = atomicAdd(&tally->closed, uint64(1)) == gridDim.x - 1;
      if (is_last) __threadfence();
    }
    if (!__syncthreads_or(is_last)) return;
    const uint64 found = threadIdx.x < FINDINGS ? atomicExch(tally->findings + threadIdx.x, uint64(0)) : 0;
    if (found) on_host[threadIdx.x] = int64(found);
    for (int each = threadIdx.x; each < 2 * smaller<int>(gridDim.x, OWN_TILES); each += BLOCK) tally->posts[each] = 0;
    if (threadIdx.x == 0) tally->tickets = tally->closed = 0;
  }
};
