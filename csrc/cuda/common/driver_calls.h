// The driver's own functions, without linking to it.
#pragma once

#include <cudaTypedefs.h>

#include "cuda/common/launch.cuh"

namespace seqfuse::cuda {

// As of CUDA 12.0.
template <class Pointer>
Pointer driver_function(const char* name) {
  void* entry = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &entry, 12000, cudaEnableDefault));
  return reinterpret_cast<Pointer>(entry);
}

}  // namespace seqfuse::cuda
