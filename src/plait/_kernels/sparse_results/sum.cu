// C = alpha * A + beta * B.
//
// The pattern comes from one merge. Its steps are each row's start, and then that row's entries of A and B by column,
// A's first where they tie. Each thread searches for its first step and takes a few, so neither long rows nor empty
// ones unbalance it. An entry's place in C is the number of earlier steps that gave one.
#include "csr.cuh"
#include "report.cuh"
#include "vectors.cuh"

constexpr int STEPS = 4, TILE = STEPS * BLOCK;  // as in patterns.py

// An entry's place in A and in B, or -1.
template <class Index>
struct alignas(2 * sizeof(Index)) Sources {
  Index in_a, in_b;
};

// Without `indices`, it writes only `indptr`.
template <class Index>
__global__ void __launch_bounds__(BLOCK)
sum_pattern(Csr<Index> a, Csr<Index> b, int64 rows, int64 steps, Index* indptr, Index* indices, Sources<Index>* sources,
            Report report) {
  __shared__ int64 rows_begun[2];
  __shared__ Index a_starts[TILE + 2], b_starts[TILE + 2];
  const int64 tile = report.take_tile(), first = tile * TILE + threadIdx.x * STEPS;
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
    a_starts[row] = a.start(smaller(first_row + row, rows)), b_starts[row] = b.start(smaller(first_row + row, rows));
  __syncthreads();

  const auto step_of = [&](int row) { return first_row + row + a_starts[row] + b_starts[row]; };
  int row = -1;  // the last that starts before this thread's steps
  for (int high = own_rows - 1; row < high;) {
    const int middle = (row + high + 1) / 2;
    if (step_of(middle) < first) row = middle;
    else high = middle - 1;
  }
  Index a_end = a_starts[row + 1], b_end = b_starts[row + 1], in_a = a_end, in_b = b_end, last_of_a = -1;
  if (row >= 0 && first < steps) {
    const Index a_start = a_starts[row], both = Index(first - first_row - row - 1);  // in_a + in_b
    in_a = larger<Index>(a_start, both - b_end);
    for (Index high = smaller<Index>(a_end, both - b_starts[row]); in_a < high;) {
      const Index middle = in_a + (high - in_a) / 2;
      if (a.column(middle) <= b.column(both - 1 - middle)) in_a = middle + 1;
      else high = middle;
    }
    in_b = both - in_a;
    if (in_a > a_start) last_of_a = a.column(in_a - 1);
  }

  Index column[STEPS];  // or -1, for a step that gives no entry
  Sources<Index> source[STEPS];
  int started[STEPS], own = 0, of_tile;
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    column[step] = started[step] = -1;
    if (first + step >= steps) continue;
    const Index of_a = in_a < a_end ? a.column(in_a) : -1, of_b = in_b < b_end ? b.column(in_b) : -1;
    if (of_a < 0 && of_b < 0) {
      started[step] = ++row, last_of_a = -1;
      a_end = a_starts[row + 1], b_end = b_starts[row + 1];
    } else if (Word<Index>(of_a) <= Word<Index>(of_b)) {
      column[step] = last_of_a = of_a, source[step] = {in_a++, of_a == of_b ? in_b : -1};
    } else {
      column[step] = of_b == last_of_a ? -1 : of_b, source[step] = {-1, in_b++};
    }
    own += column[step] >= 0;
  }
  int64 place = block_running_sum(own, of_tile) - own;
  place += report.sum_before(tile, of_tile);
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    if (started[step] >= 0) indptr[first_row + started[step]] = Index(place);
    if (column[step] < 0) continue;
    if (indices) indices[place] = column[step], sources[place] = source[step];
    ++place;
  }
  report.close();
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
