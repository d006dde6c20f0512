#include "cpu/lstm/plan.h"

#include <algorithm>
#include <sstream>

#include "core/lstm_cell.h"

namespace seqfuse::cpu::lstm {
namespace {

using seqfuse::lstm_cell::kGates;

// Up to here, packing the weights costs more than the dot products lose.
constexpr int64_t kMostDirectFrames = 24;
// Enough to hide the trip of the input weights and their gradients through the caches.
constexpr int64_t kChunkFrames = 192;

// Rough costs in cycles. Those of the weights are per vector.
constexpr double kMultiplyAdd = 0.5;
constexpr double kCachedRead = 1.2;  // from the core's L2 cache
constexpr double kDistantRead = 6;
constexpr double kPack = 8;
constexpr double kCell = 60;  // per vector of units
constexpr double kMeeting = 1000;
constexpr double kMeetingPerMember = 100;
constexpr double kSharedByte = 0.15;  // of state that another core wrote
constexpr double kWakeThreads = 12000;
constexpr double kCacheBytes = 1 << 20;

Plan lay_out(const Problem& problem, const Machine& machine, int64_t groups, int64_t slices) {
  Plan plan{};
  plan.groups = std::clamp<int64_t>(groups, 1, problem.batch);
  plan.slices = static_cast<int>(std::clamp<int64_t>(
      slices, 1, std::min<int64_t>(machine.threads, ceil_div(problem.hidden, kBlockUnits))));
  plan.teams = static_cast<int>(
      std::min<int64_t>(machine.threads / plan.slices, plan.groups * problem.directions));
  plan.packs = problem.pass == Pass::kBackward || problem.frames > kMostDirectFrames * plan.groups;
  return plan;
}

// The cycles that the busiest thread takes.
double estimate(const Problem& problem, const Machine& machine, const Plan& plan) {
  const auto real = [](int64_t count) { return static_cast<double>(count); };
  const bool is_backward = problem.pass == Pass::kBackward;
  const double steps = real(std::max<int64_t>(problem.steps, 1));
  const double rows = real(ceil_div(problem.batch, plan.groups)) * real(problem.frames) /
                      (steps * real(problem.batch));
  const double units = real(ceil_div(ceil_div(problem.hidden, kBlockUnits), plan.slices)) *
                       kBlockUnits * problem.real_bytes / vector_bytes(machine.isa);
  const double recurrent = kGates * units * real(problem.outputs);
  const double weights = recurrent + kGates * units * real(problem.features);

  const double read =
      recurrent * vector_bytes(machine.isa) <= kCacheBytes ? kCachedRead : kDistantRead;
  const double large_products = is_backward ? 2 * weights - recurrent : weights - recurrent;
  double step = recurrent * std::max(rows * kMultiplyAdd, read) +
                rows * (large_products * kMultiplyAdd + units * kCell);
  if (plan.slices > 1) {
    const double shared = rows * real(problem.outputs + problem.features) * problem.real_bytes;
    step += kMeeting + kMeetingPerMember * plan.slices + kSharedByte * shared;
  }
  // Each group also has weight gradients of its own to be added up.
  const double set_up = weights * (plan.packs ? kPack : read) * (is_backward ? 2 : 1) *
                        (is_backward && plan.groups > 1 ? 2 : 1);
  const double tasks = real(ceil_div(plan.groups * problem.directions, plan.teams));
  return tasks * (set_up + steps * step) + (plan.threads() > 1 ? kWakeThreads : 0);
}

Plan fastest(const Problem& problem, const Machine& machine) {
  Plan best = lay_out(problem, {machine.isa, 1}, 1, 1);
  double least = estimate(problem, machine, best);
  for (int slices = 1; slices <= machine.threads; ++slices) {
    for (int groups = 1; groups * slices <= machine.threads; ++groups) {
      const Plan plan = lay_out(problem, machine, groups, slices);
      if (const double cycles = estimate(problem, machine, plan); cycles < least) {
        best = plan;
        least = cycles;
      }
    }
  }
  return best;
}

}  // namespace

Plan make_plan(const Problem& problem, const Machine& machine, const PlanOverrides& overrides) {
  Plan plan = fastest(problem, machine);
  if (!overrides.values.empty()) {
    plan = lay_out(problem, machine, overrides.value_or("groups", plan.groups),
                   overrides.value_or("slices", plan.slices));
  }
  if (problem.pass == Pass::kForward && overrides.allows("packed") != overrides.allows("direct")) {
    plan.packs = overrides.allows("packed");
  }
  const int64_t rows = ceil_div(problem.batch, plan.groups);
  const int64_t wanted = overrides.value_or("chunk_frames", kChunkFrames);
  plan.chunk_frames = std::max(rows, std::min(wanted, rows * problem.steps));
  return plan;
}

std::string describe(const Problem& problem, const Machine& machine, const Plan& plan) {
  std::ostringstream text;
  text << (problem.pass == Pass::kForward ? "forward" : "backward") << " T=" << problem.steps
       << " N=" << problem.batch << " input=" << problem.features << " H=" << problem.hidden
       << " directions=" << problem.directions << " on " << name_of(machine.isa) << ": "
       << (plan.packs ? "packed" : "direct") << " groups=" << plan.groups
       << " slices=" << plan.slices << " teams=" << plan.teams
       << " chunk_frames=" << plan.chunk_frames;
  return text.str();
}

}  // namespace seqfuse::cpu::lstm
