// One frame of the decoder: prefix beam search, ranked with a scorer, with each prefix's best path.
//
// The next beam is the best `width` of the prefixes themselves and their extensions by the frame's
// best tokens. With a model, all but the best quarter must also reach a floor, and now and then be
// the best of their future. Nothing depends on the order of the slots, so each backend finds that
// set its own way.
#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>

#include "core/ctc_prefix.h"
#include "core/ctc_scorer.h"

namespace seqfuse {

SEQFUSE_INLINE int ctc_decoder_tokens(int width, int classes) {
  constexpr int kLeast = 32, kMost = 255;
  return ctc_offered_tokens(width < kLeast ? kLeast : (width > kMost ? kMost : width), classes);
}

// The tokens of a path and their frames, as a list from the last to the first.
struct alignas(16) CtcTokenNode {
  int parent;  // -1 for the first
  int token, start;
  int parent_end;
};

struct CtcPath {
  double score;
  int node, end;  // of its last token
};

// What a CtcPrefix has beside its weights.
struct CtcTrack {
  CtcPath blank, label;  // the best paths that end in a blank, and in the last token
  double acoustic;       // the logarithm of its total weight, near enough for ranking

  SEQFUSE_INLINE CtcPath best() const { return blank.score > label.score ? blank : label; }

  // Ends the frame. `append(node)` stores a node and returns its number.
  template <class Real, class Append>
  SEQFUSE_INLINE void settle(CtcPrefix<Real>& prefix, int frame, const Append& append) {
    if (prefix.is_new) label.node = append(CtcTokenNode{label.node, prefix.last, frame, label.end});
    label.end = frame + 1;
    prefix.is_new = false;
  }
};

// Hashes break ties.
struct alignas(16) CtcStanding {
  double rank;
  uint64_t hash;

  SEQFUSE_INLINE bool beats(const CtcStanding& other) const {
    return rank > other.rank || (rank == other.rank && hash < other.hash);
  }
};

// The rank of the best prefix that a lexicon lets end, which so stays in the beam.
constexpr double kCtcReserved = std::numeric_limits<double>::infinity();

// The best so many prefixes are never pruned.
SEQFUSE_INLINE int ctc_sure_slots(int width) { return (width + 3) / 4; }

// With a model, a frame's floor lies this far below the best rank before it. A heavy model needs
// more room, since it may yet find a prefix a hundred times as likely as its look-ahead.
SEQFUSE_INLINE double ctc_margin(const CtcScorer& scorer, int width) {
  constexpr double kLeast = 10, kOfSlot = 0.3, kDecades = 2;
  if (scorer.unit == CtcScorer::Unit::kNone) return -kImpossible;
  const double of_width = kOfSlot * width > kLeast ? kOfSlot * width : kLeast;
  return kDecades * scorer.lm_scale > of_width ? kDecades * scorer.lm_scale : of_width;
}

// Of a normalized weight, within 1e-7.
template <class Real>
SEQFUSE_INLINE double ctc_quick_log(const ScalarWide<Real>& weight) {
  if (weight.is_zero()) return kImpossible;
  constexpr Real kMiddle = std::numbers::sqrt2_v<Real>;
  const Real s = (weight.mantissa - kMiddle) / (weight.mantissa + kMiddle), square = s * s;
  const Real series = 2 + square * (Real(2. / 3) + square * (Real(2. / 5) + square * Real(2. / 7)));
  return (double(weight.exponent) + 0.5) * std::numbers::ln2 + s * series;
}

template <class Real>
struct CtcCandidate {
  CtcPrefix<Real> prefix;  // `is_new` if its label path takes up the last token in this frame
  CtcTrack track;

  SEQFUSE_INLINE CtcStanding standing(const CtcContext& context) const {
    return {track.acoustic + context.open.expected(), prefix.hash};
  }
};

// An extension, as far as ranking needs it.
struct CtcExtension {
  CtcStanding standing;
  CtcTextState state;
};

// The beam before a frame, and what the frame offers. Emissions are scores less the frame's shift.
template <class Real>
struct CtcDecoderBeam {
  const CtcScorer& scorer;
  CtcBeam<Real> beam;
  const CtcTrack* tracks;
  const CtcContext* contexts;
  const Real* emissions;  // of beam.offers

  // See CtcBeam::kept. `repeat` is the emission of its last token.
  SEQFUSE_INLINE CtcCandidate<Real> kept(int slot, Real repeat) const {
    CtcCandidate<Real> next{beam.kept(slot, ScalarWide<Real>::exp(repeat)), tracks[slot]};
    CtcTrack& track = next.track;
    track.blank = track.best();
    if (const int parent = beam.find(next.prefix.parent_hash); parent != CtcIndex::kEmpty) {
      const CtcPath entering = leading_to(parent, next.prefix.last);
      next.prefix.is_new = entering.score > track.label.score;
      if (next.prefix.is_new) track.label = entering;
    }
    track.blank.score += emissions[0];
    track.label.score += repeat;
    track.acoustic = ctc_quick_log(next.prefix.total);
    return next;
  }

  SEQFUSE_INLINE double rank(int slot) const {
    return tracks[slot].acoustic + contexts[slot].open.expected();
  }

  // Old alternatives never resolve, and would fill the beam. So on some frames, a kept prefix that
  // is not among the sure ones is dropped if a better kept one has the same future.
  SEQFUSE_INLINE bool is_thinned(int frame, int size, int width) const {
    constexpr int kPeriod = 4;
    return frame % kPeriod == kPeriod - 1 && size > ctc_sure_slots(width) &&
           scorer.unit != CtcScorer::Unit::kNone;
  }

  // A hash of all that further frames depend on. It is a float64, to be compared beside ranks.
  SEQFUSE_INLINE double future(int slot) const {
    const CtcTextState& state = contexts[slot].open;
    const uint64_t hash =
        ctc_extend_hash(pair_hash(state.lm, state.word), beam.prefixes[slot].last);
    return double(int64_t(hash >> 12) + state.phrase);
  }

  // The rank of weighed(slot, choice) is no higher, and this costs no look-up.
  SEQFUSE_INLINE double ceiling(int slot, int choice) const {
    return scorer.ceiling(contexts[slot], beam.offers[1 + choice].token) + emissions[1 + choice] +
           with_rounding(tracks[slot].acoustic);
  }

  // No ceiling of the slot is higher, before its emission.
  SEQFUSE_INLINE double reach(int slot) const {
    const double open = contexts[slot].open_ceiling, closed = contexts[slot].closed_ceiling;
    return with_rounding(tracks[slot].acoustic) + (open > closed ? open : closed);
  }

  // Its rank is kImpossible if the beam holds it already, and may be if it is below `least`.
  SEQFUSE_INLINE CtcExtension weighed(int slot, int choice, double least) const {
    const int token = beam.offers[1 + choice].token;
    CtcExtension result{{kImpossible, 0}, scorer.spelled(contexts[slot], token)};
    const double acoustic = emissions[1 + choice] + with_rounding(tracks[slot].acoustic);
    if (acoustic + result.state.expected() + scorer.token_ceiling < least) return result;
    const CtcPrefix<Real> prefix = beam.extended(slot, choice);
    if (beam.holds(prefix)) return result;
    scorer.add_token(result.state, token);
    result.standing = {ctc_quick_log(prefix.total) + result.state.expected(), prefix.hash};
    return result;
  }

  // Its context is scorer.context_of(weighed(slot, choice).state).
  SEQFUSE_INLINE CtcCandidate<Real> extended(int slot, int choice) const {
    const CtcPrefix<Real> prefix = beam.extended(slot, choice);
    CtcPath label = leading_to(slot, prefix.last);
    label.score += emissions[1 + choice];
    return {prefix, {{kImpossible, -1, 0}, label, ctc_quick_log(prefix.total)}};
  }

 private:
  static SEQFUSE_INLINE double with_rounding(double acoustic) { return acoustic + 1e-3; }

  SEQFUSE_INLINE CtcPath leading_to(int slot, int token) const {
    return token == beam.prefixes[slot].last ? tracks[slot].blank : tracks[slot].best();
  }
};

template <class Real>
SEQFUSE_INLINE Real ctc_emission(Real score, Real shift) {
  return ScalarWideMath<Real>::max(score - shift, -std::numeric_limits<Real>::infinity());
}

// Between calls a beam is kept in float64, which gives float32 back exactly.
template <class To, class From>
SEQFUSE_INLINE CtcPrefix<To> ctc_convert(const CtcPrefix<From>& prefix) {
  const auto convert = [](const ScalarWide<From>& weight) -> ScalarWide<To> {
    if (weight.is_zero() || weight.exponent < WideFormat<To>::kFloor) return ScalarWide<To>::zero();
    return {To(weight.mantissa), To(weight.exponent)};
  };
  return {convert(prefix.blank), convert(prefix.label), convert(prefix.total),
          prefix.hash,           prefix.parent_hash,    prefix.node,
          prefix.last,           prefix.length,         prefix.is_new};
}

}  // namespace seqfuse
