// The loss of a sample so improbable that a float32 exponent no longer counts in ones, as when a
// mask lies on every path. Both backends sweep such a sample again, in logarithms of twice
// float64's precision, and leave its posteriors in the place of its checkpoints.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "core/ctc_problems.h"

namespace seqfuse {

// The logarithm `high + low`. What `high` rounds away goes to `low`, so ordinary scores still tell
// paths apart beside a mask of -3e38.
struct LongLogarithm {
  static constexpr double kFloor = -1e200;  // finite, so that differences are never NaN

  double high, low;

  static SEQFUSE_INLINE LongLogarithm zero() { return {kFloor, 0}; }
  static SEQFUSE_INLINE LongLogarithm one() { return {0, 0}; }
  static SEQFUSE_INLINE LongLogarithm exp(double score, double shift) {
    return LongLogarithm{score > kFloor ? score : kFloor, 0} * LongLogarithm{-shift, 0};
  }

  friend SEQFUSE_INLINE LongLogarithm operator*(const LongLogarithm& a, const LongLogarithm& b) {
    const double high = a.high + b.high, from_b = high - a.high;
    return {high, (a.low + b.low) + ((a.high - (high - from_b)) + (b.high - from_b))};
  }

  friend SEQFUSE_INLINE LongLogarithm operator+(const LongLogarithm& a, const LongLogarithm& b) {
    constexpr double kNegligible = 40;
    const double lead = a.over(b), gap = std::fabs(lead);
    LongLogarithm sum = select(lead > 0, a, b);
    if (gap < kNegligible) sum.low += std::log1p(std::exp(-gap));
    return sum;
  }

  static SEQFUSE_INLINE LongLogarithm select(bool first, LongLogarithm a, LongLogarithm b) {
    return first ? a : b;
  }

  // The logarithm of the ratio.
  SEQFUSE_INLINE double over(const LongLogarithm& other) const {
    return (high - other.high) + (low - other.low);
  }

  SEQFUSE_INLINE bool is_zero() const { return high < kFloor / 2; }
};

using CtcLongPair = CtcPair<LongLogarithm>;

// The pairs that CtcExtremeSweep needs as scratch: two rows, and a chunk's for the posteriors.
SEQFUSE_INLINE int64_t ctc_extreme_scratch(const CtcLossProblem& problem) {
  return (problem.saving ? 2 + kCtcChunk : 2) * (int64_t{problem.targets.width} + 1);
}

// Whether the float32 sweep that found `likelihood` cannot be trusted. Zero may be an underflow,
// unless the target has too few frames for the blanks between its repeats.
template <class Weight>
SEQFUSE_INLINE bool ctc_needs_extreme_sweep(const Weight& likelihood, double excess,
                                            const CtcTarget& target, int frames) {
  if (!ctc_is_extreme(likelihood.normalized()) || !target.fits || std::isnan(excess)) return false;
  int needed = target.count;
  for (int j = 1; j < target.count; ++j) needed += target.label(j) == target.label(j - 1);
  return needed <= frames;
}

// `Team` has the `rank()` and `size()` of the threads that share the work, their barrier `sync()`,
// and `score(scores, offset)`, which reads one element as a float.
template <class Team>
class CtcExtremeSweep {
 public:
  SEQFUSE_INLINE CtcExtremeSweep(const CtcLossProblem& problem, int64_t sample,
                                 CtcLongPair* scratch)
      : problem_(problem),
        target_(problem.targets.of(problem.scores, sample)),
        frames_(problem.scores.frames(sample)),
        scratch_(scratch) {}

  // For the whole team. Returns what CtcLossProblem::conclude does, in the thread of rank 0.
  SEQFUSE_INLINE double run(double excess) const {
    const LongLogarithm likelihood = sweep_forward();
    if (problem_.saving && !likelihood.is_zero()) write_posteriors(likelihood);
    if (Team::rank() != 0) return 0;
    using Mark = ScalarWide<float>;
    const Mark mark = likelihood.is_zero() ? Mark::zero() : Mark{1, 2 * kCtcExtremeExponent};
    return problem_.record(
        target_.sample, mark,
        excess - (likelihood.is_zero() ? mark.log() : likelihood.high + likelihood.low));
  }

 private:
  // A chunk's checkpoint has room for one row of pairs, or for its frames' posteriors.
  static_assert(sizeof(CtcLongPair) == kCtcChunk * sizeof(float));

  SEQFUSE_INLINE CtcLongPair* row(int index) const {
    return scratch_ + index * (int64_t{target_.count} + 1);
  }

  SEQFUSE_INLINE float* checkpoint(int chunk) const {
    return problem_.checkpoint<float>(target_.sample, chunk);
  }

  // Calls `body(pair)` for every pair, and waits for the team.
  template <class Body>
  SEQFUSE_INLINE void for_each_pair(const Body& body) const {
    for (int j = Team::rank(); j <= target_.count; j += Team::size()) body(j);
    Team::sync();
  }

  SEQFUSE_INLINE LongLogarithm emission(int frame, int own_class) const {
    const CtcRows& rows = problem_.scores.rows;
    const int64_t at = frame * rows.frame_stride + target_.sample * rows.sample_stride + own_class;
    return LongLogarithm::exp(Team::score(problem_.scores, at),
                              problem_.scales<float>(target_.sample)[frame].shift);
  }

  // Takes pair `j` through a frame, and returns its label's weight before the emission. Going
  // backward is going forward through the reversed target.
  SEQFUSE_INLINE LongLogarithm step(const CtcLongPair* from, CtcLongPair* to, int j, int frame,
                                    bool reversed) const {
    const int position = reversed ? target_.count - 1 - j : j, label = target_.label(position);
    const CtcLongPair advanced =
        ctc_advance(from[j], j > 0 ? from[j - 1].label : LongLogarithm::zero(),
                    label != target_.label(reversed ? position + 1 : position - 1));
    to[j] = advanced * CtcLongPair{emission(frame, target_.blank), emission(frame, label)};
    return advanced.label;
  }

  SEQFUSE_INLINE LongLogarithm sweep_forward() const {
    for_each_pair([&](int j) { row(0)[j] = CtcLongPair::start(j == 0); });
    for (int t = 0; t < frames_; ++t) {
      for_each_pair([&](int j) {
        if (problem_.saving && t % kCtcChunk == 0) {
          std::memcpy(checkpoint(t / kCtcChunk) + int64_t{j} * kCtcChunk, row(t % 2) + j,
                      sizeof(CtcLongPair));
        }
        step(row(t % 2), row(1 - t % 2), j, t, false);
      });
    }
    const CtcLongPair* last = row(frames_ % 2) + target_.count;
    const LongLogarithm likelihood = target_.count > 0 ? last->blank + last[-1].label : last->blank;
    Team::sync();
    return likelihood;
  }

  // Rows 0 and 1 go backward in turn, and row 2 + i is the forward sweep after a chunk's frame i.
  SEQFUSE_INLINE void write_posteriors(const LongLogarithm& likelihood) const {
    const int count = target_.count;
    for_each_pair([&](int j) { row(frames_ % 2)[j] = CtcLongPair::start(j == 0); });
    for (int chunk = (frames_ - 1) / kCtcChunk; chunk >= 0; --chunk) {
      const int first = chunk * kCtcChunk, frames = clamp_to(frames_ - first, +kCtcChunk);
      CtcLongPair* restored = row(1 + kCtcChunk);
      for_each_pair([&](int j) {
        std::memcpy(restored + j, checkpoint(chunk) + int64_t{j} * kCtcChunk, sizeof(CtcLongPair));
      });
      for (int i = 0; i < frames; ++i) {
        for_each_pair(
            [&](int j) { step(i == 0 ? restored : row(1 + i), row(2 + i), j, first + i, false); });
      }
      for (int i = frames - 1; i >= 0; --i) {
        const int t = first + i;
        for_each_pair([&](int j) {
          const LongLogarithm backward = step(row(1 - t % 2), row(t % 2), j, t, true);
          if (j == count) return;
          const double share = (row(2 + i)[count - 1 - j].label * backward).over(likelihood);
          problem_.posteriors<float>(target_, t)[count - 1 - j] =
              share < 0 ? float(std::exp(share)) : 1;
        });
      }
      for (int i = Team::rank(); i < frames; i += Team::size()) give_rest_to_blank(first + i);
    }
  }

  SEQFUSE_INLINE void give_rest_to_blank(int frame) const {
    float* posteriors = problem_.posteriors<float>(target_, frame);
    double rest = 1;
    for (int j = 0; j < target_.count; ++j) rest -= posteriors[j];
    posteriors[target_.count] = rest > 0 ? float(rest) : 0;
  }

  const CtcLossProblem& problem_;
  CtcTarget target_;
  int frames_;
  CtcLongPair* scratch_;
};

}  // namespace seqfuse
