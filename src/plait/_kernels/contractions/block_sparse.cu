// C = alpha * (the sum of each block's products A B) + beta * C, for all blocks of a block tensor in one launch.
//
// The table gives each output block a range of warps. One instance of the kernel is for steps of tiny blocks, and for
// those with one input: a lane sums a few elements, or several lanes share a long sum. The other has these paths:
// - Strips, for very few columns: a lane has whole rows, and takes plain multiply-adds.
// - Warp tiles: a warp loads its factors straight into registers. It waits for no other warp, so uneven blocks waste
//   little. Blocks of few columns take tall tiles.
// - Block tiles, for large blocks: the warps share panels in shared memory, as in tiles.cu.
// Tiles of 64-bit parts use tensor cores. An output's terms are added in the table's order, with no atomics, so
// repeated runs agree bit for bit.
//
// Blocks that share a factor each read it for themselves, from the cache. Transposing moves single elements.
#include "block_table.cuh"
#include "operands.cuh"
#include "resident.cuh"
#include "warp_sums.cuh"

constexpr int ELEMENTS_A_LANE = 4, STAGES = 3;  // as in paths.py

// A warp's tile has 16 DOWN rows and 8 ACROSS columns, and a block's has WARPS_DOWN of those below each other.
template <class Sum>
struct TileOf {
  static constexpr int DOWN = 2, ACROSS = sizeof(Sum) == 16 ? 2 : 4, WARPS_DOWN = ACROSS;
  static constexpr int HIGH = 16 * DOWN, WIDE = 8 * ACROSS;
  static constexpr int ROWS = WARPS_DOWN * HIGH, COLUMNS = BLOCK / WARP / WARPS_DOWN * WIDE;
  static constexpr int TALL_DOWN = sizeof(Sum) == 16 ? 3 : 4;  // of a tall tile, which is half as wide
  static constexpr int STRIP_ROWS = sizeof(Sum) == 16 ? 96 : 192, STRIP_COLUMNS = 4;
};

template <class In, class Sum, class Out>
struct Arrays {
  const In* inputs[2];
  Out* output;
  bool conjugate_b, conjugate_c;  // conj(a) b = conj(a conj(b))
  const Factor &alpha, &beta;
  bool adds;

  __device__ static double one() { return is_integer<Sum> ? same_bits<double>(uint64(1)) : 1.0; }

  __device__ bool has_scalars() const {
    const bool is_one = same_bits<uint64>(alpha.re) == same_bits<uint64>(one()) && alpha.im == 0 && !alpha.address;
    return adds || !is_one || same_bits<uint64>(beta.re) || beta.im != 0 || beta.address;
  }

  __device__ Writer<Sum, Out> writer() const { return {alpha, adds ? Factor{one(), 0, nullptr, 0} : beta}; }
};

// The sum is unsigned, or the compiler would keep one of its terms in bytes, in twice the registers.
template <class T, class Index>
__device__ T* element(T* array, Index first, Index second) {
  return array + (Word<Index>(first) + Word<Index>(second));
}

// Stores as `Writer` does when alpha is 1 and beta is 0, with a fraction of the instructions.
struct PlainWriter {
  template <class Out, class Sum>
  __device__ void operator()(Out* target, Sum sum) const { *target = convert<Out>(sum); }
};

template <class Index, int INPUTS, class In, class Sum, class Out>
__device__ void sum_elements(Products<Index, INPUTS>& products, const Arrays<In, Sum, Out>& arrays) {
  constexpr int ITEMS = ELEMENTS_A_LANE;
  const int lanes = products.table.term_lanes, shift = __ffs(lanes) - 1, own = lane_index() & (lanes - 1);
  const Index count = products.volume(products.kept()), at_once = WARP >> shift;
  const Index first = products.warp * ITEMS * at_once + (lane_index() >> shift);
  Index numbers[ITEMS];
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) numbers[item] = smaller(first + item * at_once, count - 1);

  Sum sums[ITEMS] = {};
  while (products.next()) {
    Index lines[INPUTS][ITEMS] = {};
    products.template locate<0>(products.kept(), numbers, lines);
    for (Index start = products.begin; start < products.end; start += WARP) {
      const int length = smaller<Index>(products.end - start, WARP);
      const Index term_numbers[1] = {start + smaller(lane_index(), length - 1)};
      Index terms[INPUTS][1];
#pragma unroll
      for (int input = 0; input < INPUTS; ++input) terms[input][0] = products.offsets[input];
      products.template locate<0>(products.terms(), term_numbers, terms);
#pragma unroll 2
      for (int done = 0; done < length; done += lanes) {
        const Index in_a = from_lane(terms[0][0], done + own), in_b = from_lane(terms[INPUTS - 1][0], done + own);
#pragma unroll
        for (int item = 0; item < ITEMS; ++item) {
          Sum sum = convert<Sum>(load_cached(element(arrays.inputs[0], in_a, lines[0][item])));
          if constexpr (INPUTS == 1) {
            sum = sums[item] + sum;
          } else {
            const Sum other = convert<Sum>(load_cached(element(arrays.inputs[1], in_b, lines[1][item])));
            sum = multiply_add(sum, conjugate_if(arrays.conjugate_b, other), sums[item]);
          }
          if (done + own < length) sums[item] = sum;
        }
      }
    }
  }

  Index places[1][ITEMS] = {};
  products.template locate<INPUTS>(products.kept(), numbers, places);
  for (int distance = lanes / 2; distance; distance /= 2) {
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) sums[item] = sums[item] + from_lane_at_xor(sums[item], distance);
  }
  Out* output = arrays.output + products.offsets[INPUTS];
  const Writer<Sum, Out> write = arrays.writer();
#pragma unroll
  for (int item = 0; item < ITEMS; ++item)
    if (!own && first + item * at_once < count)
      write(output + places[0][item], conjugate_if(arrays.conjugate_c, sums[item]));
}

// A tile's place in its block. Neighbouring tiles share the lines of the block's longer side.
template <class Index>
struct TilePlace {
  const Products<Index, 2>& products;
  Index row, column, batch = 0;
  int high, wide;  // the lines that lie inside

  __device__ TilePlace(const Products<Index, 2>& products, Index tile, int most_high, int most_wide)
      : products(products) {
    const Index rows = products.volume(products.table.rows), columns = products.volume(products.table.columns);
    const Index down = Word<Index>(rows - 1) / most_high + 1, across = Word<Index>(columns - 1) / most_wide + 1;
    const Index fastest = smaller(down, across), slowest = larger(down, across);
    Index slow = fastest == 1 ? tile : Word<Index>(tile) / Word<Index>(fastest);
    const Index fast = tile - slow * fastest;
    if (products.table.batches) batch = slow / slowest, slow -= batch * slowest;
    row = (down <= across ? fast : slow) * most_high, column = (down <= across ? slow : fast) * most_wide;
    high = smaller<Index>(rows - row, most_high), wide = smaller<Index>(columns - column, most_wide);
  }

  // Gives the offsets in a tensor of the rows `line`, `line` + 32 and so on, or with COLUMNS of those columns.
  // A line outside the block stands for the last one, and its sums are dropped.
  template <int TENSOR, bool COLUMNS, int ITEMS>
  __device__ void locate(int line, Index (&found)[1][ITEMS]) const {
    Index numbers[ITEMS], start[1][1] = {};
    if constexpr (TENSOR == 1 || !COLUMNS) {  // the output's rows have its start, and so its columns do not
      const Index batches[1] = {batch};
      start[0][0] = products.offsets[TENSOR];
      products.template locate<TENSOR>(products.table.batches, batches, start);
    }
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
      numbers[item] = (COLUMNS ? column : row) + smaller(line + WARP * item, (COLUMNS ? wide : high) - 1);
      found[0][item] = start[0][0];
    }
    products.template locate<TENSOR>(COLUMNS ? products.table.columns : products.table.rows, numbers, found);
  }
};

// Stores the sums of a warp whose share of the tile starts at `row` and `column`.
template <int DOWN, int ACROSS, class Index, class T, class Sums, class Write>
__device__ void store_sums(const TilePlace<Index>& tile, const Arrays<T, T, T>& arrays, const Sums& sums, int row,
                           int column, const Write& write) {
  Index own_rows[1][(DOWN + 1) / 2], own_column[1][1], columns[2 * ACROSS];
  tile.template locate<2, false>(row + lane_index(), own_rows);
  tile.template locate<2, true>(column + lane_index(), own_column);
#pragma unroll
  for (int j = 0; j < 2 * ACROSS; ++j) columns[j] = from_lane(own_column[0][0], sums.column_of(0, j));
#pragma unroll
  for (int i = 0; i < 2 * DOWN; ++i) {
    const Index target = from_lane(own_rows[0][i / 4], sums.row_of(0, i) % WARP);
#pragma unroll
    for (int j = 0; j < 2 * ACROSS; ++j)
      if (sums.row_of(row, i) < tile.high && sums.column_of(column, j) < tile.wide)
        write(element(arrays.output, target, columns[j]), conjugate_if(arrays.conjugate_c, sums.sum(i, j)));
  }
}

// Also brings the 256 bytes around the address to the second cache, where the next terms will find them.
template <class T>
__device__ T load_ahead(const T* address) {
#if __CUDA_ARCH__ >= 800
  Word<T> word;
  if constexpr (sizeof(T) == 4) asm("ld.global.nc.L2::256B.b32 %0, [%1];" : "=r"(word) : "l"(address));
  else if constexpr (sizeof(T) == 8) asm("ld.global.nc.L2::256B.b64 %0, [%1];" : "=l"(word) : "l"(address));
  else asm("ld.global.nc.L2::256B.v2.b64 {%0, %1}, [%2];" : "=l"(word.x), "=l"(word.y) : "l"(address));
  return same_bits<T>(word);
#else
  return load_cached(address);
#endif
}

template <class T, int COUNT>
__device__ void clear_if(bool is_outside, T (&factors)[COUNT]) {
#pragma unroll
  for (int each = 0; each < COUNT; ++each) factors[each] = is_outside ? T{} : factors[each];
}

template <int DOWN, int ACROSS, class Index, class T>
__device__ void multiply_warp_tile(Products<Index, 2>& products, const Arrays<T, T, T>& arrays) {
  constexpr int FOURS = (2 * DOWN + ACROSS) * sizeof(T) > 64 ? 1 : 2;  // whose factors the registers hold at once
  const TilePlace<Index> tile(products, products.warp, 16 * DOWN, 8 * ACROSS);
  const int lane = lane_index();

  WarpSums<T, DOWN, ACROSS, (DOWN > 2)> own;
  while (products.next()) {
    Index own_rows[1][(DOWN + 1) / 2], own_column[1][1], rows[2 * DOWN], columns[ACROSS];
    tile.template locate<0, false>(lane, own_rows);
    tile.template locate<1, true>(lane, own_column);
#pragma unroll
    for (int i = 0; i < 2 * DOWN; ++i) rows[i] = from_lane(own_rows[0][i / 4], own.row_of(0, i % 4));
#pragma unroll
    for (int j = 0; j < ACROSS; ++j) columns[j] = from_lane(own_column[0][0], own.given_column(j));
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
          const int term = first + 4 * four + lane % 4;
          const Index in_a = from_lane(terms[0][0], term);
          const Index in_b = from_lane(terms[1][0], term);
#pragma unroll
          for (int i = 0; i < 2 * DOWN; ++i) a[four][i] = load_ahead(element(arrays.inputs[0], in_a, rows[i]));
#pragma unroll
          for (int j = 0; j < ACROSS; ++j) b[four][j] = load_cached(element(arrays.inputs[1], in_b, columns[j]));
        }
#pragma unroll
        for (int four = 0; four < FOURS; ++four) {
          const int left = length - first - 4 * four;
          if (four && left <= 0) break;
          if (left < 4) clear_if(lane % 4 >= left, a[four]), clear_if(lane % 4 >= left, b[four]);
          own.add_four_terms(a[four], b[four], arrays.conjugate_b, tile.wide);
        }
      }
    }
  }
  // Complex sums that went straight to a store would have to lie as it wants them, and be moved for each product.
  if (is_complex<T> || arrays.has_scalars()) store_sums<DOWN, ACROSS>(tile, arrays, own, 0, 0, arrays.writer());
  else store_sums<DOWN, ACROSS>(tile, arrays, own, 0, 0, PlainWriter());
}

// A lane has every 32nd row of a long strip, and all its columns. So loads and stores run along the rows.
template <class Index, class T>
__device__ void multiply_strip(Products<Index, 2>& products, const Arrays<T, T, T>& arrays) {
  constexpr int ROWS = TileOf<T>::STRIP_ROWS / WARP, COLUMNS = TileOf<T>::STRIP_COLUMNS;
  const TilePlace<Index> tile(products, products.warp, WARP * ROWS, COLUMNS);
  const int lane = lane_index();

  T sums[ROWS][COLUMNS] = {};
  Index rows[1][ROWS], own_column[1][1];
  while (products.next()) {
    tile.template locate<0, false>(lane, rows);
    tile.template locate<1, true>(lane % COLUMNS, own_column);
    for (Index start = products.begin; start < products.end; start += WARP / COLUMNS) {
      const int length = smaller<Index>(products.end - start, WARP / COLUMNS);
      const Index term_numbers[1] = {start + smaller(lane / COLUMNS, length - 1)};
      Index terms[2][1] = {};
      products.template locate<0>(products.terms(), term_numbers, terms);
      const T own_b = load_cached(arrays.inputs[1] + (own_column[0][0] + terms[1][0]));
#pragma unroll 1
      for (int term = 0; term < length; term += 2) {
        T a[2][ROWS];
#pragma unroll
        for (int each = 0; each < 2; ++each) {
          const Index in_a = from_lane(terms[0][0], COLUMNS * (term + each));
#pragma unroll
          for (int i = 0; i < ROWS; ++i) a[each][i] = load_cached(element(arrays.inputs[0], in_a, rows[0][i]));
        }
#pragma unroll
        for (int each = 0; each < 2 && term + each < length; ++each) {
#pragma unroll
          for (int j = 0; j < COLUMNS; ++j) {
            const T b = conjugate_if(arrays.conjugate_b, from_lane(own_b, COLUMNS * (term + each) + j));
#pragma unroll
            for (int i = 0; i < ROWS; ++i) sums[i][j] = multiply_add(a[each][i], b, sums[i][j]);
          }
        }
      }
    }
  }

  tile.template locate<2, false>(lane, rows);
  tile.template locate<2, true>(lane, own_column);
  const Writer<T, T> write = arrays.writer();
#pragma unroll
  for (int j = 0; j < COLUMNS && j < tile.wide; ++j) {
    const Index target = from_lane(own_column[0][0], j);
#pragma unroll
    for (int i = 0; i < ROWS; ++i)
      if (lane + WARP * i < tile.high)
        write(element(arrays.output, target, rows[0][i]), conjugate_if(arrays.conjugate_c, sums[i][j]));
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
  const BlockTable<Index>& table = products.table;
  const A a_panel{table.panels[0]};
  const B b_panel{table.panels[1]};
  const TilePlace<Index> tile(products, products.warp / (BLOCK / WARP), ROWS, Tile::COLUMNS);
  const int warp = warp_in_block(), slot = threadIdx.x, stage_size = table.stage_size;
  const int row = warp % Tile::WARPS_DOWN * Tile::HIGH, column = warp / Tile::WARPS_DOWN * Tile::WIDE;
  const bool is_inside = row < tile.high && column < tile.wide;

  auto sums = panel_sums<T, Tile::DOWN, Tile::ACROSS>(a_panel, b_panel, row, column);
  while (products.next()) {
    Index own[1][1];
    if (warp < ROWS / WARP) tile.template locate<0, false>(slot, own);
    else tile.template locate<1, true>(slot - ROWS, own);
    __syncthreads();
    if (slot < LINES) lines[slot] = own[0][0];
    __syncthreads();

    Gather<T, T, A, false> a(arrays.inputs[0], a_panel);
    Gather<T, T, B, false> b(arrays.inputs[1], b_panel);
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

  if (is_inside) store_sums<Tile::DOWN, Tile::ACROSS>(tile, arrays, sums, row, column, arrays.writer());
}

// Without HAS_TILES it needs half the registers, so that more warps hide the waits of the elements.
template <class Index, int INPUTS, class In, class Sum, class Out, int HAS_TILES>
__global__ void __launch_bounds__(BLOCK, resident_blocks(BLOCK, HAS_TILES ? 2 : sizeof(Sum) == 16 ? 3 : 4))
block_sparse(const __grid_constant__ Operands<INPUTS> operands, const __grid_constant__ BlockTable<Index> table) {
  const int part = table.parts > 1 ? blockIdx.x / unsigned(table.part_blocks) : 0;
  const Index warp = Index(blockIdx.x - part * int(table.part_blocks)) * (BLOCK / WARP) + warp_in_block();
  if (warp >= table.warps) return;
  Products<Index, INPUTS> products(table, part, warp);

  const In* first = static_cast<const In*>(operands.inputs[0]);
  const In* last = static_cast<const In*>(operands.inputs[INPUTS - 1]);
  const bool conjugate_a = table.conjugated & 1, conjugate_b = table.conjugated & 2;
  const Arrays<In, Sum, Out> arrays{{table.swapped ? last : first, table.swapped ? first : last},
                                    static_cast<Out*>(operands.output),
                                    conjugate_a != conjugate_b,
                                    conjugate_a,
                                    operands.alpha,
                                    operands.beta,
                                    bool(table.adds)};
  if constexpr (HAS_TILES) {
    constexpr int DOWN = TileOf<Sum>::DOWN, ACROSS = TileOf<Sum>::ACROSS;
    if (products.path == BLOCK_TILES) multiply_block_tile(products, arrays);
    else if (products.path == WARP_TILES) multiply_warp_tile<DOWN, ACROSS>(products, arrays);
    else if (products.path == TALL_TILES) multiply_warp_tile<TileOf<Sum>::TALL_DOWN, ACROSS / 2>(products, arrays);
    else multiply_strip(products, arrays);
  } else {
    sum_elements(products, arrays);
  }
}
