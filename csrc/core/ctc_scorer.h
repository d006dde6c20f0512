// What a text adds to its acoustic score, label by label: the language model, the lexicon and the
// hot words. All of it is flat arrays, for the host and the GPU. Scores are natural logarithms.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>

#include "core/ngram.h"
#include "core/pair_hash.h"

namespace seqfuse {

constexpr double kImpossible = -std::numeric_limits<double>::infinity();

struct CtcLabel {
  uint32_t unit;  // in a token model
  bool ends_word;
  bool spells;  // whether it then adds any text
};

// The start of some words, in a trie whose edges are labels.
struct CtcWordNode {
  static constexpr uint32_t kRoot = 0;
  static constexpr uint32_t kOutside = 1;  // stands for all that starts no word
  static constexpr uint32_t kNone = UINT32_MAX;

  float look_ahead;   // what the best of its words is expected to add
  float rise;         // no label raises the look-ahead by more
  uint32_t unit;      // in a word model, if the word ends here; kNone if the lexicon forbids that
  uint32_t hot_word;  // its label in the trie of phrases, or kNone
  uint64_t onward;    // a label leads to kOutside unless its bit, modulo 64, is set
};

// The start of some hot phrases, in an Aho-Corasick automaton whose edges are words.
struct CtcPhraseNode {
  double reward;    // for the phrases that end here
  double credit;    // an advance on those that go on
  uint32_t suffix;  // the longest node that remains when first words are dropped
};

// All that the future of a text's score depends on.
struct CtcTextState {
  double score;  // with the phrase's credit, and without the word's look-ahead
  uint32_t lm, phrase, word;
  float look_ahead;

  SEQFUSE_INLINE double expected() const { return score + look_ahead; }
};

struct CtcContext {
  CtcTextState open;
  CtcTextState closed;  // if its word ends here
  // No label leads to a higher expected(), from the one and from the other.
  double open_ceiling, closed_ceiling;
  double outside_ceiling;  // of the labels that are not `onward`
  uint64_t onward;

  SEQFUSE_INLINE bool is_onward(int token) const { return (onward >> (token & 63) & 1) != 0; }
  SEQFUSE_INLINE bool can_end() const { return closed.score > kImpossible; }
};

struct CtcScorer {
  enum class Unit : uint8_t { kNone, kWord, kToken };

  Unit unit;
  bool has_lexicon;
  NGrams lm;
  uint32_t start_state, end_unit, unknown_unit;
  double lm_scale;  // for log10
  double bonus, unknown_score;
  double token_ceiling;  // no label adds more through a token model
  const CtcLabel* labels;
  const CtcWordNode* words;
  Edges word_edges;
  const CtcPhraseNode* phrases;
  Edges phrase_edges;
  size_t label_count, word_count, phrase_count;

  SEQFUSE_INLINE CtcTextState start() const { return {0, start_state, 0, CtcWordNode::kRoot, 0}; }

  SEQFUSE_INLINE double ceiling(const CtcContext& context, int token) const {
    const double within = context.is_onward(token) ? context.open_ceiling : context.outside_ceiling;
    return labels[token].ends_word ? context.closed_ceiling : within;
  }

  // A label takes two steps: spelled(), and then add_token(), which adds at most token_ceiling.
  SEQFUSE_INLINE CtcTextState spelled(const CtcContext& context, int token) const {
    const CtcLabel label = labels[token];
    CtcTextState state = label.ends_word ? context.closed : context.open;
    if (label.spells && state.word != CtcWordNode::kOutside) {
      const bool may_go_on = label.ends_word || context.is_onward(token);
      const uint32_t child = may_go_on ? word_edges.child(state.word, token) : CtcWordNode::kRoot;
      state.word = child == CtcWordNode::kRoot ? CtcWordNode::kOutside : child;
      state.look_ahead = words[state.word].look_ahead;
    }
    return state;
  }

  SEQFUSE_INLINE void add_token(CtcTextState& state, int token) const {
    if (unit == Unit::kToken) add_unit(state, labels[token].unit);
  }

  SEQFUSE_INLINE CtcContext context_of(const CtcTextState& open) const {
    const CtcTextState ended = closed(open);
    const double outside = open.score + words[CtcWordNode::kOutside].look_ahead + token_ceiling;
    return {open, ended, ceiling_of(open), ceiling_of(ended), outside, words[open.word].onward};
  }

  // Of the whole text, with nothing left of any look-ahead.
  SEQFUSE_INLINE double final_score(const CtcContext& context) const {
    const CtcTextState& state = context.closed;
    const double end = unit == Unit::kNone ? 0 : scaled(lm.step(state.lm, end_unit).probability);
    return state.score - phrases[state.phrase].credit + end;
  }

  SEQFUSE_INLINE double unit_score(uint32_t id, double probability) const {
    return scaled(probability + (id == unknown_unit ? unknown_score : 0)) + bonus;
  }

  // A weight of 0 also cancels -inf.
  SEQFUSE_INLINE double scaled(double log10) const { return lm_scale == 0 ? 0 : lm_scale * log10; }

  // The node that `word` leads to from `phrase`, or from its longest suffix that has one.
  SEQFUSE_INLINE uint32_t next_phrase(uint32_t phrase, uint32_t word) const {
    if (word == CtcWordNode::kNone) return 0;
    for (;; phrase = phrases[phrase].suffix) {
      const uint32_t child = phrase_edges.child(phrase, word);
      if (child != 0 || phrase == 0) return child;
    }
  }

 private:
  SEQFUSE_INLINE double ceiling_of(const CtcTextState& state) const {
    return state.expected() + words[state.word].rise + token_ceiling;
  }

  SEQFUSE_INLINE void add_unit(CtcTextState& state, uint32_t id) const {
    const NGramStep step = lm.step(state.lm, id);
    state.score += unit_score(id, step.probability);
    state.lm = step.state;
  }

  SEQFUSE_INLINE CtcTextState closed(CtcTextState state) const {
    if (state.word == CtcWordNode::kRoot) return state;
    const CtcWordNode word = words[state.word];
    state.word = CtcWordNode::kRoot;
    state.look_ahead = 0;
    if (word.unit == CtcWordNode::kNone) {
      state.score = kImpossible;
      return state;
    }
    if (unit == Unit::kWord) add_unit(state, word.unit);
    const CtcPhraseNode& before = phrases[state.phrase];
    state.phrase = next_phrase(state.phrase, word.hot_word);
    state.score += phrases[state.phrase].reward + (phrases[state.phrase].credit - before.credit);
    return state;
  }
};

}  // namespace seqfuse
