// The dense side of y = alpha * A x + beta * y: the first argument of every product kernel.
// y must not overlap x, and is not read when beta == 0.
#pragma once
#include "warp.cuh"

// The fields are those of VECTORS in vector_kernels.py.
template <class In, class Out>
struct Vectors {
  const char* x;
  int64 x_stride;  // in bytes; may be zero or negative, and fits 32 bits, so that an address is one instruction
  char* y;
  int64 y_stride;
  double alpha_re, alpha_im, beta_re, beta_im;

  template <class Index>
  __device__ In x_at(Index index) const {
    return load_cached(reinterpret_cast<const In*>(x + int64(index) * int(x_stride)));
  }

  __device__ Out* y_at(int64 index) const { return reinterpret_cast<Out*>(y + index * y_stride); }

  template <class T>
  __device__ Out times_alpha(T number, Out sum = {}) const {
    return scaled(alpha_re, alpha_im, number, sum);
  }

  __device__ Out beta_times_y(int64 index) const {
    return beta_re == 0 && beta_im == 0 ? Out{} : scaled(beta_re, beta_im, *y_at(index), Out{});
  }

  __device__ void finish_row(int64 row, Out sum) const { *y_at(row) = times_alpha(sum, beta_times_y(row)); }

  // A real factor must not multiply by its zero imaginary part, which would turn an infinity into NaN.
  template <class T>
  __device__ static Out scaled(double re, double im, T number, Out sum) {
    if (is_complex<Out> && im != 0) return multiply_add(from_parts<Out>(re, im), number, sum);
    return multiply_add(Real<Out>(re), number, sum);
  }
};
