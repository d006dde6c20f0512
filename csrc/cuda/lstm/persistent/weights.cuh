// Recurrent weights in registers, and their products with a tile on the tensor cores.
#pragma once

#include "cuda/common/launch.cuh"
#include "cuda/common/ptx_mma.cuh"
#include "cuda/lstm/views.h"

namespace seqfuse::cuda::lstm {

constexpr int kChunk = 32;

// float16 has TF32's mantissa, so float32 multiplies float16 operands, scaled into their range.
template <class T>
constexpr bool kScaled = std::is_same_v<T, float>;

template <class T>
using Operand = std::conditional_t<kScaled<T>, __half, T>;

__device__ inline uint32_t magnitude_bits(float value) { return __float_as_uint(fabsf(value)); }

// The power of two that brings a magnitude into [2^14, 2^15), and its inverse.
struct Scale {
  float factor = 1, inverse = 1;

  __device__ static Scale for_bits(uint32_t magnitude) {
    const uint32_t exponent = max(magnitude >> 23, 15u);
    return {__uint_as_float((268 - exponent) << 23), __uint_as_float((exponent - 14) << 23)};
  }
};

// A 32 x 8 result. With r = lane / 4 and q = lane % 4, a thread has rows 4r to 4r + 3 of the
// sequences 2q and 2q + 1.
struct Product {
  float tiles[2][4] = {};

  __device__ float4 of_sequence(int which) const {
    return {tiles[0][which], tiles[0][2 + which], tiles[1][which], tiles[1][2 + which]};
  }
};

// A product summed in independent chains, so that one MMA need not wait for the last.
template <int kChains>
struct Chains {
  Product chains[kChains];

  __device__ float4 of_sequence(int which, float factor) const {
    float4 sum = chains[0].of_sequence(which);
    if constexpr (kChains == 2) {
      const float4 more = chains[1].of_sequence(which);
      sum = {sum.x + more.x, sum.y + more.y, sum.z + more.z, sum.w + more.w};
    }
    return {sum.x * factor, sum.y * factor, sum.z * factor, sum.w * factor};
  }
};

// A thread's 32 weights of a block, as they lie in memory: 4 rows of 8, or transposed, 8 rows of 4.
template <class T, bool kTransposed>
struct Patch {
  static constexpr int kRows = kTransposed ? 8 : 4, kColumns = kTransposed ? 4 : 8;
  using Row = Vector<uint32_t, kColumns * sizeof(T) / 4>;

  Row rows[kRows] = {};

  // `matrix` is [4 * size][size]; the block starts at `row` and `column`. Zero outside the matrix.
  __device__ Patch(const T* matrix, int size, int row, int column) {
    const int lane = threadIdx.x % kWarpSize;
    row += kRows * (kTransposed ? lane % 4 : lane / 4);
    column += kColumns * (kTransposed ? lane / 4 : lane % 4);
    if (row >= 4 * size || column >= size) return;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      rows[i] = *reinterpret_cast<const Row*>(matrix + ((row + i) * size + column));
    }
  }

  __device__ uint32_t largest_magnitude() const {
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < kRows * kColumns; ++i) {
      largest = max(largest, magnitude_bits(__uint_as_float(rows[i / kColumns][i % kColumns])));
    }
    return largest;
  }

  // Columns 2 * pair and the next, of one of the thread's 4 rows of the product.
  __device__ uint32_t operand_pair(int row, int pair, float factor) const {
    if constexpr (kScaled<T>) {
      const auto at = [&](int column) {
        return factor * __uint_as_float(kTransposed ? rows[column][row] : rows[row][column]);
      };
      return pack_pair<Operand<T>>(at(2 * pair), at(2 * pair + 1));
    } else if constexpr (kTransposed) {
      return __byte_perm(rows[2 * pair][row / 2], rows[2 * pair + 1][row / 2],
                         row % 2 == 0 ? 0x5410 : 0x7632);
    } else {
      return rows[row][pair];
    }
  }
};

// A 32 x 32 block. A thread holds rows 4r to 4r + 3 of columns 8q to 8q + 7, which permutes the
// MMA's rows and columns so that the other operand is 16 contiguous bytes of sequence r.
template <class T>
struct WeightBlock {
  uint32_t fragments[2][2][4];  // [rows 0-1 or 2-3][columns 0-3 or 4-7]

  template <bool kTransposed>
  __device__ void set(const Patch<T, kTransposed>& patch, float factor) {
#pragma unroll
    for (int row = 0; row < 4; ++row) {
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        fragments[row / 2][pair / 2][pair % 2 * 2 + row % 2] =
            patch.operand_pair(row, pair, factor);
      }
    }
  }

  template <int kChains>
  __device__ void multiply(uint4 operand, Chains<kChains>& sums) const {
#pragma unroll
    for (int tile = 0; tile < 2; ++tile) {
      mma_16x8x16<Operand<T>>(sums.chains[0].tiles[tile], fragments[tile][0], operand.x, operand.y);
    }
#pragma unroll
    for (int tile = 0; tile < 2; ++tile) {
      mma_16x8x16<Operand<T>>(sums.chains[kChains - 1].tiles[tile], fragments[tile][1], operand.z,
                              operand.w);
    }
  }
};

// A warp's weights: `kOctets` runs of 8 units, each against `kChunks` chunks of the hidden state.
template <class T, int kOctets, int kChunks>
struct Weights {
  WeightBlock<T> blocks[kOctets][kChunks];
  float inverse_scale = 1;

  // A block's rows are gates, or with kTransposed, elements of the hidden state.
  template <bool kTransposed>
  __device__ void load(const Recurrence& pass, int direction, int first_unit, int first_chunk,
                       int chunk_stride) {
    const int size = pass.padded_hidden;
    const T* matrix = pass.weight.row<T>(int64_t(direction) * size * 4);
    const auto read = [&](int block) {
      return Patch<T, kTransposed>(matrix, size, (first_unit + block % kOctets * 8) * 4,
                                   (first_chunk + block / kOctets * chunk_stride) * kChunk);
    };
    Scale scale;
    if constexpr (kScaled<T>) {
      uint32_t largest = 0;
#pragma unroll 2
      for (int block = 0; block < kOctets * kChunks; ++block) {
        largest = max(largest, read(block).largest_magnitude());
      }
      scale = Scale::for_bits(__reduce_max_sync(kAllLanes, largest));
    }
    inverse_scale = scale.inverse;
#pragma unroll
    for (int block = 0; block < kOctets * kChunks; ++block) {
      blocks[block % kOctets][block / kOctets].set(read(block), scale.factor);
    }
  }
};

}  // namespace seqfuse::cuda::lstm
