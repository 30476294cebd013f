// Lanczos's steps for A over its diagonal D, in the inner product of |D|, with vectors that are not normalised.
//
// A step is a product, `lanczos_sums` and `lanczos_next`. `sums` has, for each step and block, v.H |D| v and
// v.H |D| w, where w is the product over D. The host reads them all at the end.
#include "nodes.cuh"

template <class T>
struct Lanczos {
  const T *inverse, *product;
  T *v, *before;
  double* sums;
  int64 length;
};

template <class T>
__global__ void __launch_bounds__(BLOCK) lanczos_sums(Lanczos<T> of, int step) {
  double sums[2] = {};
  for (int64 row = thread_index(); row < of.length; row += int64(gridDim.x) * BLOCK) {
    const T v = of.v[row], inverse = of.inverse[row];
    const Wide<T> weighted = multiply_add(ratio(1.0, size_of(inverse)), conjugate(v), Wide<T>{});
    sums[0] += real_part(multiply_add(weighted, v, Wide<T>{}));
    sums[1] += real_part(multiply_add(weighted, times(inverse, of.product[row]), Wide<T>{}));
  }
  sum_over_block(sums);
  if (threadIdx.x < 2) of.sums[(step * gridDim.x + blockIdx.x) * 2 + threadIdx.x] = sums[threadIdx.x];
}

template <class T>
__global__ void __launch_bounds__(BLOCK) lanczos_next(Lanczos<T> of, int step) {
  double sums[3] = {};
  for (int block = threadIdx.x; block < gridDim.x; block += BLOCK) {
    const double* own = of.sums + (step * gridDim.x + block) * 2;
    sums[0] += own[0], sums[1] += own[1], sums[2] += step ? *(own - 2 * gridDim.x) : 0;
  }
  sum_over_block(sums);
  const double along = ratio(sums[1], sums[0]), back = ratio(sums[0], sums[2]);
  for (int64 row = thread_index(); row < of.length; row += int64(gridDim.x) * BLOCK) {
    const T v = of.v[row], next = multiply_add(-along, v, times(of.inverse[row], of.product[row]));
    of.v[row] = step ? multiply_add(-back, of.before[row], next) : next;
    of.before[row] = v;
  }
}
