// The CTC family on the CPU, for batches that are not empty.
#pragma once

#include "core/ctc_problems.h"
#include "core/edit_distance.h"
#include "cpu/common/isa.h"

namespace seqfuse::cpu::ctc {

template <Isa isa>
void compute_loss(const CtcLossProblem& problem, void* loss);
template <Isa isa>
void compute_gradient(const CtcGradientProblem& problem);
template <Isa isa>
void decode_greedily(const CtcGreedyProblem& problem);
template <Isa isa>
void align(const CtcAlignProblem& problem);
template <Isa isa>
void search_beams(const CtcBeamProblem& problem);

void measure_edit_distance(const EditDistanceProblem& problem);

}  // namespace seqfuse::cpu::ctc
