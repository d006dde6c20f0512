#pragma once

#include <cstdint>
#include <type_traits>

#include "core/inline.h"

namespace seqfuse {

// Divides by a number known in advance with one multiplication: a GPU has no integer divider.
// Exact for every dividend from 0 up. An Index of 32 bits is faster, and needs a value below 2^31.
class Divisor {
 public:
  // A `value` below 1 counts as 1, so that an empty tensor needs no special case.
  explicit Divisor(int64_t value = 1) : value_(value < 1 ? 1 : value) {
    const auto wide = static_cast<__uint128_t>(value_);
    while ((__uint128_t{1} << shift_) < wide) ++shift_;
    multiplier_ = static_cast<uint64_t>(((__uint128_t{1} << (63 + shift_)) + wide - 1) / wide);
    short_multiplier_ = static_cast<uint32_t>(((multiplier_ - 1) >> 32) + 1);
  }

  SEQFUSE_INLINE int64_t value() const { return value_; }

  template <class Index = int64_t>
  SEQFUSE_INLINE Index divide(std::type_identity_t<Index> dividend) const {
    if constexpr (sizeof(Index) == 4) {
      const uint64_t product = uint64_t{static_cast<uint32_t>(dividend) << 1} * short_multiplier_;
      return static_cast<Index>(static_cast<uint32_t>(product >> 32) >> shift_);
    } else {
      const uint64_t doubled = static_cast<uint64_t>(dividend) << 1;
#ifdef __CUDA_ARCH__
      return static_cast<Index>(__umul64hi(doubled, multiplier_) >> shift_);
#else
      return static_cast<Index>((__uint128_t{doubled} * multiplier_) >> (64 + shift_));
#endif
    }
  }

  // Divides `number` in place and gives the remainder: its last digit in this base.
  template <class Index>
  SEQFUSE_INLINE Index take_digit(Index& number) const {
    const Index whole = number;
    number = divide<Index>(whole);
    return whole - number * static_cast<Index>(value_);
  }

 private:
  int64_t value_;
  uint64_t multiplier_;
  uint32_t short_multiplier_;
  int shift_ = 0;
};

}  // namespace seqfuse
