#pragma once

#include <vector>

#include "core/integer.h"
#include "core/window.h"
#include "cpu/common/simd.h"

namespace seqfuse::cpu::depthwise_conv {
inline namespace SEQFUSE_ISA {

// One number for each tap of each output channel, and last one for its bias.
template <class Real>
class TapTable {
 public:
  explicit TapTable(const WindowProblem& problem)
      : length_(problem.taps() + 1),
        pitch_((ceil_div(problem.channels, kLanes<Real>) | 1) * kLanes<Real>),
        numbers_(problem.multiplier * length_ * pitch_) {}

  // For output number `copy` of an input channel. The next input channel's is the next number.
  Real* at(int64_t channel, int64_t copy, int64_t tap) {
    return &numbers_[(copy * length_ + tap) * pitch_ + channel];
  }

  void add(const TapTable& other) {
    for (size_t i = 0; i < numbers_.size(); i += kLanes<Real>) {
      store(&numbers_[i], load(&numbers_[i]) + load(&other.numbers_[i]));
    }
  }

 private:
  int64_t length_;
  int64_t pitch_;  // an odd number of vectors, which spreads a channel over the cache's sets
  std::vector<Real> numbers_;
};

// Calls `body(element, number)` for the weight and the bias, either of which may be null.
template <class T, class Real, class Body>
void for_each_parameter(const WindowProblem& problem, T* weight, T* bias, TapTable<Real>& table,
                        const Body& body) {
  const int64_t taps = problem.taps();
  for (int64_t c = 0; c < problem.output_channels(); ++c) {
    const int64_t channel = c / problem.multiplier, copy = c % problem.multiplier;
    for (int64_t tap = 0; tap < taps && weight != nullptr; ++tap) {
      body(weight + c * taps + tap, *table.at(channel, copy, tap));
    }
    if (bias != nullptr) body(bias + c, *table.at(channel, copy, taps));
  }
}

}  // namespace SEQFUSE_ISA
}  // namespace seqfuse::cpu::depthwise_conv
