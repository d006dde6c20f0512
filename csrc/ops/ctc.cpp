#include "drivers/ctc.h"

#include <seqfuse/ctc.h>

#include "ops/ctc_loss.h"
#include "ops/dispatch.h"

namespace seqfuse {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;
using SixTensors = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor>;

using ops::find_operator;

Tensor loss_of_any_shape(const Tensor& log_probs, const Tensor& targets,
                         const Tensor& input_lengths, const Tensor& target_lengths, int64_t blank,
                         int64_t reduction, bool zero_infinity, bool normalize,
                         bool stock_gradient) {
  const args::CtcBatch batch =
      args::as_ctc_batch(log_probs, targets, input_lengths, target_lengths);
  return batch.shaped_as_given(std::get<0>(ops::ctc_loss_forward(
      batch.scores, batch.targets, batch.input_lengths, batch.target_lengths, blank, reduction,
      zero_infinity, normalize, stock_gradient, batch.longest, /*save=*/false)));
}

template <class Result, class Tuple>
Result to_struct(Tuple tuple) {
  return std::apply([](auto&... fields) { return Result{std::move(fields)...}; }, tuple);
}

}  // namespace

std::tuple<Tensor, Tensor, Tensor> ops::ctc_loss_forward(
    const Tensor& log_probs, const Tensor& targets, const Tensor& input_lengths,
    const Tensor& target_lengths, int64_t blank, int64_t reduction, bool zero_infinity,
    bool normalize, bool stock_gradient, std::optional<int64_t> longest, bool save,
    int64_t padding) {
  static const auto op = find_operator<decltype(ctc_loss_forward)>("seqfuse::_ctc_loss");
  return op.call(log_probs, targets, input_lengths, target_lengths, blank, reduction, zero_infinity,
                 normalize, stock_gradient, longest, save, padding);
}

Tensor ops::ctc_loss_backward(const Tensor& grad_output, const Tensor& workspace,
                              const Tensor& kept, const Tensor& log_probs, int64_t blank,
                              int64_t reduction, bool normalize, bool stock_gradient) {
  static const auto op = find_operator<decltype(ctc_loss_backward)>("seqfuse::_ctc_loss_backward");
  return op.call(grad_output, workspace, kept, log_probs, blank, reduction, normalize,
                 stock_gradient);
}

Tensor ctc_loss(const Tensor& log_probs, const Tensor& targets, const Tensor& input_lengths,
                const Tensor& target_lengths, const CTCLossOptions& options) {
  static const auto op = find_operator<decltype(loss_of_any_shape)>("seqfuse::ctc_loss");
  return op.call(log_probs, targets, input_lengths, target_lengths, options.blank(),
                 options.reduction(), options.zero_infinity(), options.normalize(),
                 options.stock_gradient());
}

CTCGreedyResult ctc_greedy_decode(const Tensor& log_probs, const OptionalTensor& input_lengths,
                                  const CTCPathOptions& options) {
  static const auto op =
      find_operator<SixTensors(const Tensor&, const OptionalTensor&, int64_t, bool)>(
          "seqfuse::ctc_greedy_decode");
  return to_struct<CTCGreedyResult>(
      op.call(log_probs, input_lengths, options.blank(), options.normalize()));
}

CTCAlignment ctc_align(const Tensor& log_probs, const Tensor& targets, const Tensor& input_lengths,
                       const Tensor& target_lengths, const CTCPathOptions& options) {
  static const auto op =
      find_operator<SixTensors(const Tensor&, const Tensor&, const Tensor&, const Tensor&, int64_t,
                               bool)>("seqfuse::ctc_align");
  return to_struct<CTCAlignment>(op.call(log_probs, targets, input_lengths, target_lengths,
                                         options.blank(), options.normalize()));
}

CTCBeamResult ctc_beam_search(const Tensor& log_probs, const OptionalTensor& input_lengths,
                              const CTCBeamOptions& options) {
  static const auto op = find_operator<std::tuple<Tensor, Tensor, Tensor>(
      const Tensor&, const OptionalTensor&, int64_t, int64_t, int64_t, bool)>(
      "seqfuse::ctc_beam_search");
  return to_struct<CTCBeamResult>(op.call(log_probs, input_lengths, options.blank(),
                                          options.beam_width(), options.nbest(),
                                          options.normalize()));
}

Tensor edit_distance(const Tensor& a, const Tensor& b, const Tensor& a_lengths,
                     const Tensor& b_lengths) {
  static const auto op = find_operator<decltype(edit_distance)>("seqfuse::edit_distance");
  return op.call(a, b, a_lengths, b_lengths);
}

// Autocast has nothing to do: half scores are read as they are and give float32 results.
TORCH_LIBRARY_FRAGMENT(seqfuse, m) {
  m.def(
      "ctc_loss(Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor target_lengths, "
      "int blank=0, int reduction=1, bool zero_infinity=False, bool normalize=True, "
      "bool stock_gradient=False) -> Tensor");
  m.def(
      "_ctc_loss(Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor target_lengths, "
      "int blank, int reduction, bool zero_infinity, bool normalize, bool stock_gradient, "
      "int? longest, bool save, int padding=0) -> (Tensor, Tensor, Tensor)");
  m.def(
      "_ctc_loss_backward(Tensor grad_output, Tensor workspace, Tensor kept, Tensor log_probs, "
      "int blank, int reduction, bool normalize, bool stock_gradient) -> Tensor");
  m.def(
      "ctc_greedy_decode(Tensor log_probs, Tensor? input_lengths=None, int blank=0, "
      "bool normalize=True) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)");
  m.def(
      "ctc_align(Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor target_lengths, "
      "int blank=0, bool normalize=True) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)");
  m.def(
      "ctc_beam_search(Tensor log_probs, Tensor? input_lengths=None, int blank=0, "
      "int beam_width=16, int nbest=1, bool normalize=True) -> (Tensor, Tensor, Tensor)");
  m.def("edit_distance(Tensor a, Tensor b, Tensor a_lengths, Tensor b_lengths) -> Tensor");
}

TORCH_LIBRARY_IMPL(seqfuse, CompositeImplicitAutograd, m) {
  m.impl("ctc_loss", TORCH_FN(loss_of_any_shape));
}

TORCH_LIBRARY_IMPL(seqfuse, Meta, m) { drivers::CtcKernels<void>::register_in(m); }

}  // namespace seqfuse
