// What multigrid's kernels share. None of them adds by atomics, so repeated runs agree bit for bit.
#pragma once
#include "csr.cuh"
#include "state.cuh"

// As in shared/multigrid.py.
constexpr int MOST_NEIGHBOURS = 1024, ROOT = 1 << 30;
constexpr double DEPENDENT = 1e-9, COUPLED = 1.1, SAME_SIGN = 0.05;

// A matrix of blocks. Its values are in the order of the plain CSR matrix, so each plain row is contiguous.
template <class Index, class Value>
struct Blocks {
  Csr<Index> csr;
  Value* values;
  int64 nodes, height, width;

  // Where the plain row `part` of the node with these entries would have the block of entry 0.
  __device__ Value* row(int64 start, int64 end, int64 part) const {
    return values + (start * (height - 1) + part * (end - start)) * width;
  }
};

// The `lanes` threads that share a row. Those beyond the last row stay for the shuffles.
struct Group {
  int64 row;
  int member;
  bool has_row, leads;

  __device__ Group(int64 rows, int lanes)
      : row(thread_index() >> (__ffs(lanes) - 1)), member(threadIdx.x & (lanes - 1)), has_row(row < rows),
        leads(has_row && member == 0) {}
};

template <class Index>
struct Entries {
  int64 start, end;

  __device__ Entries(Csr<Index> csr, int64 node, bool is_wanted = true)
      : start(is_wanted ? csr.start(node) : 0), end(is_wanted ? csr.end(node) : 0) {}

  __device__ int64 length() const { return end - start; }
};

template <class T> __device__ T times(T a, T b) { return multiply_add(a, b, T{}); }
template <class T> __device__ T negative(T number) { return multiply_add(-1, number, T{}); }
template <class T> __device__ double size_of(T number) { return magnitude(convert<Wide<T>>(number)); }
template <class T> __device__ T group_max(T number, int lanes) { return -warp_min(-number, lanes); }
