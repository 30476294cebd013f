// Writes zeros to some rows of contiguous arrays, in words of any size.
#include "numbers.cuh"
#include "warp.cuh"

// Zeroes those rows of each matrix in a batch.
// A group of 2^log_lanes threads takes ROWS rows: with one, it would mostly wait for the row's number.
template <class Word, int ROWS>
__global__ void __launch_bounds__(BLOCK)
zero_rows(Word* target, int64 batch, int64 height, int64 width, const int64* rows, int64 count, int log_lanes) {
  const int64 first = (thread_index() >> log_lanes) * ROWS;
  const int lanes = 1 << log_lanes;
  int64 chosen[ROWS];
#pragma unroll
  for (int step = 0; step < ROWS; ++step) {
    const int64 at = first + step;
    chosen[step] = at < count ? rows[at] : at < batch * count ? at / count * height + rows[at % count] : -1;
  }
#pragma unroll
  for (int step = 0; step < ROWS; ++step)
    if (chosen[step] >= 0)
      for (int64 column = threadIdx.x & (lanes - 1); column < width; column += lanes)
        target[chosen[step] * width + column] = Word{};
}

// Copies a vector, with zeros at the marked places. A thread has ITEMS loads in flight, a block apart.
template <class Word, int ITEMS>
__global__ void __launch_bounds__(BLOCK)
copy_with_zeros(const Word* source, const bool* is_zero, Word* target, int64 count) {
  const int64 first = int64(blockIdx.x) * (BLOCK * ITEMS) + threadIdx.x;
  Word words[ITEMS];
  bool marks[ITEMS];
#pragma unroll
  for (int item = 0; item < ITEMS; ++item)
    if (const int64 at = first + item * BLOCK; at < count) words[item] = source[at], marks[item] = is_zero[at];
#pragma unroll
  for (int item = 0; item < ITEMS; ++item)
    if (const int64 at = first + item * BLOCK; at < count) target[at] = marks[item] ? Word{} : words[item];
}
