// Adds a matrix's entries to a dense array. Each block takes an equal share of them.
#include "picks.cuh"
#include "vectors.cuh"

template <class Index, class Value>
__global__ void __launch_bounds__(BLOCK)
add_to_dense(Csr<Index> a, const Value* values, Value* dense, int64 rows, int64 columns, int64 entries, int span) {
  const Share<Index> share(a, rows, entries, span);
  for (int64 entry = share.first + threadIdx.x; entry < share.end; entry += BLOCK) {
    Value& element = dense[a.row_among(entry, share.first_row, share.last_row) * columns + a.column(entry)];
    element = Value(Sum<Value>(element) + Sum<Value>(values[entry]));
  }
}

// It adds atomically, so the last bits may differ between runs. Transposing first would take several times as long.
template <class Index, class Value>
__global__ void __launch_bounds__(BLOCK)
add_to_columns(const Index* indices, const Value* values, Sum<Value>* sums, int64 entries, int span) {
  const int64 first = int64(blockIdx.x) * span + threadIdx.x, end = smaller(int64(blockIdx.x + 1) * span, entries);
  Index columns[ITEMS];
  Value terms[ITEMS];
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    const int64 entry = first + item * BLOCK;
    columns[item] = load_cached_if(entry < end, indices + entry);
    terms[item] = load_cached_if(entry < end, values + entry);
  }
#pragma unroll
  for (int item = 0; item < ITEMS; ++item)
    if (first + item * BLOCK < end) atomic_add_to_global(sums + columns[item], Sum<Value>(terms[item]));
}
