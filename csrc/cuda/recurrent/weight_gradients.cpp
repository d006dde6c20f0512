#include "cuda/recurrent/weight_gradients.h"

#include <algorithm>
#include <limits>

#include "cuda/recurrent/input_rows.h"

namespace seqfuse::cuda::recurrent {
namespace {

// The pass's own type if all the weights have it, which spares bytes.
Dtype staged_type(const Layer& layer) {
  const Dtype dtype = layer.recurrence.dtype;
  for (int direction = 0; direction < layer.recurrence.directions; ++direction) {
    const Parameters& own = layer.parameters.at(direction);
    for (const Matrix* weight : {&own.input, &own.hidden, &own.projection}) {
      if (weight->data != nullptr && weight->dtype != dtype) return accumulator_of(dtype);
    }
  }
  return dtype;
}

// On tensor cores, a narrow product takes the time of its launch and of reading the gates'
// gradients. One then serves all the weights, though it also pairs each direction with the other.
bool joins_operands(const Context& context, const Layer& layer) {
  constexpr int64_t kWidestState = 256, kNegligibleBytes = 8 << 20;
  const Recurrence& pass = layer.recurrence;
  const int64_t state = pass.directions * pass.padded_outputs, features = padded_features(layer);
  const bool has_tensor_cores =
      size_of(pass.dtype) == 2 || (pass.dtype == Dtype::kFloat32 && context.allows_tf32);
  const bool adds_large_copy = !needs_staged_input(layer) && 2 * features > state &&
                               pass.gates.rows * features * size_of(pass.dtype) > kNegligibleBytes;
  return has_tensor_cores && state <= kWidestState && !adds_large_copy &&
         pass.gates.rows * (features + state) <= std::numeric_limits<uint32_t>::max();  // see Turn
}

}  // namespace

WeightGradients::WeightGradients(const Context& context, const Layer& layer, Backward& pass,
                                 Copies& copies)
    : context_(context), layer_(layer), pass_(pass) {
  const int64_t state = pass.directions * pass.padded_outputs, features = padded_features(layer);
  if (pass.hidden_before.data == nullptr && joins_operands(context, layer)) {
    joined_ = context.matrix(pass.dtype, pass.gates.rows, features + state);
    input_ = joined_.column_range(0, features);
    pass.hidden_before = joined_.column_range(features, state);
    copies.add_frames(layer.input_frames(), layer.input, input_, Way::kToStaged);
  } else {
    input_ = stage_input(context, layer, copies);
    if (pass.hidden_before.data == nullptr)
      pass.hidden_before = context.rows_like(pass, pass.padded_outputs);
  }
  copies.clear_padding_rows(pass.hidden_before);
  if (layer.parameters[0].projection.data != nullptr) {
    pass.grad_projection = context.matrix(staged_type(layer), state, pass.padded_hidden);
  }
  if (layer.parameters[0].input_bias.data != nullptr) {
    biases_ = context.matrix(accumulator_of(pass.dtype), 1, pass.gates.columns);
  }
}

// A tall matrix is summed in bands first, so that the whole GPU reads it.
void WeightGradients::sum_biases(const Matrix& rows) const {
  constexpr int64_t kBandRows = 256, kMostBands = 256;
  if (biases_.data == nullptr) return;
  const int64_t bands = std::min(rows.rows / kBandRows, kMostBands);
  const Matrix sums = bands > 1 ? context_.matrix(biases_.dtype, bands, rows.columns) : rows;
  if (bands > 1) sum_bands(std::array{ColumnSums{rows, sums}}, context_.stream);
  sum_bands(std::array{ColumnSums{sums, biases_}}, context_.stream);
}

void WeightGradients::compute(const GateGradients& grad_gates, const Parameters* gradients,
                              Copies& results) const {
  const int directions = pass_.directions;
  const int64_t outputs = pass_.padded_outputs, features = input_.columns;
  const int64_t all = directions * pass_.gate_columns();
  const int64_t whole = pass_.cell.whole_gates() * pass_.padded_hidden,
                split = pass_.gate_columns() - whole;
  const bool is_joined = joined_.data != nullptr;
  const auto allocate = [&](int64_t rows, int64_t columns) {
    // A sum may take two products (see context.cpp). A short one may well be subnormal in float16,
    // where rounding it twice shows.
    constexpr int64_t kSmall = 1 << 19, kShort = 1 << 12;
    const bool is_wider =
        pass_.dtype == Dtype::kFloat16 && rows * columns <= kSmall && pass_.gates.rows <= kShort;
    const Dtype dtype = is_wider ? Dtype::kFloat32 : staged_type(layer_);
    return rows == 0 ? Matrix{} : context_.matrix(dtype, rows, columns);
  };
  const Matrix of_input = allocate(all, is_joined ? joined_.columns : features);
  const Matrix of_whole = allocate(is_joined ? 0 : directions * whole, outputs);
  const Matrix of_split = allocate(directions * split, outputs);
  const auto multiply_split = [&](const Scaled& hidden) {
    if (split > 0) grad_gates.sum_outer_products(of_split, all, of_split.rows, hidden, directions);
  };
  context_.scoped([&] {
    const Scaled rows = grad_gates.operand(is_joined ? joined_ : input_);
    grad_gates.sum_outer_products(of_input, 0, all, rows, 1);
    if (is_joined) multiply_split(rows.column_range(features, directions * outputs));
  });
  context_.scoped([&] {
    if (is_joined) return;
    const Scaled hidden = grad_gates.operand(pass_.hidden_before);
    grad_gates.sum_outer_products(of_whole, 0, all, hidden, directions);
    multiply_split(hidden);
  });

  const Matrix biases = biases_.transposed();
  for (int direction = 0; direction < directions; ++direction) {
    const Matrix own =
        is_joined ? of_input.column_range(features + direction * outputs, outputs) : of_whole;
    results.add_gates(gradients[direction].hidden,
                      own.row_band(direction, directions).row_range(0, whole),
                      of_split.row_band(direction, directions), Way::kToCaller);
    if (biases.data == nullptr) continue;
    const RunStarts starts = pass_.run_starts(direction);
    results.add_gates(gradients[direction].hidden_bias, biases.row_range(starts.columns[0], whole),
                      biases.row_range(starts.columns[2], split), Way::kToCaller);
  }
  results.add_weights(gradients, &Parameters::input, of_input.column_range(0, features),
                      Way::kToCaller);
  results.add_weights(gradients, &Parameters::input_bias, biases.row_range(0, all), Way::kToCaller);
  results.add_weights(gradients, &Parameters::projection, pass_.grad_projection, Way::kToCaller);
}

}  // namespace seqfuse::cuda::recurrent
