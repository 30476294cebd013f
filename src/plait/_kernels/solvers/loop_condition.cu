// The last kernel in the body of a graph's WHILE node. It needs CUDA 12.4, and so has a file of its own.
#include "state.cuh"

#ifdef __CUDA_ARCH__
extern "C" __device__ __cudart_builtin__ void cudaGraphSetConditional(uint64 condition, unsigned value);
#endif

__global__ void __launch_bounds__(WARP) end_loop_if_stopped(const Control* control, uint64 condition) {
  wait_for_earlier_kernel();
  if (threadIdx.x == 0 && control->status != RUNNING) cudaGraphSetConditional(condition, 0);
}
