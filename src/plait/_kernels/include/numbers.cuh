// Arithmetic that is the same for real and complex numbers, and for operands of mixed type.
// No kernel includes a header of the CUDA toolkit, so NVRTC alone can compile them.
#pragma once

using int64 = long long;
using uint64 = unsigned long long;

template <class Part>
struct alignas(2 * sizeof(Part)) Complex {
  Part re, im;
};

template <class T> struct PartOf { using Type = T; };
template <class T> struct PartOf<Complex<T>> { using Type = T; };
template <class T> using Real = typename PartOf<T>::Type;
template <class T> constexpr bool is_complex = sizeof(T) != sizeof(Real<T>);

template <class T>
__device__ Real<T> real_part(T number) {
  if constexpr (is_complex<T>) return number.re;
  else return number;
}

template <class T>
__device__ T from_parts(double re, double im) {
  if constexpr (is_complex<T>) return {Real<T>(re), Real<T>(im)};
  else return T(re);
}

template <class To, class From>
__device__ To convert(From number) {
  if constexpr (is_complex<From>) return {Real<To>(number.re), Real<To>(number.im)};
  else if constexpr (is_complex<To>) return {Real<To>(number), 0};
  else return To(number);
}

template <class T>
__device__ T conjugate_if(bool conjugate, T number) {
  if constexpr (is_complex<T>) number.im = conjugate ? -number.im : number.im;
  return number;
}

template <class Part>
__device__ Complex<Part> operator+(Complex<Part> a, Complex<Part> b) {
  return {a.re + b.re, a.im + b.im};
}

// sum + a * b in the precision of `sum`. A real factor costs, and touches, no imaginary part.
template <class Sum, class A, class B>
__device__ Sum multiply_add(A a, B b, Sum sum) {
  using Part = Real<Sum>;
  const Part a_re = Part(real_part(a)), b_re = Part(real_part(b));
  if constexpr (is_complex<Sum>) {
    sum.re += a_re * b_re;
    if constexpr (is_complex<A> && is_complex<B>) sum.re -= Part(a.im) * Part(b.im);
    if constexpr (is_complex<A>) sum.im += Part(a.im) * b_re;
    if constexpr (is_complex<B>) sum.im += a_re * Part(b.im);
  } else {
    sum += a_re * b_re;
  }
  return sum;
}

// sum + factor * number. A real factor must not multiply by its zero imaginary part, which would turn an infinity
// into NaN.
template <class Sum, class Part, class T>
__device__ Sum scaled(Complex<Part> factor, T number, Sum sum) {
  if (is_complex<Sum> && factor.im != 0) return multiply_add(from_parts<Sum>(factor.re, factor.im), number, sum);
  return multiply_add(Real<Sum>(factor.re), number, sum);
}

// A complex divisor is first scaled by its larger part, so that its square neither overflows nor vanishes.
template <class Out, class Divisor>
__device__ Out divide(Out number, Divisor divisor) {
  using Part = Real<Out>;
  const Part re = Part(real_part(divisor));
  if constexpr (is_complex<Divisor>) {
    const Part im = Part(divisor.im);
    if (im != 0) {
      const Part re_size = re < 0 ? -re : re, im_size = im < 0 ? -im : im, size = re_size < im_size ? im_size : re_size;
      const Out unit{re / size, -im / size};
      return divide(multiply_add(number, unit, Out{}), re * unit.re - im * unit.im);
    }
  }
  if constexpr (is_complex<Out>) return {number.re / re, number.im / re};
  else return number / re;
}

// For shared memory.
template <class T>
__device__ void atomic_add(T* target, T number) {
  if constexpr (is_complex<T>) {
    atomicAdd(&target->re, number.re);
    atomicAdd(&target->im, number.im);
  } else {
    atomicAdd(target, number);
  }
}

// In global memory the GPU's atomic add treats subnormal floats as zero. That changes no sum with a term of 2^-100 or
// more. A smaller term takes the sum out and puts it back, and then adds what it has displaced. Unlike a
// compare-and-swap, this merges the terms that compete, so its time stays linear in their number.
template <class T>
__device__ void atomic_add_to_global(T* target, T number) {
  if constexpr (is_complex<T>) {
    atomic_add_to_global(&target->re, number.re);
    atomic_add_to_global(&target->im, number.im);
  } else if constexpr (sizeof(T) == 8) {
    atomicAdd(target, number);
  } else if (!(fabsf(number) < 0x1p-100f)) {
    atomicAdd(target, number);
  } else {
    while (number != 0) number = atomicExch(target, atomicExch(target, 0.0f) + number);
  }
}

template <int BYTES> struct WordOf;
template <> struct WordOf<1> { using Type = unsigned char; };
template <> struct WordOf<2> { using Type = unsigned short; };
template <> struct WordOf<4> { using Type = unsigned; };
template <> struct WordOf<8> { using Type = uint64; };
template <> struct WordOf<16> { using Type = ulonglong2; };
template <class T> using Word = typename WordOf<sizeof(T)>::Type;

template <class To, class From>
__device__ To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Stops the compiler from deriving an address anew, in 64-bit steps, for each load through it.
template <class T>
__device__ void keep_in_register(const T*& address) {
#ifdef __CUDA_ARCH__
  asm("" : "+l"(address));
#endif
}

// Stops the compiler from holding a kernel's argument in a register from the start, and spilling others for it.
__device__ inline void take_register_here(double& number) {
#ifdef __CUDA_ARCH__
  asm volatile("" : "+d"(number));
#endif
}

// Zero, but only once all of `loaded` has arrived. What depends on it cannot be moved between those loads, which the
// compiler otherwise does to save registers, so that half of them wait for the other half.
template <class T, int COUNT>
__device__ unsigned zero_after(const T (&loaded)[COUNT]) {
  unsigned zero = 0;
#ifdef __CUDA_ARCH__
  zero = blockIdx.y;
#pragma unroll
  for (int each = 0; each < COUNT; ++each) {
    unsigned word = 0;
    memcpy(&word, &loaded[each], sizeof(T) < sizeof word ? sizeof(T) : sizeof word);
    zero &= word;
  }
#endif
  return zero;
}

// `number`, as if it depended on `zero`.
template <class T>
__device__ T waiting_for(unsigned zero, T number) {
  if constexpr (is_complex<T>) return {waiting_for(zero, number.re), waiting_for(zero, number.im)};
  else return same_bits<T>(Word<T>(same_bits<Word<T>>(number) | zero));
}

// For what nothing writes during the kernel, and is read again: x, tables.
template <class T>
__device__ T load_cached(const T* address) {
  return same_bits<T>(__ldg(reinterpret_cast<const Word<T>*>(address)));
}

// For what is read once: it leaves the caches first, so that x stays in them.
template <class T>
__device__ T load_streamed(const T* address) {
  return same_bits<T>(__ldcs(reinterpret_cast<const Word<T>*>(address)));
}

// Zero unless it is `wanted`. Left to itself, the compiler waits for such a load before it starts the next.
template <class T>
__device__ T load_cached_if(bool wanted, const T* address) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 4) {
    unsigned word = 0;
    asm("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc.b32 %0, [%1];}"
        : "+r"(word) : "l"(address), "r"(int(wanted)));
    return same_bits<T>(word);
  } else if constexpr (sizeof(T) == 8) {
    uint64 word = 0;
    asm("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc.b64 %0, [%1];}"
        : "+l"(word) : "l"(address), "r"(int(wanted)));
    return same_bits<T>(word);
  } else if constexpr (sizeof(T) == 16) {
    uint4 words{};
    asm("{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%4];}"
        : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w) : "l"(address), "r"(int(wanted)));
    return same_bits<T>(words);
  }
#endif
  return wanted ? load_cached(address) : T{};
}

// start + index * stride in one instruction, which the compiler does not find once the stride is widened in a loop.
__device__ inline const char* stepped(const char* start, int index, int stride) {
#ifdef __CUDA_ARCH__
  asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(start) : "r"(index), "r"(stride));
  return start;
#else
  return start + int64(index) * stride;
#endif
}

__device__ inline const char* stepped(const char* start, int64 index, int stride) { return start + index * stride; }

// Starts to bring an address into the L2 cache.
__device__ inline void prefetch(const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// For what is written once.
template <class T>
__device__ void store_streamed(T* address, T value) {
  __stcs(reinterpret_cast<Word<T>*>(address), same_bits<Word<T>>(value));
}

// For what another block of this kernel wrote.
template <class T>
__device__ T load_fresh(const T* address) {
  return same_bits<T>(__ldcg(reinterpret_cast<const Word<T>*>(address)));
}
