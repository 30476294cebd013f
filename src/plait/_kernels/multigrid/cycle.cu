// A step of a cycle: a product with a block matrix, and what a sweep or a residual does with it, in one pass.
// A group of lanes owns a plain row. The whole block takes a row that is far longer than the groups were sized for.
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

// This thread's part of a row's product. For TWO_SWEEPS it is that with W x.
template <int HEIGHT, int WIDTH, bool IS_WEIGHTED, class Index, class Value, class T>
__device__ T part_of_row(Blocks<Index, Value> a, const Step<Value, T>& step, int64 row, int member, int lanes) {
  constexpr int AT_ONCE = sizeof(T) < 16 && !IS_WEIGHTED ? 8 : 4;
  using Position = Word<Index>;
  const Entries entries(a.csr, row / HEIGHT);
  const Position length = Position(entries.length() * WIDTH);
  const Value* values = a.values + entries.start * HEIGHT * WIDTH + row % HEIGHT * length;
  const Index* indices = a.csr.indices + entries.start;
  T sum{};
  for (Position first = member; first < length; first += AT_ONCE * lanes) {
    Position columns[AT_ONCE];
    Value own[AT_ONCE];
    T known[AT_ONCE];
#pragma unroll
    for (int each = 0; each < AT_ONCE; ++each) {
      const Position at = first + each * lanes;
      columns[each] = Position(load_cached_if(at < length, indices + at / WIDTH)) * WIDTH + at % WIDTH;
      own[each] = load_cached_if(at < length, values + at);
    }
#pragma unroll
    for (int each = 0; each < AT_ONCE; ++each) {
      const bool is_inside = first + each * lanes < length;
      known[each] = load_cached_if(is_inside, step.x + columns[each]);
      if (IS_WEIGHTED) known[each] = multiply_add(load_cached_if(is_inside, step.weights + columns[each]), known[each], T{});
    }
#pragma unroll
    for (int each = 0; each < AT_ONCE; ++each) sum = multiply_add(own[each], known[each], sum);
  }
  return sum;
}

// Rows with more than `longest` entries are left to the block; it is 0 if there are none.
template <class Index, class Value, class T, int HEIGHT, int WIDTH>
__global__ void __launch_bounds__(BLOCK) cycle_step(Blocks<Index, Value> a, Step<Value, T> step, int lanes, int64 longest) {
  wait_for_earlier_kernel();
  const auto part = [&](int64 row, int member, int team) {
    return step.kind == TWO_SWEEPS ? part_of_row<HEIGHT, WIDTH, true>(a, step, row, member, team)
                                   : part_of_row<HEIGHT, WIDTH, false>(a, step, row, member, team);
  };
  const Group group(a.nodes * HEIGHT, lanes);
  const int64 row = group.row;
  const T b = load_cached_if(group.leads && step.kind >= RESIDUAL, step.b + row);
  const Value weight = load_cached_if(group.leads && step.kind >= SWEEP, step.weights + row);
  T before = !group.leads ? T{} : step.kind == ADD ? step.y[row] : step.kind == SWEEP ? step.x[row] : T{};
  const bool is_long = longest && Entries(a.csr, row / HEIGHT, group.has_row).length() > longest;
  T sum = group_sum(group.has_row && !is_long ? part(row, group.member, lanes) : T{}, lanes);
  if (longest && __syncthreads_or(is_long)) {
    __shared__ bool are_long[BLOCK];
    are_long[threadIdx.x] = is_long;
    __syncthreads();
    for (int leader = 0; leader < BLOCK; leader += lanes) {
      if (!are_long[leader]) continue;
      T whole[] = {part((int64(blockIdx.x) * BLOCK + leader) / lanes, threadIdx.x, BLOCK)};
      sum_over_block(whole);
      if (threadIdx.x == leader) sum = whole[0];
    }
  }
  if (!group.leads) return;
  if (step.kind == TWO_SWEEPS) {
    before = multiply_add(step.first, multiply_add(weight, b, T{}), T{});
    sum = multiply_add(step.first, sum, T{});
  }
  if (step.kind >= RESIDUAL) sum = multiply_add(-1, sum, b);
  if (step.kind >= SWEEP) sum = multiply_add(weight, sum, T{});
  step.y[row] = multiply_add(step.factor, sum, before);
}
