// Y = alpha * A X + beta * Y for a vector or a few columns, with A in the layout of panels_layout.cuh.
//
// One block owns one panel. Its warps take the groups in turn, so the block sweeps X once from top to bottom, and adds
// the products to their slots in shared memory. Then it sums each row's slots. All blocks sweep at one pace, so an X
// that is larger than the cache is read from memory once for all of them. LANES threads span a row of X.
//
// The adds are atomic, so the last bits differ from run to run.
#include "panels_layout.cuh"
#include "runs.cuh"

template <class Value>
struct Items {
  Run<unsigned, ITEMS> codes;
  Run<Value, ITEMS> values;
  int first_column;
};

// At each of LANES turns, each LANES neighbouring threads work on the item of one.
template <int LANES, class T>
__device__ T of_owner(T own, int turn) {
  return LANES > 1 ? from_lane(own, (turn * WARP + lane_index()) / LANES) : own;
}

// An atomic add in shared memory is a loop around a compare-and-swap, so two floats share one.
template <class T, int RUN>
__device__ void add_to_slot(Run<T, RUN>* slot, Run<T, RUN> run) {
  if constexpr (sizeof(Real<T>) == 4 && sizeof run == 8) {
    uint64* const word = reinterpret_cast<uint64*>(slot);
    for (uint64 old = *static_cast<volatile uint64*>(word), seen;; old = seen)
      if ((seen = atomicCAS(word, old, same_bits<uint64>(same_bits<Run<T, RUN>>(old) + run))) == old) return;
  } else {
    static_assert(RUN == 1);
    atomic_add(slot->at, run.at[0]);
  }
}

template <class Value, class In, class Out, int RUN, int LANES>
__global__ void __launch_bounds__(PANEL_THREADS, 1)
panels(Vectors<In, Out> vectors, const Panel* panels, const Group* groups, const unsigned* codes, const Value* values,
       const int* slot_starts, bool conjugate, int width) {
  using Sums = Run<Sum<Out>, RUN>;
  Sums* const slots = reinterpret_cast<Sums*>(launch_shared_memory());
  const Panel panel = load_cached(panels + blockIdx.x), next = load_cached(panels + blockIdx.x + 1);
  for (int at = threadIdx.x; at < (next.first_slot - panel.first_slot) * LANES; at += PANEL_THREADS) slots[at] = {};
  __syncthreads();

  const int member = threadIdx.x % LANES, column = member * RUN;
  const Runs<In, RUN> x(vectors.x, column < width ? column : 0);
  const auto load = [=](int group) {
    const int64 first = int64(group) * GROUP + lane_index() * ITEMS;
    const int first_column = load_cached(&groups[group].first_column);
    return Items<Value>{load_items<ITEMS>(codes + first), load_items<ITEMS>(values + first), first_column};
  };
  int group = panel.first_group + warp_in_block();
  Items<Value> coming;
  if (group < next.first_group) coming = load(group);
  while (group < next.first_group) {
    const Items<Value> items = coming;
    group += PANEL_THREADS / WARP;
    if (group < next.first_group) coming = load(group);
#pragma unroll 1
    for (int turn = 0; turn < LANES; ++turn) {
      unsigned code[ITEMS];
      Run<In, RUN> run[ITEMS];
#pragma unroll
      for (int item = 0; item < ITEMS; ++item) {
        code[item] = of_owner<LANES>(items.codes.at[item], turn);
        run[item] = load_cached_if(code[item] != PADDING, x.in_row(items.first_column + int(code[item] % WINDOW)));
      }
#pragma unroll
      for (int item = 0; item < ITEMS; ++item) {
        Sums products{};
        add_multiple(products, of_owner<LANES>(conjugate_if(conjugate, items.values.at[item]), turn), run[item]);
        if (code[item] != PADDING) add_to_slot(slots + code[item] / WINDOW * LANES + member, products);
      }
    }
  }
  __syncthreads();

  if (column >= width) return;
  const Finisher<Out> finish(vectors);
#pragma unroll 2
  for (int row = panel.first_row + threadIdx.x / LANES; row < next.first_row; row += PANEL_THREADS / LANES) {
    Sums sums{};
    const int end = load_cached(slot_starts + row + 1) - panel.first_slot;
#pragma unroll 1
    for (int slot = load_cached(slot_starts + row) - panel.first_slot; slot < end; ++slot)
      sums = sums + slots[slot * LANES + member];
    finish(vectors, row, column, sums);
  }
}
