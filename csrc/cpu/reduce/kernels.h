// The reductions' kernels, as core/reduce_backend.h describes them. Work is cut into pieces that
// depend only on the problem, so no result depends on the number of threads.
#pragma once

#include "core/reduce_backend.h"
#include "cpu/common/isa.h"

namespace seqfuse::cpu::reduce {

using namespace seqfuse::reduce;  // NOLINT(google-build-using-namespace)

template <Isa isa>
void reduce_axes(const AxisProblem& problem);
template <Isa isa>
void reduce_differences(const DifferenceProblem& problem);
template <Isa isa>
void map(const MapProblem& problem);
template <Isa isa>
void reduce_list(std::span<const Segment> list, const Reduction& reduction, const Result& result);
template <Isa isa>
void map_list(std::span<const Segment> list, const ListMap& map);

}  // namespace seqfuse::cpu::reduce
