// What the lanes of a warp, or the threads of a block, do together. All of them must make each call.
#pragma once
#include "numbers.cuh"

constexpr int WARP = 32;
constexpr int BLOCK = 256;  // as in launch.py
constexpr unsigned ALL_LANES = 0xffffffffu;

__device__ inline int lane_index() { return threadIdx.x % WARP; }
__device__ inline int64 thread_index() { return int64(blockIdx.x) * BLOCK + threadIdx.x; }
__device__ inline int warp_index() { return blockIdx.x * (BLOCK / WARP) + threadIdx.x / WARP; }

#ifdef __CUDA_ARCH__
__device__ inline char* launch_shared_memory() {
  extern __shared__ ulonglong2 memory[];
  return reinterpret_cast<char*>(memory);
}
#endif

template <class T> __device__ T smaller(T a, T b) { return b < a ? b : a; }
template <class T> __device__ T larger(T a, T b) { return a < b ? b : a; }

// Of numbers that are not negative. Nearly all fit 32 bits, whose division is several times quicker.
__device__ inline int64 quotient(int64 a, int64 b) { return (a | b) >> 32 ? a / b : unsigned(a) / unsigned(b); }

template <class T>
__device__ T from_lane_at_xor(T number, int distance) {
  if constexpr (is_complex<T>) return {from_lane_at_xor(number.re, distance), from_lane_at_xor(number.im, distance)};
  else return __shfl_xor_sync(ALL_LANES, number, distance);
}

template <class T>
__device__ T from_lane(T number, int lane) {
  if constexpr (is_complex<T>) return {from_lane(number.re, lane), from_lane(number.im, lane)};
  else if constexpr (sizeof(T) == 2)
    return same_bits<T>(Word<T>(from_lane(unsigned(same_bits<Word<T>>(number)), lane)));
  else return __shfl_sync(ALL_LANES, number, lane);
}

// By a shuffle, from which the compiler learns that all lanes agree: it then leaves out its checks for divergence.
__device__ inline int warp_in_block() { return from_lane(int(threadIdx.x) / WARP, 0); }

// A team of `team` neighbouring lanes is made of groups of `lanes`, both powers of two. Each lane gets the sum over its
// like in each group, added in a fixed order.
template <class T>
__device__ T sum_across(T number, int lanes, int team) {
  for (int distance = team / 2; distance >= lanes; distance /= 2) number = number + from_lane_at_xor(number, distance);
  return number;
}

// Each lane gets the sum of `parts[lane % COUNT]` over COUNT neighbouring lanes. Each exchange halves a lane's parts.
template <int COUNT, class T>
__device__ T sum_own_part(T (&parts)[COUNT]) {
#pragma unroll
  for (int half = COUNT / 2; half > 0; half /= 2) {
    const bool is_upper = lane_index() & half;
#pragma unroll
    for (int part = 0; part < half; ++part) {
      const T lower = parts[part], upper = parts[part + half];
      parts[part] = (is_upper ? upper : lower) + from_lane_at_xor(is_upper ? lower : upper, half);
    }
  }
  return parts[0];
}

template <class T>
__device__ T group_sum(T number, int lanes = WARP) { return sum_across(number, 1, lanes); }

template <class T>
__device__ T warp_min(T number, int lanes = WARP) {
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(T) == 4)
    if (lanes == WARP) return __reduce_min_sync(ALL_LANES, number);
#endif
  for (int distance = lanes / 2; distance > 0; distance /= 2)
    number = smaller(number, from_lane_at_xor(number, distance));
  return number;
}

// The sum over the lanes up to and with this one.
template <class T>
__device__ T warp_running_sum(T number) {
#pragma unroll
  for (int distance = 1; distance < WARP; distance *= 2) {
    const T before = __shfl_up_sync(ALL_LANES, number, distance);
    if (lane_index() >= distance) number += before;
  }
  return number;
}

// What the last lane of each warp offers, valid until the block's next call. It is a barrier too.
template <class T>
__device__ const T* from_each_warp(T number) {
  __shared__ T offers[BLOCK / WARP];
  __syncthreads();
  if (lane_index() == WARP - 1) offers[threadIdx.x / WARP] = number;
  __syncthreads();
  return offers;
}

template <class T>
__device__ T block_min(T number) {
  const T* least = from_each_warp(warp_min(number));
  for (int warp = 0; warp < BLOCK / WARP; ++warp) number = smaller(number, least[warp]);
  return number;
}

template <class T>
__device__ T block_running_sum(T number, T& total) {
  number = warp_running_sum(number);
  const T* sums = from_each_warp(number);
  total = 0;
  for (int warp = 0; warp < BLOCK / WARP; ++warp) {
    if (warp == threadIdx.x / WARP) number += total;
    total += sums[warp];
  }
  return number;
}

// How many of key(0), ..., key(count - 1), which never fall, lie below `target`. A round divides the range by 32.
template <class Key>
__device__ int64 count_below(int64 target, int64 count, Key key) {
  int64 low = 0, high = count;
  while (low < high) {
    const int64 step = (high - low + WARP - 1) / WARP;
    const int64 probe = low + (lane_index() + 1) * step - 1;
    low += step * __popc(__ballot_sync(ALL_LANES, probe < high && key(probe) < target));
    high = smaller(high, low + step - 1);
  }
  return low;
}
