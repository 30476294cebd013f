// At each entry (i, j) of a pattern, and for each member of a batch: U[i] . W[j], or u[i] + v[j].
//
// A block takes BLOCK entries, whatever their rows, and finds their coordinates once for its members. A group of lanes
// has one member and a few entries at a time. It strides through their rows, RUN neighbouring elements a thread.
// Repeated runs agree bit for bit. Slow for operands whose rows are not contiguous.
#include "csr.cuh"
#include "stacks.cuh"

constexpr int AT_ONCE = 4;  // entries of a group. In a product it has at least as many lanes.

// The fields are those of launches.py. Neighbouring groups take 2^member_bits members.
template <class Index>
struct Entries {
  Csr<Index> csr;
  const Index* unused_order;
  int64 rows, count, blocks_a_stripe, members_a_stripe, member_bits, lane_bits;
};

// `visit` takes a member, and gives a function of AT_ONCE entries: the first's number, their rows and columns, and how
// many of them there are. That may be none, since all of a block's threads make equally many calls.
template <class Index, class Visit>
__device__ void for_entries(const Entries<Index>& entries, Batch batch, Visit visit) {
  __shared__ Index rows[BLOCK], columns[BLOCK], bounds[2];
  const unsigned stripe = blockIdx.x / unsigned(entries.blocks_a_stripe);
  const int64 first = int64(blockIdx.x - stripe * unsigned(entries.blocks_a_stripe)) * BLOCK;
  const int count = int(smaller<int64>(BLOCK, entries.count - first));
  const int64 own = first + smaller<int>(threadIdx.x, count - 1);
  columns[threadIdx.x] = load_streamed(entries.csr.indices + own);
  if (threadIdx.x < 2 * WARP) {
    const int side = threadIdx.x / WARP;
    const Index row = entries.csr.row_of(first + side * (count - 1), entries.rows);
    if (lane_index() == 0) bounds[side] = row;
  }
  __syncthreads();
  rows[threadIdx.x] = entries.csr.row_among(own, bounds[0], bounds[1]);
  __syncthreads();

  const int lane_bits = int(entries.lane_bits), member_bits = int(entries.member_bits), group = threadIdx.x >> lane_bits;
  const int64 end = smaller(batch.count, (stripe + 1) * entries.members_a_stripe);
  for (int64 done = stripe * entries.members_a_stripe; done < end; done += 1 << member_bits) {
    const int64 number = done + (group & ((1 << member_bits) - 1));
    const auto visit_member = visit(batch[smaller(number, end - 1)]);
#pragma unroll 1
    for (int start = 0; start < count; start += (BLOCK >> (lane_bits + member_bits)) * AT_ONCE) {
      const int at = start + (group >> member_bits) * AT_ONCE;
      const int read = smaller(at, BLOCK - AT_ONCE);
      visit_member(first + at, rows + read, columns + read, number < end ? count - at : 0);
    }
  }
}

// Stores a group's sums over the columns. `add` adds the terms of a run to each entry's part.
template <int RUN, class Out, class Add>
__device__ void sum_columns(int lanes, int64 depth, const Vectors<Out, Out>& values, int64 entry, int count, Add add) {
  const int lane = threadIdx.x & (lanes - 1);
  Sum<Out> parts[AT_ONCE]{};
#pragma unroll 1
  for (int64 column = lane * RUN; count > 0 && column < depth; column += lanes * RUN) add(column, parts);
  const Sum<Out> sum = sum_across(sum_own_part(parts), AT_ONCE, lanes);
  if (lane < smaller(count, AT_ONCE)) values.finish_row(entry + lane, sum);
}

template <class Index, class First, class Second, class Out, int RUN>
__global__ void __launch_bounds__(BLOCK)
batch_sampled_product(Batch batch, int64 depth, Entries<Index> entries, Stack<First> all_u, Stack<Second> all_w,
                      Output<Out> result) {
  for_entries(entries, batch, [&](Member member) {
    return [&, member, all_of_u = all_u[member], all_of_w = all_w[member]](int64 entry, const Index* rows,
                                                                          const Index* columns, int count) {
      sum_columns<RUN>(1 << entries.lane_bits, depth, result[member], entry, count, [&](int64 column, Sum<Out>* parts) {
        const Runs<First, RUN> of_u(all_of_u, column);
        const Runs<Second, RUN> of_w(all_of_w, column);
        Run<First, RUN> u[AT_ONCE];
        Run<Second, RUN> w[AT_ONCE];
#pragma unroll
        for (int each = 0; each < AT_ONCE; ++each)
          w[each] = load_cached(of_w.in_row(columns[each])), u[each] = load_cached(of_u.in_row(rows[each]));
        u[0].at[0] = waiting_for(zero_after(w), u[0].at[0]);
#pragma unroll
        for (int each = 0; each < AT_ONCE; ++each)
#pragma unroll
          for (int term = 0; term < RUN; ++term)
            parts[each] = multiply_add(u[each].at[term], w[each].at[term], parts[each]);
      });
    };
  });
}

// The same, over the terms of A X alone that gave its maximum or minimum, `top`.
template <class Index, class Value, class In, class Top, class First, class Second, class Out, int RUN>
__global__ void __launch_bounds__(BLOCK)
chosen_sampled_product(Batch batch, int64 depth, Entries<Index> entries, Stack<Value> all_values, Stack<In> all_x,
                       Stack<Top> all_tops, Stack<First> all_u, Stack<Second> all_w, Output<Out> result) {
  for_entries(entries, batch, [&](Member member) {
    return [&, member](int64 entry, const Index* rows, const Index* columns, int count) {
      sum_columns<RUN>(1 << entries.lane_bits, depth, result[member], entry, count, [&](int64 column, Sum<Out>* parts) {
#pragma unroll
        for (int each = 0; each < AT_ONCE; ++each) {
          const Value value = all_values[member].at(smaller(entry + each, entries.count - 1), 0);
          const auto x = load_cached(Runs<In, RUN>(all_x[member], column).in_row(columns[each]));
          const auto top = load_cached(Runs<Top, RUN>(all_tops[member], column).in_row(rows[each]));
          const auto u = load_cached(Runs<First, RUN>(all_u[member], column).in_row(rows[each]));
          const auto w = load_cached(Runs<Second, RUN>(all_w[member], column).in_row(columns[each]));
#pragma unroll
          for (int term = 0; term < RUN; ++term)
            if (is_chosen(value, x.at[term], top.at[term]))
              parts[each] = multiply_add(u.at[term], w.at[term], parts[each]);
        }
      });
    };
  });
}

template <class Index, class First, class Second, class Out>
__global__ void __launch_bounds__(BLOCK)
sampled_add(Batch batch, int64, Entries<Index> entries, Stack<First> all_u, Stack<Second> all_v, Output<Out> result) {
  for_entries(entries, batch, [&](Member member) {
    return [u = all_u[member], v = all_v[member], values = result[member]](int64 entry, const Index* rows,
                                                                         const Index* columns, int count) {
      Sum<Out> sums[AT_ONCE];
#pragma unroll
      for (int each = 0; each < AT_ONCE; ++each)
        sums[each] = convert<Sum<Out>>(u.at(rows[each], 0)) + convert<Sum<Out>>(v.at(columns[each], 0));
#pragma unroll
      for (int each = 0; each < AT_ONCE; ++each)
        if (each < count) *values.y_at(entry + each) = Out(sums[each]);
    };
  });
}
