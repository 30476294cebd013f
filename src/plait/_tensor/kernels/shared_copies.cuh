// Copies from global to shared memory that do not wait, on GPUs that have them (Ampere on).
#pragma once
#include "half.cuh"

#ifdef __CUDA_ARCH__
__device__ inline char* launch_shared_memory() {
  extern __shared__ ulonglong2 memory[];
  return reinterpret_cast<char*>(memory);
}
#endif

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;

// Unless `wanted`, it stores zero and reads nothing.
template <class To, class From>
__device__ void start_copy(To* target, const From* source, bool wanted) {
#if __CUDA_ARCH__ >= 800
  if constexpr (is_same<To, From>) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(unsigned(__cvta_generic_to_shared(target))),
                 "l"(source), "n"(sizeof(To)), "r"(wanted ? int(sizeof(To)) : 0));
    return;
  }
#endif
  *target = convert<To>(wanted ? load_cached(source) : From{});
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
