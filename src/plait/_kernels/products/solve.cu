// Solves T y = alpha * x, for a triangle T in CSR with its whole diagonal stored, in one pass with no barriers.
//
// A group of `lanes` threads owns one element of y. y starts as a NaN that no arithmetic gives, and the group polls
// the elements that it depends on until they are numbers. So a value and the news that it is ready are one store.
// The same sweep finds each row's level, the longest chain of rows before it; rows that are taken by level rarely wait.
// Repeated runs agree bit for bit.
#include "sweep.cuh"
#include "vectors.cuh"

template <class Index>
struct FindLevel {
  Index* levels;
  Index level = 0;

  __device__ void begin(Index, int64, Index) {}
  __device__ void load(Index) {}

  __device__ bool take(Index row, int64) {
    const Index other = poll(levels + row);
    level = larger<Index>(level, other + 1);
    return !is_pending(other);
  }

  __device__ void finish(Index row, int64, int lanes, bool writes) {
    const Index highest = -warp_min(-level, lanes);
    if (writes) publish(levels + row, highest);
  }
};

template <class Index, class Value, class In, class Out>
struct Substitute {
  const Vectors<In, Out>& vectors;
  const Value* values;
  bool conjugate;
  Value diagonal{}, value{};
  Out right_side{}, sum{};

  __device__ void begin(Index row, int64 column, Index diagonal_entry) {
    diagonal = conjugate_if(conjugate, values[diagonal_entry]);
    right_side = vectors.times_alpha(vectors.x.at(row, column));
  }

  __device__ void load(Index entry) { value = conjugate_if(conjugate, values[entry]); }

  __device__ bool take(Index row, int64 column) {
    const Out known = poll(vectors.y_at(row, column));
    if (is_pending(known)) return false;
    sum = multiply_add(value, known, sum);
    return true;
  }

  __device__ void finish(Index row, int64 column, int lanes, bool writes) {
    const Out total = group_sum(sum, lanes);
    if (writes) publish(vectors.y_at(row, column), divide(multiply_add(-1, total, right_side), diagonal));
  }
};

// `levels` starts as -1.
template <class Index>
__global__ void __launch_bounds__(BLOCK) find_levels(Sweep<Index> sweep, Index* levels) {
  sweep.run(FindLevel<Index>{levels});
}

template <class Out>
__global__ void __launch_bounds__(BLOCK)
start_solve(Vectors<Out, Out> vectors, int64 rows, int64 width, unsigned* tickets) {
  const int64 element = thread_index();
  if (element == 0) *tickets = 0;
  if (element >= rows * width) return;
  Word<Out> pending;
  memset(&pending, 0xff, sizeof(pending));
  *reinterpret_cast<Word<Out>*>(vectors.y_at(element / width, element % width)) = pending;
}

template <class Index, class Value, class In, class Out>
__global__ void __launch_bounds__(BLOCK)
solve_triangle(Vectors<In, Out> vectors, Sweep<Index> sweep, const Value* values, bool conjugate) {
  sweep.run(Substitute<Index, Value, In, Out>{vectors, values, conjugate});
}
