// The steps between the libraries' calls on large column-major matrices.
#include "arithmetic.cuh"

constexpr int TILE = 32;  // as in polar.py

// Makes each of a batch of square matrices Hermitian, from its lower triangle or from the mean of both, and adds
// `shift` to the diagonal. One block owns a tile of the lower triangle, with its mirror image.
template <class T>
__global__ void __launch_bounds__(BLOCK) make_hermitian(T* matrices, int64 size, double shift, bool from_both) {
  __shared__ T tile[TILE][TILE + 1];
  const int64 tiles = (size + TILE - 1) / TILE;
  const int64 top = blockIdx.x % tiles * TILE, left = blockIdx.x / tiles % tiles * TILE;
  if (top < left) return;
  T* matrix = matrices + blockIdx.x / (tiles * tiles) * size * size;
  const int lane = threadIdx.x % TILE, first = threadIdx.x / TILE, step = BLOCK / TILE;
  if (from_both) {
    for (int at = first; at < TILE; at += step)
      if (left + lane < size && top + at < size) tile[at][lane] = conjugate(matrix[left + lane + (top + at) * size]);
    __syncthreads();
  }
  for (int at = first; at < TILE; at += step) {
    const int64 row = top + lane, column = left + at;
    if (row >= size || row < column) continue;
    T& element = matrix[row + column * size];
    T number = from_both ? times(Real<T>(0.5), element + tile[lane][at]) : element;
    if (row == column) number = from_parts<T>(real_part(number) + shift, 0);
    if (from_both || row == column) element = number;
    tile[lane][at] = number;
  }
  __syncthreads();
  for (int at = first; at < TILE; at += step)
    if (top + at < size && left + lane < top + at) matrix[left + lane + (top + at) * size] = conjugate(tile[at][lane]);
}

// Writes the R of geqrf's result, row-major and with a diagonal that is not negative, and the phase that each row lost.
template <class T>
__global__ void __launch_bounds__(BLOCK)
take_triangle(const T* factored, int64 rows, int64 columns, T* triangle, T* phases) {
  const int64 at = thread_index(), row = quotient(at, columns), column = at - row * columns;
  if (row >= smaller(rows, columns)) return;
  const auto [size, phase] = polar_form(factored[row + row * rows]);
  if (row == column) phases[row] = phase;
  triangle[at] = row < column ? times(conjugate(phase), factored[row + column * rows])
                              : from_parts<T>(row == column ? size : 0, 0);
}

// Gives those phases to Q's columns. `out` may be `q`.
template <class T>
__global__ void __launch_bounds__(BLOCK) give_phases(const T* q, int64 rows, int64 columns, const T* phases, T* out) {
  if (const int64 at = thread_index(); at < rows * columns) out[at] = times(phases[quotient(at, rows)], q[at]);
}
