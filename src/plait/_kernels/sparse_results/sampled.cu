// values = alpha * (U transpose(W) at the entries of a pattern) + beta * values.
//
// Each block takes an equal share of the entries, and each of its threads one at a time. A group of LANES threads
// works through its members' entries together, BATCH at once: it strides through their rows of W, RUN neighbouring
// elements a thread, and loads a row of U only where it changes. A plan lists the shares; otherwise each block searches
// for its own. Repeated runs agree bit for bit.
#include "csr.cuh"
#include "resident.cuh"
#include "runs.cuh"

constexpr int THREADS = 128;  // as in sampled.py

// Adds the products of one group's BATCH pairs of rows to `parts`. With ONE_ROW, they share their row of U.
template <int RUN, int LANES, bool ONE_ROW, int BATCH, class First, class Second, class Out, class Index>
__device__ void add_products(const Pair<First, Second, Out>& operands, const Index (&u_row)[BATCH],
                             const Index (&w_row)[BATCH], int depth, Sum<Out> (&parts)[BATCH]) {
  constexpr int OF_U = ONE_ROW ? 1 : BATCH;
  const auto is_new = [&](int each) { return !each || u_row[each] != u_row[each - 1]; };
#pragma unroll 1
  for (int column = threadIdx.x % LANES * RUN; column < depth; column += LANES * RUN) {
    const Runs<First, RUN> of_u(operands.vectors.x, column);
    const Runs<Second, RUN> of_w(operands.second, column);
    Run<First, RUN> u[OF_U];
    Run<Second, RUN> w[BATCH];
#pragma unroll
    for (int each = 0; each < BATCH; ++each) {
      w[each] = load_cached(of_w.in_row(w_row[each]));
      if (each < OF_U)
        u[each] = each ? load_cached_if(is_new(each), of_u.in_row(u_row[each])) : load_cached(of_u.in_row(u_row[0]));
    }
    u[0].at[0] = waiting_for(zero_after(w) & zero_after(u), u[0].at[0]);
#pragma unroll
    for (int each = 0; each < BATCH; ++each) {
      if (each && each < OF_U && !is_new(each)) u[each] = u[each - 1];
#pragma unroll
      for (int term = 0; term < RUN; ++term)
        parts[each] = multiply_add(u[each % OF_U].at[term], w[each].at[term], parts[each]);
    }
  }
}

template <class Index, class First, class Second, class Out, int RUN, int LANES>
__global__ void __launch_bounds__(
    THREADS, resident_blocks(THREADS, sizeof(Index) + sizeof(Sum<Out>) <= 8 && RUN <= 4 ? 8 : 5))
sampled_product(Pair<First, Second, Out> operands, Csr<Index> pattern, int64 rows, int64 entries, int span, int depth,
                const Share<Index>* shares) {
  constexpr int BATCH = LANES < 4 ? LANES : 4;
  // The lanes that hold the first batch of each group, less the first of each.
  constexpr unsigned LATER_OF_A_BATCH = ((1u << BATCH) - 2) * (ALL_LANES / (ALL_LANES >> (WARP - LANES)));
  const Share<Index> share = shares ? shares[blockIdx.x] : Share<Index>(pattern, rows, entries, span);
  const int member = threadIdx.x % LANES;
  Index row = share.first_row;
#pragma unroll 1
  for (Index warp_entry = share.first + warp_in_block() * WARP; warp_entry < share.end; warp_entry += THREADS) {
    const Index entry = warp_entry + lane_index(), read = smaller(entry, share.end - 1);
    const Index column = load_streamed(pattern.indices + read);
    row = pattern.row_among(read, row, share.last_row);
    const unsigned new_rows = __ballot_sync(ALL_LANES, __shfl_up_sync(ALL_LANES, row, 1) != row);
    Sum<Out> own{};
#pragma unroll 1
    for (int done = 0; done < LANES; done += BATCH) {
      const int first = lane_index() - member + done;
      Index u_row[BATCH], w_row[BATCH];
      Sum<Out> parts[BATCH]{};
#pragma unroll
      for (int each = 0; each < BATCH; ++each) w_row[each] = from_lane(column, first + each);
      if (new_rows >> done & LATER_OF_A_BATCH) {
#pragma unroll
        for (int each = 0; each < BATCH; ++each) u_row[each] = from_lane(row, first + each);
        add_products<RUN, LANES, false>(operands, u_row, w_row, depth, parts);
      } else {
        u_row[0] = from_lane(row, first);
        add_products<RUN, LANES, true>(operands, u_row, w_row, depth, parts);
      }
      const Sum<Out> sum = sum_across(sum_own_part(parts), BATCH, LANES);
      if (member / BATCH * BATCH == done) own = sum;
    }
    if (entry < share.end) operands.vectors.finish_row(entry, own);
  }
}
