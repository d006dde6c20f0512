// The reductions' kernels, as drivers/reduce.h describes them. Work is cut into pieces that
// depend only on the problem, so no result depends on the number of threads.
#pragma once

#include <span>

#include "core/reduce_problems.h"
#include "cpu/common/isa.h"

namespace seqfuse::cpu::reduce {

using namespace seqfuse::reduce;  // NOLINT(google-build-using-namespace)

constexpr int64_t kPiece = 1 << 15;  // elements: worth a thread, and within its cache

template <Isa isa>
void reduce_axes(const AxisProblem& problem);
template <Isa isa>
void reduce_differences(const MapProblem& terms, const Reduction& how);
template <Isa isa>
void map(const MapProblem& problem);
template <Isa isa>
void reduce_list(std::span<const Segment> list, const Reduction& reduction, const Result& result);
template <Isa isa>
void map_list(std::span<const Segment> list, const ListMap& map);

// What reduce_axes and reduce_list leave to the kernel of Fold::kPowers.
template <Isa isa>
void reduce_powers(const AxisProblem& problem);
template <Isa isa>
void add_powers(const Reduction& how, const Segment& segment, PowerTotal& total);

}  // namespace seqfuse::cpu::reduce
