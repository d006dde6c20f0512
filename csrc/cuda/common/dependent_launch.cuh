// A kernel that is launched while the one before it in the stream still runs, which hides the
// latency of the launch. Before sm_90 it is an ordinary launch.
#pragma once

#include "cuda/common/launch.cuh"

namespace seqfuse::cuda {

// In the first kernel: the dependent one may start once every block has come here.
__device__ inline void allow_dependent() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

// In the dependent kernel, before any access to memory that the first uses: waits for its end.
__device__ inline void await_dependency() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

template <class... Parameters, class... Arguments>
void launch_dependent(void (*kernel)(Parameters...), const Launch& how,
                      const Arguments&... arguments) {
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  const unsigned attributes = device_limits().architecture >= 90 ? 1 : 0;
  const cudaLaunchConfig_t config{how.grid,   how.block, how.shared_bytes,
                                  how.stream, &early,    attributes};
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

}  // namespace seqfuse::cuda
