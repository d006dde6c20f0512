// The public operators, one for each cell: they bring the input to one layout, then stack layers.
#include "ops/recurrent.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/dropout.h>
#include <seqfuse/gru.h>
#include <seqfuse/lstm.h>
#include <seqfuse/rnn.h>

#include <algorithm>
#include <numeric>

#include "args/recurrent_stack.h"
#include "core/cells/cells.h"
#include "ops/autocast.h"
#include "ops/dispatch.h"
#include "runtime/cuda_pipeline.h"

namespace seqfuse {
namespace {

using args::is_given;
using OptionalTensor = std::optional<at::Tensor>;
using ops::Precision;
using ops::StackResult;

// Autocast only names the type to compute in. Nothing is cast: backends convert as they read.
Precision choose_precision(const CellTraits& cell, const at::Tensor& input,
                           const OptionalTensor& h_0, const OptionalTensor& c_0,
                           at::TensorList weights) {
  args::check_floating(cell.module, "input", input);
  const at::ScalarType type = input.scalar_type();
  if (type != at::kDouble && ops::is_autocast_on(input)) {
    const at::ScalarType narrow = at::autocast::get_autocast_dtype(input.device().type());
    return {narrow, cell.has_own_state ? at::kFloat : narrow};
  }
  return {type, args::check_stack_types(cell.module, input, h_0, c_0, weights)};
}

// How the caller's tensors differ from a layer's: time first, with a batch, in packing order.
class Layout {
 public:
  Layout(const char* op, const at::Tensor& input, bool is_packed, bool batch_first,
         OptionalTensor sorted_indices, OptionalTensor unsorted_indices)
      : op_(op),
        is_unbatched_(!is_packed && input.dim() == 2),
        is_transposed_(!is_packed && input.dim() == 3 && batch_first),
        sorted_indices_(std::move(sorted_indices)),
        unsorted_indices_(std::move(unsorted_indices)) {
    args::check_stack_layout(op, input, is_packed, sorted_indices_, unsorted_indices_);
  }

  at::Tensor frames_in(const at::Tensor& frames) const {
    if (is_unbatched_) return frames.unsqueeze(1);
    return is_transposed_ ? frames.transpose(0, 1) : frames;
  }

  at::Tensor frames_out(const at::Tensor& frames) const {
    return is_unbatched_ ? frames.squeeze(1) : frames_in(frames);
  }

  // In equal parts of `rows` rows.
  std::vector<at::Tensor> state_in(const char* name, const OptionalTensor& given, int64_t parts,
                                   int64_t rows) const {
    if (!is_given(given)) return std::vector<at::Tensor>(parts);
    args::check_stacked_state(op_, name, *given, is_unbatched_ ? 2 : 3, parts * rows);
    const at::Tensor state =
        is_unbatched_ ? given->unsqueeze(1) : reorder(*given, "sorted_indices", sorted_indices_);
    return parts == 1 ? std::vector{state} : state.split(rows);
  }

  at::Tensor state_out(at::TensorList parts) const {
    const at::Tensor state = parts.size() == 1 ? parts[0] : at::cat(parts);
    return is_unbatched_ ? state.squeeze(1) : reorder(state, "unsorted_indices", unsorted_indices_);
  }

 private:
  at::Tensor reorder(const at::Tensor& state, const char* name, const OptionalTensor& order) const {
    if (!is_given(order)) return state;
    args::check_shape(op_, name, *order, {state.sym_size(1)});
    return state.index_select(1, *order);
  }

  const char* op_;
  bool is_unbatched_, is_transposed_;
  OptionalTensor sorted_indices_, unsorted_indices_;
};

// The backward pass reads it again, and the caller may change it before that.
at::Tensor snapshot(const at::Tensor& tensor) {
  return at::GradMode::is_enabled() ? tensor.clone() : tensor;
}

// A layer's `ragged`: empty unless there is padding, and the lengths can be read here.
at::DimVector ragged_extent(const char* op, const at::Tensor& frames, const OptionalTensor& lengths,
                            at::TensorList weights) {
  if (!is_given(lengths) || !lengths->is_cpu() || frames.dim() != 3 ||
      at::areAnyTensorSubclassLike({frames, *lengths}) || at::areAnyTensorSubclassLike(weights)) {
    return {};
  }
  args::check_integral(op, "lengths", *lengths);
  const at::Tensor values = lengths->to(at::kLong).contiguous();
  const auto* first = reinterpret_cast<const uint64_t*>(values.const_data_ptr<int64_t>());
  const auto sum = static_cast<int64_t>(std::reduce(first, first + values.numel()));  // unchecked
  if (sum <= 0 || sum >= frames.size(0) * frames.size(1)) return {};
  return {frames.size(0), sum};
}

// Tracers get a layer at a time. So do frozen layers, which may need no backward pass. A dispatch
// mode alone changes nothing, since a checkpoint may be repeated outside it.
bool pipeline_pays(const CellTraits& cell, Precision precision, const at::Tensor& frames,
                   at::TensorList weights, int64_t layers, bool trains_state) {
  const auto is_subclass = [](const at::Tensor& tensor) {
    return !(tensor.key_set() & at::kTensorSubclassLike).empty();
  };
  if (!frames.is_cuda() || cuda_pipeline_pays() == nullptr || frames.dim() != 3 ||
      !weights[1].defined() || weights[1].dim() != 2 || is_subclass(frames) ||
      std::ranges::any_of(weights, is_subclass) ||
      c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer)) {
    return false;
  }
  const auto trains_alike = [&](const at::Tensor& weight) {
    return weight.requires_grad() == weights[0].requires_grad();
  };
  const bool trains = at::GradMode::is_enabled() &&
                      (trains_state || frames.requires_grad() || weights[0].requires_grad());
  return std::ranges::all_of(weights, trains_alike) &&
         cuda_pipeline_pays()({cell.kind, args::dtype_of(precision.output), frames.get_device(),
                               frames.size(0), frames.size(1), weights[1].size(1), layers, trains});
}

}  // namespace

StackResult ops::stack_layers(const CellTraits& cell, Precision precision, const at::Tensor& input,
                              const OptionalTensor& h_0, const OptionalTensor& c_0,
                              at::TensorList weights, bool has_bias, int64_t layers, double dropout,
                              bool training, bool bidirectional, bool batch_first, bool reverse,
                              const OptionalTensor& lengths, const OptionalTensor& resets,
                              const OptionalTensor& batch_sizes,
                              const OptionalTensor& sorted_indices,
                              const OptionalTensor& unsorted_indices) {
  args::check_stack(cell.module, weights, layers, dropout);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Layout layout(cell.module, input, is_given(batch_sizes), batch_first, sorted_indices,
                      unsorted_indices);

  OptionalTensor cuts, own_lengths;
  if (is_given(lengths)) {
    own_lengths = lengths->is_cuda() && input.is_cpu() ? lengths->cpu() : snapshot(*lengths);
  }
  if (is_given(resets)) {
    args::check_shape(cell.module, "resets", *resets, input.sym_sizes().slice(0, input.dim() - 1));
    cuts = snapshot(layout.frames_in(*resets));
  }
  const int64_t directions = bidirectional ? 2 : 1;
  args::check_weight_count(cell, std::ssize(weights) / layers, has_bias, directions);
  at::Tensor frames = layout.frames_in(input);
  const bool drops = training && dropout > 0;
  const bool is_plain = std::ssize(weights) == layers * (has_bias ? 4 : 2) && !reverse && !drops &&
                        !is_given(lengths) && !is_given(resets) && !is_given(batch_sizes);
  const bool trains_state = (h_0 && h_0->requires_grad()) || (c_0 && c_0->requires_grad());
  const bool is_pipelined = layers > 1 && is_plain &&
                            pipeline_pays(cell, precision, frames, weights, layers, trains_state);
  const int64_t calls = is_pipelined ? 1 : layers;
  const int64_t each = std::ssize(weights) / calls, rows = directions * layers / calls;
  std::vector<at::Tensor> h = layout.state_in("h_0", h_0, calls, rows);
  std::vector<at::Tensor> c = layout.state_in("c_0", c_0, calls, rows);
  const at::DimVector ragged = ragged_extent(cell.module, frames, own_lengths, weights);
  for (int64_t layer = 0; layer < calls; ++layer) {
    if (layer > 0 && drops) frames = at::dropout(frames, dropout, true);
    const bool packs_output = is_given(batch_sizes) || (!ragged.empty() && layer + 1 < layers);
    // Autograd turns `save` on if there will be a backward pass.
    std::tie(frames, h[layer], c[layer], std::ignore, std::ignore) = ops::recurrent_layer().call(
        cell.name, frames, if_defined(h[layer]), if_defined(c[layer]),
        weights.slice(layer * each, each), own_lengths, batch_sizes, cuts, has_bias, bidirectional,
        reverse, precision.output, precision.state, ragged, packs_output, /*save=*/false);
  }
  return {layout.frames_out(frames), layout.state_out(h),
          cell.has_own_state ? layout.state_out(c) : c[0]};
}

namespace {

// `run` is stack_layers for one cell.
template <CellKind kKind, class = decltype(ops::stack_layers)>
struct Stack;

template <CellKind kKind, class... Arguments>
struct Stack<kKind,
             StackResult(const CellTraits&, Precision, const at::Tensor&, const OptionalTensor&,
                         const OptionalTensor&, at::TensorList, Arguments...)> {
  static StackResult run(const at::Tensor& input, const OptionalTensor& h_0,
                         const OptionalTensor& c_0, at::TensorList weights,
                         Arguments... arguments) {
    const CellTraits& cell = traits_of(kKind);
    return ops::stack_layers(cell, choose_precision(cell, input, h_0, c_0, weights), input, h_0,
                             c_0, weights, arguments...);
  }
};

void define_layer(torch::Library& library) {
  const std::string layer =
      "str cell, Tensor input, Tensor? h_0, Tensor? c_0, Tensor[] weights, Tensor? lengths, "
      "Tensor? batch_sizes, Tensor? resets, bool has_bias, bool bidirectional, bool reverse, "
      "ScalarType dtype, ScalarType state_dtype, int[] ragged, bool packs_output";
  library.def(
      ("_recurrent_layer(" + layer + ", bool save) -> (Tensor, Tensor, Tensor, Tensor, Tensor)")
          .c_str());
  const auto define_backward = [&](const std::string& name, const std::string& activations) {
    library.def((name + "(Tensor? grad_output, Tensor? grad_h_n, Tensor? grad_c_n, " + activations +
                 ", Tensor states, " + layer +
                 ", bool[3] needs, bool allow_tf32) -> (Tensor, Tensor, Tensor, Tensor[])")
                    .c_str());
  };
  define_backward("_recurrent_layer_backward", "Tensor activations");
  define_backward("_recurrent_layer_last_backward", "Tensor(a!) activations");
}

template <class Cell>
void define_stack(torch::Library& library) {
  const std::string name = Cell::kTraits.name;
  library.def(
      (name +
       "(Tensor input, Tensor? h_0, Tensor? c_0, Tensor[] weights, bool has_bias, "
       "int num_layers, float dropout, bool training, bool bidirectional, bool batch_first, "
       "bool reverse=False, Tensor? lengths=None, Tensor? resets=None, Tensor? batch_sizes=None, "
       "Tensor? sorted_indices=None, Tensor? unsorted_indices=None) -> (Tensor, Tensor, Tensor)")
          .c_str(),
      {at::Tag::nondeterministic_seeded});
  // The stack is also entered ahead of autocast and of torch.func, which hide themselves from
  // whatever they pass an operator on to.
  for (const auto key :
       {c10::DispatchKey::CompositeImplicitAutograd, c10::DispatchKey::AutocastCPU,
        c10::DispatchKey::AutocastCUDA, c10::DispatchKey::FuncTorchDynamicLayerFrontMode}) {
    library.impl(name.c_str(), torch::dispatch(key, TORCH_FN(Stack<Cell::kTraits.kind>::run)));
  }
}

template <class Cell>
StackResult call_stack(const at::Tensor& input, at::TensorList weights, const OptionalTensor& h_0,
                       const OptionalTensor& c_0, const RecurrentFuncOptions& options) {
  static const auto op = ops::find_operator<decltype(Stack<Cell::kTraits.kind>::run)>(
      (std::string("seqfuse::") + Cell::kTraits.name).c_str());
  return op.call(input, h_0, c_0, weights, options.bias(), options.num_layers(), options.dropout(),
                 options.training(), options.bidirectional(), options.batch_first(),
                 options.reverse(), options.lengths(), options.resets(), options.batch_sizes(),
                 options.sorted_indices(), options.unsorted_indices());
}

}  // namespace

LSTMResult lstm(const at::Tensor& input, at::TensorList weights, const std::optional<LSTMState>& hx,
                const LSTMFuncOptions& options) {
  OptionalTensor h_0, c_0;
  if (hx) std::tie(h_0, c_0) = *hx;
  auto [output, h_n, c_n] = call_stack<LstmCell>(input, weights, h_0, c_0, options);
  return {std::move(output), std::move(h_n), std::move(c_n)};
}

RecurrentResult gru(const at::Tensor& input, at::TensorList weights, const OptionalTensor& hx,
                    const RecurrentFuncOptions& options) {
  auto [output, h_n, c_n] = call_stack<GruCell>(input, weights, hx, {}, options);
  return {std::move(output), std::move(h_n)};
}

RecurrentResult rnn(const at::Tensor& input, at::TensorList weights, const OptionalTensor& hx,
                    const RecurrentFuncOptions& options, RNNNonlinearity nonlinearity) {
  const bool is_relu = std::holds_alternative<torch::enumtype::kReLU>(nonlinearity);
  const auto call = is_relu ? call_stack<RnnCell<true>> : call_stack<RnnCell<false>>;
  auto [output, h_n, c_n] = call(input, weights, hx, {}, options);
  return {std::move(output), std::move(h_n)};
}

TORCH_LIBRARY_FRAGMENT(seqfuse, m) {
  define_layer(m);
  for (const CellTraits& cell : kCells) {
    with_cell(cell.kind, [&]<class Cell>() { define_stack<Cell>(m); });
  }
}

TORCH_LIBRARY_IMPL(seqfuse, Meta, m) { drivers::RecurrentKernels<void>::register_in(m); }

}  // namespace seqfuse
