// What the blocks of both passes have in common: their start, and the roles of their warps.
#pragma once

#include "cuda/common/ptx_wgmma.cuh"
#include "cuda/recurrent/throughput/mover.cuh"

namespace seqfuse::cuda::recurrent::throughput {

constexpr int kWarps = kThreads / kWarpSize;  // that compute

// A warpgroup's fragments: the first `held` in registers, and the others in shared memory.
template <class K, int kHeld>
struct Weights {
  uint4 registers[std::max(kHeld, 1)];
  Descriptor others;

  __device__ __forceinline__ Weights(const Team<K>& team, std::byte* shared, int held) {
    const Layout& layout = team.teams.layout;
    const int group = (team.direction * gridDim.x + team.block) * kGroups + team.group;
    const uint4* first = team.teams.weights + group * layout.fragments * kGroupThreads;
    const uint32_t barrier = shared_address(&reinterpret_cast<Signals*>(shared)->weights);
    const uint32_t address =
        shared_address(shared) + layout.weights + team.group * layout.weight_bytes;
    if (threadIdx.x % kGroupThreads == 0) {
      expect_bytes(barrier, layout.weight_bytes);
      if (layout.weight_bytes > 0)
        load_bulk(address, first + held * kGroupThreads, layout.weight_bytes, barrier);
    }
#pragma unroll
    for (int i = 0; i < kHeld; ++i)
      registers[i] = i < held ? first[i * kGroupThreads + threadIdx.x % kGroupThreads] : uint4{};
    others = describe_blocks(address, kFragmentRows * 16);
    await_phase(barrier, 0);
  }

  __device__ Descriptor in_shared(int fragment) const {
    return others + fragment * (kFragmentBytes / 16);
  }
};

// Calls `turn(round, tile, ring, values)` as the movers' for_each_turn goes. Each tile has `values`
// of its own, which wait in shared memory during the other's turn. Round 0 must set them.
template <class K, class Turn>
__device__ __forceinline__ void take_turns(const Team<K>& team, std::byte* shared, int steps,
                                           const Turn& turn) {
  constexpr int kPairs = K::kOctets * K::kOwnMembers / 2;
  typename K::template OfCells<float> values{};
  auto* waiting = reinterpret_cast<float2*>(shared + team.teams.layout.waiting) + threadIdx.x;
  RingPlace ring;
  for (int round = 0; round <= steps; ++round) {
#pragma unroll 1
    for (int tile = 0; tile < team.teams.tiles; ++tile) {
      turn(round, tile, ring, values);
      ring.advance(team.teams.layout.stages);
      if (team.teams.tiles == 1) break;
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        float* pair = &values[2 * i / K::kOwnMembers][2 * i % K::kOwnMembers];
        const float2 other = waiting[i * kThreads];
        waiting[i * kThreads] = {pair[0], pair[1]};
        pair[0] = other.x, pair[1] = other.y;
      }
    }
  }
}

// One warp loads, and two store. A stage is free after Block::kReaders arrivals.
template <class K, Pass kPass, class Block, class Arguments>
__device__ __forceinline__ void run_block(const Arguments& arguments) {
  extern __shared__ __align__(kBoxAlignment) std::byte shared[];
  auto& signals = *reinterpret_cast<Signals*>(shared);
  if (threadIdx.x < kMostStages) {
    init_barrier(shared_address(&signals.loaded[threadIdx.x]), 1);
    init_barrier(shared_address(&signals.updated[threadIdx.x]), 1);
    init_barrier(shared_address(&signals.freed[threadIdx.x]), Block::kReaders);
    static_assert(kMostStages == 2 * kMostTiles);
    init_barrier(shared_address(&signals.exchanged[threadIdx.x / 2][threadIdx.x % 2]), kWarps);
    if (threadIdx.x == 0) init_barrier(shared_address(&signals.weights), kGroups);
    fence_for_async_reads();
  }
  sync_cluster();
  const Block block(arguments, shared);
  if (block.team.group == kGroups) {
    give_up_registers<K::kGeometry.mover_registers(kPass)>();
    const int role = block.team.warp - kWarps;
    if (role == kGroups) block.load();
    if (role < kGroups) block.store(role);
    sync_cluster();
  } else {
    take_registers<K::kGeometry.registers(kPass)>();
    block.compute();
    sync_cluster();  // the other blocks have all that this one sent
  }
}

}  // namespace seqfuse::cuda::recurrent::throughput
