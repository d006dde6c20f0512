#include <torch/library.h>

#include "args/max_pool.h"
#include "cpu/common/window_pages.h"
#include "cpu/max_pool/kernels.h"
#include "runtime/plan_hooks.h"

namespace seqfuse::cpu::max_pool {
namespace {

template <bool kIsForward>
void run_pass(const args::PoolCall& call) {
  const WindowProblem& problem = call.problem;
  const bool scatters = !kIsForward && is_sparse(problem);
  report_plan("max_pool", [&] {
    return (kIsForward ? "forward " : "backward ") + problem.describe() +
           (scatters ? ": scatter" : std::string(": tiles ") + name_of(active_isa()));
  });
  const int64_t results =
      problem.batch * (kIsForward ? problem.output_strides() : problem.input_strides()).sample;
  prepare_pages(call.result, results * size_of(problem.dtype));
  if (kIsForward) prepare_pages(call.positions, results);
  prepare_pages(call.indices, results * int64_t{sizeof(int64_t)});
  const Job job{problem, kIsForward, call.source, call.result, call.positions, call.indices};
  if (scatters) return scatter_gradient(job);
  with_isa([&]<Isa isa>() { run<isa>(job); });
}

}  // namespace

TORCH_LIBRARY_IMPL(seqfuse, CPU, m) {
  m.impl("max_pool", TORCH_FN(args::pool_kernel<run_pass<true>>));
  m.impl("_max_pool_backward", TORCH_FN(args::pool_backward_kernel<run_pass<false>>));
}

}  // namespace seqfuse::cpu::max_pool
