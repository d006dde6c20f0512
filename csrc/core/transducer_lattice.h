// The transducer's lattice, in float64 logarithms. From cell (t, u), arc 0, the blank, leads to
// (t + 1, u), and arc 1, the label, to (t, u + 1). Every path ends with the last cell's blank.
#pragma once

#include <limits>

#include "core/arc_grid.h"

namespace seqfuse {

inline constexpr double kNoPath = -std::numeric_limits<double>::infinity();

// For scalars and vectors. `Math` supplies exp, and log1p on [0, 1].
template <class Math, class Value>
SEQFUSE_INLINE Value add_paths(Value a, Value b) {
  const Value gap = a == b ? Value{} : (a > b ? b - a : a - b);
  return (a > b ? a : b) + Math::log1p(Math::exp(gap));
}

// The loss's gradient for an arc that the paths of weight `through` take. It is 0 if there is no
// path at all.
template <class Math, class Value>
SEQFUSE_INLINE Value arc_gradient(Value through, double likelihood) {
  if (likelihood == kNoPath) return Value{};
  const Value share = through - likelihood;
  return -Math::exp(share > 0 ? Value{} : share);
}

struct TransducerProblem {
  ArcGrid grid;          // without classes
  const double* scores;  // [cells, 2]
  double label_factor;   // FastEmit's
  double* losses;        // [batch]
  double* gradient;      // as `scores`, or null
  bool is_coarse;        // whether the scores come from 16 bits, so that float32 logarithms do

  // Without frames, only the empty target has a path.
  SEQFUSE_INLINE double loss_without_frames(int sample) const {
    return grid.columns_of(sample) == 1 ? 0 : -kNoPath;
  }
};

}  // namespace seqfuse
