// Strided axes of a tensor, and the way from a flat index over them to an offset.
#pragma once

#include <bit>
#include <cstdint>
#include <initializer_list>
#include <stdexcept>

#include "core/inline.h"

namespace seqfuse {

struct Axis {
  int64_t size = 1;
  int64_t stride = 0;  // in elements
};

// Axes from the fastest to the slowest. No axes at all stand for one element.
class Axes {
 public:
  static constexpr int kCapacity = 6;

  Axes() = default;
  Axes(std::initializer_list<Axis> axes) {
    for (const Axis& axis : axes) push(axis);
  }

  // Adds a slower axis. One of size 1 is dropped, and one that continues the last extends it.
  bool try_push(Axis axis) {
    if (axis.size == 1) return true;
    if (rank_ > 0 && axis.stride == axes_[rank_ - 1].size * axes_[rank_ - 1].stride) {
      axes_[rank_ - 1].size *= axis.size;
      return true;
    }
    if (rank_ == kCapacity) return false;
    axes_[rank_++] = axis;
    return true;
  }

  void push(Axis axis) {
    if (!try_push(axis)) throw std::logic_error("seqfuse: too many axes");
  }

  // With another axis in place of the i-th, which stays one of its own whatever its size and
  // stride.
  Axes with(int i, Axis axis) const {
    Axes changed = *this;
    changed.axes_[i] = axis;
    if (rank_ == 0) changed.rank_ = 1;
    return changed;
  }

  Axes without_fastest() const {
    Axes rest;
    for (int i = 1; i < rank_; ++i) rest.push(axes_[i]);
    return rest;
  }

  int rank() const { return rank_; }
  Axis operator[](int i) const { return axes_[i]; }

  int64_t count() const {
    int64_t count = 1;
    for (int i = 0; i < rank_; ++i) count *= axes_[i].size;
    return count;
  }

  int64_t last_offset() const {
    int64_t offset = 0;
    for (int i = 0; i < rank_; ++i) offset += (axes_[i].size - 1) * axes_[i].stride;
    return offset;
  }

  bool is_contiguous() const { return rank_ == 0 || (rank_ == 1 && axes_[0].stride == 1); }

  bool strides_are_multiples(int64_t of) const {
    for (int i = 0; i < rank_; ++i) {
      if (axes_[i].stride % of != 0) return false;
    }
    return true;
  }

 private:
  int rank_ = 0;
  Axis axes_[kCapacity];
};

struct Location {
  int64_t offset;
  int64_t position;  // along the fastest axis
};

// Axes of positive sizes, prepared so that a division is a multiplication and a shift.
struct Indexer {
  struct Level {
    int64_t size = 1, stride = 0;
    uint64_t multiplier = 0;
    int shift = 0;

    // Exact for every index below 2^63 (Granlund and Montgomery, 1994).
    SEQFUSE_INLINE int64_t divide(int64_t index) const {
#ifdef __CUDA_ARCH__
      const uint64_t high = __umul64hi(index, multiplier);
#else
      const auto high = static_cast<uint64_t>((static_cast<__uint128_t>(index) * multiplier) >> 64);
#endif
      return static_cast<int64_t>((high + index) >> shift);
    }
  };

  Indexer() = default;
  explicit Indexer(const Axes& axes) : slowest(axes.rank() > 0 ? axes.rank() - 1 : 0) {
    for (int i = 0; i <= slowest; ++i) {
      Level& level = levels[i];
      level = {axes[i].size, axes[i].stride};
      if (i == slowest) break;
      level.shift = std::bit_width(static_cast<uint64_t>(level.size - 1));
      const __uint128_t excess = (uint64_t{1} << level.shift) - level.size;
      level.multiplier = static_cast<uint64_t>((excess << 64) / level.size) + 1;
    }
  }

  // Locates N indices at once, each given as its `position`.
  template <int N>
  SEQFUSE_INLINE void locate(Location (&all)[N]) const {
    int64_t rest[N];
    for (int n = 0; n < N; ++n) {
      rest[n] = all[n].position;
      all[n].offset = 0;
    }
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int i = 0; i < slowest; ++i) {
      for (int n = 0; n < N; ++n) {
        const int64_t quotient = levels[i].divide(rest[n]);
        const int64_t position = rest[n] - quotient * levels[i].size;
        if (i == 0) all[n].position = position;
        all[n].offset += position * levels[i].stride;
        rest[n] = quotient;
      }
    }
    for (int n = 0; n < N; ++n) all[n].offset += rest[n] * levels[slowest].stride;
  }

  SEQFUSE_INLINE Location locate(int64_t index) const {
    if (slowest == 0) return {index * levels[0].stride, index};
    Location one[1] = {{0, index}};
    locate(one);
    return one[0];
  }

  SEQFUSE_INLINE int64_t offset(int64_t index) const { return locate(index).offset; }

  int slowest = 0;
  Level levels[Axes::kCapacity];
};

}  // namespace seqfuse
