// A warp's sums of 16 DOWN rows and 8 ACROSS columns, whose factors come straight from registers.
//
// Lane 4 g + q gives term q of each four: of the rows g + 8 i, and of `given_column(j)`. If the columns are DEALT,
// neighbouring lanes hold neighbouring sums, but no longer give neighbouring columns. Types without tensor cores pass
// their factors on by shuffles.
#pragma once
#include "warp_product.cuh"

template <class T, int DOWN, int ACROSS, bool DEALT>
struct WarpSums {
  __device__ static int dealt(int column) { return DEALT ? column / 2 + column % 2 * 4 : column; }
  __device__ static int given_column(int j) { return 8 * j + dealt(lane_index() / 4); }
  __device__ int row_of(int first, int i) const { return first + 8 * i + lane_index() / 4; }
  __device__ int column_of(int first, int j) const {
    return first + (DEALT ? 4 * j + lane_index() % 4 : j / 2 * 8 + j % 2 + lane_index() % 4 * 2);
  }

  __device__ T sum(int i, int j) const {
    if constexpr (IN_PARTS) return {sums[i][j / 2][j % 2], sums[i][j / 2][2 + j % 2]};
    else return sums[i / 2][j / 2][i % 2 * 2 + j % 2];
  }

  // Plain multiply-adds skip what lies beyond `wide` columns. On tensor cores that would cost more than it saves.
  __device__ void add_four_terms(const T (&a)[2 * DOWN], const T (&b)[ACROSS], bool conjugate_b, int wide) {
    if constexpr (IN_PARTS) {
#pragma unroll
      for (int i = 0; i < GROUPS; ++i) {
#pragma unroll
        for (int j = 0; j < ACROSS; ++j) add(sums[i][j], a[i].re, a[i].im, b[j].re);
      }
#pragma unroll
      for (int i = 0; i < GROUPS; ++i) {
#pragma unroll
        for (int j = 0; j < ACROSS; ++j)
          add(sums[i][j], negated_if(true, a[i].im), a[i].re, negated_if(conjugate_b, b[j].im));
      }
    } else if constexpr (has_tensor_cores<T>) {
#pragma unroll
      for (int j = 0; j < ACROSS; ++j) {
#pragma unroll
        for (int i = 0; i < GROUPS; ++i) add(sums[i][j], a[2 * i], a[2 * i + 1], b[j]);
      }
    } else {
#pragma unroll
      for (int term = 0; term < 4; ++term) {
        T rows[2 * DOWN];
#pragma unroll
        for (int i = 0; i < 2 * DOWN; ++i) rows[i] = from_lane(a[i], lane_index() / 4 * 4 + term);
#pragma unroll
        for (int j = 0; j < 2 * ACROSS; ++j) {
          if (j / 2 * 8 >= wide) break;
          const T column = conjugate_if(conjugate_b, from_lane(b[j / 2], lane_index() % 4 * 8 + j % 2 * 4 + term));
#pragma unroll
          for (int i = 0; i < 2 * DOWN; ++i) {
            T& sum = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
            sum = multiply_add(rows[i], column, sum);
          }
        }
      }
    }
  }

 private:
  // On tensor cores the two parts of 8 complex rows count as 16 real rows, so that a loaded number is a whole operand.
  static constexpr bool IN_PARTS = has_tensor_cores<T> && is_complex<T>;
  static constexpr int GROUPS = IN_PARTS ? 2 * DOWN : DOWN;
  template <bool, class Part, class Whole> struct Either { using Type = Whole; };
  template <class Part, class Whole> struct Either<true, Part, Whole> { using Type = Part; };

  typename Either<IN_PARTS, Real<T>, T>::Type sums[GROUPS][ACROSS][4] = {};

  __device__ static void add(double (&s)[4], double upper, double lower, double b) {
    real_product(upper, lower, b, s[0], s[1], s[2], s[3]);
  }

  // By its bits, which leaves the float64 units to the products.
  __device__ static double negated_if(bool negate, double number) {
    return same_bits<double>(same_bits<uint64>(number) ^ uint64(negate) << 63);
  }
};

// The same sums on tensor cores, with factors from two panels.
template <class T, int DOWN, int ACROSS, class A, class B>
struct PanelSums : WarpSums<T, DOWN, ACROSS, true> {
  const typename ProductOnCores<T, T, DOWN, ACROSS, A, B>::Reader rows, columns;

  __device__ PanelSums(A a, B b, int row, int column)
      : rows(a, this->row_of(row, 0), lane_index() % 4), columns(b, column + this->given_column(0), lane_index() % 4) {}

  __device__ void add_eight_terms(const T* stage, int first, bool conjugate_b) {
#pragma unroll
    for (int four = first / 4; four < first / 4 + 2; ++four) {
      T a[2 * DOWN], b[ACROSS];
#pragma unroll
      for (int i = 0; i < 2 * DOWN; ++i) a[i] = rows.at(stage, i, four);
#pragma unroll
      for (int j = 0; j < ACROSS; ++j) b[j] = columns.at(stage, j, four);
      this->add_four_terms(a, b, conjugate_b, 8 * ACROSS);
    }
  }
};

template <class T, int DOWN, int ACROSS, class A, class B>
__device__ auto panel_sums(A a, B b, int row, int column) {
  if constexpr (has_tensor_cores<T>) return PanelSums<T, DOWN, ACROSS, A, B>(a, b, row, column);
  else return ProductOnLanes<T, T, DOWN, ACROSS, A, B>(a, b, row, column);
}
