// A warp's share of the product of two panels in shared memory, by tensor cores for 64-bit parts, else by plain FMAs.
//
// A panel has a line of DEPTH terms for each row or column of the tile. Within each block of 16 rows and 8 columns,
// lane 4 g + q holds the sums of rows g and g + 8 and columns 2 q and 2 q + 1, which is how tensor cores give them.
#pragma once
#include "shared_copies.cuh"
#include "warp.cuh"

constexpr int DEPTH = 16;

#if __CUDA_ARCH__ >= 800
template <class Sum> constexpr bool has_tensor_cores = is_same<Real<Sum>, double>;
#else
template <class Sum> constexpr bool has_tensor_cores = false;
#endif

// Each line is shuffled, so that neither filling a panel (along lines or across them, or across every 4th or 8th
// line if SPREAD) nor reading it meets one bank twice. Without tensor cores, four terms stay together for wide loads.
template <class Sum, bool SPREAD>
__device__ int slot(int line, int term) {
  const int mixed = SPREAD ? line ^ line >> 4 : line;
  const int twist = has_tensor_cores<Sum> ? (mixed & 3) << 2 | (mixed >> 2 & 3) : (mixed >> 1 & 3) << 2;
  return line * DEPTH + (term ^ twist);
}

// sums += (16 x 4) * (4 x 8)
__device__ inline void tensor_core_product(double upper, double lower, double b, double& s0, double& s1, double& s2,
                                           double& s3) {
#if __CUDA_ARCH__ >= 900
  asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+d"(s0), "+d"(s1), "+d"(s2), "+d"(s3) : "d"(upper), "d"(lower), "d"(b));
#elif __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
      : "+d"(s0), "+d"(s1) : "d"(upper), "d"(b));
  asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
      : "+d"(s2), "+d"(s3) : "d"(lower), "d"(b));
#endif
}

template <class Sum>
__device__ void tensor_core_product(Sum upper, Sum lower, Sum b, Sum (&s)[4]) {
  if constexpr (is_complex<Sum>) {
    tensor_core_product(upper.re, lower.re, b.re, s[0].re, s[1].re, s[2].re, s[3].re);
    tensor_core_product(upper.re, lower.re, b.im, s[0].im, s[1].im, s[2].im, s[3].im);
    tensor_core_product(upper.im, lower.im, -b.im, s[0].re, s[1].re, s[2].re, s[3].re);
    tensor_core_product(upper.im, lower.im, b.re, s[0].im, s[1].im, s[2].im, s[3].im);
  } else {
    tensor_core_product(upper, lower, b, s[0], s[1], s[2], s[3]);
  }
}

// Adds terms `first` to `first + 3` to the DOWN x ACROSS blocks that start at `row` and `column`.
template <bool SPREAD, class Sum, int DOWN, int ACROSS>
__device__ void add_four_terms(const Sum* rows, const Sum* columns, int row, int column, int first, int conjugated,
                               Sum (&sums)[DOWN][ACROSS][4]) {
  const int g = lane_index() / 4, q = lane_index() % 4;
  if constexpr (has_tensor_cores<Sum>) {
    Sum a[2 * DOWN];
#pragma unroll
    for (int i = 0; i < 2 * DOWN; ++i)
      a[i] = conjugate_if(conjugated & 1, rows[slot<Sum, SPREAD>(row + 8 * i + g, first + q)]);
#pragma unroll
    for (int j = 0; j < ACROSS; ++j) {
      const Sum b = conjugate_if(conjugated & 2, columns[slot<Sum, false>(column + 8 * j + g, first + q)]);
#pragma unroll
      for (int i = 0; i < DOWN; ++i) tensor_core_product(a[2 * i], a[2 * i + 1], b, sums[i][j]);
    }
  } else {
    struct alignas(16) Four { Sum terms[4]; };
    const auto load = [](const Sum* start, bool conjugate) {
      Four four = *reinterpret_cast<const Four*>(start);
#pragma unroll
      for (Sum& term : four.terms) term = conjugate_if(conjugate, term);
      return four;
    };
    Four a[2 * DOWN];
#pragma unroll
    for (int i = 0; i < 2 * DOWN; ++i) a[i] = load(rows + slot<Sum, SPREAD>(row + 8 * i + g, first), conjugated & 1);
#pragma unroll
    for (int j = 0; j < 2 * ACROSS; ++j) {
      const Four b = load(columns + slot<Sum, false>(column + j / 2 * 8 + 2 * q + j % 2, first), conjugated & 2);
#pragma unroll
      for (int i = 0; i < 2 * DOWN; ++i) {
        Sum& sum = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
#pragma unroll
        for (int term = 0; term < 4; ++term) sum = multiply_add(a[i].terms[term], b.terms[term], sum);
      }
    }
  }
}
