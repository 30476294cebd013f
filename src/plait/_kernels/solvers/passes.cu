// A pass of a solver: some scalar statements, and then element-wise statements and dot products over whole vectors.
//
// engine/cuda_source.py writes each pass of a method as a function, and `select_pass`. A dot product ends as one
// partial sum for each block. Every block of the next pass adds those up and works out the scalars for itself, while
// its first elements are on their way. So no kernel only reduces, nothing is atomic, and runs agree bit for bit.
//
// A pass reads one copy of the state and the partial sums, and writes the other. Block 0 only writes the state.
#include "resident.cuh"
#include "state.cuh"

constexpr int MOST_ARRAYS = 16;  // as in engine/passes.py

// The fields are those of engine/gpu.py.
struct Pass {
  const Control* before;
  Control* after;
  const void* earlier_sums;
  void* sums;
  double* residuals;
  int64 scalars, blocks, length, is_backwards, number;
  void* arrays[MOST_ARRAYS];

  __device__ int workers() const { return int(blocks); }  // all blocks but the first
  __device__ bool writes_state() const { return blockIdx.x == 0 && threadIdx.x == 0; }

  template <class T> __device__ T kept(int slot) const { return *reinterpret_cast<const T*>(before + 1 + slot); }

  template <class T>
  __device__ void keep(int slot, T number) const {
    if (writes_state()) *reinterpret_cast<T*>(after + 1 + slot) = number;
  }

  __device__ void copy_scalars() const {
    if (blockIdx.x != 0) return;
    for (int slot = 1 + threadIdx.x; slot <= scalars; slot += BLOCK) after[slot] = before[slot];
    __syncthreads();
  }

  template <class T, int COUNT>
  __device__ void add_up(T (&totals)[COUNT]) const {
    for (int block = threadIdx.x; block < workers(); block += BLOCK)
#pragma unroll
      for (int each = 0; each < COUNT; ++each)
        totals[each] = totals[each] + static_cast<const T*>(earlier_sums)[each * workers() + block];
    sum_over_block(totals);
  }

  template <class T, int COUNT>
  __device__ void post(T (&own)[COUNT]) const {
    sum_over_block(own);
#pragma unroll
    for (int each = 0; each < COUNT; ++each)
      if (threadIdx.x == 0) static_cast<T*>(sums)[each * workers() + blockIdx.x - 1] = own[each];
  }
};

// A thread's elements of all the vectors, `ITEMS` at a time. Passes alternate their direction, so that each starts on
// what the last one has left in the cache.
template <class Element, int ITEMS, class Load>
struct Elements {
  const Pass& pass;
  Load load;
  int64 first = blockIdx.x ? thread_index() - BLOCK : pass.length;
  Element loaded[ITEMS];

  __device__ Elements(const Pass& pass, Load load) : pass(pass), load(load) { load_all(); }

  template <class Visit>
  __device__ void visit_items(Visit visit) {
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
      const int64 rank = first + int64(item) * pass.workers() * BLOCK;
      const int64 index = pass.is_backwards ? ((pass.length - 1) | (BLOCK - 1)) - (rank ^ (BLOCK - 1)) : rank;
      if (blockIdx.x && uint64(index) < uint64(pass.length)) visit(index, loaded[item]);
    }
  }

  __device__ void load_all() { visit_items(load); }

  template <class Work>
  __device__ void for_each(Work work) {
    while (true) {
      visit_items(work);
      first += int64(ITEMS) * pass.workers() * BLOCK;
      if ((first & -BLOCK) >= pass.length) return;
      load_all();
    }
  }
};

// One element of a product with a matrix of short rows.
template <class T, class Value>
__device__ T row_times(const int* indptr, const int* indices, const Value* values, const T* x, int64 row) {
  constexpr int AT_ONCE = sizeof(T) < 16 ? 8 : 4;
  T sum{};
  for (int entry = load_cached(indptr + row), end = load_cached(indptr + row + 1); entry < end; entry += AT_ONCE) {
    int columns[AT_ONCE];
    T terms[AT_ONCE];
    Value factors[AT_ONCE];
#pragma unroll
    for (int each = 0; each < AT_ONCE; ++each) {
      columns[each] = load_cached_if(entry + each < end, indices + entry + each);
      factors[each] = load_cached_if(entry + each < end, values + entry + each);
    }
#pragma unroll
    for (int each = 0; each < AT_ONCE; ++each) terms[each] = load_cached_if(entry + each < end, x + columns[each]);
#pragma unroll
    for (int each = 0; each < AT_ONCE; ++each) sum = multiply_add(factors[each], terms[each], sum);
  }
  return sum;
}

template <class T>
__device__ __forceinline__ void select_pass(const Pass& pass);

template <class T>
__global__ void __launch_bounds__(BLOCK, resident_blocks(BLOCK, 4)) run_pass(const __grid_constant__ Pass pass) {
  wait_for_earlier_kernel();
  select_pass<T>(pass);
}
