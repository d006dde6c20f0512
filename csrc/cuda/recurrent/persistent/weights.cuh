// Recurrent weights in registers, and their products with a tile on the tensor cores.
#pragma once

#include "cuda/common/ptx_mma.cuh"
#include "cuda/recurrent/persistent/operands.cuh"
#include "cuda/recurrent/persistent/registers.cuh"

namespace seqfuse::cuda::recurrent {

constexpr int kChunk = 32;

// How many of a warp's chunks must be full, which sets a kernel's least hidden size.
constexpr int full_chunks(int chunks) { return chunks == 8 ? 6 : chunks - 1; }

__device__ inline float4 operator+(const float4& a, const float4& b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

// A 32 x 8 result. With r = lane / 4 and q = lane % 4, a thread has rows 4r to 4r + 3 of the
// sequences 2q and 2q + 1.
struct Product {
  float tiles[2][4] = {};

  __device__ float4 of_sequence(int which) const {
    return {tiles[0][which], tiles[0][2 + which], tiles[1][which], tiles[1][2 + which]};
  }
};

// A product summed in independent chains, so that one MMA need not wait for the last. With a
// `kFoldedRow`, that row of the thread's four has the other half of its sum in `folded`.
template <int kChains, int kFoldedRow = -1>
struct Chains {
  Product chains[kChains];
  float folded[4] = {};

  __device__ float4 of_sequence(int which, float factor) const {
    float4 sum = chains[0].of_sequence(which);
    if constexpr (kChains == 2) {
      const float4 both = sum + chains[1].of_sequence(which);
      sum = kFoldedRow < 0 ? both : float4{both.x, both.y, sum.z, sum.w};
    }
    if constexpr (kFoldedRow >= 0) (kFoldedRow == 0 ? sum.x : sum.z) += folded[2 + which];
    return {sum.x * factor, sum.y * factor, sum.z * factor, sum.w * factor};
  }
};

// A thread's 32 weights of a block, as they lie in memory: a unit's 4 gates by 8 columns, or
// transposed, two units' by 4 columns. Gates that the cell lacks are zero.
template <class K, bool kTransposed>
struct Patch {
  using T = typename K::T;
  static constexpr int kRows = kTransposed ? 8 : 4, kColumns = kTransposed ? 4 : 8;
  static constexpr int kPlanes = kTransposed ? K::kPlanes : K::kForwardWeightPlanes;
  using Row = Vector<uint32_t, kColumns * sizeof(T) / 4>;

  Row rows[kRows] = {};

  Patch() = default;

  // The thread's first unit and column, in the block that starts there.
  __device__ static int2 corner(int unit, int column) {
    const int lane = threadIdx.x % kWarpSize;
    return {unit + (kTransposed ? lane % 4 * 2 : lane / 4),
            column + kColumns * (kTransposed ? lane / 4 : lane % 4)};
  }

  // `matrix` has `size` units and columns. The block is zero outside it.
  __device__ Patch(const T* matrix, int size, int first_unit, int first_column) {
    const auto [unit, column] = corner(first_unit, first_column);
    if (unit >= size || column >= size) return;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (i % 4 >= K::kGates) continue;
      const int row = staged_row<typename K::Cell>(size, unit + i / 4, i % 4);
      rows[i] = *reinterpret_cast<const Row*>(matrix + (row * size + column));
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

  // Two columns of one of the thread's 4 rows of the product: neighbours, unless transposed.
  __device__ uint32_t operand_pair(int row, int low, int high, float factor, int plane) const {
    if constexpr (sizeof(T) == 4) {
      const auto at = [&](int column) {
        return factor * __uint_as_float(kTransposed ? rows[column][row] : rows[row][column]);
      };
      return K::template pair_of<kPlanes>(at(low), at(high), plane);
    } else if constexpr (kTransposed) {
      return __byte_perm(rows[low][row / 2], rows[high][row / 2], row % 2 == 0 ? 0x5410 : 0x7632);
    } else {
      return rows[row][low / 2];
    }
  }
};

// A 32 x 32 block. A thread holds rows 4r to 4r + 3 of columns 8q to 8q + 7, which permutes the
// MMA's rows and columns so that the other operand is 16 contiguous bytes of sequence r.
//
// Four gates take four MMAs, two tiles of rows by two halves of the columns, and two gates take
// two. An odd gate has one fragment. Its two halves are folded into one tile; or transposed, it
// makes MMAs of half the depth.
template <class K, bool kTransposed>
class alignas(16) WeightBlock {
  static constexpr int kGates = K::kGates, kPairs = kGates / 2, kLast = kGates - 1;
  static constexpr int kPlanes = Patch<K, kTransposed>::kPlanes;
  static constexpr bool kHasOddGate = kGates % 2 == 1;

 public:
  template <int kChains>
  using Result = Chains<kChains, kHasOddGate && !kTransposed ? kLast : -1>;

  __device__ void set(const Patch<K, kTransposed>& patch, float factor) {
#pragma unroll
    for (int i = 0; i < kPlanes * kGates * 4; ++i) {
      const int plane = i / 4 / kGates, index = i / 4 % kGates, word = i % 4;
      const auto pair = [&](int row, int which) {
        return patch.operand_pair(row, 2 * which, 2 * which + 1, factor, plane);
      };
      uint32_t& held = fragments_[plane][index][word];
      if (index < 2 * kPairs) {
        held = pair(2 * tile_of(index) + word % 2, pair_of(half_of(index), word / 2));
      } else if (kTransposed) {
        held = patch.operand_pair(word, kLast, 4 + kLast, factor, plane);
      } else {
        held = pair(kLast, pair_of(word % 2, word / 2));
      }
      // ptxas would convert them only after loading every block, and spill the float32 values.
      if constexpr (sizeof(typename K::T) == 4) held = in_register(held);
    }
  }

  // `operand(plane)` gives the other side. The product of the two second planes is negligible.
  template <class OperandOf, class Sums>
  __device__ void multiply(const OperandOf& operand, Sums& sums) const {
    if constexpr (kPlanes == 2) multiply_planes(1, operand(0), sums);
    if constexpr (K::kPlanes == 2) multiply_planes(0, operand(1), sums);
    multiply_planes(0, operand(0), sums);
  }

 private:
  static constexpr int kTiles = kTransposed || kPairs == 2 ? 2 : 1;

  __device__ static constexpr int tile_of(int index) { return index % kTiles; }
  __device__ static constexpr int half_of(int index) { return index / kTiles; }

  // Which pair of a thread's columns is the first or second in a half. See GateOperands::store.
  __device__ static constexpr int pair_of(int half, int which) {
    return kTransposed && kPairs == 1 ? 2 * which : 2 * half + which;
  }

  template <int kChains, int kFoldedRow>
  __device__ void multiply_planes(int plane, uint4 operand,
                                  Chains<kChains, kFoldedRow>& sums) const {
    using Operand = typename K::Operand;
    const uint32_t pairs[] = {operand.x, operand.y, operand.z, operand.w};
    const auto multiply_half = [&](float(&to)[4], int index, int half) {
      mma_16x8x16<Operand>(to, fragments_[plane][index], pairs[2 * half], pairs[2 * half + 1]);
    };
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i) {
      multiply_half(sums.chains[half_of(i) % kChains].tiles[tile_of(i)], i, half_of(i));
    }
    if constexpr (kHasOddGate && kTransposed) {
      const uint32_t both_units = pairs[2 * kPairs];
      const uint32_t* odd = fragments_[plane][kLast];
      mma_16x8x8<Operand>(sums.chains[kChains - 1].tiles[0], odd[0], odd[1], both_units);
      mma_16x8x8<Operand>(sums.chains[kChains - 1].tiles[1], odd[2], odd[3], both_units);
    } else if constexpr (kHasOddGate) {
      multiply_half(sums.chains[0].tiles[kPairs], kLast, 0);
      multiply_half(sums.folded, kLast, 1);
    }
  }

  uint32_t fragments_[kPlanes][kGates][4];
};

template <class T>
__device__ const T* recurrent_weights(const Recurrence& pass, int direction) {
  return pass.weight.row<T>(direction * pass.gate_columns());
}

// Reads runs of 8 units against chunks of the hidden state. A block's rows are gates, or with
// kTransposed, elements of the hidden state.
template <class K, bool kTransposed>
struct StridedPatches {
  const Recurrence& pass;
  int direction, first_unit, first_chunk, chunk_stride;

  __device__ Patch<K, kTransposed> operator()(int octet, int chunk) const {
    return {recurrent_weights<typename K::T>(pass, direction), int(pass.padded_hidden),
            first_unit + octet * 8, (first_chunk + chunk * chunk_stride) * kChunk};
  }
};

// A warp's blocks of weights. Past kMostHeld, or twice as many of up to two gates, they lie in
// shared memory.
template <class K, bool kTransposed, int kOctets, int kChunks, int kThreads, int kMostHeld>
class Weights {
 public:
  using Block = WeightBlock<K, kTransposed>;

 private:
  static constexpr int kBlocks = kOctets * kChunks, kVectors = sizeof(Block) / sizeof(uint4);
  static constexpr int kRoom = K::kGates <= 2 ? 2 * kMostHeld : kMostHeld;
  static constexpr int kHeld = kBlocks < kRoom ? kBlocks : kRoom;

 public:
  static constexpr int kInShared = kBlocks - kHeld;

  struct Overflow {
    uint4 vectors[kInShared == 0 ? 1 : kInShared * kVectors * kThreads];
  };

  // Make this first: ptxas spills for good whatever is live while it loads.
  template <class Patches>
  __device__ Weights(const Patches& patches, Overflow& overflow)
      : overflow_(overflow.vectors[kInShared == 0 ? 0 : threadIdx.x]) {
    const auto read = [&](int block) { return patches(block % kOctets, block / kOctets); };
    Scale scale;
    if constexpr (K::kScaled) {
      uint32_t largest = 0;
#pragma unroll 2
      for (int block = 0; block < kBlocks; ++block) {
        largest = max(largest, read(block).largest_magnitude());
      }
      scale = Scale::for_bits(largest_of_warp(largest));
    }
    inverse_scale_ = scale.inverse;
#pragma unroll 2
    for (int block = kHeld; block < kBlocks; ++block) {
      Block weights;
      weights.set(read(block), scale.factor);
#pragma unroll
      for (int i = 0; i < kVectors; ++i)
        *vector_of(block, i) = reinterpret_cast<const uint4*>(&weights)[i];
    }
#pragma unroll
    for (int block = 0; block < kHeld; ++block) {
      held_[block].set(read(block), scale.factor);
    }
  }

  __device__ float inverse_scale() const { return inverse_scale_; }

  __device__ Block block(int octet, int chunk) const {
    const int index = chunk * kOctets + octet;
    if (index < kHeld) return held_[index];
    Block weights;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) reinterpret_cast<uint4*>(&weights)[i] = *vector_of(index, i);
    return weights;
  }

 private:
  __device__ uint4* vector_of(int block, int i) const {
    return overflow_[0] + ((block - kHeld) * kVectors + i) * kThreads;
  }

  SharedMember<uint4, Overflow> overflow_;
  Block held_[kHeld];
  float inverse_scale_;
};

}  // namespace seqfuse::cuda::recurrent
