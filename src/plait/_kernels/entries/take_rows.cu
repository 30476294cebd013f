// A matrix of some rows of another, in any order and with repeats. Values are moved as words of their size.
//
// The first kernel checks the picks and measures their rows, and a running sum turns that into `indptr`. In the second,
// each block copies an equal share of the result's entries, so long rows do not unbalance it.
#include "picks.cuh"
#include "report.cuh"

template <class Index>
__global__ void __launch_bounds__(BLOCK)
measure_picked_rows(Csr<Index> a, Picks rows, Index* starts, Index* lengths, Report report) {
  const int64 place = thread_index(), row = place < rows.count ? rows[place] : 0;
  if (place < rows.count) {
    starts[place] = row < 0 ? 0 : a.start(row);
    lengths[place] = row < 0 ? 0 : a.end(row) - a.start(row);
  }
  report.flag(INVALID, row < 0);
}

// For rows that are neighbours, it does the work of the running sum too.
template <class Index>
__global__ void __launch_bounds__(BLOCK)
measure_neighbours(const Index* from_indptr, int64 rows, Index* indptr, Report report) {
  const Index before = from_indptr[0];
  Index longest = 0;
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    const int64 row = (int64(blockIdx.x) * ITEMS + item) * BLOCK + threadIdx.x;
    if (row <= rows) indptr[row] = from_indptr[row] - before;
    if (row < rows) longest = larger<Index>(longest, from_indptr[row + 1] - from_indptr[row]);
    if (row == rows) report.on_host[TOTAL] = from_indptr[row] - before;
  }
  report.keep_greatest(LONGEST, longest);
  report.close();
}

template <class Index, class Value>
__global__ void __launch_bounds__(BLOCK)
copy_picked_rows(const Index* from_indices, const Value* from_values, const Index* starts, bool are_neighbours,
                 const Index* indptr, Index* indices, Value* values, int64 rows, int64 entries, int span) {
  const int64 first = int64(blockIdx.x) * span + threadIdx.x, end = smaller(int64(blockIdx.x + 1) * span, entries);
  Index shifts[ITEMS], columns[ITEMS];
  if (are_neighbours) {
    for (Index& shift : shifts) shift = load_cached(starts);
  } else {
    find_rows(Csr<Index>{indptr, nullptr}, rows, entries, span, shifts);
#pragma unroll
    for (Index& shift : shifts) shift = load_cached(starts + shift) - load_cached(indptr + shift);
  }
  Value moved[ITEMS];
#pragma unroll
  for (int item = 0; item < ITEMS; ++item)
    if (const int64 entry = first + item * BLOCK; entry < end) {
      columns[item] = load_cached(from_indices + entry + shifts[item]);
      moved[item] = load_cached(from_values + entry + shifts[item]);
    }
#pragma unroll
  for (int item = 0; item < ITEMS; ++item)
    if (const int64 entry = first + item * BLOCK; entry < end)
      indices[entry] = columns[item], values[entry] = moved[item];
}
