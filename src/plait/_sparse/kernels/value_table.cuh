// A table of a matrix's distinct values, sorted by their bits. Bits, not numbers: -0.0 and each NaN stay themselves.
#pragma once
#include "warp.cuh"

// The order must be that of value_table.py.
struct Bits {
  uint64 first, second;

  template <class Value>
  __device__ static Bits of(Value value) {
    if constexpr (sizeof(Value) == 16) return same_bits<Bits>(value);
    else return {same_bits<Word<Value>>(value), 0};
  }
  __device__ bool operator<(Bits other) const { return first != other.first ? first < other.first : second < other.second; }
  __device__ bool operator==(Bits other) const { return first == other.first && second == other.second; }
};

// The place of `value` in a table that holds it; otherwise some place within the table.
template <class Value>
__device__ int table_place(Value value, const Value* table, int size) {
  int low = 0;
  for (int high = size - 1; low < high;) {
    const int middle = (low + high) / 2;
    if (Bits::of(load_cached(table + middle)) < Bits::of(value)) low = middle + 1;
    else high = middle;
  }
  return low;
}
