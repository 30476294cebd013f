// Copies `width` columns of X into packed rows of `runs` runs of 16 bytes, and fills them up with zeros.
// One thread a run, which is one load too where X allows it.
#include "runs.cuh"

template <class In, class Out>
__global__ void __launch_bounds__(BLOCK) pad_rows(Vectors<In, Out> vectors, int64 rows, int64 width, int64 runs) {
  constexpr int RUN = 16 / sizeof(Out);
  const int64 at = thread_index(), row = quotient(at, runs), column = (at - row * runs) * RUN;
  if (row >= rows) return;
  const In* const first = vectors.x.address(row, column);
  Run<In, RUN> found{};
  if (column + RUN <= width && vectors.x.across == sizeof(In) && reinterpret_cast<uint64>(first) % sizeof found == 0) {
    found = load_items<RUN, false>(first);
  } else {
#pragma unroll
    for (int each = 0; each < RUN; ++each)
      found.at[each] = load_cached_if(column + each < width, vectors.x.address(row, column + each));
  }
  Run<Out, RUN> run;
#pragma unroll
  for (int each = 0; each < RUN; ++each) run.at[each] = widened<Out>(found.at[each]);
  reinterpret_cast<Word<decltype(run)>*>(vectors.y)[at] = same_bits<Word<decltype(run)>>(run);
}
