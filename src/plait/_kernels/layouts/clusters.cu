// Y = alpha * A X + beta * Y for several columns, with A in the layout of clusters_layout.cuh.
//
// One block takes one cluster and one stripe of X's columns. It starts all its copies into shared memory at once, and
// waits for them while the multiprocessor's other blocks compute. Then LANES threads take a row, 16 bytes of X each.
// If X has only runs shorter than that, a thread's runs lie LANES runs apart, so that the stores to Y still coalesce.
//
// Each row is summed in the order of its columns: repeated runs agree bit for bit. Shared memory's bandwidth limits
// it where rows are long, since each entry reads its row of X from there.
#include "clusters_layout.cuh"
#include "resident.cuh"
#include "runs.cuh"

template <class T>
__device__ void start_copy(T* target, const T* source) {
#if __CUDA_ARCH__ >= 800
  const unsigned address = __cvta_generic_to_shared(target);
  if constexpr (sizeof(T) == 16) asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(source));
  else if constexpr (sizeof(T) == 2) *target = load_cached(source);
  else asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(address), "l"(source), "n"(sizeof(T)));
#else
  *target = load_cached(source);
#endif
}

// By the whole block, in pieces of 16 bytes.
template <int THREADS, class T>
__device__ void start_copies(T* target, const T* source, int count) {
  using Piece = Run<T, 16 / sizeof(T)>;
#pragma unroll 1
  for (unsigned at = threadIdx.x; at < count / (16 / sizeof(T)); at += THREADS)
    start_copy(reinterpret_cast<Piece*>(target) + at, reinterpret_cast<const Piece*>(source) + at);
}

__device__ inline void wait_for_the_blocks_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  __syncthreads();
}

// A few neighbouring stripes of a cluster run together, so that they share its entries in the cache. As in clusters.py.
struct Division {
  int64 width, clusters, stripes_together, clusters_ahead;
};

template <class Value, class T, int RUN, int LANES, int THREADS, int RESIDENT>
__global__ void __launch_bounds__(THREADS, resident_blocks(THREADS, RESIDENT))
clusters(Vectors<T, T> vectors, const Cluster* clusters, const int* columns, const ClusterRow* rows,
         const unsigned short* codes, const Value* values, bool conjugate, Division division) {
  constexpr int TURNS = 16 / sizeof(Run<T, RUN>), RUNS = LANES * TURNS;
  using Share = Run<Run<T, RUN>, TURNS>;
  const unsigned together = division.stripes_together, count = division.clusters, nth = blockIdx.x / together;
  const unsigned number = nth % count;
  const int64 first_column = int64(nth / count * together + blockIdx.x % together) * RUNS * RUN;
  if (first_column >= division.width) return;
  const int runs = int(smaller(division.width - first_column, int64(RUNS * RUN))) / RUN;

  const Cluster own = load_cached(clusters + number), next = load_cached(clusters + number + 1);
  const int column_count = next.first_column - own.first_column, entries = next.first_entry - own.first_entry;
  const int row_count = next.first_row - own.first_row;
  Share* const near_x = reinterpret_cast<Share*>(launch_shared_memory());
  Value* const near_values = reinterpret_cast<Value*>(near_x + (column_count + 1) * LANES);
  unsigned short* const near_codes = reinterpret_cast<unsigned short*>(near_values + entries);
  ClusterRow* const near_rows = reinterpret_cast<ClusterRow*>(near_codes + entries);

  // The columns are dealt to the warps in batches, each of which takes a few copies of the whole warp.
  constexpr int BATCH = RUNS > 8 ? 256 / RUNS : WARP, STEP = THREADS / WARP * BATCH, AHEAD = 4;
  const auto column_at = [&](int place) {
    return load_cached_if(place < column_count, columns + own.first_column + place);
  };
#pragma unroll 1
  for (int first = warp_in_block() * BATCH; first < column_count; first += AHEAD * STEP) {
    int listed[AHEAD];
#pragma unroll
    for (int ahead = 0; ahead < AHEAD; ++ahead) listed[ahead] = column_at(first + ahead * STEP + lane_index() % BATCH);
#pragma unroll
    for (int ahead = 0; ahead < AHEAD; ++ahead) {
      if (first + ahead * STEP >= column_count) break;
#pragma unroll
      for (int copy = 0; copy < BATCH * RUNS; copy += WARP) {
        const int in_batch = RUNS > WARP ? copy / RUNS : copy / RUNS + lane_index() / RUNS;
        const int run = copy % RUNS + lane_index() % RUNS, place = first + ahead * STEP + in_batch;
        const Run<T, RUN>* const source =
            Runs<T, RUN>(vectors.x, first_column + run * RUN).in_row(from_lane(listed[ahead], in_batch));
        if (place < column_count && run < runs)
          start_copy(near_x[(place + 1) * LANES + run % LANES].at + run / LANES, source);
      }
    }
  }
  start_copies<THREADS>(near_values, values + own.first_entry, entries);
  start_copies<THREADS>(near_codes, codes + own.first_entry, entries);
  start_copies<THREADS>(near_rows, rows + own.first_row, row_count);
  if (threadIdx.x < LANES) near_x[threadIdx.x] = {};
  // A block waits for its bounds, its columns and X in turn. This spares a later one the first two waits.
  if (const int64 later = number + division.clusters_ahead; later < count && threadIdx.x < 2 * WARP) {
    const int from = load_cached(&clusters[later].first_column), to = load_cached(&clusters[later + 1].first_column);
    if (const int at = from + threadIdx.x * WARP; at < to + WARP) prefetch(columns + smaller(at, to));
  }
  wait_for_the_blocks_copies();

  const int member = threadIdx.x % LANES;
  const Finisher<T> finish(vectors);
#pragma unroll 1
  for (int at = threadIdx.x / LANES; at < row_count; at += THREADS / LANES) {
    const ClusterRow row = near_rows[at];
    Run<Sum<T>, RUN> sums[TURNS]{};
#pragma unroll (sizeof(Value) + sizeof sums <= 20 ? 2 : 1)
    for (int pair = row.first_pair; pair < row.end_pair; ++pair) {
      const auto code = as_one_word(reinterpret_cast<const Run<unsigned short, 2>*>(near_codes) + pair);
      const auto value = as_one_word(reinterpret_cast<const Run<Value, 2>*>(near_values) + pair);
#pragma unroll
      for (int each = 0; each < 2; ++each) {
        const Share x = as_one_word(near_x + code.at[each] * LANES + member);
#pragma unroll
        for (int turn = 0; turn < TURNS; ++turn)
          add_multiple(sums[turn], conjugate_if(conjugate, value.at[each]), x.at[turn]);
      }
    }
    if (row.row < 0) continue;
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn)
      if (const int run = turn * LANES + member; run < runs)
        finish(vectors, row.row, first_column + run * RUN, sums[turn]);
  }
}
