// ILU(0): an order of the rows by colours, the factors, and their application colour by colour.
//
// The factors share one CSR matrix with A's pattern and its whole diagonal. L's own diagonal, of ones, is not stored.
// Repeated runs agree bit for bit.
#include "state.cuh"
#include "sweep.cuh"

template <class Index>
struct FindColor {
  Index* colors;
  uint64 taken = 0;  // of the first 64
  Index highest = 0;

  __device__ void begin(Index, int64, Index) {}
  __device__ void load(Index) {}

  __device__ bool take(Index row, int64) {
    const Index other = poll(colors + row);
    if (is_pending(other)) return false;
    taken |= other < 64 ? 1ull << other : 0, highest = larger(highest, other);
    return true;
  }

  __device__ void finish(Index row, int64, int lanes, bool writes) {
    uint64 all = taken;
    for (int distance = lanes / 2; distance > 0; distance /= 2) all |= from_lane_at_xor(all, distance);
    const Index beyond = 1 - warp_min(-highest, lanes);
    if (writes) publish(colors + row, ~all ? Index(__ffsll(~all) - 1) : beyond);
  }
};

// Gives each row the first colour that no earlier neighbour has, so a grid gets two. `colors` starts as -1.
template <class Index>
__global__ void __launch_bounds__(BLOCK) find_colors(Sweep<Index> sweep, Index* colors) {
  sweep.run(FindColor<Index>{colors});
}

// The fields are those of native/factors.py.
template <class Index, class Value>
struct Factors {
  Csr<Index> csr;
  const Index* diagonal;  // the entry of each row
  Value* values;
  int64 lanes;  // for a row

  // Subtracts a multiple of the finished row `above` from what follows `entry` in its row, by a group of lanes.
  __device__ void eliminate(Index entry, Index end, Index above, Value factor, int member) const {
    const Index other = diagonal[above] + 1, other_end = csr.end(above);
    const bool walks_own = end - entry <= other_end - other;  // and searches the longer
    const Index first = walks_own ? entry + 1 : other, last = walks_own ? end : other_end;
    const Index low = walks_own ? other : entry + 1, high = walks_own ? other_end : end;
    for (Index walked = first + member; walked < last; walked += Index(lanes)) {
      const Index found = lower_bound(csr.indices, low, high, csr.column(walked));
      if (found == high || csr.column(found) != csr.column(walked)) continue;
      Value& own = values[walks_own ? walked : found];
      own = multiply_add(multiply_add(-1, factor, Value{}), load_fresh(values + (walks_own ? found : walked)), own);
    }
  }
};

// Factorises in place. A group of lanes owns a row, and polls `is_done` of each row that it needs, as in sweep.cuh.
template <class Index, class Value>
__global__ void __launch_bounds__(BLOCK)
factorize_rows(Factors<Index, Value> factors, int64 rows, unsigned* tickets, int* is_done) {
  const int lanes = int(factors.lanes), member = threadIdx.x % lanes;
  const int64 row = (take_ticket(tickets) * BLOCK + threadIdx.x) / lanes;
  bool finished = row >= rows;
  Index entry = finished ? 0 : factors.csr.start(row);
  const Index diagonal = finished ? 0 : factors.diagonal[row], end = finished ? 0 : factors.csr.end(row);
  while (__ballot_sync(ALL_LANES, !finished)) {
    const Index above = entry < diagonal ? factors.csr.column(entry) : 0;
    const int has_seen = entry < diagonal && member == 0 && poll(is_done + above);
    const bool is_ready = from_lane(has_seen, lane_index() - member);
    Value factor{};
    if (is_ready) {
      __threadfence();
      factor = divide(factors.values[entry], load_fresh(factors.values + factors.diagonal[above]));
      factors.eliminate(entry, end, above, factor, member);
    }
    __syncwarp();
    if (is_ready && member == 0) factors.values[entry] = factor;
    entry += is_ready;
    const bool finishing = !finished && entry == diagonal;
    if (finishing) __threadfence();
    __syncwarp();
    if (finishing && member == 0) publish(is_done + row, 1);
    finished |= finishing;
  }
}

// Solves for the rows of one colour, which do not depend on each other: with L, with U, or for the last colour both.
//
// `r` and `z` are in A's order, which `order` leads to, and so are the factors' columns here. L leaves the first colour
// as it is in r, so it needs no launch, and its columns stand as their complements.
template <class Index, class Value, class T>
__global__ void __launch_bounds__(BLOCK) substitute_color(
    Factors<Index, Value> factors, const Index* order, int64 first, int64 last, bool with_lower, bool with_upper,
    const T* r, T* z) {
  constexpr int AT_ONCE = sizeof(T) < 16 ? 8 : 4;
  wait_for_earlier_kernel();
  const int lanes = int(factors.lanes), member = threadIdx.x & (lanes - 1);
  const int64 row = first + (thread_index() >> (__ffs(lanes) - 1));
  const bool writes = row < last && member == 0;
  Index entry = 0, end = 0, diagonal = 0, original = 0;
  if (row < last) {
    diagonal = load_cached(factors.diagonal + row), original = load_cached(order + row);
    entry = (with_lower ? factors.csr.start(row) : diagonal + 1) + member;
    end = with_lower ? diagonal : factors.csr.end(row);
  }
  const T own = !writes ? T{} : (with_lower || first == 0 ? r : z)[original];
  const Value pivot = load_cached_if(writes && with_upper, factors.values + diagonal);
  T sum{};
  for (; entry < end; entry += AT_ONCE * lanes) {
    Index columns[AT_ONCE];
    Value values[AT_ONCE];
    T known[AT_ONCE];
#pragma unroll
    for (int each = 0; each < AT_ONCE; ++each) {
      const Index at = entry + each * lanes;
      columns[each] = load_cached_if(at < end, factors.csr.indices + at);
      values[each] = load_cached_if(at < end, factors.values + at);
    }
#pragma unroll
    for (int each = 0; each < AT_ONCE; ++each) {
      const T* source = columns[each] < 0 ? r + ~columns[each] : z + columns[each];
      known[each] = load_cached_if(entry + each * lanes < end, source);
    }
#pragma unroll
    for (int each = 0; each < AT_ONCE; ++each) sum = multiply_add(values[each], known[each], sum);
  }
  sum = multiply_add(-1, group_sum(sum, lanes), own);
  if (writes) z[original] = with_upper ? divide(sum, pivot) : sum;
}
