// Just enough of CUDA to run plait's kernels on the host, so that their logic is tested without a GPU.
// Each thread of a block is a coroutine that yields at barriers and warp collectives. Blocks run one after
// another, last first. It shows wrong arithmetic and indexing; races within a kernel are for compute-sanitizer.
#include <setjmp.h>
#include <ucontext.h>

#include <cmath>
#include <cstdlib>
#include <cstring>
#include <utility>

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static
#define UNWATCHED __attribute__((no_sanitize_address))
#define EXPORTED extern "C" __attribute__((visibility("default")))

struct alignas(16) ulonglong2 { unsigned long long x, y; };
static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;

inline char* launch_shared_memory() {
  alignas(16) static char memory[1 << 17];
  return memory;
}

namespace emulator {

constexpr int MOST_THREADS = 1024, LANES = 32, STACK = 1 << 16;
// A context only gives a thread its stack. Threads then switch by jumps, since swapcontext makes a system call.
static jmp_buf scheduler, starts[MOST_THREADS], pauses[MOST_THREADS], *resumes[MOST_THREADS];
alignas(16) static char stacks[MOST_THREADS][STACK];
static bool finished[MOST_THREADS];
static long progress;
static void (*body)(), **arguments;

[[gnu::noinline]] UNWATCHED static void switch_to(jmp_buf* target, jmp_buf* own) {
  if (!_setjmp(*own)) _longjmp(*target, 1);
}

struct Barrier {
  int arrived = 0;
  long round = 0;

  UNWATCHED void wait(int members) {
    ++progress;
    const long joined = round;
    if (++arrived == members) arrived = 0, ++round;
    while (round == joined) switch_to(&scheduler, resumes[threadIdx.x] = &pauses[threadIdx.x]);
  }
};
static Barrier block_barrier, warp_barriers[MOST_THREADS / LANES];

// What each lane of this warp offered. Two sets take turns, since a lane may be one exchange ahead.
template <class T>
UNWATCHED const T* exchange(T value) {
  static T offers[2][MOST_THREADS];
  Barrier& barrier = warp_barriers[threadIdx.x / LANES];
  T* set = offers[barrier.round % 2];
  set[threadIdx.x] = value;
  barrier.wait(LANES);
  return set + threadIdx.x / LANES * LANES;
}

UNWATCHED static void thread_main() {
  if (_setjmp(starts[threadIdx.x])) {
    body();
    finished[threadIdx.x] = true;
    ++progress;
  }
  _longjmp(scheduler, 1);
}

static void make_thread() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[threadIdx.x], 0, STACK};
  makecontext(&context, thread_main, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

UNWATCHED static bool run_block() {
  for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) {
    if (!resumes[threadIdx.x]) make_thread();
    resumes[threadIdx.x] = &starts[threadIdx.x];
    finished[threadIdx.x] = false;
  }
  for (bool running = true; running;) {
    const long before = progress;
    running = false;
    for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) {
      if (!finished[threadIdx.x]) switch_to(resumes[threadIdx.x], &scheduler);
      running |= !finished[threadIdx.x];
    }
    if (running && progress == before) return false;
  }
  return true;
}

template <class... Parameters, size_t... INDEX>
void call(void (*kernel)(Parameters...), std::index_sequence<INDEX...>) {
  kernel(*static_cast<Parameters*>(arguments[INDEX])...);
}

template <class... Parameters>
void call(void (*kernel)(Parameters...)) { call(kernel, std::index_sequence_for<Parameters...>()); }

// False if some threads wait at a barrier that others never reach.
UNWATCHED static bool launch(int blocks) {
  for (blockIdx.x = gridDim.x = blocks; blockIdx.x-- > 0;)
    if (!run_block()) return false;
  return true;
}

template <class... Parameters>
int parameter_sizes(void (*)(Parameters...), int* sizes) {
  int count = 0;
  ((sizes[count++] = sizeof(Parameters)), ...);
  return count;
}

// `Watch` of memory.py: the bytes of each block of the GPU's memory that a launch reads and writes.
struct Watch {
  unsigned long start, size;
  int *block_of_page, *touched;
  struct { unsigned long low, high; } (*spans)[2];
  long count;
};
static Watch nothing, *watch = &nothing;

[[gnu::noinline]] UNWATCHED static void note(unsigned long address, unsigned long size, bool writes) {
  if (address - watch->start >= watch->size) return;
  const int block = watch->block_of_page[(address - watch->start) >> 12];
  auto &spans = watch->spans[block];
  if (!spans[0].high && !spans[1].high) watch->touched[watch->count++] = block;
  if (!spans[writes].high || address < spans[writes].low) spans[writes].low = address;
  if (address + size > spans[writes].high) spans[writes].high = address + size;
}

}  // namespace emulator

// With -fsanitize=kernel-address, g++ calls these at each load and store.
#define ON_ACCESS(SUFFIX, SIZE, ...)                                                                       \
  extern "C" UNWATCHED void load##SUFFIX(unsigned long, ##__VA_ARGS__) asm("__asan_load" #SUFFIX "_noabort");   \
  extern "C" UNWATCHED void store##SUFFIX(unsigned long, ##__VA_ARGS__) asm("__asan_store" #SUFFIX "_noabort"); \
  void load##SUFFIX(unsigned long address, ##__VA_ARGS__) { emulator::note(address, SIZE, false); }        \
  void store##SUFFIX(unsigned long address, ##__VA_ARGS__) { emulator::note(address, SIZE, true); }
ON_ACCESS(1, 1) ON_ACCESS(2, 2) ON_ACCESS(4, 4) ON_ACCESS(8, 8) ON_ACCESS(16, 16) ON_ACCESS(N, size, unsigned long size)
extern "C" void on_no_return() asm("__asan_handle_no_return");
void on_no_return() {}

inline void __syncthreads() { emulator::block_barrier.wait(blockDim.x); }
inline void __syncwarp() { emulator::exchange(0); }
inline void __threadfence() {}

inline bool __syncthreads_or(bool vote) {
  static bool any;
  any = false;
  __syncthreads();
  any |= vote;
  __syncthreads();
  const bool result = any;
  __syncthreads();
  return result;
}

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffsll(unsigned long long bits) { return __builtin_ffsll(bits); }
inline void cudaGraphSetConditional(unsigned long long condition, unsigned value) { *(unsigned*)condition = value; }
inline int __clz(unsigned bits) { return __builtin_clz(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }

inline unsigned __ballot_sync(unsigned, bool vote) {
  const bool* votes = emulator::exchange(vote);
  unsigned bits = 0;
  for (int lane = 0; lane < emulator::LANES; ++lane) bits |= unsigned(votes[lane]) << lane;
  return bits;
}

template <class T> T __shfl_sync(unsigned, T value, int lane) { return emulator::exchange(value)[lane % emulator::LANES]; }
template <class T> T __shfl_xor_sync(unsigned all, T value, int mask) { return __shfl_sync(all, value, threadIdx.x ^ mask); }
template <class T> T __shfl_up_sync(unsigned all, T value, int distance) {
  const int lane = threadIdx.x % emulator::LANES;
  return __shfl_sync(all, value, lane < distance ? lane : lane - distance);
}
inline unsigned atomicOr(unsigned* address, unsigned bits) { return std::exchange(*address, *address | bits); }
template <class T> T __ldg(const T* address) { return *address; }
template <class T> T __ldcs(const T* address) { return *address; }
template <class T> T __ldcg(const T* address) { return *address; }
template <class T> void __stcs(T* address, T value) { *address = value; }
template <class T> T atomicMax(T* address, T value) { return std::exchange(*address, value > *address ? value : *address); }
template <class T> T atomicAdd(T* address, T value) { return std::exchange(*address, *address + value); }
template <class T> T atomicExch(T* address, T value) { return std::exchange(*address, value); }
template <class T> T atomicCAS(T* address, T old, T value) { return std::exchange(*address, *address == old ? value : *address); }
