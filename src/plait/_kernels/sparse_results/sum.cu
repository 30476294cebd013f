// C = alpha * A + beta * B.
//
// The pattern comes from one merge. Its steps are each row's start, and then that row's entries of A and B by column,
// A's first where they tie. Each thread searches for its first step and takes a few, so neither long rows nor empty
// ones unbalance it. An entry's place in C is the number of earlier steps that gave one.
#include "csr.cuh"
#include "report.cuh"
#include "vectors.cuh"

constexpr int STEPS = 8, TILE = STEPS * BLOCK;  // as in sums.py

// An entry's place in A and in B, or -1.
template <class Index>
struct alignas(2 * sizeof(Index)) Sources {
  Index in_a, in_b;
};

template <class Value>
struct Terms {
  const Value *a, *b;
  Value* sums;
  double alpha, beta;
};

// Without `indptr` it only counts the entries. With it, it writes either the `sources` or the sums of `terms`.
template <class Index, class Value>
__global__ void __launch_bounds__(BLOCK)
merge_sum(Csr<Index> a, Csr<Index> b, int64 rows, int64 steps, Index* indptr, Index* indices, Sources<Index>* sources,
          Terms<Value> terms, Report report) {
  __shared__ int64 rows_begun[2];
  __shared__ Sources<Index> pairs[TILE + 2];  // where the tile's rows start, and in the end its entries' sources
  __shared__ unsigned short row_places[TILE + 2];
  const int64 tile = indptr ? report.take_tile() : blockIdx.x, first = tile * TILE + threadIdx.x * STEPS;
  if (threadIdx.x < 2 * WARP) {
    const int side = threadIdx.x / WARP;
    const auto step_of = [&](int64 row) { return row + a.start(row) + b.start(row); };
    const int64 begun = count_below(tile * TILE + (side ? TILE : 1), rows + 1, step_of);
    if (lane_index() == 0) rows_begun[side] = begun;
  }
  __syncthreads();
  const int64 first_row = rows_begun[0] - 1;
  const int own_rows = int(rows_begun[1] - first_row);
  for (int row = threadIdx.x; row <= own_rows; row += BLOCK)
    pairs[row] = {a.start(smaller(first_row + row, rows)), b.start(smaller(first_row + row, rows))};
  __syncthreads();

  const auto step_of = [&](int row) { return first_row + row + pairs[row].in_a + pairs[row].in_b; };
  const int first_started = step_of(0) < tile * TILE;
  int row = -1;  // the last that starts before this thread's steps
  for (int high = own_rows - 1; row < high;) {
    const int middle = (row + high + 1) >> 1;
    if (step_of(middle) < first) row = middle;
    else high = middle - 1;
  }
  Sources<Index> end = pairs[row + 1], at = end;
  Index last_of_a = -1;
  if (row >= 0 && first < steps) {
    const Index a_start = pairs[row].in_a, both = Index(first - first_row - row - 1);  // at.in_a + at.in_b
    at.in_a = larger<Index>(a_start, both - end.in_b);
    for (Index high = smaller<Index>(end.in_a, both - pairs[row].in_b); at.in_a < high;) {
      const Index middle = at.in_a + ((high - at.in_a) >> 1);
      if (a.column(middle) <= b.column(both - 1 - middle)) at.in_a = middle + 1;
      else high = middle;
    }
    at.in_b = both - at.in_a;
    if (at.in_a > a_start) last_of_a = a.column(at.in_a - 1);
  }

  Sources<Index> source[STEPS];
  unsigned gives = 0, starts = 0;  // a bit for each step that gives an entry, or starts a row
  const int own_steps = int(smaller<int64>(steps - first, STEPS));
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    if (step >= own_steps) break;
    const Index of_a = at.in_a < end.in_a ? a.column(at.in_a) : -1, of_b = at.in_b < end.in_b ? b.column(at.in_b) : -1;
    if (of_a < 0 && of_b < 0) {
      starts |= 1 << step, last_of_a = -1, end = pairs[row + 1 + __popc(starts)];
    } else if (Word<Index>(of_a) <= Word<Index>(of_b)) {
      gives |= 1 << step, last_of_a = of_a, source[step] = {at.in_a++, of_a == of_b ? at.in_b : -1};
    } else {
      gives |= (of_b != last_of_a) << step, source[step] = {-1, at.in_b++};
    }
  }
  if (!indptr) return report.add(TOTAL, __popc(gives)), report.close();

  int count, place = block_running_sum(__popc(gives), count) - __popc(gives);
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    if (starts >> step & 1) row_places[++row] = place;
    if (gives >> step & 1) pairs[place++] = source[step];
  }
  const int64 before = report.sum_before(tile, count);

  // The length of a row that started in an earlier tile needs that tile's note of where its last row starts.
  int64 longest = 0;
  if (threadIdx.x == 0 && first_started < own_rows) {
    report.post(report.NOTE, tile, before + row_places[own_rows - 1]);
    if (const int64 ended = first_row + first_started - 1; ended >= 0)
      longest = before + row_places[first_started] -
                report.posted(report.NOTE, (ended + a.start(ended) + b.start(ended)) / TILE);
    if (first_row + own_rows > rows) report.on_host[TOTAL] = before + count;
  }
  for (int row = first_started + threadIdx.x; row < own_rows; row += BLOCK) {
    indptr[first_row + row] = Index(before + row_places[row]);
    if (row > first_started) longest = larger<int64>(longest, row_places[row] - row_places[row - 1]);
  }
  report.keep_greatest(LONGEST, longest);
  report.close();

#pragma unroll 4
  for (int entry = threadIdx.x; entry < count; entry += BLOCK) {
    const auto [in_a, in_b] = pairs[entry];
    indices[before + entry] = load_cached(in_a < 0 ? b.indices + in_b : a.indices + in_a);
    if (sources) {
      sources[before + entry] = pairs[entry];
      continue;
    }
    Value sum{};  // by the same steps as in `sum_values`, and so with the same bits
    if (in_a >= 0) sum = scaled(Complex<double>{terms.alpha, 0}, load_cached(terms.a + in_a), sum);
    if (in_b >= 0) sum = scaled(Complex<double>{terms.beta, 0}, load_cached(terms.b + in_b), sum);
    terms.sums[before + entry] = sum;
  }
}

// With no `sources`, all three have one pattern.
template <class Index, class Value>
__global__ void __launch_bounds__(BLOCK)
sum_values(Pair<Value, Value, Value> operands, const Index* sources, int64 entries) {
  const int64 entry = thread_index();
  if (entry >= entries) return;
  const int64 in_a = sources ? load_streamed(sources + 2 * entry) : entry;
  const int64 in_b = sources ? load_streamed(sources + 2 * entry + 1) : entry;
  const Vectors<Value, Value>& vectors = operands.vectors;
  Value sum{};
  if (in_a >= 0) sum = vectors.times_alpha(vectors.x.at(in_a));
  if (in_b >= 0) sum = scaled(vectors.beta.value(), operands.second.at(in_b), sum);
  *vectors.y_at(entry) = sum;
}
