// output = alpha * (sum of the product of one or two inputs) + beta * output, for extents that change at each launch.
//
// It does loop.cu's work for a call on new extents, where neither a second instance nor Python's choices would pay. The
// host passes only extents and strides: the grid is fixed, and the kernel works out how many lanes share a sum.
// No atomics: repeated runs agree bit for bit.
//
// Offsets must be below 2^31. It is slow for long sums with few outputs, and for products of large matrices.
#include "operands.cuh"
#include "warp.cuh"

constexpr int MOST_MODES = 12;  // as in strided.py

struct StridedMode {
  int64 extent, strides[3];  // in elements, of both inputs and the output
};

struct Strided {
  int64 threads;             // in the grid
  int64 inputs, conjugated;  // the latter has a bit for each input
  int64 sums_along_memory;
  int64 kept, count;  // of modes: first those of the output, then the summed ones; each has at least one
  int64 outputs, terms;
  StridedMode modes[MOST_MODES];
};

struct Offsets {
  int a, b, output;
};

__device__ inline Offsets advanced(Offsets at, const StridedMode* modes, int first, int last, unsigned number) {
#pragma unroll 1
  for (int mode = first; mode <= last; ++mode) {
    const unsigned rest = mode < last ? number / unsigned(modes[mode].extent) : 0;
    const int coordinate = number - rest * unsigned(modes[mode].extent);
    const int64* strides = modes[mode].strides;
    at = {at.a + coordinate * int(strides[0]), at.b + coordinate * int(strides[1]),
          at.output + coordinate * int(strides[2])};
    number = rest;
  }
  return at;
}

template <class In, class Sum, class Out>
__global__ void __launch_bounds__(BLOCK) strided(const Operands<2> operands, const __grid_constant__ Strided work) {
  const unsigned outputs = work.outputs, terms = work.terms, threads = work.threads;
  int shift = 0;
  while (1 << shift < WARP && 4u << shift < terms && (work.sums_along_memory || outputs < threads >> shift)) ++shift;
  const unsigned lanes = 1 << shift, lane = threadIdx.x & (lanes - 1);
  const In *a = static_cast<const In*>(operands.inputs[0]), *b = static_cast<const In*>(operands.inputs[1]);
  const Writer<Sum, Out> write(operands.alpha, operands.beta);

#pragma unroll 1
  for (unsigned first = blockIdx.x * BLOCK >> shift; first < outputs; first += threads >> shift) {
    const unsigned output = first + (threadIdx.x >> shift);
    const Offsets kept = advanced({}, work.modes, 0, work.kept - 1, output < outputs ? output : 0);
    Sum sum = {};
#pragma unroll 1
    for (unsigned term = lane; term < terms && output < outputs; term += lanes) {
      const Offsets at = advanced(kept, work.modes, work.kept, work.count - 1, term);
      const Sum factor = convert<Sum>(conjugate_if(work.conjugated & 1, a[at.a]));
      if (work.inputs == 2) sum = multiply_add(factor, convert<Sum>(conjugate_if(work.conjugated & 2, b[at.b])), sum);
      else sum = terms > 1 ? sum + factor : factor;  // a copy keeps the sign of a zero
    }
    sum = group_sum(sum, lanes);
    if (output < outputs && lane == 0) write(static_cast<Out*>(operands.output) + kept.output, sum);
  }
}
