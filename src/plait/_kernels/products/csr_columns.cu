// Y = alpha * A X + beta * Y for an X of several columns, straight from CSR.
//
// A group of LANES threads spans a stripe of X's columns, RUN neighbouring columns a thread, so a row-major X is read
// in wide, coalesced loads. Where its rows allow only short runs, a thread takes TURNS of them, LANES runs apart.
// A team of one or more groups takes a row, and its groups take the entries in turn.
// With ROWS > 1 it takes a bundle: up to that many neighbouring rows with the same columns, which share each load of X.
// Rows beyond `longest_row` are cut into pieces beforehand, each for a whole warp, and those start first.
//
// Blocks are small and short-lived, so that the rows of X that are in use at one time fit the cache.
// No atomic adds: repeated runs agree bit for bit.
#include "csr.cuh"
#include "resident.cuh"
#include "split_rows.cuh"

// Of 128 threads: as many as leave registers for the sums and the entries in flight.
template <class Index, class Value, class Sums>
__device__ constexpr int blocks_to_fit(int rows, int in_flight, bool has_pieces) {
  const int bytes = rows * (sizeof(Sums) < 16 ? 16 : sizeof(Sums)) + in_flight * (sizeof(Index) + sizeof(Value));
  return bytes <= 32 ? 16 : bytes <= 48 && !has_pieces ? 12 : bytes <= 64 ? 10 : bytes <= 80 ? 8 : 4;
}

// The fields are those of row_pieces.py.
template <class Index>
struct RowPiece {
  Index row, start, end, number, pieces_of_row, first_slot;
};

// The fields are those of columns.py.
struct Division {
  int64 width, bundles, team_bits, longest_row, piece_count, piece_blocks, blocks_a_stripe, slots;
  int64 rows_ahead, prefetching_rows;
};

template <class Index, class Value, class In, class Out, int RUN, int TURNS, int LANES, int ROWS, int IN_FLIGHT,
          bool HAS_PIECES, int THREADS>
__global__ void __launch_bounds__(THREADS, resident_blocks(
    THREADS, blocks_to_fit<Index, Sum<Value>, Sum<Out>[TURNS][RUN]>(ROWS, IN_FLIGHT, HAS_PIECES) * 128 / THREADS))
csr_columns(Vectors<In, Out> vectors, Csr<Index> a, const Value* values, bool conjugate, Division division,
            const Index* first_rows, const RowPiece<Index>* pieces, Run<Run<Sum<Out>, RUN>, TURNS>* piece_sums,
            int* arrived) {
  const unsigned stripe = blockIdx.x / unsigned(division.blocks_a_stripe);
  const unsigned block = blockIdx.x - stripe * unsigned(division.blocks_a_stripe);
  const unsigned piece_blocks = HAS_PIECES ? unsigned(division.piece_blocks) : 0;
  const bool takes_pieces = HAS_PIECES && block < piece_blocks;
  const unsigned team_bits = takes_pieces ? 5 : division.team_bits;
  const unsigned team = 1 << team_bits, member = threadIdx.x & (team - 1);
  const RowPiece<Index>* const piece = pieces + block * (THREADS / WARP) + threadIdx.x / WARP;
  Index row, start, end;
  int rows = 1;
  if (takes_pieces) {
    if (piece >= pieces + division.piece_count) return;
    row = load_cached(&piece->row), start = load_cached(&piece->start), end = load_cached(&piece->end);
  } else {
    const Index bundle = Index(block - piece_blocks) * (THREADS >> team_bits) + (threadIdx.x >> team_bits);
    const auto first_row = [&](Index of) {
      of = smaller(of, Index(division.bundles));
      return ROWS > 1 ? load_cached(first_rows + of) : of;
    };
    row = first_row(bundle), rows = int(first_row(bundle + 1) - row);
    // A row waits for its bounds, its entries and X in turn. This spares a later one the first wait.
    if (lane_index() == 0 && row < Index(division.prefetching_rows)) prefetch(a.indptr + row + division.rows_ahead);
    start = a.start(row), end = a.start(row + (rows > 0));
    if (HAS_PIECES && end - start > Index(division.longest_row)) rows = 0, end = start;
  }

  const auto column = [=](int turn) { return ((int64(stripe) * TURNS + turn) * LANES + threadIdx.x % LANES) * RUN; };
  const Runs<In, RUN, (RUN * TURNS > 1)> x(vectors.x, column(0) < division.width ? column(0) : 0);
  Run<Run<Sum<Out>, RUN>, TURNS> sums[ROWS]{};
#pragma unroll 1
  for (Index entry = start + member / LANES * IN_FLIGHT; entry < end; entry += team / LANES * IN_FLIGHT) {
    Index at[IN_FLIGHT];
    Value value[ROWS][IN_FLIGHT];
    Run<In, RUN> run[IN_FLIGHT * TURNS];
    const Index left = end - entry;
#pragma unroll
    for (int ahead = 0; ahead < IN_FLIGHT; ++ahead)
      at[ahead] = load_cached_if(!ahead || ahead < left, a.indices + entry + ahead);
#pragma unroll
    for (int twin = 0; twin < ROWS; ++twin) {
      const Value* const own = values + (entry + (twin < rows ? twin : 0) * (end - start));
#pragma unroll
      for (int ahead = 0; ahead < IN_FLIGHT; ++ahead)
        value[twin][ahead] = load_cached_if(!ahead || ahead < left, own + ahead);
    }
#pragma unroll
    for (int ahead = 0; ahead < IN_FLIGHT; ++ahead)
#pragma unroll
      for (int turn = 0; turn < TURNS; ++turn) {
        const bool is_wanted = (!ahead || ahead < left) && (!turn || column(turn) < division.width);
        run[ahead * TURNS + turn] = load_cached_if(is_wanted, x.in_row(at[ahead]) + turn * LANES);
      }
    value[0][0] = waiting_for(zero_after(run), value[0][0]);
#pragma unroll
    for (int each = 0; each < IN_FLIGHT * TURNS; ++each)
#pragma unroll
      for (int twin = 0; twin < ROWS; ++twin)
        add_multiple(sums[twin].at[each % TURNS], conjugate_if(conjugate, value[twin][each / TURNS]), run[each]);
  }
#pragma unroll
  for (int twin = 0; twin < ROWS; ++twin) sums[twin] = sum_across(sums[twin], LANES, LANES < WARP ? team : WARP);

  if (takes_pieces && load_cached(&piece->pieces_of_row) > 1) {
    const int64 slot = stripe * division.slots + piece->first_slot;
    const int number = int(piece->number), count = int(piece->pieces_of_row);
    if (!meet(sums[0], LANES, number, count, piece_sums + slot * LANES, arrived + slot)) return;
  }
  if (member >= LANES) return;
  const Finisher<Out> finish(vectors);
#pragma unroll
  for (int twin = 0; twin < ROWS; ++twin)
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn)
      if (twin < rows && column(turn) < division.width) finish(vectors, row + twin, column(turn), sums[twin].at[turn]);
}
