// From a sample's beam to its texts.
#pragma once

#include <seqfuse/ctc_hypothesis.h>

#include <vector>

#include "core/ctc_search_state.h"
#include "cpu/decoding/scorer_tables.h"

namespace seqfuse::cpu::decoding {

// As if the input ended here, best first.
std::vector<CTCHypothesis> best_hypotheses(const ScorerTables& tables, const CtcSearchState& state,
                                           int64_t nbest);

}  // namespace seqfuse::cpu::decoding
