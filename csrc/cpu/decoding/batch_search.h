// The searches of a batch on the host, fed a chunk at a time.
#pragma once

#include <seqfuse/ctc_hypothesis.h>

#include <span>
#include <vector>

#include "core/ctc_batch.h"
#include "core/ctc_search_state.h"
#include "cpu/decoding/scorer_tables.h"

namespace seqfuse::cpu::decoding {

class BatchSearch {
 public:
  BatchSearch(const ScorerTables& tables, int width, int64_t batch);

  const CtcSearchSettings& settings() const { return settings_; }
  // A search on another device writes its states here.
  std::span<CtcSearchState> states() { return states_; }

  // `scores` fits the tables and the batch.
  void feed(const CtcScores& scores);

  std::vector<std::vector<CTCHypothesis>> results(int64_t nbest) const;

 private:
  const ScorerTables& tables_;
  CtcSearchSettings settings_;
  std::vector<CtcSearchState> states_;
};

}  // namespace seqfuse::cpu::decoding
