// Builds the layout of clusters_layout.cuh from CSR: orders the rows, cuts that order into clusters, and lists each
// one's columns and rows. New values need only pack_cluster_values. Rows beyond `longest_row` are left out.
#include "clusters_layout.cuh"
#include "csr.cuh"
#include "half.cuh"

constexpr int NO_SEED = 0x7fffffff;  // as in row_order.py

// One step of a search from all seeds at once: a row that has no seed takes the lowest among its neighbours'.
__global__ void __launch_bounds__(BLOCK)
spread_seeds(Csr<int> a, int64 rows, int longest_row, const int* before, int* after) {
  const int64 row = thread_index();
  if (row >= rows) return;
  int seed = before[row];
  if (seed == NO_SEED && a.end(row) - a.start(row) <= longest_row) {
    const int end = a.end(row);
#pragma unroll 4
    for (int entry = a.start(row); entry < end; ++entry) seed = smaller(seed, load_cached(before + a.column(entry)));
  }
  after[row] = seed;
}

// A set of columns in shared memory, which never fills. Its size is a power of two.
struct ColumnSet {
  int* places;
  int size;

  __device__ void clear(int threads) const {
    for (int at = threadIdx.x; at < size; at += threads) places[at] = -1;
  }

  // Gives whether the column is new.
  __device__ bool add(int column) const {
    for (unsigned at = unsigned(column) * 2654435761u >> 12;; ++at) {
      const int found = atomicCAS(places + (at & (size - 1)), -1, column);
      if (found == -1 || found == column) return found == -1;
    }
  }
};

// The fields are those of cluster_cut.py. With no `order`, the rows keep their own.
struct OrderedRows {
  Csr<int> a;
  const int* order;
  int64 count, longest_row;

  struct Row {
    int number, start, length;
  };

  __device__ Row at(int64 place) const {
    const int row = order ? load_cached(order + place) : int(place), start = a.start(row), length = a.end(row) - start;
    return length > longest_row ? Row{-1, 0, 0} : Row{row, start, length};
  }
};

// One warp a segment of the order. It adds rows to a cluster while they fit its `room`, and then notes the numbers of
// its columns, plus one, and of its pairs of entries at the place of its first row. Any one row must fit.
__global__ void __launch_bounds__(WARP)
cut_clusters(OrderedRows rows, int segment, int room, int stripe_bytes, int pair_bytes, int set_size,
             int* column_counts, int* pair_counts) {
  const ColumnSet set{reinterpret_cast<int*>(launch_shared_memory()), set_size};
  const int end = int(smaller(rows.count, (blockIdx.x + 1ll) * segment));
  for (int first = blockIdx.x * segment, place = first; first < end; first = place) {
    set.clear(WARP);
    __syncwarp();
    int columns = 0, pairs = 0;
    OrderedRows::Row batch;
    for (; place < smaller(end, first + MOST_CLUSTER_ROWS); ++place) {
      const int in_batch = (place - first) % WARP;
      if (!in_batch) batch = rows.at(smaller(place + lane_index(), end - 1)), prefetch(rows.a.indices + batch.start);
      const int start = from_lane(batch.start, in_batch), length = from_lane(batch.length, in_batch);
      int more_columns = columns;
      for (int step = 0; step < length; step += WARP) {
        const bool is_new = step + lane_index() < length && set.add(rows.a.column(start + step + lane_index()));
        more_columns += __popc(__ballot_sync(ALL_LANES, is_new));
      }
      const int more_pairs = pairs + (length + 1) / 2, row_bytes = (place + 1 - first) * sizeof(ClusterRow);
      if (more_columns * stripe_bytes + more_pairs * pair_bytes + row_bytes > room) break;
      columns = more_columns, pairs = more_pairs;
    }
    if (lane_index() == 0) column_counts[first] = columns + 1, pair_counts[first] = pairs;
    __syncwarp();
  }
}

constexpr int GROUP = 8;  // threads to a row

// One block a cluster. Both lists are sorted by counting, for each item, those that come before it.
__global__ void __launch_bounds__(BLOCK)
list_clusters(OrderedRows rows, const Cluster* clusters, int set_size, int* columns, ClusterRow* listed_rows,
              unsigned short* codes) {
  __shared__ int found, lengths[MOST_CLUSTER_ROWS], starts[MOST_CLUSTER_ROWS], first_pairs[MOST_CLUSTER_ROWS];
  const Cluster own = clusters[blockIdx.x], next = clusters[blockIdx.x + 1];
  const int row_count = next.first_in_order - own.first_in_order, column_count = next.first_column - own.first_column;
  const ColumnSet set{reinterpret_cast<int*>(launch_shared_memory()), set_size};
  int *const unsorted = set.places + set_size, *const sorted = set.places;
  set.clear(BLOCK);
  if (threadIdx.x == 0) found = 0;
  for (int at = threadIdx.x; at < row_count; at += BLOCK) {
    const OrderedRows::Row row = rows.at(own.first_in_order + at);
    starts[at] = row.start, lengths[at] = row.length;
  }
  __syncthreads();

  for (int at = threadIdx.x; at < row_count; at += BLOCK) {
    const int pairs = (lengths[at] + 1) / 2;
    int rank = 0, first_pair = 0;
    for (int other = 0; other < row_count; ++other)
      if (const int its = (lengths[other] + 1) / 2; its > pairs || (its == pairs && other < at))
        ++rank, first_pair += its;
    first_pairs[at] = first_pair;
    using Short = unsigned short;
    const int number = rows.at(own.first_in_order + at).number;
    listed_rows[own.first_row + rank] = {number, Short(first_pair), Short(first_pair + pairs)};
  }
  if (threadIdx.x == 0 && row_count % 2) listed_rows[own.first_row + row_count] = {-1, 0, 0};
  for (int at = threadIdx.x / GROUP; at < row_count; at += BLOCK / GROUP)
    for (int nth = threadIdx.x % GROUP; nth < lengths[at]; nth += GROUP)
      if (const int column = rows.a.column(starts[at] + nth); set.add(column)) unsorted[atomicAdd(&found, 1)] = column;
  __syncthreads();

  for (int at = threadIdx.x; at < column_count; at += BLOCK) {
    const int column = unsorted[at];
    int rank = 0;
    for (int other = 0; other < column_count; ++other) rank += unsorted[other] < column;
    sorted[rank] = column;
  }
  __syncthreads();

  for (int at = threadIdx.x; at < column_count; at += BLOCK) columns[own.first_column + at] = sorted[at];
  for (int at = threadIdx.x / GROUP; at < row_count; at += BLOCK / GROUP)
    for (int nth = threadIdx.x % GROUP; nth < lengths[at]; nth += GROUP)
      codes[own.first_entry + 2 * first_pairs[at] + nth] =
          1 + lower_bound(sorted, 0, column_count, rows.a.column(starts[at] + nth));
}

// One block a cluster. `order`, if given, says where in `values` each entry stands: the matrix is then a transpose.
template <class Value>
__global__ void __launch_bounds__(BLOCK)
pack_cluster_values(const int* indptr, const Cluster* clusters, const ClusterRow* rows, const Value* values,
                    const int* order, Value* stored) {
  const Cluster own = clusters[blockIdx.x];
  const int end = clusters[blockIdx.x + 1].first_row;
  for (int at = own.first_row + threadIdx.x / GROUP; at < end; at += BLOCK / GROUP) {
    const ClusterRow row = load_cached(rows + at);
    if (row.row < 0) continue;
    const int start = load_cached(indptr + row.row), length = load_cached(indptr + row.row + 1) - start;
#pragma unroll 4
    for (int nth = threadIdx.x % GROUP; nth < length; nth += GROUP)
      stored[own.first_entry + 2 * row.first_pair + nth] =
          load_cached(values + (order ? load_cached(order + start + nth) : start + nth));
  }
}
