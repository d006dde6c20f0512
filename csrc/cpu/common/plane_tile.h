// The working form of convolution and pooling on a CPU: a rectangle of many planes, one plane a
// lane, in float or double. Loading and storing it deal with every dtype and layout, so that the
// arithmetic is written once and its control flow is the same for all lanes.
#pragma once

#include <algorithm>
#include <memory>

#include "core/integer.h"
#include "core/window.h"
#include "cpu/common/simd.h"

namespace seqfuse::cpu {
inline namespace SEQFUSE_ISA {

// Vectors in a pixel of a tile: independent chains of arithmetic that share their bookkeeping.
constexpr int kBundle = 4;

template <class Real>
struct TilePixel {
  Vec<Real> vectors[kBundle];
};

struct Interval {
  int64_t first = 0, end = 0;

  int64_t size() const { return std::max<int64_t>(end - first, 0); }
};

struct Region {
  Interval rows, columns;
};

// The planes of a tile. Vector v has `lanes[v]` neighbouring channels of one sample, or none.
struct Bundle {
  int64_t sample[kBundle], channel[kBundle];
  int lanes[kBundle];

  static int64_t count(const WindowProblem& problem, int width) {
    return ceil_div(problem.batch * ceil_div(problem.channels, width), kBundle);
  }

  Bundle(const WindowProblem& problem, int width, int64_t index) {
    const int64_t groups = ceil_div(problem.channels, width);
    for (int v = 0; v < kBundle; ++v) {
      const int64_t vector = index * kBundle + v;
      const bool exists = vector < problem.batch * groups;
      sample[v] = exists ? vector / groups : 0;
      channel[v] = exists ? vector % groups * width : 0;
      lanes[v] =
          exists ? static_cast<int>(std::min<int64_t>(width, problem.channels - channel[v])) : 0;
    }
  }
};

template <class Real>
class Tile {
 public:
  // The contents are undefined afterwards.
  void cover(const Region& region) {
    region_ = region;
    if (size() <= capacity_) return;
    capacity_ = size();
    pixels_.reset(new TilePixel<Real>[capacity_]);
  }

  const Region& region() const { return region_; }
  int64_t pitch() const { return region_.columns.size(); }
  int64_t size() const { return region_.rows.size() * pitch(); }
  TilePixel<Real>* data() const { return pixels_.get(); }

  int64_t index(int64_t row, int64_t column) const {
    return (row - region_.rows.first) * pitch() + column - region_.columns.first;
  }

  // Lanes without a plane get zeros. Real is the dtype's accumulator.
  void load(Dtype dtype, const void* tensor, const ImageStrides& strides, const Bundle& bundle);
  void store(Dtype dtype, void* tensor, const ImageStrides& strides, const Bundle& bundle) const;

  // Pooling's positions, bytes or int32, which ride in the lanes as the bits of an IntVec.
  void load_positions(bool are_bytes, const void* tensor, const ImageStrides& strides,
                      const Bundle& bundle);
  void store_positions(bool are_bytes, void* tensor, const ImageStrides& strides,
                       const Bundle& bundle) const;

 private:
  Region region_;
  std::unique_ptr<TilePixel<Real>[]> pixels_;
  int64_t capacity_ = 0;
};

}  // namespace SEQFUSE_ISA
}  // namespace seqfuse::cpu
