#pragma once

#include <span>

#include "core/ctc_batch.h"
#include "core/ctc_search_state.h"
#include "cpu/common/isa.h"

namespace seqfuse::cpu::decoding {

// Takes each sample's state through its frames.
template <Isa isa>
void search(const CtcSearchSettings& settings, const CtcScores& scores,
            std::span<CtcSearchState> states);

}  // namespace seqfuse::cpu::decoding
