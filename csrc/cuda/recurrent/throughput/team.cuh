// A thread's place in its cluster, and the cells that it owns.
#pragma once

#include "cuda/common/launch.cuh"
#include "cuda/recurrent/cell.cuh"
#include "cuda/recurrent/throughput/kernels.h"

namespace seqfuse::cuda::recurrent::throughput {

template <class Cell_, class T_, int kMembers_>
struct Types {
  using Cell = Cell_;
  using T = T_;
  static constexpr Geometry kGeometry{Cell::kTraits, sizeof(T), kMembers_};
  static constexpr int kOctets = kGeometry.octets(), kMembers = kMembers_;
  static constexpr int kUnits = kGeometry.units(), kGroupUnits = kGeometry.group_units();
  static constexpr uint32_t kEveryMember = ~0u >> (32 - kMembers);

  // A thread has one unit of each of its warp's octets, and two members of each 8.
  static constexpr int kOwnMembers = kMembers / 4;
  template <class Value>
  using OfCells = Value[kOctets][kOwnMembers];

  template <class Body>
  __device__ __forceinline__ static void for_each_cell(const Body& body) {
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
#pragma unroll
      for (int own = 0; own < kOwnMembers; ++own) body(octet, own);
    }
  }

  __device__ static int member(int own, int lane) { return own / 2 * 8 + lane % 4 * 2 + own % 2; }

  // Forward. A split gate's recurrent half has sums of its own, after the others.
  static constexpr int kGates = Cell::kTraits.gates, kSplit = Cell::kTraits.split_gates;
  static constexpr int kTiles = kGeometry.gate_tiles(), kSplitTiles = ceil_div(kSplit * kOctets, 2);
  static_assert(kSplit == 0 || (kGates - kSplit) * kOctets % 2 == 0);
  using Products = float[kTiles + kSplitTiles][kMembers / 2];

  __device__ static constexpr int recurrent_tile(int tile) {
    return tile < kTiles - kSplitTiles ? tile : tile + kSplitTiles;
  }

  __device__ static float& sum_of(Products& products, int octet, int own, int sum) {
    const int half = (sum < kGates ? sum : sum - kSplit) * kOctets + octet;
    return products[half / 2 + (sum < kGates ? 0 : kSplitTiles)]
                   [own / 2 * 4 + half % 2 * 2 + own % 2];
  }

  __device__ static Sums<Cell, float> biases_of(const Teams& teams, int direction, int unit) {
    return reinterpret_cast<const Sums<Cell, float>*>(
        teams.biases)[direction * teams.blocks * kUnits + unit];
  }

  // The same bits for the tensor cores, which would cut float32 short.
  __device__ static T operand(float value) {
    if constexpr (sizeof(T) == 4) return __uint_as_float(to_tf32(value));
    return T(value);
  }
};

// The same value, which ptxas then cannot compute anew.
__device__ inline uint32_t held(uint32_t value) {
  return __shfl_sync(kAllLanes, value, threadIdx.x % kWarpSize);
}

// A bit for each member, between a step and the one after it.
struct alignas(16) Boundary {
  uint32_t before, after, cut;

  __device__ uint32_t ending() const { return before & ~after; }
  __device__ uint32_t starting() const { return after & ~before; }
  __device__ uint32_t carried_over() const { return before & after & ~cut; }
};

template <class K>
struct Team {
  const Recurrence& pass;
  const Teams& teams;
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
  const int lane = threadIdx.x % kWarpSize, group = warp / 4;
  const int block = blockIdx.x, direction = blockIdx.y;

  __device__ int first_slot(int tile) const {
    return (blockIdx.z * teams.tiles + tile) * K::kMembers;
  }

  // In lane i, of the tile's i-th member, or -1 if there is none. A slot is a sequence unless the
  // batch has offsets.
  __device__ int sequence(int tile) const {
    const int slot = first_slot(tile) + lane;
    const bool exists = tile < teams.tiles && lane < K::kMembers && slot < pass.batch.size;
    return exists ? int(pass.batch.sequence_in(slot)) : -1;
  }

  __device__ int length(int tile) const {
    const int own = sequence(tile);
    return own < 0 ? 0 : int(pass.batch.length(own));
  }

  __device__ int steps() const { return __reduce_max_sync(kAllLanes, max(length(0), length(1))); }

  // Among the block's units.
  __device__ int local_unit(int octet) const { return (warp * K::kOctets + octet) * 8 + lane / 4; }
  __device__ int unit(int octet) const { return block * K::kUnits + local_unit(octet); }
  __device__ bool is_real(int octet) const { return unit(octet) < int(pass.hidden); }

  __device__ int member(int own) const { return K::member(own, lane); }
  __device__ bool has(uint32_t mask, int own) const {
    return (mask >> lane % 4 * 2 >> (own / 2 * 8 + own % 2) & 1) != 0;
  }

  // By a whole warp, of the cells of the members in `mask`.
  __device__ __forceinline__ void read(const Array3& state, int tile, uint32_t mask,
                                       typename K::template OfCells<float>& values) const {
    typename K::template OfCells<uint32_t> bits{};
    visit(state, tile, mask, [&](void* element, int octet, int own) {
      bits[octet][own] = state.dtype == Dtype::kFloat32 ? *static_cast<uint32_t*>(element)
                                                        : *static_cast<uint16_t*>(element);
    });
    K::for_each_cell([&](int octet, int own) {  // apart, so that the loads overlap
      const uint32_t given = bits[octet][own];
      if (!has(mask, own)) return;
      values[octet][own] =
          state.dtype == Dtype::kFloat16
              ? float(__ushort_as_half(given))
              : __uint_as_float(given << (state.dtype == Dtype::kFloat32 ? 0 : 16));
    });
  }

  __device__ __forceinline__ void write(const Array3& state, int tile, uint32_t mask,
                                        const typename K::template OfCells<float>& values) const {
    visit(state, tile, mask, [&](void* element, int octet, int own) {
      const float value = values[octet][own];
      const uint16_t half = __half_as_ushort(value), bfloat = __bfloat16_as_ushort(value);
      if (state.dtype == Dtype::kFloat32) *static_cast<float*>(element) = value;
      if (state.dtype != Dtype::kFloat32)
        *static_cast<uint16_t*>(element) = state.dtype == Dtype::kFloat16 ? half : bfloat;
    });
  }

  // A sequence without frames passes its state, or that state's gradient, straight on.
  __device__ void pass_empty(const State& from, const State& to) const {
    const int unit = block * K::kUnits + threadIdx.x % K::kUnits;
    const bool is_hidden = threadIdx.x < K::kUnits;
#pragma unroll 1
    for (int tile = 0; pass.batch.lengths != nullptr && tile < teams.tiles; ++tile) {
      const int own = sequence(tile);
      uint32_t empty = __ballot_sync(kAllLanes, own >= 0 && length(tile) == 0);
      for (; empty != 0; empty &= empty - 1) {
        const int row = __shfl_sync(kAllLanes, own, __ffs(empty) - 1);
        if (threadIdx.x >= 2 * K::kUnits || unit >= pass.hidden) continue;
        store_in(is_hidden ? to.hidden : to.carried, direction, row, unit,
                 load_from<float>(is_hidden ? from.hidden : from.carried, direction, row, unit));
      }
    }
  }

 private:
  template <class Body>
  __device__ __forceinline__ void visit(const Array3& state, int tile, uint32_t mask,
                                        const Body& body) const {
    if (state.data == nullptr) return;
    const int size = state.dtype == Dtype::kFloat32 ? 4 : 2;
    const int64_t row = state.offset(direction, sequence(tile), 0) * size;
    K::for_each_cell([&](int octet, int own) {
      std::byte* element = static_cast<std::byte*>(state.data) +
                           unit(octet) * state.column_stride * size +
                           __shfl_sync(kAllLanes, row, member(own));
      if (has(mask, own) && is_real(octet)) body(element, octet, own);
    });
  }
};

// Counts through a ring of stages, each with a barrier.
struct RingPlace {
  int stage = 0;
  uint32_t parity = 0;

  __device__ void advance(int stages) {
    if (++stage < stages) return;
    stage = 0;
    parity ^= 1;
  }
};

__device__ inline std::byte* stage_at(const Layout& layout, std::byte* shared, int stage) {
  return shared + layout.ring + stage * layout.stage_bytes;
}

// The start of a block's shared memory.
struct Signals {
  uint64_t weights, exchanged[kMostTiles][2];
  uint64_t loaded[kMostStages], updated[kMostStages], freed[kMostStages];
  Boundary boundaries[kMostStages];  // after each stage's step
};

// `pick<Types>()` names the kernel.
template <const TileSizes& kSizes, class Pick, int kIndex = 0>
const void* kernel_for(CellKind cell, Dtype dtype, int members, const Pick& pick) {
  constexpr int kMembers = kSizes[kIndex];
  if constexpr (kIndex + 1 < kSizes.size()) {
    if (members > kMembers) return kernel_for<kSizes, Pick, kIndex + 1>(cell, dtype, members, pick);
  }
  return with_types(cell, dtype, [&]<class Cell, class T>() -> const void* {
    if constexpr (!std::is_same_v<T, double>) {
      return reinterpret_cast<const void*>(pick.template operator()<Types<Cell, T, kMembers>>());
    } else {
      return nullptr;
    }
  });
}

}  // namespace seqfuse::cuda::recurrent::throughput
