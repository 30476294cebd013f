// The prolongator: the near-null vectors B, cut into aggregates and made orthonormal there, after one sweep.
//
// Its block for node i and aggregate J is (B[i], if J is i's own, less weights[i] * the sum of A[i, j] B[j]) times
// factors[J]. The sum is over the entries that J owns. A strong entry's owner is its neighbour's aggregate. A weak
// one's is i's own, which keeps the pattern small and still lets P give B.
#include "nodes.cuh"

template <class Index>
struct Owners {
  const Index* of_nodes;
  const unsigned char* strengths;  // null if P is not smoothed

  __device__ Entries<Index> smoothed(Csr<Index> a, int64 node, bool is_wanted) const {
    return {a, node, strengths && is_wanted && Entries(a, node).length() <= MOST_NEIGHBOURS};
  }

  __device__ Index of(int64 entry, Index neighbour, Index own) const {
    const Index other = load_cached(of_nodes + neighbour);
    return load_cached(strengths + entry) || other < 0 ? other : own;
  }
};

// Counting, with no `indices`, puts each row's length in `indptr[row]`. Writing reads their running sum there.
template <class Index>
__global__ void __launch_bounds__(BLOCK)
prolongator_pattern(Csr<Index> a, int64 nodes, int lanes, Owners<Index> owners, Index* indptr, Index* indices) {
  constexpr int HELD = 8;
  const Group group(nodes, lanes);
  const Index own = group.has_row ? owners.of_nodes[group.row] : -1, none = Index(nodes);
  const Entries entries = owners.smoothed(a, group.row, own >= 0);
  const auto owner_of = [&](int64 entry) { return entry < entries.end ? owners.of(entry, a.column(entry), own) : own; };
  Index held[HELD], last = -1, count = 0;
#pragma unroll
  for (int each = 0; each < HELD; ++each) held[each] = owner_of(entries.start + group.member + each * lanes);
  while (__ballot_sync(ALL_LANES, last != none)) {
    Index next = own > last ? own : none;
    const auto offer = [&](Index owner) { next = owner > last ? smaller(next, owner) : next; };
#pragma unroll
    for (int each = 0; each < HELD; ++each) offer(held[each]);
    for (int64 entry = entries.start + group.member + HELD * lanes; entry < entries.end; entry += lanes)
      offer(owner_of(entry));
    last = warp_min(next, lanes);
    if (last != none && indices && group.leads) indices[indptr[group.row] + count] = last;
    count += last != none;
  }
  if (!indices && group.leads) indptr[group.row] = count;
}

// A group owns a plain row, and a lane one block's part of it. `modes` and `factors` are null where they are ones.
template <class Index, class T, int WIDTH>
__global__ void __launch_bounds__(BLOCK) prolongator_values(
    Blocks<Index, T> a, Blocks<Index, T> p, int lanes, Owners<Index> owners, const T* weights, const Wide<T>* modes,
    const Wide<T>* factors) {
  const Group group(a.nodes * a.height, lanes);
  if (!group.has_row) return;
  const int64 node = quotient(group.row, a.height), part = group.row - node * a.height;
  const Index own = owners.of_nodes[node];
  const Entries entries = owners.smoothed(a.csr, node, own >= 0), blocks(p.csr, node);
  const T* const values = a.row(entries.start, entries.end, part);
  const auto mode = [=](int64 row, int each) {
    return modes ? load_cached(modes + row * WIDTH + each) : convert<Wide<T>>(1);
  };
  for (int64 block = blocks.start + group.member; block < blocks.end; block += lanes) {
    const Index aggregate = p.csr.column(block);
    Wide<T> sums[WIDTH] = {};
#pragma unroll 2
    for (int64 entry = entries.start; entry < entries.end; ++entry) {
      const Index neighbour = a.csr.column(entry);
      if (owners.of(entry, neighbour, own) != aggregate) continue;
      for (int inner = 0; inner < a.width; ++inner) {
        const T value = values[entry * a.width + inner];
#pragma unroll
        for (int each = 0; each < WIDTH; ++each)
          sums[each] = multiply_add(value, mode(neighbour * a.width + inner, each), sums[each]);
      }
    }
    const T weight = negative(weights[group.row]);
#pragma unroll
    for (int each = 0; each < WIDTH; ++each)
      sums[each] = multiply_add(weight, sums[each], aggregate == own ? mode(group.row, each) : Wide<T>{});
    for (int across = 0; across < WIDTH; ++across) {
      Wide<T> sum = factors ? Wide<T>{} : sums[0];
#pragma unroll
      for (int each = 0; each < WIDTH; ++each)
        if (factors) sum = multiply_add(sums[each], factors[(int64(aggregate) * WIDTH + each) * WIDTH + across], sum);
      p.row(blocks.start, blocks.end, part)[block * WIDTH + across] = convert<T>(sum);
    }
  }
}

// Gram-Schmidt, twice for each vector, by a warp for each aggregate. It overwrites `modes` there by Q = B W, and
// writes W to `factors`, and to `coarse` the R of B = Q R. Both start as zeros. A dependent vector gets none of Q.
template <class Index, class T, int WIDTH>
__global__ void __launch_bounds__(BLOCK)
orthonormalize_modes(Csr<Index> members, int64 aggregates, int height, T* modes, T* factors, T* coarse) {
  const int64 aggregate = warp_index();
  if (aggregate >= aggregates) return;
  const Entries nodes(members, aggregate);
  const int lane = lane_index();
  T *const w = factors + (aggregate * WIDTH + lane) * WIDTH, *const r = coarse + aggregate * WIDTH * WIDTH;
  const int64 first = nodes.start * height + lane, end = nodes.end * height;
  const auto row = [=](int64 at) {
    return modes + (members.column(at / height) * int64(height) + at % height) * WIDTH;
  };
  const auto combine = [=](int target, T own, int other, T factor) {
    for (int64 at = first; at < end; at += WARP) {
      T* const q = row(at);
      q[target] = multiply_add(factor, q[other], times(own, q[target]));
    }
    if (lane < WIDTH) w[target] = multiply_add(factor, w[other], times(own, w[target]));
  };
  const auto dot = [=](int left, int right) {
    T sum{};
    for (int64 at = first; at < end; at += WARP) {
      const T* const q = row(at);
      sum = multiply_add(conjugate(q[left]), q[right], sum);
    }
    return group_sum(sum);
  };
  for (int mode = 0; mode < WIDTH; ++mode) {
    const double before = sqrt(real_part(dot(mode, mode)));
    if (lane == mode) w[mode] = convert<T>(1);
    for (int pass = 0; pass < 2 * mode; ++pass) {
      const int earlier = pass % mode;
      const T along = dot(earlier, mode);
      combine(mode, convert<T>(1), earlier, negative(along));
      if (lane == 0) r[earlier * WIDTH + mode] = r[earlier * WIDTH + mode] + along;
    }
    const double length = sqrt(real_part(dot(mode, mode)));
    const bool is_new = length > DEPENDENT * before;
    combine(mode, convert<T>(is_new ? 1 / length : 0), mode, T{});
    if (lane == 0) r[mode * WIDTH + mode] = convert<T>(is_new ? length : 0);
  }
}
