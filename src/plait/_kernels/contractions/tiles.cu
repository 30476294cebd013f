// C = alpha * A B + beta * C, for tensors of any strides, with no transposed copy.
//
// The modes fall into four spaces: rows (of A and C), columns (of B and C), terms (of A and B) and batches. A block
// owns a tile of consecutive rows and columns. It gathers panels of A and B into shared memory, STAGES - 1 ahead of
// those that its warps multiply, and scatters the sums: from registers if that writes whole sectors, or else through
// shared memory. So any order of modes costs one pass over memory, and the order within each space (tiles.py) decides
// whether whole sectors move.
// No atomics: repeated runs agree bit for bit.
//
// Only 64-bit parts and halves use tensor cores. For large products that need no copy, cuBLAS is faster.
#include "modes.cuh"
#include "operands.cuh"
#include "resident.cuh"
#include "warp_product.cuh"

template <int CAPACITY>
struct Tiling {
  Space row_space, column_space, term_space, batch_space;
  int64 rows, columns, terms;
  Parts parts;
  Divisor row_tiles, column_tiles;
  PanelLayout a, b;
  int64 stage_size;
  int64 is_staged;            // whether the sums go through shared memory
  int64 stored_columns_log2;  // a warp then stores so many columns at once, of as many rows as it has lanes for
  int64 stores_pairs;         // whether each two columns are aligned neighbours in C
  int64 conjugated;           // a bit for each input
  Mode<3> modes[CAPACITY];
};

template <class Index, int CAPACITY, class In, class Sum, class Out, int WARPS_DOWN, int DOWN, int ACROSS, int STAGES,
          int RESIDENT>
__global__ void __launch_bounds__(BLOCK, resident_blocks(BLOCK, RESIDENT))
tiles(const Operands<2> operands, const __grid_constant__ Tiling<CAPACITY> tiling) {
  static_assert(STAGES >= 3 || sizeof(In) == sizeof(Sum), "a converted panel is stored when the next is fetched");
  constexpr int ROWS = WARPS_DOWN * DOWN * 16, COLUMNS = BLOCK / WARP / WARPS_DOWN * ACROSS * 8;
  constexpr int LINES = ROWS + (COLUMNS + 15) / 16 * 16;
  constexpr Index OUTSIDE = Index(1) << (8 * sizeof(Index) - 1);
  __shared__ Index input_offsets[LINES], output_offsets[LINES];
  Sum* stages = reinterpret_cast<Sum*>(launch_shared_memory());
  using A = Panel<Sum, ROWS, has_tensor_cores<In>>;
  using B = Panel<Sum, LINES - ROWS, has_tensor_cores<In>>;
  const A a_panel{tiling.a};
  const B b_panel{tiling.b};

  int part = blockIdx.x;
  int batch = tiling.parts.size.take_remainder(part);
  const Index column_tile = tiling.column_tiles.take_remainder(batch);
  const Index row_tile = tiling.row_tiles.take_remainder(batch);
  const auto origin = locate(tiling.modes, tiling.batch_space, Index(batch) + 1, Index(batch));

  // A line outside the tensor reads the first one, and its sums are dropped.
  for (int slot = threadIdx.x; slot < LINES; slot += BLOCK) {
    const bool is_row = slot < ROWS;
    const int line = is_row ? a_panel.line_at(slot) : ROWS + b_panel.line_at(slot - ROWS);
    const auto at = is_row ? locate(tiling.modes, tiling.row_space, Index(tiling.rows), row_tile * ROWS + line)
                           : locate(tiling.modes, tiling.column_space, Index(tiling.columns),
                                    column_tile * COLUMNS + line - ROWS);
    const bool inside = at.inside && line < ROWS + COLUMNS;
    input_offsets[slot] = inside ? at.offsets[0] + at.offsets[1] : 0;
    output_offsets[line] = inside ? at.offsets[2] : OUTSIDE;
  }
  __syncthreads();

  const auto input = [&](int which) { return static_cast<const In*>(operands.inputs[which]) + origin.offsets[which]; };
  Gather<In, Sum, A, false> a(input(0), a_panel);
  Gather<In, Sum, B, ROWS >= 4 * COLUMNS> b(input(1), b_panel);
  const Index begin = part * Index(tiling.parts.terms);
  const Index end = begin + smaller(Index(tiling.parts.terms), Index(tiling.terms) - begin);
  const auto fetch = [&](Index first, int stage) {
    if (first > begin && first - DEPTH < end) {
      Sum* previous = stages + (stage ? stage - 1 : STAGES - 1) * int(tiling.stage_size);
      a.finish(previous), b.finish(previous);
    }
    if (first < end) {
      Index numbers[2] = {first + a.term, first + b.term};
      Position<Index, 3> terms[2];
      locate(tiling.modes, tiling.term_space, end, numbers, terms);
      Sum* target = stages + stage * int(tiling.stage_size);
      a.fill(target, input_offsets, terms[0].offsets[0], terms[0].inside);
      b.fill(target, input_offsets + ROWS, terms[1].offsets[1], terms[1].inside);
    }
    end_group_of_copies();
  };
#pragma unroll 1
  for (int stage = 0; stage < STAGES - 1; ++stage) fetch(begin + stage * DEPTH, stage);

  // conj(a) b = conj(a conj(b)), so only one panel's factors are conjugated.
  const bool conjugate_c = tiling.conjugated & 1, conjugate_b = conjugate_c != bool(tiling.conjugated & 2);
  const int warp = threadIdx.x / WARP, row = warp % WARPS_DOWN * DOWN * 16, column = warp / WARPS_DOWN * ACROSS * 8;
  auto product = warp_product<In, Sum, DOWN, ACROSS>(a_panel, b_panel, row, column);
  int stage = 0;
  for (Index first = begin; first < end; first += DEPTH) {
    wait_for_copies<STAGES - 2>();
    __syncthreads();
    const Sum* panels = stages + stage * int(tiling.stage_size);
    product.add_eight_terms(panels, 0, conjugate_b);
    fetch(first + (STAGES - 1) * DEPTH, stage ? stage - 1 : STAGES - 1);
    if (first + 8 < end) product.add_eight_terms(panels, 8, conjugate_b);
    stage = stage == STAGES - 1 ? 0 : stage + 1;
  }

  const Writer<Sum, Out> write(operands.alpha, operands.beta);
  Out* output = static_cast<Out*>(operands.output) + origin.offsets[2] + part * tiling.parts.stride;
  const auto sum = [&](int i, int j) { return conjugate_if(conjugate_c, product.sum(i, j)); };
  if (has_tensor_cores<In> && sizeof(In) >= 8 && !tiling.is_staged) {
#pragma unroll
    for (int i = 0; i < 2 * DOWN; ++i) {
      const Index down = output_offsets[product.row_of(row, i)];
      if (down == OUTSIDE) continue;
#pragma unroll
      for (int j = 0; j < 2 * ACROSS; j += 2) {
        const Index* across = output_offsets + ROWS + product.column_of(column, j);
        if (sizeof(Out) <= 8 && tiling.stores_pairs) {
          if (across[0] != OUTSIDE) write.pair(output + (down + across[0]), sum(i, j), sum(i, j + 1));
        } else {
          if (across[0] != OUTSIDE) write(output + (down + across[0]), sum(i, j));
          if (across[1] != OUTSIDE) write(output + (down + across[1]), sum(i, j + 1));
        }
      }
    }
    return;
  }

  __syncthreads();
  Sum(*sums)[COLUMNS + 1] = reinterpret_cast<Sum(*)[COLUMNS + 1]>(stages);
#pragma unroll
  for (int j = 0; j < 2 * ACROSS; ++j) {
#pragma unroll
    for (int i = 0; i < 2 * DOWN; ++i) sums[product.row_of(row, i)][product.column_of(column, j)] = sum(i, j);
  }
  __syncthreads();
  // Each thread keeps to one column at a time, and steps down it. Warps that the rows cannot use take the next columns.
  const int shift = tiling.stored_columns_log2, rows_at_once = smaller(BLOCK >> shift, ROWS / 4);
  const int first_row = (threadIdx.x >> shift) % rows_at_once;
  const int first_column = threadIdx.x % (1 << shift) + ((threadIdx.x >> shift) / rows_at_once << shift);
  for (int across = first_column; across < COLUMNS; across += BLOCK / rows_at_once) {
    if (output_offsets[ROWS + across] == OUTSIDE) continue;
    Out* top = output + output_offsets[ROWS + across];
    if (write.reads) {
#pragma unroll 1
      for (int down = first_row; down < ROWS; down += rows_at_once)
        if (output_offsets[down] != OUTSIDE) write(top + output_offsets[down], sums[down][across]);
      continue;
    }
#pragma unroll 1
    for (int down = first_row; down < ROWS; down += 4 * rows_at_once) {
      Index offsets[4];
      Out results[4];
#pragma unroll
      for (int each = 0; each < 4; ++each) {
        offsets[each] = output_offsets[down + each * rows_at_once];
        results[each] = write.without_beta(sums[down + each * rows_at_once][across]);
      }
#pragma unroll
      for (int each = 0; each < 4; ++each)
        if (offsets[each] != OUTSIDE) top[offsets[each]] = results[each];
    }
  }
}
