// The operands of a batch, with any strides. The fields are those of stacks.py and launches.py.
#pragma once
#include "runs.cuh"

// A matrix of a batch with two axes.
struct Member {
  int64 outer, inner;
};

struct Batch {
  int64 count, inner;

  __device__ Member operator[](int64 number) const {
    const int64 outer = inner == count ? 0 : quotient(number, inner);
    return {outer, number - outer * inner};
  }
};

// A dense matrix for each member. Values, like a vector, are one column.
template <class T>
struct Stack {
  char* start;
  int64 outer, inner, down, across;  // in bytes; 0 along an axis that is broadcast

  __device__ char* start_of(Member member) const { return start + member.outer * outer + member.inner * inner; }
  __device__ Operand<T> operator[](Member member) const { return {start_of(member), down, across}; }
};

template <class T>
struct Output {
  Stack<T> stack;
  Factor alpha, beta;

  __device__ Vectors<T, T> operator[](Member member) const {
    return {{}, stack.start_of(member), stack.down, stack.across, alpha, beta};
  }
};

template <class T>
__device__ T minus_infinity() { return T(same_bits<float>(0xff800000u)); }

// Whether a term is the maximum or the minimum that a product has stored, or ties with it.
template <class Top, class Value, class In>
__device__ bool is_chosen(Value value, In x, Top top) {
  const Sum<Top> term = Sum<Top>(Top(Sum<Top>(value) * Sum<Top>(x)));
  return term == Sum<Top>(top) || term != term;
}
