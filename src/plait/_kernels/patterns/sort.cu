// Sorts entries by row, then by column, then by their place in the input. It builds matrices and transposes them.
//
//   count_entries   counts each row's entries, and gives each a rank in its row, in whatever order they come.
//   deal_entries    puts each entry into its row, once a running sum has said where that starts.
//   merge_runs      sorts within the rows. An entry's new place is the number of smaller ones, which it counts in the
//                   first pass and finds by searching the neighbouring sorted runs in each later one.
//
// No two entries compare equal, so the result does not depend on the ranks. A thread has one entry at a time, so no
// row length unbalances the work, and only long rows take several passes. Slow when the rows come in random order
// and their entries outgrow the cache.
#include "csr.cuh"
#include "report.cuh"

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
    if (row[item] != FREE) ranks[first + item * BLOCK] = Index(rank[item] + (is_local[item] ? owners[row[item] % SLOTS] : 0));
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

  static __device__ bool is_in_spare(int64 length, int64 run) {
    bool odd = true;
    for (run *= run == 1 ? FIRST_RUN : WAYS; run < length; run *= WAYS) odd = !odd;
    return odd;
  }

  __device__ void put(bool in_spare, Index place, Entry<Index> entry) const {
    if (in_spare) spare[place] = entry;
    else columns[place] = entry.column, sources[place] = entry.source;
  }
};

// Without `columns`, the input lists its entries column by column, and `column_starts` says where each begins.
template <class Index>
__global__ void __launch_bounds__(BLOCK)
deal_entries(const Index* rows, const Index* columns, const Index* column_starts, int64 width, int64 entries, int span,
             const Index* ranks, const Index* indptr, Arrays<Index> arrays) {
  const Csr<Index> input{column_starts, rows}, output{indptr, nullptr};
  const Share<Index> share(input, columns ? 0 : width, entries, span);
#pragma unroll 2
  for (int64 entry = share.first + threadIdx.x; entry < share.end; entry += BLOCK) {
    const Index row = load_streamed(rows + entry), rank = load_streamed(ranks + entry);
    const Index start = output.start(row), length = output.end(row) - start;
    const Index column = columns ? load_streamed(columns + entry) : input.row_among(entry, share.first_row, share.last_row);
    arrays.put(arrays.is_in_spare(length, 1), start + rank, {column, Index(entry)});
  }
}

// Within each row, runs of `run` entries are sorted. Afterwards those of FIRST_RUN, or of WAYS times as many, are.
template <class Index>
__global__ void __launch_bounds__(BLOCK)
merge_runs(const Index* indptr, int64 rows, int64 entries, int span, int64 run, Arrays<Index> arrays, Report report) {
  const Csr<Index> csr{indptr, nullptr};
  const Share<Index> share(csr, rows, entries, span);
  if (run > 1) {  // most blocks have no long row, and one probe in each run finds any
    const Index probe = Index(smaller<int64>(share.first + threadIdx.x * run, share.end - 1));
    const Index row = csr.row_among(probe, share.first_row, share.last_row);
    if (!__syncthreads_or(csr.end(row) - csr.start(row) > run)) return;
  }
  bool repeats = false;
  for (int64 at = share.first + threadIdx.x; at < share.end; at += BLOCK) {
    const Index row = csr.row_among(at, share.first_row, share.last_row), start = csr.start(row), end = csr.end(row);
    if (run > 1 && end - start <= run) continue;
    const bool in_spare = arrays.is_in_spare(end - start, run);
    const Index* const columns = in_spare ? &arrays.spare->column : arrays.columns;
    const Index* const sources = in_spare ? &arrays.spare->source : arrays.sources;
    const auto read = [&](const Index* field, Index place) { return load_cached(field + (int64(place) << in_spare)); };
    const Entry<Index> own{read(columns, Index(at)), read(sources, Index(at))};
    const auto is_before = [&](Index other) {
      const Index column = read(columns, other);
      if (column != own.column || other == at) return column < own.column;
      repeats = true;
      return read(sources, other) < own.source;
    };

    const int64 merged = run == 1 ? FIRST_RUN : run * WAYS, first = start + ((at - start) & -merged);
    const Index last = Index(smaller<int64>(first + merged, end));
    Index place = Index(first);
    if (run == 1) {
      int equal = 0;
#pragma unroll 4
      for (Index other = Index(first); other < last; ++other) {
        const Index column = read(columns, other);
        place += column < own.column, equal += column == own.column;
      }
      if (equal > 1)
        for (Index other = Index(first); other < last; ++other) place += read(columns, other) == own.column && is_before(other);
    } else {
      for (int64 begin = first; begin < last; begin += run) {
        Index low = Index(begin), high = Index(smaller<int64>(begin + run, last));
        if (low <= at && at < high) low = high = Index(at);
        while (low < high) {
          const Index middle = low + (high - low) / 2;
          if (is_before(middle)) low = middle + 1;
          else high = middle;
        }
        place += low - Index(begin);
      }
    }
    arrays.put(!in_spare, place, own);
  }
  report.flag(DUPLICATES, repeats);
}

// Of sorted entries, marks the first at each position of the matrix.
template <class Index>
__global__ void __launch_bounds__(BLOCK) mark_firsts(Csr<Index> csr, int64 rows, int64 entries, int span, Index* is_first) {
  const Share<Index> share(csr, rows, entries, span);
  for (int64 at = share.first + threadIdx.x; at < share.end; at += BLOCK)
    is_first[at] = !at || csr.column(at) != csr.column(at - 1) ||
                   csr.start(csr.row_among(at, share.first_row, share.last_row)) == at;
}

// `before` is the running sum of those marks. One thread an entry and a row, and one more. `indptr` changes in place.
template <class Index>
__global__ void __launch_bounds__(BLOCK)
keep_firsts(Index* indptr, const Index* columns, int64 rows, int64 entries, const Index* before, Index* kept, Index* starts) {
  const int64 at = thread_index();
  if (at <= rows) indptr[at] = before[indptr[at]];
  if (at == entries) starts[before[at]] = Index(at);
  if (at < entries && before[at] != before[at + 1]) starts[before[at]] = Index(at), kept[before[at]] = columns[at];
}
