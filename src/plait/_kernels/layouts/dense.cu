// The kernels around a product of cuBLAS with a dense copy of the matrix.
//
// That product also multiplies by the zeros that the matrix does not store, so a NaN or an infinity in X spoils a whole
// column of it. What is not finite is summed anew from CSR, a thread an element: slowly, but with no wait on the host.
#include "csr.cuh"
#include "runs.cuh"

// The fields are those of dense.py.
template <class Index, class Value>
struct Matrix {
  Csr<Index> csr;
  const Value* values;
  int64 conjugate, rows;

  __device__ Value value(Index entry) const { return conjugate_if(conjugate, load_cached(values + entry)); }

  template <class Total, class In>
  __device__ Total times(const Operand<In>& x, int64 row, int64 column) const {
    const Index end = csr.end(row);
    Total sum{};
#pragma unroll 4
    for (Index entry = csr.start(row); entry < end; ++entry)
      sum = multiply_add(value(entry), x.at(csr.column(entry), column), sum);
    return sum;
  }
};

template <class T>
__device__ bool is_finite(T number) {
  if constexpr (is_complex<T>) return is_finite(number.re) && is_finite(number.im);
  else return number - number == 0;
}

// One warp a row. The other elements of `dense` are zero, and stay so.
template <class Index, class Value, class Out>
__global__ void __launch_bounds__(BLOCK) fill_dense(Matrix<Index, Value> a, int64 leading, Out* dense) {
  const int64 row = warp_index();
  if (row >= a.rows) return;
  const Index end = a.csr.end(row);
#pragma unroll 4
  for (Index entry = a.csr.start(row) + lane_index(); entry < end; entry += WARP)
    dense[row * leading + a.csr.column(entry)] = widened<Out>(a.value(entry));
}

// Y holds alpha times the dense product. A thread takes `span` rows of one column, and the first tells of them all.
template <class Index, class Value, class T>
__global__ void __launch_bounds__(BLOCK)
mend_dense(Vectors<T, T> vectors, Matrix<Index, Value> a, int64 width, int64 span) {
  const int64 nth = quotient(thread_index(), width), column = thread_index() - nth * width, first = nth * span;
  if (first >= a.rows || is_finite(Sum<T>(*vectors.y_at(first, column)))) return;
  for (int64 row = first; row < smaller(first + span, a.rows); ++row)
    vectors.finish(row, column, a.template times<Sum<T>>(vectors.x, row, column));
}

// `sums` holds the dense product, in rows of `runs` runs. One thread a run.
template <class Index, class Value, class In, class Out, class Stored>
__global__ void __launch_bounds__(BLOCK)
finish_dense(Vectors<In, Out> vectors, Matrix<Index, Value> a, int64 width, int64 runs, const Stored* sums) {
  constexpr int RUN = 16 / sizeof(Out);
  const int64 at = thread_index();
  if (at >= a.rows * runs) return;
  const Run<Stored, RUN> stored = load_items<RUN, false>(sums + at * RUN);
  const int64 row = quotient(at, runs), column = (at - row * runs) * RUN;
  const Finisher<Out> finish(vectors);
  Run<Sum<Out>, RUN> run;
  bool is_sound = true;
#pragma unroll
  for (int each = 0; each < RUN; ++each) is_sound &= is_finite(run.at[each] = stored.at[each]);
  if (is_sound) return finish.up_to(width, vectors, row, column, run);
#pragma unroll 1
  for (int each = 0; each < smaller(width - column, int64(RUN)); ++each) {
    Sum<Out> sum = sums[at * RUN + each];
    if (!is_finite(sum)) sum = a.template times<Sum<Out>>(vectors.x, row, column + each);
    vectors.finish(row, column + each, sum);
  }
}
