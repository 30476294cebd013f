// Aggregates of strongly connected nodes. A group of lanes owns a node.
//
// A node's key is 0 if it starts no aggregate, ROOT if it does, and else its rank while that is open. In each round,
// one that outranks all within two strong steps becomes a root, and one that sees a root there does not. The others
// then join their strongest neighbour's aggregate, in two passes.
#include "nodes.cuh"
#include "report.cuh"

template <class Index>
struct Strong {
  Csr<Index> csr;
  const unsigned char* strengths;  // of each entry, in 255ths of its row's greatest; 0 if it is weak
  int64 nodes, lanes;

  // The greatest `of(strength, neighbour)`, or 0.
  template <class Function>
  __device__ auto greatest(Group group, bool is_wanted, Function of) const {
    const Entries entries(csr, group.row, is_wanted);
    decltype(of(0, 0)) found = 0;
#pragma unroll 4
    for (int64 entry = entries.start + group.member; entry < entries.end; entry += lanes) {
      const Index neighbour = csr.column(entry);
      if (const int strength = load_cached(strengths + entry)) found = larger(found, of(strength, neighbour));
    }
    return group_max(found, int(lanes));
  }
};

__device__ inline int hashed(int64 node) {
  unsigned bits = unsigned(node + 1) * 0x9e3779b1u;
  bits = (bits ^ bits >> 15) * 0x85ebca6bu;
  return int((bits ^ bits >> 13) * 0xc2b2ae35u >> 8);
}

// A connection's size is the norm of its block, with rows and columns times `scales`. Nodes with many strong ones rank
// first, which gives fewer aggregates.
template <class Index, class T>
__global__ void __launch_bounds__(BLOCK)
find_strengths(Blocks<Index, T> a, int lanes, const Real<T>* scales, const T* inverses, double threshold,
               unsigned char* strengths, int* keys) {
  const Group group(a.nodes, lanes);
  const Entries entries(a.csr, group.row, group.has_row);
  const int size = int(a.height);
  const bool is_dense = entries.length() > MOST_NEIGHBOURS;
  const bool is_positive = group.has_row && real_part(inverses[group.row * size]) > 0;
  const auto squares_of = [&](int64 entry) {
    const int64 other = a.csr.column(entry);
    double sum = 0;
    for (int down = 0; down < size && other != group.row && !is_dense; ++down)
      for (int across = 0; across < size; ++across) {
        const double scale = double(scales[group.row * size + down]) * scales[other * size + across];
        sum += squared(multiply_add(scale, a.row(entries.start, entries.end, down)[entry * size + across], Wide<T>{}));
      }
    const bool has_same_sign = !is_complex<T> && size == 1 && (real_part(a.values[entry]) > 0) == is_positive;
    return has_same_sign ? SAME_SIGN * SAME_SIGN * sum : sum;
  };
  double greatest = 0;
  for (int64 entry = entries.start + group.member; entry < entries.end; entry += lanes)
    greatest = larger(greatest, squares_of(entry));
  const double inverse = ratio(1.0, group_max(greatest, lanes));
  int degree = 0;
  for (int64 entry = entries.start + group.member; entry < entries.end; entry += lanes) {
    const float share = sqrtf(float(squares_of(entry) * inverse));
    degree += share >= float(threshold);
    strengths[entry] = share >= float(threshold) ? int(255 * share + 0.5f) : 0;
  }
  degree = group_sum(degree, lanes);
  if (!group.leads) return;
  bool is_coupled = false;
  for (int down = 0; down < size; ++down) is_coupled |= scales[group.row * size + down] > 0;
  keys[group.row] = !is_coupled ? 0 : is_dense ? ROOT : smaller(degree, 63) << 24 | hashed(group.row) | 1;
}

// `near` starts as ones. A node need not look again once it has seen a root, or nothing open.
template <class Index>
__global__ void __launch_bounds__(BLOCK) spread_keys(Strong<Index> strong, const int* keys, int* near) {
  const Group group(strong.nodes, int(strong.lanes));
  const bool looks = group.has_row && near[group.row] % ROOT;
  const int found = strong.greatest(group, looks, [=](int, Index other) { return load_cached(keys + other); });
  if (looks && group.leads) near[group.row] = larger(found, keys[group.row]);
}

// With a report, it flags INVALID if some node is still open.
template <class Index>
__global__ void __launch_bounds__(BLOCK) decide_keys(Strong<Index> strong, int* keys, const int* near, Report report) {
  const Group group(strong.nodes, int(strong.lanes));
  const int own = group.has_row ? keys[group.row] % ROOT : 0;
  int found = strong.greatest(group, own, [=](int, Index other) { return load_cached(near + other); });
  if (own) found = larger(found, near[group.row]);
  const bool is_decided = !own || found == own || found == ROOT;
  if (own && is_decided && group.leads) keys[group.row] = found == own ? ROOT : 0;
  if (report.on_host) report.flag(INVALID, !is_decided);
}

template <class Index>
__global__ void __launch_bounds__(BLOCK) join_aggregates(Strong<Index> strong, const Index* before, Index* after) {
  const Group group(strong.nodes, int(strong.lanes));
  const Index own = group.has_row ? before[group.row] : 0;
  const int64 best = strong.greatest(group, own < 0, [=](int strength, Index other) {
    const int64 aggregate = load_cached(before + other);
    return aggregate < 0 ? 0 : int64(strength) << 48 | aggregate + 1;
  });
  if (group.leads) after[group.row] = own >= 0 ? own : Index(best % (1ll << 48) - 1);
}
