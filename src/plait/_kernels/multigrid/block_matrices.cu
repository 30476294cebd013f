// Work on block matrices whose patterns are known. Each kernel finds its terms by searching, and so needs no table.
#include "nodes.cuh"
#include "report.cuh"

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

// The fields are those of shared/multigrid.py.
template <class T>
struct Diagonal {
  T* inverse;
  Real<T> *sizes, *sums, *scales;
};

// It reports the bits of three doubles: Gershgorin's bound as LONGEST, and of the coupled rows the greatest diagonal
// entry as TOTAL, and the greatest inverse as IN_LONG_ROWS. A row that is near single precision's limits is INVALID.
template <class Index, class T>
__global__ void __launch_bounds__(BLOCK)
size_rows(Blocks<Index, T> a, int lanes, const Real<T>* noise, Diagonal<T> found, Report report) {
  double bound = 0, greatest = 0, of_inverses = 0;
  bool is_extreme = false;
  for (int64 first = 0; first < a.nodes * a.height; first += int64(gridDim.x) * BLOCK / lanes) {
    const Group group(a.nodes * a.height - first, lanes);
    const int64 row = first + group.row, node = quotient(row, a.height), part = row - node * a.height;
    const Entries entries(a.csr, node, group.has_row);
    const T* const values = a.row(entries.start, entries.end, part);
    double sum = 0;
#pragma unroll 4
    for (int64 at = entries.start * a.width + group.member; at < entries.end * a.width; at += lanes)
      sum += size_of(load_cached(values + at));
    sum = group_sum(sum, lanes);
    if (!group.leads) continue;
    const int64 entry = lower_bound(a.csr.indices, entries.start, entries.end, node);
    const T diagonal = entry < entries.end && a.csr.column(entry) == node ? values[entry * a.width + part] : T{};
    const bool is_void = noise ? size_of(diagonal) <= noise[row] : sum == 0;
    const T inverse = is_void ? T{} : divide(convert<T>(1), diagonal);
    const double own = sum * size_of(inverse);
    found.inverse[row] = inverse, found.sizes[row] = Real<T>(size_of(diagonal)), found.sums[row] = Real<T>(sum);
    found.scales[row] = own > COUPLED ? Real<T>(sqrt(size_of(inverse))) : 0;
    bound = larger(bound, own == own ? own : same_bits<double>(0x7ffull << 52));  // a NaN counts as infinite
    if (own > COUPLED)
      greatest = larger(greatest, size_of(diagonal)), of_inverses = larger(of_inverses, size_of(inverse));
    is_extreme |= sum > 1e30 || size_of(inverse) > 1e25;
  }
  report.flag(INVALID, is_extreme);
  report.keep_greatest(LONGEST, same_bits<int64>(bound));
  report.keep_greatest(TOTAL, same_bits<int64>(greatest));
  report.keep_greatest(IN_LONG_ROWS, same_bits<int64>(of_inverses));
  report.close();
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

// C = A B, where A's blocks are HEIGHT x INNER. A thread owns COLUMNS columns of one of C's blocks.
template <class Index, class T, int HEIGHT, int INNER, int COLUMNS>
__global__ void __launch_bounds__(BLOCK)
multiply_blocks(Blocks<Index, T> a, Blocks<Index, T> b, Blocks<Index, T> c, int64 entries) {
  const int64 first = thread_index() * COLUMNS, entry = quotient(first, c.width), part = first - entry * c.width;
  if (entry >= entries) return;
  const Index node = c.csr.row_among(entry, 0, Index(c.nodes - 1)), column = c.csr.column(entry);
  const Entries own(a.csr, node), result(c.csr, node);
  T sums[HEIGHT][COLUMNS] = {};
  for (int64 left = own.start; left < own.end; ++left) {
    const Index start = b.csr.start(a.csr.column(left)), end = b.csr.end(a.csr.column(left));
    const Index right = lower_bound(b.csr.indices, start, end, column);
    if (right == end || b.csr.column(right) != column) continue;
#pragma unroll
    for (int inner = 0; inner < INNER; ++inner) {
      const T* const factors = b.row(start, end, inner) + right * b.width + part;
#pragma unroll
      for (int down = 0; down < HEIGHT; ++down) {
        const T factor = load_cached(a.row(own.start, own.end, down) + left * INNER + inner);
#pragma unroll
        for (int across = 0; across < COLUMNS; ++across)
          sums[down][across] = multiply_add(factor, load_cached(factors + across), sums[down][across]);
      }
    }
  }
#pragma unroll
  for (int down = 0; down < HEIGHT; ++down)
#pragma unroll
    for (int across = 0; across < COLUMNS; ++across)
      c.row(result.start, result.end, down)[first + across] = sums[down][across];
}
