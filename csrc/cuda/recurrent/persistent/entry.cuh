// Turns a ForwardBlock or BackwardBlock into a kernel and its line in the catalog.
#pragma once

#include <cstddef>
#include <vector>

#include "cuda/common/launch.cuh"
#include "cuda/recurrent/cell.cuh"
#include "cuda/recurrent/persistent/catalog.h"

namespace seqfuse::cuda::recurrent {

template <class Block, int kBlocksPerMultiprocessor>
__global__ void __launch_bounds__(Block::kThreads, kBlocksPerMultiprocessor)
    run_block([[maybe_unused]] const __grid_constant__ typename Block::Arguments arguments) {
#ifdef __CUDA_ARCH__
  if constexpr (__CUDA_ARCH__ >=
                (Block::kExchange == Exchange::kPolled ? Block::Types::kLeastArchitecture : 900)) {
    extern __shared__ uint4 memory[];
    auto* shared = reinterpret_cast<typename Block::Shared*>(memory);
    auto* boxes = reinterpret_cast<typename Block::Channel::Box*>(shared + 1);
    auto* tiles = reinterpret_cast<typename Block::Tile*>(boxes + 2 * arguments.teams.tiles);
    Block(arguments, *shared, boxes, tiles).run();
  }
#endif
}

template <class Block, int kBlocksPerMultiprocessor>
PersistentKernel describe() {
  return {reinterpret_cast<const void*>(run_block<Block, kBlocksPerMultiprocessor>),
          Block::kExchange,
          Block::Types::kIsExact,
          Block::Types::kPlanes,
          Block::kUnits,
          Block::kMinHidden,
          Block::kMaxHidden,
          Block::kThreads,
          Block::WarpWeights::kInShared * Block::kThreads / kWarpSize,
          kBlocksPerMultiprocessor,
          sizeof(typename Block::Shared),
          2 * sizeof(typename Block::Channel::Box) + sizeof(typename Block::Tile),
          Block::Channel::kMailBytes};
}

using KernelList = std::vector<PersistentKernel>;

// Calls `list<Cell, T>()`. float64 has no kernels.
template <class List>
KernelList list_for(CellKind cell, Dtype dtype, const List& list) {
  return with_types(cell, dtype, [&]<class Cell, class T>() -> KernelList {
    if constexpr (std::is_same_v<T, double>) {
      return {};
    } else {
      return list.template operator()<Cell, T>();
    }
  });
}

KernelList forward_kernels(CellKind cell, Dtype dtype);
KernelList backward_kernels(CellKind cell, Dtype dtype);
KernelList solo_kernels(CellKind cell, Pass pass, Dtype dtype);

}  // namespace seqfuse::cuda::recurrent
