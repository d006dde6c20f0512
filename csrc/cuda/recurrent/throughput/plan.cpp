#include "cuda/recurrent/throughput/plan.h"

#include "cuda/recurrent/plan_costs.h"

namespace seqfuse::cuda::recurrent::throughput {
namespace {

constexpr int kFewestStages = 2, kMostGroups = 65535, kMostFusedFeatures = 4096;

bool can_run(const Problem& problem, const Device& device) {
  // A tensor map's coordinates, and so the kernels' rows, have 32 bits.
  constexpr int64_t kMostRows = 1 << 30;
  return (device.limits.architecture >= 80 || problem.dtype == Dtype::kFloat16) &&
         problem.dtype != Dtype::kFloat64 && !problem.needs_exact_products() &&
         problem.projection == 0 &&
         (problem.steps + kMostStages) * (problem.batch + kFragmentRows) <= kMostRows;
}

// With as many stages as fit.
Plan lay_out(const Problem& problem, const Device& device, const PlanOverrides& overrides,
             const CostModel& model, Plan plan) {
  const Geometry geometry{problem.cell, size_of(problem.dtype), plan.members};
  if (problem.padded_hidden > int64_t(geometry.most_row_tiles()) * kGroups * kFragmentRows ||
      problem.batch > int64_t(kMostGroups) * plan.members * plan.tiles ||
      (plan.fuses_input &&
       (problem.pass != Pass::kForward || problem.features > kMostFusedFeatures))) {
    return {};
  }
  plan.blocks = int(ceil_div(problem.padded_hidden, geometry.units()));
  plan.groups = int(ceil_div(problem.batch, plan.members * plan.tiles));
  plan.teams_of_launch = device.resident_teams(
      plan.blocks == 1 ? Exchange::kSolo : Exchange::kCluster, plan.blocks, /*stacked=*/1);
  if (plan.teams_of_launch == 0) return {};
  for (plan.stages = int(std::min<int64_t>(overrides.value_or("stages", kMostStages), kMostStages));
       plan.stages >= kFewestStages; --plan.stages) {
    const Layout layout =
        geometry.layout(problem.pass, int(problem.padded_hidden),
                        plan.fuses_input ? int(problem.features) : 0, plan.tiles, plan.stages);
    if (layout.end > device.limits.shared_bytes_per_block) continue;
    plan.shared_bytes = layout.end;
    plan.microseconds = model.throughput(problem, plan, geometry, layout);
    return plan;
  }
  return {};
}

Plan lay_out_streamed(const Problem& problem, const Device& device, const CostModel& model,
                      int members) {
  if (problem.pass != Pass::kForward || problem.batch > int64_t(kMostGroups) * members ||
      std::max(problem.padded_hidden, problem.features) > kMostFusedFeatures) {
    return {};
  }
  const Geometry geometry{problem.cell, size_of(problem.dtype), members};
  const int hidden = int(problem.padded_hidden), room = device.limits.shared_bytes_per_block;
  const Layout layout = geometry.layout(problem.pass, hidden, int(problem.features), 1, 0);
  const StreamedLayout at = geometry.streamed_layout(layout, hidden, room);
  if (at.end > room) return {};
  Plan plan{Strategy::kThroughput};
  plan.fuses_input = plan.is_streamed = true;
  plan.blocks = ceil_div(hidden, geometry.units());  // of the arranged weights
  plan.groups = int(ceil_div(problem.batch, members));
  plan.tiles = 1;
  plan.members = members;
  plan.teams_of_launch = device.limits.multiprocessors;
  plan.shared_bytes = at.end;
  plan.microseconds = model.streamed(problem, plan, geometry, layout, at);
  return plan;
}

}  // namespace

Plan best_plan(const Problem& problem, const Device& device, const PlanOverrides& overrides,
               const CostModel& model) {
  Plan best;
  if (!can_run(problem, device)) return best;
  const auto is_wanted = [&](const char* name, int value) {
    return overrides.value_or(name, value) == value;
  };
  const auto consider = [&](const Plan& plan) {
    if (plan.microseconds < best.microseconds) best = plan;
  };
  for (const int members : kStreamedSizes) {
    if (overrides.allows("streamed") && is_wanted("members", members))
      consider(lay_out_streamed(problem, device, model, members));
  }
  if (!overrides.allows("throughput") || !device.limits.has_wgmma) return best;
  Plan choice{Strategy::kThroughput};
  for (const int members : kTileSizes) {
    choice.members = members;
    if (!is_wanted("members", members)) continue;
    for (choice.tiles = 1; choice.tiles <= kMostTiles; ++choice.tiles) {
      for (const bool fuses : {false, true}) {
        choice.fuses_input = fuses;
        if (!is_wanted("tiles", choice.tiles) ||
            (problem.pass == Pass::kForward && !is_wanted("fused_input", int(fuses)))) {
          continue;
        }
        consider(lay_out(problem, device, overrides, model, choice));
      }
    }
  }
  return best;
}

}  // namespace seqfuse::cuda::recurrent::throughput
