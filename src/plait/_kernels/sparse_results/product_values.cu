// The values of C = alpha * A B + beta * C, on the pattern of A B.
//
// One warp owns `span` consecutive entries of C, whatever rows they are in, and sums them in shared memory. It takes
// the entries of those rows of A 32 at a time. Each names a row of B, which is cut to the warp's columns. The
// products of all 32 are then dealt to the lanes in order, so short and long rows of B fill the warp alike.
//
// Products for one entry of C take turns in the order of A's columns: repeated runs agree bit for bit.
// Slow when a few entries of C have most of the products.
#include "csr.cuh"
#include "dealing.cuh"
#include "vectors.cuh"

constexpr int SPAN_BITS = 8;

// How many of the `active` lanes before this one have the same slot.
__device__ inline int turn_for(int slot, bool active) {
  unsigned peers = __ballot_sync(ALL_LANES, active) & ((1u << lane_index()) - 1);
#pragma unroll
  for (int bit = 0; bit < SPAN_BITS; ++bit) {
    const bool is_set = slot >> bit & 1;
    const unsigned set = __ballot_sync(ALL_LANES, is_set);
    peers &= is_set ? set : ~set;
  }
  return __popc(peers);
}

template <class Index, class OutIndex, class Value, int LONGEST_SPAN>
__global__ void __launch_bounds__(BLOCK)
product_values(Pair<Value, Value, Value> operands, Csr<Index> a, Csr<Index> b, Csr<OutIndex> c, int64 rows,
               int64 entries, int span) {
  static_assert(LONGEST_SPAN <= 1 << SPAN_BITS);
  __shared__ Value all_sums[BLOCK / WARP][LONGEST_SPAN];
  __shared__ Index all_columns[BLOCK / WARP][LONGEST_SPAN];
  Value* const sums = all_sums[threadIdx.x / WARP];
  Index* const columns = all_columns[threadIdx.x / WARP];
  const int64 first = int64(warp_index()) * span;
  if (first >= entries) return;
  const int count = int(smaller<int64>(span, entries - first));
  for (int slot = lane_index(); slot < count; slot += WARP)
    sums[slot] = Value{}, columns[slot] = Index(c.column(first + slot));
  Index row = Index(c.row_of(first, rows));
  const Index last_row = Index(c.row_of(first + count - 1, rows));
  __syncwarp();

  for (int64 batch = a.start(row), a_end = a.end(last_row); batch < a_end; batch += WARP) {
    const int64 entry = batch + lane_index();
    Index start = 0, end = 0;
    int slots = 0;  // where the row starts and ends among the warp's, in 16 bits each
    Value factor{};
    if (entry < a_end) {
      factor = operands.vectors.x.at(entry);
      start = b.start(a.column(entry)), end = b.end(a.column(entry));
      row = a.row_among(entry, row, last_row);
      const int64 low = c.start(row) - first, high = c.end(row) - first;
      if (low < 0) start = lower_bound(b.indices, start, end, columns[0]);
      if (high > count) end = lower_bound(b.indices, start, end, columns[count - 1] + 1);
      slots = int(larger<int64>(low, 0)) | int(smaller<int64>(high, count)) << 16;
    }
    const int products_so_far = warp_running_sum(int(end - start));
    const int products = __shfl_sync(ALL_LANES, products_so_far, WARP - 1);

    for (int dealt = 0; dealt < products; dealt += WARP) {
      const int product = dealt + lane_index(), owner = owner_of(product, products_so_far);
      const bool active = product < products;
      const Index at = __shfl_sync(ALL_LANES, Index(end - products_so_far), owner) + product;
      const int range = __shfl_sync(ALL_LANES, slots, owner);
      const Value left = from_lane(factor, owner), right = active ? operands.second.at(at) : Value{};
      const int slot = active ? lower_bound(columns, range & 0xffff, (range >> 16) - 1, b.column(at)) : 0;
      const int turn = turn_for(slot, active);
      for (int now = 0; __ballot_sync(ALL_LANES, active && turn >= now); ++now) {
        if (active && turn == now) sums[slot] = multiply_add(left, right, sums[slot]);
        __syncwarp();
      }
    }
  }
  for (int slot = lane_index(); slot < count; slot += WARP) operands.vectors.finish_row(first + slot, sums[slot]);
}
