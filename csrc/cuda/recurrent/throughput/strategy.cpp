#include "cuda/recurrent/throughput/strategy.h"

#include "cuda/recurrent/clusters.h"
#include "cuda/recurrent/staging.h"
#include "cuda/recurrent/strategies.h"
#include "cuda/recurrent/throughput/kernels.h"

namespace seqfuse::cuda::recurrent::throughput {
namespace {

Geometry geometry_of(const Plan& plan, const Recurrence& pass) {
  return {pass.cell, size_of(pass.dtype), plan.members};
}

Teams prepare_teams(const Context& context, const Plan& plan, const Layer& layer, Pass pass) {
  const Recurrence& recurrence = layer.recurrence;
  const Geometry geometry = geometry_of(plan, recurrence);
  const Layout layout =
      geometry.layout(pass, int(recurrence.padded_hidden),
                      plan.fuses_input ? int(layer.input.columns) : 0, plan.tiles, plan.stages);
  const int64_t blocks = int64_t(recurrence.directions) * plan.blocks;
  const Teams teams{plan.members,
                    plan.blocks,
                    plan.groups,
                    plan.tiles,
                    layout,
                    context.array<uint4>(blocks * layout.fragments * kThreads),
                    context.array<float>(blocks * geometry.units() * recurrence.cell.sums()),
                    plan.is_streamed};
  arrange_weights(recurrence, pass, layer.parameters, teams, context.stream);
  return teams;
}

// A matrix with a band of `units` units for each direction.
FieldRows bands_of(const Matrix& matrix, int64_t units) {
  const int64_t size = size_of(matrix.dtype);
  return {static_cast<std::byte*>(matrix.data), matrix.row_stride * size, units * size, int(units)};
}

// The caller's output, or its gradient.
FieldRows output_rows(const Recurrence& pass, const Matrix& frames) {
  FieldRows rows = bands_of(frames, pass.outputs);
  rows.is_by_slot = pass.batch.offsets == nullptr || pass.batch.packed;
  return rows;
}

bool is_aligned(const FieldRows& rows) {
  constexpr int kAlignment = 16;
  return rows.direction_bytes % kAlignment == 0 && rows.row_bytes % kAlignment == 0 &&
         reinterpret_cast<uintptr_t>(rows.data) % kAlignment == 0;
}

void copy_output(const Context& context, const Recurrence& pass, const Matrix& callers,
                 const Matrix& staged, Way way) {
  const Batch frames = pass.output_frames();
  Copies copies(pass);
  for (int direction = 0; direction < pass.directions; ++direction) {
    copies.add_frames(frames,
                      callers.column_band(direction, pass.directions).as_frames(frames.size),
                      staged.column_band(direction, pass.directions), way);
  }
  copies.launch(context.stream);
}

TensorLayout layout_of(const Recurrence& pass, const FieldRows& rows, int64_t width,
                       int directions) {
  const bool is_padded = pass.batch.offsets == nullptr;
  const int64_t slots = is_padded ? pass.batch.size : std::max<int64_t>(pass.gates.rows, 1);
  return {rows.data,
          {width, directions, slots, is_padded ? pass.batch.steps : 1},
          {rows.direction_bytes, rows.row_bytes, slots * rows.row_bytes}};
}

// For boxes of `units` units.
Frames map_frames(const Recurrence& pass, const Geometry& geometry, int units, const Matrix& sums,
                  const Matrix& states, const FieldRows& output) {
  Frames frames{};
  const RunStarts first = pass.run_starts(0), second = pass.run_starts(1);
  for (int run = 0; run < kState; ++run) {
    frames.rows[run] = bands_of(sums.column_range(first.columns[run], 0), pass.padded_hidden);
    frames.rows[run].direction_bytes = (second.columns[run] - first.columns[run]) * geometry.size;
  }
  frames.rows[kState] = bands_of(states, pass.padded_hidden);
  frames.rows[kOutput] = output;
  for (int field = 0; field < kFields; ++field) {
    const FieldRows& rows = frames.rows[field];
    const int bytes = geometry.unit_bytes(field);
    if (bytes == 0 || rows.data == nullptr || !rows.is_by_slot) continue;
    frames.maps[field] = map_tensor(
        layout_of(pass, rows, int64_t(rows.units) * bytes, pass.directions),
        {uint32_t(std::min(units * bytes, kBoxWidth)), 1, uint32_t(geometry.members), 1});
  }
  return frames;
}

// The output's gradient as a work matrix, unless a map can read it where it is.
FieldRows mappable_gradient(const Context& context, const Backward& pass) {
  const FieldRows given = output_rows(pass, pass.grad_output);
  if (given.data == nullptr || (is_aligned(given) && given.is_by_slot)) return given;
  const Matrix staged = context.rows_like(pass, pass.padded_hidden);
  copy_output(context, pass, pass.grad_output, staged, Way::kToStaged);
  return bands_of(staged, pass.padded_hidden);
}

// Sorted sequences start longest first, in both directions.
Launch teams_of(const Context& context, const Plan& plan, const Recurrence& pass) {
  return {dim3(plan.blocks, pass.directions, plan.groups), kBlockThreads, size_t(plan.shared_bytes),
          context.stream};
}

void run_streamed(const Context& context, const Plan& plan, const Layer& layer, const Forward& pass,
                  const Matrix& input) {
  const Teams teams = prepare_teams(context, plan, layer, Pass::kForward);
  StreamedArguments arguments{
      pass, input, teams,
      geometry_of(plan, pass)
          .streamed_layout(teams.layout, int(pass.padded_hidden), plan.shared_bytes)};
  const void* kernel = streamed_kernel(pass.cell.kind, pass.dtype, plan.members);
  allow_all_shared_memory(kernel);
  void* pointer = &arguments;
  check(cudaLaunchKernel(kernel, dim3(pass.directions, plan.groups),
                         dim3(arguments.layout.warps * kWarpSize), &pointer, plan.shared_bytes,
                         context.stream));
}

}  // namespace

bool run(const Context& context, const Plan& plan, const Layer& layer, const Forward& pass,
         const Matrix& input) {
  if (plan.is_streamed) {
    run_streamed(context, plan, layer, pass, input);
    return true;
  }
  const Geometry geometry = geometry_of(plan, pass);
  // Unaligned stores would hold up every turn, for longer than a copy takes.
  FieldRows output = output_rows(pass, pass.output);
  const Matrix staged = is_aligned(output) ? Matrix{} : context.rows_like(pass, pass.padded_hidden);
  if (staged.data != nullptr) output = bands_of(staged, pass.padded_hidden);
  ForwardArguments arguments{
      map_frames(pass, geometry, geometry.group_units(), pass.gates, pass.states, output),
      {},
      pass,
      prepare_teams(context, plan, layer, Pass::kForward)};
  if (input.data != nullptr) {
    const bool is_float = pass.dtype == Dtype::kFloat32;
    const int element = is_float ? geometry.size : 1;  // of the map
    arguments.input = map_tensor(
        layout_of(pass, bands_of(input, input.columns), input.columns * geometry.size / element, 1),
        {uint32_t(kBoxWidth / element), 1, uint32_t(plan.members), 1}, is_float);
  }
  if (!launch_clusters(forward_kernel(pass.cell.kind, pass.dtype, plan.members),
                       teams_of(context, plan, pass), &arguments)) {
    return false;
  }
  if (staged.data != nullptr) copy_output(context, pass, pass.output, staged, Way::kToCaller);
  return true;
}

std::optional<Matrix> run(const Context& context, const Plan& plan, const Layer& layer,
                          const Backward& pass) {
  const Geometry geometry = geometry_of(plan, pass);
  BackwardArguments arguments{map_frames(pass, geometry, geometry.units(), pass.gates, pass.states,
                                         mappable_gradient(context, pass)),
                              map_frames(pass, geometry, geometry.units(), pass.grad_gates, {},
                                         bands_of(pass.hidden_before, pass.padded_outputs)),
                              pass, prepare_teams(context, plan, layer, Pass::kBackward),
                              context.matrix(Dtype::kFloat32, plan.groups, pass.gates.columns)};
  if (!launch_clusters(backward_kernel(pass.cell.kind, pass.dtype, plan.members),
                       teams_of(context, plan, pass), &arguments)) {
    return {};
  }
  add_initial_hidden(context, pass);
  return arguments.bias_sums;
}

}  // namespace seqfuse::cuda::recurrent::throughput
