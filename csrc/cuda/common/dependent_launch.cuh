// A kernel that is launched before the one ahead of it in the stream has quite ended, which hides
// the latency of the launch. Before sm_90 it is an ordinary launch.
#pragma once

#include "cuda/common/launch.cuh"

namespace seqfuse::cuda {

// In the dependent kernel, before any access to memory that the first uses: waits for its end.
__device__ inline void await_dependency() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

// Lets a dependent kernel start once every block has come here, not only once they have exited.
__device__ inline void allow_dependent() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

// For at most 48 KiB of shared memory. With `kCluster`, which needs sm_90, the blocks along y form
// a cluster.
template <bool kCluster = false, class... Parameters, class... Arguments>
void launch_dependent(void (*kernel)(Parameters...), const Launch& how,
                      const Arguments&... arguments) {
  cudaLaunchAttribute attributes[2]{};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {1, how.grid.y, 1};
  const unsigned count = device_limits().architecture < 90 ? 0 : kCluster ? 2 : 1;
  const cudaLaunchConfig_t config{how.grid,   how.block,  how.shared_bytes,
                                  how.stream, attributes, count};
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

}  // namespace seqfuse::cuda
