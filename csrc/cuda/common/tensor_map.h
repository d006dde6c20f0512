// Describes a tensor to the tensor memory accelerator, from sm_90 on.
#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>

namespace seqfuse::cuda {

// The first axis is contiguous. The address and the strides of the others, in bytes, are multiples
// of 16.
struct TensorLayout {
  void* data;
  std::array<int64_t, 4> sizes;
  std::array<int64_t, 3> strides;
};

// The first axis counts bytes, or with `rounds_to_tf32`, floats. A box is 64 or 128 bytes wide, and
// swizzled over that width.
CUtensorMap map_tensor(const TensorLayout& tensor, const std::array<uint32_t, 4>& box,
                       bool rounds_to_tf32 = false);

}  // namespace seqfuse::cuda
