#include "ops/transducer.h"

#include <ATen/ops/linear.h>
#include <seqfuse/reduce.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/csrc/autograd/custom_function.h>

#include "autograd/composite.h"
#include "autograd/edges.h"
#include "autograd/transducer_composite.h"

namespace seqfuse::autograd {
namespace {

using at::Tensor;
using ops::if_defined;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using OptionalTensor = std::optional<Tensor>;
using TwoTensors = std::tuple<Tensor, Tensor>;

// The arguments of `_arc_scores` that have no gradient.
struct ArcOptions {
  Tensor extents, classes;
  OptionalTensor seed;
  std::string activation;
  double dropout;
  bool normalize;
  double clamp;
  std::optional<int64_t> cells;

  // Calls `function` with all arguments. `operands` are the four that have a gradient.
  template <class Function>
  auto pass(at::TensorList operands, const Function& function) const {
    return function(operands[0], if_defined(operands[1]), if_defined(operands[2]),
                    if_defined(operands[3]), extents, classes, seed, activation, dropout, normalize,
                    clamp, cells);
  }

  TwoTensors run_kernels(at::TensorList operands) const {
    const at::AutoDispatchBelowADInplaceOrView guard;
    return pass(operands, [](const auto&... all) { return ops::arc_scores().call(all...); });
  }

  Tensor run_composite(at::TensorList operands) const {
    return composite_arc_scores(pass(operands, args::check_arc_call));
  }
};

variable_list list_source(const Tensor& input, const OptionalTensor& predicted,
                          const OptionalTensor& weight, const OptionalTensor& bias) {
  return {input, predicted.value_or(Tensor()), weight.value_or(Tensor()), bias.value_or(Tensor())};
}

class ArcScores : public torch::autograd::Function<ArcScores> {
 public:
  static constexpr bool is_traceable = true;

  // Of the results, only the scores are an output of the node.
  static Tensor forward(AutogradContext* context, const Tensor& input,
                        const OptionalTensor& predicted, const OptionalTensor& weight,
                        const OptionalTensor& bias, const ArcOptions& options,
                        TwoTensors* results) {
    variable_list saved = list_source(input, predicted, weight, bias);
    *results = options.run_kernels(saved);
    saved.insert(saved.end(), {options.extents, options.classes, options.seed.value_or(Tensor()),
                               std::get<0>(*results), std::get<1>(*results)});
    context->save_for_backward(std::move(saved));
    context->saved_data["activation"] = options.activation;
    context->saved_data["dropout"] = options.dropout;
    context->saved_data["normalize"] = options.normalize;
    context->saved_data["clamp"] = options.clamp;
    context->saved_data["cells"] = options.cells;
    return std::move(std::get<0>(*results));
  }

  static variable_list backward(AutogradContext* context, const variable_list& upstream) {
    const variable_list saved = context->get_saved_variables();
    const at::TensorList operands = at::TensorList(saved).slice(0, 4);
    auto& data = context->saved_data;
    const ArcOptions options{saved[4],
                             saved[5],
                             if_defined(saved[6]),
                             data["activation"].toStringRef(),
                             data["dropout"].toDouble(),
                             data["normalize"].toBool(),
                             data["clamp"].toDouble(),
                             data["cells"].toOptional<int64_t>()};
    variable_list gradients;
    if (needs_composite_backward(upstream)) {
      gradients = composite_backward(operands, upstream, [&](at::TensorList all) {
        return variable_list{options.run_composite(all)};
      });
    } else {
      drivers::ArcNeeds needs{};
      std::copy_n(wanted_gradients(*context, operands).begin(), needs.size(), needs.begin());
      const at::AutoDispatchBelowADInplaceOrView guard;
      const auto [input, predicted, weight, bias] = options.pass(operands, [&](const auto&... all) {
        return ops::arc_scores_backward().call(upstream[0], saved[7], saved[8], all..., needs);
      });
      gradients = {input, predicted, weight, bias};
    }
    gradients.resize(6);  // `options` and `results` have none
    return gradients;
  }
};

template <bool kUnderTransform>
TwoTensors differentiable_scores(const Tensor& input, const OptionalTensor& predicted,
                                 const OptionalTensor& weight, const OptionalTensor& bias,
                                 const Tensor& extents, const Tensor& classes,
                                 const OptionalTensor& seed, std::string_view activation,
                                 double dropout, bool normalize, double clamp,
                                 std::optional<int64_t> cells) {
  const variable_list operands = list_source(input, predicted, weight, bias);
  const ArcOptions options{extents, classes,   seed,  std::string(activation),
                           dropout, normalize, clamp, cells};
  if (kUnderTransform || has_tangent(operands))
    return {options.run_composite(operands), extents.new_empty({0})};
  if (!at::GradMode::is_enabled() || !torch::autograd::any_variable_requires_grad(operands))
    return options.run_kernels(operands);
  TwoTensors results;
  std::get<0>(results) = ArcScores::apply(input, if_defined(operands[1]), if_defined(operands[2]),
                                          if_defined(operands[3]), options, &results);
  return results;
}

Tensor without_nan(const Tensor& frames) { return frames.nan_to_num(0, 0, 0); }

Tensor run_frame_logits(const Tensor& input, const Tensor& weight, const OptionalTensor& bias) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  return ops::frame_logits().call(input, weight, bias);
}

// A NaN in a frame that counts reaches the weight through the logits' gradient.
class FrameLogits : public torch::autograd::Function<FrameLogits> {
 public:
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* context, const Tensor& input, const Tensor& weight,
                        const OptionalTensor& bias) {
    context->save_for_backward({input, weight});
    context->saved_data["has_bias"] = bias.has_value();
    return run_frame_logits(input, weight, bias);
  }

  static variable_list backward(AutogradContext* context, const variable_list& upstream) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const variable_list saved = context->get_saved_variables();
    const Tensor &input = saved[0], &weight = saved[1];
    const Tensor rows =
        upstream[0].reshape_symint({input.sym_size(0) * input.sym_size(1), weight.sym_size(0)});
    variable_list gradients(3);
    if (context->needs_input_grad(1)) gradients[1] = rows.t().mm(without_nan(input).flatten(0, 1));
    if (context->needs_input_grad(0)) gradients[0] = rows.mm(weight).view_symint(input.sym_sizes());
    if (context->saved_data["has_bias"].toBool() && context->needs_input_grad(2))
      gradients[2] = seqfuse::sum(rows, ReduceOptions().dim({0}).dtype(rows.scalar_type()));
    return gradients;
  }
};

template <bool kUnderTransform>
Tensor differentiable_logits(const Tensor& input, const Tensor& weight,
                             const OptionalTensor& bias) {
  const variable_list operands{input, weight, bias.value_or(Tensor())};
  if (kUnderTransform || has_tangent(operands))  // the second term brings back the NaNs
    return at::linear(without_nan(input), weight, bias).add(input.detach().mul(0).sum(2, true));
  if (!at::GradMode::is_enabled() || !torch::autograd::any_variable_requires_grad(operands))
    return run_frame_logits(input, weight, bias);
  return FrameLogits::apply(input, weight, if_defined(operands[2]));
}

TwoTensors sweep_lattice(const Tensor& scores, const Tensor& extents, double fastemit, bool coarse,
                         bool save) {
  const at::AutoDispatchBelowADInplaceOrView guard;
  return ops::transducer_lattice().call(scores, extents, fastemit, coarse, save);
}

// The forward pass computes the gradient.
class TransducerLattice : public torch::autograd::Function<TransducerLattice> {
 public:
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* context, const Tensor& scores, const Tensor* extents,
                        double fastemit, bool coarse, Tensor* gradient) {
    Tensor losses;
    std::tie(losses, *gradient) = sweep_lattice(scores, *extents, fastemit, coarse, /*save=*/true);
    context->save_for_backward({scores, *extents, *gradient});
    context->saved_data["fastemit"] = fastemit;
    return losses;
  }

  static variable_list backward(AutogradContext* context, const variable_list& upstream) {
    const variable_list saved = context->get_saved_variables();
    variable_list gradients(5);  // only the scores have one
    if (needs_composite_backward(upstream)) {
      const double fastemit = context->saved_data["fastemit"].toDouble();
      gradients[0] = composite_backward(saved[0], upstream, [&](at::TensorList scores) {
        return variable_list{composite_transducer_lattice(scores[0], saved[1], fastemit)};
      })[0];
    } else {
      gradients[0] = saved[2].mul(upstream[0].reshape({-1, 1, 1, 1}));
    }
    return gradients;
  }
};

template <bool kUnderTransform>
TwoTensors differentiable_lattice(const Tensor& scores, const Tensor& extents, double fastemit,
                                  bool coarse, bool save) {
  if (kUnderTransform || has_tangent(scores))
    return {composite_transducer_lattice(scores, extents, fastemit), extents.new_empty({0})};
  if (!at::GradMode::is_enabled() || !scores.requires_grad())
    return sweep_lattice(scores, extents, fastemit, coarse, save);
  Tensor gradient;
  const Tensor losses = TransducerLattice::apply(scores, &extents, fastemit, coarse, &gradient);
  // What is returned has to match the Meta kernel's, whether or not autograd saved anything.
  return {losses, save ? gradient : gradient.new_empty({0})};
}

}  // namespace

TORCH_LIBRARY_IMPL(seqfuse, Autograd, m) {
  m.impl("_arc_classes", torch::CppFunction::makeFallthrough());
  m.impl("_arc_scores", TORCH_FN(differentiable_scores<false>));
  m.impl("_arc_scores_backward", torch::autograd::autogradNotImplementedFallback());
  m.impl("_frame_logits", TORCH_FN(differentiable_logits<false>));
  m.impl("_transducer_lattice", TORCH_FN(differentiable_lattice<false>));
}

TORCH_LIBRARY_IMPL(seqfuse, FuncTorchDynamicLayerFrontMode, m) {
  m.impl("_arc_scores", TORCH_FN(differentiable_scores<true>));
  m.impl("_frame_logits", TORCH_FN(differentiable_logits<true>));
  m.impl("_transducer_lattice", TORCH_FN(differentiable_lattice<true>));
}

}  // namespace seqfuse::autograd
