#include "cpu/reduce/kernels.h"
#include "drivers/reduce.h"

namespace seqfuse::cpu::reduce {
namespace {

struct Backend {
  static void reduce_axes(const AxisProblem& problem) {
    with_isa([&]<Isa isa>() { reduce::reduce_axes<isa>(problem); });
  }

  static bool reduce_differences(const MapProblem& terms, const AxisProblem& layout) {
    if (layout.reduction.fold != Fold::kSquares) return false;
    with_isa([&]<Isa isa>() { reduce::reduce_differences<isa>(terms, layout.reduction); });
    return true;
  }

  static void map(const MapProblem& problem) {
    with_isa([&]<Isa isa>() { reduce::map<isa>(problem); });
  }

  static void reduce_list(std::span<const Segment> list, const Reduction& reduction,
                          const Result& result) {
    with_isa([&]<Isa isa>() { reduce::reduce_list<isa>(list, reduction, result); });
  }

  static void map_list(std::span<const Segment> list, const ListMap& map) {
    with_isa([&]<Isa isa>() { reduce::map_list<isa>(list, map); });
  }

  static constexpr int64_t kFewestForAbs = INT64_MAX;
};

}  // namespace

TORCH_LIBRARY_IMPL(seqfuse, CPU, m) { drivers::ReduceKernels<Backend>::register_in(m); }

}  // namespace seqfuse::cpu::reduce
