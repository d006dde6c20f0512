#include "args/ctc.h"

#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/csrc/autograd/custom_function.h>

#include "autograd/composite.h"
#include "autograd/ctc_composite.h"
#include "core/ctc_problems.h"
#include "ops/ctc_loss.h"

namespace seqfuse::autograd {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

using Results = std::tuple<Tensor, Tensor, Tensor>;  // of ops::ctc_loss_forward

// The arguments that have no gradient.
struct Settings {
  Tensor targets, input_lengths, target_lengths;
  int64_t blank, reduction;
  bool zero_infinity, normalize, stock_gradient;
  std::optional<int64_t> longest;
  int64_t padding;

  Results run_kernels(const Tensor& log_probs, bool save) const {
    const at::AutoDispatchBelowADInplaceOrView guard;
    return ops::ctc_loss_forward(log_probs, targets, input_lengths, target_lengths, blank,
                                 reduction, zero_infinity, normalize, stock_gradient, longest, save,
                                 padding);
  }

  Tensor run_composite(const Tensor& log_probs) const {
    return composite_ctc_loss(log_probs, targets, input_lengths, target_lengths, blank, reduction,
                              zero_infinity, normalize, stock_gradient);
  }
};

class CtcLoss : public torch::autograd::Function<CtcLoss> {
 public:
  static constexpr bool is_traceable = true;

  // Of the results, only the loss is an output of the node.
  static Tensor forward(AutogradContext* context, const Tensor& log_probs, const Settings& settings,
                        Results* results) {
    *results = settings.run_kernels(log_probs, /*save=*/true);
    auto& [loss, workspace, kept] = *results;
    context->save_for_backward({log_probs, workspace, kept});
    context->saved_data["blank"] = settings.blank;
    context->saved_data["reduction"] = settings.reduction;
    context->saved_data["zero_infinity"] = settings.zero_infinity;
    context->saved_data["normalize"] = settings.normalize;
    context->saved_data["stock_gradient"] = settings.stock_gradient;
    context->set_materialize_grads(false);
    return std::move(loss);
  }

  static variable_list backward(AutogradContext* context, const variable_list& upstream) {
    if (!upstream[0].defined()) return variable_list(3);
    const variable_list saved = context->get_saved_variables();
    const Tensor &log_probs = saved[0], &workspace = saved[1], &kept = saved[2];
    const int64_t blank = context->saved_data["blank"].toInt();
    const int64_t reduction = context->saved_data["reduction"].toInt();
    const bool normalize = context->saved_data["normalize"].toBool();
    const bool stock_gradient = context->saved_data["stock_gradient"].toBool();
    if (needs_composite_backward(upstream)) {
      const auto twin = [&](at::TensorList scores) {
        return variable_list{composite_ctc_loss(
            scores[0], kept.slice(1, kCtcKeptLengths), kept.select(1, 0), kept.select(1, 1), blank,
            reduction, context->saved_data["zero_infinity"].toBool(), normalize, stock_gradient)};
      };
      return {composite_backward(log_probs, upstream, twin)[0], Tensor(), Tensor()};
    }
    return {ops::ctc_loss_backward(upstream[0], workspace, kept, log_probs, blank, reduction,
                                   normalize, stock_gradient),
            Tensor(), Tensor()};
  }
};

Results differentiable_loss(const Tensor& log_probs, const Tensor& targets,
                            const Tensor& input_lengths, const Tensor& target_lengths,
                            int64_t blank, int64_t reduction, bool zero_infinity, bool normalize,
                            bool stock_gradient, std::optional<int64_t> longest, bool save,
                            int64_t padding) {
  const Settings settings{targets,       input_lengths, target_lengths, blank,   reduction,
                          zero_infinity, normalize,     stock_gradient, longest, padding};
  Results results;
  if (has_tangent(log_probs)) {
    results = settings.run_kernels(log_probs, save);  // checks the values
    std::get<0>(results) = settings.run_composite(log_probs);
  } else if (at::GradMode::is_enabled() && log_probs.requires_grad()) {
    std::get<0>(results) = CtcLoss::apply(log_probs, settings, &results);
  } else {
    results = settings.run_kernels(log_probs, save);
  }
  return results;
}

// torch.func cannot enter a C++ autograd node, so it gets the composite twin.
Tensor loss_for_torch_func(const Tensor& log_probs, const Tensor& targets,
                           const Tensor& input_lengths, const Tensor& target_lengths, int64_t blank,
                           int64_t reduction, bool zero_infinity, bool normalize,
                           bool stock_gradient) {
  const args::CtcBatch batch =
      args::as_ctc_batch(log_probs, targets, input_lengths, target_lengths);
  // The kernels check the values.
  ops::ctc_loss_forward(batch.scores.detach(), batch.targets, batch.input_lengths,
                        batch.target_lengths, blank, reduction, zero_infinity, normalize,
                        stock_gradient, batch.longest, /*save=*/false);
  return batch.shaped_as_given(composite_ctc_loss(batch.scores, batch.targets, batch.input_lengths,
                                                  batch.target_lengths, blank, reduction,
                                                  zero_infinity, normalize, stock_gradient));
}

}  // namespace

TORCH_LIBRARY_IMPL(seqfuse, FuncTorchDynamicLayerFrontMode, m) {
  m.impl("ctc_loss", TORCH_FN(loss_for_torch_func));
}

TORCH_LIBRARY_IMPL(seqfuse, Autograd, m) {
  m.impl("_ctc_loss", TORCH_FN(differentiable_loss));
  m.impl("_ctc_loss_backward", torch::autograd::autogradNotImplementedFallback());
  // Like argmax, these give results that have no gradient.
  for (const char* name : {"ctc_greedy_decode", "ctc_align", "ctc_beam_search", "edit_distance"}) {
    m.impl(name, torch::CppFunction::makeFallthrough());
  }
}

}  // namespace seqfuse::autograd
