// From a loss's targets and lengths to the tables of its ArcGrid.
#pragma once

#include "core/arc_grid.h"
#include "core/ctc_batch.h"

namespace seqfuse {

enum class ArcLoss : uint8_t { kLinearCtc, kRnnt, kJointRnnt };

SEQFUSE_INLINE const char* name_of(ArcLoss loss) {
  if (loss == ArcLoss::kLinearCtc) return "linear_ctc_loss";
  return loss == ArcLoss::kRnnt ? "rnnt_loss" : "joint_rnnt_loss";
}

SEQFUSE_INLINE const char* lengths_name(ArcLoss loss) {
  return loss == ArcLoss::kLinearCtc ? "input_lengths" : "logit_lengths";
}

struct ArcClassesProblem {
  ArcLoss loss;
  CtcScores scores;  // for its sizes and lengths
  CtcTargets targets;
  int columns, arcs;
  int32_t* extents;
  int32_t* classes;
  // CTC's target in terms of arcs, [batch, targets.width + 2]: its length, then its labels. One
  // that cannot fit becomes one label in no frames.
  int32_t* arc_targets;

  // Beyond the checks of core/ctc_batch.h.
  template <class Fail>
  SEQFUSE_INLINE void check_columns(int64_t sample, const Fail& fail) const {
    if (loss == ArcLoss::kLinearCtc) return;
    check_length(targets.lengths, "target_lengths", sample, columns - 1, fail);
  }

  // For `lanes` threads that `wait` for each other.
  template <class Wait>
  SEQFUSE_INLINE void fill(int64_t sample, int lane, int lanes, const Wait& wait) const {
    int32_t* const own = classes + sample * columns * arcs;
    if (loss == ArcLoss::kLinearCtc) return fill_distinct(sample, own, lane, lanes, wait);
    const int count = int(clamp_to<int64_t>(targets.count(sample), columns - 1));
    const CtcTarget target{targets.labels, sample, targets.first(sample), count, scores.classes,
                           scores.blank,   true};
    if (lane == 0) extents[2 * sample] = scores.frames(sample), extents[2 * sample + 1] = count + 1;
    for (int64_t column = lane; column < columns; column += lanes) {
      own[2 * column] = scores.blank;
      own[2 * column + 1] = column < count ? target.label(int(column)) : -1;
    }
  }

 private:
  template <class Wait>
  SEQFUSE_INLINE void fill_distinct(int64_t sample, int32_t* own, int lane, int lanes,
                                    const Wait& wait) const {
    const CtcTarget target = targets.of(scores, sample);
    int32_t* const labels = arc_targets + sample * (targets.width + 2) + 1;
    if (lane == 0) {
      extents[2 * sample] = target.fits ? scores.frames(sample) : 0;
      extents[2 * sample + 1] = 1;
      labels[-1] = target.fits ? target.count : 1;
    }
    for (int arc = lane; arc < arcs; arc += lanes) own[arc] = arc == 0 ? scores.blank : -1;
    for (int i = lane; i < target.count; i += lanes) {  // for now, each label where it is new
      const int label = target.label(i);
      int earlier = 0;
      for (int j = 0; j < i; ++j) earlier += target.label(j) == label ? 1 : 0;
      labels[i] = earlier == 0 ? label : -1;
    }
    wait();
    for (int i = lane; i < target.count; i += lanes) {
      int arc = 1;
      for (int j = 0; j < target.count; ++j) arc += arc_key(labels[j]) < arc_key(labels[i]) ? 1 : 0;
      if (labels[i] >= 0 && arc < arcs) own[arc] = labels[i];
    }
    wait();
    for (int i = lane; i <= targets.width; i += lanes) {
      const unsigned key = arc_key(target.label(i));
      int arc = 1;
      for (int last = i < target.count ? arcs - 1 : 1; arc < last;) {
        const int middle = (arc + last) / 2;
        arc_key(own[middle]) < key ? arc = middle + 1 : last = middle;
      }
      labels[i] = arc;
    }
  }
};

}  // namespace seqfuse
