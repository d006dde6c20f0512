#include <torch/library.h>

#include "args/max_pool.h"
#include "cpu/common/memory.h"
#include "cpu/max_pool/kernels.h"
#include "runtime/plan_hooks.h"

namespace seqfuse::cpu::max_pool {
namespace {

template <bool kIsForward>
void run_pass(const args::PoolCall& call) {
  report_plan("max_pool", [&] {
    return (kIsForward ? "forward " : "backward ") + call.problem.describe() + ": tiles " +
           name_of(active_isa());
  });
  const WindowProblem& problem = call.problem;
  const int64_t results =
      problem.batch * (kIsForward ? problem.output_strides() : problem.input_strides()).sample;
  advise_huge_pages(call.result, results * size_of(problem.dtype));
  if (kIsForward && call.positions != nullptr) advise_huge_pages(call.positions, results);
  if (call.indices != nullptr) advise_huge_pages(call.indices, results * sizeof(int64_t));
  with_isa([&]<Isa isa>() {
    run<isa>({call.problem, kIsForward, call.source, call.result, call.positions, call.indices});
  });
}

}  // namespace

TORCH_LIBRARY_IMPL(seqfuse, CPU, m) {
  m.impl("max_pool", TORCH_FN(args::pool_kernel<run_pass<true>>));
  m.impl("_max_pool_backward", TORCH_FN(args::pool_backward_kernel<run_pass<false>>));
}

}  // namespace seqfuse::cpu::max_pool
