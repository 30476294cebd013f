// Values of any type that a kernel on indices moves along, which saves a launch of their own.
#pragma once
#include "numbers.cuh"

struct Cargo {
  const void* from;
  void* to;
  int64 bytes;  // of a value; 0 if there are none

  template <int BYTES>
  __device__ void move_if(int64 source, int64 place) const {
    using Value = typename WordOf<BYTES>::Type;
    if (bytes == BYTES) static_cast<Value*>(to)[place] = load_cached(static_cast<const Value*>(from) + source);
  }

  __device__ void move(int64 source, int64 place) const {
    move_if<2>(source, place), move_if<4>(source, place), move_if<8>(source, place), move_if<16>(source, place);
  }
};
