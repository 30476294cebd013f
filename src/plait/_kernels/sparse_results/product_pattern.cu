// The pattern of C = A B, with sorted rows. It runs twice: to count each row's entries, and to write their columns.
//
// A row of C is the union of the rows of B that A's row names, and each block takes BLOCK / `lanes` such rows.
//
//   Merging   A short row gets a group of `lanes` threads, each at the head of one row of B. The least head is the
//             next column, and all that hold it move on.
//   Hashing   A row of middling length gets a warp, which sets the columns' bits in a hash table of 32-bit words, and
//             sorts the words by counting. It gives up if the table fills.
//   Marking   Any other gets the whole block, which sets the columns' bits in shared memory and reads them in order.
//             Columns that are too far apart for one window take several.
//
// None needs global memory for the products, however many they are. Slow when long rows span many windows.
#include "csr.cuh"
#include "dealing.cuh"
#include "resident.cuh"

constexpr int MOST_MERGING_WORK = 4096;  // products times lanes, from which on hashing is faster
constexpr int MOST_HASHED_PRODUCTS = 8192, MOST_HASHED_ROWS_OF_B = 1024;
constexpr int WINDOW_WORDS = 8192;
constexpr int64 NO_COLUMN = 0x7fffffffffffffff;

// `columns` is null when counting. A group with no row passes an empty range.
// The size of a group becomes a constant, which unrolls the search for the least.
template <int LANES = WARP, class Index, class OutIndex>
__device__ int merge_row(Csr<Index> b, Index at, Index end, int lanes, OutIndex* columns) {
  if constexpr (LANES > 2)
    if (lanes < LANES) return merge_row<LANES / 2>(b, at, end, lanes, columns);
  constexpr Index ENDED = Index(NO_COLUMN >> (64 - 8 * sizeof(Index)));
  const auto advance = [&] { return at < end ? b.column(at++) : ENDED; };
  const bool writes = columns && threadIdx.x % LANES == 0;
  Index head = advance(), next = advance();  // loaded a step before it is needed
  int count = 0;
  while (__ballot_sync(ALL_LANES, head != ENDED)) {
    const Index least = warp_min(head, LANES);
    if (least == ENDED) continue;
    if (writes) columns[count] = least;
    ++count;
    if (head == least) head = next, next = advance();
  }
  return count;
}

// Of the 32 columns from 32 * (key - 1) on, those that a row has. A free slot is all zero.
template <class Index>
struct alignas(2 * sizeof(Index)) Hashed {
  Word<Index> key;
  unsigned bits;
};

// Gives -1 if the row is too long for it. `memory` is this warp's part of the window.
template <class Index, class OutIndex>
__device__ int hash_row(Csr<Index> a, Csr<Index> b, int64 row, OutIndex* columns, unsigned* memory) {
  using Key = Word<Index>;
  constexpr int SLOT_BITS = sizeof(Index) == 4 ? 9 : 8, SLOTS = 1 << SLOT_BITS;
  static_assert(SLOTS * sizeof(Hashed<Index>) == WINDOW_WORDS / (BLOCK / WARP) * sizeof(unsigned));
  Hashed<Index>* const table = reinterpret_cast<Hashed<Index>*>(memory);
  const Index a_start = a.start(row), a_end = a.end(row);
  if (a_end - a_start > MOST_HASHED_ROWS_OF_B) return -1;
  __syncwarp();
#pragma unroll
  for (int slot = lane_index(); slot < SLOTS; slot += WARP) table[slot] = {};
  __syncwarp();

  int words = 0, count = 0, all_products = 0;
  for (Index batch = a_start; batch < a_end; batch += WARP) {
    Index start = 0, end = 0;
    if (const Index entry = batch + lane_index(); entry < a_end)
      start = b.start(a.column(entry)), end = b.end(a.column(entry));
    const int so_far = warp_running_sum(int(smaller<Index>(end - start, MOST_HASHED_PRODUCTS + 1)));
    const int products = from_lane(so_far, WARP - 1);
    if ((all_products += products) > MOST_HASHED_PRODUCTS) return -1;
    const auto column_of = [&](int product) {
      const Index at = from_lane(Index(end - so_far), owner_of(product, so_far)) + product;
      return load_cached_if(product < products, b.indices + at);
    };
    Index next = column_of(lane_index());  // loaded a step before it is needed
    for (int product = lane_index(); product - lane_index() < products; product += WARP) {
      const Key key = Key(next) / 32 + 1;
      const unsigned bit = 1u << Key(next) % 32;
      next = column_of(product + WARP);
      // Most columns are there already, and reading costs far less than atomics that meet.
      unsigned slot = unsigned(key) * 0x9e3779b1u >> (32 - SLOT_BITS);
      Hashed<Index> found{key, bit};
      if (product < products)
        while ((found = table[slot]).key && found.key != key) slot = (slot + 1) % SLOTS;
      __syncwarp();
      if (!found.key)
        while ((found.key = atomicCAS(&table[slot].key, Key(0), key)) && found.key != key) slot = (slot + 1) % SLOTS;
      if (!(found.bits & bit)) count += !(atomicOr(&table[slot].bits, bit) & bit);
      __syncwarp();
      if ((words += __popc(__ballot_sync(ALL_LANES, !found.key))) > SLOTS / 2) return -1;
    }
  }
  if (!columns) return group_sum(count);

  for (int slot = lane_index(), packed = 0; slot < SLOTS; slot += WARP) {
    const Hashed<Index> own = table[slot];
    const unsigned taken = __ballot_sync(ALL_LANES, own.key != 0);
    __syncwarp();
    if (own.key) table[packed + __popc(taken & ((1u << lane_index()) - 1))] = own;
    packed += __popc(taken);
  }
  __syncwarp();
  for (int word = lane_index(); word < words; word += WARP)
    table[SLOTS / 2 + word] = {table[word].key, unsigned(__popc(table[word].bits))};
  __syncwarp();
  for (int word = lane_index(); word < words; word += WARP) {
    const Hashed<Index> own = table[word];
    int place = 0;
#pragma unroll 8
    for (int other = 0; other < words; ++other) {
      const Hashed<Index> counted = table[SLOTS / 2 + other];
      place += counted.key < own.key ? counted.bits : 0;
    }
    for (unsigned left = own.bits; left; left &= left - 1)
      columns[place++] = OutIndex(32 * (own.key - 1) + __ffs(left) - 1);
  }
  return 0;
}

template <class Index, class OutIndex>
__device__ int64 mark_row(Csr<Index> a, Csr<Index> b, int64 row, OutIndex* columns, unsigned* bits) {
  const int64 a_start = a.start(row), a_end = a.end(row);
  int64 lowest = NO_COLUMN, highest = 0, products = 0;
  for (int64 entry = a_start + threadIdx.x; entry < a_end; entry += BLOCK) {
    const Index start = b.start(a.column(entry)), end = b.end(a.column(entry));
    if (start == end) continue;
    lowest = smaller<int64>(lowest, b.column(start)), highest = larger<int64>(highest, b.column(end - 1));
    products += end - start;
  }
  lowest = block_min(lowest), highest = -block_min(-highest);
  block_running_sum(products, products);
  // For each row of B: a few of its entries a lane, and more lanes where the block would otherwise idle.
  int lanes = 2;
  while (lanes < BLOCK && lanes * (a_end - a_start) < larger<int64>(products / 8, BLOCK)) lanes *= 2;

  int64 count = 0;
  for (int64 base = lowest; base != NO_COLUMN;) {
    const int words = int(smaller<int64>((highest - base) / 32 + 1, WINDOW_WORDS));
    for (int word = threadIdx.x; word < words; word += BLOCK) bits[word] = 0;
    __syncthreads();
    int64 next_base = NO_COLUMN;
    for (int64 entry = a_start + threadIdx.x / lanes; entry < a_end; entry += BLOCK / lanes) {
      Index start = b.start(a.column(entry)), end = b.end(a.column(entry));
      if (base > lowest) start = lower_bound(b.indices, start, end, base);
      if (base + 32 * WINDOW_WORDS <= highest && start < end && b.column(end - 1) >= base + 32 * WINDOW_WORDS) {
        end = lower_bound(b.indices, start, end, base + 32 * WINDOW_WORDS);
        next_base = smaller<int64>(next_base, b.column(end));
      }
#pragma unroll 4
      for (int64 at = start + threadIdx.x % lanes; at < end; at += lanes) {
        const unsigned offset = unsigned(b.column(at) - base);
        atomicOr(bits + offset / 32, 1u << (offset % 32));
      }
    }
    next_base = block_min(next_base);

    const int share = (words + BLOCK - 1) / BLOCK | 1;  // odd, so that neighbours read different banks
    const int first_word = threadIdx.x * share, end_word = smaller(first_word + share, words);
    int own = 0, found;
    for (int word = first_word; word < end_word; ++word) own += __popc(bits[word]);
    int64 place = count + block_running_sum(own, found) - own;
    if (columns)
      for (int word = first_word; word < end_word; ++word)
        for (unsigned left = bits[word]; left; left &= left - 1)
          columns[place++] = OutIndex(base + 32 * word + __ffs(left) - 1);
    count += found, base = next_base;
    __syncthreads();
  }
  return count;
}

// Counting, with no `indices`, puts each row's length in `indptr[row]`. Writing reads their running sum there.
template <class Index, class OutIndex>
__global__ void __launch_bounds__(BLOCK, resident_blocks(BLOCK, 24 / sizeof(Index)))
product_pattern(Csr<Index> a, Csr<Index> b, int64 rows, int lanes, OutIndex* indptr, OutIndex* indices) {
  __shared__ bool is_left[BLOCK];
  __shared__ Hashed<int64> window[WINDOW_WORDS / 4];
  unsigned* const bits = reinterpret_cast<unsigned*>(window);
  const int shift = __ffs(lanes) - 1, groups = BLOCK >> shift, group = threadIdx.x >> shift;
  const int member = threadIdx.x & (lanes - 1);
  const int64 first_row = int64(blockIdx.x) * groups, own_row = first_row + group;
  const Index a_start = own_row < rows ? a.start(own_row) : 0, length = own_row < rows ? a.end(own_row) - a_start : 0;
  Index start = 0, end = 0;
  if (member < length) start = b.start(a.column(a_start + member)), end = b.end(a.column(a_start + member));
  const bool merges = group_sum(int64(end - start), lanes) * lanes <= MOST_MERGING_WORK && length <= lanes;
  OutIndex* const columns = indices && length ? indices + indptr[own_row] : nullptr;
  const int merged = merge_row(b, start, merges ? end : start, lanes, columns);
  if (member == 0) {
    is_left[group] = !merges;
    if (!indices && merges && own_row < rows) indptr[own_row] = merged;
  }
  if (!__syncthreads_or(!merges)) return;

  bool needs_marking = false;
  for (int each = threadIdx.x / WARP; each < groups; each += BLOCK / WARP) {
    if (!is_left[each]) continue;
    const int64 row = first_row + each;
    unsigned* const own_bits = bits + threadIdx.x / WARP * (WINDOW_WORDS / (BLOCK / WARP));
    const int hashed = hash_row(a, b, row, indices ? indices + indptr[row] : nullptr, own_bits);
    needs_marking |= hashed < 0;
    if (hashed < 0 || lane_index()) continue;
    is_left[each] = false;
    if (!indices) indptr[row] = hashed;
  }
  if (!__syncthreads_or(needs_marking)) return;

  for (int64 row = first_row; row < first_row + groups; ++row) {
    if (!is_left[row - first_row]) continue;
    const int64 marked = mark_row(a, b, row, indices ? indices + indptr[row] : nullptr, bits);
    if (!indices && threadIdx.x == 0) indptr[row] = OutIndex(marked);
  }
}
