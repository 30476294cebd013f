// y = alpha * A x + beta * y, straight from CSR, with no preparation.
//
// Rows and entries count alike as work: row r starts at position indptr[r] + r. Each block takes `span`
// positions, searches for the rows that start among them, and owns those rows. So neither long rows nor
// runs of empty ones unbalance it. The block multiplies its entries with coalesced loads into shared
// memory, then groups of lanes sum a row each. A last row that does not fit is summed by the whole block,
// or, beyond `longest_whole_row` entries, in pieces by all the blocks that it crosses.
//
// No atomic adds of values: repeated runs agree bit for bit.
// Needs span <= BLOCK * ITEMS <= longest_whole_row. It moves all of CSR's bytes, so sliced.cu is faster
// where those do not fit the cache.
#include "split_rows.cuh"

// Each block searches before it loads, so many must be resident. On Hopper, 5 is 7% slower.
constexpr int BLOCKS_TO_FIT = 6;

template <class Index, class Value, class In, class Out, int ITEMS>
struct Tile {
  const Vectors<In, Out>& vectors;
  const Index* indptr;
  const Index* indices;
  const Value* values;
  bool conjugate;

  // Thread t gets the products of entries first + t, first + t + BLOCK, ... Past `count`, which must be
  // positive, it gets the last one again: that is cheaper than a branch.
  __device__ void multiply(int64 first, int count, Out (&products)[ITEMS]) const {
    const Index* tile_indices = indices + first;
    const Value* tile_values = values + first;
    keep_in_register(tile_indices);
    keep_in_register(tile_values);
    Index column[ITEMS];
    Value value[ITEMS];
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
      const unsigned at = smaller<int>(item * BLOCK + threadIdx.x, count - 1);
      column[item] = load_streamed(tile_indices + at);
      value[item] = load_streamed(tile_values + at);
    }
#pragma unroll
    for (int item = 0; item < ITEMS; ++item)
      products[item] = multiply_add(conjugate_if(conjugate, value[item]), vectors.x.at(column[item]), Out{});
  }

  // The sum of entries start .. end, by the whole block. Warp 0 gets it.
  __device__ Out block_sum(int64 start, int64 end) const {
    __shared__ Out warp_sums[BLOCK / WARP];
    Out sum{}, products[ITEMS];
    for (int64 first = start; first < end; first += BLOCK * ITEMS) {
      const int count = int(smaller<int64>(end - first, BLOCK * ITEMS));
      multiply(first, count, products);
#pragma unroll
      for (int item = 0; item < ITEMS; ++item) sum = item * BLOCK + int(threadIdx.x) < count ? sum + products[item] : sum;
    }
    sum = group_sum(sum);
    __syncthreads();
    if (lane_index() == 0) warp_sums[threadIdx.x / WARP] = sum;
    __syncthreads();
    return group_sum(threadIdx.x < BLOCK / WARP ? warp_sums[threadIdx.x] : Out{});
  }

  // This block's piece of a split row.
  __device__ void sum_piece(int64 row, int span, Out* piece_sums, int* arrived) const {
    const int64 start = indptr[row], end = indptr[row + 1], tile = blockIdx.x;
    const int64 first_tile = (start + row) / span, last_tile = (end + row) / span;
    if (tile > last_tile) return;
    const Out sum = block_sum(larger(start, tile * span - row), smaller(end, (tile + 1) * span - row));
    // At most one split row starts in a tile, so the slots from 2 * first_tile are this row's alone.
    if (threadIdx.x < WARP)
      finish_piece(vectors, row, sum, int(tile - first_tile), int(last_tile - first_tile + 1),
                   piece_sums + 2 * first_tile, arrived + first_tile);
  }

  // `rows` whole rows, whose `count` entries from `first` fit in shared memory.
  __device__ void sum_rows(Index first_row, int rows, Index first, int count) const {
    __shared__ Out staged[BLOCK * ITEMS];
    if (count > 0) {
      Out products[ITEMS];
      multiply(first, count, products);
#pragma unroll
      for (int item = 0; item < ITEMS; ++item) staged[item * BLOCK + threadIdx.x] = products[item];
    }
    __syncthreads();

    int shift = 0;
    while (shift < 5 && (rows << (shift + 1)) <= BLOCK) ++shift;
    const int lanes = 1 << shift, member = threadIdx.x & (lanes - 1);
    for (int batch = 0; batch < rows; batch += BLOCK >> shift) {
      const int row = batch + (threadIdx.x >> shift);
      const int start = row < rows ? int(load_cached(indptr + first_row + row) - first) : 0;
      const int end = row < rows ? int(load_cached(indptr + first_row + row + 1) - first) : 0;
      const bool outsize = end - start > WARP * lanes;
      Out sum = group_sum(strided_sum(staged, start + member, outsize ? start : end, lanes), lanes);
      // A long row among short ones would hold up its group, so the whole warp takes it.
      for (unsigned left = __ballot_sync(ALL_LANES, outsize && member == 0); left; left &= left - 1) {
        const int owner = __ffs(left) - 1;
        const int from = __shfl_sync(ALL_LANES, start, owner), to = __shfl_sync(ALL_LANES, end, owner);
        const Out whole = group_sum(strided_sum(staged, from + lane_index(), to, WARP));
        if (lane_index() == owner) sum = whole;
      }
      if (row < rows && member == 0) vectors.finish_row(first_row + row, sum);
    }
  }

  __device__ static Out strided_sum(const Out* terms, int start, int end, int stride) {
    Out sum{};
    for (int at = start; at < end; at += stride) sum = sum + terms[at];
    return sum;
  }
};

template <class Index, class Value, class In, class Out, int ITEMS>
__global__ void __launch_bounds__(BLOCK, BLOCKS_TO_FIT)
csr_tiles(Vectors<In, Out> vectors, const Index* indptr, const Index* indices, const Value* values, int64 rows,
          bool conjugate, int span, int longest_whole_row, Out* piece_sums, int* arrived) {
  __shared__ Index row_bounds[2], entry_bounds[2];
  if (threadIdx.x < 2 * WARP) {
    const int side = threadIdx.x / WARP;
    const int64 row = count_below((int64(blockIdx.x) + side) * span, rows,
                                  [=](int64 probe) { return load_cached(indptr + probe) + probe; });
    if (lane_index() == 0) {
      row_bounds[side] = Index(row);
      entry_bounds[side] = load_cached(indptr + row);
    }
  }
  __syncthreads();
  const Index first_row = row_bounds[0], end_row = row_bounds[1], first = entry_bounds[0], end = entry_bounds[1];
  const Tile<Index, Value, In, Out, ITEMS> tile{vectors, indptr, indices, values, conjugate};

  if (piece_sums && first_row > 0 && first - indptr[first_row - 1] > longest_whole_row)
    tile.sum_piece(first_row - 1, span, piece_sums, arrived);
  if (first_row == end_row) return;

  const bool last_row_spills = end - first > BLOCK * ITEMS;
  const Index staged_end = last_row_spills ? indptr[end_row - 1] : end;
  tile.sum_rows(first_row, int(end_row - first_row) - last_row_spills, first, int(staged_end - first));
  if (!last_row_spills) return;

  if (end - staged_end > longest_whole_row) return tile.sum_piece(end_row - 1, span, piece_sums, arrived);
  const Out sum = tile.block_sum(staged_end, end);
  if (threadIdx.x == 0) vectors.finish_row(end_row - 1, sum);
}
