// Stands in for aten::ctc_loss.
#include "takeover/ctc.h"

#include <ATen/Context.h>
#include <ATen/ops/_use_cudnn_ctc_loss.h>
#include <ATen/ops/ctc_loss_compositeimplicitautograd_dispatch.h>
#include <ATen/ops/tensor.h>

#include "args/ctc.h"
#include "ops/ctc_loss.h"
#include "takeover/kernel.h"

namespace seqfuse::takeover {
namespace {

// The part of stock's choice that needs no lengths.
bool may_go_to_cudnn(const at::Tensor& scores, const at::Tensor& targets, int64_t blank) {
  return scores.is_cuda() && scores.scalar_type() == at::kFloat &&
         targets.scalar_type() == at::kInt && targets.dim() == 1 && blank == 0 &&
         at::globalContext().userEnabledCuDNN();
}

at::Tensor on_host(const at::Tensor& lengths) {
  const bool is_ready = lengths.is_cpu() && lengths.scalar_type() == at::kLong;
  return (is_ready ? lengths : lengths.to(at::kCPU, at::kLong)).contiguous();
}

at::IntArrayRef as_list(const at::Tensor& lengths) {
  return {lengths.const_data_ptr<int64_t>(), size_t(lengths.numel())};
}

bool all_fit(const CtcScores& scores, const CtcTargets& targets) {
  for (int64_t n = 0; n < scores.batch; ++n) {
    const CtcTarget target = targets.of(scores, n);
    int needed = target.count;
    for (int j = 1; j < target.count; ++j) needed += target.label(j) == target.label(j - 1) ? 1 : 0;
    if (!target.fits || needed > scores.frames(n)) return false;
  }
  return true;
}

// Like stock, it waits for the GPU. That lets a label that we do not take go to stock, where our
// kernels would assert.
template <bool kAreTensors>
Attempt<at::Tensor> loss(const at::Tensor& scores, const at::Tensor& targets,
                         const at::Tensor& input_lengths, const at::Tensor& target_lengths,
                         int64_t blank, int64_t reduction, bool zero_infinity) {
  const auto is_integral = [](const at::Tensor& lengths) {
    return at::isIntegralType(lengths.scalar_type(), /*includeBool=*/false);
  };
  if (scores.element_size() < 4 || !is_integral(input_lengths) || !is_integral(target_lengths))
    return Route::kDtype;
  // A CUDA graph can capture this call of cuDNN, so it must not wait. Asking stock would wait once
  // for each sample.
  if (input_lengths.is_cuda() && input_lengths.scalar_type() == at::kInt &&
      may_go_to_cudnn(scores, targets, blank))
    return Route::kCudnn;
  const at::Tensor frames = on_host(input_lengths), counts = on_host(target_lengths);
  // We would take one sequence's targets with padding.
  if (scores.dim() == 2 && targets.dim() == 1 && !as_list(counts).equals(targets.numel()))
    return Route::kArguments;
  const bool is_cudnn =
      ctc_goes_to_cudnn(scores, targets, input_lengths, target_lengths, kAreTensors, blank);

  const args::CtcBatch batch = args::as_ctc_batch(scores, targets, frames, counts);
  if (targets.is_cuda() || is_cudnn) {
    args::CtcCall call =
        args::check_ctc_lattice("ctc_loss", batch.scores, batch.targets, frames, counts, blank,
                                /*normalize=*/false, batch.longest);
    call.targets = call.targets.cpu();
    CtcScores score_view{};
    CtcTargets target_view{};
    const at::NoGradGuard no_grad;
    const args::CtcViews checked(call, score_view, &target_view);
    // cuDNN has no infinite loss for a target that does not fit.
    if (is_cudnn && !all_fit(score_view, target_view)) return Route::kCudnn;
  }
  const at::Tensor result = std::get<0>(ops::ctc_loss_forward(
      batch.scores, batch.targets, batch.input_lengths, batch.target_lengths, blank, reduction,
      zero_infinity, /*normalize=*/is_cudnn, /*stock_gradient=*/true, batch.longest,
      /*save=*/false));
  // Stock overlooks a NaN that no path reaches. On a GPU, looking would wait for the loss.
  if (result.is_cpu() && result.isnan().any().item<bool>()) return Route::kNan;
  return batch.shaped_as_given(result);
}

Attempt<at::Tensor> loss_of_lists(const at::Tensor& scores, const at::Tensor& targets,
                                  at::IntArrayRef input_lengths, at::IntArrayRef target_lengths,
                                  int64_t blank, int64_t reduction, bool zero_infinity) {
  return loss<false>(scores, targets, at::tensor(input_lengths), at::tensor(target_lengths), blank,
                     reduction, zero_infinity);
}

}  // namespace

// Stock has one rule that looks at tensors, and then one for their values.
bool ctc_goes_to_cudnn(const at::Tensor& scores, const at::Tensor& targets,
                       const at::Tensor& input_lengths, const at::Tensor& target_lengths,
                       bool are_tensors, int64_t blank) {
  if (!may_go_to_cudnn(scores, targets, blank) || input_lengths.numel() != target_lengths.numel())
    return false;
  if (are_tensors && at::_use_cudnn_ctc_loss(scores, targets, input_lengths.flatten(),
                                             target_lengths.flatten(), blank))
    return true;
  return targets.is_cpu() &&
         at::_use_cudnn_ctc_loss(scores.dim() == 2 ? scores.unsqueeze(1) : scores, targets,
                                 as_list(on_host(input_lengths)), as_list(on_host(target_lengths)),
                                 blank);
}

void take_over_ctc(torch::Library& aten) {
  take_over<loss_of_lists, at::compositeimplicitautograd::ctc_loss>(aten, "ctc_loss.IntList");
  take_over<loss<true>, at::compositeimplicitautograd::ctc_loss>(aten, "ctc_loss.Tensor");
}

}  // namespace seqfuse::takeover
