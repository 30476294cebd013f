// A warp's way through the table of a contraction of blocks. The fields are those that native/blocks/table.py writes.
//
// Extents and strides are data, and differ from block to block. Lane m holds those of mode m, so a record takes one
// load. The kept modes come first, and then the terms, each fastest first. A space is a mask of modes.
#pragma once
#include "panel.cuh"
#include "warp.cuh"

struct BlockTable {
  const int64* firsts;     // for each output block, the number of its first warp; and then the end
  const int64* outputs;    // records: offset, first product, end of the products, path, strides, extents
  const int64* inputs[2];  // records: offset, strides, extents
  const int64* factors;    // for each product, its block of each input
  const int64* ends;       // for each product, the terms of all those before it; only with several parts
  int64 blocks, kept, modes;
  int64 rows, columns, batches;  // masks
  int64 swapped;                 // whether the table's first input is the launch's second
  int64 conjugated;              // a bit for each of the table's inputs
  int64 adds;                    // whether beta counts as 1
  int64 term_lanes;              // that share a sum on the path of elements
  int64 parts, part_blocks, part_stride;  // into which each sum is cut; their thread blocks; between their results
  PanelLayout panels[2];
  int64 stage_size;
};

enum Path { ELEMENTS, WARP_TILES, BLOCK_TILES };

__device__ inline unsigned first_bits(int count) { return count >= WARP ? ~0u : (1u << count) - 1; }

// One output block, and its products in turn.
template <class Index, int INPUTS>
struct Products {
  static constexpr int OUTPUT = INPUTS;
  const BlockTable& table;
  Path path;
  Index warp;                 // its number among those of this block
  int64 offsets[INPUTS + 1];  // of the current product's blocks
  Index begin, end;           // its terms that belong to this part

  __device__ Products(const BlockTable& table, int part, int64 own_warp) : table(table) {
    const int64* ends = table.firsts + 1;
    const int64 block = count_below(own_warp + 1, table.blocks, [ends](int64 at) { return ends[at]; });
    const int kept = table.kept, mode = lane_index();
    const int64* record = table.outputs + block * (4 + 2 * kept);
    warp = own_warp - table.firsts[block];
    offsets[OUTPUT] = record[0] + part * table.part_stride;
    product = record[1], last = record[2], path = Path(record[3]);
    strides[OUTPUT] = mode < kept ? record[4 + mode] : 0;
    set_extent(mode < kept ? record[4 + kept + mode] : 1);
    if (table.parts > 1) {
      const int64* before = table.ends + product;
      const int64 terms = table.ends[last] - before[0];
      low = before[0] + terms * part / table.parts, high = before[0] + terms * (part + 1) / table.parts;
      product += count_below(low + 1, last - product, [before](int64 at) { return before[at + 1]; });
    }
  }

  // Moves on to the next product, if there is one.
  __device__ bool next() {
    if (product >= last) return false;
    const int modes = table.modes, mode = lane_index();
#pragma unroll
    for (int input = 0; input < INPUTS; ++input) {
      const int64* record = table.inputs[input] + table.factors[INPUTS * int64(product) + input] * (1 + 2 * modes);
      offsets[input] = record[0];
      strides[input] = mode < modes ? record[1 + mode] : 0;
      if (input == table.swapped && mode >= table.kept && mode < modes) set_extent(record[1 + modes + mode]);
    }
    begin = 0, end = volume(terms());
    if (table.parts > 1) {
      const int64 before = table.ends[product];
      if (before >= high) return false;
      begin = larger<int64>(low - before, 0), end = smaller<int64>(high - before, end);
    }
    ++product;
    return true;
  }

  __device__ unsigned kept() const { return first_bits(table.kept); }
  __device__ unsigned terms() const { return first_bits(table.modes) & ~kept(); }

  __device__ Index volume(unsigned space) const {
    Index found = 1;
    for (; space; space &= space - 1) found *= from_lane(extent, __ffs(space) - 1);
    return found;
  }

  // Adds the offsets of each number of a space, in COUNT tensors from FIRST on.
  template <int FIRST, int COUNT, int ITEMS>
  __device__ void locate(unsigned space, const Index (&numbers)[ITEMS], Index (&found)[COUNT][ITEMS]) const {
    Index rest[ITEMS];
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) rest[item] = numbers[item];
#pragma unroll 1
    while (space) {
      const int mode = __ffs(space) - 1;
      space &= space - 1;
      Index coordinates[ITEMS];
#pragma unroll
      for (int item = 0; item < ITEMS; ++item) coordinates[item] = rest[item];
      if (space) {
        const Index divisor = from_lane(extent, mode);
        const unsigned factor = from_lane(inverse, mode);
#pragma unroll
        for (int item = 0; item < ITEMS; ++item) rest[item] = take_quotient(coordinates[item], divisor, factor);
      }
#pragma unroll
      for (int tensor = 0; tensor < COUNT; ++tensor) {
        const Index stride = from_lane(strides[FIRST + tensor], mode);
#pragma unroll
        for (int item = 0; item < ITEMS; ++item) found[tensor][item] += coordinates[item] * stride;
      }
    }
  }

  template <int TENSOR>
  __device__ Index offset_in(unsigned space, Index number) const {
    const Index numbers[1] = {number};
    Index found[1][1] = {};
    locate<TENSOR>(space, numbers, found);
    return found[0][0];
  }

 private:
  Index extent, strides[INPUTS + 1];
  unsigned inverse;
  int product, last;
  int64 low = 0, high = 0;

  __device__ void set_extent(Index value) { extent = value, inverse = ~0u / larger(unsigned(value), 1u); }

  // Leaves the remainder in `number`. Below 2^31, the product with the inverse is at most one short.
  __device__ static Index take_quotient(Index& number, Index divisor, unsigned factor) {
    Index quotient = sizeof(Index) == 4 ? Index(uint64(unsigned(number)) * factor >> 32) : number / divisor;
    number -= quotient * divisor;
    if (number >= divisor) number -= divisor, ++quotient;
    return quotient;
  }
};
