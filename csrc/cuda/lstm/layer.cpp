#include "cuda/lstm/layer.h"

#include <algorithm>

#include "core/integer.h"
#include "cuda/lstm/staging.h"
#include "cuda/lstm/strategies.h"

namespace seqfuse::cuda::lstm {
namespace {

constexpr int kAlignment = 16;  // bytes: cuBLAS's fast kernels need it of every row

int64_t padded_features(const Layer& layer) {
  return round_up(std::max<int64_t>(layer.input.columns, 1), 8);
}

// Pairs parameters, or their gradients, with work matrices that stack both directions.
class WeightCopies {
 public:
  WeightCopies(const std::array<Parameters, 2>& parameters, int directions)
      : parameters_(parameters), directions_(directions) {}

  void add(Matrix Parameters::*which, const Matrix& staged) {
    for (int direction = 0; staged.data != nullptr && direction < directions_; ++direction) {
      copies_.push_back({parameters_.at(direction).*which, staged.row_band(direction, directions_),
                         /*has_gates=*/which != &Parameters::projection});
    }
  }

  std::span<const WeightCopy> all() const { return copies_; }

 private:
  const std::array<Parameters, 2>& parameters_;
  int directions_;
  std::vector<WeightCopy> copies_;
};

struct StagedWeights {
  Matrix input, hidden, projection;

  WeightCopies paired_with(const std::array<Parameters, 2>& parameters, int directions) const {
    WeightCopies copies(parameters, directions);
    copies.add(&Parameters::input, input);
    copies.add(&Parameters::hidden, hidden);
    copies.add(&Parameters::projection, projection);
    return copies;
  }
};

Matrix allocate_projection(const Context& context, const Layer& layer, Dtype dtype) {
  const Recurrence& pass = layer.recurrence;
  if (layer.parameters[0].projection.data == nullptr) return {};
  return context.matrix(dtype, pass.directions * pass.padded_outputs, pass.padded_hidden);
}

// Also gives `pass` its recurrent weights.
StagedWeights allocate_weights(const Context& context, const Layer& layer, Recurrence& pass,
                               bool with_input) {
  pass.weight = context.matrix(pass.dtype, pass.gates.columns, pass.padded_outputs);
  pass.projection = allocate_projection(context, layer, pass.dtype);
  return {with_input ? context.matrix(pass.dtype, pass.gates.columns, padded_features(layer))
                     : Matrix{},
          pass.weight, pass.projection};
}

// The frames themselves if they can stand for a work matrix, and otherwise an absent one.
Matrix as_rows(const Layer& layer, const Array3& frames) {
  const Batch batch = layer.recurrence.frames();
  const bool is_dense = frames.column_stride == 1 &&
                        (batch.size == 1 || frames.sequence_stride == frames.columns) &&
                        (batch.steps == 1 || frames.outer_stride == batch.size * frames.columns);
  if (!is_dense || batch.offsets != nullptr || frames.columns != padded_features(layer) ||
      reinterpret_cast<uintptr_t>(frames.data) % kAlignment != 0) {
    return {};
  }
  return {frames.data, frames.dtype, layer.recurrence.gates.rows, frames.columns, frames.columns};
}

Matrix input_rows(const Context& context, const Layer& layer) {
  const Recurrence& pass = layer.recurrence;
  Matrix rows = as_rows(layer, layer.input);
  // Padding may hold NaN, so it is always replaced.
  if (rows.data == nullptr || rows.dtype != pass.dtype ||
      layer.recurrence.frames().lengths != nullptr) {
    rows = context.matrix(pass.dtype, pass.gates.rows, padded_features(layer));
    gather_frames(layer.recurrence.frames(), layer.input, rows, context.stream);
  }
  return rows;
}

void compute_input_gradient(const Context& context, const Layer& layer, const Backward& pass,
                            const Matrix& weight, const Array3& grad_input) {
  const Matrix direct = as_rows(layer, grad_input);
  if (direct.data != nullptr &&
      (direct.dtype == pass.dtype || direct.dtype == accumulator_of(pass.dtype))) {
    return context.multiply(direct, pass.grad_gates, weight);
  }
  const Matrix rows = context.matrix(pass.dtype, pass.gates.rows, weight.columns);
  context.multiply(rows, pass.grad_gates, weight);
  scatter_frames(layer.recurrence.frames(), rows, grad_input, context.stream);
}

// A tall matrix is summed in bands first, so that the whole GPU reads it.
void sum_rows(const Context& context, const Matrix& matrix, const Matrix& total) {
  constexpr int64_t kBandRows = 256, kMostBands = 256;
  const int64_t bands = std::min(matrix.rows / kBandRows, kMostBands);
  if (bands <= 1) return sum_bands(matrix, total, context.stream);
  const Matrix sums = context.matrix(total.dtype, bands, matrix.columns);
  sum_bands(matrix, sums, context.stream);
  sum_bands(sums, total, context.stream);
}

void compute_weight_gradients(const Context& context, const Layer& layer, const Backward& pass,
                              Dtype dtype, const Matrix& grad_bias, const Gradients& gradients) {
  const StagedWeights staged{context.matrix(dtype, pass.gates.columns, padded_features(layer)),
                             context.matrix(dtype, pass.gates.columns, pass.padded_outputs),
                             pass.grad_projection};
  context.multiply(staged.input, pass.grad_gates.transposed(), input_rows(context, layer));
  context.sum_outer_products(pass, staged.hidden, pass.grad_gates, pass.hidden_before);
  WeightCopies copies = staged.paired_with(gradients.parameters, pass.directions);
  copies.add(&Parameters::input_bias, grad_bias.transposed());
  copies.add(&Parameters::hidden_bias, grad_bias.transposed());
  unstage_weights(copies.all(), context.stream);
}

// The pass's own type if all the weights have it, which spares bytes and rounds only once.
Dtype staged_gradient_type(const Layer& layer) {
  const Dtype dtype = layer.recurrence.dtype;
  for (int direction = 0; direction < layer.recurrence.directions; ++direction) {
    const Parameters& own = layer.parameters.at(direction);
    for (const Matrix* weight : {&own.input, &own.hidden, &own.projection}) {
      if (weight->data != nullptr && weight->dtype != dtype) return accumulator_of(dtype);
    }
  }
  return dtype;
}

}  // namespace

void run_forward(const Context& context, const Plan& plan, const Layer& layer, const Matrix& output,
                 const State& final) {
  Forward pass{layer.recurrence, /*biases=*/{}, output, final};
  const StagedWeights weights = allocate_weights(context, layer, pass, /*with_input=*/true);
  WeightCopies copies = weights.paired_with(layer.parameters, pass.directions);
  if (layer.parameters[0].input_bias.data != nullptr) {
    pass.biases = context.matrix(accumulator_of(pass.dtype), 2 * pass.gates.columns, 1);
    copies.add(&Parameters::input_bias, pass.biases.row_band(0, 2));
    copies.add(&Parameters::hidden_bias, pass.biases.row_band(1, 2));
  }
  stage_weights(copies.all(), context.stream);

  if (pass.gates.data == nullptr) {
    pass.gates = context.matrix(pass.dtype, pass.gates.rows, pass.gates.columns);
  }
  context.scoped([&] {
    context.multiply(pass.gates, input_rows(context, layer), weights.input.transposed());
  });
  clear_padding_frames(pass.batch, output, context.stream);
  run_steps(context, plan, pass);
}

void run_backward(const Context& context, const Plan& plan, const Layer& layer,
                  const Matrix& grad_output, const State& grad_final, const Gradients& gradients) {
  const bool trains_input = gradients.input.data != nullptr;
  const bool trains_weights = gradients.parameters[0].hidden.data != nullptr;
  Backward pass{layer.recurrence, grad_output, grad_final, gradients.initial, {}, {}, {}};
  const Dtype gradient_type = staged_gradient_type(layer);
  Matrix grad_bias;
  // The gradient of a projection reads the gates once more, after the steps.
  const bool in_place =
      gradients.may_replace_gates && layer.parameters[0].projection.data == nullptr;
  pass.grad_gates = in_place ? pass.gates : context.rows_like(pass, 4 * pass.padded_hidden);
  if (trains_weights) {
    pass.hidden_before = context.rows_like(pass, pass.padded_outputs);
    pass.grad_projection = allocate_projection(context, layer, gradient_type);
    if (layer.parameters[0].input_bias.data != nullptr) {
      grad_bias = context.matrix(accumulator_of(pass.dtype), 1, pass.gates.columns);
    }
  }
  clear_padding_rows(pass.batch, pass.grad_gates, context.stream);
  clear_padding_rows(pass.batch, pass.hidden_before, context.stream);

  context.scoped([&] {
    const StagedWeights weights = allocate_weights(context, layer, pass, trains_input);
    stage_weights(weights.paired_with(layer.parameters, pass.directions).all(), context.stream);
    context.scoped([&] {
      const Matrix bias_rows = run_steps(context, plan, pass);
      if (grad_bias.data != nullptr) sum_rows(context, bias_rows, grad_bias);
    });
    if (trains_input) compute_input_gradient(context, layer, pass, weights.input, gradients.input);
  });
  if (trains_weights)
    compute_weight_gradients(context, layer, pass, gradient_type, grad_bias, gradients);
}

}  // namespace seqfuse::cuda::lstm
