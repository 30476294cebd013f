// The softmax of each row's stored values, for each member of a batch, and its gradient. Rows are shared out as in
// row_teams.cuh, with a member for a column. A team passes over its row several times, which the cache serves.
// No atomics: repeated runs agree bit for bit.
#include "resident.cuh"
#include "row_teams.cuh"

template <class T>
__device__ T exponential(T number) {
  if constexpr (sizeof(T) == 4) return expf(number);
  else return exp(number);
}

// The greatest of some values, and the sum of their exponentials once that is taken off.
template <class T>
struct Exponentials {
  T greatest = minus_infinity<T>(), sum = 0;

  // A piece may have only -inf, though its row has more.
  __device__ T of(T value) const { return exponential(value - (greatest == minus_infinity<T>() ? 0 : greatest)); }
};

template <class Index, class Visit>
__device__ void for_entries(const Team<Index>& team, Visit visit) {
#pragma unroll 4
  for (Index entry = team.start + team.group; entry < team.end; entry += team.groups) visit(entry);
}

template <class T>
__device__ void store(const Output<T>& result, Member member, int64 entry, Sum<T> value) {
  *result[member].y_at(entry) = T(value);
}

template <class Index, class Value>
__global__ void __launch_bounds__(THREADS, resident_blocks(THREADS, sizeof(Index) + sizeof(Sum<Value>) > 8 ? 8 : 16))
softmax(Batch batch, int64, int, Rows<Index> rows, Stack<Value> all_values, Output<Value> result) {
  using T = Sum<Value>;
  using Piece = Exponentials<T>;
  const Team<Index> team(rows);
  if (team.is_piece && !team.has_row) return;
  const Member member = batch[team.column];
  const Operand<Value> values = all_values[member];
  const auto value = [&](Index entry) { return T(values.at(rows.stored_at(entry), 0)); };
  const auto greater = [](T a, T b) { return larger(a, b); };

  Exponentials<T> row;
  if (rows.is_second_launch)
    team.template for_pieces<Piece>(rows, [&](Piece piece) { row.greatest = larger(row.greatest, piece.greatest); });
  else for_entries(team, [&](Index entry) { row.greatest = larger(row.greatest, value(entry)); });
  row.greatest = team.joined(row.greatest, greater);
  if (rows.is_second_launch)
    team.template for_pieces<Piece>(rows, [&](Piece piece) { row.sum += piece.sum * row.of(piece.greatest); });
  else for_entries(team, [&](Index entry) { row.sum += row.of(value(entry)); });
  row.sum = sum_across(row.sum, team.lanes, team.size);

  if (team.is_piece && !rows.is_second_launch) return team.leave(rows, row);
  if (team.has_column)
    for_entries(team, [&](Index entry) { store(result, member, entry, row.of(value(entry)) / row.sum); });
}

// p * (g - the row's sum of p * g), where p is the softmax and g its gradient.
template <class Index, class Value, class Gradient, class Out>
__global__ void __launch_bounds__(THREADS)
softmax_gradient(Batch batch, int64, int, Rows<Index> rows, Stack<Value> all_p, Stack<Gradient> all_g,
                 Output<Out> result) {
  using T = Sum<Out>;
  const Team<Index> team(rows);
  if (team.is_piece && !team.has_row) return;
  const Member member = batch[team.column];
  const Operand<Value> p = all_p[member];
  const Operand<Gradient> g = all_g[member];

  T sum = 0;
  if (rows.is_second_launch) team.template for_pieces<T>(rows, [&](T piece) { sum += piece; });
  else for_entries(team, [&](Index entry) { sum += T(p.at(entry, 0)) * T(g.at(entry, 0)); });
  sum = sum_across(sum, team.lanes, team.size);

  if (team.is_piece && !rows.is_second_launch) return team.leave(rows, sum);
  if (team.has_column)
    for_entries(team, [&](Index entry) { store(result, member, entry, T(p.at(entry, 0)) * (T(g.at(entry, 0)) - sum)); });
}
