// A panel holds DEPTH terms of each of a tile's rows, or of each of its columns, in shared memory: its lines.
//
// For tensor cores it lies as its tensor does, along terms or along lines, so that copies can move pairs. For plain
// multiply-adds it always lies along lines, of which a thread reads several at once. Lines along terms are shuffled in
// fours, and rows of lines are padded, so that reading a panel seldom meets one bank twice.
// Lines are *spread* if they come in runs that are neighbours in the output, where the runs are neighbours in the
// input. The panel's slots then have them in the input's order.
#pragma once
#include "shared_copies.cuh"
#include "warp.cuh"

constexpr int DEPTH = 16;

// The fields are those of tiles.py.
struct PanelLayout {
  int64 start;        // within a stage
  int64 along_terms;  // whether the tensor lies so
  int64 term_stride;  // of a panel along lines
  int64 spread;
  int64 in_pairs;  // whether each two neighbours in the panel are aligned neighbours in the tensor
};

template <class Sum, int LINES_, bool FOR_CORES>
struct Panel {
  static constexpr int LINES = LINES_, RUN = LINES / 16;
  const PanelLayout& layout;

  __device__ bool lies_along_terms() const { return FOR_CORES && layout.along_terms; }
  __device__ int term_stride() const { return FOR_CORES ? layout.term_stride : LINES + 16 / sizeof(Sum); }
  __device__ int slot_of(int line) const { return layout.spread ? line % RUN * 16 + line / RUN : line; }
  __device__ int line_at(int slot) const { return layout.spread ? slot % 16 * RUN + slot / 16 : slot; }
  __device__ static int twist(int slot) { return (sizeof(Sum) == 4 ? slot / 2 : slot) % 4 * 4; }

  __device__ int place(int slot, int term) const {
    if (lies_along_terms()) return int(layout.start) + slot * DEPTH + (term ^ twist(slot));
    return int(layout.start) + term * term_stride() + slot + (FOR_CORES && layout.spread ? slot / 16 * 2 : 0);
  }
};

// One input's way into its panel. Each thread copies one term, or a pair, of every 16th or 32nd line.
// An input is REUSED if the next block on this multiprocessor is likely to read the same.
template <class In, class Sum, class Panel, bool REUSED>
struct Gather {
  static constexpr int LINES = Panel::LINES;
  static constexpr bool CONVERTS = sizeof(In) < sizeof(Sum), HAS_PAIRS = sizeof(Sum) <= 8;
  const In* start;
  const bool in_pairs;
  int slot, term, target, target_step;
  Word<In[CONVERTS ? 2 : 1]> held[CONVERTS ? LINES / 16 : 1];  // elements or pairs, until `finish` converts them

  __device__ Gather(const In* start, Panel panel) : start(start), in_pairs(HAS_PAIRS && panel.layout.in_pairs) {
    const int thread = threadIdx.x, width = in_pairs ? 2 : 1;
    slot = panel.layout.along_terms ? thread * width / DEPTH : thread % 16 * width;
    term = panel.layout.along_terms ? thread * width % DEPTH : thread / 16;
    target = panel.place(slot, term);
    target_step = panel.place(16 * width, 0) - panel.place(0, 0);
  }

  // `offsets` are those of the slots' lines.
  template <class Index>
  __device__ void fill(Sum* stage, const Index* offsets, Index term_offset, bool inside) {
    const In* source = start + (inside ? term_offset : 0);
    keep_in_register(source);
    if (in_pairs) copy_lines<HAS_PAIRS ? 2 : 1>(stage + target, source, offsets, inside);
    else copy_lines<1>(stage + target, source, offsets, inside);
  }

  // Completes the last `fill`.
  __device__ void finish(Sum* stage) const {
    if constexpr (CONVERTS) in_pairs ? store_lines<2>(stage + target) : store_lines<1>(stage + target);
  }

 private:
  template <class T, int WIDTH>
  struct alignas(WIDTH * sizeof(T)) Run { T items[WIDTH]; };

  template <int WIDTH, class Index>
  __device__ void copy_lines(Sum* first, const In* source, const Index* offsets, bool inside) {
    constexpr int STEP = 16 * WIDTH, COPIES = (LINES + STEP - 1) / STEP;
    // All the offsets come first, since a copy waits for every load from shared memory before it.
    Index own[COPIES];
#pragma unroll
    for (int copy = 0; copy < COPIES; ++copy) own[copy] = offsets[slot + STEP * copy - is_past<STEP>(copy) * 16];
#pragma unroll
    for (int copy = 0; copy < COPIES; ++copy) {
      if constexpr (!CONVERTS) {
        In* target = reinterpret_cast<In*>(first + copy * target_step);  // signed integers are summed as unsigned
        if (!is_past<STEP>(copy)) start_copy<WIDTH, REUSED>(target, source + own[copy], inside);
      } else {
        held[copy] = 0;
        if (inside) held[copy] = load_cached(reinterpret_cast<const Word<Run<In, WIDTH>>*>(source + own[copy]));
      }
    }
  }

  template <int WIDTH>
  __device__ void store_lines(Sum* first) const {
    constexpr int STEP = 16 * WIDTH, COPIES = (LINES + STEP - 1) / STEP;
#pragma unroll
    for (int copy = 0; copy < COPIES; ++copy) {
      const auto stored = same_bits<Run<In, 2>>(held[copy]);
      Run<Sum, WIDTH> run;
      for (int item = 0; item < WIDTH; ++item) run.items[item] = convert<Sum>(stored.items[item]);
      if (!is_past<STEP>(copy)) *reinterpret_cast<Run<Sum, WIDTH>*>(first + copy * target_step) = run;
    }
  }

  template <int STEP>
  __device__ bool is_past(int copy) const { return STEP * (copy + 1) > LINES && slot + STEP * copy >= LINES; }
};
