#include "cuda/recurrent/plan.h"

#include <algorithm>
#include <sstream>

#include "core/integer.h"
#include "cuda/recurrent/persistent/plan.h"
#include "cuda/recurrent/plan_costs.h"
#include "cuda/recurrent/throughput/plan.h"

namespace seqfuse::cuda::recurrent {
namespace {

constexpr int64_t kWidestFused = 1 << 16;  // a grid has fewer than 2^16 rows of blocks

// The caller's rows may be unaligned, which slows each product by more than the estimates know.
constexpr int64_t kMostDirectSteps = 4;

const char* name_of(const Plan& plan) {
  if (plan.strategy == Strategy::kPersistent) return name_of(plan.kernel->exchange);
  if (plan.strategy == Strategy::kThroughput) return plan.is_streamed ? "streamed" : "throughput";
  if (plan.strategy == Strategy::kStepwise) return "stepwise";
  if (plan.strategy == Strategy::kDirect) return "direct";
  return plan.strategy == Strategy::kFused ? "fused" : "single";
}

void shrink(Device& device, const PlanOverrides& overrides) {
  DeviceLimits& limits = device.limits;
  const auto at_most = [&](const char* name, int& value) {
    value = int(std::min<int64_t>(value, overrides.value_or(name, value)));
  };
  at_most("architecture", limits.architecture);
  if (limits.architecture < 90) {
    device.resident_clusters = {};
    limits.has_wgmma = false;
  }
  at_most("multiprocessors", limits.multiprocessors);
  device.reserved = int(overrides.value_or("reserved", device.reserved));
  at_most("shared_bytes", limits.shared_bytes_per_multiprocessor);
  limits.shared_bytes_per_block = std::min(
      limits.shared_bytes_per_block, limits.shared_bytes_per_multiprocessor - kReservedSharedBytes);
}

bool can_group(const Problem& problem, const Device& device) {
  const Dtype dtype = problem.direct_weights.value_or(problem.dtype);
  return device.limits.architecture >= 80 && problem.has_whole_octets &&
         problem.frames <= kWidestFused &&
         (size_of(dtype) == 2 || (dtype == Dtype::kFloat32 && problem.allows_tf32));
}

// cuDNN keeps such small float32 steps exact, even with TF32 on.
bool has_exact_steps(const Problem& problem) {
  constexpr int64_t kMostMultiplyAdds = 1 << 20;
  const int64_t weights = problem.cell.gates * problem.padded_hidden * problem.padded_hidden;
  return problem.dtype == Dtype::kFloat32 && problem.pass == Pass::kForward &&
         problem.batch * weights <= kMostMultiplyAdds;
}

bool can_scale(const Problem& problem) {
  return problem.dtype == Dtype::kFloat32 && problem.allows_tf32 &&
         problem.padded_hidden * problem.directions * problem.cell.sums() <= kLongestScaledRow;
}

}  // namespace

int Device::resident_teams(Exchange exchange, int blocks, int stacked) const {
  const int all = limits.multiprocessors, free = std::max(all - reserved, 1);
  if (exchange != Exchange::kCluster) return free / blocks * stacked;
  // A cluster needs as many multiprocessors of one group as it has blocks. At worst every group
  // loses its share, and a cluster then fits where a larger one would on the whole device.
  const int size = ceil_div(blocks * all, free);
  return size <= kLargestCluster ? resident_clusters.at(size).at(stacked) : 0;
}

Plan choose_plan(const Problem& problem, Device device, const PlanOverrides& overrides,
                 const CostModel& model) {
  shrink(device, overrides);
  if (problem.allows_tf32 && device.limits.architecture < 80) {  // where cuDNN is exact too
    Problem exact = problem;
    exact.allows_tf32 = false;
    Plan plan = choose_plan(exact, device, overrides, model);
    plan.declines_tf32 = true;
    return plan;
  }
  const auto scales = [&](bool pays) {
    return can_scale(problem) && overrides.value_or("scaled", pays) != 0;
  };
  Plan stepwise, fused{Strategy::kFused}, single{Strategy::kSingle}, direct{Strategy::kDirect};
  stepwise.declines_tf32 = direct.declines_tf32 = has_exact_steps(problem);
  stepwise.scales_steps = scales(model.stepwise(problem, true) < model.stepwise(problem, false));
  if (overrides.allows("stepwise"))
    stepwise.microseconds = model.stepwise(problem, stepwise.scales_steps);
  const bool can_fuse = problem.projection == 0 && problem.padded_hidden <= kWidestFused;
  if (can_fuse && overrides.allows("fused")) fused.microseconds = model.fused(problem, device);
  if (can_fuse && problem.direct_weights && problem.features <= kWidestFused) {
    if (overrides.allows("single") && problem.steps == 1 && problem.pass == Pass::kForward) {
      single.microseconds = model.single(problem, device);
    }
    if (overrides.allows("direct") &&
        (problem.steps <= kMostDirectSteps || !overrides.strategy.empty())) {
      const double apart = model.direct(problem), grouped = model.grouped(problem, device);
      const bool pays = grouped < apart && !direct.declines_tf32;
      direct.groups_products =
          can_group(problem, device) && overrides.value_or("grouped", pays) != 0;
      direct.microseconds = direct.groups_products ? grouped : apart;
    }
  }
  Plan plan = std::ranges::min(
      {stepwise, fused, single, direct, best_persistent(problem, device, overrides, model),
       throughput::best_plan(problem, device, overrides, model)},
      {}, &Plan::microseconds);
  if (problem.pass == Pass::kBackward && plan.strategy != Strategy::kDirect &&
      scales(model.scaling(problem) < 0)) {
    plan.scales_gradients = true;
    plan.microseconds += model.scaling(problem);
  }
  return plan;
}

std::string describe(const Problem& problem, const Plan& plan) {
  std::ostringstream text;
  text << seqfuse::name_of(problem.pass) << " " << seqfuse::name_of(problem.dtype)
       << " T=" << problem.steps << " N=" << problem.batch << " H=" << problem.padded_hidden
       << " directions=" << problem.directions;
  if (problem.projection > 0) text << " P=" << problem.projection;
  text << ": " << name_of(plan);
  if (plan.strategy == Strategy::kPersistent) {
    text << " units=" << plan.kernel->units << " blocks=" << plan.blocks
         << " groups=" << plan.groups << " tiles=" << plan.tiles << " members=" << plan.members
         << " launches=" << ceil_div(plan.groups * problem.directions, plan.teams_of_launch);
  }
  if (plan.is_streamed) {
    text << " groups=" << plan.groups << " members=" << plan.members;
  } else if (plan.strategy == Strategy::kThroughput) {
    text << " blocks=" << plan.blocks << " groups=" << plan.groups << " tiles=" << plan.tiles
         << " members=" << plan.members << " stages=" << plan.stages
         << (plan.fuses_input ? " fused_input" : "");
  }
  return text.str() + (plan.groups_products ? " grouped" : "") +
         (plan.scales_steps ? " scaled_steps" : "") +
         (plan.scales_gradients ? " scaled_gradients" : "");
}

}  // namespace seqfuse::cuda::recurrent
