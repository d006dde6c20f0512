#include <array>
#include <vector>

#include "cuda/lstm/persistent/backward.cuh"
#include "cuda/lstm/persistent/entry.cuh"

namespace seqfuse::cuda::lstm {
namespace {

// Each line: planes, exchange, units of a block, chunks of a warp; blocks on a multiprocessor.
template <class T>
std::vector<PersistentKernel> list_kernels() {
  using enum Exchange;
  std::vector kernels{describe<BackwardBlock<T, 1, kCluster, 16, 1>, 4>(),
                      describe<BackwardBlock<T, 1, kCluster, 16, 2>, 3>(),

                      describe<BackwardBlock<T, 1, kCluster, 32, 2>, 1>(),
                      describe<BackwardBlock<T, 1, kPolled, 16, 1>, 2>(),
                      describe<BackwardBlock<T, 1, kPolled, 16, 2>, 1>(),
                      describe<BackwardBlock<T, 1, kPolled, 16, 3>, 1>(),
                      describe<BackwardBlock<T, 1, kPolled, 16, 4>, 1>(),
                      describe<BackwardBlock<T, 1, kPolled, 16, 5>, 1>(),
                      describe<BackwardBlock<T, 1, kPolled, 16, 6>, 1>(),
                      describe<BackwardBlock<T, 1, kPolled, 16, 8>, 1>()};
  if constexpr (kScaled<T>) {
    kernels.insert(kernels.end(), {describe<BackwardBlock<T, 2, kCluster, 16, 1>, 3>(),
                                   describe<BackwardBlock<T, 2, kCluster, 16, 2>, 2>(),
                                   describe<BackwardBlock<T, 2, kPolled, 16, 1>, 1>(),
                                   describe<BackwardBlock<T, 2, kPolled, 16, 2>, 1>()});
  }
  return kernels;
}

}  // namespace

std::span<const PersistentKernel> backward_kernels(Dtype dtype) {
  static const std::array lists{list_kernels<__half>(), list_kernels<__nv_bfloat16>(),
                                list_kernels<float>()};
  return dtype == Dtype::kFloat64 ? std::span<const PersistentKernel>() : lists.at(size_t(dtype));
}

}  // namespace seqfuse::cuda::lstm
