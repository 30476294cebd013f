// Sorts entries by row, then by column, then by their place in the input. It builds matrices and transposes them.
//
//   count_entries   counts each row's entries, and gives each a rank in its row, in whatever order they come.
//   deal_entries    puts each entry into its row, once a running sum has said where that starts.
//   sort_runs       sorts runs of FIRST_RUN entries within each row: an entry counts the smaller ones.
//   merge_runs      makes the runs of long rows WAYS times as long: an entry searches the neighbouring runs.
//
// No two entries compare equal, so the result does not depend on the ranks. A thread has one entry at a time, so no
// row length unbalances the work, and only long rows take several passes. Slow when the rows come in random order
// and their entries outgrow the cache.
#include "cargo.cuh"
#include "csr.cuh"
#include "report.cuh"
#include "resident.cuh"

constexpr int ITEMS = 8, FIRST_RUN = 64, WAYS = 8;  // as in sorting.py
constexpr int SLOTS = ITEMS * BLOCK;

// A block first counts in a table of its own, so that a full row does not queue all entries at one address.
// An entry whose slot another row has taken goes straight to global memory.
template <class Index>
__global__ void __launch_bounds__(BLOCK) count_entries(const Index* rows, int64 entries, Index* lengths, Index* ranks) {
  using Number = Word<Index>;
  constexpr Number FREE = ~Number(0);
  __shared__ Number owners[SLOTS];
  __shared__ unsigned counts[SLOTS];
  Number* const totals = reinterpret_cast<Number*>(lengths);
  const int64 first = int64(blockIdx.x) * SLOTS + threadIdx.x;
  Number row[ITEMS], rank[ITEMS], before[ITEMS];
  bool is_local[ITEMS];
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    row[item] = first + item * BLOCK < entries ? Number(load_cached(rows + first + item * BLOCK)) : FREE;
    owners[item * BLOCK + threadIdx.x] = FREE, counts[item * BLOCK + threadIdx.x] = 0;
  }
  __syncthreads();
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    if (row[item] == FREE) continue;
    const Number owner = atomicCAS(owners + row[item] % SLOTS, FREE, row[item]);
    is_local[item] = owner == FREE || owner == row[item];
    rank[item] = is_local[item] ? atomicAdd(counts + row[item] % SLOTS, 1u) : atomicAdd(totals + row[item], Number(1));
  }
  __syncthreads();
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    const int slot = item * BLOCK + threadIdx.x;
    before[item] = counts[slot] ? atomicAdd(totals + owners[slot], Number(counts[slot])) : 0;
  }
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) owners[item * BLOCK + threadIdx.x] = before[item];
  __syncthreads();
#pragma unroll
  for (int item = 0; item < ITEMS; ++item)
    if (row[item] != FREE)
      ranks[first + item * BLOCK] = Index(rank[item] + (is_local[item] ? owners[row[item] % SLOTS] : 0));
}

template <class Index>
struct alignas(2 * sizeof(Index)) Entry {
  Index column, source;
};

// Each pass moves a row between the result and the spare array. It starts in the one from which it ends in the result.
template <class Index>
struct Arrays {
  Index *columns, *sources;
  Entry<Index>* spare;

  // Of a row whose next pass leaves sorted runs of `merged` entries.
  static __device__ bool is_in_spare(Index length, int64 merged) {
    bool odd = true;
    for (; merged < length; merged *= WAYS) odd = !odd;
    return odd;
  }

  __device__ void put(bool in_spare, Index place, Entry<Index> entry) const {
    if (in_spare) spare[place] = entry;
    else columns[place] = entry.column, sources[place] = entry.source;
  }

  __device__ Index column(bool in_spare, Index place) const {
    return load_cached(in_spare ? &spare[place].column : columns + place);
  }

  __device__ Index source(bool in_spare, Index place) const {
    return load_cached(in_spare ? &spare[place].source : sources + place);
  }
};

// Without `columns`, the input lists its entries column by column, and `column_starts` says where each begins.
template <class Index>
__global__ void __launch_bounds__(BLOCK)
deal_entries(const Index* rows, const Index* columns, const Index* column_starts, int64 width, int64 entries, int span,
             const Index* ranks, const Index* indptr, Arrays<Index> arrays) {
  const Csr<Index> input{column_starts, rows}, output{indptr, nullptr};
  const Share<Index> share(input, columns ? 0 : width, entries, span);
  for (Index entry = share.first + threadIdx.x; entry < share.end; entry += BLOCK) {
    const Index row = load_streamed(rows + entry), rank = load_streamed(ranks + entry);
    const Index column =
        columns ? load_streamed(columns + entry) : input.row_among(entry, share.first_row, share.last_row);
    const Index start = output.start(row);
    arrays.put(arrays.is_in_spare(output.end(row) - start, FIRST_RUN), start + rank, {column, entry});
  }
}

// The cargo is in order if no row needs `merge_runs`.
template <class Index>
__global__ void __launch_bounds__(BLOCK, resident_blocks(BLOCK, 24 / sizeof(Index)))
sort_runs(const Index* indptr, int64 rows, int64 entries, int span, Arrays<Index> arrays, Cargo cargo, Report report) {
  __shared__ Index around[FIRST_RUN + SLOTS + FIRST_RUN];  // the columns of this share and its neighbourhood
  const Csr<Index> csr{indptr, nullptr};
  const Share<Index> share(csr, rows, entries, span);
  const Index offset = share.first - FIRST_RUN;
  struct { Index source, first; bool in_spare; unsigned char length; } own[ITEMS];
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    const Index at = share.first + item * BLOCK + threadIdx.x;
    if (at >= share.end) break;
    const Index row = csr.row_among(at, share.first_row, share.last_row), start = csr.start(row), end = csr.end(row);
    const Index first = start + ((at - start) & -FIRST_RUN), last = smaller<Index>(first + FIRST_RUN, end);
    const bool in_spare = arrays.is_in_spare(end - start, FIRST_RUN);
    around[at - offset] = arrays.column(in_spare, at);
    own[item] = {arrays.source(in_spare, at), first, in_spare, static_cast<unsigned char>(last - first)};
  }
  if (threadIdx.x < 2 * FIRST_RUN) {  // only the first and the last row can reach beyond the share
    const bool is_before = threadIdx.x < FIRST_RUN;
    const Index row = is_before ? share.first_row : share.last_row, start = csr.start(row), end = csr.end(row);
    const Index at = (is_before ? offset : share.end - FIRST_RUN) + Index(threadIdx.x);
    if (start <= at && at < end) around[at - offset] = arrays.column(arrays.is_in_spare(end - start, FIRST_RUN), at);
  }
  __syncthreads();

  bool repeats = false;
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    const Index at = share.first + item * BLOCK + threadIdx.x;
    if (at >= share.end) break;
    auto& [source, first, in_spare, length] = own[item];
    const Index column = around[at - offset], *const run = around + (first - offset);
    int less = 0, equal = 0;
#pragma unroll 2
    for (int other = 0; other < length; ++other) less += run[other] < column, equal += run[other] == column;
    repeats |= equal > 1;
#pragma unroll 1
    for (int other = 0; equal > 1 && other < length; ++other)
      less += run[other] == column && arrays.source(in_spare, first + other) < source;
    arrays.put(!in_spare, first += less, {column, source});
  }
#pragma unroll
  for (int item = 0; item < ITEMS; ++item)
    if (share.first + item * BLOCK + threadIdx.x < share.end) cargo.move(own[item].source, own[item].first);
  report.flag(DUPLICATES, repeats);
}

// Within each row, runs of `run` entries are sorted. Afterwards runs of WAYS times as many are.
template <class Index>
__global__ void __launch_bounds__(BLOCK)
merge_runs(const Index* indptr, int64 rows, int64 entries, int span, int64 run, Arrays<Index> arrays, Report report) {
  const Csr<Index> csr{indptr, nullptr};
  const Share<Index> share(csr, rows, entries, span);
  // Most blocks have no long row, and one probe in each run finds any.
  const Index probe = Index(smaller<int64>(share.first + threadIdx.x * run, share.end - 1));
  const Index probed = csr.row_among(probe, share.first_row, share.last_row);
  if (!__syncthreads_or(csr.end(probed) - csr.start(probed) > run)) return;

  bool repeats = false;
  for (Index at = share.first + threadIdx.x; at < share.end; at += BLOCK) {
    const Index row = csr.row_among(at, share.first_row, share.last_row), start = csr.start(row), end = csr.end(row);
    if (end - start <= run) continue;
    const bool in_spare = arrays.is_in_spare(end - start, run * WAYS);
    const Entry<Index> own{arrays.column(in_spare, at), arrays.source(in_spare, at)};
    const int64 first = start + ((at - start) & -(run * WAYS)), last = smaller<int64>(first + run * WAYS, end);
    Index place = Index(first);
    for (int64 begin = first; begin < last; begin += run) {
      Index low = Index(begin), high = Index(smaller(begin + run, last));
      if (low <= at && at < high) low = high = at;
      while (low < high) {
        const Index middle = low + ((high - low) >> 1), column = arrays.column(in_spare, middle);
        repeats |= column == own.column;
        if (column == own.column ? arrays.source(in_spare, middle) < own.source : column < own.column) low = middle + 1;
        else high = middle;
      }
      place += low - Index(begin);
    }
    arrays.put(!in_spare, place, own);
  }
  report.flag(DUPLICATES, repeats);
}

// Of sorted entries, marks the first at each position of the matrix.
template <class Index>
__global__ void __launch_bounds__(BLOCK)
mark_firsts(Csr<Index> csr, int64 rows, int64 entries, int span, Index* is_first) {
  const Share<Index> share(csr, rows, entries, span);
  for (int64 at = share.first + threadIdx.x; at < share.end; at += BLOCK)
    is_first[at] = !at || csr.column(at) != csr.column(at - 1) ||
                   csr.start(csr.row_among(at, share.first_row, share.last_row)) == at;
}

// `before` is the running sum of those marks. One thread an entry and a row, and one more. `indptr` changes in place.
template <class Index>
__global__ void __launch_bounds__(BLOCK)
keep_firsts(Index* indptr, const Index* columns, int64 rows, int64 entries, const Index* before, Index* kept,
            Index* starts) {
  const int64 at = thread_index();
  if (at <= rows) indptr[at] = before[indptr[at]];
  if (at == entries) starts[before[at]] = Index(at);
  if (at < entries && before[at] != before[at + 1]) starts[before[at]] = Index(at), kept[before[at]] = columns[at];
}
