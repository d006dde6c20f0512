// Prepares the teams' tables and mail, and launches them in as many waves as the plan says.
#include <algorithm>
#include <stdexcept>

#include "cuda/recurrent/persistent/kernels.h"
#include "cuda/recurrent/pipeline/lanes.h"
#include "cuda/recurrent/strategies.h"
#include "runtime/plan_hooks.h"

namespace seqfuse::cuda::recurrent {
namespace {

int64_t mail_bytes(const Plan& plan) {
  return int64_t(plan.teams_of_launch) * plan.tiles * plan.kernel->tile_mail_bytes;
}

void prepare_tables_and_mail(const Context& context, const Plan& plan, Pass pass,
                             const Recurrence& recurrence, int64_t state_stride, Teams& teams) {
  const int64_t count = int64_t(plan.groups) * recurrence.directions;
  teams.table_length = recurrence.batch.steps * plan.tiles + kTurnsAhead + kPrefetchesAhead;
  teams.turns = context.array<Turn>(count * teams.table_length * kTile);
  teams.tile_steps = context.array<int>(count * plan.tiles);
  if (mail_bytes(plan) > 0) teams.mail = context.memory->allocate(mail_bytes(plan));
  // Loads return in order, so an input from memory holds up the polls behind it, by up to 0.4 µs.
  // More tiles hide that, and prefetching would only cost them time, unless each copy waits.
  teams.prefetches =
      plan.tiles <= (pass == Pass::kForward ? 2 : 1) || device_limits().architecture < 80;
  schedule_turns(recurrence, pass, state_stride, teams, context.stream);
}

template <class Arguments>
bool run_teams(const Context& context, const Plan& plan, Pass pass, int64_t state_stride,
               Arguments& arguments) {
  const int count = plan.groups * arguments.pass.directions;
  Teams& teams = arguments.teams;
  teams.blocks = plan.blocks;
  teams.groups = plan.groups;
  teams.tiles = plan.tiles;
  teams.members = plan.members;
  if (plan.kernel->exchange != Exchange::kSolo) {
    prepare_tables_and_mail(context, plan, pass, arguments.pass, state_stride, teams);
  }
  for (; teams.first < count; teams.first += plan.teams_of_launch) {
    if (teams.mail != nullptr) context.clear(teams.mail, mail_bytes(plan));
    if (context.state_is_ready != nullptr) await_event(context.stream, context.state_is_ready);
    const int launched = std::min(plan.teams_of_launch, count - teams.first);
    if (launch_teams(*plan.kernel, &arguments, launched, plan.blocks, plan.shared_bytes,
                     context.stream)) {
      continue;
    }
    if (teams.first == 0) {
      report_plan(arguments.pass.cell.name, [&] {
        return std::string(seqfuse::name_of(pass)) + " refused by the device: stepwise";
      });
      return false;
    }
    throw std::runtime_error("seqfuse: the device refused a launch no larger than one that it ran");
  }
  return true;
}

}  // namespace

Forward without_outliers(const Context& context, const Plan& plan, Forward pass) {
  if (pass.dtype != Dtype::kFloat32 || pass.cell.range == OutputRange::kAny) return pass;
  auto* lengths = context.array<int64_t>(pass.batch.size);
  run_outliers(pass, plan.kernel->is_exact, lengths, context.stream);
  pass.batch.lengths = lengths;
  return pass;
}

bool run_persistent(const Context& context, const Plan& plan, const Forward& pass) {
  PersistentForward arguments{pass, {}};
  return run_teams(context, plan, Pass::kForward, /*state_stride=*/0, arguments);
}

std::optional<Matrix> run_persistent(const Context& context, const Plan& plan,
                                     const Backward& pass) {
  PersistentBackward arguments{
      pass,
      {},
      context.matrix(Dtype::kFloat32, int64_t(plan.groups) * plan.members, pass.gates.columns)};
  if (!run_teams(context, plan, Pass::kBackward, pass.hidden_before.row_stride, arguments))
    return std::nullopt;
  return arguments.bias_sums;
}

}  // namespace seqfuse::cuda::recurrent
