#include "cpu/decoding/batch_search.h"

#include <algorithm>

#include "cpu/common/parallel.h"
#include "cpu/decoding/search.h"
#include "cpu/decoding/transcript.h"

namespace seqfuse::cpu::decoding {

// With a lexicon, one slot may be reserved for a prefix that can end.
BatchSearch::BatchSearch(const ScorerTables& tables, int width, int64_t batch)
    : tables_(tables),
      settings_{tables.scorer(), tables.copies(), tables.lm_copies(),
                std::max(width, tables.scorer().has_lexicon ? 2 : 1)},
      states_(batch, {{CtcHypothesis::empty(tables.scorer(), tables.blank())}, {}, {}}) {}

void BatchSearch::feed(const CtcScores& scores) {
  with_isa([&]<Isa isa>() { search<isa>(settings_, scores, states_); });
}

std::vector<std::vector<CTCHypothesis>> BatchSearch::results(int64_t nbest) const {
  constexpr int64_t kWorthAThread = 8;
  std::vector<std::vector<CTCHypothesis>> results(states_.size());
  parallel_for(0, std::ssize(states_), kWorthAThread, [&](int64_t first, int64_t last) {
    for (int64_t n = first; n < last; ++n) results[n] = best_hypotheses(tables_, states_[n], nbest);
  });
  return results;
}

}  // namespace seqfuse::cpu::decoding
