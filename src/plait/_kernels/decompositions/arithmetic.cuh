// What the factorisations need of real and complex numbers. Their matrices are scaled to a norm just below 1.
#pragma once
#include "warp.cuh"

template <class T> constexpr double EPSILON = sizeof(Real<T>) == 4 ? 0x1p-23 : 0x1p-52;

template <class T> __device__ T conjugate(T number) { return conjugate_if(true, number); }
template <class A, class T> __device__ T times(A factor, T number) { return multiply_add(factor, number, T{}); }

template <class T>
__device__ Real<T> squared(T number) {
  if constexpr (is_complex<T>) return number.re * number.re + number.im * number.im;
  else return number * number;
}

template <class T>
struct PolarForm {
  Real<T> size;
  T phase;
};

// A number whose square could underflow counts as zero, and has the phase 1.
template <class T>
__device__ PolarForm<T> polar_form(T number) {
  const auto wide = convert<Complex<double>>(number);
  if (squared(wide) < 0x1p-1000) return {0, from_parts<T>(1, 0)};
  if constexpr (is_complex<T>) {
    const double size = sqrt(squared(wide));
    return {Real<T>(size), from_parts<T>(wide.re / size, wide.im / size)};
  } else {
    return {number < 0 ? -number : number, number < 0 ? T(-1) : T(1)};
  }
}
