#include "autograd/recurrent_composite.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>

#include "args/common.h"
#include "core/cells/cells.h"

namespace seqfuse::autograd {
namespace {

struct TensorMath {
  static at::Tensor sigmoid(const at::Tensor& x) { return x.sigmoid(); }
  static at::Tensor tanh(const at::Tensor& x) { return x.tanh(); }
  static at::Tensor relu(const at::Tensor& x) { return x.relu(); }
  static at::Tensor clamp(const at::Tensor& x, double limit) { return x.clamp(-limit, limit); }
};

// Masks select and never multiply, so that no NaN passes one.
struct PaddedFrames {
  at::Tensor input;  // [steps, batch, features] of the accumulator's type, 0 past a length
  at::Tensor valid;  // [steps, batch, 1] bool, or undefined if all are
  at::Tensor cuts;   // [steps, batch, 1] bool, false past a length, or undefined
  at::Tensor rows;   // [frames]: where each packed frame lies in [steps * batch]
};

PaddedFrames pad(const args::RecurrentLayer& layer) {
  const at::Device device = layer.input.device();
  const at::TensorOptions indices = at::TensorOptions(device).dtype(at::kLong);
  PaddedFrames frames;
  frames.input = layer.input.to(args::accumulator_type(layer.dtype));
  if (layer.batch_sizes.defined() || layer.is_ragged) {
    const int64_t batch = layer.sym_batch().expect_int();
    const int64_t steps = layer.is_ragged ? layer.steps : layer.batch_sizes.size(0);
    at::Tensor order = at::arange(batch, at::kLong);
    const at::Tensor times = at::arange(steps, at::kLong).unsqueeze(1);
    const at::Tensor valid =
        layer.is_ragged ? times < layer.lengths : order < layer.batch_sizes.unsqueeze(1);
    if (layer.is_ragged) order = layer.lengths.argsort(/*stable=*/true, 0, /*descending=*/true);
    frames.rows = (times * batch + order).masked_select(valid.index_select(1, order)).to(device);
    frames.valid = valid.unsqueeze(2).to(device);
    frames.input = !layer.has_packed_input()
                       ? at::where(frames.valid, frames.input, 0)
                       : frames.input.new_zeros({steps * batch, layer.input.size(1)})
                             .index_copy(0, frames.rows, frames.input)
                             .unflatten(0, {steps, batch});
  } else if (layer.lengths.defined()) {
    // Looking each length up checks its range, on any device and under vmap.
    const at::Tensor counts = at::arange(layer.input.sym_size(0) + 1, indices);
    const at::Tensor lengths = counts.index_select(0, layer.lengths.to(indices));
    frames.valid = (counts.slice(0, 0, -1).unsqueeze(1) < lengths).unsqueeze(2);
    frames.input = at::where(frames.valid, frames.input, 0);
  }
  if (layer.resets.defined()) {
    frames.cuts = layer.resets.to(device).unsqueeze(2);
    if (frames.valid.defined()) frames.cuts = frames.cuts.logical_and(frames.valid);
  }
  return frames;
}

// The next state and output, from both halves of each gate's sum.
std::pair<at::Tensor, at::Tensor> run_cell(const CellTraits& cell, const at::Tensor& of_input,
                                           const at::Tensor& of_hidden, const at::Tensor& state) {
  const auto inputs = of_input.chunk(cell.gates, 1), hiddens = of_hidden.chunk(cell.gates, 1);
  return with_cell(cell.kind, [&]<class Cell>() {
    Sums<Cell, at::Tensor> sums;
    for (int gate = 0; gate < cell.gates; ++gate) {
      sums[gate] = inputs[gate];
      at::Tensor& sum = sums[cell.recurrent_sum(gate)];
      sum = sum.defined() ? sum + hiddens[gate] : hiddens[gate];
    }
    const auto step = cell_forward<Cell, TensorMath>(sums, state);
    return std::pair(step.state, step.output);
  });
}

std::array<at::Tensor, 3> run_direction(const args::RecurrentLayer& layer,
                                        const PaddedFrames& frames, int64_t direction,
                                        int64_t depth) {
  const auto widen = [&](const at::Tensor& tensor) {
    return tensor.defined() ? tensor.to(frames.input.scalar_type()) : tensor;
  };
  const args::RecurrentWeights& weights =
      depth == 0 ? layer.weights[direction] : layer.upper_weights[depth - 1];
  const at::Tensor recurrent = widen(weights.hidden), bias = widen(weights.hidden_bias);
  const at::Tensor projection = widen(weights.projection);
  const std::vector<at::Tensor> sums =
      at::linear(frames.input, widen(weights.input), widen(weights.input_bias)).unbind();
  const auto initial = [&](const at::Tensor& given, const c10::SymInt& width) {
    return given.defined() ? widen(given[direction + depth])
                           : frames.input.new_zeros_symint({frames.input.sym_size(1), width});
  };
  at::Tensor h = initial(layer.h_0, recurrent.sym_size(1));
  at::Tensor c = layer.cell.has_own_state ? initial(layer.c_0, layer.sym_hidden()) : h;

  const int64_t steps = std::ssize(sums);
  const bool in_reverse = layer.runs_in_reverse(direction);
  std::vector<at::Tensor> outputs(steps);
  for (int64_t done = 0; done < steps; ++done) {
    const int64_t step = in_reverse ? steps - 1 - done : done;
    const int64_t cut = in_reverse ? step + 1 : step;
    if (frames.cuts.defined() && cut < steps) {
      h = at::where(frames.cuts[cut], 0, h);
      c = at::where(frames.cuts[cut], 0, c);
    }
    const auto if_valid = [&](const at::Tensor& then, const auto& otherwise) {
      return frames.valid.defined() ? at::where(frames.valid[step], then, otherwise) : then;
    };
    auto [next_c, next_h] = run_cell(layer.cell, sums[step],
                                     at::linear(if_valid(h, 0), recurrent, bias), if_valid(c, 0));
    if (projection.defined()) next_h = at::linear(next_h, projection);
    outputs[step] = if_valid(next_h, 0);
    h = if_valid(next_h, h);
    c = if_valid(next_c, c);
  }
  return {steps > 0 ? at::stack(outputs) : h.unsqueeze(0).slice(0, 0, 0), h, c};
}

}  // namespace

std::array<at::Tensor, 3> composite_recurrent_layer(const args::RecurrentLayer& layer) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  PaddedFrames frames = pad(layer);
  at::Tensor output;
  std::vector<at::Tensor> h_n, c_n;
  for (int64_t depth = 0; depth < layer.layers(); ++depth) {
    if (depth > 0) frames.input = output.to(frames.input.scalar_type());
    std::vector<at::Tensor> outputs;
    for (int64_t direction = 0; direction < layer.directions; ++direction) {
      const auto [own, h, c] = run_direction(layer, frames, direction, depth);
      outputs.push_back(own);
      h_n.push_back(h);
      c_n.push_back(c);
    }
    output = at::cat(outputs, 2).to(layer.dtype);
  }
  if (layer.packs_output) output = output.flatten(0, 1).index_select(0, frames.rows);
  return {output, at::stack(h_n).to(layer.h_n_dtype()),
          layer.cell.has_own_state ? at::stack(c_n).to(layer.state_dtype)
                                   : at::empty({0}, output.options().dtype(layer.state_dtype))};
}

}  // namespace seqfuse::autograd
