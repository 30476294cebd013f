// y += alpha * transpose(A) x, straight from A's CSR, with no preparation.
//
// Each block takes an equal share of the entries, and each thread searches for its entries' rows among
// the block's. The products reach y by atomic adds, so the last bits differ from run to run, and a column
// with very many entries is slow. A plan keeps a transposed copy instead.
#include "vectors.cuh"

template <class Index, class Value, class In, class Out>
__global__ void __launch_bounds__(BLOCK)
csr_scatter(Vectors<In, Out> vectors, const Index* indptr, const Index* indices, const Value* values, int64 rows,
            bool conjugate, int span, int64 entries) {
  const int64 first = int64(blockIdx.x) * span, end = smaller(first + span, entries);
  __shared__ Index row_bounds[2];  // the rows of the first and the last entry
  if (threadIdx.x < 2 * WARP) {
    const int side = threadIdx.x / WARP;
    const int64 row = count_below(side ? end : first + 1, rows, [=](int64 probe) { return load_cached(indptr + probe + 1); });
    if (lane_index() == 0) row_bounds[side] = Index(row);
  }
  __syncthreads();

  Index row = row_bounds[0];
  for (int64 at = first + threadIdx.x; at < end; at += BLOCK) {
    const Index column = load_streamed(indices + at);
    const Value value = conjugate_if(conjugate, load_streamed(values + at));
    for (Index high = row_bounds[1]; row < high;) {
      const Index middle = row + (high - row) / 2;
      if (load_cached(indptr + middle + 1) <= at) row = middle + 1;
      else high = middle;
    }
    atomic_add(vectors.y_at(column), vectors.times_alpha(multiply_add(value, vectors.x_at(row), Out{})));
  }
}
