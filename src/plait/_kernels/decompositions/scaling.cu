// Measures and scales runs of real numbers in a flat array. A complex number counts as two.
//
// One block owns one run. All arithmetic is in double precision, and overflows only where the result does.
#include "warp.cuh"

struct Run {
  int64 start, length;
};

// Gives each run's largest magnitude, and the sum of its squares over the square of that. The sum is a NaN if the run
// holds a NaN or an infinity.
template <class T>
__global__ void __launch_bounds__(BLOCK) measure_runs(const T* data, const Run* runs, double* results) {
  const Run run = runs[blockIdx.x];
  const T* numbers = data + run.start;
  double largest = 0, squares = 0, total;
  for (int64 at = threadIdx.x; at < run.length; at += BLOCK) largest = larger(largest, fabs(double(numbers[at])));
  largest = -block_min(-largest);
  const double unit = largest > 0 ? largest : 1;
  for (int64 at = threadIdx.x; at < run.length; at += BLOCK) {
    const double share = numbers[at] / unit;
    squares += share * share;
  }
  block_running_sum(squares, total);
  if (threadIdx.x == 0) results[2 * blockIdx.x] = largest, results[2 * blockIdx.x + 1] = total;
}

struct ScaledRun {
  int64 start, length, exponent;
  double factor;
};

// Multiplies each run by factor * 2^exponent.
template <class T>
__global__ void __launch_bounds__(BLOCK) scale_runs(T* data, const ScaledRun* runs) {
  const ScaledRun run = runs[blockIdx.x];
  T* numbers = data + run.start;
  for (int64 at = threadIdx.x; at < run.length; at += BLOCK)
    numbers[at] = T(ldexp(numbers[at] * run.factor, int(run.exponent)));
}
