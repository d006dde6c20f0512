// From rows of logits to their arcs' log-probabilities, and back to the logits' gradient.
#pragma once

#include <cmath>

#include "core/arc_grid.h"
#include "core/dtype.h"

namespace seqfuse {

// A row's largest logit, and 1 over the sum of e^(logit - top).
template <class Real>
struct alignas(2 * sizeof(Real)) Softmax {
  Real top, factor;
};

// Either all of a grid's logits, or a piece of them, whose row i is that of `cells[i]`.
struct LogitRows {
  const void* data;
  Dtype dtype;
  int64_t count;
  const int32_t* cells;
  int64_t sample_stride, frame_stride, stride;  // a piece has only the last
};

struct ArcScores {
  ArcGrid grid;
  LogitRows rows;
  bool normalize;
  // The transducer's paths go through different cells, so the rounding of a cell's sum does not
  // cancel between them, and its scores are double. CTC's are the logits' accumulator.
  bool is_transducer;
  void* scores;     // [cells, arcs]; backward, their gradient
  void* softmaxes;  // [cells]

  SEQFUSE_INLINE ArcCell cell_of(int64_t row) const {
    return grid.cell(rows.cells == nullptr ? int(row) : rows.cells[row]);
  }

  template <class T>
  SEQFUSE_INLINE const T* logits(int64_t row, const ArcCell& cell) const {
    const T* data = static_cast<const T*>(rows.data);
    if (rows.cells != nullptr) return data + row * rows.stride;
    return data + cell.sample * rows.sample_stride + cell.frame * rows.frame_stride +
           cell.column * rows.stride;
  }

  template <class Real>
  SEQFUSE_INLINE Softmax<Real>& softmax(const ArcCell& cell) const {
    return static_cast<Softmax<Real>*>(softmaxes)[cell.index];
  }

  template <class Real>
  SEQFUSE_INLINE double score(int index, int arc) const {
    const int64_t at = int64_t{index} * grid.arcs + arc;
    return is_transducer ? static_cast<const double*>(scores)[at]
                         : static_cast<const Real*>(scores)[at];
  }

  // Writes every `step`th arc's score from `arc` on. `logit(arc, class)` reads the row, and `sum`
  // is of e^(logit - top), so 0 if all are -inf.
  template <class Real, class Logit>
  SEQFUSE_INLINE void write_scores(const ArcCell& cell, Real top, Real sum, int arc, int step,
                                   const Logit& logit) const {
    if (arc == 0) softmax<Real>(cell) = {top, sum == 0 ? 0 : 1 / sum};
    const double excess = sum == 0 ? 0 : std::log(double(sum));
    for (; arc < grid.arcs; arc += step) {
      const int own = grid.class_of(cell, arc);
      if (own < 0) continue;
      const double value = (double(logit(arc, own)) - top) - excess;
      const int64_t at = int64_t{cell.index} * grid.arcs + arc;
      if (is_transducer) {
        static_cast<double*>(scores)[at] = value;
      } else {
        static_cast<Real*>(scores)[at] = Real(value);
      }
    }
  }
};

// An arc's gradient is minus its posterior, times the gradient of the sample's loss.
struct ArcGradient : ArcScores {
  void* result;  // a row for each of `rows`
  int64_t result_stride;
  double clamp;       // of the gradient of one sample's loss; none unless it is positive
  double negligible;  // a share of a sample's posterior

  // The size of the gradient of a transducer's loss, from the last blank, which every path takes.
  SEQFUSE_INLINE double weight_of(int sample) const {
    const int last = grid.index_of(sample, grid.frames_of(sample) - 1, grid.columns_of(sample) - 1);
    return std::abs(score<double>(last, 0));
  }

  // Of a transducer's cell: its posterior, times that weight.
  SEQFUSE_INLINE double size_of(int index) const {
    return std::abs(score<double>(index, 0)) + std::abs(score<double>(index, 1));
  }

  // Whether the cell is in use, and not among those that together hold a negligible posterior.
  SEQFUSE_INLINE bool matters(const ArcCell& cell) const {
    if (cell.index < 0 || !is_transducer) return cell.index >= 0;
    const double cells = double(grid.frames_of(cell.sample)) * grid.columns_of(cell.sample);
    const double spare = size_of(cell.index) * cells - negligible * weight_of(cell.sample);
    return !(spare <= 0);  // NaN matters
  }

  template <class Real>
  SEQFUSE_INLINE Real limit_of(const ArcCell& cell) const {
    return clamp > 0 ? Real(clamp * weight_of(cell.sample)) : Real(INFINITY);
  }

  // Every `step`th arc's gradient from `arc` on, summed.
  template <class Real>
  SEQFUSE_INLINE double sum_of_arcs(const ArcCell& cell, int arc, int step) const {
    double sum = 0;
    for (; arc < grid.arcs; arc += step) {
      const double own = score<Real>(cell.index, arc);
      sum += grid.class_of(cell, arc) >= 0 ? own : 0;
    }
    return sum;
  }
};

// NaN stays. For scalars and vectors.
template <class Value, class Real>
SEQFUSE_INLINE Value limited(Value value, Real limit) {
  return value > limit ? limit : (value < -limit ? -limit : value);
}

}  // namespace seqfuse
