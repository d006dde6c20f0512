// What one sample's search keeps between two frames, in bounded memory beside its text.
#pragma once

#include <array>
#include <cstdint>
#include <numbers>
#include <vector>

#include "core/ctc_hypothesis.h"
#include "core/device_copies.h"

namespace seqfuse {

// The frames of an epoch. As one ends, what the best prefix said in the one before becomes final.
constexpr int kCtcEpoch = 1024;

struct CtcHypothesis : CtcCandidate<double> {
  CtcContext context;

  static SEQFUSE_INLINE CtcHypothesis empty(const CtcScorer& scorer, int blank) {
    const CtcTrack track{{0, -1, 0}, {kImpossible, -1, 0}, 0};
    return {{CtcPrefix<double>::empty(blank), track}, scorer.context_of(scorer.start())};
  }
};

// The nodes of the last two epochs. Node -1 stands for the final tokens, which all paths share.
template <class Node = CtcTokenNode>
struct CtcEpochs {
  Node *even, *odd;
  int frame;  // any of the later epoch

  static SEQFUSE_INLINE int parity_of(int frame) { return frame / kCtcEpoch % 2; }
  static SEQFUSE_INLINE int number(int frame, int place) { return 2 * place + parity_of(frame); }

  SEQFUSE_INLINE Node& operator[](int node) const { return (node % 2 == 0 ? even : odd)[node / 2]; }
  SEQFUSE_INLINE bool is_recent(int node) const { return node % 2 == parity_of(frame); }

  SEQFUSE_INLINE int parent(int node) const {
    const int parent = (*this)[node].parent;
    return !is_recent(node) && is_recent(parent) ? -1 : parent;
  }

  // A path's last node before the later epoch.
  SEQFUSE_INLINE int past(int node) const {
    while (is_recent(node)) node = (*this)[node].parent;
    return node;
  }
};

// The end of an epoch, as the best prefix settles it. `apply` it to each prefix.
struct CtcCommit {
  CtcEpochs<> nodes;
  int anchor = -1;  // the last node that becomes final
  // Taken out of the weights, whose exponents so stay exact in float32 however long the input is.
  double exponent = 0;

  SEQFUSE_INLINE CtcCommit(const CtcEpochs<>& epochs, const CtcHypothesis* beam, int size)
      : nodes(epochs) {
    if (size == 0) return;
    const CtcHypothesis* best = beam;
    for (const CtcHypothesis* own = beam; own < beam + size; ++own) {
      if (own->standing(own->context).beats(best->standing(best->context))) best = own;
    }
    anchor = nodes.past(best->track.best().node);
    exponent = best->prefix.total.exponent;
  }

  SEQFUSE_INLINE double shift() const { return exponent * std::numbers::ln2; }

  // Writes the tokens that become final, and returns their number, which is at most kCtcEpoch.
  SEQFUSE_INLINE int write_tokens(CtcTokenNode* tokens) const {
    int count = 0;
    for (int node = anchor; node >= 0; node = nodes.parent(node)) ++count;
    for (int node = anchor, at = count; at > 0; node = nodes.parent(node))
      tokens[--at] = nodes[node];
    return count;
  }

  // A prefix with another past loses its weight.
  SEQFUSE_INLINE void apply(CtcHypothesis& own) const {
    CtcPrefix<double>& prefix = own.prefix;
    const CtcPath best = own.track.best();
    if (nodes.past(best.node) != anchor) {
      prefix.blank = prefix.label = prefix.total = ScalarWide<double>::zero();
      own.track = {{kImpossible, -1, 0}, {kImpossible, -1, 0}, kImpossible};
      return;
    }
    for (CtcPath* path : {&own.track.blank, &own.track.label}) {
      if (path->node != best.node && nodes.past(path->node) != anchor)
        *path = {path->score, best.node, best.end};
      if (path->node == anchor) path->node = -1;
    }
    for (ScalarWide<double>* weight : {&prefix.blank, &prefix.label, &prefix.total})
      weight->exponent -= exponent;
    own.track.acoustic -= shift();
  }
};

// On the host.
struct CtcSearchState {
  std::vector<CtcHypothesis> beam;                 // in no order
  std::array<std::vector<CtcTokenNode>, 2> nodes;  // of the even epoch and the odd one
  std::vector<CtcTokenNode> tokens;                // the final ones
  int frames = 0;
  double excess = 0;  // the frames' sum: see CtcFrameScale
};

// What a decoder gives a backend.
struct CtcSearchSettings {
  CtcScorer scorer;                        // on the host
  const DeviceCopies *copies, *lm_copies;  // of the scorer, and of its model if it has one
  int width;
};

}  // namespace seqfuse
