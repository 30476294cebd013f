// Between the ways to say where rows lie: their lengths, their starts, and the row of each entry.
// A library's scan and reduction take several launches and waits, and those set the time of a small call.
#include "csr.cuh"
#include "report.cuh"

constexpr int ITEMS = 16;  // as in rows.py
constexpr int LONG_ROW = 512;  // a longer one takes sort.cu three passes or more

// Turns `count` lengths into the `count` + 1 places where each starts and the last ends, in place. They are aligned.
template <class Index>
__global__ void __launch_bounds__(BLOCK) running_sum(Index* lengths, int64 count, Report report) {
  struct alignas(16) Items { Index each[ITEMS]; } items;
  const int64 tile = report.take_tile(), first = (tile * BLOCK + threadIdx.x) * ITEMS;
  const bool is_whole = first + ITEMS <= count;
  if (is_whole) items = *reinterpret_cast<const Items*>(lengths + first);
  int64 own = 0, in_long_rows = 0, of_tile;
  Index longest = 0;
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    Index& length = items.each[item];
    if (!is_whole) length = first + item < count ? lengths[first + item] : 0;
    own += length, in_long_rows += length > LONG_ROW ? length : 0, longest = larger(longest, length);
  }
  int64 start = block_running_sum(own, of_tile) - own;
  start += report.sum_before(tile, of_tile);
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    if (!is_whole && first + item <= count) lengths[first + item] = Index(start);
    if (!is_whole && first + item == count) report.on_host[TOTAL] = start;
    const Index length = items.each[item];
    items.each[item] = Index(start), start += length;
  }
  if (is_whole) *reinterpret_cast<Items*>(lengths + first) = items;
  report.keep_greatest(LONGEST, longest);
  if (__syncthreads_or(in_long_rows != 0)) report.add(IN_LONG_ROWS, in_long_rows);
  report.close();
}

template <class Index>
__global__ void __launch_bounds__(BLOCK) measure_rows(const Index* indptr, int64 rows, Report report) {
  Index longest = 0;
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    const int64 row = (int64(blockIdx.x) * ITEMS + item) * BLOCK + threadIdx.x;
    if (row < rows) longest = larger<Index>(longest, indptr[row + 1] - indptr[row]);
  }
  report.keep_greatest(LONGEST, longest);
  report.close();
}

template <class Index>
__global__ void __launch_bounds__(BLOCK)
expand_rows(const Index* indptr, int64 rows, int64 entries, int span, Index* row_of) {
  const Csr<Index> csr{indptr, nullptr};
  const Share<Index> share(csr, rows, entries, span);
  for (int64 entry = share.first + threadIdx.x; entry < share.end; entry += BLOCK)
    row_of[entry] = csr.row_among(entry, share.first_row, share.last_row);
}

// Reports the number of products: for each entry of A, the length of the row of B that it names.
template <class Index, class BIndex>
__global__ void __launch_bounds__(BLOCK)
count_products(const Index* named, int64 entries, const BIndex* indptr, Report report) {
  int64 products = 0;
#pragma unroll 4
  for (int64 entry = thread_index(); entry < entries; entry += int64(gridDim.x) * BLOCK)
    products += indptr[named[entry] + 1] - indptr[named[entry]];
  report.add(TOTAL, products);
  report.close();
}
