// Checks a user's indices in one pass, finds whether they are in canonical order, and copies them if there is a
// target. It only tells that something is wrong; checks.py then finds what. No index is used before it is checked.
#include "cargo.cuh"
#include "report.cuh"

template <class Given, class Index>
struct Indices {
  const Given* given;
  Index* copy;  // may be null
  int64 base, extent;

  __device__ int64 at(int64 place) const { return int64(uint64(load_cached(given + place)) - base); }

  __device__ int64 take(int64 place, bool& invalid) const {
    const int64 index = at(place);
    const bool is_outside = uint64(index) >= uint64(extent);
    invalid |= is_outside;
    if (copy) copy[place] = is_outside ? 0 : Index(index);  // so that a kernel may read the copy before the host knows
    return index;
  }
};

// No entry needs to know its row: the rows are sorted if the columns fail to rise only where a row starts.
template <class Given, class Index>
__global__ void __launch_bounds__(BLOCK)
check_compressed(Indices<Given, Index> starts, Indices<Given, Index> columns, int64 rows, int64 entries,
                 Cargo cargo, Report report) {
  const int64 threads = int64(gridDim.x) * BLOCK;
  int64 longest = 0, falls = 0;
  bool invalid = false;
#pragma unroll 4
  for (int64 entry = thread_index(); entry < entries; entry += threads) {
    falls += columns.take(entry, invalid) <= (entry ? columns.at(entry - 1) : -1);
    cargo.move(entry, entry);
  }
  for (int64 row = thread_index(); row <= rows; row += threads) {
    const int64 start = starts.take(row, invalid), end = row < rows ? starts.at(row + 1) : entries;
    invalid |= start > end || (row == 0 && start != 0) || (row == rows && start != entries);
    if (invalid) break;
    longest = larger(longest, end - start);
    if (0 < start && start < smaller(end, entries)) falls -= columns.at(start) <= columns.at(start - 1);
  }
  report.flag(INVALID, invalid);
  report.add(UNSORTED, falls);
  report.keep_greatest(LONGEST, longest);
  report.close();
}

template <class Given, class Index>
__global__ void __launch_bounds__(BLOCK)
check_coordinates(Indices<Given, Index> rows, Indices<Given, Index> columns, int64 entries, Report report) {
  bool invalid = false, unsorted = false;
#pragma unroll 4
  for (int64 entry = thread_index(); entry < entries; entry += int64(gridDim.x) * BLOCK) {
    const int64 row = rows.take(entry, invalid), column = columns.take(entry, invalid);
    if (!entry) continue;
    const int64 row_before = rows.at(entry - 1), column_before = columns.at(entry - 1);
    unsorted |= row < row_before || (row == row_before && column <= column_before);
  }
  report.flag(INVALID, invalid);
  report.keep_greatest(UNSORTED, unsorted);
  report.close();
}
