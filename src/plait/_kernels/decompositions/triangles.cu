// The steps between the libraries' calls on large column-major matrices.
#include "arithmetic.cuh"

constexpr int TILE = 32;  // as in polar.py

// A number from -1 to 1 that looks random, and is the same in each run.
__device__ inline double scrambled(uint64 number) {
  for (int round = 0; round < 3; ++round) number = (number ^ number >> 31) * 0x9e3779b97f4a7c15ull + 1;
  return int64(number) * 0x1p-63;
}

// Makes each of a batch of square matrices Hermitian from its lower triangle, and adds `shift` to the diagonal. With
// any `noise` it takes the mean of both triangles, and adds up to that much to each element.
// One block owns a tile of the lower triangle, with its mirror image.
template <class T>
__global__ void __launch_bounds__(BLOCK) make_hermitian(T* matrices, int64 size, double shift, double noise) {
  __shared__ T tile[TILE][TILE + 1];
  const int64 tiles = (size + TILE - 1) / TILE;
  const int64 top = blockIdx.x % tiles * TILE, left = blockIdx.x / tiles % tiles * TILE;
  if (top < left) return;
  T* matrix = matrices + blockIdx.x / (tiles * tiles) * size * size;
  const int lane = threadIdx.x % TILE, first = threadIdx.x / TILE, step = BLOCK / TILE;
  const bool from_both = noise > 0;
  if (from_both) {
    for (int at = first; at < TILE; at += step)
      if (left + lane < size && top + at < size) tile[at][lane] = conjugate(matrix[left + lane + (top + at) * size]);
    __syncthreads();
  }
  for (int at = first; at < TILE; at += step) {
    const int64 row = top + lane, column = left + at;
    if (row >= size || row < column) continue;
    T& element = matrix[row + column * size];
    T number = element;
    if (from_both)
      number = multiply_add(0.5, number + tile[lane][at], from_parts<T>(noise * scrambled(row + column * size), 0));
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
