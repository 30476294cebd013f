// Householder's QR of one column-major matrix by one block. A warp owns a column, and each lane always the same rows.
#pragma once
#include "arithmetic.cuh"

constexpr int SMALL_THREADS = 512, MOST_SMALL_RANK = 128;  // as in small.py
constexpr int SMALL_WARPS = SMALL_THREADS / WARP;
// A column with a smaller square counts as zero. It is far below the matrix's rounding, and underflow would spoil it.
template <class T> constexpr double LEAST_SQUARE = sizeof(Real<T>) == 4 ? 0x1p-100 : 0x1p-880;

// Reflector j is I - weight v v^H. v is `head` in row j, and below that the matrix's own column j.
template <class T>
struct Reflector {
  T head, phase;  // it turns that column into phase * size * e_j
  Real<T> weight, size;
};

__device__ inline int first_own_row(int from) { return from + ((lane_index() - from) & (WARP - 1)); }

template <class T>
__device__ void reflect(const Reflector<T>& reflector, const T* tail, int j, int rows, T* column) {
  T dot{};
#pragma unroll 4
  for (int row = first_own_row(j); row < rows; row += WARP)
    dot = multiply_add(conjugate(row == j ? reflector.head : tail[row]), column[row], dot);
  dot = times(-reflector.weight, group_sum(dot));
#pragma unroll 4
  for (int row = first_own_row(j); row < rows; row += WARP)
    column[row] = multiply_add(row == j ? reflector.head : tail[row], dot, column[row]);
}

// Leaves what `triangle_at` and `apply_reflectors` need. It starts and ends with a barrier.
template <class T>
__device__ void find_reflectors(T* matrix, int rows, int columns, Reflector<T>* reflectors) {
  __syncthreads();
  for (int j = 0; j < smaller(rows, columns); ++j) {
    // Every warp finds the same reflector, which saves a barrier.
    const T* tail = matrix + j * rows;
    Real<T> square = 0;
#pragma unroll 4
    for (int row = first_own_row(j); row < rows; row += WARP) square += squared(tail[row]);
    square = group_sum(square);
    Reflector<T> reflector{T{}, from_parts<T>(1, 0), 0, 0};
    if (square > LEAST_SQUARE<T>) {
      const Real<T> size = sqrt(square);
      const auto [first, phase] = polar_form(tail[j]);
      reflector = {times(first + size, phase), times(Real<T>(-1), phase), 1 / (size * (first + size)), size};
    }
    if (threadIdx.x == 0) reflectors[j] = reflector;
    for (int column = j + 1 + threadIdx.x / WARP; column < columns; column += SMALL_WARPS)
      reflect(reflector, tail, j, rows, matrix + column * rows);
    __syncthreads();
  }
}

// An element of R, whose diagonal is not negative.
template <class T>
__device__ T triangle_at(const T* matrix, int rows, const Reflector<T>* reflectors, int row, int column) {
  if (row >= column) return from_parts<T>(row == column ? reflectors[row].size : 0, 0);
  return times(conjugate(reflectors[row].phase), matrix[row + column * rows]);
}

// Writes the `rank` columns of Q C, where `small(row, column)` gives the square matrix C.
template <class T, class Small>
__device__ void apply_reflectors(
    const T* matrix, int rows, int rank, const Reflector<T>* reflectors, bool is_diagonal, Small small, T* out) {
  for (int column = threadIdx.x / WARP; column < rank; column += SMALL_WARPS) {
    T* own = out + column * rows;
    for (int row = lane_index(); row < rows; row += WARP)
      own[row] = row < rank ? times(reflectors[row].phase, small(row, column)) : T{};
    for (int j = is_diagonal ? column : rank - 1; j >= 0; --j) reflect(reflectors[j], matrix + j * rows, j, rows, own);
  }
}

template <class T>
__device__ void write_q(const T* matrix, int rows, int rank, const Reflector<T>* reflectors, T* out) {
  const auto identity = [](int row, int column) { return from_parts<T>(row == column, 0); };
  apply_reflectors(matrix, rows, rank, reflectors, true, identity, out);
}
