// The first argument of every kernel here, and the only one that changes between launches (launches.py).
// The output must not overlap an input or a scalar, and is not read when beta == 0.
#pragma once
#include "factor.cuh"
#include "half.cuh"

template <int INPUTS>
struct Operands {
  Factor alpha, beta;
  const void* inputs[INPUTS];
  void* output;
};

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;

// Sums of integers are unsigned, so that they wrap around as NumPy's do.
template <class Sum> constexpr bool is_integer = Real<Sum>(-1) > 0;

// Stores alpha * sum + beta * output.
template <class Sum, class Out>
struct Writer {
  Complex<double> alpha, beta;  // for integers, the real part holds the bits of one
  bool reads;

  __device__ Writer(const Factor& alpha_, const Factor& beta_) : alpha(alpha_.value()), beta(beta_.value()) {
    reads = is_integer<Sum> ? same_bits<uint64>(beta.re) != 0 : beta.re != 0 || beta.im != 0;
  }

  __device__ static Sum times(Complex<double> factor, Sum number) {
    if constexpr (is_integer<Sum>) return Sum(same_bits<uint64>(factor.re)) * number;
    else if constexpr (!is_complex<Sum>) return Sum(factor.re) * number;
    else if (factor.im == 0) return {Real<Sum>(factor.re) * number.re, Real<Sum>(factor.re) * number.im};
    else return scaled(factor, number, Sum{});
  }

  __device__ Out without_beta(Sum sum) const { return convert<Out>(times(alpha, sum)); }

  __device__ void operator()(Out* target, Sum sum) const {
    sum = times(alpha, sum);
    if (reads) sum = sum + times(beta, convert<Sum>(*target));
    *target = convert<Out>(sum);
  }

  // Two aligned neighbours, with one store.
  __device__ void pair(Out* target, Sum first, Sum second) const {
    struct alignas(2 * sizeof(Out)) Pair { Out first, second; } both{};
    if (reads) both = *reinterpret_cast<Pair*>(target);
    (*this)(&both.first, first), (*this)(&both.second, second);
    *reinterpret_cast<Pair*>(target) = both;
  }
};
