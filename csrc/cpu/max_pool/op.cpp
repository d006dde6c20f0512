#include <torch/library.h>

#include "args/max_pool.h"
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
