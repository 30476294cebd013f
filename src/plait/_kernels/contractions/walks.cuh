// Moves boxes of strided tensors between global and shared memory. The fields are those that walks.py writes.
//
// A box takes a range of each mode. All boxes have one shape, so a thread finds its first element once, and reaches
// the others by the same steps in every box. Each tensor is walked in its own memory order, whatever the others' are.
//
// A range may pass the end of its mode. So a guard has a field of bits for each such mode, which counts along it, and
// is biased to carry into its top bit just past the end.
#pragma once
#include "modes.cuh"
#include "operands.cuh"
#include "shared_copies.cuh"

constexpr int MOST_STEPS = 32, MOST_GRID_MODES = 12;
constexpr unsigned NOWHERE = 1 << 30;  // the guard of a thread without elements, and of the steps after the last

struct Spot {
  int64 global;  // in bytes, as is the next
  int shared;
  unsigned guard;

  __device__ Spot operator+(const Spot& other) const {
    return {global + other.global, shared + other.shared, guard + other.guard};
  }
};

struct Walk {
  int64 threads, mode_count, step_count;
  int64 is_wide;       // whether a step moves 16 bytes, and not one element
  int64 may_be_short;  // whether the last box along a mode may end within such a step
  int64 top_bits;      // of the guard's fields
  struct { Divisor extent; Spot stride; } modes[8];  // over the threads
  Spot steps[MOST_STEPS];

  __device__ Spot of_thread() const {
    Spot spot{0, 0, threadIdx.x < int(threads) ? 0 : NOWHERE};
    int number = threadIdx.x;
#pragma unroll 1
    for (int mode = 0; mode < int(mode_count); ++mode) {
      const int coordinate = modes[mode].extent.take_remainder(number);
      const Spot& stride = modes[mode].stride;
      spot = spot + Spot{coordinate * stride.global, coordinate * stride.shared, coordinate * stride.guard};
    }
    return spot;
  }
};

// The boxes of a step, of which each block takes every `blocks`th.
struct Grid {
  int64 boxes, blocks, mode_count;
  // A stride's guard is what the mode's last box lacks.
  struct { Divisor extent; Spot strides[3]; } modes[MOST_GRID_MODES];

  __device__ Spot corner(int box, int tensor) const {
    Spot spot{};
#pragma unroll 1
    for (int mode = 0; mode < int(mode_count); ++mode) {
      const int coordinate = modes[mode].extent.take_remainder(box);
      spot.global += coordinate * modes[mode].strides[tensor].global;
      if (coordinate == int(modes[mode].extent.value) - 1) spot.guard += modes[mode].strides[tensor].guard;
    }
    return spot;
  }
};

// One thread's way through one box.
template <class InTensor, class InShared>
struct Walker {
  static constexpr int WIDTH = 16 / sizeof(InTensor);
  const Walk& walk;
  char *tensor, *shared;
  unsigned guard;
  bool has_short_steps;

  __device__ Walker(const Walk& walk, const Spot& own, const Spot& corner, const void* tensor, char* shared)
      : walk(walk), tensor(static_cast<char*>(const_cast<void*>(tensor)) + (own.global + corner.global)),
        shared(shared + own.shared), guard(own.guard + corner.guard),
        has_short_steps(corner.guard && walk.may_be_short) {}

  // Starts to copy the box into shared memory. The first cache joins the halves of sectors that padding has parted.
  __device__ void fetch() const {
    const auto nothing = [](Step) { return 0; };
    const auto copy = [](Step step, int item) { start_copy<1, true>(step.near + item, step.far + item, true); };
    if (is_wide()) {
      each_step<WIDTH, 2>(nothing, [](Step step, int) { start_copy<WIDTH, true>(step.near, step.far, true); });
      if (has_short_steps) each_item(true, copy);
    } else if constexpr (copies_without_waiting<InTensor, 1>) {
      each_step<1, 4>(nothing, copy);
    } else {
      // Whole words, since a load that fills half of a register waits for the one that fills the other half.
      using Bits = Word<InTensor>;
      using Loaded = Word<char[sizeof(Bits) < 4 ? 4 : sizeof(Bits)]>;
      each_step<1, sizeof(Bits) < 8 ? 8 : 4>(
          [](Step step) { return Loaded(load_cached(reinterpret_cast<const Bits*>(step.far))); },
          [](Step step, Loaded loaded) { *reinterpret_cast<Bits*>(step.near) = Bits(loaded); });
    }
  }

  __device__ void store(bool conjugate, const Writer<InShared, InTensor>& write) const {
    const auto result = [&](InShared sum) { return write.without_beta(conjugate_if(conjugate, sum)); };
    if (write.reads || has_short_steps) {
      each_item(false, [&](Step step, int item) { write(step.far + item, conjugate_if(conjugate, step.near[item])); });
    } else if (is_wide()) {
      struct alignas(16) Sums { InShared items[WIDTH]; };
      const auto load = [](Step step) { return *reinterpret_cast<const Sums*>(step.near); };
      each_step<WIDTH, 2>(load, [&](Step step, Sums sums) {
        struct alignas(16) Results { InTensor items[WIDTH]; } results;
#pragma unroll
        for (int item = 0; item < WIDTH; ++item) results.items[item] = result(sums.items[item]);
        *reinterpret_cast<Results*>(step.far) = results;
      });
    } else {
      each_step<1, 4>([](Step step) { return *step.near; }, [&](Step step, InShared sum) { *step.far = result(sum); });
    }
  }

 private:
  struct Step {
    InTensor* far;
    InShared* near;
    unsigned guard;
  };

  __device__ bool is_wide() const { return WIDTH > 1 && walk.is_wide; }
  __device__ bool has(Step step, int item) const { return !(step.guard + item & unsigned(walk.top_bits)); }

  __device__ Step step_at(int number) const {
    Spot spot = walk.steps[number];
#ifdef __CUDA_ARCH__
    asm volatile("" : "+l"(spot.global), "+r"(spot.shared));  // once for the warp, and not under each lane's guard
#endif
    return {reinterpret_cast<InTensor*>(tensor + spot.global), reinterpret_cast<InShared*>(shared + spot.shared),
            guard + spot.guard};
  }

  // For each whole step of STEP_WIDTH elements, with AT_ONCE loads before their stores.
  template <int STEP_WIDTH, int AT_ONCE, class Load, class Store>
  __device__ void each_step(Load load, Store store) const {
#pragma unroll 1
    for (int first = 0; first < int(walk.step_count); first += AT_ONCE) {
      Step steps[AT_ONCE];
      decltype(load(steps[0])) loaded[AT_ONCE] = {};
#pragma unroll
      for (int each = 0; each < AT_ONCE; ++each) {
        steps[each] = step_at(first + each);
        if (has(steps[each], STEP_WIDTH - 1)) loaded[each] = load(steps[each]);
      }
#pragma unroll
      for (int each = 0; each < AT_ONCE; ++each)
        if (has(steps[each], STEP_WIDTH - 1)) store(steps[each], loaded[each]);
    }
  }

  // The slow way, for each element or for those of the wide steps that are cut short.
  template <class Do>
  __device__ void each_item(bool only_if_short, Do action) const {
#pragma unroll 1
    for (int number = 0; number < int(walk.step_count); ++number) {
      const Step step = step_at(number);
      const int width = only_if_short && has(step, WIDTH - 1) ? 0 : is_wide() ? WIDTH : 1;
#pragma unroll 1
      for (int item = 0; item < width && has(step, item); ++item) action(step, item);
    }
  }
};
