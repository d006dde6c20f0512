#include "cuda/lstm/persistent/entry.cuh"
#include "cuda/lstm/persistent/forward.cuh"

namespace seqfuse::cuda::lstm {
namespace {

template <class T>
std::span<const PersistentKernel> kernels_of() {
  using enum Exchange;
  static const PersistentKernel kernels[] = {describe<ForwardBlock<T, kCluster, 16, 1>, 4>(),
                                             describe<ForwardBlock<T, kCluster, 16, 2>, 4>(),
                                             describe<ForwardBlock<T, kCluster, 16, 4>, 3>(),
                                             describe<ForwardBlock<T, kCluster, 32, 2>, 2>(),
                                             describe<ForwardBlock<T, kCluster, 32, 4>, 2>(),
                                             describe<ForwardBlock<T, kCluster, 32, 6>, 1>(),
                                             describe<ForwardBlock<T, kCluster, 32, 8>, 1>(),
                                             describe<ForwardBlock<T, kPolled, 16, 1>, 2>(),
                                             describe<ForwardBlock<T, kPolled, 16, 2>, 1>(),
                                             describe<ForwardBlock<T, kPolled, 16, 3>, 1>(),
                                             describe<ForwardBlock<T, kPolled, 16, 4>, 1>(),
                                             describe<ForwardBlock<T, kPolled, 16, 5>, 1>()};
  return kernels;
}

}  // namespace

std::span<const PersistentKernel> forward_kernels(Dtype dtype) {
  if (dtype == Dtype::kFloat16) return kernels_of<__half>();
  return dtype == Dtype::kBFloat16 ? kernels_of<__nv_bfloat16>() : kernels_of<float>();
}

}  // namespace seqfuse::cuda::lstm
