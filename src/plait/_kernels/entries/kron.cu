// The Kronecker product. Where each of its rows starts follows from the operands', so it needs no running sum.
#include "csr.cuh"
#include "vectors.cuh"

// One thread a row, and one for the end.
template <class Index>
__global__ void __launch_bounds__(BLOCK)
kron_rows(Csr<Index> a, Csr<Index> b, int64 b_rows, int64 b_entries, int64 rows, Index* indptr) {
  const int64 row = thread_index();
  if (row > rows) return;
  const int64 i = row ? quotient(row, b_rows) : 0, k = row - i * b_rows;
  indptr[row] = Index(a.start(i) * b_entries + (k ? int64(a.end(i) - a.start(i)) * b.start(k) : 0));
}

// Each block makes an equal share of the entries.
template <class Index, class Value>
__global__ void __launch_bounds__(BLOCK)
kron_entries(Csr<Index> a, const Value* a_values, Csr<Index> b, const Value* b_values, int64 b_rows, int64 b_columns,
             const Index* indptr, Index* indices, Value* values, int64 rows, int64 entries, int span) {
  const Csr<Index> result{indptr, nullptr};
  const Share<Index> share(result, rows, entries, span);
  for (int64 entry = share.first + threadIdx.x; entry < share.end; entry += BLOCK) {
    const Index row = result.row_among(entry, share.first_row, share.last_row);
    const Index along = Index(entry) - result.start(row);
    const Index i = Index(quotient(row, b_rows)), k = row - i * Index(b_rows), length = b.end(k) - b.start(k);
    const Index steps = Index(quotient(along, length));
    const Index in_a = a.start(i) + steps, in_b = b.start(k) + along - steps * length;
    indices[entry] = a.column(in_a) * Index(b_columns) + b.column(in_b);
    values[entry] = Value(multiply_add(load_cached(a_values + in_a), load_cached(b_values + in_b), Sum<Value>{}));
  }
}
