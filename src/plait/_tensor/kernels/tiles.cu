// C = alpha * A B + beta * C, for tensors of any strides, with no transposed copy.
//
// The modes fall into four spaces: rows (of A and C), columns (of B and C), terms (of A and B) and batches. A block
// owns a tile of consecutive rows and columns. It gathers panels of DEPTH terms of A and B into shared memory, STAGES - 1
// panels ahead of the one that its warps multiply, and scatters the sums from registers. So any order of modes costs
// one pass over memory, and the order within each space (tiles.py) decides whether whole sectors move.
// No atomics: repeated runs agree bit for bit.
//
// Only 64-bit parts use tensor cores. For large products that need no copy, cuBLAS is faster.
#include "modes.cuh"
#include "operands.cuh"
#include "warp_product.cuh"

template <int CAPACITY>
struct Tiling {
  Space row_space, column_space, term_space, batch_space;
  int64 rows, columns, terms;
  Parts parts;
  Divisor row_tiles, column_tiles;
  int64 along_terms[2];  // whether neighbouring threads load neighbouring terms of A and of B, or neighbouring lines
  int64 conjugated;      // a bit for each input
  Mode<3> modes[CAPACITY];
};

// One input's way into shared memory. Each thread copies one term of LINES / 16 lines.
template <class Index, class In, class Sum, int LINES, bool SPREAD>
struct Gather {
  static constexpr int COPIES = LINES / 16;
  const In* start;
  const Index* offsets;  // of each line; registers are better spent on sums
  int lane, term;

  __device__ Gather(const In* start, const Index* offsets, bool along_terms)
      : start(start), offsets(offsets), lane(along_terms ? threadIdx.x / 16 : threadIdx.x % 16),
        term(along_terms ? threadIdx.x % 16 : threadIdx.x / 16) {}

  // SPREAD serves rows that come in runs of COPIES that are neighbours in C, where the runs are neighbours in A.
  __device__ int line(int copy) const { return SPREAD ? lane * COPIES + copy : lane + 16 * copy; }

  __device__ void fill(Sum* panel, Index term_offset, bool inside) const {
    const In* source = start + (inside ? term_offset : 0);
    keep_in_register(source);
#pragma unroll
    for (int copy = 0; copy < COPIES; ++copy)
      start_copy(panel + slot<Sum, SPREAD>(line(copy), term), source + offsets[line(copy)], inside);
  }
};

template <class Index, int CAPACITY, class In, class Sum, class Out, int WARPS_DOWN, int DOWN, int ACROSS, int STAGES,
          int RESIDENT, int SPREAD>
__global__ void __launch_bounds__(BLOCK, RESIDENT)
tiles(const Operands<2> operands, const __grid_constant__ Tiling<CAPACITY> tiling) {
  constexpr int ROWS = WARPS_DOWN * DOWN * 16, COLUMNS = BLOCK / WARP / WARPS_DOWN * ACROSS * 8;
  constexpr int LINES = ROWS + (COLUMNS + 15) / 16 * 16;
  constexpr Index OUTSIDE = Index(1) << (8 * sizeof(Index) - 1);
  alignas(16) __shared__ Index input_offsets[LINES], output_offsets[LINES];
  Sum* panels = reinterpret_cast<Sum*>(launch_shared_memory());

  int part = blockIdx.x;
  int batch = tiling.parts.blocks.take_remainder(part);
  const int column_tile = tiling.column_tiles.take_remainder(batch), row_tile = tiling.row_tiles.take_remainder(batch);
  const auto origin = locate(tiling.modes, tiling.batch_space, Index(batch) + 1, Index(batch));

  // A line outside the tensor reads the first one, and its sums are dropped.
  for (int line = threadIdx.x; line < LINES; line += BLOCK) {
    const bool is_row = line < ROWS;
    // A lane's two columns lie four apart, so that each store of four lanes covers a sector.
    const int place = line - ROWS, column = (place & ~7) + (place & 7) / 2 + place % 2 * 4;
    const auto at = is_row ? locate(tiling.modes, tiling.row_space, Index(tiling.rows), Index(row_tile) * ROWS + line)
                           : locate(tiling.modes, tiling.column_space, Index(tiling.columns), Index(column_tile) * COLUMNS + column);
    const bool inside = at.inside && line < ROWS + COLUMNS;
    input_offsets[line] = inside ? at.offsets[0] + at.offsets[1] : 0;
    output_offsets[line] = inside ? at.offsets[2] : OUTSIDE;
  }
  __syncthreads();
  const Gather<Index, In, Sum, ROWS, SPREAD> a(static_cast<const In*>(operands.inputs[0]) + origin.offsets[0],
                                               input_offsets, tiling.along_terms[0]);
  const Gather<Index, In, Sum, LINES - ROWS, false> b(static_cast<const In*>(operands.inputs[1]) + origin.offsets[1],
                                                      input_offsets + ROWS, tiling.along_terms[1]);

  const Index begin = part * Index(tiling.parts.terms);
  const Index end = begin + smaller(Index(tiling.parts.terms), Index(tiling.terms) - begin);
  const auto fetch = [&](Index first, int stage) {
    if (first < end) {
      Index numbers[2] = {first + a.term, first + b.term};
      Position<Index, 3> terms[2];
      locate(tiling.modes, tiling.term_space, end, numbers, terms);
      a.fill(panels + stage * LINES * DEPTH, terms[0].offsets[0], terms[0].inside);
      b.fill(panels + (stage * LINES + ROWS) * DEPTH, terms[1].offsets[1], terms[1].inside);
    }
    end_group_of_copies();
  };

  const int warp = threadIdx.x / WARP;
  const int row = warp % WARPS_DOWN * DOWN * 16, column = warp / WARPS_DOWN * ACROSS * 8;
  Sum sums[DOWN][ACROSS][4] = {};
#pragma unroll 1
  for (int stage = 0; stage < STAGES - 1; ++stage) fetch(begin + stage * DEPTH, stage);
  int stage = 0;
  for (Index first = begin; first < end; first += DEPTH) {
    wait_for_copies<STAGES - 2>();
    __syncthreads();
    fetch(first + (STAGES - 1) * DEPTH, stage ? stage - 1 : STAGES - 1);
    const Sum* panel = panels + stage * LINES * DEPTH;
    const auto add = [&](int term) {
      add_four_terms<SPREAD>(panel, panel + ROWS * DEPTH, row, column, term, tiling.conjugated, sums);
    };
    add(0), add(4);
    if (first + 8 < end) add(8), add(12);
    stage = stage == STAGES - 1 ? 0 : stage + 1;
  }

  const Writer<Sum, Out> write(operands.alpha, operands.beta);
  Out* output = static_cast<Out*>(operands.output) + origin.offsets[2] + part * tiling.parts.stride;
  const int g = lane_index() / 4, q = lane_index() % 4;
#pragma unroll
  for (int j = 0; j < 2 * ACROSS; ++j) {
    const Index across = output_offsets[ROWS + column + j / 2 * 8 + 2 * q + j % 2];
#pragma unroll
    for (int i = 0; i < 2 * DOWN; ++i) {
      const Index down = output_offsets[row + 8 * i + g];
      if (across != OUTSIDE && down != OUTSIDE) write(output + (down + across), sums[i / 2][j / 2][i % 2 * 2 + j % 2]);
    }
  }
}
