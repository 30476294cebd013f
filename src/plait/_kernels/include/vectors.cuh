// The dense side of y = alpha * A x + beta * y: the first argument of every kernel that runs on users' arrays.
// y must not overlap x or a scalar, and is not read when beta == 0. The fields are those of launches.py.
#pragma once
#include "factor.cuh"
#include "half.cuh"
#include "warp.cuh"

// The type in which the sums for a result of type T are made.
template <class T> struct SumOf { using Type = T; };
template <> struct SumOf<Half> { using Type = float; };
template <> struct SumOf<BrainHalf> { using Type = float; };
template <class T> using Sum = typename SumOf<T>::Type;

template <class To, class From>
__device__ To widened(From number) { return To(convert<Sum<To>>(Sum<From>(number))); }

template <class T>
struct Operand {
  const char* start;
  int64 down, across;  // strides in bytes; they may be zero or negative

  __device__ const T* address(int64 row, int64 column) const {
    return reinterpret_cast<const T*>(start + row * down + column * across);
  }

  __device__ T at(int64 row, int64 column) const { return load_cached(address(row, column)); }

  // Of a vector, whose stride fits 32 bits, so that an address is one instruction.
  template <class Index>
  __device__ const T* address(Index row) const { return reinterpret_cast<const T*>(stepped(start, row, int(down))); }

  template <class Index>
  __device__ T at(Index row) const { return load_cached(address(row)); }
};

template <class In, class Out>
struct Vectors {
  Operand<In> x;
  char* y;
  int64 y_down, y_across;
  Factor alpha, beta;

  __device__ Out* y_at(int64 row, int64 column = 0) const {
    return reinterpret_cast<Out*>(y + row * y_down + column * y_across);
  }

  template <class T>
  __device__ Sum<Out> times_alpha(T number, Sum<Out> sum = {}) const { return scaled(alpha.value(), number, sum); }

  __device__ Sum<Out> beta_times_y(int64 row, int64 column = 0) const {
    const Complex<double> factor = beta.value();
    return factor.re == 0 && factor.im == 0 ? Sum<Out>{} : scaled(factor, *y_at(row, column), Sum<Out>{});
  }

  __device__ void finish(int64 row, int64 column, Sum<Out> sum) const {
    *y_at(row, column) = Out(times_alpha(sum, beta_times_y(row, column)));
  }

  __device__ void finish_row(int64 row, Sum<Out> sum) const { finish(row, 0, sum); }
};

// For a sparse result: x is the first operand, and y the result's values.
template <class First, class Second, class Out>
struct Pair {
  Vectors<First, Out> vectors;
  Operand<Second> second;
};
