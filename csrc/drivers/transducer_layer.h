// The joiner's inputs and the output layer, as the kernels take them.
#pragma once

#include <ATen/ops/constant_pad_nd.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "args/common.h"
#include "args/transducer.h"
#include "core/arc_scores.h"
#include "drivers/tensor_data.h"

namespace seqfuse::drivers {

// The gradients of the input, `predicted`, the weight and the bias, and which of them are needed.
using ArcGradients = std::array<at::Tensor, 4>;
using ArcNeeds = std::array<bool, 4>;

// The arcs' gradient, which is contiguous, and their scores.
struct ArcTables {
  at::Tensor gradient, scores;
};

inline FeatureRows feature_rows(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  return {const_cast<void*>(tensor.const_data_ptr()), tensor.stride(0), tensor.stride(1)};
}

// Dense and aligned, in `type`, and padded with zeros to `features` and `classes`.
class LayerOperands {
 public:
  LayerOperands(const args::ArcCall& call, const ArcGrid& grid, at::ScalarType type,
                int64_t features, int64_t classes)
      : call_(call),
        grid_(grid),
        type_(type),
        features_(features),
        classes_(classes),
        encoded_(as_operand(call.input, {0, features - call.input.size(2)})),
        predicted_(as_operand(call.predicted, {0, features - call.input.size(2)})),
        weight_(as_operand(call.weight,
                           {0, features - call.input.size(2), 0, classes - grid.class_count})),
        bias_(as_operand(call.bias, {0, classes - grid.class_count})) {
    TORCH_CHECK(features <= 1 << 20, call.op(), ": there are ", call.input.size(2),
                " features, but need to be at most 2^20");
  }

 protected:
  int64_t most_cells() const {
    return std::min(call_.cells.value_or(grid_.cells()), grid_.cells());
  }

  JoinerPiece joiner_piece(const int32_t* cells, int64_t count, void* data, int64_t stride) const {
    const Dropout dropout{static_cast<const int64_t*>(data_or_null(call_.seed)),
                          uint32_t(std::round(std::ldexp(call_.dropout, Dropout::kBits))),
                          call_.dropout < 1 ? 1 / (1 - call_.dropout) : 0};
    return {grid_,
            cells,
            count,
            args::dtype_of(type_),
            int(features_),
            int(stride),
            data,
            feature_rows(encoded_),
            feature_rows(predicted_),
            call_.activation,
            dropout};
  }

  const args::ArcCall& call_;
  ArcGrid grid_;
  at::ScalarType type_;
  int64_t features_, classes_;
  at::Tensor encoded_, predicted_, weight_, bias_;

 private:
  at::Tensor as_operand(const at::Tensor& given, at::IntArrayRef padding) const {
    if (!given.defined()) return given;
    const at::Tensor tensor = given.to(type_);
    if (std::ranges::any_of(padding, std::identity()))
      return at::constant_pad_nd(tensor, padding).contiguous();
    const bool is_time_first = tensor.dim() == 3 && tensor.stride(0) < tensor.stride(1);
    return is_time_first ? dense_and_aligned(tensor.transpose(0, 1)).transpose(0, 1)
                         : dense_and_aligned(tensor);
  }
};

}  // namespace seqfuse::drivers
