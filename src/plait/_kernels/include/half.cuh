// The two 16-bit floating-point types. They are only stored: all arithmetic is done in float.
#pragma once
#include "numbers.cuh"

struct Half {
  unsigned short bits;

  Half() = default;

  __device__ explicit Half(float number) {
#ifdef __CUDA_ARCH__
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(number));
#else
    bits = same_bits<unsigned short>(_Float16(number));
#endif
  }

  __device__ operator float() const {
#ifdef __CUDA_ARCH__
    float number;
    asm("cvt.f32.f16 %0, %1;" : "=f"(number) : "h"(bits));
    return number;
#else
    return same_bits<_Float16>(bits);
#endif
  }
};

// bfloat16: the upper half of a float.
struct BrainHalf {
  unsigned short bits;

  BrainHalf() = default;

  __device__ explicit BrainHalf(float number) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(number));
#else
    const unsigned all = same_bits<unsigned>(number);
    bits = number != number ? 0x7fc0 : (all + 0x7fff + (all >> 16 & 1)) >> 16;  // to the nearest, ties to even
#endif
  }

  __device__ operator float() const { return same_bits<float>(unsigned(bits) << 16); }
};
