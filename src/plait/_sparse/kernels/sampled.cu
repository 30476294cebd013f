// values = alpha * (U transpose(W) at the entries of a pattern) + beta * values.
//
// Each block takes an equal share of the entries. A group of `lanes` threads owns one entry at a time, and strides
// through a row of U and one of W, which coalesces when both are row-major. Repeated runs agree bit for bit.
#include "csr.cuh"
#include "vectors.cuh"

template <class Index, class First, class Second, class Out>
__global__ void __launch_bounds__(BLOCK)
sampled_product(Pair<First, Second, Out> operands, Csr<Index> pattern, int64 rows, int64 entries, int span, int64 depth,
                int lanes) {
  const Share<Index> share(pattern, rows, entries, span);
  Index row = share.first_row;
  for (int64 batch = share.first; batch < share.end; batch += BLOCK / lanes) {
    const int64 entry = batch + threadIdx.x / lanes;
    Out sum{};
    if (entry < share.end) {
      const Index column = pattern.column(entry);
      row = pattern.row_among(entry, row, share.last_row);
#pragma unroll 4
      for (int64 at = threadIdx.x % lanes; at < depth; at += lanes)
        sum = multiply_add(operands.vectors.x.at(row, at), operands.second.at(column, at), sum);
    }
    sum = group_sum(sum, lanes);
    if (entry < share.end && threadIdx.x % lanes == 0) operands.vectors.finish_row(entry, sum);
  }
}
