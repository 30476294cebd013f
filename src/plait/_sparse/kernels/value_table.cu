// Finds values that a table lacks. Each writes its index to a slot chosen by its bits, so that a frequent value
// cannot hide the rare ones. Any writer may win a slot; the caller adds the winners and looks again.
#include "value_table.cuh"

template <class Value>
__global__ void __launch_bounds__(BLOCK)
find_missing(const Value* values, int64 count, const Value* table, int size, int* slots, int slot_bits) {
  const int64 index = thread_index();
  if (index >= count) return;
  const Value value = values[index];
  const Bits bits = Bits::of(value);
  if (Bits::of(load_cached(table + table_place(value, table, size))) == bits) return;
  constexpr uint64 GOLDEN = 0x9e3779b97f4a7c15ull;
  const uint64 mixed = bits.first * GOLDEN + bits.second;
  slots[(mixed ^ (mixed >> 32)) * GOLDEN >> (64 - slot_bits)] = int(index);
}
