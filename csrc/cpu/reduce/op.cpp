#include "args/reduce_backend.h"
#include "cpu/reduce/kernels.h"

namespace seqfuse::cpu::reduce {
namespace {

class CpuBackend final : public Backend {
  void reduce_axes(const AxisProblem& problem) const override {
    with_isa([&]<Isa isa>() { reduce::reduce_axes<isa>(problem); });
  }

  void reduce_differences(const DifferenceProblem& problem) const override {
    with_isa([&]<Isa isa>() { reduce::reduce_differences<isa>(problem); });
  }

  void map(const MapProblem& problem) const override {
    with_isa([&]<Isa isa>() { reduce::map<isa>(problem); });
  }

  void reduce_list(std::span<const Segment> list, const Reduction& reduction,
                   const Result& result) const override {
    with_isa([&]<Isa isa>() { reduce::reduce_list<isa>(list, reduction, result); });
  }

  void map_list(std::span<const Segment> list, const ListMap& map) const override {
    with_isa([&]<Isa isa>() { reduce::map_list<isa>(list, map); });
  }

  void clip_gapped(const Gapped& grad, const ListMap& map) const override {
    with_isa([&]<Isa isa>() { reduce::clip_gapped<isa>(grad, map); });
  }
};

}  // namespace

TORCH_LIBRARY_IMPL(seqfuse, CPU, m) {
  static const CpuBackend backend;
  args::register_reduce_backend(m, &backend);
}

}  // namespace seqfuse::cpu::reduce
