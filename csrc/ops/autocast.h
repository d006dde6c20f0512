#pragma once

#include <ATen/autocast_mode.h>

namespace seqfuse::ops {

// Whether autocast is on for the tensor's device, which may be one that has none, such as meta.
inline bool is_autocast_on(const at::Tensor& tensor) {
  const at::DeviceType device = tensor.device().type();
  return at::autocast::is_autocast_available(device) && at::autocast::is_autocast_enabled(device);
}

}  // namespace seqfuse::ops
