// Inverts small dense blocks in place, by Gauss-Jordan elimination with row pivoting. One thread owns a block.
// A singular one is left with infinities or NaNs.
#include "warp.cuh"

constexpr int LARGEST_BLOCK = 64;  // as in preconditioners/jacobi.py

template <class T>
__device__ Real<T> size_of(T number) {
  if constexpr (is_complex<T>) return size_of(number.re) + size_of(number.im);
  else return number < 0 ? -number : number;
}

template <class T>
__device__ void exchange(T& a, T& b) {
  const T kept = a;
  a = b, b = kept;
}

template <class T>
__global__ void __launch_bounds__(BLOCK) invert_blocks(T* blocks, int64 count, int size) {
  if (thread_index() >= count) return;
  const auto at = [=](int row, int column) -> T& { return blocks[(thread_index() * size + row) * size + column]; };
  unsigned char pivots[LARGEST_BLOCK];
  for (int step = 0; step < size; ++step) {
    int best = step;
    for (int row = step + 1; row < size; ++row) best = size_of(at(row, step)) > size_of(at(best, step)) ? row : best;
    pivots[step] = best;
    for (int column = 0; column < size; ++column) exchange(at(step, column), at(best, column));
    const T pivot = at(step, step);
    at(step, step) = convert<T>(1);
    for (int column = 0; column < size; ++column) at(step, column) = divide(at(step, column), pivot);
    for (int row = 0; row < size; ++row) {
      if (row == step) continue;
      const T factor = multiply_add(-1, at(row, step), T{});
      at(row, step) = T{};
      for (int column = 0; column < size; ++column)
        at(row, column) = multiply_add(factor, at(step, column), at(row, column));
    }
  }
  for (int step = size - 1; step >= 0; --step)
    for (int row = 0; row < size; ++row) exchange(at(row, step), at(row, pivots[step]));
}
