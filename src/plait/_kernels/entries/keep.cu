// A matrix of some entries of another, in their order, and maybe with new numbers for their columns.
//
// The first kernel marks the entries in words of 32 bits. After a running sum over the words, an entry's new place is
// its word's sum and the marks before its own, and a row starts at the new place of its first entry.
#include "picks.cuh"
#include "report.cuh"

// Keeps the entries of a mask, or else the columns of a map, or else those of a range.
template <class Index>
struct Filter {
  const bool* mask;
  const Index* map;  // one more than each column's new number, or 0
  int64 first, step, count;

  // Gives -1 for an entry that is dropped.
  __device__ Index new_column(int64 entry, Index column) const {
    if (mask) return mask[entry] ? column : -1;
    if (map) return load_cached(map + column) - 1;
    const int64 distance = step < 0 ? first - column : column - first, size = step < 0 ? -step : step;
    if (distance < 0) return -1;
    const int64 place = size == 1 ? distance : quotient(distance, size);
    return place * size == distance && place < count ? Index(place) : -1;
  }
};

// Fills a map of zeros. If a column is picked twice, the map is of no use.
template <class Index>
__global__ void __launch_bounds__(BLOCK) map_picked_columns(Picks columns, Word<Index>* map, Report report) {
  const int64 place = thread_index();
  const bool is_pick = place < columns.count;
  const int64 column = is_pick ? columns[place] : 0;
  report.flag(INVALID, column < 0);
  report.flag(DUPLICATES, is_pick && column >= 0 && atomicExch(map + column, Word<Index>(place + 1)));
  report.flag(UNSORTED, is_pick && place && columns[place - 1] > column);
}

// There is a word for the place after the last entry too.
template <class Index>
__global__ void __launch_bounds__(BLOCK)
mark_entries(const Index* indices, int64 entries, int span, Filter<Index> filter, unsigned* marks, Index* counts) {
  const int64 first = int64(blockIdx.x) * span + threadIdx.x, end = smaller(int64(blockIdx.x + 1) * span, entries);
  Index columns[ITEMS];
#pragma unroll
  for (int item = 0; item < ITEMS; ++item)
    columns[item] = load_cached_if(first + item * BLOCK < end && !filter.mask, indices + first + item * BLOCK);
#pragma unroll
  for (int item = 0; item < ITEMS; ++item)
    columns[item] = first + item * BLOCK < end ? filter.new_column(first + item * BLOCK, columns[item]) : -1;
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    const int64 entry = first + item * BLOCK;
    const unsigned word = __ballot_sync(ALL_LANES, columns[item] >= 0);
    if (lane_index() == 0 && item * BLOCK < span && entry <= entries)
      marks[entry / WARP] = word, counts[entry / WARP] = __popc(word);
  }
}

template <class Index>
struct Marks {
  const unsigned* words;
  const Index* before;

  __device__ bool has(uint64 entry) const { return load_cached(words + entry / WARP) >> entry % WARP & 1; }

  __device__ Index new_place(uint64 entry) const {
    return load_cached(before + entry / WARP) + __popc(load_cached(words + entry / WARP) & ((1u << entry % WARP) - 1));
  }
};

// A block takes `span` entries, and as many rows.
template <class Index, class Value>
__global__ void __launch_bounds__(BLOCK)
move_marked(Csr<Index> a, const Value* from_values, int64 rows, int64 entries, int span, Filter<Index> filter,
            Marks<Index> marks, Index* indptr, Index* indices, Value* values, Report report) {
  const int64 start = int64(blockIdx.x) * span, first = start + threadIdx.x, end = smaller(start + span, entries);
  bool is_kept[ITEMS];
  Index columns[ITEMS];
  Value moved[ITEMS];
#pragma unroll
  for (int item = 0; item < ITEMS; ++item)
    is_kept[item] = first + item * BLOCK < end && marks.has(first + item * BLOCK);
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    columns[item] = load_cached_if(is_kept[item], a.indices + first + item * BLOCK);
    moved[item] = load_cached_if(is_kept[item], from_values + first + item * BLOCK);
  }
#pragma unroll
  for (int item = 0; item < ITEMS; ++item)
    if (const int64 entry = first + item * BLOCK; is_kept[item]) {
      const Index place = marks.new_place(entry);
      indices[place] = filter.new_column(entry, columns[item]), values[place] = moved[item];
    }

  Index longest = 0;
  for (int64 row = first; row < smaller(start + span, rows + 1); row += BLOCK) {
    const Index place = indptr[row] = marks.new_place(a.start(row));
    if (row < rows) longest = larger<Index>(longest, marks.new_place(a.end(row)) - place);
  }
  if (start <= rows) report.keep_greatest(LONGEST, longest);
  report.close();
}
