#include "cuda/lstm/persistent/backward.cuh"
#include "cuda/lstm/persistent/entry.cuh"

namespace seqfuse::cuda::lstm {
namespace {

template <class T>
std::span<const PersistentKernel> kernels_of() {
  using enum Exchange;
  static const PersistentKernel kernels[] = {describe<BackwardBlock<T, kCluster, 16, 1>, 4>(),
                                             describe<BackwardBlock<T, kCluster, 16, 2>, 3>(),
                                             describe<BackwardBlock<T, kCluster, 32, 1>, 2>(),
                                             describe<BackwardBlock<T, kCluster, 32, 2>, 1>(),
                                             describe<BackwardBlock<T, kPolled, 16, 1>, 2>(),
                                             describe<BackwardBlock<T, kPolled, 16, 2>, 1>(),
                                             describe<BackwardBlock<T, kPolled, 16, 3>, 1>(),
                                             describe<BackwardBlock<T, kPolled, 16, 4>, 1>(),
                                             describe<BackwardBlock<T, kPolled, 16, 5>, 1>()};
  return kernels;
}

}  // namespace

std::span<const PersistentKernel> backward_kernels(Dtype dtype) {
  if (dtype == Dtype::kFloat16) return kernels_of<__half>();
  return dtype == Dtype::kBFloat16 ? kernels_of<__nv_bfloat16>() : kernels_of<float>();
}

}  // namespace seqfuse::cuda::lstm
