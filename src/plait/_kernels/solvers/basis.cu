// One step of Arnoldi's process, which reads the basis only twice: `project`, `orthogonalize`, `subtract_projection`.
//
// engine/basis.py has the mathematics. The number of vectors is read from the table, so one graph serves every step.
// All sums have a fixed order.
#include "resident.cuh"
#include "state.cuh"

constexpr int GROUP = 8;  // of vectors that a thread reads together
constexpr int SCRATCH_ROWS = 6;

// The fields are those of engine/gpu_basis.py, and the table's layout is that of engine/basis.py.
template <class T>
struct Basis {
  using W = Wide<T>;
  T* vectors;
  T* newest;  // a copy of the last vector
  W* table;
  W* sums;  // a row for the square of w's norm, and then two for each vector; a column for each block
  int64 length, stride, width, blocks;

  __device__ double& header(int field) const { return *reinterpret_cast<double*>(table + field); }
  __device__ int last() const { return int(header(0)); }
  __device__ double& tolerance() const { return header(1); }
  __device__ double& sum_of_squares() const { return header(2); }
  __device__ double& scale() const { return header(3); }  // of the next vector, or -1 if there is to be none
  __device__ W* null_vector() const { return table + width; }
  __device__ W* scratch() const { return table + 2 * width; }
  __device__ W* triangle(int column) const { return table + (SCRATCH_ROWS + 2 + column) * width; }
  __device__ W* relation(int column) const { return table + (SCRATCH_ROWS + 2 + width + column) * width; }
  __device__ W* inverse(int column) const { return table + (SCRATCH_ROWS + 2 + 2 * width + column) * width; }

  // The blocks of `project` are dealt out to groups of vectors.
  __device__ int groups() const { return last() / GROUP + 1; }
  __device__ int blocks_a_group() const { return int(blocks) / groups(); }
};

// The dot products of every vector with the newest and with w. Blocks side by side share those in the cache.
template <class T>
__global__ void __launch_bounds__(BLOCK, resident_blocks(BLOCK, 2))
project(Basis<T> basis, const Control* control, const T* w) {
  wait_for_earlier_kernel();
  if (control->status != RUNNING) return;
  const int groups = basis.groups(), group = blockIdx.x % groups, part = blockIdx.x / groups;
  const int parts = basis.blocks_a_group(), size = basis.last() + 1;
  if (part >= parts) return;
  const int first = group * size / groups, count = (group + 1) * size / groups - first;
  const T *vectors = basis.vectors + first * basis.stride, *last = basis.vectors + (size - 1) * basis.stride;

  constexpr int ITEMS = sizeof(T) < 16 ? 2 : 1;
  T with_newest[GROUP]{}, with_w[GROUP]{};
  double of_w = 0;
  const int64 step = int64(parts) * BLOCK;
  for (int64 rank = int64(part) * BLOCK + threadIdx.x; rank < basis.stride; rank += ITEMS * step) {
    T own[ITEMS][GROUP], newest[ITEMS], next[ITEMS];
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
      // From the end, where the product has left w in the cache.
      const int64 index = basis.stride - 1 - ((rank + item * step) ^ (WARP - 1));
      const bool is_inside = uint64(index) < uint64(basis.length);
      newest[item] = load_cached_if(is_inside, last + index), next[item] = load_cached_if(is_inside, w + index);
#pragma unroll
      for (int each = 0; each < GROUP; ++each)
        own[item][each] = load_cached_if(is_inside && each < count, vectors + each * basis.stride + index);
    }
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
      of_w += squared(next[item]);
#pragma unroll
      for (int each = 0; each < GROUP; ++each) {
        with_newest[each] = multiply_add(conjugate(own[item][each]), newest[item], with_newest[each]);
        with_w[each] = multiply_add(conjugate(own[item][each]), next[item], with_w[each]);
      }
    }
  }

  __shared__ Wide<T> of_warps[2 * GROUP + 1][BLOCK / WARP];
  const auto offer = [&](int row, Wide<T> sum) {
    sum = group_sum(sum);
    if (lane_index() == 0) of_warps[row][threadIdx.x / WARP] = sum;
  };
  offer(0, convert<Wide<T>>(of_w));
#pragma unroll
  for (int each = 0; each < GROUP; ++each)
    if (each < count) {
      offer(1 + 2 * each, convert<Wide<T>>(with_newest[each]));
      offer(2 + 2 * each, convert<Wide<T>>(with_w[each]));
    }
  __syncthreads();
  const int row = threadIdx.x;
  if (row > 2 * count || (row == 0 && group != 0)) return;
  Wide<T> sum{};
  for (int warp = 0; warp < BLOCK / WARP; ++warp) sum = sum + of_warps[row][warp];
  basis.sums[(2 * first + row) * basis.blocks + part] = sum;
}

// Calls `finish(row, sum of term(row, place) over the places)` for each row, by a few lanes. It is a barrier.
template <class W, class Term, class Finish>
__device__ void for_each_sum(int rows, int places, Term term, Finish finish) {
  int lanes = WARP;
  while (lanes > 4 && lanes * rows > BLOCK) lanes /= 2;
  for (int first = 0; first < rows; first += BLOCK / lanes) {
    const int row = first + threadIdx.x / lanes;
    W sum{};
    if (row < rows)
#pragma unroll 8
      for (int place = threadIdx.x % lanes; place < places; place += lanes) sum = sum + term(row, place);
    sum = group_sum(sum, lanes);
    if (row < rows && threadIdx.x % lanes == 0) finish(row, sum);
  }
  __syncthreads();
}

// One block does what `HostBasis.extend` does between its passes over the basis. Its steps wait for each other, so
// for a basis of the usual size they pass their results on through shared memory.
template <class T>
__global__ void __launch_bounds__(BLOCK)
orthogonalize(Basis<T> basis, Control* control, double* residuals, double smallest) {
  using W = Wide<T>;
  constexpr int SMALL = 47;
  __shared__ W near[SMALL + SCRATCH_ROWS][SMALL];
  wait_for_earlier_kernel();
  const int j = basis.last();
  Control state = *control;
  const double earlier_squares = basis.sum_of_squares(), tolerance = basis.tolerance();
  if (state.status != RUNNING) {
    if (threadIdx.x == 0) basis.scale() = -1;
    return;
  }
  const bool is_small = j < SMALL;
  const int64 stride = is_small ? SMALL : basis.width;
  W *gram = is_small ? near[SMALL] : basis.scratch(), *with_w = gram + stride, *above = with_w + stride;
  W *along = above + stride, *of_w = along + stride, *null = is_small ? of_w + stride : basis.null_vector();
  const W* inverse = is_small ? near[0] : basis.inverse(0);
  if (is_small) {
    const int row = threadIdx.x % 64;
    const W own = row <= j ? basis.null_vector()[row] : W{};
#pragma unroll 4
    for (int column = threadIdx.x / 64; column < j && row < j; column += BLOCK / 64)
      near[column][row] = basis.inverse(column)[row];
    if (threadIdx.x <= j) null[row] = own;
  }

  for_each_sum<W>(2 * j + 3, basis.blocks_a_group(),
      [&](int row, int part) { return basis.sums[row * basis.blocks + part]; },
      [&](int row, W sum) { (row == 0 ? of_w : row % 2 ? gram + row / 2 : with_w + row / 2 - 1)[0] = sum; });
  for_each_sum<W>(2 * j, j,
      [&](int row, int i) { return conjugate(inverse[row / 2 * stride + i]) * (row % 2 ? with_w : gram)[i]; },
      [&](int row, W sum) { (row % 2 ? along : above)[row / 2] = sum; });

  // Each warp works these out for itself, which needs no barrier.
  W dots[2]{};
  for (int i = lane_index(); i < j; i += WARP)
    dots[0] = dots[0] + squared(above[i]), dots[1] = dots[1] + conjugate(above[i]) * along[i];
  const double whole = real_part(gram[j]), left = whole - real_part(group_sum(dots[0]));
  const double size = sqrt(real_part(of_w[0]));
  const double height = sqrt(larger(left, 0.0)), reciprocal = ratio(1.0, height), scale = ratio(1.0, size);
  const W along_newest = (with_w[j] + -group_sum(dots[1])) * reciprocal;

  // These two rows have been used up.
  W *of_above = gram, *of_along = with_w;
  for_each_sum<W>(2 * j, j,
      [&](int row, int i) { return inverse[i * stride + row / 2] * (row % 2 ? along : above)[i]; },
      [&](int row, W sum) { (row % 2 ? of_along : of_above)[row / 2] = sum; });
  if (threadIdx.x >= WARP) return;
  dots[0] = dots[1] = W{};
  for (int i = threadIdx.x; i <= j; i += WARP) {
    const W own = i == j ? convert<W>(reciprocal) : of_above[i] * -reciprocal;
    const W factor = (i == j ? W{} : of_along[i]) + own * along_newest;
    basis.triangle(j)[i] = i == j ? convert<W>(height) : above[i];
    basis.inverse(j)[i] = own, basis.relation(j)[i] = factor;
    dots[0] = dots[0] + null[i] * own, dots[1] = dots[1] + null[i] * factor;
  }
  const double squares = earlier_squares + squared(group_sum(dots[0]));
  const W next_null = group_sum(dots[1]) * -scale;
  if (threadIdx.x != 0) return;

  const double residual = height <= smallest || left < whole / 4 ? 0 : 1 / sqrt(squares);
  const bool is_finite = (whole + size) * 0 == 0, goes_on = is_finite && !(residual <= tolerance);
  if (goes_on) {
    basis.sum_of_squares() = squares, basis.header(0) = j + 1, residuals[state.count++] = residual;
    basis.relation(j)[j + 1] = convert<W>(size), basis.null_vector()[j + 1] = next_null;
  }
  basis.scale() = goes_on ? scale : -1;
  state.status = !is_finite ? NOT_FINITE : !goes_on ? CONVERGED : state.count >= state.limit ? PAUSED : RUNNING;
  *control = state;
}

// The sum of the first `count` vectors times `factors`, at one index.
template <class T>
__device__ T combination(const Basis<T>& basis, const Wide<T>* factors, int count, int64 index) {
  T sum{};
  for (int first = 0; first < count; first += 2 * GROUP) {
    T own[2 * GROUP];
#pragma unroll
    for (int each = 0; each < 2 * GROUP; ++each)
      own[each] = load_cached_if(first + each < count, basis.vectors + (first + each) * basis.stride + index);
#pragma unroll
    for (int each = 0; each < 2 * GROUP; ++each)
      if (first + each < count) sum = multiply_add(convert<T>(load_cached(factors + first + each)), own[each], sum);
  }
  return sum;
}

template <class T>
__global__ void __launch_bounds__(BLOCK) subtract_projection(Basis<T> basis, const T* w) {
  wait_for_earlier_kernel();
  const int64 index = thread_index();
  const int j = basis.last();
  const double scale = basis.scale();
  if (scale < 0 || index >= basis.length) return;
  const T own = load_cached(w + index);
  const T left = multiply_add(-1, combination(basis, basis.relation(j - 1), j, index), own);
  basis.vectors[j * basis.stride + index] = basis.newest[index] = convert<T>(convert<Wide<T>>(left) * scale);
}

// Each of `outputs` rows of `out` is a combination of the first `count` vectors, by a row of `factors`.
template <class T>
__global__ void __launch_bounds__(BLOCK)
combine_basis(Basis<T> basis, const Wide<T>* factors, int count, int outputs, T* out, int64 out_stride) {
  const int64 index = thread_index();
  if (index >= basis.length) return;
  for (int first = 0; first < outputs; first += GROUP) {
    T sums[GROUP]{};
    for (int start = 0; start < count; start += GROUP) {
      T own[GROUP];
#pragma unroll
      for (int i = 0; i < GROUP; ++i)
        own[i] = load_cached_if(start + i < count, basis.vectors + (start + i) * basis.stride + index);
#pragma unroll
      for (int each = 0; each < GROUP; ++each)
        if (first + each < outputs)
#pragma unroll
          for (int i = 0; i < GROUP; ++i) {
            const Wide<T> factor = load_cached_if(start + i < count, factors + int64(first + each) * count + start + i);
            sums[each] = multiply_add(convert<T>(factor), own[i], sums[each]);
          }
    }
#pragma unroll
    for (int each = 0; each < GROUP; ++each)
      if (first + each < outputs) out[(first + each) * out_stride + index] = sums[each];
  }
}
