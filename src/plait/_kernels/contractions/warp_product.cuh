// A warp's share of the product of two panels: 16 DOWN rows and 8 ACROSS columns, of which each lane holds the sums of
// 2 DOWN x 2 ACROSS. Tensor cores serve 64-bit parts and halves from Ampere on. All else takes plain multiply-adds.
#pragma once
#include "panel.cuh"
#include "tensor_cores.cuh"

#if __CUDA_ARCH__ >= 800 || !defined(__CUDA_ARCH__)
template <class In>
constexpr bool has_tensor_cores = is_same<Real<In>, double> || is_same<In, Half> || is_same<In, BrainHalf>;
#else
template <class In> constexpr bool has_tensor_cores = false;
#endif

template <class In, class Sum, int DOWN, int ACROSS, class A, class B>
struct ProductOnCores {
  // A thread's view of every 8th line of a panel, from one term of each four. Counting in bytes saves instructions.
  struct Reader {
    static constexpr int SIZE = sizeof(Sum);
    int first, line_step, twist, term_step;

    template <class Panel>
    __device__ Reader(Panel panel, int line, int term) {
      const bool along_terms = panel.lies_along_terms();
      twist = along_terms ? panel.twist(line) * SIZE : 0;
      first = panel.place(panel.slot_of(line), term) * SIZE - twist;
      line_step = (panel.place(panel.slot_of(8), 0) - panel.place(0, 0)) * SIZE;
      term_step = along_terms ? 1 : panel.term_stride();
    }

    __device__ Sum at(const Sum* stage, int eighth, int four) const {
      const char* line = reinterpret_cast<const char*>(stage) + (first + (four * 4 * SIZE * term_step ^ twist));
      return *reinterpret_cast<const Sum*>(line + eighth * line_step);
    }

    __device__ Fragment<In> fragment(const Sum* stage, int eighth, int four, bool conjugate) const {
      const Sum first = at(stage, eighth, four);
      if constexpr (is_same<In, Sum>) {
        return {conjugate_if(conjugate, first)};
      } else {  // the panel holds halves as floats
        const Sum second = at(stage, eighth, four + 1);
        if constexpr (is_same<In, Half>) return {Half(first), Half(second)};
        else return same_bits<Fragment<In>>(same_bits<unsigned>(first) >> 16 | same_bits<unsigned>(second));
      }
    }
  };

  const Reader rows, columns;
  Sum sums[DOWN][ACROSS][4] = {};

  __device__ ProductOnCores(A a, B b, int row, int column)
      : rows(a, row + lane_index() / 4, lane_index() % 4), columns(b, column + lane_index() / 4, lane_index() % 4) {}

  // The lines of a lane's sums, in a warp's share that starts at `first`.
  __device__ int row_of(int first, int i) const { return first + 8 * i + lane_index() / 4; }
  __device__ int column_of(int first, int j) const { return first + j / 2 * 8 + lane_index() % 4 * 2 + j % 2; }
  __device__ Sum sum(int i, int j) const { return sums[i / 2][j / 2][i % 2 * 2 + j % 2]; }

  __device__ void add_eight_terms(const Sum* stage, int first, bool conjugate_b) {
#pragma unroll
    for (int four = first / 4; four < first / 4 + 2; four += TERMS_A_LANE<In>) {
      Fragment<In> a[2 * DOWN];
#pragma unroll
      for (int i = 0; i < 2 * DOWN; ++i) a[i] = rows.fragment(stage, i, four, false);
#pragma unroll
      for (int j = 0; j < ACROSS; ++j) {
        const Fragment<In> b = columns.fragment(stage, j, four, conjugate_b);
#pragma unroll
        for (int i = 0; i < DOWN; ++i) tensor_core_product(a[2 * i], a[2 * i + 1], b, sums[i][j]);
      }
    }
  }
};

template <class In, class Sum, int DOWN, int ACROSS, class A, class B>
struct ProductOnLanes {
  // A lane's lines come in runs, each of which is one load.
  template <int LINES, int LANES>
  struct Run {
    static constexpr int LENGTH = sizeof(Sum) == 16 ? 1 : sizeof(Sum) == 4 && LINES % 4 == 0 ? 4 : 2;
    struct alignas(LENGTH * sizeof(Sum)) Items { Sum items[LENGTH]; };

    __device__ static int slot(int line, int lane) { return (line / LENGTH * LANES + lane) * LENGTH + line % LENGTH; }

    __device__ static void load(const Sum* first, Sum (&found)[LINES]) {
#pragma unroll
      for (int line = 0; line < LINES; line += LENGTH) {
        const Items run = *reinterpret_cast<const Items*>(first + line * LANES);
#pragma unroll
        for (int item = 0; item < LENGTH; ++item) found[line + item] = run.items[item];
      }
    }
  };

  // A wide load takes half as long if lanes that differ in just the first bit, or in just the second, read the same.
  __device__ static int row_lane() { return lane_index() / 8 * 2 + lane_index() / 2 % 2; }
  __device__ static int column_lane() { return lane_index() / 4 % 2 * 2 + lane_index() % 2; }

  using Rows = Run<2 * DOWN, 8>;
  using Columns = Run<2 * ACROSS, 4>;
  const A a_panel;
  const B b_panel;
  const int rows, columns;
  Sum sums[2 * DOWN][2 * ACROSS] = {};

  __device__ ProductOnLanes(A a, B b, int row, int column)
      : a_panel(a), b_panel(b), rows(a.place(row + Rows::slot(0, row_lane()), 0)),
        columns(b.place(column + Columns::slot(0, column_lane()), 0)) {}

  __device__ int row_of(int first, int i) const { return a_panel.line_at(first + Rows::slot(i, row_lane())); }
  __device__ int column_of(int first, int j) const { return b_panel.line_at(first + Columns::slot(j, column_lane())); }
  __device__ Sum sum(int i, int j) const { return sums[i][j]; }

  __device__ void add_eight_terms(const Sum* stage, int first, bool conjugate_b) {
#pragma unroll
    for (int term = first; term < first + 8; ++term) {
      Sum a[2 * DOWN], b[2 * ACROSS];
      Rows::load(stage + rows + term * a_panel.term_stride(), a);
      Columns::load(stage + columns + term * b_panel.term_stride(), b);
#pragma unroll
      for (int j = 0; j < 2 * ACROSS; ++j) {
#pragma unroll
        for (int i = 0; i < 2 * DOWN; ++i) sums[i][j] = multiply_add(a[i], conjugate_if(conjugate_b, b[j]), sums[i][j]);
      }
    }
  }
};

template <class In, class Sum, int DOWN, int ACROSS, class A, class B>
__device__ auto warp_product(A a, B b, int row, int column) {
  if constexpr (has_tensor_cores<In>) return ProductOnCores<In, Sum, DOWN, ACROSS, A, B>(a, b, row, column);
  else return ProductOnLanes<In, Sum, DOWN, ACROSS, A, B>(a, b, row, column);
}
