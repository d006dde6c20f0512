#include "cuda/common/tensor_map.h"

#include <algorithm>

#include "cuda/common/driver_calls.h"

namespace seqfuse::cuda {

CUtensorMap map_tensor(const TensorLayout& tensor, const std::array<uint32_t, 4>& box,
                       bool rounds_to_tf32) {
  static const auto encode =
      driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  std::array<cuuint64_t, 4> sizes{}, strides{};
  std::ranges::copy(tensor.sizes, sizes.begin());
  std::ranges::copy(tensor.strides, strides.begin());
  const std::array<cuuint32_t, 4> steps{1, 1, 1, 1};
  const size_t width = box[0] * (rounds_to_tf32 ? sizeof(float) : 1);
  CUtensorMap map;
  const CUresult status = encode(
      &map, rounds_to_tf32 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT8, 4,
      tensor.data, sizes.data(), strides.data(), box.data(), steps.data(),
      CU_TENSOR_MAP_INTERLEAVE_NONE,
      width == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status == CUDA_SUCCESS) return map;
  throw std::runtime_error("seqfuse: the driver refused a tensor map: " + std::to_string(status));
}

}  // namespace seqfuse::cuda
