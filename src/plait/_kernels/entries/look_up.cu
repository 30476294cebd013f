// The values at pairs of a row and a column, and zero where nothing is stored. One thread searches for each.
#include "picks.cuh"
#include "report.cuh"

// Only listed picks can be out of range, so only they need a report.
template <class Index, class Value>
__global__ void __launch_bounds__(BLOCK)
look_up_entries(Csr<Index> a, const Value* values, Picks rows, Picks columns, Value* found, Report report) {
  const int64 place = thread_index();
  if (place >= rows.count) return;
  const int64 row = rows[place], column = columns[place];
  if (row < 0 || column < 0) return void(report.on_host[INVALID] = 1);
  const Index end = a.end(row), at = lower_bound(a.indices, a.start(row), end, column);
  found[place] = at < end && a.column(at) == column ? values[at] : Value{};
}
