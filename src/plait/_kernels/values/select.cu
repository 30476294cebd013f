// Reads the values of a view, as derived/selection.py describes it, and converts them.
//
// One thread owns one value, and adds its duplicates in a fixed order, so repeated runs agree bit for bit.
// Slow only when one position has millions of duplicates.
#include "vectors.cuh"

enum Rule : unsigned char { AS_IT_IS, CONJUGATE, REAL_PART, ONE };

// Each of the arrays may be null.
template <class Index>
struct Selection {
  const Index *order, *starts;
  const Rule* rules;
};

// A row of `source` has the values of one matrix of a batch, and gives `count` of `values`.
template <class Index, class In, class Out>
__global__ void __launch_bounds__(BLOCK)
select_values(Out* values, int64 matrices, int64 count, Operand<In> source, Selection<Index> selection,
              double scale_re, double scale_im, bool conjugate) {
  const int64 index = thread_index(), matrix = matrices > 1 ? quotient(index, count) : 0, entry = index - matrix * count;
  if (index >= matrices * count) return;
  const auto [order, starts, rules] = selection;
  const Rule rule = rules ? rules[entry] : AS_IT_IS;
  Sum<Out> value = convert<Sum<Out>>(1);
  if (rule != ONE) {
    const int64 first = starts ? int64(starts[entry]) : entry, end = starts ? int64(starts[entry + 1]) : 0;
    value = convert<Sum<Out>>(*source.address(matrix, order ? int64(order[first]) : first));
    for (int64 at = first + 1; at < end; ++at) value = value + convert<Sum<Out>>(*source.address(matrix, order[at]));
    if (scale_re != 1 || scale_im != 0) value = scaled(Complex<double>{scale_re, scale_im}, value, Sum<Out>{});
  }
  if (rule == REAL_PART) value = convert<Sum<Out>>(real_part(value));
  values[index] = Out(conjugate_if(conjugate != (rule == CONJUGATE), value));
}
