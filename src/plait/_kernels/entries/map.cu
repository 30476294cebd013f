// results[e] = f(values[e], other), where `other` is one number, or one for each row, column or entry.
// It computes in the precision of Other, and each block takes an equal share of the entries.
#include "picks.cuh"
#include "vectors.cuh"

// In the order of `Function` and `Per` in routines.py.
enum Function {
  MULTIPLY, DIVIDE, POWER, ABS, REAL, IMAG, NOT_EQUAL, LESS, LESS_EQUAL, GREATER, GREATER_EQUAL, NOT_SMALL
};
enum Per { MATRIX, ROW, COLUMN, ENTRY };

template <class T>
__device__ Real<T> imaginary_part(T number) {
  if constexpr (is_complex<T>) return number.im;
  else return 0;
}

template <class T>
__device__ Real<T> magnitude(T number) {
  if constexpr (is_complex<T>) return Real<T>(hypot(double(number.re), double(number.im)));
  else return Real<T>(fabs(double(number)));
}

// Small whole exponents multiply, as in NumPy, so that (1j)^2 is exactly -1.
__device__ inline Complex<double> complex_power(Complex<double> base, Complex<double> exponent) {
  using Number = Complex<double>;
  if (exponent.im == 0 && fabs(exponent.re) < 100 && exponent.re == int(exponent.re)) {
    Number power{1, 0};
    bool is_first = true;
    for (int bits = int(fabs(exponent.re)); bits; bits >>= 1, base = multiply_add(base, base, Number{}))
      if (bits & 1) power = is_first ? base : multiply_add(power, base, Number{}), is_first = false;
    return exponent.re < 0 ? divide(Number{1, 0}, power) : power;
  }
  if (base.re == 0 && base.im == 0 && exponent.re > 0) return {};
  const Number logarithm = multiply_add(Number{log(magnitude(base)), atan2(base.im, base.re)}, exponent, Number{});
  return {exp(logarithm.re) * cos(logarithm.im), exp(logarithm.re) * sin(logarithm.im)};
}

template <int FUNCTION, class Out, class A, class B>
__device__ Out apply(A a, B b) {
  if constexpr (FUNCTION == MULTIPLY) return Out(multiply_add(a, b, Sum<Out>{}));
  else if constexpr (FUNCTION == DIVIDE) return Out(divide(convert<Sum<Out>>(a), b));
  else if constexpr (FUNCTION == POWER && is_complex<Out>)
    return convert<Out>(complex_power(convert<Complex<double>>(a), convert<Complex<double>>(b)));
  else if constexpr (FUNCTION == POWER)
    return Out(b == 2 ? a * a : B(b == 0.5 ? sqrt(double(a)) : pow(double(a), double(b))));
  else if constexpr (FUNCTION == ABS) return Out(magnitude(a));
  else if constexpr (FUNCTION == REAL) return Out(real_part(a));
  else if constexpr (FUNCTION == IMAG) return Out(imaginary_part(a));
  else if constexpr (FUNCTION == NOT_EQUAL)
    return real_part(a) != real_part(b) || imaginary_part(a) != imaginary_part(b);
  else if constexpr (FUNCTION == LESS) return a < b;
  else if constexpr (FUNCTION == LESS_EQUAL) return a <= b;
  else if constexpr (FUNCTION == GREATER) return a > b;
  else if constexpr (FUNCTION == GREATER_EQUAL) return a >= b;
  else return !(magnitude(a) <= b);
}

template <class In, class Other, bool = is_complex<In>> struct Promoted { using Type = Real<Other>; };
template <class In, class Other> struct Promoted<In, Other, true> { using Type = Complex<Real<Other>>; };

// Without `others`, the one number is (re, im). `stride` is in bytes.
template <class Index, class In, class Other, class Out, int FUNCTION>
__global__ void __launch_bounds__(BLOCK)
map_values(Csr<Index> a, const In* values, Out* results, int64 rows, int64 entries, int span, int per,
           const char* others, int64 stride, double re, double im) {
  const int64 first = int64(blockIdx.x) * span + threadIdx.x, end = smaller(int64(blockIdx.x + 1) * span, entries);
  In own[ITEMS];
  Index places[ITEMS];
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    const int64 entry = first + item * BLOCK;
    own[item] = load_cached_if(entry < end, values + entry);
    places[item] = per == ENTRY ? Index(entry) : load_cached_if(entry < end && per == COLUMN, a.indices + entry);
  }
  if (per == ROW) find_rows(a, rows, entries, span, places);
  Other other[ITEMS];
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    const Other* const address = reinterpret_cast<const Other*>(others + places[item] * stride);
    other[item] = others ? load_cached_if(first + item * BLOCK < end, address) : from_parts<Other>(re, im);
  }
#pragma unroll
  for (int item = 0; item < ITEMS; ++item)
    if (const int64 entry = first + item * BLOCK; entry < end)
      results[entry] = apply<FUNCTION, Out>(widened<typename Promoted<In, Other>::Type>(own[item]), other[item]);
}
