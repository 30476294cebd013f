// The values of C = alpha * A B + beta * C, on the pattern of A B, where all three have short rows of like lengths.
//
// A group of `lanes` threads owns a row of C, and sums it in shared memory. It takes the entries of A's row in turn,
// and its lanes share the row of B that each names. Those products all have different columns, so none waits for
// another, which saves most of product_values.cu's instructions. The order of the sums, and so each bit, is the same.
//
// Shared memory holds `room` entries for each group. Slow when some rows have far more products than the others.
#include "csr.cuh"
#include "vectors.cuh"

constexpr int AHEAD = 4;  // rows of B whose first entries are loaded, and searched for, together

template <int COUNT, class Index>
__device__ void find_slots(const Index* columns, int length, const Index* wanted, int* slots) {
#pragma unroll
  for (int each = 0; each < COUNT; ++each) slots[each] = 0;
  for (; length > 1; length -= length / 2)
#pragma unroll
    for (int each = 0; each < COUNT; ++each)
      if (columns[slots[each] + length / 2] <= wanted[each]) slots[each] += length / 2;
}

// `lanes` is at least AHEAD.
template <class Index, class OutIndex, class Value>
__global__ void __launch_bounds__(BLOCK)
product_rows(Pair<Value, Value, Value> operands, Csr<Index> a, Csr<Index> b, Csr<OutIndex> c, int64 rows, int lanes,
             int room) {
  const int shift = __ffs(lanes) - 1, groups = BLOCK >> shift, group = threadIdx.x >> shift;
  const int member = threadIdx.x & (lanes - 1);
  Value* const all_sums = reinterpret_cast<Value*>(launch_shared_memory());
  Value* const sums = all_sums + group * room;
  Index* const columns = reinterpret_cast<Index*>(all_sums + groups * room) + group * room;
  const int64 row = int64(blockIdx.x) * groups + group;
  const OutIndex first = row < rows ? c.start(row) : 0;
  const int length = row < rows ? int(c.end(row) - first) : 0, leader = lane_index() - member;
  const Index a_start = row < rows ? a.start(row) : 0, a_end = row < rows ? a.end(row) : 0;
  for (int slot = member; slot < length; slot += lanes)
    sums[slot] = Value{}, columns[slot] = Index(c.column(first + slot));
  __syncwarp();

  for (Index batch = a_start; __ballot_sync(ALL_LANES, batch < a_end); batch += lanes) {
    Index own_start = 0, own_end = 0;
    Value own_factor{};
    if (batch + member < a_end) {
      const Index named = a.column(batch + member);
      own_factor = operands.vectors.x.at(batch + member), own_start = b.start(named), own_end = b.end(named);
    }
    for (int taken = 0; taken < lanes && __ballot_sync(ALL_LANES, batch + taken < a_end); taken += AHEAD) {
      Index at[AHEAD], end[AHEAD], column[AHEAD];
      Value right[AHEAD];
      int slot[AHEAD];
#pragma unroll
      for (int each = 0; each < AHEAD; ++each) {
        at[each] = from_lane(own_start, leader + taken + each) + member;
        end[each] = from_lane(own_end, leader + taken + each);
        column[each] = load_cached_if(at[each] < end[each], b.indices + at[each]);
        right[each] = load_cached_if(at[each] < end[each], operands.second.address(at[each]));
      }
      find_slots<AHEAD>(columns, length, column, slot);
#pragma unroll
      for (int each = 0; each < AHEAD; ++each) {
        const Value left = from_lane(own_factor, leader + taken + each);
        if (at[each] < end[each]) sums[slot[each]] = multiply_add(left, right[each], sums[slot[each]]);
#pragma unroll 1
        for (Index more = at[each] + lanes; more < end[each]; more += lanes) {
          const Value other = operands.second.at(more);
          column[each] = b.column(more);
          find_slots<1>(columns, length, column + each, slot + each);
          sums[slot[each]] = multiply_add(left, other, sums[slot[each]]);
        }
        __syncwarp();
      }
    }
  }
  for (int slot = member; slot < length; slot += lanes) operands.vectors.finish_row(first + slot, sums[slot]);
}
