// A = U S V^H for many small, tall, column-major matrices at once. One block owns one.
//
// A = Q R comes first, after which even a steep spectrum takes few sweeps. Jacobi's rotations J then make the columns
// of R^H J orthogonal, in shared memory, with a group of lanes for each pair. Their lengths are S, and U = Q J. V is
// the Q of those columns, longest first, so it is orthonormal even where they vanish.
//
// No atomics: repeated runs agree bit for bit. The first value is a NaN if the sweeps did not suffice.
// Slow for a large matrix, since it works on one multiprocessor.
#include "householder.cuh"

constexpr int PAIR_LANES = 2 * SMALL_THREADS / MOST_SMALL_RANK;

struct SvdTask {
  int64 offset, rows, rank, u_offset, v_offset, value_offset, scratch_offset;
};

// With 1 - cosine for the cosine, whose own rounding would change the lengths at each small angle.
template <class T>
__device__ void rotate(T* x, T* y, int length, T sine, Real<T> one_less_cosine) {
  const T back = times(Real<T>(-1), conjugate(sine));
#pragma unroll 4
  for (int at = threadIdx.x % PAIR_LANES; at < length; at += PAIR_LANES) {
    const T first = x[at], second = y[at];
    x[at] = first + multiply_add(back, second, times(-one_less_cosine, first));
    y[at] = second + multiply_add(sine, first, times(-one_less_cosine, second));
  }
}

// Makes two columns orthogonal, and says whether they were far enough from that to need another sweep.
template <class T>
__device__ bool orthogonalize_pair(T* columns, T* rotations, int rank, int first, int second, bool exists) {
  T *x = columns + first * rank, *y = columns + second * rank, dot{};
  Real<T> x_part = 0, y_part = 0;
#pragma unroll 4
  for (int at = threadIdx.x % PAIR_LANES; at < (exists ? rank : 0); at += PAIR_LANES) {
    x_part += squared(x[at]), y_part += squared(y[at]);
    dot = multiply_add(conjugate(x[at]), y[at], dot);
  }
  const double x_square = group_sum(x_part, PAIR_LANES), y_square = group_sum(y_part, PAIR_LANES);
  dot = group_sum(dot, PAIR_LANES);
  const double overlap = squared(convert<Complex<double>>(dot)), rounding = EPSILON<T> * EPSILON<T>;
  // The second test leaves a short column alone once its part along the long one is lost in the matrix's rounding.
  if (4 * overlap <= rounding * x_square * y_square || overlap * rank * rank <= rounding * larger(x_square, y_square))
    return false;
  const double gap = y_square - x_square;
  const double tangent_over_dot = (gap < 0 ? -2 : 2) / (fabs(gap) + sqrt(gap * gap + 4 * overlap));
  const double tangent_square = tangent_over_dot * tangent_over_dot * overlap, secant = sqrt(1 + tangent_square);
  const T sine = times(Real<T>(tangent_over_dot / secant), dot);
  const Real<T> one_less_cosine = tangent_square / (secant * (1 + secant));
  rotate(x, y, rank, sine, one_less_cosine);
  rotate(rotations + first * rank, rotations + second * rank, rank, sine, one_less_cosine);
  return overlap > (rank + 8) * rounding * x_square * y_square;
}

// Each column meets each other once, as in a round-robin tournament. Says whether another sweep is needed.
template <class T>
__device__ bool sweep(T* columns, T* rotations, int rank) {
  const int circle = (rank - 1) | 1, pair = threadIdx.x / PAIR_LANES;
  const bool warp_has_pairs = threadIdx.x / WARP * (WARP / PAIR_LANES) <= circle / 2;
  bool moved = false;
  for (int round = 0; round < circle; ++round) {
    const int first = (round + pair) % circle, second = pair ? (round + circle - pair % circle) % circle : circle;
    if (warp_has_pairs)
      moved |= orthogonalize_pair(columns, rotations, rank, first, second, pair <= circle / 2 && second < rank);
    __syncthreads();
  }
  return __syncthreads_or(moved);
}

// `vectors` gets U's columns, and the conjugates of V's.
template <class T>
__global__ void __launch_bounds__(SMALL_THREADS)
small_svd(const SvdTask* tasks, const T* matrices, T* scratch, T* vectors, Real<T>* values, int most_sweeps) {
  __shared__ Reflector<T> reflectors[MOST_SMALL_RANK];
  __shared__ Real<T> lengths[MOST_SMALL_RANK];
  __shared__ int longest_first[MOST_SMALL_RANK];
  const SvdTask task = tasks[blockIdx.x];
  const int rows = task.rows, rank = task.rank, own = threadIdx.x;
  T *matrix = scratch + task.scratch_offset, *columns = reinterpret_cast<T*>(launch_shared_memory());
  T* rotations = columns + rank * rank;

  for (int at = own; at < rows * rank; at += SMALL_THREADS) matrix[at] = matrices[task.offset + at];
  find_reflectors(matrix, rows, rank, reflectors);
  for (int at = own; at < rank * rank; at += SMALL_THREADS) {
    columns[at] = conjugate(triangle_at(matrix, rows, reflectors, at / rank, at % rank));
    rotations[at] = from_parts<T>(at / rank == at % rank, 0);
  }
  __syncthreads();

  bool needs_more = true;
  for (int done = 0; needs_more && done < most_sweeps; ++done) needs_more = sweep(columns, rotations, rank);

  if (own < rank) {
    double square = 0;
    for (int at = 0; at < rank; ++at) square += squared(convert<Complex<double>>(columns[own * rank + at]));
    lengths[own] = sqrt(square);
  }
  __syncthreads();
  if (own < rank) {
    int place = 0;
    for (int other = 0; other < rank; ++other)
      place += lengths[other] > lengths[own] || (lengths[other] == lengths[own] && other < own);
    longest_first[place] = own;
    values[task.value_offset + place] = needs_more && !place ? Real<T>(same_bits<double>(~0ull)) : lengths[own];
  }
  __syncthreads();

  const auto rotation = [&](int row, int column) { return rotations[longest_first[column] * rank + row]; };
  apply_reflectors(matrix, rows, rank, reflectors, false, rotation, vectors + task.u_offset);
  __syncthreads();
  T* sorted = rotations;
  for (int at = own; at < rank * rank; at += SMALL_THREADS)
    sorted[at] = conjugate(columns[longest_first[at / rank] * rank + at % rank]);
  find_reflectors(sorted, rank, rank, reflectors);
  write_q(sorted, rank, rank, reflectors, vectors + task.v_offset);
}
