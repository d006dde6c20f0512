// Prepares the teams' tables and mail, and launches them in as many waves as the plan says.
#include <algorithm>
#include <stdexcept>

#include "cuda/lstm/persistent/kernels.h"
#include "cuda/lstm/strategies.h"

namespace seqfuse::cuda::lstm {
namespace {

template <class Arguments>
bool run_teams(const Context& context, const Plan& plan, Pass pass, int64_t state_stride,
               Arguments& arguments) {
  const int count = plan.groups * arguments.pass.directions;
  const int64_t table_length =
      arguments.pass.batch.steps * plan.tiles + kTurnsAhead + kPrefetchesAhead;
  const int64_t mail_bytes =
      int64_t(plan.teams_of_launch) * plan.tiles * plan.kernel->tile_mail_bytes;
  Teams& teams = arguments.teams;
  // Loads return in order, so an input from memory holds up the polls behind it, by up to 0.4 µs.
  // More tiles hide that, and prefetching would only cost them time.
  const bool prefetches = plan.tiles <= (pass == Pass::kForward ? 2 : 1);
  teams = {plan.blocks,
           plan.groups,
           plan.tiles,
           /*first=*/0,
           table_length,
           context.array<Turn>(count * table_length * kTile),
           context.array<int>(int64_t(count) * plan.tiles),
           mail_bytes > 0 ? context.memory->allocate(mail_bytes) : nullptr,
           prefetches};
  schedule_turns(arguments.pass, pass, state_stride, teams, context.stream);
  for (; teams.first < count; teams.first += plan.teams_of_launch) {
    if (mail_bytes > 0) context.clear(teams.mail, mail_bytes);
    const int launched = std::min(plan.teams_of_launch, count - teams.first);
    if (launch_teams(*plan.kernel, &arguments, launched, plan.blocks, plan.shared_bytes,
                     context.stream)) {
      continue;
    }
    if (teams.first == 0) return false;
    throw std::runtime_error("lstm: the device refused a launch no larger than one that it ran");
  }
  return true;
}

}  // namespace

bool run_persistent(const Context& context, const Plan& plan, const Forward& pass) {
  PersistentForward arguments{pass, {}};
  return run_teams(context, plan, Pass::kForward, /*state_stride=*/0, arguments);
}

std::optional<Matrix> run_persistent(const Context& context, const Plan& plan,
                                     const Backward& pass) {
  PersistentBackward arguments{
      pass, {}, context.matrix(Dtype::kFloat32, int64_t(plan.groups) * kTile, pass.gates.columns)};
  if (!run_teams(context, plan, Pass::kBackward, pass.hidden_before.row_stride, arguments))
    return std::nullopt;
  return arguments.bias_sums;
}

}  // namespace seqfuse::cuda::lstm
