#include "args/recurrent.h"

#include <ATen/Context.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <c10/util/env.h>

#include <algorithm>
#include <numeric>

#include "args/common.h"
#include "core/cells/cells.h"

namespace seqfuse::args {
namespace {

thread_local int cell_precision_guards = 0;

const CellTraits& find_cell(std::string_view name) {
  const auto* found = std::ranges::find(kCells, name, &CellTraits::name);
  TORCH_CHECK_VALUE(found != std::end(kCells), "seqfuse: there is no cell called ", name);
  return *found;
}

void check_rank(const RecurrentLayer& layer, const char* name, const at::Tensor& tensor,
                int64_t needed) {
  TORCH_CHECK(tensor.dim() == needed, layer.cell.module, ": ", name, " has shape ",
              tensor.sym_sizes(), ", but needs ", needed, " dimensions");
}

// Backends convert among the three narrow types as they read, but not to or from float64.
void check_operand(const RecurrentLayer& layer, const char* name, const at::Tensor& tensor,
                   c10::SymIntArrayRef shape) {
  check_floating(layer.cell.module, name, tensor);
  if (tensor.scalar_type() == at::kDouble || layer.dtype == at::kDouble) {
    check_dtype(layer.cell.module, name, tensor, layer.dtype);
  }
  check_device(layer.cell.module, name, tensor, layer.input.device());
  check_shape(layer.cell.module, name, tensor, shape);
}

// From the stock modules' order: for each direction weight_ih, weight_hh, [bias_ih, bias_hh],
// [weight_hr].
void group_weights(RecurrentLayer& layer, at::TensorList weights, bool has_bias) {
  const int64_t each = has_bias ? 4 : 2, count = std::ssize(weights);
  const bool is_stack = layer.directions == 1 && count > each && count % each == 0;
  if (!is_stack) check_weight_count(layer.cell, count, has_bias, layer.directions);
  const auto* next = weights.begin();
  const auto take = [&](RecurrentWeights& group) {
    group.input = *next++;
    group.hidden = *next++;
    if (has_bias) {
      group.input_bias = *next++;
      group.hidden_bias = *next++;
    }
    if (!is_stack && count > layer.directions * each) group.projection = *next++;
  };
  for (int64_t direction = 0; direction < layer.directions; ++direction)
    take(layer.weights[direction]);
  while (next != weights.end()) take(layer.upper_weights.emplace_back());
}

void check_weights(const RecurrentLayer& layer) {
  const RecurrentWeights& first = layer.weights[0];
  check_rank(layer, "weight_ih", first.input, 2);
  check_rank(layer, "weight_hh", first.hidden, 2);
  const c10::SymInt features = first.input.sym_size(1);
  const c10::SymInt hidden = layer.sym_hidden();
  const c10::SymInt outputs = layer.has_projection() ? first.hidden.sym_size(1) : hidden;
  const c10::SymInt rows = hidden * layer.cell.gates;
  TORCH_CHECK(features > 0 && hidden > 0 && outputs > 0, layer.cell.module,
              ": weight_ih has shape ", first.input.sym_sizes(), " and weight_hh ",
              first.hidden.sym_sizes(),
              ", but the input, hidden and projection sizes need to be positive");
  const auto check = [&](const RecurrentWeights& weights, const c10::SymInt& inputs) {
    check_operand(layer, "weight_ih", weights.input, {rows, inputs});
    check_operand(layer, "weight_hh", weights.hidden, {rows, outputs});
    if (layer.has_bias()) {
      check_operand(layer, "bias_ih", weights.input_bias, {rows});
      check_operand(layer, "bias_hh", weights.hidden_bias, {rows});
    }
    if (layer.has_projection()) {
      check_operand(layer, "weight_hr", weights.projection, {outputs, hidden});
    }
  };
  for (int64_t direction = 0; direction < layer.directions; ++direction)
    check(layer.weights[direction], features);
  for (const RecurrentWeights& weights : layer.upper_weights) check(weights, hidden);
}

void check_sequences(const RecurrentLayer& layer) {
  const at::Tensor& input = layer.input;
  const bool is_packed_sequence = layer.batch_sizes.defined();
  check_rank(layer, "input", input,
             is_packed_sequence || (layer.is_ragged && input.dim() == 2) ? 2 : 3);
  TORCH_CHECK(layer.is_ragged ? layer.lengths.defined() && layer.lengths.is_cpu()
                              : layer.packs_output == is_packed_sequence,
              layer.cell.module,
              ": packed frames need batch_sizes, or `ragged` and lengths on the CPU");
  const c10::SymInt features = layer.weights[0].input.sym_size(1);
  TORCH_CHECK(input.sym_size(-1) == features, layer.cell.module, ": input has ", input.sym_size(-1),
              " features, but needs input_size = ", features);
  check_operand(layer, "input", input, input.sym_sizes());
  TORCH_CHECK(layer.layers() == 1 || (!input.is_cpu() && input.dim() == 3 && !layer.reverse &&
                                      !layer.lengths.defined() && !layer.resets.defined()),
              layer.cell.module, ": only plain sequences on a GPU take several layers at once");
  if (is_packed_sequence) {
    TORCH_CHECK(!layer.lengths.defined() && !layer.resets.defined(), layer.cell.module,
                ": lengths and resets need a padded input, but the input is a PackedSequence");
    check_rank(layer, "batch_sizes", layer.batch_sizes, 1);
    check_integral(layer.cell.module, "batch_sizes", layer.batch_sizes);
  }
  if (layer.lengths.defined()) {
    check_integral(layer.cell.module, "lengths", layer.lengths);
    check_device_or_cpu(layer.cell.module, "lengths", layer.lengths, input.device());
    check_shape(layer.cell.module, "lengths", layer.lengths, {layer.sym_batch()});
  }
  if (layer.is_ragged) {
    check_shape(layer.cell.module, "input", input,
                layer.has_packed_input()
                    ? c10::SymDimVector{layer.frames, features}
                    : c10::SymDimVector{layer.steps, input.sym_size(1), features});
  }
  if (layer.resets.defined()) {
    check_dtype(layer.cell.module, "resets", layer.resets, at::kBool);
    check_device_or_cpu(layer.cell.module, "resets", layer.resets, input.device());
    check_shape(layer.cell.module, "resets", layer.resets,
                {layer.is_ragged ? layer.steps : input.sym_size(0), layer.sym_batch()});
  }
}

void check_state(const RecurrentLayer& layer) {
  TORCH_CHECK(layer.c_0.defined() == (layer.has_state() && layer.cell.has_own_state),
              layer.cell.module,
              layer.cell.has_own_state ? ": hx has only one of h_0 and c_0, but needs both"
                                       : ": hx has a c_0, but needs h_0 alone");
  if (!layer.has_state()) return;
  check_rank(layer, "h_0", layer.h_0, 3);
  const at::Tensor& recurrent = layer.weights[0].hidden;
  const c10::SymInt batch = layer.sym_batch(), rows = layer.directions * layer.layers();
  check_operand(layer, "h_0", layer.h_0, {rows, batch, recurrent.sym_size(1)});
  if (!layer.cell.has_own_state) return;
  check_operand(layer, "c_0", layer.c_0, {rows, batch, layer.sym_hidden()});
}

void check_length_values(const RecurrentLayer& layer) {
  const auto* lengths = layer.lengths.const_data_ptr<int64_t>();
  for (int64_t sample = 0; sample < layer.batch; ++sample) {
    TORCH_CHECK(lengths[sample] >= 0 && lengths[sample] <= layer.steps, layer.cell.module,
                ": lengths is ", lengths[sample], " for sample ", sample,
                ", but needs to be in [0, ", layer.steps, "]");
  }
  const int64_t frames = std::reduce(lengths, lengths + layer.batch);
  TORCH_CHECK(!layer.is_ragged || (frames == layer.frames && frames > 0), layer.cell.module,
              ": lengths sum to ", frames, ", but need to sum to the ", layer.frames,
              " frames of `ragged`, and not to 0");
}

void check_batch_size_values(const RecurrentLayer& layer) {
  const auto* sizes = layer.batch_sizes.const_data_ptr<int64_t>();
  TORCH_CHECK(layer.steps == 0 || sizes[0] == layer.batch, layer.cell.module, ": hx holds ",
              layer.batch, " sequences, but needs the PackedSequence's ", sizes[0]);
  int64_t frames_left = layer.frames;
  for (int64_t step = 0; step < layer.steps; ++step) {
    const int64_t most = std::min(step == 0 ? layer.batch : sizes[step - 1], frames_left);
    TORCH_CHECK(sizes[step] >= 1 && sizes[step] <= most, layer.cell.module, ": batch_sizes is ",
                sizes[step], " at step ", step, ", but needs to be in [1, ", most, "]");
    frames_left -= sizes[step];
  }
  TORCH_CHECK(frames_left == 0, layer.cell.module, ": batch_sizes sums to ",
              layer.frames - frames_left, ", but needs to sum to the input's ", layer.frames,
              " frames");
}

at::Tensor contiguous_int64(const at::Tensor& tensor) {
  return (tensor.scalar_type() == at::kLong ? tensor : tensor.to(at::kLong)).contiguous();
}

}  // namespace

void check_weight_count(const CellTraits& cell, int64_t count, bool has_bias, int64_t directions) {
  const int64_t plain = directions * (has_bias ? 4 : 2);
  TORCH_CHECK(count == plain || (cell.has_own_state && count == plain + directions), cell.module,
              ": a layer has ", count, " weights, but needs ", plain,
              cell.has_own_state ? c10::str(", or ", plain + directions, " with projections") : "");
}

void check_direction(const CellTraits& cell, bool bidirectional, bool reverse) {
  TORCH_CHECK(!(reverse && bidirectional), cell.module,
              ": reverse=True needs one direction, but bidirectional=True");
}

bool recurrence_allows_tf32() {
  static const bool is_overridden = c10::utils::get_env("NVIDIA_TF32_OVERRIDE") == "0";
  const at::Context& torch = at::globalContext();
  const bool is_cudnn = torch.userEnabledCuDNN() && cell_precision_guards == 0;
  const auto op = is_cudnn ? at::Float32Op::RNN : at::Float32Op::MATMUL;
  return !is_overridden &&
         torch.float32Precision(at::Float32Backend::CUDA, op) == at::Float32Precision::TF32;
}

CellPrecisionGuard::CellPrecisionGuard() { ++cell_precision_guards; }
CellPrecisionGuard::~CellPrecisionGuard() { --cell_precision_guards; }

c10::SymInt RecurrentLayer::sym_batch() const {
  if (!has_packed_input()) return input.sym_size(1);
  if (is_ragged) return lengths.sym_numel();
  if (has_state()) return h_0.sym_size(1);
  check_device(cell.module, "batch_sizes", batch_sizes, at::kCPU);
  const at::Tensor& sizes = batch_sizes;
  if (sizes.numel() == 0) return 0;
  // Indexing costs several microseconds, and a pass asks more than once.
  const bool is_plain = sizes.scalar_type() == at::kLong && !at::isTensorSubclassLike(sizes);
  return std::max<int64_t>(is_plain ? *sizes.const_data_ptr<int64_t>() : sizes[0].item().toLong(),
                           0);
}

RecurrentLayer check_recurrent_shapes(
    std::string_view cell, const at::Tensor& input, const std::optional<at::Tensor>& h_0,
    const std::optional<at::Tensor>& c_0, at::TensorList weights,
    const std::optional<at::Tensor>& lengths, const std::optional<at::Tensor>& batch_sizes,
    const std::optional<at::Tensor>& resets, bool has_bias, bool bidirectional, bool reverse,
    at::ScalarType dtype, at::ScalarType state_dtype, at::IntArrayRef ragged, bool packs_output) {
  RecurrentLayer layer{};
  layer.cell = find_cell(cell);
  const char* op = layer.cell.module;
  check_floating(op, "input", input);
  TORCH_CHECK_TYPE(is_supported(dtype), op, ": dtype is ", dtype,
                   ", but needs to be float16, bfloat16, float32 or float64");
  TORCH_CHECK_TYPE(state_dtype == dtype || state_dtype == accumulator_type(dtype), op,
                   ": state_dtype is ", state_dtype, ", but needs to be ", dtype, " or ",
                   accumulator_type(dtype));
  TORCH_CHECK(ragged.empty() || ragged.size() == 2, op, ": ragged is ", ragged,
              ", but needs to be empty, or the steps and the frames");
  check_direction(layer.cell, bidirectional, reverse);
  for (const at::Tensor& weight : weights) {
    TORCH_CHECK(weight.defined(), op, ": a weight is undefined, but needs to be a tensor");
  }
  layer.input = input;
  layer.h_0 = h_0.value_or(at::Tensor());
  layer.c_0 = c_0.value_or(at::Tensor());
  layer.lengths = lengths.value_or(at::Tensor());
  layer.batch_sizes = batch_sizes.value_or(at::Tensor());
  layer.resets = resets.value_or(at::Tensor());
  layer.dtype = dtype;
  layer.state_dtype = state_dtype;
  layer.directions = bidirectional ? 2 : 1;
  layer.reverse = reverse;
  layer.is_ragged = !ragged.empty();
  layer.packs_output = packs_output;
  if (layer.is_ragged) std::tie(layer.steps, layer.frames) = std::pair(ragged[0], ragged[1]);
  group_weights(layer, weights, has_bias);
  check_weights(layer);
  check_sequences(layer);
  check_state(layer);
  return layer;
}

void check_recurrent_values(RecurrentLayer& layer) {
  const at::Tensor& input = layer.input;
  layer.features = input.size(-1);
  layer.hidden = layer.sym_hidden().expect_int();
  layer.outputs = layer.weights[0].hidden.size(1);
  layer.batch = layer.sym_batch().expect_int();
  if (layer.batch_sizes.defined()) {
    layer.steps = layer.batch_sizes.size(0);
    layer.frames = input.size(0);
    check_device(layer.cell.module, "batch_sizes", layer.batch_sizes, at::kCPU);
    layer.batch_sizes = contiguous_int64(layer.batch_sizes);
    check_batch_size_values(layer);
  } else if (!layer.is_ragged) {
    layer.steps = input.size(0);
    layer.frames = layer.steps * layer.batch;
  }
  if (layer.lengths.defined()) {
    layer.lengths = contiguous_int64(layer.lengths);
    if (layer.lengths.is_cpu()) check_length_values(layer);
  }
  if (layer.resets.defined() && layer.resets.device() != input.device()) {
    layer.resets = layer.resets.to(input.device());
  }
}

}  // namespace seqfuse::args
