#pragma once

#include <cstdint>

#include "core/inline.h"

namespace seqfuse {

// Divides by a number known in advance with one multiplication: a GPU has no integer divider.
// Exact for every dividend in [0, 2^63).
class Divisor {
 public:
  // A `value` below 1 counts as 1, so that an empty tensor needs no special case.
  explicit Divisor(int64_t value = 1) : value_(value < 1 ? 1 : value) {
    const auto wide = static_cast<__uint128_t>(value_);
    while ((__uint128_t{1} << shift_) < wide) ++shift_;
    multiplier_ = static_cast<uint64_t>(((__uint128_t{1} << (63 + shift_)) + wide - 1) / wide);
  }

  SEQFUSE_INLINE int64_t value() const { return value_; }

  SEQFUSE_INLINE int64_t divide(int64_t dividend) const {
    const uint64_t doubled = static_cast<uint64_t>(dividend) << 1;
#ifdef __CUDA_ARCH__
    return static_cast<int64_t>(__umul64hi(doubled, multiplier_) >> shift_);
#else
    return static_cast<int64_t>((__uint128_t{doubled} * multiplier_) >> (64 + shift_));
#endif
  }

  // Divides `number` in place and gives the remainder: its last digit in this base.
  SEQFUSE_INLINE int64_t take_digit(int64_t& number) const {
    const int64_t whole = number;
    number = divide(whole);
    return whole - number * value_;
  }

 private:
  int64_t value_;
  uint64_t multiplier_;
  int shift_ = 0;
};

}  // namespace seqfuse
