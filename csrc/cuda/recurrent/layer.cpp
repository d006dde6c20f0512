#include "cuda/recurrent/layer.h"

#include "cuda/recurrent/direct/direct.h"
#include "cuda/recurrent/input_rows.h"
#include "cuda/recurrent/layer_parts.h"
#include "cuda/recurrent/strategies.h"
#include "cuda/recurrent/throughput/strategy.h"

namespace seqfuse::cuda::recurrent {
namespace {

// TF32 products take up to twice as long unless both operands are contiguous along the sum. Staging
// by columns is slower, which many frames make up for.
Matrix allocate_for_input_gradient(const Context& context, const Plan& plan, const Layer& layer) {
  constexpr int kFramesOfFeature = 8;
  Matrix weight = allocate_input_weight(context, layer);
  if (weight.dtype == Dtype::kFloat32 && context.allows_tf32 && !plan.scales_gradients &&
      layer.recurrence.gates.rows >= kFramesOfFeature * weight.columns) {
    weight.row_stride = 1;
    weight.column_stride = weight.rows;
  }
  return weight;
}

// Where the product for the input's gradient goes: there, or to rows that `results` then copies.
Matrix place_input_gradient(const Context& context, const Layer& layer, const Array3& grad_input,
                            Matrix spare, Copies& results) {
  const Recurrence& pass = layer.recurrence;
  const Matrix direct = as_rows(layer, grad_input);
  if (direct.data != nullptr &&
      (direct.dtype == pass.dtype || direct.dtype == accumulator_of(pass.dtype))) {
    return direct;
  }
  if (spare.data == nullptr)
    spare = context.matrix(pass.dtype, pass.gates.rows, padded_features(layer));
  results.add_frames(layer.input_frames(), grad_input, spare, Way::kToCaller);
  return spare;
}

}  // namespace

Matrix allocate_input_weight(const Context& context, const Layer& layer) {
  const Recurrence& pass = layer.recurrence;
  return context.matrix(pass.dtype, pass.directions * pass.gate_columns(), padded_features(layer));
}

void stage_weights(const Context& context, const Plan& plan, const Layer& layer,
                   const Matrix& input, Recurrence& pass, Copies& copies) {
  const Parameters* parameters = layer.parameters.data();
  copies.add_weights(parameters, &Parameters::input, input, Way::kToStaged);
  if (plan.strategy == Strategy::kThroughput) return;
  pass.weight =
      context.matrix(pass.dtype, pass.directions * pass.gate_columns(), pass.padded_outputs);
  if (parameters->projection.data != nullptr) {
    pass.projection =
        context.matrix(pass.dtype, pass.directions * pass.padded_outputs, pass.padded_hidden);
  }
  copies.add_weights(parameters, &Parameters::hidden, pass.weight, Way::kToStaged);
  copies.add_weights(parameters, &Parameters::projection, pass.projection, Way::kToStaged);
}

void stage_biases(const Context& context, const Layer& layer, Forward& pass, Copies& copies) {
  const Parameters* parameters = layer.parameters.data();
  if (parameters->input_bias.data == nullptr) return;
  pass.biases =
      context.matrix(accumulator_of(pass.dtype), 2 * pass.gate_columns() * pass.directions, 1);
  copies.add_weights(parameters, &Parameters::input_bias, pass.biases.row_band(0, 2),
                     Way::kToStaged);
  copies.add_weights(parameters, &Parameters::hidden_bias, pass.biases.row_band(1, 2),
                     Way::kToStaged);
}

void finish_backward(const Context& context, const Plan& plan, const Layer& layer,
                     const Backward& pass, const std::optional<WeightGradients>& of_weights,
                     const Matrix& input_weight, const Array3& grad_input,
                     const Parameters* grad_parameters) {
  Copies results(pass);
  const GateGradients grad_gates(context, pass, plan.scales_gradients);
  if (of_weights) of_weights->compute(grad_gates, grad_parameters, results);
  if (grad_input.data != nullptr) {
    const Matrix spare = of_weights ? of_weights->spare_rows() : Matrix{};
    grad_gates.multiply(place_input_gradient(context, layer, grad_input, spare, results),
                        input_weight);
  }
  results.launch(context.stream);
}

void run_forward(const Context& context, const Plan& plan, const Layer& layer, const Matrix& output,
                 const State& final) {
  Forward pass{layer.recurrence, /*biases=*/{}, output, final};
  if (plan.strategy == Strategy::kSingle) return run_single_step(layer, pass, context.stream);
  if (plan.strategy == Strategy::kDirect) return run_direct(context, plan, layer, pass);
  const auto run_throughput = [&](const Matrix& input) {
    if (!throughput::run(context, plan, layer, pass, input))
      run_forward(context, Plan(), layer, output, final);
  };
  Copies copies(pass);
  copies.clear_padding_frames(output);
  if (plan.fuses_input) {
    const Matrix input = stage_input(context, layer, copies);
    copies.launch(context.stream);
    return run_throughput(input);
  }
  const Matrix input_weight = allocate_input_weight(context, layer);
  stage_weights(context, plan, layer, input_weight, pass, copies);
  if (plan.strategy != Strategy::kThroughput) stage_biases(context, layer, pass, copies);
  if (pass.gates.data == nullptr) {
    pass.gates = context.matrix(pass.dtype, pass.gates.rows, pass.gates.columns);
  }
  context.scoped([&] {
    const Matrix input = stage_input(context, layer, copies);
    copies.launch(context.stream);
    context.multiply(pass.gates.column_range(0, input_weight.rows), input,
                     input_weight.transposed());
  });
  if (plan.strategy == Strategy::kThroughput) return run_throughput({});
  run_steps(context, plan, pass);
}

void run_backward(const Context& context, const Plan& plan, const Layer& layer,
                  const Matrix& grad_output, const State& grad_final, const Gradients& gradients) {
  const bool trains_input = gradients.input.data != nullptr;
  Backward pass{layer.recurrence, grad_output, grad_final, gradients.initial, {}, {}, {}};
  if (plan.strategy == Strategy::kDirect) return run_direct(context, plan, layer, pass, gradients);
  Copies copies(pass);
  pass.grad_gates = gradients.may_overwrite_gates
                        ? pass.gates
                        : context.rows_like(pass, pass.cell.sums() * pass.padded_hidden);
  copies.clear_padding_rows(pass.grad_gates);
  std::optional<WeightGradients> of_weights;
  if (gradients.parameters[0].hidden.data != nullptr)
    of_weights.emplace(context, layer, pass, copies);
  const Matrix input_weight =
      trains_input ? allocate_for_input_gradient(context, plan, layer) : Matrix{};

  std::optional<Matrix> bias_rows;
  context.scoped([&] {
    stage_weights(context, plan, layer, input_weight, pass, copies);
    copies.launch(context.stream);
    bias_rows = plan.strategy == Strategy::kThroughput ? throughput::run(context, plan, layer, pass)
                                                       : run_steps(context, plan, pass);
    if (of_weights && bias_rows) of_weights->sum_biases(*bias_rows);
  });
  if (!bias_rows) return run_backward(context, Plan(), layer, grad_output, grad_final, gradients);

  finish_backward(context, plan, layer, pass, of_weights, input_weight, gradients.input,
                  gradients.parameters.data());
}

}  // namespace seqfuse::cuda::recurrent
