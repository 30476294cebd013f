// Reads the values of a view, as derived/selection.py describes it, and converts them.
#include "vectors.cuh"

enum Rule : unsigned char { AS_IT_IS, CONJUGATE, REAL_PART, ONE };

// One thread a value. `order` and `rules` may be null.
template <class Index, class In, class Out>
__global__ void __launch_bounds__(BLOCK)
select_values(Out* values, int64 count, const char* source, int64 stride, const Index* order, double scale_re,
              double scale_im, const Rule* rules, bool conjugate) {
  const int64 index = thread_index();
  if (index >= count) return;
  const Rule rule = rules ? rules[index] : AS_IT_IS;
  Sum<Out> value = convert<Sum<Out>>(1);
  if (rule != ONE) {
    value = convert<Sum<Out>>(*reinterpret_cast<const In*>(source + (order ? int64(order[index]) : index) * stride));
    if (scale_re != 1 || scale_im != 0) value = scaled(Complex<double>{scale_re, scale_im}, value, Sum<Out>{});
  }
  if (rule == REAL_PART) value = convert<Sum<Out>>(real_part(value));
  values[index] = Out(conjugate_if(conjugate != (rule == CONJUGATE), value));
}
