// One frame of prefix beam search. Weights are ScalarWide, so every backend gets the same bits and
// ranks candidates alike.
#pragma once

#include <cstdint>

#include "core/ctc_problems.h"
#include "core/wide.h"

namespace seqfuse {

template <class Real>
struct CtcChoice {
  Real score;  // -inf for NaN
  int token;

  SEQFUSE_INLINE bool beats(const CtcChoice& other) const {
    return score > other.score || (score == other.score && token < other.token);
  }
};

// A frame offers the blank, then its best other classes from the best down. One more than the
// beam's width is enough, because a prefix's own last token counts less.
template <class Real>
struct CtcOffer {
  ScalarWide<Real> weight;
  int token;
};

SEQFUSE_INLINE int ctc_offered_tokens(int beam_width, int classes) {
  return beam_width + 1 < classes - 1 ? beam_width + 1 : classes - 1;
}

// How many of the offered tokens can extend the prefix of rank `slot` into the beam: with token k,
// it is beaten by at least (slot + 1) * k - 1 other candidates.
SEQFUSE_INLINE int ctc_useful_tokens(int slot, int beam_width, int offered) {
  const int useful = beam_width / (slot + 1) + 1;
  return useful < offered ? useful : offered;
}

// The tokens of a prefix, as a list from the last to the first.
struct CtcNode {
  int64_t parent;
  int token;
};

// Candidates are ordered by weight, then by their place in the enumeration.
struct alignas(16) CtcRank {
  int64_t key;
  int order;

  SEQFUSE_INLINE bool beats(const CtcRank& other) const {
    return key > other.key || (key == other.key && order < other.order);
  }
};

template <class Real>
SEQFUSE_INLINE int64_t ctc_key(const ScalarWide<Real>& normalized) {
  const auto bits = ScalarWideMath<double>::reinterpret<int64_t>(double(normalized.exponent) +
                                                                 double(normalized.mantissa - 1));
  return bits < 0 ? bits ^ INT64_MAX : bits;
}

// Prefixes are told apart by a 64-bit hash of their tokens.
SEQFUSE_INLINE uint64_t ctc_extend_hash(uint64_t hash, int token) {
  hash += 0x9e3779b97f4a7c15 * (uint64_t(token) + 1);
  hash = (hash ^ (hash >> 30)) * 0xbf58476d1ce4e5b9;
  hash = (hash ^ (hash >> 27)) * 0x94d049bb133111eb;
  return hash ^ (hash >> 31);
}

template <class Real>
struct CtcPrefix {
  using Weight = ScalarWide<Real>;

  Weight blank, label, total;  // of the paths that end in a blank, in the last token, in either
  Weight repeat;               // the last token's emission in the coming frame
  uint64_t hash, parent_hash;
  int64_t node;  // while `is_new`, its parent's
  int last, length;
  bool is_new;

  static SEQFUSE_INLINE CtcPrefix empty(int blank) {
    return {Weight::one(), Weight::zero(), Weight::one(), Weight::zero(), 1, 0, -1, blank, 0,
            false};
  }

  SEQFUSE_INLINE Weight leading_to(int token) const {
    return Weight::select(token == last, blank, total);
  }

  // Gives a prefix that has just entered the beam the node `id`.
  SEQFUSE_INLINE void settle(CtcNode* nodes, int64_t id) {
    if (!is_new) return;
    nodes[id] = {node, last};
    node = id;
    is_new = false;
  }

  SEQFUSE_INLINE void spell(const CtcNode* nodes, int64_t* tokens) const {
    int64_t at = node;
    for (int i = length - 1; i >= 0; --i, at = nodes[at].parent) tokens[i] = nodes[at].token;
  }
};

// The prefixes before a frame, best first, and what the frame offers.
template <class Real>
struct CtcBeam {
  using Weight = ScalarWide<Real>;
  using Prefix = CtcPrefix<Real>;

  const Prefix* prefixes;
  int size, width;
  const CtcOffer<Real>* offers;
  int offered;

  // A candidate with a lower key cannot enter the next beam. In a full beam, every prefix has a
  // candidate through the blank, and one through the better of two tokens that is not its last.
  SEQFUSE_INLINE int64_t threshold() const {
    const int64_t possible = ctc_key(Weight{1, Weight::Format::kFloor / 2});
    if (size < width) return possible;
    const Weight& worst = prefixes[size - 1].total;
    const int64_t by_blank = ctc_key((worst * offers[0].weight).normalized());
    const int64_t by_token =
        offered < 2 ? possible : ctc_key((worst * offers[2].weight).normalized());
    const int64_t bound = by_blank > by_token ? by_blank : by_token;
    return bound > possible ? bound : possible;
  }

  // The prefix in `slot` after a frame that adds no token to it, or its last token to its parent.
  SEQFUSE_INLINE Prefix kept(int slot) const {
    Prefix next = prefixes[slot];
    if (const int parent = find(next.parent_hash); parent >= 0) {
      next.label = next.label + prefixes[parent].leading_to(next.last);
    }
    next.label = (next.label * next.repeat).normalized();
    next.blank = (next.total * offers[0].weight).normalized();
    next.total = (next.blank + next.label).normalized();
    return next;
  }

  // The prefix in `slot` with the offered token of rank `choice`. Void if holds() its result.
  SEQFUSE_INLINE Prefix extended(int slot, int choice) const {
    const Prefix& parent = prefixes[slot];
    const CtcOffer<Real>& offer = offers[1 + choice];
    const Weight weight = (parent.leading_to(offer.token) * offer.weight).normalized();
    return {Weight::zero(),
            weight,
            weight,
            Weight::zero(),
            ctc_extend_hash(parent.hash, offer.token),
            parent.hash,
            parent.node,
            offer.token,
            parent.length + 1,
            true};
  }

  SEQFUSE_INLINE bool holds(const Prefix& prefix) const { return find(prefix.hash) >= 0; }

 private:
  SEQFUSE_INLINE int find(uint64_t hash) const {
    int found = -1;
    for (int slot = 0; slot < size; ++slot) found = prefixes[slot].hash == hash ? slot : found;
    return found;
  }
};

// Writes result `slot` of a sample, whose tokens are already padded. `excess` is its frames' sum.
template <class Real>
SEQFUSE_INLINE void ctc_write_result(const CtcBeamProblem& problem, int64_t sample, int slot,
                                     const CtcPrefix<Real>* prefixes, int size,
                                     const CtcNode* nodes, double excess) {
  const int64_t at = sample * problem.nbest + slot;
  const bool exists = slot < size;
  if (exists) prefixes[slot].spell(nodes, problem.tokens + at * problem.scores.steps);
  problem.lengths[at] = exists ? prefixes[slot].length : 0;
  const ScalarWide<Real> weight = exists ? prefixes[slot].total : ScalarWide<Real>::zero();
  static_cast<Real*>(problem.beam_scores)[at] = Real(weight.log() - excess);
}

}  // namespace seqfuse
