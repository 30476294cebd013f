// Numbers between -1 and 1, from a hash (SplitMix64) of their places. cuRAND takes longer to load than a solve.
#include "warp.cuh"

template <class Part>
__global__ void __launch_bounds__(BLOCK) fill_with_noise(Part* out, int64 length, uint64 seed) {
  uint64 bits = (thread_index() + (seed << 40) + 1) * 0x9e3779b97f4a7c15ull;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9ull;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebull;
  if (thread_index() < length) out[thread_index()] = Part(int64(bits ^ (bits >> 31)) * 0x1p-63);
}
