// The sum, the maximum, the minimum or the count of nonzeros of each row, in a fixed order.
//
// A group of `lanes` threads takes a row, and leaves one that is too long for it to the whole block.
// Slow when a few rows hold millions of entries each.
#include "vectors.cuh"

enum Reduction { SUM, MAX, MIN, COUNT };  // as in routines.py

constexpr int LOADS = 4, MOST_A_LANE = 64;

template <class T>
__device__ bool is_nan(T number) {
  if constexpr (is_complex<T>) return number.re != number.re || number.im != number.im;
  else return number != number;
}

// Complex numbers go by their real parts and then by their imaginary ones, as in NumPy.
template <class T>
__device__ bool is_less(T a, T b) {
  if constexpr (is_complex<T>) return a.re < b.re || (a.re == b.re && a.im < b.im);
  else return a < b;
}

template <int KIND, class T>
__device__ T combined(T a, T b) {
  if constexpr (KIND == SUM || KIND == COUNT) return a + b;
  else return !is_nan(a) && (is_nan(b) || (KIND == MAX ? is_less(a, b) : is_less(b, a))) ? b : a;
}

template <class Out, int KIND, class Value>
__device__ Out term_of(Value value) {
  if constexpr (KIND != COUNT) return Sum<Value>(value);
  else if constexpr (is_complex<Value>) return value.re != 0 || value.im != 0;
  else return Sum<Value>(value) != 0;
}

// Each of the warp's groups gets its row's result, or with more lanes than a warp has, each warp its part.
template <class Out, int KIND, class Value>
__device__ Out reduce_row(const Value* values, int64 start, int64 end, int64 width, int lanes) {
  const bool has_zero = KIND == SUM || KIND == COUNT || end - start < width || start == end;
  const Out neutral = has_zero ? Out{} : term_of<Out, KIND>(load_cached(values + start));
  Out result = neutral;
  for (int64 at = start + (threadIdx.x & (lanes - 1)); at < end; at += LOADS * lanes) {
    Value loaded[LOADS];
#pragma unroll
    for (int each = 0; each < LOADS; ++each)
      loaded[each] = load_cached_if(at + each * lanes < end, values + at + each * lanes);
#pragma unroll
    for (int each = 0; each < LOADS; ++each)
      if (at + each * lanes < end) result = combined<KIND>(result, term_of<Out, KIND>(loaded[each]));
  }
  for (int distance = smaller(lanes, WARP) / 2; distance; distance /= 2)
    result = combined<KIND>(result, from_lane_at_xor(result, distance));
  return result;
}

// A row that is shorter than `width` has a zero. Without `indptr`, each `length` of the entries are a row.
template <class Index, class Value, class Out, int KIND>
__global__ void __launch_bounds__(BLOCK)
reduce_rows(const Index* indptr, const Value* values, Out* results, int64 rows, int64 entries, int64 length,
            int64 width, int lanes) {
  const auto start_of = [&](int64 row) {
    return indptr ? int64(load_cached(indptr + row)) : smaller(row * length, entries);
  };
  const auto is_long = [&](int64 start, int64 end) { return lanes == BLOCK || end - start > MOST_A_LANE * lanes; };
  const int64 first_row = int64(blockIdx.x) * (BLOCK / lanes), end_row = smaller(first_row + BLOCK / lanes, rows);

  const int64 own = first_row + threadIdx.x / lanes;
  const int64 start = start_of(smaller(own, rows)), end = start_of(smaller(own + 1, rows));
  const bool is_left = is_long(start, end);
  const Out result = reduce_row<Out, KIND>(values, start, is_left ? start : end, width, lanes);
  if (own < rows && !is_left && !(threadIdx.x & (lanes - 1))) results[own] = result;
  if (!__syncthreads_or(is_left)) return;

  for (int64 row = first_row; row < end_row; ++row) {
    if (!is_long(start_of(row), start_of(row + 1))) continue;
    const Out* parts = from_each_warp(reduce_row<Out, KIND>(values, start_of(row), start_of(row + 1), width, BLOCK));
    if (threadIdx.x) continue;
    Out whole = parts[0];
    for (int warp = 1; warp < BLOCK / WARP; ++warp) whole = combined<KIND>(whole, parts[warp]);
    results[row] = whole;
  }
}
