// Each lane has some items, and the warp takes all of them 32 at a time.
#pragma once
#include "warp.cuh"

// The first lane whose `running_sum` exceeds `item`.
__device__ inline int owner_of(int item, int running_sum) {
  int owner = 0;
#pragma unroll
  for (int step = WARP / 2; step > 0; step /= 2)
    if (__shfl_sync(ALL_LANES, running_sum, owner + step - 1) <= item) owner += step;
  return owner;
}
