#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

namespace seqfuse::cuda {

// Copies a small host array (lengths, labels, a table) as kernel arguments. Unlike a memcpy, this
// never waits for the GPU, and a CUDA graph keeps the values. `to` is aligned to 4 bytes, and
// `bytes` is a multiple of 4.
void upload(void* to, const void* from, size_t bytes, cudaStream_t stream);

}  // namespace seqfuse::cuda
