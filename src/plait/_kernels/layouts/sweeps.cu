// Y = alpha * A X + beta * Y for one stripe of X's columns, where A's columns are scattered and X outgrows the cache.
//
// A sweep is one launch, with a block for each multiprocessor. A group of LANES threads owns up to MOST_SLOTS rows,
// whose sums it keeps in shared memory, and goes through their entries in the order of their columns. All groups have
// equally many entries, so they pass down X together, and each row of X comes from memory once for the whole sweep.
//
// A long row is dealt out into pieces, which count as rows. finish_sweeps adds their sums, and writes the empty rows.
// No atomic adds: repeated runs agree bit for bit. The bandwidth of the L2 cache limits it.
#include "csr.cuh"
#include "runs.cuh"

// As in sweep_layout.py.
constexpr int THREADS = 1024, MOST_SLOTS = 12, SLOT_BITS = 4, ITEMS = 4;

// An entry's code is its column, and then its slot in SLOT_BITS bits. A block's step has ITEMS entries of each group.
using Codes = Run<unsigned, ITEMS>;
constexpr unsigned PADDING = 0xffffffffu;

// The entries of a slot in CSR. `target` is their row plus one, or the complement of a place among the pieces' sums.
// An unused slot is all zeros.
struct alignas(16) Piece {
  int first_entry, stride, count, target;
};

// The fields are those of sweep_layout.py. `pieces` has a row for each slot, and a column for each group.
struct Sweeps {
  const int* first_steps;
  const Piece* pieces;
  Codes* codes;
  int64 slots, groups;
};

template <class T> constexpr int RUN_OF = 16 / sizeof(Sum<T>);
template <class T> using Sums = Run<Sum<T>, RUN_OF<T>>;

// X must be row-major and aligned, and its rows readable up to a whole run.
template <class Value, class T, int LANES>
__global__ void __launch_bounds__(THREADS, 1)
sweep(Vectors<T, T> vectors, Sweeps a, const Value* values, bool conjugate, int first_block, int width,
      Sums<T>* piece_sums) {
  constexpr int RUN = RUN_OF<T>, GROUPS = THREADS / LANES, AHEAD = 4;
  const int block = first_block + blockIdx.x, group = threadIdx.x / LANES, column = threadIdx.x % LANES * RUN;
  if (column >= width) return;
  const Runs<T, RUN, true> x(vectors.x, column);
  Sums<T>* const sums = reinterpret_cast<Sums<T>*>(launch_shared_memory()) + threadIdx.x;
  const int end = load_cached(a.first_steps + block + 1) * GROUPS;
  int at = load_cached(a.first_steps + block) * GROUPS + group;
  Codes coming = load_streamed(a.codes + at);  // a step of padding ends the array
  for (int slot = 0; slot < a.slots; ++slot) sums[slot * THREADS] = {};
#pragma unroll 1
  for (; at < end; at += GROUPS) {
    const Codes codes = coming;
    Run<T, RUN> run[ITEMS];
#pragma unroll
    for (int item = 0; item < ITEMS; ++item)
      run[item] = load_cached_if(codes.at[item] != PADDING, x.in_row(int(codes.at[item] >> SLOT_BITS)));
    Run<Value, ITEMS> value = load_items<ITEMS>(values + int64(at) * ITEMS);
    coming = load_streamed(a.codes + at + GROUPS);
    if (const int64 later = at + AHEAD * GROUPS; later < end && threadIdx.x % (2 * LANES) == 0)
      prefetch(a.codes + later), prefetch(values + later * ITEMS);
    value.at[0] = waiting_for(zero_after(run), value.at[0]);
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
      if (codes.at[item] == PADDING) continue;
      Sums<T>* const slot = sums + codes.at[item] % (1 << SLOT_BITS) * THREADS;
      Sums<T> sum = as_one_word(slot);
      add_multiple(sum, conjugate_if(conjugate, value.at[item]), run[item]);
      *reinterpret_cast<Word<Sums<T>>*>(slot) = same_bits<Word<Sums<T>>>(sum);
    }
  }

  int targets[MOST_SLOTS];
#pragma unroll
  for (int slot = 0; slot < MOST_SLOTS; ++slot)
    targets[slot] = load_cached_if(slot < a.slots, &a.pieces[slot * a.groups + int64(block) * GROUPS + group].target);
  const Finisher<T> finish(vectors);
#pragma unroll 1
  for (int slot = 0; slot < a.slots; ++slot) {
    const Sums<T> sum = as_one_word(sums + slot * THREADS);
    if (targets[0] < 0) piece_sums[int64(~targets[0]) * LANES + threadIdx.x % LANES] = sum;
    else if (targets[0]) finish.up_to(width, vectors, targets[0] - 1, column, sum);
#pragma unroll
    for (int later = 1; later < MOST_SLOTS; ++later) targets[later - 1] = targets[later];  // it keeps them in registers
  }
}

// A warp takes each of the first `split` of `rows`, whose pieces' sums start at `first_sums`. The others are empty.
template <class T, int LANES>
__global__ void __launch_bounds__(BLOCK)
finish_sweeps(Vectors<T, T> vectors, const int* rows, int64 count, int64 split, const int* first_sums, int width,
              const Sums<T>* piece_sums) {
  const int column = threadIdx.x % LANES * RUN_OF<T>;
  const bool is_split = warp_index() < split;
  const int64 nth = is_split ? warp_index() : split + (thread_index() - split * WARP) / LANES;
  Sums<T> sum{};
  if (is_split) {
    const int64 end = column < width ? int64(load_cached(first_sums + nth + 1)) * LANES : 0;
#pragma unroll 8
    for (int64 at = int64(load_cached(first_sums + nth)) * LANES + lane_index(); at < end; at += WARP)
      sum = sum + load_cached(piece_sums + at);
    sum = sum_across(sum, LANES, WARP);
    if (lane_index() >= LANES) return;
  }
  if (nth < count) Finisher<T>(vectors).up_to(width, vectors, load_cached(rows + nth), column, sum);
}

// One thread merges the pieces of a group.
// `order`, if given, says where in `values` each entry stands: the matrix is then a transpose.
template <class Value>
__global__ void __launch_bounds__(BLOCK)
pack_sweeps(Sweeps a, int groups_a_block, const int* indices, const Value* values, const int* order, Value* stored) {
  constexpr int ENDED = 0x7fffffff;
  const int64 group = thread_index(), block = group / groups_a_block;
  if (group >= a.groups) return;
  int entry[MOST_SLOTS], stride[MOST_SLOTS], left[MOST_SLOTS], key[MOST_SLOTS];
#pragma unroll
  for (int slot = 0; slot < MOST_SLOTS; ++slot) {
    const Piece piece = load_cached_if(slot < a.slots, a.pieces + slot * a.groups + group);
    entry[slot] = piece.first_entry, stride[slot] = piece.stride, left[slot] = piece.count;
    key[slot] = piece.count ? load_cached(indices + piece.first_entry) : ENDED;
  }
  for (int step = a.first_steps[block]; step < a.first_steps[block + 1]; ++step) {
    Codes codes;
    Run<Value, ITEMS> items{};
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
      int least = ENDED, chosen = 0, taken = 0, following = -1;
#pragma unroll
      for (int slot = 0; slot < MOST_SLOTS; ++slot)
        if (key[slot] < least)
          least = key[slot], chosen = slot, taken = entry[slot], following = left[slot] > 1 ? taken + stride[slot] : -1;
      const int next_key = following < 0 ? ENDED : load_cached(indices + following);
      codes.at[item] = least == ENDED ? PADDING : unsigned(least) << SLOT_BITS | chosen;
      if (least != ENDED) items.at[item] = load_cached(values + (order ? load_cached(order + taken) : taken));
#pragma unroll
      for (int slot = 0; slot < MOST_SLOTS; ++slot)
        if (slot == chosen) key[slot] = next_key, entry[slot] = following, --left[slot];
    }
    const int64 at = int64(step) * groups_a_block + group % groups_a_block;
    a.codes[at] = codes;
    reinterpret_cast<Run<Value, ITEMS>*>(stored)[at] = items;
  }
}
