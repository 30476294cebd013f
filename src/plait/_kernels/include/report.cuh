// How the blocks of a launch tell each other, and the host, what they have found. The fields are those of reports.py.
//
// Findings go straight to the host's pinned memory, so reading them takes one wait and no copy. What the blocks share
// is zero between launches: the last block to `close` clears it. The whole block must make each call.
#pragma once
#include "warp.cuh"

enum Finding { TOTAL, LONGEST, INVALID, UNSORTED, DUPLICATES, FINDINGS };

constexpr int OWN_TILES = 4096;

struct Tally {
  uint64 findings[FINDINGS], tickets, closed, sums[OWN_TILES];
};

struct Report {
  int64* on_host;
  Tally* tally;
  uint64* more_sums;  // a zero for each tile, if there are more than OWN_TILES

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
  // warp looks back only as far as the nearest running sum.
  __device__ int64 sum_before(int64 tile, int64 own) const {
    constexpr uint64 OWN = 1, RUNNING = 2, KINDS = 4;
    __shared__ int64 result;
    if (threadIdx.x < WARP) {
      volatile uint64* const sums = more_sums ? more_sums : tally->sums;
      if (threadIdx.x == 0) sums[tile] = own * KINDS + OWN;
      int64 before = 0;
      unsigned running = 0;
      for (int64 other = tile - 1 - threadIdx.x; !running; other -= WARP) {
        uint64 posted = RUNNING;
        if (other >= 0)
          while (!(posted = sums[other])) {}
        running = __ballot_sync(ALL_LANES, posted & RUNNING);
        before += group_sum(int64(!running || int(threadIdx.x) < __ffs(running) ? posted / KINDS : 0));
      }
      if (threadIdx.x == 0) sums[tile] = (before + own) * KINDS + RUNNING, result = before;
    }
    __syncthreads();
    return result;
  }

  __device__ void close() const {
    bool is_last = false;
    if (threadIdx.x == 0) {
      __threadfence();
      is_last = atomicAdd(&tally->closed, uint64(1)) == gridDim.x - 1;
      if (is_last) __threadfence();
    }
    if (!__syncthreads_or(is_last)) return;
    if (threadIdx.x < FINDINGS)
      if (const uint64 found = atomicExch(tally->findings + threadIdx.x, uint64(0))) on_host[threadIdx.x] = int64(found);
    for (unsigned tile = threadIdx.x; tile < smaller<unsigned>(gridDim.x, OWN_TILES); tile += BLOCK) tally->sums[tile] = 0;
    if (threadIdx.x == 0) tally->tickets = tally->closed = 0;
  }
};
