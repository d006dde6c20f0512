#pragma once

#include <vector>

#include "core/integer.h"
#include "core/window.h"
#include "cpu/common/simd.h"

namespace seqfuse::cpu::depthwise_conv {
inline namespace SEQFUSE_ISA {

// One number for each tap of each output channel, and last one for its bias, in lanes.
template <class Real>
class TapTable {
 public:
  static constexpr int kWidth = kLanes<Real>;

  explicit TapTable(const WindowProblem& problem)
      : multiplier_(problem.multiplier),
        length_(problem.taps() + 1),
        vectors_(ceil_div(problem.channels, kWidth) * multiplier_ * length_) {}

  // For the input channels from `channel` on, and their outputs number `copy`.
  Vec<Real>* line(int64_t channel, int64_t copy) {
    return &vectors_[(channel / kWidth * multiplier_ + copy) * length_].lanes;
  }

  // An output channel's numbers are kWidth apart.
  Real* of_channel(int64_t output_channel) {
    const int64_t channel = output_channel / multiplier_;
    return reinterpret_cast<Real*>(line(channel, output_channel % multiplier_)) + channel % kWidth;
  }

  void add(const TapTable& other) {
    for (size_t i = 0; i < vectors_.size(); ++i) vectors_[i].lanes += other.vectors_[i].lanes;
  }

 private:
  struct Aligned {
    Vec<Real> lanes;
  };

  int64_t multiplier_, length_;
  std::vector<Aligned> vectors_;
};

// Calls `body(element, number)` for the weight and the bias, either of which may be null.
template <class T, class Real, class Body>
void for_each_parameter(const WindowProblem& problem, T* weight, T* bias, TapTable<Real>& table,
                        const Body& body) {
  const int64_t taps = problem.taps();
  for (int64_t c = 0; c < problem.output_channels(); ++c) {
    Real* numbers = table.of_channel(c);
    for (int64_t tap = 0; tap < taps && weight != nullptr; ++tap) {
      body(weight + c * taps + tap, numbers[tap * kLanes<Real>]);
    }
    if (bias != nullptr) body(bias + c, numbers[taps * kLanes<Real>]);
  }
}

}  // namespace SEQFUSE_ISA
}  // namespace seqfuse::cpu::depthwise_conv
