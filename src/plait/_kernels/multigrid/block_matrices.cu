// The values of block matrices whose patterns are known. Each finds its terms by searching, and so needs no table.
#include "nodes.cuh"

// Spreads a plain matrix's values over its square blocks, which start as zeros. A group owns a plain row.
template <class Index, class T>
__global__ void __launch_bounds__(BLOCK) fill_blocks(Csr<Index> plain, const T* values, Blocks<Index, T> a, int lanes) {
  const Group group(a.nodes * a.height, lanes);
  if (!group.has_row) return;
  const Entries own(plain, group.row), blocks(a.csr, group.row / a.height);
  T* const out = a.row(blocks.start, blocks.end, group.row % a.height);
  for (int64 entry = own.start + group.member; entry < own.end; entry += lanes) {
    const int64 column = plain.column(entry), node = quotient(column, a.width);
    out[(lower_bound(a.csr.indices, blocks.start, blocks.end, node) - node) * a.width + column] = values[entry];
  }
}

// The diagonal, and the sum of each plain row's magnitudes.
template <class Index, class T>
__global__ void __launch_bounds__(BLOCK) size_rows(Blocks<Index, T> a, int lanes, T* diagonal, Real<T>* sums) {
  const Group group(a.nodes * a.height, lanes);
  const int64 node = quotient(group.row, a.height), part = group.row - node * a.height;
  const Entries entries(a.csr, node, group.has_row);
  const T* const values = a.row(entries.start, entries.end, part);
  double sum = 0;
#pragma unroll 4
  for (int64 at = entries.start * a.width + group.member; at < entries.end * a.width; at += lanes)
    sum += size_of(load_cached(values + at));
  sum = group_sum(sum, lanes);
  if (!group.leads) return;
  const int64 entry = lower_bound(a.csr.indices, entries.start, entries.end, node);
  diagonal[group.row] = entry < entries.end && a.csr.column(entry) == node ? values[entry * a.width + part] : T{};
  sums[group.row] = Real<T>(sum);
}

// A group owns a plain row of the adjoint.
template <class Index, class T>
__global__ void __launch_bounds__(BLOCK) fill_adjoint(Blocks<Index, T> a, Blocks<Index, T> adjoint, int lanes) {
  const Group group(adjoint.nodes * adjoint.height, lanes);
  const int64 node = quotient(group.row, adjoint.height), part = group.row - node * adjoint.height;
  const Entries own(adjoint.csr, node, group.has_row);
  T* const out = adjoint.row(own.start, own.end, part);
  for (int64 entry = own.start + group.member; entry < own.end; entry += lanes) {
    const Entries other(a.csr, adjoint.csr.column(entry));
    const int64 at = lower_bound(a.csr.indices, other.start, other.end - 1, node) * a.width + part;
    for (int each = 0; each < a.height; ++each)
      out[entry * a.height + each] = conjugate(load_cached(a.row(other.start, other.end, each) + at));
  }
}

// C = A B, where A's blocks are HEIGHT x INNER. A thread owns a column of one of C's blocks.
template <class Index, class T, int HEIGHT, int INNER>
__global__ void __launch_bounds__(BLOCK)
multiply_blocks(Blocks<Index, T> a, Blocks<Index, T> b, Blocks<Index, T> c, int64 entries) {
  const int64 entry = quotient(thread_index(), c.width), part = thread_index() - entry * c.width;
  if (entry >= entries) return;
  const Index node = c.csr.row_among(entry, 0, Index(c.nodes - 1)), column = c.csr.column(entry);
  const Entries own(a.csr, node), result(c.csr, node);
  T sums[HEIGHT] = {};
  for (int64 left = own.start; left < own.end; ++left) {
    const Index start = b.csr.start(a.csr.column(left)), end = b.csr.end(a.csr.column(left));
    const Index right = lower_bound(b.csr.indices, start, end, column);
    if (right == end || b.csr.column(right) != column) continue;
#pragma unroll
    for (int inner = 0; inner < INNER; ++inner) {
      const T factor = load_cached(b.row(start, end, inner) + right * b.width + part);
#pragma unroll
      for (int each = 0; each < HEIGHT; ++each)
        sums[each] = multiply_add(load_cached(a.row(own.start, own.end, each) + left * INNER + inner), factor, sums[each]);
    }
  }
#pragma unroll
  for (int each = 0; each < HEIGHT; ++each) c.row(result.start, result.end, each)[thread_index()] = sums[each];
}
