// The last level's inverse, by Gauss-Jordan elimination down the diagonal, in one block and in double precision.
//
// A pivot is u.H A v, where u and v stand in the finished parts of its row and column. If the `noise` of the rows,
// weighted by those, can explain it, then v is a null vector, and that unknown stays zero.
#include "nodes.cuh"

constexpr int MOST_DENSE_ROWS = 128;  // as in multigrid/hierarchy.py

// `table` starts as zeros.
template <class Index, class T>
__global__ void __launch_bounds__(BLOCK) invert_level(Blocks<Index, T> a, const Real<T>* noise, Wide<T>* table) {
  __shared__ Wide<T> row[MOST_DENSE_ROWS], column[MOST_DENSE_ROWS];
  const int rows = int(a.nodes * a.height), own = threadIdx.x, warp = own / WARP;
  for (int each = warp; each < rows; each += BLOCK / WARP) {
    const Entries entries(a.csr, each / a.height);
    const T* const values = a.row(entries.start, entries.end, each % a.height);
    for (int at = int(entries.start * a.width) + lane_index(); at < entries.end * a.width; at += WARP)
      table[each * rows + a.csr.column(at / a.width) * a.width + at % a.width] = convert<Wide<T>>(values[at]);
  }
  for (int step = 0; step < rows; ++step) {
    __syncthreads();
    const Wide<T> pivot = table[step * rows + step], one = convert<Wide<T>>(1);
    double bound[] = {0};
    if (own < rows) {
      const Wide<T> across = own == step ? one : table[step * rows + own];
      column[own] = own == step ? negative(one) : table[own * rows + step];
      row[own] = divide(across, pivot);
      if (own <= step) bound[0] = size_of(times(across, column[own])) * noise[own];
    }
    sum_over_block(bound);
    const bool is_null = size_of(pivot) <= bound[0];
    for (int down = warp; down < rows; down += BLOCK / WARP)
#pragma unroll
      for (int across = lane_index(); across < MOST_DENSE_ROWS; across += WARP) {
        if (across >= rows) continue;
        const Wide<T> kept = down == step || across == step ? Wide<T>{} : table[down * rows + across];
        table[down * rows + across] = is_null ? kept : multiply_add(negative(column[down]), row[across], kept);
      }
  }
}
