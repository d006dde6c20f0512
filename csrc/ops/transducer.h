// The dispatcher's entries for what the transducer's losses and linear_ctc_loss are made of.
// drivers/transducer.h describes them.
#pragma once

#include "drivers/transducer.h"
#include "ops/dispatch.h"

namespace seqfuse::ops {

using TransducerKernels = drivers::TransducerKernels<void>;

inline const auto& arc_scores() {
  static const auto op =
      find_operator<decltype(TransducerKernels::arc_scores)>("seqfuse::_arc_scores");
  return op;
}

inline const auto& arc_scores_backward() {
  static const auto op = find_operator<decltype(TransducerKernels::arc_scores_backward)>(
      "seqfuse::_arc_scores_backward");
  return op;
}

// at::linear on (A, B, D) frames, but a frame whose gradient is 0 may hold NaN.
inline const auto& frame_logits() {
  using Signature =
      at::Tensor(const at::Tensor&, const at::Tensor&, const std::optional<at::Tensor>&);
  static const auto op = find_operator<Signature>("seqfuse::_frame_logits");
  return op;
}

inline const auto& transducer_lattice() {
  static const auto op =
      find_operator<decltype(TransducerKernels::lattice)>("seqfuse::_transducer_lattice");
  return op;
}

}  // namespace seqfuse::ops
