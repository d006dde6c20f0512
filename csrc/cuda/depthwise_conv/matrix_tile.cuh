// The tiles of the tensor-core kernels: 32 channels' lines of 16-bit elements in shared memory, a
// row each whatever the layout. A tile passes through registers, so that the next one can be on its
// way while this one is in use.
#pragma once

#include "cuda/common/launch.cuh"
#include "cuda/common/ptx_predicated.cuh"
#include "cuda/depthwise_conv/kernels.h"

namespace seqfuse::cuda::depthwise_conv {

constexpr int kMatrixThreads = MatrixShape::kWarps * kWarpSize;
constexpr int kRowsOfWarp = MatrixShape::kChannels / MatrixShape::kWarps;

// A block's 32 channels of one sample, from some column on. Columns [first, end) exist.
template <class Element>
struct LineWindow {
  Element* origin;
  int step;  // elements between columns if the channels are last, or else between channels
  int first, end, channels;
  bool channels_last;

  __device__ bool has(int column) const { return column >= first && column < end; }
};

// With the channels last, a thread moves two columns of eight channels and transposes them in
// registers. Otherwise a warp moves the rows that it computes on, an element a lane.
template <int kColumns>
class MatrixTile {
 public:
  __device__ explicit MatrixTile(uint16_t* shared) : shared_(shared) {}

  // Each eight rows start eight banks further on, for the transposing threads.
  __device__ uint16_t* row(int channel) const {
    return shared_ + channel * kColumns + channel / 8 * 16;
  }

  // Starts loading, with zeros for what does not exist.
  __device__ void fetch(const LineWindow<const uint16_t>& from) {
#pragma unroll
    for (uint32_t& word : words_) word = 0;
    if (from.channels_last) {
#pragma unroll
      for (int i = 0; i < 2 * kPasses; ++i) {
        const int column = i / 2 * kPassColumns + pair_column() + i % 2;
        load_if<16>(column < kColumns && from.has(column) && octet() < from.channels,
                    words_ + 4 * i, from.origin + octet() + int64_t(column) * from.step);
      }
      return;
    }
#pragma unroll
    for (int r = 0; r < kRowsOfWarp; ++r) {
      const uint16_t* line = from.origin + int64_t(own_row(r)) * from.step + lane();
      const unsigned count = own_row(r) < from.channels ? max(from.end - from.first, 0) : 0;
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        load_if<2>(unsigned(lane() - from.first + i * kWarpSize) < count, &words_[r * kLoads + i],
                   line + i * kWarpSize);
      }
    }
  }

  // Puts what was fetched into shared memory.
  __device__ void commit(bool channels_last) const {
    if (channels_last) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const int column = pass * kPassColumns + pair_column();
        if (column >= kColumns) break;
        uint32_t* to = reinterpret_cast<uint32_t*>(row(octet()) + column);
#pragma unroll
        for (int c = 0; c < 8; ++c) {
          to[c * kColumns / 2] =
              pair_of(words_[8 * pass + c / 2], words_[8 * pass + 4 + c / 2], c % 2);
        }
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kRowsOfWarp * kLoads; ++i) {
      const int column = i % kLoads * kWarpSize + lane();
      if (column < kColumns) row(own_row(i / kLoads))[column] = uint16_t(words_[i]);
    }
  }

  __device__ void flush(const LineWindow<uint16_t>& to) const {
    static_assert(kColumns == kPassColumns);
    if (to.channels_last) {
      const uint32_t* from = reinterpret_cast<const uint32_t*>(row(octet()) + pair_column());
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t words[4];
#pragma unroll
        for (int i = 0; i < 4; ++i)
          words[i] = pair_of(from[i * kColumns], from[i * kColumns + kColumns / 2], half);
        const int column = pair_column() + half;
        store_if<16>(to.has(column) && octet() < to.channels,
                     to.origin + octet() + int64_t(column) * to.step, words);
      }
      return;
    }
#pragma unroll
    for (int r = 0; r < kRowsOfWarp; ++r) {
      uint16_t* line = to.origin + int64_t(own_row(r)) * to.step + lane();
      const unsigned count = own_row(r) < to.channels ? max(to.end - to.first, 0) : 0;
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const uint32_t word = row(own_row(r))[lane() + i * kWarpSize];
        store_if<2>(unsigned(lane() - to.first + i * kWarpSize) < count, line + i * kWarpSize,
                    &word);
      }
    }
  }

  __device__ static int lane() { return threadIdx.x % kWarpSize; }
  __device__ static int own_row(int r) { return threadIdx.x / kWarpSize * kRowsOfWarp + r; }

 private:
  static constexpr int kPassColumns = kMatrixThreads / 2,
                       kPasses = ceil_div(kColumns, kPassColumns);
  static constexpr int kLoads = ceil_div(kColumns, kWarpSize);

  __device__ static int octet() { return threadIdx.x % 4 * 8; }
  __device__ static int pair_column() { return threadIdx.x / 4 * 2; }

  // The low halves of both words, or the high ones.
  __device__ static uint32_t pair_of(uint32_t first, uint32_t second, bool high) {
    return __byte_perm(first, second, high ? 0x7632 : 0x5410);
  }

  uint16_t* shared_;
  uint32_t words_[std::max(8 * kPasses, kRowsOfWarp* kLoads)];
};

}  // namespace seqfuse::cuda::depthwise_conv
