#include "cpu/decoding/transcript.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <string>
#include <unordered_map>

namespace seqfuse::cpu::decoding {
namespace {

// Calls `visit(node)` for the tokens of a prefix that are not final, from the last to the first.
void walk_back(const CtcSearchState& state, const CtcHypothesis& own, const auto& visit) {
  const CtcEpochs<const CtcTokenNode> nodes{state.nodes[0].data(), state.nodes[1].data(),
                                            state.frames};
  for (int node = own.track.best().node; node >= 0; node = nodes.parent(node)) visit(nodes[node]);
}

// Equal for prefixes of the same text: a hash of it, backwards, as far as they can differ.
uint64_t key_of(const ScorerTables& tables, const CtcSearchState& state, const CtcHypothesis& own) {
  uint64_t key = 0;
  bool is_new_word = false;
  const auto add = [&](const CtcTokenNode& node) {
    const std::string& spelling = tables.spelling(node.token);
    if (!spelling.empty() && std::exchange(is_new_word, false) && key != 0)
      key = ctc_extend_hash(key, ' ');
    for (const unsigned char byte : spelling | std::views::reverse)
      key = ctc_extend_hash(key, byte);
    is_new_word |= tables.scorer().labels[node.token].ends_word;
  };
  walk_back(state, own, add);
  for (const CtcTokenNode& node : state.tokens | std::views::reverse) {
    add(node);
    if (!tables.spelling(node.token).empty()) break;
  }
  return key;
}

void spell(const ScorerTables& tables, const CtcSearchState& state, const CtcHypothesis& own,
           CTCHypothesis& result) {
  std::vector<CtcTokenNode> path = state.tokens;
  walk_back(state, own, [&](const CtcTokenNode& node) { path.push_back(node); });
  std::reverse(path.begin() + std::ssize(state.tokens), path.end());
  bool is_new_word = true;
  for (size_t i = 0; i < path.size(); ++i) {
    result.tokens.push_back(path[i].token);
    is_new_word |= tables.scorer().labels[path[i].token].ends_word;
    const std::string& spelling = tables.spelling(path[i].token);
    if (spelling.empty()) continue;
    if (std::exchange(is_new_word, false)) {
      if (!result.words.empty()) result.text += ' ';
      result.words.push_back({{}, path[i].start, 0});
    }
    result.text += spelling;
    result.words.back().text += spelling;
    result.words.back().end = i + 1 < path.size() ? path[i + 1].parent_end : own.track.best().end;
  }
}

}  // namespace

std::vector<CTCHypothesis> best_hypotheses(const ScorerTables& tables, const CtcSearchState& state,
                                           int64_t nbest) {
  struct Ending {
    const CtcHypothesis* own;
    double acoustic, text_score;

    bool operator<(const Ending& other) const {
      return CtcStanding{acoustic + text_score, own->prefix.hash}.beats(
          {other.acoustic + other.text_score, other.own->prefix.hash});
    }
  };
  std::vector<Ending> endings, texts;
  for (const CtcHypothesis& own : state.beam) {
    const Ending ending{&own, own.prefix.total.log(), tables.scorer().final_score(own.context)};
    if (ending.acoustic + ending.text_score > kImpossible) endings.push_back(ending);
  }
  std::sort(endings.begin(), endings.end());

  std::unordered_map<uint64_t, size_t> places;
  for (const Ending& ending : endings) {
    const auto [at, is_new] = places.try_emplace(key_of(tables, state, *ending.own), texts.size());
    if (is_new) {
      texts.push_back(ending);
    } else {
      double& sum = texts[at->second].acoustic;
      sum = std::max(sum, ending.acoustic) + std::log1p(std::exp(-std::abs(sum - ending.acoustic)));
    }
  }
  std::sort(texts.begin(), texts.end());

  std::vector<CTCHypothesis> results(std::min<size_t>(nbest, texts.size()));
  for (size_t i = 0; i < results.size(); ++i) {
    results[i].acoustic_score = texts[i].acoustic - state.excess;
    results[i].score = results[i].acoustic_score + texts[i].text_score;
    spell(tables, state, *texts[i].own, results[i]);
  }
  return results;
}

}  // namespace seqfuse::cpu::decoding
