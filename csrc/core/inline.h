#pragma once

// Marks maths that CPU kernels and CUDA kernels share.
#ifdef __CUDACC__
#define SEQFUSE_INLINE __host__ __device__ __forceinline__
#else
#define SEQFUSE_INLINE inline __attribute__((always_inline))
#endif
