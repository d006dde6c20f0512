// The problems that a device solves for the reductions. None is empty, and strides are not
// negative.
#pragma once

#include "core/axes.h"
#include "core/dtype.h"
#include "core/power_total.h"
#include "core/reduce_formulas.h"

namespace seqfuse::reduce {

struct Result {
  void* data = nullptr;
  Dtype dtype = Dtype::kFloat32;
  double* unrounded = nullptr;  // if given, a list's result goes here too
};

// Each of `kept` and `reduced` is sorted by stride, and leaves a planner room for one more axis.
struct AxisProblem {
  Reduction reduction;
  const void* input;
  Dtype dtype;
  Axes kept, reduced;
  Axes placed;  // from an index over `kept` to an offset in the result
  Result result;
};

// A tensor, broadcast to some flat index. Without data, it is all ones.
struct Operand {
  const void* data = nullptr;
  Dtype dtype = Dtype::kFloat32;
  Axes axes;
};

// result[i] = formula(x[i], y[i], g[i] * scale) for i < count, in float32 or in the widest dtype of
// the three. The result is no wider than that, and may be x itself.
struct MapProblem {
  Formula formula;
  double order, scale;
  int64_t count;
  Operand x, y, g;
  Result result;

  SEQFUSE_INLINE bool is_wide() const {
    return x.dtype == Dtype::kFloat64 || y.dtype == Dtype::kFloat64 || g.dtype == Dtype::kFloat64;
  }
};

// A dense tensor of a list. `output`, which only a map has, is laid out as `input`, and may be it.
struct Segment {
  const void* input;
  void* output;
  int64_t count;
  Dtype dtype;
};

// The y and g that all elements of a list share.
struct Weights {
  double y = 1, g = 1;
  bool writes_nothing = false;
};

// output = formula(input, y, g), where y and g are single numbers. To clip, y is the norm, and
// nothing is written if it is small. The arithmetic is that of each input's accumulator.
struct ListMap {
  Formula formula;
  double order;
  Operand y, g;
  bool clips = false;
  double max_norm = 0;

  // From the values of y and g. A factor that would be denormal in float32 is applied in two steps.
  SEQFUSE_INLINE Weights weights(double y_value, double g_value) const {
    if (!clips) return {y_value, g_value};
    const double norm = y_value + 1e-6, factor = max_norm / norm;
    if (factor >= 1) return {.writes_nothing = true};
    if (!(magnitude(factor) < 0x1p-100)) return {1, factor};
    const double last = magnitude(factor) < 0x1p-180 ? 0x1p-126 : 0x1p-64;
    return {last, max_norm / last / norm};
  }
};

}  // namespace seqfuse::reduce
