#include "cuda/recurrent/persistent/entry.cuh"
#include "cuda/recurrent/persistent/solo/backward.cuh"
#include "cuda/recurrent/persistent/solo/forward.cuh"

namespace seqfuse::cuda::recurrent {
namespace {

template <class Block, int kBlocksPerMultiprocessor>
__global__ void __launch_bounds__(Block::kThreads, kBlocksPerMultiprocessor)
    run_solo([[maybe_unused]] const __grid_constant__ typename Block::Arguments arguments) {
#ifdef __CUDA_ARCH__
  if constexpr (__CUDA_ARCH__ >= Block::Types::kLeastArchitecture) {
    extern __shared__ uint4 memory[];
    Block(arguments, *reinterpret_cast<typename Block::Shared*>(memory)).run();
  }
#endif
}

template <class Block, int kBlocksPerMultiprocessor>
PersistentKernel describe_solo() {
  return {.entry = reinterpret_cast<const void*>(run_solo<Block, kBlocksPerMultiprocessor>),
          .exchange = Exchange::kSolo,
          .is_exact = Block::Types::kIsExact,
          .planes = Block::Types::kPlanes,
          .units = Block::kUnits,
          .min_hidden = Block::kUnits - (Block::kUnits > 4 * kChunk ? 2 : 1) * kChunk,
          .max_hidden = Block::kUnits,
          .threads = Block::kThreads,
          .shared_weights = 0,
          .blocks_per_multiprocessor = kBlocksPerMultiprocessor,
          .fixed_shared_bytes = sizeof(typename Block::Shared),
          .tile_shared_bytes = 0,
          .tile_mail_bytes = 0};
}

// Each line: chunks; then blocks on a multiprocessor.
template <template <class, int> class Block, class K>
KernelList list_of() {
  using T = typename K::T;
  std::vector kernels{describe_solo<Block<K, 1>, 8>(), describe_solo<Block<K, 2>, 3>(),
                      describe_solo<Block<K, 3>, (sizeof(T) == 4 ? 1 : 2)>(),
                      describe_solo<Block<K, 4>, 1>()};
  if constexpr (K::kGates == 1) kernels.push_back(describe_solo<Block<K, 6>, 1>());
  if constexpr (K::kGates == 1 && sizeof(T) == 2)
    kernels.push_back(describe_solo<Block<K, 8>, 1>());
  if constexpr (K::kScaled) {
    using Exact = KernelTypes<typename K::Cell, T, 2>;
    kernels.insert(kernels.end(),
                   {describe_solo<Block<Exact, 1>, 4>(), describe_solo<Block<Exact, 2>, 2>()});
  }
  return kernels;
}

}  // namespace

KernelList solo_kernels(CellKind cell, Pass pass, Dtype dtype) {
  return list_for(cell, dtype, [&]<class Cell, class T>() {
    return pass == Pass::kForward ? list_of<SoloForward, ForwardTypes<Cell, T>>()
                                  : list_of<SoloBackward, KernelTypes<Cell, T>>();
  });
}

}  // namespace seqfuse::cuda::recurrent
