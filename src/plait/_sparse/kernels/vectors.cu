// Element-wise work on vectors of any stride. One thread an element.
#include "vectors.cuh"

// y = beta * y
template <class Out>
__global__ void __launch_bounds__(BLOCK) scale_vector(Vectors<Out, Out> vectors, int64 length) {
  const int64 index = thread_index();
  if (index < length) *vectors.y_at(index) = vectors.beta_times_y(index);
}

// y = alpha * x + beta * y
template <class In, class Out>
__global__ void __launch_bounds__(BLOCK) add_vector(Vectors<In, Out> vectors, int64 length) {
  const int64 index = thread_index();
  if (index < length) vectors.finish_row(index, convert<Out>(vectors.x_at(index)));
}
