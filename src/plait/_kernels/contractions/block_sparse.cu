// C = alpha * (the sum of each block's products A B) + beta * C, for all blocks of a block tensor in one launch.
//
// The table gives each output block a range of warps, and one of three paths:
// - Elements: a lane sums a few outputs, or several lanes share a long sum. For tiny and thin blocks, and one input.
// - Warp tiles: a warp loads its factors straight into registers, and skips what lies outside the block. It waits for
//   no other warp, so uneven blocks waste little.
// - Block tiles: the warps share panels in shared memory, as in tiles.cu. For large blocks.
// Tiles of 64-bit parts use tensor cores. An output's terms are added in the table's order, with no atomics, so
// repeated runs agree bit for bit.
//
// Blocks that share a factor each read it for themselves, from the cache. Transposing moves single elements.
#include "block_table.cuh"
#include "operands.cuh"
#include "resident.cuh"
#include "warp_product.cuh"

constexpr int ELEMENTS_A_LANE = 4, STAGES = 3;  // as in table.py

// A warp's tile has 16 DOWN rows and 8 ACROSS columns, and a block's has WARPS_DOWN of those below each other.
template <class Sum>
struct TileOf {
  static constexpr int DOWN = 2, ACROSS = sizeof(Sum) == 16 ? 2 : 4, WARPS_DOWN = ACROSS;
  static constexpr int HIGH = 16 * DOWN, WIDE = 8 * ACROSS;
  static constexpr int ROWS = WARPS_DOWN * HIGH, COLUMNS = BLOCK / WARP / WARPS_DOWN * WIDE;
};

template <class In, class Sum, class Out>
struct Arrays {
  const In* inputs[2];
  Out* output;
  bool conjugate_b, conjugate_c;  // conj(a) b = conj(a conj(b))
  const Factor &alpha, &beta;
  bool adds;

  __device__ Writer<Sum, Out> writer() const {
    const double one = is_integer<Sum> ? same_bits<double>(uint64(1)) : 1.0;
    return {alpha, adds ? Factor{one, 0, nullptr, 0} : beta};
  }
};

template <class Index, int INPUTS, class In, class Sum, class Out>
__device__ void sum_elements(Products<Index, INPUTS>& products, const Arrays<In, Sum, Out>& arrays) {
  const int lanes = products.table.term_lanes, shift = __ffs(lanes) - 1, own = lane_index() & (lanes - 1);
  const Index count = products.volume(products.kept()), at_once = WARP >> shift;
  const Index first = products.warp * ELEMENTS_A_LANE * at_once + (lane_index() >> shift);
  Index numbers[ELEMENTS_A_LANE];
#pragma unroll
  for (int item = 0; item < ELEMENTS_A_LANE; ++item) numbers[item] = smaller(first + item * at_once, count - 1);

  Sum sums[ELEMENTS_A_LANE] = {};
  while (products.next()) {
    Index lines[INPUTS][ELEMENTS_A_LANE] = {};
    products.template locate<0>(products.kept(), numbers, lines);
    const In *a = arrays.inputs[0] + products.offsets[0], *b = arrays.inputs[1] + products.offsets[INPUTS - 1];
    for (Index start = products.begin; start < products.end; start += WARP) {
      const int length = smaller<Index>(products.end - start, WARP);
      const Index term_numbers[1] = {start + smaller(lane_index(), length - 1)};
      Index terms[INPUTS][1] = {};
      products.template locate<0>(products.terms(), term_numbers, terms);
#pragma unroll 2
      for (int term = own; term - own < length; term += lanes) {
        const Index in_a = from_lane(terms[0][0], term), in_b = from_lane(terms[INPUTS - 1][0], term);
        if (term >= length) continue;
#pragma unroll
        for (int item = 0; item < ELEMENTS_A_LANE; ++item) {
          const Sum factor = convert<Sum>(a[lines[0][item] + in_a]);
          if constexpr (INPUTS == 1) {
            sums[item] = sums[item] + factor;
          } else {
            const Sum other = conjugate_if(arrays.conjugate_b, convert<Sum>(b[lines[1][item] + in_b]));
            sums[item] = multiply_add(factor, other, sums[item]);
          }
        }
      }
    }
  }

  Index places[1][ELEMENTS_A_LANE] = {};
  products.template locate<INPUTS>(products.kept(), numbers, places);
  const Writer<Sum, Out> write = arrays.writer();
#pragma unroll
  for (int item = 0; item < ELEMENTS_A_LANE; ++item) {
    const Sum sum = conjugate_if(arrays.conjugate_c, group_sum(sums[item], lanes));
    if (!own && first + item * at_once < count) write(arrays.output + products.offsets[INPUTS] + places[0][item], sum);
  }
}

// A tile's place in its block. Neighbouring tiles share the lines of the block's longer side.
template <class Index>
struct TilePlace {
  const Products<Index, 2>& products;
  Index row, column, batch;
  int high, wide;  // the lines that lie inside

  __device__ TilePlace(const Products<Index, 2>& products, Index tile, int most_high, int most_wide)
      : products(products) {
    const Index rows = products.volume(products.table.rows), columns = products.volume(products.table.columns);
    const Index down = (rows - 1) / most_high + 1, across = (columns - 1) / most_wide + 1;
    const Index fastest = smaller(down, across), slowest = larger(down, across), rest = tile / fastest;
    batch = rest / slowest;
    const Index fast = tile - rest * fastest, slow = rest - batch * slowest;
    row = (down <= across ? fast : slow) * most_high, column = (down <= across ? slow : fast) * most_wide;
    high = smaller<Index>(rows - row, most_high), wide = smaller<Index>(columns - column, most_wide);
  }

  // A line outside the block stands for the last one, and its sums are dropped.
  template <int TENSOR>
  __device__ Index row_offset(int line) const {
    return products.template offset_in<TENSOR>(products.table.rows, row + smaller(line, high - 1)) +
           products.template offset_in<TENSOR>(products.table.batches, batch);
  }

  template <int TENSOR>
  __device__ Index column_offset(int line) const {
    const Index own = products.template offset_in<TENSOR>(products.table.columns, column + smaller(line, wide - 1));
    return TENSOR == 1 ? own + products.template offset_in<TENSOR>(products.table.batches, batch) : own;
  }
};

// Adds four terms, of which each lane has one, to sums that lie as on tensor cores.
template <class T, int DOWN, int ACROSS>
__device__ void add_four_terms(const T (&a)[2 * DOWN], const T (&b)[ACROSS], T (&sums)[DOWN][ACROSS][4], int high,
                               int wide) {
  if constexpr (has_tensor_cores<T>) {
#pragma unroll
    for (int j = 0; j < ACROSS; ++j) {
#pragma unroll
      for (int i = 0; i < DOWN; ++i)
        if (16 * i < high && 8 * j < wide) tensor_core_product<T>({a[2 * i]}, {a[2 * i + 1]}, {b[j]}, sums[i][j]);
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
        const T column = from_lane(b[j / 2], lane_index() % 4 * 8 + j % 2 * 4 + term);
#pragma unroll
        for (int i = 0; i < 2 * DOWN; ++i) {
          T& sum = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
          sum = multiply_add(rows[i], column, sum);
        }
      }
    }
  }
}

template <class Index, class T>
__device__ void multiply_warp_tile(Products<Index, 2>& products, const Arrays<T, T, T>& arrays) {
  using Tile = TileOf<T>;
  constexpr int DOWN = Tile::DOWN, ACROSS = Tile::ACROSS, FOURS = sizeof(T) == 16 ? 1 : 2;
  const TilePlace<Index> tile(products, products.warp, Tile::HIGH, Tile::WIDE);
  const int lane = lane_index(), group = lane / 4, quarter = lane % 4;

  T sums[DOWN][ACROSS][4] = {};
  while (products.next()) {
    const Index own_row = tile.template row_offset<0>(lane), own_column = tile.template column_offset<1>(lane);
    Index rows[2 * DOWN], columns[ACROSS];
#pragma unroll
    for (int i = 0; i < 2 * DOWN; ++i) rows[i] = from_lane(own_row, 8 * i + group);
#pragma unroll
    for (int j = 0; j < ACROSS; ++j) columns[j] = from_lane(own_column, 8 * j + group);
    const T *first_a = arrays.inputs[0] + products.offsets[0], *first_b = arrays.inputs[1] + products.offsets[1];
    for (Index start = products.begin; start < products.end; start += WARP) {
      const int length = smaller<Index>(products.end - start, WARP);
      const Index term_numbers[1] = {start + smaller(lane, length - 1)};
      Index terms[2][1] = {};
      products.template locate<0>(products.terms(), term_numbers, terms);
#pragma unroll 1
      for (int first = 0; first < length; first += 4 * FOURS) {
        T a[FOURS][2 * DOWN], b[FOURS][ACROSS];
#pragma unroll
        for (int four = 0; four < FOURS; ++four) {
          const int term = first + 4 * four + quarter;
          const T *in_a = first_a + from_lane(terms[0][0], term), *in_b = first_b + from_lane(terms[1][0], term);
#pragma unroll
          for (int i = 0; i < 2 * DOWN; ++i)
            a[four][i] = term < length && 8 * i < tile.high ? load_cached(in_a + rows[i]) : T{};
#pragma unroll
          for (int j = 0; j < ACROSS; ++j)
            b[four][j] = term < length && 8 * j < tile.wide ? load_cached(in_b + columns[j]) : T{};
        }
#pragma unroll
        for (int four = 0; four < FOURS; ++four) {
#pragma unroll
          for (int j = 0; j < ACROSS; ++j) b[four][j] = conjugate_if(arrays.conjugate_b, b[four][j]);
          if (!four || first + 4 * four < length) add_four_terms<T, DOWN, ACROSS>(a[four], b[four], sums, tile.high, tile.wide);
        }
      }
    }
  }

  const Index own_row = tile.template row_offset<2>(lane), own_column = tile.template column_offset<2>(lane);
  const Writer<T, T> write = arrays.writer();
  Index columns[2 * ACROSS];
#pragma unroll
  for (int j = 0; j < 2 * ACROSS; ++j) columns[j] = from_lane(own_column, j / 2 * 8 + 2 * quarter + j % 2);
#pragma unroll
  for (int i = 0; i < 2 * DOWN; ++i) {
    if (8 * i >= tile.high) break;
    T* row = arrays.output + products.offsets[2] + from_lane(own_row, 8 * i + group);
#pragma unroll
    for (int j = 0; j < 2 * ACROSS; ++j)
      if (8 * i + group < tile.high && j / 2 * 8 + 2 * quarter + j % 2 < tile.wide)
        write(row + columns[j], conjugate_if(arrays.conjugate_c, sums[i / 2][j / 2][i % 2 * 2 + j % 2]));
  }
}

template <class Index, class T>
__device__ void multiply_block_tile(Products<Index, 2>& products, const Arrays<T, T, T>& arrays) {
  using Tile = TileOf<T>;
  using A = Panel<T, Tile::ROWS, has_tensor_cores<T>>;
  using B = Panel<T, Tile::COLUMNS, has_tensor_cores<T>>;
  constexpr int ROWS = Tile::ROWS, LINES = ROWS + Tile::COLUMNS;
  __shared__ Index lines[LINES];
  T* stages = reinterpret_cast<T*>(launch_shared_memory());
  const BlockTable& table = products.table;
  const A a_panel{table.panels[0]};
  const B b_panel{table.panels[1]};
  const TilePlace<Index> tile(products, products.warp / (BLOCK / WARP), ROWS, Tile::COLUMNS);
  const int warp = warp_in_block(), slot = threadIdx.x, stage_size = table.stage_size;
  const int row = warp % Tile::WARPS_DOWN * Tile::HIGH, column = warp / Tile::WARPS_DOWN * Tile::WIDE;
  const bool is_inside = row < tile.high && column < tile.wide;

  auto sums = warp_product<T, T, Tile::DOWN, Tile::ACROSS>(a_panel, b_panel, row, column);
  while (products.next()) {
    __syncthreads();
    if (warp < ROWS / WARP) lines[slot] = tile.template row_offset<0>(slot);
    else if (warp < LINES / WARP) lines[slot] = tile.template column_offset<1>(slot - ROWS);
    __syncthreads();

    Gather<T, T, A, false> a(arrays.inputs[0] + products.offsets[0], a_panel);
    Gather<T, T, B, false> b(arrays.inputs[1] + products.offsets[1], b_panel);
    const Index begin = products.begin, end = products.end;
    Index terms[2][1];
    const auto fetch = [&](Index first, int stage) {
      if (first < end) {
        const int half = (first - begin) & DEPTH;  // each lane locates one term of two panels
        if (!half) {
          const Index term_numbers[1] = {smaller<Index>(first + lane_index(), end - 1)};
          terms[0][0] = terms[1][0] = 0;
          products.template locate<0>(products.terms(), term_numbers, terms);
        }
        a.fill(stages + stage * stage_size, lines, from_lane(terms[0][0], half + a.term), first + a.term < end);
        b.fill(stages + stage * stage_size, lines + ROWS, from_lane(terms[1][0], half + b.term), first + b.term < end);
      }
      end_group_of_copies();
    };
#pragma unroll 1
    for (int stage = 0; stage < STAGES - 1; ++stage) fetch(begin + stage * DEPTH, stage);
    int stage = 0;
    for (Index first = begin; first < end; first += DEPTH) {
      wait_for_copies<STAGES - 2>();
      __syncthreads();
      const T* panels = stages + stage * stage_size;
      if (is_inside) sums.add_eight_terms(panels, 0, arrays.conjugate_b);
      fetch(first + (STAGES - 1) * DEPTH, stage ? stage - 1 : STAGES - 1);
      if (is_inside && first + 8 < end) sums.add_eight_terms(panels, 8, arrays.conjugate_b);
      stage = stage == STAGES - 1 ? 0 : stage + 1;
    }
  }

  if (!is_inside) return;
  const Index own_row = tile.template row_offset<2>(row + lane_index());
  const Index own_column = tile.template column_offset<2>(column + lane_index());
  const Writer<T, T> write = arrays.writer();
  Index columns[2 * Tile::ACROSS];
#pragma unroll
  for (int j = 0; j < 2 * Tile::ACROSS; ++j) columns[j] = from_lane(own_column, sums.column_of(0, j));
#pragma unroll
  for (int i = 0; i < 2 * Tile::DOWN; ++i) {
    T* target = arrays.output + products.offsets[2] + from_lane(own_row, sums.row_of(0, i));
#pragma unroll
    for (int j = 0; j < 2 * Tile::ACROSS; ++j)
      if (sums.row_of(row, i) < tile.high && sums.column_of(column, j) < tile.wide)
        write(target + columns[j], conjugate_if(arrays.conjugate_c, sums.sum(i, j)));
  }
}

// Without HAS_TILES it needs half the registers, so that more warps hide the waits of the elements.
template <class Index, int INPUTS, class In, class Sum, class Out, int HAS_TILES>
__global__ void __launch_bounds__(BLOCK, resident_blocks(BLOCK, HAS_TILES ? 2 : sizeof(Sum) == 16 ? 3 : 4))
block_sparse(const __grid_constant__ Operands<INPUTS> operands, const __grid_constant__ BlockTable table) {
  const int part = table.parts > 1 ? blockIdx.x / unsigned(table.part_blocks) : 0;
  const int64 warp = (blockIdx.x - part * table.part_blocks) * (BLOCK / WARP) + warp_in_block();
  if (warp >= table.firsts[table.blocks]) return;
  Products<Index, INPUTS> products(table, part, warp);

  const In *first = static_cast<const In*>(operands.inputs[0]), *last = static_cast<const In*>(operands.inputs[INPUTS - 1]);
  const bool conjugate_a = table.conjugated & 1, conjugate_b = table.conjugated & 2;
  const Arrays<In, Sum, Out> arrays{{table.swapped ? last : first, table.swapped ? first : last},
                                    static_cast<Out*>(operands.output),
                                    conjugate_a != conjugate_b,
                                    conjugate_a,
                                    operands.alpha,
                                    operands.beta,
                                    bool(table.adds)};
  if constexpr (HAS_TILES) {
    if (products.path == BLOCK_TILES) return multiply_block_tile(products, arrays);
    if (products.path == WARP_TILES) return multiply_warp_tile(products, arrays);
  }
  sum_elements(products, arrays);
}
