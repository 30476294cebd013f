// Neighbouring elements of a dense row, which one thread loads, sums and stores together.
#pragma once
#include "vectors.cuh"

template <class T, int RUN>
struct alignas(RUN & (RUN - 1) ? alignof(T) : sizeof(T) * RUN < 16 ? sizeof(T) * RUN : 16) Run {
  T at[RUN];
};

template <class T, int RUN>
__device__ Run<T, RUN> operator+(Run<T, RUN> a, Run<T, RUN> b) {
#pragma unroll
  for (int each = 0; each < RUN; ++each) a.at[each] = a.at[each] + b.at[each];
  return a;
}

template <class T, int RUN>
__device__ Run<T, RUN> from_lane_at_xor(Run<T, RUN> run, int distance) {
#pragma unroll
  for (int each = 0; each < RUN; ++each) run.at[each] = from_lane_at_xor(run.at[each], distance);
  return run;
}

template <class T, int RUN>
__device__ Run<T, RUN> load_fresh(const Run<T, RUN>* address) {
  Run<T, RUN> run;
#pragma unroll
  for (int each = 0; each < RUN; ++each) run.at[each] = load_fresh(address->at + each);
  return run;
}

template <class Total, class Value, class In, int RUN>
__device__ void add_multiple(Run<Total, RUN>& sums, Value value, Run<In, RUN> run) {
#pragma unroll
  for (int each = 0; each < RUN; ++each) sums.at[each] = multiply_add(value, run.at[each], sums.at[each]);
}

// The runs that start in one column of an operand. If it is ROW_MAJOR, see `run_for` of runs.py for what it must be.
template <class T, int RUN, bool ROW_MAJOR = (RUN > 1)>
struct Runs {
  const char* first;
  int64 down;

  __device__ Runs(const Operand<T>& operand, int64 column)
      : first(operand.start + column * (ROW_MAJOR ? sizeof(T) : operand.across)), down(operand.down) {
    keep_in_register(first);
  }

  template <class Index>
  __device__ const Run<T, RUN>* in_row(Index row) const {
    return reinterpret_cast<const Run<T, RUN>*>(ROW_MAJOR ? stepped(first, row, int(down)) : first + row * down);
  }
};

// COUNT aligned neighbours, in the widest loads.
template <int COUNT, bool STREAMED = true, class T>
__device__ Run<T, COUNT> load_items(const T* items) {
  constexpr int WIDE = COUNT * sizeof(T) < 16 ? COUNT : 16 / sizeof(T);
  Run<Run<T, WIDE>, COUNT / WIDE> parts;
#pragma unroll
  for (int part = 0; part < COUNT / WIDE; ++part) {
    const Run<T, WIDE>* const address = reinterpret_cast<const Run<T, WIDE>*>(items) + part;
    parts.at[part] = STREAMED ? load_streamed(address) : load_cached(address);
  }
  return same_bits<Run<T, COUNT>>(parts);
}

// For shared memory. Left to itself, the compiler may load a run element by element.
template <class T>
__device__ T as_one_word(const T* address) {
  if constexpr (sizeof(T) > 16) return *address;
  else return same_bits<T>(*reinterpret_cast<const Word<T>*>(address));
}

// Scales runs of sums and stores them in Y. It reads alpha and beta once, for a thread that has many rows.
template <class Out>
struct Finisher {
  using Scalar = Complex<Real<Sum<Out>>>;
  Scalar alpha, beta;
  bool reads_y;

  template <class In>
  __device__ explicit Finisher(const Vectors<In, Out>& vectors) : alpha(convert<Scalar>(vectors.alpha.value())) {
    const Complex<double> given = vectors.beta.value();
    beta = convert<Scalar>(given), reads_y = given.re != 0 || given.im != 0;
  }

  template <class In, int RUN>
  __device__ void operator()(const Vectors<In, Out>& vectors, int64 row, int64 column, Run<Sum<Out>, RUN> sums) const {
    const auto at = [&](int each) { return vectors.y_at(row, column + each); };
    Run<Sum<Out>, RUN> old{};
    if (reads_y)
#pragma unroll
      for (int each = 0; each < RUN; ++each) old.at[each] = scaled(beta, *at(each), Sum<Out>{});
    Run<Out, RUN> run;
#pragma unroll
    for (int each = 0; each < RUN; ++each) run.at[each] = Out(scaled(alpha, sums.at[each], old.at[each]));
    if (RUN == 1 || (vectors.y_across == sizeof(Out) && reinterpret_cast<uint64>(at(0)) % sizeof run == 0))
      return store_streamed(reinterpret_cast<Run<Out, RUN>*>(at(0)), run);
#pragma unroll
    for (int each = 0; each < RUN; ++each) *at(each) = run.at[each];
  }

  // For a run that may reach beyond Y's `width`.
  template <class In, int RUN>
  __device__ void up_to(int64 width, const Vectors<In, Out>& vectors, int64 row, int64 column,
                        Run<Sum<Out>, RUN> sums) const {
    if (column + RUN <= width) return (*this)(vectors, row, column, sums);
#pragma unroll
    for (int each = 0; each < RUN - 1; ++each)
      if (column + each < width) (*this)(vectors, row, column + each, Run<Sum<Out>, 1>{sums.at[each]});
  }
};
