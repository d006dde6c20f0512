#pragma once

namespace seqfuse::cuda::depthwise_conv {

// Calls `use(i, load(wanted, i))` for i = first, first + step, ... below `end`, with kAtOnce loads
// in flight. `#pragma unroll` would wait for each load of its remainder, which is all of a short
// loop.
template <int kAtOnce, class Load, class Use>
__device__ void load_in_batches(int first, int end, int step, const Load& load, const Use& use) {
#pragma unroll 1
  for (; first < end; first += kAtOnce * step) {
    decltype(load(true, 0)) loaded[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) loaded[i] = load(first + i * step < end, first + i * step);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i * step < end) use(first + i * step, loaded[i]);
    }
  }
}

}  // namespace seqfuse::cuda::depthwise_conv
