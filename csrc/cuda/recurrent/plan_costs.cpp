#include "cuda/recurrent/plan_costs.h"

#include <algorithm>
#include <cmath>

#include "core/integer.h"

namespace seqfuse::cuda::recurrent {
namespace {

// What the host spends on a launch, if it is a quick one. A step can take no less.
constexpr double kHostKernel = 4, kHostProduct = 6;
// A launch that does not recur may well be hidden by other work, or be part of a graph.
constexpr double kShareOfHost = 0.25;
constexpr double kSmallKernel = 2.5, kBytesOfMicrosecond = 2.7e6;
constexpr int kFittedMultiprocessors = 132;

enum Arithmetic : uint8_t { k16Bit, kTf32, kExact, kDouble, kScaled };

Arithmetic arithmetic_of(Dtype dtype, bool allows_tf32) {
  if (dtype == Dtype::kFloat64) return kDouble;
  if (dtype != Dtype::kFloat32) return k16Bit;
  return allows_tf32 ? kTf32 : kExact;
}

Arithmetic arithmetic_of(const Problem& problem) {
  return arithmetic_of(problem.dtype, problem.allows_tf32);
}

// Two planes of either kind take about as long.
Arithmetic arithmetic_of(const Problem& problem, const PersistentKernel& kernel) {
  return kernel.planes == 2 ? kExact : arithmetic_of(problem);
}

bool is_forward(const Problem& problem) { return problem.pass == Pass::kForward; }
int has_few_gates(const Problem& problem) { return problem.cell.gates <= 2 ? 1 : 0; }
double units(const Problem& problem) { return double(problem.directions * problem.padded_hidden); }

// In LSTM cells, by what they read and write.
double cells_of_row(const Problem& problem) {
  return units(problem) * (problem.cell.sums() + 2) / 6;
}

double input_weights(const Problem& problem) {
  return units(problem) * problem.cell.gates * double(problem.features);
}

double recurrent_weights(const Problem& problem) {
  const int gates = problem.cell.gates;
  return units(problem) * double(problem.projection > 0 ? (gates + 1) * problem.projection
                                                        : gates * problem.padded_hidden);
}

double work(const WorkCosts& costs, double weights, double terms, double cells) {
  return (weights * costs.weights + terms * costs.terms * 1e-3 + cells * costs.cells) * 1e-6;
}

// For kernels without tensor cores, which a smaller device slows more than the others.
double slowdown(const Device& device) {
  return double(kFittedMultiprocessors) / device.limits.multiprocessors;
}

}  // namespace

double CostModel::on_host(double kernels, double products) const {
  return counts_host ? kernels * kHostKernel + products * kHostProduct : 0;
}

double CostModel::staging(const Problem& problem) const {
  const WorkCosts& own = costs.staging[int(problem.pass)][arithmetic_of(problem)];
  const double input = input_weights(problem), all = input + recurrent_weights(problem);
  const auto frames = double(problem.frames);
  return own.fixed +
         work(own, all, frames * (is_forward(problem) ? input : input + all),
              frames * cells_of_row(problem)) +
         kShareOfHost * (is_forward(problem) ? on_host(3, 1) : on_host(5, 3));
}

double CostModel::stepwise(const Problem& problem, bool is_scaled) const {
  const WorkCosts& own =
      costs.steps[int(problem.pass)][is_scaled ? kScaled : arithmetic_of(problem)];
  const int pairs = problem.projection > 0 ? 2 : 1;
  const double weights = recurrent_weights(problem), rows = double(problem.batch);
  const double step =
      pairs * own.fixed + work(own, weights, rows * weights, rows * cells_of_row(problem));
  const double scaling = is_scaled ? 2 * kSmallKernel + 8 * weights / kBytesOfMicrosecond : 0;
  return staging(problem) + 2 * kSmallKernel + scaling +
         double(problem.steps) * std::max(step, on_host(pairs + (is_scaled ? 2 : 0), pairs));
}

// Its warps take as long for any cell, and for any part of a tile.
double CostModel::fused(const Problem& problem, const Device& device) const {
  const WorkCosts& own = costs.fused[int(problem.pass)][problem.dtype == Dtype::kFloat64];
  const int vectors = is_forward(problem) ? 4 : problem.cell.gates;  // of each unit
  const double weights = vectors * units(problem) * double(problem.padded_hidden);
  const auto rows = double(round_up(problem.batch, kTile));
  const double step =
      own.fixed + work(own, weights, rows * weights, rows * units(problem)) * slowdown(device);
  return staging(problem) + 2 * kSmallKernel +
         double(problem.steps) * std::max(step, on_host(1, 0));
}

double CostModel::single(const Problem& problem, const Device& device) const {
  constexpr int kSpan = 256;  // columns at a time
  const WorkCosts& own = costs.single[problem.dtype == Dtype::kFloat64];
  const auto columns =
      double(round_up(problem.features, kSpan) + round_up(problem.padded_hidden, kSpan));
  const double weights = columns * units(problem) * problem.cell.gates;
  const auto rows = double(round_up(problem.batch, kTile));
  return own.fixed +
         work(own, weights, rows * weights, rows * units(problem) * columns / kSpan) *
             slowdown(device) +
         kShareOfHost * on_host(1, 0);
}

double CostModel::direct(const Problem& problem) const {
  const Dtype dtype = problem.direct_weights.value_or(problem.dtype);
  const WorkCosts& own = costs.direct[int(problem.pass)][arithmetic_of(dtype, problem.allows_tf32)];
  const double input = input_weights(problem), recurrent = recurrent_weights(problem);
  const auto steps = double(problem.steps), frames = double(problem.frames);
  const int gradients = is_forward(problem) ? 0 : 1;  // of the weights
  const double kernels = steps + gradients,
               products = problem.directions * (steps + 1 + 2 * gradients);
  return (kernels + products) * own.fixed +
         work(own, input + steps * recurrent + gradients * (input + recurrent),
              frames * (1 + gradients) * (input + recurrent), frames * cells_of_row(problem)) +
         kShareOfHost * on_host(kernels, products);
}

double CostModel::grouped(const Problem& problem, const Device& device) const {
  constexpr int kTileSide = 32;
  const GroupedCosts& own =
      costs.grouped[int(problem.pass)][problem.direct_weights == Dtype::kFloat32];
  const double input = input_weights(problem), recurrent = recurrent_weights(problem),
               steps = double(problem.steps);
  const int gradients = is_forward(problem) ? 0 : 1;  // of the weights
  const int64_t hidden = problem.padded_hidden, gates = problem.cell.gates * hidden;
  const double launches = 2 * steps + gradients * (problem.directions - 1);
  const double depth =
      is_forward(problem)
          ? double(std::max(problem.features, hidden) + (problem.steps - 1) * hidden)
          : double(problem.directions * std::max(gates, problem.frames) +
                   (problem.steps - 1) * gates);
  const double terms =
      double(round_up(problem.frames, kTileSide)) * (input + gradients * (input + recurrent)) +
      steps * double(round_up(problem.batch, kTileSide)) * recurrent;
  return launches * own.work.fixed + depth * own.depth * 1e-3 +
         kShareOfHost * on_host(launches, 0) +
         work(own.work, input + steps * recurrent + gradients * (input + recurrent), terms,
              double(problem.frames) * cells_of_row(problem)) *
             slowdown(device);
}

double CostModel::scaling(const Problem& problem) const {
  const ScalingCosts& own = costs.scaling;
  const double cost =
      own.sums * units(problem) * problem.cell.sums() + own.features * double(problem.features);
  const double gain =
      own.input_gain * input_weights(problem) + own.recurrent_gain * recurrent_weights(problem);
  return own.fixed + double(problem.frames) * (cost * 1e-6 - gain * 1e-9);
}

double CostModel::around_teams(const Problem& problem, Exchange exchange) const {
  const double plain = staging(problem) + (exchange == Exchange::kSolo ? 0 : kSmallKernel);
  if (problem.projection == 0) return plain;
  // Folding the projection takes about a dozen launches.
  const double rows = double(problem.cell.gates * problem.padded_hidden +
                             problem.frames * (is_forward(problem) ? 1 : 6));
  const double weights = units(problem) * double(problem.projection);
  return plain + 12 * kSmallKernel +
         work(costs.steps[0][arithmetic_of(problem)], weights, rows * weights, 0);
}

double CostModel::wave(const Problem& problem, const Plan& plan, int teams, int stacked) const {
  constexpr double kMailThatStaysInL2 = 24e6;
  const PersistentKernel& kernel = *plan.kernel;
  if (kernel.exchange == Exchange::kSolo) return solo_wave(problem, kernel, stacked);
  const TurnCosts& own = costs.turns[has_few_gates(problem)][int(kernel.exchange)]
                                    [int(problem.pass)][arithmetic_of(problem, kernel)];
  const double weights = kernel.units * kernel.max_hidden / 4096.0;
  const double mail = double(teams) * plan.tiles * kernel.tile_mail_bytes;
  // Backward, thin tiles gain nothing once their blocks share a multiprocessor.
  const double sending = !is_forward(problem) && stacked > 1 ? 1 : plan.members / double(kTile);
  const double turn = (own.fixed + own.cells * kernel.units / 16 + own.weights * weights +
                       own.packets * plan.blocks * kernel.units / 256 * sending +
                       own.overflow * kernel.shared_weights / 32) *
                      std::clamp(mail / kMailThatStaysInL2, 1.0, 2.0);

  // A second tile hides most of the exchange, and a third the rest.
  const double alone = turn + own.exchange, serial = plan.tiles * turn;
  const double latency =
      plan.tiles == 1 ? alone : std::sqrt(std::hypot(alone * alone, serial * serial));
  const double step = latency + (stacked - 1) * plan.tiles * std::max(turn - own.idle, 0.0);
  const LoadingCosts& loading = costs.loading[problem.dtype == Dtype::kFloat32];
  return loading.fixed + loading.weights * weights + loading.tiles * plan.tiles +
         double(problem.steps) * step;
}

double CostModel::throughput(const Problem& problem, const Plan& plan,
                             const throughput::Geometry& geometry,
                             const throughput::Layout& layout) const {
  const ThroughputCosts& own =
      costs.throughput[has_few_gates(problem)][int(problem.pass)][problem.dtype == Dtype::kFloat32];
  const double fragments = layout.fragments / 32.0, tile = plan.members / 32.0;
  const double turn = own.fixed + own.cells * geometry.octets() * tile + own.products * fragments +
                      own.packets * (plan.blocks - 1) * geometry.units() / 256 * tile;
  const double step = plan.tiles * turn + (plan.tiles == 1 && plan.blocks > 1 ? own.exchange : 0);
  return waves(problem, plan, own.around, fragments, step);
}

double CostModel::streamed(const Problem& problem, const Plan& plan,
                           const throughput::Geometry& geometry, const throughput::Layout& layout,
                           const throughput::StreamedLayout& at) const {
  const StreamedCosts& own =
      costs.streamed[has_few_gates(problem)][problem.dtype == Dtype::kFloat32];
  const double fragments = layout.fragments / 32.0, tile = plan.members / 32.0;
  const double resident =
      at.resident_strides * throughput::kChunksOfStride * geometry.gate_tiles() / 32.0;
  const int rounds = ceil_div(at.bands, at.warps);
  const double bands = rounds * round_up(at.warps, 4) / 16.0;
  const double step = own.fixed + rounds * own.latency * (fragments - resident) +
                      bands * (own.cells * geometry.octets() * tile +
                               (own.products * tile + own.reading) * fragments +
                               own.streaming * (fragments - resident));
  return waves(problem, plan, own.around, bands * resident, step);
}

double CostModel::waves(const Problem& problem, const Plan& plan, const WaveCosts& own,
                        double fragments, double step) const {
  const bool reads_sums = is_forward(problem) && !plan.fuses_input;
  const int teams = plan.groups * problem.directions;
  const double traffic =
      own.memory * 1e-6 * double(problem.frames) * cells_of_row(problem) * (reads_sums ? 1.5 : 1);
  // The longest sequences start first, and the others fill the chip as those end.
  const double length = double(problem.frames) / double(problem.batch);
  const auto wave = [&](int count) {
    const double steps =
        std::hypot(std::pow(length * step, 2), std::pow(traffic * count / teams, 2));
    return own.loading + own.weights * fragments + std::sqrt(steps);
  };
  Problem staged = problem;
  if (plan.fuses_input) staged.frames = 0;
  const int full = teams / plan.teams_of_launch, rest = teams % plan.teams_of_launch;
  return staging(staged) + own.arranging * recurrent_weights(problem) * 1e-6 +
         std::max(full * wave(plan.teams_of_launch) + (rest > 0 ? wave(rest) : 0),
                  double(problem.steps) * step);
}

double CostModel::solo_wave(const Problem& problem, const PersistentKernel& kernel,
                            int stacked) const {
  const SoloCosts& own =
      costs.solo[has_few_gates(problem)][int(problem.pass)][arithmetic_of(problem, kernel)];
  constexpr int kThreadsOfSchedulers = 4 * 32;
  const double chunks = kernel.units / 32.0;
  const int warps = ceil_div(stacked * kernel.threads, kThreadsOfSchedulers);
  const double step = own.fixed + warps * (own.warp + own.products * chunks);
  return own.loading + own.weights * chunks * chunks + double(problem.steps) * step;
}

}  // namespace seqfuse::cuda::recurrent
