// A = Q R for many small matrices at once. One block owns one, and overwrites it. Q is column-major and R row-major.
//
// Slow for a large matrix, since it works on one multiprocessor and one column at a time.
#include "householder.cuh"

struct QrTask {
  int64 offset, rows, columns, q_offset, r_offset;
};

template <class T>
__global__ void __launch_bounds__(SMALL_THREADS) small_qr(const QrTask* tasks, T* matrices, T* vectors) {
  __shared__ Reflector<T> reflectors[MOST_SMALL_RANK];
  const QrTask task = tasks[blockIdx.x];
  const int rows = task.rows, columns = task.columns, rank = smaller(rows, columns);
  T* matrix = matrices + task.offset;
  find_reflectors(matrix, rows, columns, reflectors);
  for (int at = threadIdx.x; at < rank * columns; at += SMALL_THREADS)
    vectors[task.r_offset + at] = triangle_at(matrix, rows, reflectors, at / columns, at % columns);
  write_q(matrix, rows, rank, reflectors, vectors + task.q_offset);
}
