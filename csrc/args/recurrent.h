// One recurrent layer, both directions, as the CPU and CUDA backends receive it:
//
//   _recurrent_layer(str cell, Tensor input, Tensor? h_0, Tensor? c_0, Tensor[] weights,
//       Tensor? lengths, Tensor? batch_sizes, Tensor? resets, bool has_bias, bool bidirectional,
//       bool reverse, ScalarType dtype, ScalarType state_dtype, int[] ragged, bool packs_output,
//       bool save) -> (output, h_n, c_n, activations, states)
//   _recurrent_layer_backward(Tensor? grad_output, Tensor? grad_h_n, Tensor? grad_c_n,
//       Tensor activations, Tensor states, <the arguments above, but for save>, bool[3] needs,
//       bool allow_tf32) -> (grad_input, grad_h_0, grad_c_0, Tensor[] grad_weights)
//   _recurrent_layer_last_backward: the same, but it may overwrite `activations`
//
// `dtype` is the type of the computation and of `output`, and `state_dtype` that in which the
// carried state leaves: c_n, or h_n if the cell has no c. Under autocast the input, the state and
// the weights keep their own types: the backend converts them as it reads, and each gradient has
// the type of its tensor. Every tensor may have any strides.
//
// `ragged` is empty, or with `lengths` on the host, the padded number of steps and the lengths'
// sum. No padding is then saved, and the input and the output may each be packed, longest sequence
// first.
//
// On a GPU, `weights` may go on with those of further layers, which then run as a pipeline. The
// states have a row for each layer. Such a stack has one direction, forward, and no lengths, resets
// or projections.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <optional>
#include <string_view>
#include <vector>

#include "core/cells/traits.h"
#include "core/integer.h"

namespace seqfuse::args {

// The hidden size of what is saved for the backward pass is padded to a multiple of this.
inline constexpr int64_t kHiddenMultiple = 16;

// One direction's parameters, or their gradients. Those that the layer lacks are undefined.
struct RecurrentWeights {
  at::Tensor input;        // [gates * hidden, features]
  at::Tensor hidden;       // [gates * hidden, outputs]
  at::Tensor input_bias;   // [gates * hidden]
  at::Tensor hidden_bias;  // [gates * hidden]
  at::Tensor projection;   // [outputs, hidden]; only where the cell has a c
};

// Checked arguments. Optional tensors that were not given are undefined.
struct RecurrentLayer {
  CellTraits cell;
  at::Tensor input;        // [steps, batch, features], or packed [frames, features]
  at::Tensor h_0;          // [directions, batch, outputs]
  at::Tensor c_0;          // [directions, batch, hidden]; given with h_0 if the cell has a c
  at::Tensor lengths;      // [batch] int64, contiguous; values checked if it is on the CPU
  at::Tensor batch_sizes;  // [steps] int64, contiguous, on the CPU, values checked
  at::Tensor resets;       // [steps, batch] bool, on the input's device
  std::array<RecurrentWeights, 2> weights;
  std::vector<RecurrentWeights> upper_weights;  // of a stack's further layers
  at::ScalarType dtype, state_dtype;
  int64_t steps, batch, frames;  // frames is steps * batch if padding is saved
  int64_t features, hidden, outputs, directions;
  bool reverse, is_ragged, packs_output;

  int64_t layers() const { return 1 + std::ssize(upper_weights); }
  bool has_packed_input() const { return input.dim() == 2; }
  bool has_state() const { return h_0.defined(); }
  bool has_bias() const { return weights[0].input_bias.defined(); }
  bool has_projection() const { return weights[0].projection.defined(); }
  bool runs_in_reverse(int64_t direction) const { return reverse || direction == 1; }
  int64_t padded_hidden() const { return round_up(hidden, kHiddenMultiple); }
  at::ScalarType h_n_dtype() const { return cell.has_own_state ? dtype : state_dtype; }

  // These two may be symbolic. A PackedSequence's batch without a state is read from `batch_sizes`.
  c10::SymInt sym_batch() const;
  c10::SymInt sym_hidden() const { return weights[0].hidden.sym_size(0) / cell.gates; }
};

// Every check that reads no value, so sizes may be symbolic. Of the layer's sizes only `directions`
// and those in `ragged` are set.
RecurrentLayer check_recurrent_shapes(
    std::string_view cell, const at::Tensor& input, const std::optional<at::Tensor>& h_0,
    const std::optional<at::Tensor>& c_0, at::TensorList weights,
    const std::optional<at::Tensor>& lengths, const std::optional<at::Tensor>& batch_sizes,
    const std::optional<at::Tensor>& resets, bool has_bias, bool bidirectional, bool reverse,
    at::ScalarType dtype, at::ScalarType state_dtype, at::IntArrayRef ragged, bool packs_output);

// The other checks. Sets the other sizes.
void check_recurrent_values(RecurrentLayer& layer);

// Of one layer.
void check_weight_count(const CellTraits& cell, int64_t count, bool has_bias, int64_t directions);

void check_direction(const CellTraits& cell, bool bidirectional, bool reverse);

// Whether PyTorch's own recurrent layers would now multiply float32 in TF32 on a GPU.
bool recurrence_allows_tf32();

// While one lives, that answer is for PyTorch's cells on this thread: they follow the switch for
// matrix products, not cuDNN's.
class CellPrecisionGuard {
 public:
  CellPrecisionGuard();
  ~CellPrecisionGuard();
  CellPrecisionGuard(const CellPrecisionGuard&) = delete;
  CellPrecisionGuard& operator=(const CellPrecisionGuard&) = delete;
};

}  // namespace seqfuse::args
