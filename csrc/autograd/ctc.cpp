#include "args/ctc.h"

#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/csrc/autograd/custom_function.h>

#include "autograd/composite.h"
#include "autograd/ctc_composite.h"
#include "ops/ctc_loss.h"

namespace seqfuse::autograd {
namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// The arguments that have no gradient.
struct Settings {
  Tensor targets, input_lengths, target_lengths;
  int64_t blank, reduction;
  bool zero_infinity, normalize;
  std::optional<int64_t> longest;

  std::tuple<Tensor, Tensor> run_kernels(const Tensor& log_probs, bool save) const {
    const at::AutoDispatchBelowADInplaceOrView guard;
    return ops::ctc_loss_forward(log_probs, targets, input_lengths, target_lengths, blank,
                                 reduction, zero_infinity, normalize, longest, save);
  }

  Tensor run_composite(const Tensor& log_probs) const {
    return composite_ctc_loss(log_probs, targets, input_lengths, target_lengths, blank, reduction,
                              zero_infinity, normalize);
  }
};

class CtcLoss : public torch::autograd::Function<CtcLoss> {
 public:
  static constexpr bool is_traceable = true;

  // The workspace is not an output of the node.
  static Tensor forward(AutogradContext* context, const Tensor& log_probs, const Settings& settings,
                        Tensor* workspace) {
    Tensor loss;
    std::tie(loss, *workspace) = settings.run_kernels(log_probs, /*save=*/true);
    context->save_for_backward(
        {log_probs, *workspace, settings.targets, settings.input_lengths, settings.target_lengths});
    context->saved_data["blank"] = settings.blank;
    context->saved_data["reduction"] = settings.reduction;
    context->saved_data["zero_infinity"] = settings.zero_infinity;
    context->saved_data["normalize"] = settings.normalize;
    context->saved_data["longest"] = settings.longest;
    return loss;
  }

  static variable_list backward(AutogradContext* context, const variable_list& upstream) {
    const variable_list saved = context->get_saved_variables();
    const Tensor &log_probs = saved[0], &workspace = saved[1];
    const Settings settings{saved[2],
                            saved[3],
                            saved[4],
                            context->saved_data["blank"].toInt(),
                            context->saved_data["reduction"].toInt(),
                            context->saved_data["zero_infinity"].toBool(),
                            context->saved_data["normalize"].toBool(),
                            context->saved_data["longest"].toOptional<int64_t>()};
    if (needs_composite_backward(upstream)) {
      const at::AutoGradMode enable_grad(true);
      const variable_list aliases = fresh_aliases(log_probs);
      return {differentiable_gradients(settings.run_composite(aliases[0]), aliases, upstream)[0],
              Tensor(), Tensor()};
    }
    return {ops::ctc_loss_backward(upstream[0], workspace, log_probs, settings.targets,
                                   settings.input_lengths, settings.target_lengths, settings.blank,
                                   settings.reduction, settings.normalize, settings.longest),
            Tensor(), Tensor()};
  }
};

std::tuple<Tensor, Tensor> differentiable_loss(const Tensor& log_probs, const Tensor& targets,
                                               const Tensor& input_lengths,
                                               const Tensor& target_lengths, int64_t blank,
                                               int64_t reduction, bool zero_infinity,
                                               bool normalize, std::optional<int64_t> longest,
                                               bool save) {
  const Settings settings{targets,   input_lengths, target_lengths, blank,
                          reduction, zero_infinity, normalize,      longest};
  if (has_tangent(log_probs)) {
    Tensor workspace = std::get<1>(settings.run_kernels(log_probs, save));  // checks the values
    return {settings.run_composite(log_probs), std::move(workspace)};
  }
  if (!at::GradMode::is_enabled() || !log_probs.requires_grad()) {
    return settings.run_kernels(log_probs, save);
  }
  Tensor workspace;
  Tensor loss = CtcLoss::apply(log_probs, settings, &workspace);
  return {std::move(loss), std::move(workspace)};
}

// torch.func cannot enter a C++ autograd node, so it gets the composite twin.
Tensor loss_for_torch_func(const Tensor& log_probs, const Tensor& targets,
                           const Tensor& input_lengths, const Tensor& target_lengths, int64_t blank,
                           int64_t reduction, bool zero_infinity, bool normalize) {
  const args::CtcBatch batch =
      args::as_ctc_batch(log_probs, targets, input_lengths, target_lengths);
  // The kernels check the values.
  ops::ctc_loss_forward(batch.scores.detach(), batch.targets, batch.input_lengths,
                        batch.target_lengths, blank, reduction, zero_infinity, normalize,
                        batch.longest, /*save=*/false);
  return batch.shaped_as_given(composite_ctc_loss(batch.scores, batch.targets, batch.input_lengths,
                                                  batch.target_lengths, blank, reduction,
                                                  zero_infinity, normalize));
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
