// Copies from global to shared memory that do not wait, on GPUs that have them (Ampere on).
#pragma once
#include "operands.cuh"
#include "warp.cuh"

#if __CUDA_ARCH__ >= 800
template <class T, int COUNT> constexpr bool copies_without_waiting = COUNT * sizeof(T) >= 4;
#else
template <class T, int COUNT> constexpr bool copies_without_waiting = false;
#endif

// The launch's shared memory. Unless its address comes from a shuffle, ptxas derives it anew for each guarded access.
__device__ inline char* pinned_shared_memory() {
#ifdef __CUDA_ARCH__
  const unsigned address = __cvta_generic_to_shared(launch_shared_memory());
  return static_cast<char*>(__cvta_shared_to_generic(from_lane(address, 0)));
#else
  return launch_shared_memory();
#endif
}

// Copies COUNT aligned neighbours. Unless `wanted`, it stores zeros and reads nothing.
template <int COUNT, bool REUSED, class T>
__device__ void start_copy(T* target, const T* source, bool wanted) {
  constexpr int BYTES = COUNT * sizeof(T);
  if constexpr (copies_without_waiting<T, COUNT>) {
#if __CUDA_ARCH__ >= 800
    const unsigned address = __cvta_generic_to_shared(target);
    const int read = wanted ? BYTES : 0;
    if constexpr (BYTES == 16 && !REUSED)  // only these can pass by the first cache
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(source), "r"(read));
    else
      asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(address), "l"(source), "n"(BYTES), "r"(read));
#endif
  } else {
    using Run = Word<T[COUNT]>;
    *reinterpret_cast<Run*>(target) = wanted ? load_cached(reinterpret_cast<const Run*>(source)) : Run{};
  }
}

__device__ inline void end_group_of_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;");
#endif
}

// Until all of this thread's groups but the latest PENDING have arrived.
template <int PENDING>
__device__ void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}
