// Y = alpha * A X + beta * Y for an X of several columns, straight from CSR, with no preparation.
//
// A group of `lanes` threads owns one row of A and a panel of X's columns, RUN neighbouring columns a thread.
// So a row-major X is read in coalesced loads. Rows beyond `longest_row` entries wait until the block's others are
// done, and are then shared by all its groups.
//
// No atomic adds: repeated runs agree bit for bit. With RUN > 1, X must be row-major, with aligned rows and a
// width that RUN divides. Slow where a few neighbouring rows hold much of the matrix.
#include "csr.cuh"
#include "vectors.cuh"

constexpr int IN_FLIGHT = 4;  // entries whose loads start before any is used

template <class T, int RUN>
struct alignas(sizeof(T) * RUN) Run {
  T at[RUN];
};

template <int RUN, class Index, class Value, class In, class Out>
__device__ void add_entries(Out (&sums)[RUN], Operand<In> x, int64 column, Csr<Index> a, const Value* values,
                            bool conjugate, int64 start, int64 end, int step) {
  for (; start < end; start += IN_FLIGHT * step) {
    Value value[IN_FLIGHT];
    Run<In, RUN> run[IN_FLIGHT];
#pragma unroll
    for (int ahead = 0; ahead < IN_FLIGHT; ++ahead) {
      const int64 entry = smaller(start + ahead * step, end - 1);
      value[ahead] = conjugate_if(conjugate, load_cached(values + entry));
      run[ahead] = load_cached(reinterpret_cast<const Run<In, RUN>*>(x.address(a.column(entry), column)));
    }
#pragma unroll
    for (int ahead = 0; ahead < IN_FLIGHT; ++ahead)
      if (start + ahead * step < end)
#pragma unroll
        for (int each = 0; each < RUN; ++each) sums[each] = multiply_add(value[ahead], run[ahead].at[each], sums[each]);
  }
}

template <int RUN, class In, class Out>
__device__ void finish_run(const Vectors<In, Out>& vectors, int64 row, int64 column, const Out (&sums)[RUN]) {
  const Complex<double> alpha = vectors.alpha.value(), beta = vectors.beta.value();
  Out* const target = vectors.y_at(row, column);
  if constexpr (RUN > 1 && sizeof(Out) * RUN <= 16) {
    using Stored = Run<Out, RUN>;
    if (vectors.y_across == sizeof(Out) && reinterpret_cast<uint64>(target) % sizeof(Stored) == 0) {
      const bool reads_y = beta.re != 0 || beta.im != 0;
      Stored run = reads_y ? *reinterpret_cast<Stored*>(target) : Stored{};
#pragma unroll
      for (int each = 0; each < RUN; ++each)
        run.at[each] = scaled(alpha, sums[each], reads_y ? scaled(beta, run.at[each], Out{}) : Out{});
      *reinterpret_cast<Word<Stored>*>(target) = same_bits<Word<Stored>>(run);
      return;
    }
  }
#pragma unroll
  for (int each = 0; each < RUN; ++each) vectors.finish(row, column + each, sums[each]);
}

template <class Index, class Value, class In, class Out, int RUN>
__global__ void __launch_bounds__(BLOCK)
csr_columns(Vectors<In, Out> vectors, Csr<Index> a, const Value* values, int64 rows, bool conjugate, int64 width,
            int lanes, int rows_a_block, unsigned blocks_a_panel, int longest_row, bool has_longer_rows) {
  const int groups = BLOCK / lanes, group = threadIdx.x / lanes;
  const int64 first_row = int64(blockIdx.x % blocks_a_panel) * rows_a_block, own_row = first_row + group;
  const int64 end_row = smaller(first_row + rows_a_block, rows);
  const int64 column = (int64(blockIdx.x / blocks_a_panel) * lanes + threadIdx.x % lanes) * RUN;
  const Index start = own_row < end_row ? a.start(own_row) : 0, end = own_row < end_row ? a.end(own_row) : 0;
  const bool is_long = end - start > longest_row;
  if (own_row < end_row && column < width && !is_long) {
    Out sums[RUN]{};
    add_entries(sums, vectors.x, column, a, values, conjugate, start, end, 1);
    finish_run(vectors, own_row, column, sums);
  }
  if (!has_longer_rows || !__syncthreads_or(is_long)) return;

  __shared__ Out shared_sums[BLOCK][RUN];
  for (int64 row = first_row; row < end_row; ++row) {
    if (a.end(row) - a.start(row) <= longest_row) continue;
    Out sums[RUN]{};
    if (column < width)
      add_entries(sums, vectors.x, column, a, values, conjugate, int64(a.start(row)) + group, a.end(row), groups);
    for (int half = BLOCK / 2; half >= lanes; half /= 2) {
      for (int each = 0; each < RUN; ++each) shared_sums[threadIdx.x][each] = sums[each];
      __syncthreads();
      if (threadIdx.x < half)
        for (int each = 0; each < RUN; ++each) sums[each] = sums[each] + shared_sums[threadIdx.x + half][each];
      __syncthreads();
    }
    if (group == 0 && column < width) finish_run(vectors, row, column, sums);
  }
}
