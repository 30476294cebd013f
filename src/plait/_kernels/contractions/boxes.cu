// C = alpha * A B + beta * C, where the sums are short and one side is narrow: gates, or batches of tiny matrices.
//
// Such work waits for memory. So a block takes a box with all the terms, and moves each tensor's part of it in that
// tensor's own order (walks.cuh). In shared memory the parts are batches of plain matrices, which the block multiplies.
// It writes their products while its next box arrives. If B is the same for all boxes, it is read once.
// No atomics: repeated runs agree bit for bit.
//
// Every sum passes through shared memory and few factors stay in registers, so tiles.cu is faster for long sums.
#include "resident.cuh"
#include "tensor_cores.cuh"
#include "walks.cuh"

// A tensor's part of a box in shared memory. All is in bytes.
struct Matrices {
  int64 start;
  int64 batch, line, term;  // strides; C's lines are its rows, and its terms its columns
};

struct Boxes {
  int64 b_varies, conjugated;
  int64 rows, columns, terms;  // of a box
  int64 patches, lanes_log2;   // a patch is what a group of lanes, or a warp on tensor cores, sums at once
  Divisor patches_down, patches_across;
  Matrices a, b, c;
  Grid grid;
  Walk walks[3];
};

template <class T>
__device__ T* at(char* corner, const Matrices& matrices, int line, int term) {
  return reinterpret_cast<T*>(corner + (line * int(matrices.line) + term * int(matrices.term)));
}

// Reads a factor, and steps on to the next.
template <class T>
__device__ T take(const char*& address, int step) {
  address += step;
  return *reinterpret_cast<const T*>(address - step);
}

// Each group of lanes sums DOWN x ACROSS elements, which lie far apart so that neighbouring groups read neighbours.
template <class In, class Sum, int DOWN, int ACROSS>
__device__ void multiply_by_lanes(const Boxes& task, const char* a, const char* b, char* c, bool conjugate_b) {
  const int lanes_log2 = task.lanes_log2, lanes = 1 << lanes_log2, lane = threadIdx.x & (lanes - 1);
  const int down = task.patches_down.value, across = task.patches_across.value, patches = task.patches;
  for (int first = warp_in_block() * WARP; first < patches << lanes_log2; first += BLOCK) {
    const int patch = (first + lane_index()) >> lanes_log2;
    int batch = smaller(patch, patches - 1);
    const int row = task.patches_down.take_remainder(batch), column = task.patches_across.take_remainder(batch);
    const char *rows[DOWN], *columns[ACROSS];
#pragma unroll
    for (int i = 0; i < DOWN; ++i)
      rows[i] = a + (batch * int(task.a.batch) + lane * int(task.a.term) +
                     smaller(row + i * down, int(task.rows) - 1) * int(task.a.line));
#pragma unroll
    for (int j = 0; j < ACROSS; ++j)
      columns[j] = b + (batch * int(task.b.batch) + lane * int(task.b.term) +
                        smaller(column + j * across, int(task.columns) - 1) * int(task.b.line));

    Sum sums[DOWN][ACROSS] = {};
    const auto add_term = [&] {
      Sum left[DOWN];
#pragma unroll
      for (int i = 0; i < DOWN; ++i) left[i] = convert<Sum>(take<In>(rows[i], int(task.a.term) << lanes_log2));
#pragma unroll
      for (int j = 0; j < ACROSS; ++j) {
        const Sum right = convert<Sum>(conjugate_if(conjugate_b, take<In>(columns[j], int(task.b.term) << lanes_log2)));
#pragma unroll
        for (int i = 0; i < DOWN; ++i) sums[i][j] = multiply_add(left[i], right, sums[i][j]);
      }
    };
    int left = int(task.terms) >> lanes_log2;
#pragma unroll 1
    for (; left >= 2; left -= 2) add_term(), add_term();
    if (left) add_term();
    if (lane < (int(task.terms) & (lanes - 1))) add_term();

    for (int distance = 1; distance < lanes; distance *= 2) {
#pragma unroll
      for (int each = 0; each < DOWN * ACROSS; ++each) {
        Sum& sum = sums[each / ACROSS][each % ACROSS];
        sum = sum + from_lane_at_xor(sum, distance);
      }
    }
    char* corner = c + (batch * int(task.c.batch) + row * int(task.c.line) + column * int(task.c.term));
    const int rows_left = lane || patch >= patches ? 0 : int(task.rows) - row;
    const int columns_left = int(task.columns) - column;
#pragma unroll
    for (int i = 0; i < DOWN; ++i) {
#pragma unroll
      for (int j = 0; j < ACROSS; ++j)
        if (i * down < rows_left && j * across < columns_left)
          *at<Sum>(corner, task.c, i * down, j * across) = sums[i][j];
    }
  }
}

// Each warp sums DOWN x ACROSS blocks of 16 x 8 elements.
template <class In, class Sum, int DOWN, int ACROSS>
__device__ void multiply_by_cores(const Boxes& task, const char* a, const char* b, char* c, bool conjugate_b) {
  constexpr int TERMS = TERMS_A_LANE<In>;
  const int g = lane_index() / 4, q = lane_index() % 4;
  for (int patch = warp_in_block(); patch < int(task.patches); patch += BLOCK / WARP) {
    int batch = patch;
    const int row = task.patches_down.take_remainder(batch) * 16 * DOWN + g;
    const int column = task.patches_across.take_remainder(batch) * 8 * ACROSS;
    const char *rows[2 * DOWN], *columns[ACROSS];
#pragma unroll
    for (int i = 0; i < 2 * DOWN; ++i)
      rows[i] = a + (batch * int(task.a.batch) + q * int(task.a.term) +
                     smaller(row + 8 * i, int(task.rows) - 1) * int(task.a.line));
#pragma unroll
    for (int j = 0; j < ACROSS; ++j)
      columns[j] = b + (batch * int(task.b.batch) + q * int(task.b.term) +
                        smaller(column + g + 8 * j, int(task.columns) - 1) * int(task.b.line));

    Sum sums[DOWN][ACROSS][4] = {};
    const auto add_terms = [&](int first, bool are_inside) {
      const auto fragment = [&](const char* line, int stride, bool conjugate) {
        Fragment<In> found;
#pragma unroll
        for (int each = 0; each < TERMS; ++each) {
          const int term = first + 4 * each;
          const bool is_inside = are_inside || term + q < int(task.terms);
          const In* factor = reinterpret_cast<const In*>(line + term * stride);
          found.terms[each] = is_inside ? conjugate_if(conjugate, *factor) : In{};
        }
        return found;
      };
      Fragment<In> left[2 * DOWN];
#pragma unroll
      for (int i = 0; i < 2 * DOWN; ++i) left[i] = fragment(rows[i], task.a.term, false);
#pragma unroll
      for (int j = 0; j < ACROSS; ++j) {
        const Fragment<In> right = fragment(columns[j], task.b.term, conjugate_b);
#pragma unroll
        for (int i = 0; i < DOWN; ++i) tensor_core_product(left[2 * i], left[2 * i + 1], right, sums[i][j]);
      }
    };
    int first = 0;
#pragma unroll 2
    for (; first + 4 * TERMS <= int(task.terms); first += 4 * TERMS) add_terms(first, true);
    if (first < int(task.terms)) add_terms(first, false);

    char* corner = c + (batch * int(task.c.batch) + row * int(task.c.line) + (column + 2 * q) * int(task.c.term));
#pragma unroll
    for (int i = 0; i < 2 * DOWN; ++i) {
#pragma unroll
      for (int j = 0; j < 2 * ACROSS; ++j) {
        const int right = j / 2 * 8 + j % 2;
        if (8 * i < int(task.rows) - row && right < int(task.columns) - column - 2 * q)
          *at<Sum>(corner, task.c, 8 * i, right) = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
      }
    }
  }
}

template <class In, class Sum, class Out, int ON_CORES, int DOWN, int ACROSS, int RESIDENT>
__global__ void __launch_bounds__(BLOCK, resident_blocks(BLOCK, RESIDENT))
boxes(const Operands<2> operands, const __grid_constant__ Boxes task) {
  char* shared = pinned_shared_memory();
  const Spot own[3] = {task.walks[0].of_thread(), task.walks[1].of_thread(), task.walks[2].of_thread()};
  const Writer<Sum, Out> write(operands.alpha, operands.beta);
  const int boxes = task.grid.boxes, blocks = task.grid.blocks;
  // conj(a) b = conj(a conj(b)), so only the narrow side's factors are conjugated.
  const bool conjugate_c = task.conjugated & 1, conjugate_b = conjugate_c != bool(task.conjugated & 2);

  char *a = shared + int(task.a.start), *b = shared + int(task.b.start), *c = shared + int(task.c.start);
  for (int box = int(blockIdx.x) - blocks; box < boxes; box += blocks) {
    if (box >= 0) {
      wait_for_copies<0>();
      __syncthreads();
      if constexpr (ON_CORES) multiply_by_cores<In, Sum, DOWN, ACROSS>(task, a, b, c, conjugate_b);
      else multiply_by_lanes<In, Sum, DOWN, ACROSS>(task, a, b, c, conjugate_b);
      __syncthreads();
    }
    if (const int next = box + blocks; next < boxes) {
      Walker<In, In>(task.walks[0], own[0], task.grid.corner(next, 0), operands.inputs[0], a).fetch();
      if (task.b_varies || box < 0)
        Walker<In, In>(task.walks[1], own[1], task.grid.corner(next, 1), operands.inputs[1], b).fetch();
    }
    end_group_of_copies();
    if (box >= 0)
      Walker<Out, Sum>(task.walks[2], own[2], task.grid.corner(box, 2), operands.output, c).store(conjugate_c, write);
  }
}
