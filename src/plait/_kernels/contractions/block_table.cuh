// A warp's way through the table of a contraction of blocks. The fields are those that native/blocks/table.py writes.
//
// Extents and strides are data, and differ from block to block. Lane m holds those of mode m, so a record takes one
// load. The kept modes come first, and then the terms, each fastest first. A space is a mask of modes.
#pragma once
#include "panel.cuh"
#include "warp.cuh"

template <class Index>
struct BlockTable {
  const Index* firsts;     // for each output block, the number of its first warp; and then the end
  const Index* outputs;    // records: offset, first product, end of the products, path, strides, extents
  const Index* inputs[2];  // records: offset, strides, extents
  const Index* factors;    // for each product, its block of each input
  const Index* ends;       // for each product, the terms of all those before it; only with several parts
  int64 warps, part_stride;  // in all; between the results of a sum's parts
  alignas(8) int blocks, kept, modes;
  alignas(8) unsigned rows, columns, batches;  // masks
  alignas(8) int swapped;                      // whether the table's first input is the launch's second
  alignas(8) int conjugated;                   // a bit for each of the table's inputs
  alignas(8) int adds;                         // whether beta counts as 1
  alignas(8) int term_lanes;                   // that share a sum on the path of elements
  alignas(8) int parts, part_blocks;           // into which each sum is cut, and the thread blocks of each
  PanelLayout panels[2];
  int64 stage_size;
};

enum Path { STRIPS, TALL_TILES, WARP_TILES, BLOCK_TILES };

__device__ inline unsigned first_bits(int count) { return (1u << count) - 1; }

// How many of the `count` rising numbers are at most `target`. A round divides the range by 32.
template <class Index>
__device__ int count_up_to(Index target, const Index* numbers, int count) {
  unsigned found = 0;
  for (int shift = (31 - __clz(count | 1)) / 5 * 5; shift >= 0; shift -= 5) {
    const uint64 probe = found + (uint64(lane_index() + 1) << shift) - 1;
    found += __popc(__ballot_sync(ALL_LANES, probe < count && numbers[probe] <= target)) << shift;
  }
  return found;
}

// One output block, and its products in turn.
template <class Index, int INPUTS>
struct Products {
  static constexpr int OUTPUT = INPUTS;
  const BlockTable<Index>& table;
  Path path;
  Index warp;                 // its number among those of this block
  Index offsets[INPUTS + 1];  // of the current product's blocks
  Index begin, end;           // its terms that belong to this part

  // What steers a loop goes through a shuffle, from which the compiler learns that the lanes cannot diverge.
  __device__ Products(const BlockTable<Index>& table, int part, Index own_warp) : table(table) {
    const int block = count_up_to(own_warp, table.firsts + 1, table.blocks);
    const int kept = table.kept, mode = lane_index();
    const Index* record = table.outputs + int64(block) * (4 + 2 * kept);
    const Index head = record[mode % 4];
    warp = from_lane(own_warp - table.firsts[block], 0);
    strides[OUTPUT] = mode < kept ? record[4 + mode] : 0;
    extent = mode < kept ? record[4 + kept + mode] : 1;
    inverse = inverse_of(extent);
    offsets[OUTPUT] = from_lane(head, 0) + part * Index(table.part_stride);
    product = from_lane(head, 1), last = from_lane(head, 2), path = Path(from_lane(head, 3));
    if (table.parts > 1) {
      const Index before = from_lane(table.ends[product], 0), terms = from_lane(table.ends[last], 0) - before;
      const Index share = (terms - 1) / Index(table.parts) + 1;
      low = before + smaller<int64>(int64(share) * part, terms), high = low + smaller(share, before + terms - low);
      product += count_up_to(low, table.ends + product + 1, last - product);
    }
    look_ahead();
  }

  // Moves on to the next product, if there is one.
  __device__ bool next() {
    if (product >= last) return false;
    const int modes = table.modes, mode = lane_index();
    const bool is_term = mode >= table.kept && mode < modes;
#pragma unroll
    for (int input = 0; input < INPUTS; ++input) {
      const Index* record = table.inputs[input] + int64(coming[input]) * (1 + 2 * modes);
      offsets[input] = record[0];
      strides[input] = mode < modes ? record[1 + mode] : 0;
      extent = is_term && input == table.swapped ? record[1 + modes + mode] : extent;
    }
    const Index before = table.parts > 1 ? from_lane(table.ends[product], 0) : 0;
    ++product;
    look_ahead();
    if (modes - table.kept > 1) inverse = inverse_of(extent);
    begin = 0, end = volume(terms());
    if (table.parts > 1) begin = larger<Index>(low - before, 0), end = smaller(high - before, end);
    return table.parts == 1 || before < high;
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

 private:
  Index extent, strides[INPUTS + 1];
  unsigned inverse;
  int product, last, coming[INPUTS];
  Index low = 0, high = 0;

  __device__ static unsigned inverse_of(Index value) { return ~0u / larger(unsigned(value), 1u); }

  __device__ void look_ahead() {
#pragma unroll
    for (int input = 0; input < INPUTS; ++input)
      coming[input] = table.factors[INPUTS * int64(smaller(product, last - 1)) + input];
  }

  // Leaves the remainder in `number`. Below 2^31, the product with the inverse is at most one short.
  __device__ static Index take_quotient(Index& number, Index divisor, unsigned factor) {
    Index quotient = sizeof(Index) == 4 ? Index(uint64(unsigned(number)) * factor >> 32) : number / divisor;
    number -= quotient * divisor;
    const bool is_short = number >= divisor;
    number -= is_short ? divisor : 0;
    return quotient + is_short;
  }
};
