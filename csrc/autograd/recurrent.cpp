#include "ops/recurrent.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>

#include "args/common.h"
#include "autograd/composite.h"
#include "autograd/edges.h"
#include "autograd/recurrent_composite.h"
#include "autograd/recurrent_step.h"

namespace seqfuse::autograd {
namespace {

using OptionalTensor = std::optional<at::Tensor>;
using ops::if_defined;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// The arguments that have no gradient.
struct Settings {
  std::string cell;
  OptionalTensor lengths, batch_sizes, resets;
  bool has_bias, bidirectional, reverse;
  at::ScalarType dtype, state_dtype;
  at::DimVector ragged;
  bool packs_output;
  bool is_step = false;  // the input, the states and their gradients lack their first dimension
};

// The arguments that have one, as a list: input, h_0, c_0, weights. The state may be undefined.
constexpr size_t kFirstWeight = 3;

variable_list list_operands(const at::Tensor& input, const OptionalTensor& h_0,
                            const OptionalTensor& c_0, at::TensorList weights) {
  variable_list operands;
  operands.reserve(kFirstWeight + weights.size());
  operands.assign({input, h_0.value_or(at::Tensor()), c_0.value_or(at::Tensor())});
  operands.insert(operands.end(), weights.begin(), weights.end());
  return operands;
}

// A frame or a state as the layer takes it.
at::Tensor lifted(const at::Tensor& tensor, const Settings& settings) {
  return settings.is_step && tensor.defined() ? tensor.unsqueeze(0) : tensor;
}

// The reverse, in place, for what the layer has just made.
void lower(std::initializer_list<const at::Tensor*> tensors, const Settings& settings) {
  if (!settings.is_step) return;
  for (const at::Tensor* tensor : tensors) {
    if (tensor->defined()) tensor->squeeze_(0);
  }
}

// Calls `function` with the layer's arguments in the schema's order.
template <class Function>
auto with_arguments(at::TensorList operands, const Settings& settings, const Function& function) {
  return function(settings.cell, lifted(operands[0], settings),
                  if_defined(lifted(operands[1], settings)),
                  if_defined(lifted(operands[2], settings)), operands.slice(kFirstWeight),
                  settings.lengths, settings.batch_sizes, settings.resets, settings.has_bias,
                  settings.bidirectional, settings.reverse, settings.dtype, settings.state_dtype,
                  settings.ragged, settings.packs_output);
}

drivers::RecurrentResult below_autograd(at::TensorList operands, const Settings& settings,
                                        bool save) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  auto result = with_arguments(operands, settings, [&](const auto&... arguments) {
    return ops::recurrent_layer().call(arguments..., save);
  });
  lower({&std::get<0>(result), &std::get<1>(result), &std::get<2>(result)}, settings);
  return result;
}

std::array<at::Tensor, 3> composite(at::TensorList operands, const Settings& settings) {
  return composite_recurrent_layer(
      with_arguments(operands, settings, args::check_recurrent_shapes));
}

drivers::RecurrentNeeds find_needs(c10::ArrayRef<bool> wanted) {
  return {wanted[0], wanted[1] || wanted[2],
          std::ranges::count(wanted.slice(kFirstWeight), true) > 0};
}

// Whether autograd is about to free the saved activations. Tracers always get the functional
// operator.
bool is_last_use(const at::Tensor& activations) {
  return !torch::autograd::get_current_graph_task_keep_graph() &&
         !at::isTensorSubclassLike(activations);
}

// The output is not saved, so the caller may overwrite or free it.
class RecurrentLayer : public torch::autograd::Function<RecurrentLayer> {
 public:
  static constexpr bool is_traceable = true;

  // `result` receives the saved activations and states, which are not outputs of the node.
  static variable_list forward(AutogradContext* context, const at::Tensor& input,
                               const OptionalTensor& h_0, const OptionalTensor& c_0,
                               at::TensorList weights, const Settings& settings,
                               drivers::RecurrentResult* result) {
    const variable_list operands = list_operands(input, h_0, c_0, weights);
    *result = below_autograd(operands, settings, /*save=*/true);
    const auto& [output, h_n, c_n, activations, states] = *result;
    const at::Tensor none;
    variable_list saved{activations, states, settings.lengths.value_or(none),
                        settings.batch_sizes.value_or(none), settings.resets.value_or(none)};
    saved.insert(saved.end(), operands.begin(), operands.end());
    context->save_for_backward(std::move(saved));
    context->saved_data["cell"] = settings.cell;
    context->saved_data["has_bias"] = settings.has_bias;
    context->saved_data["bidirectional"] = settings.bidirectional;
    context->saved_data["reverse"] = settings.reverse;
    context->saved_data["state_dtype"] = settings.state_dtype;
    context->saved_data["ragged"] = at::IntArrayRef(settings.ragged);
    context->saved_data["packs_output"] = settings.packs_output;
    context->saved_data["is_step"] = settings.is_step;
    context->saved_data["allow_tf32"] = args::recurrence_allows_tf32();
    context->set_materialize_grads(false);
    return {output, h_n, c_n};
  }

  static variable_list backward(AutogradContext* context, const variable_list& upstream) {
    const variable_list saved = context->get_saved_variables();
    at::Tensor activations = saved[0], states = saved[1];
    const Settings settings{context->saved_data["cell"].toStringRef(),
                            if_defined(saved[2]),
                            if_defined(saved[3]),
                            if_defined(saved[4]),
                            context->saved_data["has_bias"].toBool(),
                            context->saved_data["bidirectional"].toBool(),
                            context->saved_data["reverse"].toBool(),
                            activations.scalar_type(),
                            context->saved_data["state_dtype"].toScalarType(),
                            context->saved_data["ragged"].toDimVector(),
                            context->saved_data["packs_output"].toBool(),
                            context->saved_data["is_step"].toBool()};
    const at::TensorList operands = at::TensorList(saved).slice(5);

    variable_list gradients;
    if (needs_composite_backward(upstream)) {
      gradients = composite_backward(operands,
                                     {lifted(upstream[0], settings), lifted(upstream[1], settings),
                                      lifted(upstream[2], settings)},
                                     [&](at::TensorList all) {
                                       const auto [output, h_n, c_n] = composite(all, settings);
                                       return variable_list{output, h_n, c_n};
                                     });
    } else if (std::ranges::any_of(upstream, &at::Tensor::defined)) {
      const auto wanted = wanted_gradients(*context, operands);
      const drivers::RecurrentNeeds needs = find_needs(wanted);
      std::optional<args::CellPrecisionGuard> precision;
      if (settings.is_step) precision.emplace();
      // A last pass that failed, as for lack of memory, may have overwritten the activations.
      if (context->saved_data.count("spent") > 0) {
        std::tie(std::ignore, std::ignore, std::ignore, activations, states) =
            below_autograd(operands, settings, /*save=*/true);
      }
      const bool is_last = is_last_use(activations);
      if (is_last) context->saved_data["spent"] = true;
      const at::AutoDispatchBelowADInplaceOrView guard;
      const auto given = [&](size_t i) { return if_defined(lifted(upstream[i], settings)); };
      const auto [input, h_0, c_0, weights] =
          with_arguments(operands, settings, [&](const auto&... arguments) {
            return ops::recurrent_layer_backward(is_last).call(
                given(0), given(1), given(2), activations, states, arguments..., needs,
                context->saved_data["allow_tf32"].toBool());
          });
      lower({&input, &h_0, &c_0}, settings);
      gradients = list_operands(input, h_0, c_0, weights);
      // The kernels give all weights' gradients or none. Anomaly mode would look at a frozen one's.
      for (size_t i = 0; i < gradients.size(); ++i) {
        if (!wanted[i]) gradients[i].reset();
      }
    }
    gradients.resize(operands.size() + 2);  // `settings` and `result` have none
    return gradients;
  }
};

drivers::RecurrentResult run_kernels(const variable_list& operands, const Settings& settings,
                                     bool save) {
  if (!at::GradMode::is_enabled() || !torch::autograd::any_variable_requires_grad(operands)) {
    return below_autograd(operands, settings, save);
  }
  drivers::RecurrentResult result;
  const variable_list outputs =
      RecurrentLayer::apply(operands[0], if_defined(operands[1]), if_defined(operands[2]),
                            at::TensorList(operands).slice(kFirstWeight), settings, &result);
  return {outputs[0], outputs[1], outputs[2], std::get<3>(result), std::get<4>(result)};
}

template <bool kUnderTransform>
drivers::RecurrentResult differentiable_layer(
    std::string_view cell, const at::Tensor& input, const OptionalTensor& h_0,
    const OptionalTensor& c_0, at::TensorList weights, const OptionalTensor& lengths,
    const OptionalTensor& batch_sizes, const OptionalTensor& resets, bool has_bias,
    bool bidirectional, bool reverse, at::ScalarType dtype, at::ScalarType state_dtype,
    at::IntArrayRef ragged, bool packs_output, bool save) {
  const variable_list operands = list_operands(input, h_0, c_0, weights);
  const Settings settings{
      std::string(cell), lengths, batch_sizes, resets,      has_bias,
      bidirectional,     reverse, dtype,       state_dtype, at::DimVector(ragged),
      packs_output};
  if (kUnderTransform || has_tangent(operands)) {
    const auto [output, h_n, c_n] = composite(operands, settings);
    return {output, h_n, c_n, output.new_empty({0}), c_n.new_empty({0})};
  }
  return run_kernels(operands, settings, save);
}

}  // namespace

std::tuple<at::Tensor, at::Tensor> recurrent_step(const CellTraits& cell, ops::Precision precision,
                                                  const at::Tensor& input, const at::Tensor& h,
                                                  const at::Tensor& c, at::TensorList weights) {
  const args::CellPrecisionGuard guard;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Settings settings{cell.name,
                          {},
                          {},
                          {},
                          /*has_bias=*/weights.size() > 2,
                          /*bidirectional=*/false,
                          /*reverse=*/false,
                          precision.output,
                          precision.state,
                          {},
                          /*packs_output=*/false,
                          /*is_step=*/true};
  auto result = run_kernels(list_operands(input, h, c, weights), settings, /*save=*/false);
  return {std::move(std::get<1>(result)), std::move(std::get<2>(result))};
}

TORCH_LIBRARY_IMPL(seqfuse, Autograd, m) {
  m.impl("_recurrent_layer", TORCH_FN(differentiable_layer<false>));
  for (const char* name : {"_recurrent_layer_backward", "_recurrent_layer_last_backward"}) {
    m.impl(name, torch::autograd::autogradNotImplementedFallback());
  }
}

TORCH_LIBRARY_IMPL(seqfuse, FuncTorchDynamicLayerFrontMode, m) {
  m.impl("_recurrent_layer", TORCH_FN(differentiable_layer<true>));
}

}  // namespace seqfuse::autograd
