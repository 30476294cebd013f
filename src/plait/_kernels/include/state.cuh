// What a solver's kernels share: its state on the GPU, arithmetic on its scalars, and sums over a block.
#pragma once
#include "warp.cuh"

// As in engine/recording.py.
enum Status { RUNNING, CONVERGED, PAUSED, BREAKDOWN, NOT_FINITE };

// A state starts with this. Its scalars follow, 16 bytes each.
struct alignas(16) Control {
  int status, count, limit, unused;

  // Ends an iteration. The host gets the residuals with the state.
  __device__ void count_iteration(double* residuals, double residual, bool is_done, bool writes) {
    if (writes) residuals[count] = residual;
    ++count;
    status = is_done ? CONVERGED : residual - residual != 0 ? NOT_FINITE : count >= limit ? PAUSED : RUNNING;
  }
};

// A graph may start a kernel that calls this first as the one before it ends, which hides a part of the launch.
__device__ inline void wait_for_earlier_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

template <class T> struct WideOf { using Type = double; };
template <class Part> struct WideOf<Complex<Part>> { using Type = Complex<double>; };
// Scalars and sums have double precision, whatever the vectors have.
template <class T> using Wide = typename WideOf<T>::Type;

using Number = Complex<double>;
__device__ inline Number operator+(Number a, double b) { return {a.re + b, a.im}; }
__device__ inline Number operator+(double a, Number b) { return b + a; }
__device__ inline Number operator-(Number a) { return {-a.re, -a.im}; }
__device__ inline Number operator*(Number a, Number b) { return multiply_add(a, b, Number{}); }
__device__ inline Number operator*(Number a, double b) { return {a.re * b, a.im * b}; }
__device__ inline Number operator*(double a, Number b) { return b * a; }

template <class T> __device__ T conjugate(T number) { return conjugate_if(true, number); }
__device__ inline double magnitude(double number) { return fabs(number); }
__device__ inline double magnitude(Number number) { return hypot(number.re, number.im); }

template <class T>
__device__ double squared(T number) { return real_part(multiply_add(conjugate(number), number, Wide<T>{})); }

// The quotient, or 0 if the divisor is.
__device__ inline double ratio(double a, double b) { return b == 0 ? 0 : a / b; }
template <class A, class B>
__device__ Number ratio(A a, B b) { return magnitude(b) == 0 ? Number{} : divide(convert<Number>(a), b); }

// Gives every thread the block's sums, added in a fixed order.
template <class T, int COUNT>
__device__ void sum_over_block(T (&sums)[COUNT]) {
  __shared__ T of_warps[COUNT][BLOCK / WARP];
#pragma unroll
  for (int each = 0; each < COUNT; ++each) sums[each] = group_sum(sums[each]);
  __syncthreads();
#pragma unroll
  for (int each = 0; each < COUNT; ++each)
    if (lane_index() == 0) of_warps[each][threadIdx.x / WARP] = sums[each];
  __syncthreads();
#pragma unroll
  for (int each = 0; each < COUNT; ++each) {
    sums[each] = T{};
#pragma unroll
    for (int warp = 0; warp < BLOCK / WARP; ++warp) sums[each] = sums[each] + of_warps[each][warp];
  }
}
