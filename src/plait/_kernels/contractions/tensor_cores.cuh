// A warp's products of 16 rows and 8 columns on tensor cores, for the types whose digits they keep.
//
// Lane 4 g + q gives rows g and g + 8 and column g, at term q of each four. It holds the sums of those rows and of
// columns 2 q and 2 q + 1. GPUs without the instruction get the same result from shuffles, slowly.
#pragma once
#include "operands.cuh"
#include "warp.cuh"

// The terms that a lane gives at once.
template <class In> constexpr int TERMS_A_LANE = sizeof(In) == 2 ? 2 : 1;

template <class Sum>
__device__ void product_by_shuffles(Sum upper, Sum lower, Sum b, Sum& s0, Sum& s1, Sum& s2, Sum& s3) {
  const int g = lane_index() / 4, q = lane_index() % 4;
#pragma unroll 1
  for (int term = 0; term < 4; ++term) {
    const Sum high = from_lane(upper, 4 * g + term), low = from_lane(lower, 4 * g + term);
    const Sum even = from_lane(b, 8 * q + term), odd = from_lane(b, 8 * q + 4 + term);
    s0 += high * even, s1 += high * odd, s2 += low * even, s3 += low * odd;
  }
}

__device__ inline void real_product(double upper, double lower, double b, double& s0, double& s1, double& s2,
                                    double& s3) {
#if __CUDA_ARCH__ >= 900
  asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+d"(s0), "+d"(s1), "+d"(s2), "+d"(s3) : "d"(upper), "d"(lower), "d"(b));
#elif __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
      : "+d"(s0), "+d"(s1) : "d"(upper), "d"(b));
  asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
      : "+d"(s2), "+d"(s3) : "d"(lower), "d"(b));
#else
  product_by_shuffles(upper, lower, b, s0, s1, s2, s3);
#endif
}

// What a lane gives of one row or column.
template <class In>
struct alignas(TERMS_A_LANE<In> * sizeof(In)) Fragment { In terms[TERMS_A_LANE<In>]; };

template <class In, class Sum>
__device__ void tensor_core_product(Fragment<In> upper, Fragment<In> lower, Fragment<In> column, Sum (&s)[4]) {
  if constexpr (is_complex<In>) {
    const In high = upper.terms[0], low = lower.terms[0], b = column.terms[0];
    real_product(high.re, low.re, b.re, s[0].re, s[1].re, s[2].re, s[3].re);
    real_product(high.re, low.re, b.im, s[0].im, s[1].im, s[2].im, s[3].im);
    real_product(high.im, low.im, -b.im, s[0].re, s[1].re, s[2].re, s[3].re);
    real_product(high.im, low.im, b.re, s[0].im, s[1].im, s[2].im, s[3].im);
  } else if constexpr (sizeof(In) == 8) {
    real_product(upper.terms[0], lower.terms[0], column.terms[0], s[0], s[1], s[2], s[3]);
  } else {
#if __CUDA_ARCH__ >= 800
    const unsigned high = same_bits<unsigned>(upper), low = same_bits<unsigned>(lower), b = same_bits<unsigned>(column);
    if constexpr (is_same<In, Half>)
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
          : "+f"(s[0]), "+f"(s[1]), "+f"(s[2]), "+f"(s[3]) : "r"(high), "r"(low), "r"(b));
    else
      asm("mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
          : "+f"(s[0]), "+f"(s[1]), "+f"(s[2]), "+f"(s[3]) : "r"(high), "r"(low), "r"(b));
#else
    for (int term = 0; term < 2; ++term)
      product_by_shuffles<float>(upper.terms[term], lower.terms[term], column.terms[term], s[0], s[1], s[2], s[3]);
#endif
  }
}
