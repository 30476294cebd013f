// Y[b] = alpha * A[b] X[b] + beta * Y[b] for each member b of a batch on one pattern, or in place of the sum of a row's
// terms their mean, maximum or minimum. Rows are shared out as in row_teams.cuh; a thread has RUN neighbouring columns.
//
// It needs no preparation, so it also serves a matrix's first products. A transpose reads the stored values through
// `order`. Repeated runs agree bit for bit. Slow for an X whose rows are not contiguous.
#include "resident.cuh"
#include "row_teams.cuh"

constexpr int IN_FLIGHT = 4;

struct Add {
  template <class T>
  __device__ T operator()(T a, T b) const { return a + b; }
};

// Unlike fmax, it keeps a NaN.
struct Greater {
  template <class T, int RUN>
  __device__ Run<T, RUN> operator()(Run<T, RUN> a, Run<T, RUN> b) const {
#pragma unroll
    for (int each = 0; each < RUN; ++each)
      if (b.at[each] > a.at[each] || b.at[each] != b.at[each]) a.at[each] = b.at[each];
    return a;
  }
};

// Joins the terms of the team's row into `total`, and says whether this thread is to store that. `load` takes where an
// entry's value is stored and its column, and `term` joins what that gave into the total.
template <class Index, class Total, class Join, class Load, class Term>
__device__ bool join_row(const Rows<Index>& rows, const Team<Index>& team, Total& total, Join join, Load load, Term term) {
  if (rows.is_second_launch) {
    if (team.slot != team.first_slot) return false;
    team.template for_pieces<Total>(rows, [&](Total piece) { total = join(total, piece); });
  } else {
#pragma unroll 1
    for (Index entry = team.start + team.group * IN_FLIGHT; entry < team.end; entry += team.groups * IN_FLIGHT) {
      Index columns[IN_FLIGHT];
      int64 stored[IN_FLIGHT];
      decltype(load(0, 0)) loaded[IN_FLIGHT];
#pragma unroll
      for (int ahead = 0; ahead < IN_FLIGHT; ++ahead) {  // beyond the row's end, the last entry is in the cache
        const Index at = smaller(entry + ahead, team.end - 1);
        columns[ahead] = rows.csr.column(at), stored[ahead] = rows.stored_at(at);
      }
#pragma unroll
      for (int ahead = 0; ahead < IN_FLIGHT; ++ahead) loaded[ahead] = load(stored[ahead], columns[ahead]);
      loaded[0].value = waiting_for(zero_after(loaded), loaded[0].value);
#pragma unroll
      for (int ahead = 0; ahead < IN_FLIGHT; ++ahead)
        if (!ahead || entry + ahead < team.end) term(loaded[ahead]);
    }
  }
  total = team.joined(total, join);
  if (team.is_piece && !rows.is_second_launch) return team.leave(rows, total), false;
  return team.has_row && team.has_column && team.group == 0;
}

// The member and the first column of a thread's run.
template <int RUN>
struct Position {
  Member member;
  int64 column;

  __device__ Position(Batch batch, int64 runs, int64 number) {
    const int64 matrix = batch.count == 1 ? 0 : quotient(number, runs);
    member = batch[matrix], column = (number - matrix * runs) * RUN;
  }
};

enum Variant { PLAIN, CONJUGATED, MEAN = 2, MINIMUM = 4 };

template <class Index, class Value, class In, class Out, int RUN, bool IS_EXTREME>
__global__ void __launch_bounds__(THREADS, resident_blocks(THREADS, 8))
batch_product(Batch batch, int64 runs, int variant, Rows<Index> rows, Stack<Value> all_values, Stack<In> all_x,
              Output<Out> all_y) {
  const Team<Index> team(rows);
  if (team.is_piece && !team.has_row) return;
  const Position<RUN> at(batch, runs, team.column);
  const Operand<Value> values = all_values[at.member];
  const Runs<In, RUN> x(all_x[at.member], at.column);
  struct Loaded { Run<In, RUN> run; Value value; };
  const auto load = [&](int64 stored, Index row) { return Loaded{load_cached(x.in_row(row)), values.at(stored, 0)}; };

  Run<Sum<Out>, RUN> total{};
  if constexpr (IS_EXTREME) {
    const Sum<Out> sign = variant & MINIMUM ? -1 : 1;
    for (Sum<Out>& each : total.at) each = minus_infinity<Sum<Out>>();
    const auto term = [&](Loaded loaded) {
      Run<Sum<Out>, RUN> terms;
#pragma unroll
      for (int each = 0; each < RUN; ++each)
        terms.at[each] = sign * Sum<Out>(loaded.value) * Sum<Out>(loaded.run.at[each]);
      total = Greater{}(total, terms);
    };
    if (!join_row(rows, team, total, Greater{}, load, term)) return;
    for (Sum<Out>& each : total.at) each = team.length ? sign * each : 0;
  } else {
    const auto term = [&](Loaded loaded) {
      add_multiple(total, conjugate_if(variant & CONJUGATED, loaded.value), loaded.run);
    };
    if (!join_row(rows, team, total, Add{}, load, term)) return;
    if (variant & MEAN && team.length)
      for (Sum<Out>& each : total.at) each = divide(each, Real<Sum<Out>>(team.length));
  }
  const Vectors<Out, Out> y = all_y[at.member];
  Finisher<Out>{y}(y, team.row, at.column, total);
}

// Y += transpose(A) X by atomic adds, for a pattern that may not live to repay its transposition. The last bits differ
// from run to run.
template <class Index, class Value, class In, class Out>
__global__ void __launch_bounds__(THREADS)
scatter_product(Batch batch, int64 runs, int, Rows<Index> rows, Stack<Value> all_values, Stack<In> all_x,
                Output<Out> all_y) {
  const Team<Index> team(rows);
  if (!team.has_row || !team.has_column) return;
  const Position<1> at(batch, runs, team.column);
  const Operand<Value> values = all_values[at.member];
  const Vectors<Out, Out> y = all_y[at.member];
  const In x = all_x[at.member].at(team.row, at.column);
#pragma unroll 1
  for (Index entry = team.start + team.group * IN_FLIGHT; entry < team.end; entry += team.groups * IN_FLIGHT) {
    Index columns[IN_FLIGHT];
    Out terms[IN_FLIGHT];
#pragma unroll
    for (int ahead = 0; ahead < IN_FLIGHT; ++ahead) {
      const Index read = smaller(entry + ahead, team.end - 1);
      columns[ahead] = rows.csr.column(read), terms[ahead] = Out(values.at(read, 0)) * Out(x);
    }
#pragma unroll
    for (int ahead = 0; ahead < IN_FLIGHT; ++ahead)
      if (entry + ahead < team.end) atomic_add_to_global(y.y_at(columns[ahead], at.column), terms[ahead]);
  }
}

// W Z over the terms of A X alone that gave its maximum or minimum, `top`. For the transposes of all that, the rows
// are those of the transposed pattern.
template <class Index, class Value, class In, class Top, class Weight, class Other, class Out, int RUN, bool TRANSPOSED>
__global__ void __launch_bounds__(THREADS)
chosen_product(Batch batch, int64 runs, int, Rows<Index> rows, Stack<Value> all_values, Stack<In> all_x,
               Stack<Top> all_tops, Stack<Weight> all_weights, Stack<Other> all_z, Output<Out> all_y) {
  const Team<Index> team(rows);
  if (team.is_piece && !team.has_row) return;
  const Position<RUN> at(batch, runs, team.column);
  const Operand<Value> values = all_values[at.member];
  const Operand<Weight> weights = all_weights[at.member];
  const Runs<In, RUN> x(all_x[at.member], at.column);
  const Runs<Top, RUN> tops(all_tops[at.member], at.column);
  const Runs<Other, RUN> z(all_z[at.member], at.column);
  struct Loaded { Run<Other, RUN> z; Run<In, RUN> x; Run<Top, RUN> top; Value value; Weight weight; };
  Loaded own;
  if constexpr (TRANSPOSED) own.x = load_cached(x.in_row(team.row));
  else own.top = load_cached(tops.in_row(team.row));
  const auto load = [&](int64 stored, Index row) {
    Loaded loaded;
    if constexpr (TRANSPOSED) loaded.x = own.x, loaded.top = load_cached(tops.in_row(row));
    else loaded.x = load_cached(x.in_row(row)), loaded.top = own.top;
    loaded.z = load_cached(z.in_row(row)), loaded.value = values.at(stored, 0), loaded.weight = weights.at(stored, 0);
    return loaded;
  };

  Run<Sum<Out>, RUN> total{};
  const auto term = [&](Loaded loaded) {
#pragma unroll
    for (int each = 0; each < RUN; ++each)
      if (is_chosen(loaded.value, loaded.x.at[each], loaded.top.at[each]))
        total.at[each] = multiply_add(loaded.weight, loaded.z.at[each], total.at[each]);
  };
  if (!join_row(rows, team, total, Add{}, load, term)) return;
  const Vectors<Out, Out> y = all_y[at.member];
  Finisher<Out>{y}(y, team.row, at.column, total);
}
