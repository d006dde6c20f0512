#pragma once

#include <cstdint>

#include "core/divisor.h"
#include "core/integer.h"
#include "cuda/common/launch.cuh"

namespace seqfuse::cuda {

struct Pixel {
  int64_t sample, channel, row, column;
};

// One thread for each place of an (N, C, H, W) grid, neighbouring threads along the axis that is
// contiguous in memory.
class ImageGrid {
 public:
  static constexpr int kThreads = 256;

  ImageGrid(const Pixel& size, bool channels_last)
      : count_(size.sample * size.channel * size.row * size.column),
        channels_last_(channels_last),
        inner_(channels_last ? size.channel : size.column),
        middle_(channels_last ? size.column : size.row),
        outer_(channels_last ? size.row : size.channel) {}

  Launch launch(cudaStream_t stream) const {
    return {unsigned(ceil_div(count_, kThreads)), kThreads, 0, stream};
  }

  // False for the last block's spare threads. Index holds the number of threads.
  template <class Index = int64_t>
  __device__ bool locate(Pixel& pixel, unsigned block = blockIdx.x) const {
    Index index = Index(block) * kThreads + threadIdx.x;
    if (index >= Index(count_)) return false;
    const Index inner = inner_.take_digit(index);
    const Index middle = middle_.take_digit(index);
    const Index outer = outer_.take_digit(index);
    pixel =
        channels_last_ ? Pixel{index, inner, outer, middle} : Pixel{index, outer, middle, inner};
    return true;
  }

 private:
  int64_t count_;
  bool channels_last_;
  Divisor inner_, middle_, outer_;
};

}  // namespace seqfuse::cuda
