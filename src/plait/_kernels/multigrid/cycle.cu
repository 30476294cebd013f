// A step of a cycle: a product with a block matrix, and what a sweep or a residual does with it, in one pass.
// A group of lanes owns a node. The whole block takes one whose row is far longer than the groups were sized for.
#include "nodes.cuh"

enum Kind { PRODUCT, ADD, RESIDUAL, SWEEP, TWO_SWEEPS };  // as in shared/multigrid.py

template <class Value, class T>
struct Step {
  int64 kind;
  const T* x;
  T* y;
  const T* b;
  const Value* weights;
  double factor, first;
};

// Adds this thread's part of a node's products to `sums`. For TWO_SWEEPS they are those with W x.
template <int WIDTH, bool IS_WEIGHTED, class Index, class Value, class T, int HEIGHT>
__device__ void add_part(Blocks<Index, Value> a, const Step<Value, T>& step, int64 node, int member, int lanes,
                         T (&sums)[HEIGHT]) {
  constexpr int AT_ONCE = HEIGHT > 3 ? 2 : HEIGHT > 1 ? 3 : sizeof(T) < 16 && !IS_WEIGHTED ? 8 : 4;
  using Position = Word<Index>;
  const Entries entries(a.csr, node);
  const Position length = Position(entries.length() * WIDTH);
  const Value* values = a.values + entries.start * HEIGHT * WIDTH;
  const Index* indices = a.csr.indices + entries.start;
  for (Position first = member; first < length; first += AT_ONCE * lanes) {
    Position columns[AT_ONCE];
    Value own[AT_ONCE][HEIGHT];
    T known[AT_ONCE];
#pragma unroll
    for (int each = 0; each < AT_ONCE; ++each) {
      const Position at = first + each * lanes;
      columns[each] = Position(load_cached_if(at < length, indices + at / WIDTH)) * WIDTH + at % WIDTH;
#pragma unroll
      for (int down = 0; down < HEIGHT; ++down)
        own[each][down] = load_cached_if(at < length, values + int64(length) * down + at);
    }
#pragma unroll
    for (int each = 0; each < AT_ONCE; ++each) {
      const bool is_inside = first + each * lanes < length;
      known[each] = load_cached_if(is_inside, step.x + columns[each]);
      if (IS_WEIGHTED)
        known[each] = multiply_add(load_cached_if(is_inside, step.weights + columns[each]), known[each], T{});
    }
#pragma unroll
    for (int each = 0; each < AT_ONCE; ++each)
#pragma unroll
      for (int down = 0; down < HEIGHT; ++down) sums[down] = multiply_add(own[each][down], known[each], sums[down]);
  }
}

// A group has HEIGHT lanes at least, and each of the first finishes a row. Nodes with more than `longest` entries are
// left to the block; it is 0 if there are none.
template <class Index, class Value, class T, int HEIGHT, int WIDTH>
__global__ void __launch_bounds__(BLOCK)
cycle_step(Blocks<Index, Value> a, Step<Value, T> step, int lanes, int64 longest) {
  wait_for_earlier_kernel();
  const auto add = [&](int64 node, int member, int team, T(&sums)[HEIGHT]) {
    if (step.kind == TWO_SWEEPS) add_part<WIDTH, true>(a, step, node, member, team, sums);
    else add_part<WIDTH, false>(a, step, node, member, team, sums);
  };
  const Group group(a.nodes, lanes);
  const int64 row = group.row * HEIGHT + group.member;
  const bool writes = group.has_row && group.member < HEIGHT;
  const T b = load_cached_if(writes && step.kind >= RESIDUAL, step.b + row);
  const Value weight = load_cached_if(writes && step.kind >= SWEEP, step.weights + row);
  T before = !writes ? T{} : step.kind == ADD ? step.y[row] : step.kind == SWEEP ? step.x[row] : T{};
  const bool is_long = longest && Entries(a.csr, group.row, group.has_row).length() > longest;
  T parts[HEIGHT] = {}, sum{};
  if (group.has_row && !is_long) add(group.row, group.member, lanes, parts);
#pragma unroll
  for (int down = 0; down < HEIGHT; ++down) {
    const T whole = group_sum(parts[down], lanes);
    if (group.member == down) sum = whole;
  }
  if (longest && __syncthreads_or(is_long)) {
    __shared__ bool are_long[BLOCK];
    are_long[threadIdx.x] = is_long;
    __syncthreads();
    for (int leader = 0; leader < BLOCK; leader += lanes) {
      if (!are_long[leader]) continue;
      T whole[HEIGHT] = {};
      add((int64(blockIdx.x) * BLOCK + leader) / lanes, threadIdx.x, BLOCK, whole);
      sum_over_block(whole);
#pragma unroll
      for (int down = 0; down < HEIGHT; ++down)
        if (threadIdx.x == leader + down) sum = whole[down];
    }
  }
  if (!writes) return;
  if (step.kind == TWO_SWEEPS) {
    before = multiply_add(step.first, multiply_add(weight, b, T{}), T{});
    sum = multiply_add(step.first, sum, T{});
  }
  if (step.kind >= RESIDUAL) sum = multiply_add(-1, sum, b);
  if (step.kind >= SWEEP) sum = multiply_add(weight, sum, T{});
  step.y[row] = multiply_add(step.factor, sum, before);
}
