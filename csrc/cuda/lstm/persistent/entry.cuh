// Turns a ForwardBlock or BackwardBlock into a kernel and its line in the catalog.
#pragma once

#include <array>
#include <cstddef>
#include <vector>

#include "cuda/common/dtype.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/lstm/persistent/catalog.h"

namespace seqfuse::cuda::lstm {

template <class Block, int kBlocksPerMultiprocessor>
__global__ void __launch_bounds__(Block::kThreads, kBlocksPerMultiprocessor)
    run_block([[maybe_unused]] const __grid_constant__ typename Block::Arguments arguments) {
#if __CUDA_ARCH__ >= 800
  if constexpr (Block::kExchange == Exchange::kPolled || __CUDA_ARCH__ >= 900) {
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
          Block::kPlanes == 2,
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

// `list<T>()` gives a vector of kernels. float64 has none.
template <class List>
std::span<const PersistentKernel> listed_once(Dtype dtype, const List& list) {
  static const std::array lists{list.template operator()<__half>(),
                                list.template operator()<__nv_bfloat16>(),
                                list.template operator()<float>(), std::vector<PersistentKernel>()};
  return lists.at(size_t(dtype));
}

std::span<const PersistentKernel> forward_kernels(Dtype dtype);
std::span<const PersistentKernel> backward_kernels(Dtype dtype);

}  // namespace seqfuse::cuda::lstm
