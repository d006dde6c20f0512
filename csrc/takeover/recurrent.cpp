// Stands in for aten::lstm, gru, rnn_tanh and rnn_relu, padded and packed, and for their cells.
#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/gru_cell_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/gru_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/lstm_cell_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/lstm_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/rnn_relu_cell_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/rnn_relu_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/rnn_tanh_cell_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/rnn_tanh_compositeimplicitautograd_dispatch.h>

#include "args/common.h"
#include "autograd/recurrent_step.h"
#include "core/cells/cells.h"
#include "ops/autocast.h"
#include "takeover/kernel.h"
#include "takeover/recurrent_call.h"
#include "takeover/snapshot.h"

namespace seqfuse::takeover {
namespace {

// Our backward pass reads every operand. Stock's reads copies of those that autocast converts, and
// on the CPU of frames that are not contiguous. Off cuDNN, it keeps a product's factor only for the
// other factor's gradient.
void copy_what_stock_frees(RecurrentCall& call, at::ScalarType compute_type) {
  const bool is_step = call.form == Form::kStep;
  const bool is_cudnn = !is_step && call.input.is_cuda() && at::globalContext().userEnabledCuDNN();
  const bool is_one_frame = is_step || call.input.numel() == call.input.size(-1) * call.h.size(1);
  c10::SmallVector<at::Tensor*, 8> freed;
  const auto add = [&](at::Tensor& tensor, bool is_unneeded) {
    if (tensor.defined() && (tensor.scalar_type() != compute_type || (is_unneeded && !is_cudnn)))
      freed.push_back(&tensor);
  };
  if (!is_step && call.input.scalar_type() != compute_type) {
    call.input = call.input.to(compute_type);  // which spares each pass its own conversion
  } else {
    add(call.input, !call.weights[0].requires_grad() || (!is_step && !call.input.is_contiguous()));
  }
  add(call.h, !call.weights[1].requires_grad());
  if (!is_step) add(call.c, false);
  for (at::Tensor& weight : call.weights) {
    add(weight, is_one_frame && !call.input.requires_grad() && !call.h.requires_grad());
  }
  snapshot(freed);
}

// On the CPU a vector's lanes are units, so many sequences of a few units leave most lanes empty.
// On a GPU our cells save launches, which a large step no longer notices.
bool is_slower(const RecurrentCall& call) {
  if (call.input.is_cuda()) return call.form == Form::kStep && call.h.numel() >= 1 << 19;
  const int64_t sums = call.weights[1].size(0);
  return sums < 12 && call.h.size(-2) >= 64 * sums;
}

// What layers and cells share. `compute` takes a Precision and gives the output, h_n and c_n.
Attempt<ops::StackResult> run_recurrent(RecurrentCall& call, const auto& compute) {
  if (is_slower(call) && yields_to_stock()) return Route::kSlower;
  const at::ScalarType type = call.input.scalar_type();
  const auto differs_from = [](at::ScalarType type) {
    return [type](const at::Tensor& tensor) { return tensor.scalar_type() != type; };
  };
  std::array types{type, type, type};
  ops::Precision precision{type, type};
  if (type != at::kDouble && ops::is_autocast_on(call.input)) {
    if (std::ranges::any_of(call.weights, differs_from(call.weights[0].scalar_type()))) {
      return Route::kDtype;
    }
    types = autocast_result_types(call);
    const at::ScalarType narrow = types[0] == at::kFloat
                                      ? at::autocast::get_autocast_dtype(call.input.device().type())
                                      : types[0];
    precision = {narrow, types[2] == at::kFloat ? at::kFloat : narrow};
    if (call.form == Form::kStep) {  // a loop then converts its weights once
      for (at::Tensor& weight : call.weights) weight = ops::autocast(weight);
    }
  } else if (call.any_tensor(differs_from(type))) {
    return Route::kDtype;
  }
  if (at::GradMode::is_enabled() && call.any_tensor(std::mem_fn(&at::Tensor::requires_grad))) {
    if (call.any_tensor(std::mem_fn(&at::Tensor::is_inference))) return Route::kSubclass;
    copy_what_stock_frees(call, precision.output);
  }
  ops::StackResult results = compute(precision);
  auto& [output, h_n, c_n] = results;
  const auto convert = [](at::Tensor& tensor, at::ScalarType type) {
    if (tensor.defined() && tensor.scalar_type() != type) tensor = tensor.to(type);
  };
  convert(output, types[0]);
  convert(h_n, types[1]);
  if (call.cell.has_own_state) convert(c_n, types[2]);
  return results;
}

Attempt<ops::StackResult> run_layers(RecurrentCall call, const at::Tensor& batch_sizes,
                                     int64_t layers, double dropout, bool training,
                                     bool bidirectional, bool batch_first) {
  // Stock tells a projection by the state's sizes.
  const int64_t each = (call.has_bias ? 4 : 2) + (call.has_projection() ? 1 : 0);
  if (std::ssize(call.weights) != layers * (bidirectional ? 2 : 1) * each || call.h.dim() != 3)
    return Route::kArguments;
  if (batch_first) call.input = call.input.transpose(0, 1);
  return run_recurrent(call, [&](ops::Precision precision) {
    ops::StackResult results = ops::stack_layers(
        call.cell, precision, call.input, call.h, call.c, call.weights, call.has_bias, layers,
        dropout, training, bidirectional, /*batch_first=*/false,
        /*reverse=*/false, {}, {}, ops::if_defined(batch_sizes), {}, {});
    // In place, because a view would refuse `detach_`.
    if (batch_first) std::get<0>(results).transpose_(0, 1);
    return results;
  });
}

Attempt<ops::StackResult> run_step(RecurrentCall call) {
  if (call.h.dim() != 2) return Route::kArguments;
  // On the CPU, a GRU's new state has the layout of the old one.
  if (call.h.size(0) > 1 && call.h.stride(0) > 0 && call.h.stride(0) < call.h.stride(1))
    return Route::kStrides;
  return run_recurrent(call, [&](ops::Precision precision) {
    auto [h, c] =
        autograd::recurrent_step(call.cell, precision, call.input, call.h, call.c, call.weights);
    return ops::StackResult{at::Tensor(), std::move(h), std::move(c)};
  });
}

// The three forms with stock's signatures, in which an LSTM's state is a list of h and c.
template <CellKind kKind>
struct Recurrent {
  static constexpr bool kHasC = traits_of(kKind).has_own_state;
  using Pair = std::tuple<at::Tensor, at::Tensor>;
  using State = std::conditional_t<kHasC, at::TensorList, const at::Tensor&>;
  using LayersResult = std::conditional_t<kHasC, ops::StackResult, Pair>;
  using StepResult = std::conditional_t<kHasC, Pair, at::Tensor>;

  static RecurrentCall make_call(Form form, const at::Tensor& input, at::TensorList hx,
                                 at::TensorList weights, bool has_bias) {
    TORCH_CHECK(input.dim() == (form == Form::kPadded ? 3 : 2) && hx.size() == (kHasC ? 2 : 1) &&
                hx.front().defined() && hx.back().defined() && weights.size() >= 2);
    return {traits_of(kKind),
            form,
            input,
            hx[0],
            kHasC ? hx[1] : at::Tensor(),
            {weights.begin(), weights.end()},
            has_bias};
  }

  template <class Result, size_t... kIndex>
  static Attempt<Result> pick(Attempt<ops::StackResult> attempt) {
    if (const Route* refusal = std::get_if<Route>(&attempt)) return *refusal;
    return Result{std::get<kIndex>(std::move(std::get<ops::StackResult>(attempt)))...};
  }

  static Attempt<LayersResult> as_layers_result(Attempt<ops::StackResult> attempt) {
    if constexpr (kHasC) {
      return attempt;
    } else {
      return pick<Pair, 0, 1>(std::move(attempt));
    }
  }

  static Attempt<LayersResult> padded(const at::Tensor& input, State hx, at::TensorList weights,
                                      bool has_bias, int64_t layers, double dropout, bool training,
                                      bool bidirectional, bool batch_first) {
    return as_layers_result(run_layers(make_call(Form::kPadded, input, hx, weights, has_bias), {},
                                       layers, dropout, training, bidirectional, batch_first));
  }

  static Attempt<LayersResult> packed(const at::Tensor& input, const at::Tensor& batch_sizes,
                                      State hx, at::TensorList weights, bool has_bias,
                                      int64_t layers, double dropout, bool training,
                                      bool bidirectional) {
    if (batch_sizes.scalar_type() != at::kLong) return Route::kDtype;
    return as_layers_result(run_layers(make_call(Form::kPacked, input, hx, weights, has_bias),
                                       batch_sizes, layers, dropout, training, bidirectional,
                                       /*batch_first=*/false));
  }

  static Attempt<StepResult> step(const at::Tensor& input, State hx, const at::Tensor& weight_ih,
                                  const at::Tensor& weight_hh,
                                  const std::optional<at::Tensor>& bias_ih,
                                  const std::optional<at::Tensor>& bias_hh) {
    const bool has_bias = args::is_given(bias_ih);
    if (args::is_given(bias_hh) != has_bias) return Route::kArguments;
    RecurrentCall call = make_call(Form::kStep, input, hx, {weight_ih, weight_hh}, has_bias);
    if (has_bias) call.weights.append({*bias_ih, *bias_hh});
    if constexpr (kHasC) {
      return pick<Pair, 1, 2>(run_step(std::move(call)));
    } else {
      return pick<at::Tensor, 1>(run_step(std::move(call)));
    }
  }
};

// `kPadded` and `kPacked` are overloads of one name.
template <CellKind kKind, StockOf<Recurrent<kKind>::padded> kPadded,
          StockOf<Recurrent<kKind>::packed> kPacked, StockOf<Recurrent<kKind>::step> kStep>
void take_over_cell(torch::Library& aten) {
  const std::string name = traits_of(kKind).name;
  take_over<Recurrent<kKind>::padded, kPadded>(aten, name + ".input");
  take_over<Recurrent<kKind>::packed, kPacked>(aten, name + ".data");
  take_over<Recurrent<kKind>::step, kStep>(aten, name + "_cell");
}

}  // namespace

void take_over_recurrent(torch::Library& aten) {
  namespace stock = at::compositeimplicitautograd;
  take_over_cell<CellKind::kLstm, stock::lstm, stock::lstm, stock::lstm_cell>(aten);
  take_over_cell<CellKind::kGru, stock::gru, stock::gru, stock::gru_cell>(aten);
  take_over_cell<CellKind::kRnnTanh, stock::rnn_tanh, stock::rnn_tanh, stock::rnn_tanh_cell>(aten);
  take_over_cell<CellKind::kRnnRelu, stock::rnn_relu, stock::rnn_relu, stock::rnn_relu_cell>(aten);
}

}  // namespace seqfuse::takeover
