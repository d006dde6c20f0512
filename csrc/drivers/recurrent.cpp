#include "drivers/recurrent.h"

#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>

#include "args/common.h"
#include "drivers/tensor_data.h"

namespace seqfuse::drivers {
namespace {

using args::RecurrentLayer;
using args::RecurrentWeights;

struct OutputShapes {
  c10::SymDimVector output, h_n, c_n, activations, states;
};

OutputShapes output_shapes(const RecurrentLayer& layer, bool save) {
  const at::Tensor& input = layer.input;
  const c10::SymInt batch = layer.sym_batch(), directions = layer.directions;
  const c10::SymInt hidden = layer.sym_hidden();
  const c10::SymInt outputs = layer.weights[0].hidden.sym_size(1);
  const c10::SymInt steps = layer.is_ragged ? layer.steps : input.sym_size(0);
  const c10::SymInt frames =
      layer.is_ragged ? layer.frames : steps * (layer.has_packed_input() ? 1 : batch);
  const c10::SymInt saved_frames = save ? frames * layer.layers() : 0;
  const c10::SymInt inner_rows =
      save && layer.layers() > 1
          ? ceil_div((frames + batch) * (layer.layers() - 1), layer.cell.sums())
          : 0;
  const c10::SymInt rows = directions * layer.layers();
  const c10::SymInt saved_width = directions * ((hidden + args::kHiddenMultiple - 1) /
                                                args::kHiddenMultiple * args::kHiddenMultiple);
  auto output = layer.packs_output ? c10::SymDimVector{frames} : c10::SymDimVector{steps, batch};
  output.push_back(directions * outputs);
  return {output,
          {rows, batch, outputs},
          layer.cell.has_own_state ? c10::SymDimVector{rows, batch, hidden} : c10::SymDimVector{0},
          {saved_frames + inner_rows, saved_width * layer.cell.sums()},
          {saved_frames, layer.cell.reads_state ? saved_width : 0}};
}

// An h is saved as it was multiplied.
at::ScalarType saved_state_type(const RecurrentLayer& layer) {
  return layer.cell.has_own_state ? args::accumulator_type(layer.dtype) : layer.dtype;
}

at::Tensor allocate_like(const at::Tensor& tensor) {
  return tensor.defined() ? at::empty_symint(tensor.sym_sizes(), tensor.options()) : at::Tensor();
}

// With no frame to read, the state and its gradient pass straight through.
void pass_through(const at::Tensor& from, const at::Tensor& to) {
  if (!to.defined()) return;
  from.defined() ? to.copy_(from) : to.zero_();
}

void check_upstream(const RecurrentLayer& layer, RecurrentUpstream& upstream) {
  const OutputShapes shapes = output_shapes(layer, /*save=*/true);
  if (!layer.cell.has_own_state) upstream.grad_c_n = at::Tensor();
  const auto check_gradient = [&](const char* name, at::Tensor& gradient, c10::SymIntArrayRef shape,
                                  at::ScalarType type) {
    if (!gradient.defined()) return;
    args::check_floating(layer.cell.module, name, gradient);
    args::check_device(layer.cell.module, name, gradient, layer.input.device());
    args::check_shape(layer.cell.module, name, gradient, shape);
    if (gradient.scalar_type() != type) gradient = gradient.to(type);
  };
  const auto check_saved = [&](const char* name, at::Tensor& saved, c10::SymIntArrayRef shape,
                               at::ScalarType type) {
    args::check_dtype(layer.cell.module, name, saved, type);
    args::check_device(layer.cell.module, name, saved, layer.input.device());
    args::check_shape(layer.cell.module, name, saved, shape);
  };
  check_gradient("grad_output", upstream.grad_output, shapes.output, layer.dtype);
  check_gradient("grad_h_n", upstream.grad_h_n, shapes.h_n, layer.h_n_dtype());
  check_gradient("grad_c_n", upstream.grad_c_n, shapes.c_n, layer.state_dtype);
  check_saved("activations", upstream.activations, shapes.activations, layer.dtype);
  check_saved("states", upstream.states, shapes.states, saved_state_type(layer));
}

}  // namespace

RecurrentResult run_recurrent_forward(RecurrentForward backend, RecurrentLayer layer, bool save) {
  const c10::DeviceGuard guard(layer.input.device());
  if (backend != nullptr) args::check_recurrent_values(layer);
  const OutputShapes shapes = output_shapes(layer, save);
  const auto allocate = [&](c10::SymIntArrayRef shape, at::ScalarType type) {
    return at::empty_symint(shape, layer.input.options().dtype(type));
  };
  const RecurrentOutputs outputs{
      allocate(shapes.output, layer.dtype), allocate(shapes.h_n, layer.h_n_dtype()),
      allocate(shapes.c_n, layer.state_dtype), allocate(shapes.activations, layer.dtype),
      allocate(shapes.states, saved_state_type(layer))};
  if (backend != nullptr && layer.frames > 0) {
    backend(layer, outputs);
  } else if (backend != nullptr) {
    pass_through(layer.h_0, outputs.h_n);
    pass_through(layer.c_0, outputs.c_n);
  }
  return {outputs.output, outputs.h_n, outputs.c_n, outputs.activations, outputs.states};
}

RecurrentBackwardResult run_recurrent_backward(RecurrentBackward backend, RecurrentLayer layer,
                                               RecurrentUpstream upstream, RecurrentNeeds needs) {
  const c10::DeviceGuard guard(layer.input.device());
  if (backend != nullptr) args::check_recurrent_values(layer);
  check_upstream(layer, upstream);
  const auto [needs_input, needs_state, needs_weights] = needs;
  RecurrentGradients gradients;
  std::vector<at::Tensor> grad_weights;
  if (needs_input) gradients.input = allocate_like(layer.input);
  if (needs_state) {
    gradients.h_0 = allocate_like(layer.h_0);
    gradients.c_0 = allocate_like(layer.c_0);
  }
  const auto allocate_weights = [&](const RecurrentWeights& given, RecurrentWeights& result) {
    for (const auto weight :
         {&RecurrentWeights::input, &RecurrentWeights::hidden, &RecurrentWeights::input_bias,
          &RecurrentWeights::hidden_bias, &RecurrentWeights::projection}) {
      if (needs_weights) result.*weight = allocate_like(given.*weight);
      if ((result.*weight).defined()) grad_weights.push_back(result.*weight);
    }
  };
  for (int64_t direction = 0; direction < layer.directions; ++direction)
    allocate_weights(layer.weights[direction], gradients.weights[direction]);
  for (const RecurrentWeights& given : layer.upper_weights)
    allocate_weights(given, gradients.upper_weights.emplace_back());
  if (backend != nullptr && layer.frames > 0) {
    upstream.activations = dense_and_aligned(upstream.activations);
    upstream.states = dense_and_aligned(upstream.states);
    backend(layer, upstream, gradients);
  } else if (backend != nullptr) {
    pass_through(upstream.grad_h_n, gradients.h_0);
    pass_through(upstream.grad_c_n, gradients.c_0);
    for (const at::Tensor& gradient : grad_weights) gradient.zero_();
  }
  return {gradients.input, gradients.h_0, gradients.c_0, std::move(grad_weights)};
}

}  // namespace seqfuse::drivers
