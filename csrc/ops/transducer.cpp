// Each loss takes its logits to the scores of its lattice's arcs, and then sums the paths.
#include "ops/transducer.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/randint.h>
#include <seqfuse/ctc.h>
#include <seqfuse/transducer.h>

#include <limits>

#include "ops/autocast.h"
#include "ops/ctc_loss.h"
#include "runtime/plan_hooks.h"

namespace seqfuse {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

args::LogitSource cast_source(const Tensor& input, const Tensor& predicted, const Tensor& weight,
                              const OptionalTensor& bias) {
  const auto cast = [](const Tensor& tensor) {
    return tensor.defined() ? ops::autocast(tensor) : tensor;
  };
  return {cast(input), cast(predicted), cast(weight), cast(bias.value_or(Tensor()))};
}

struct ArcSettings {
  int64_t blank;
  std::string_view activation{};
  double dropout = 0;
  bool normalize = true;
  double clamp = -1;
};

struct Arcs {
  Tensor scores, extents, ctc_targets;
};

// Lengths on the host tell a GPU how many rows its products need, unless they are being traced.
std::optional<int64_t> cells_if_known(const args::LogitSource& source, const Tensor& lengths,
                                      const Tensor& target_lengths) {
  if (!source.weight.defined() || !source.input.is_cuda() || !lengths.is_cpu() ||
      !target_lengths.is_cpu() ||
      at::areAnyTensorSubclassLike({source.input, lengths, target_lengths})) {
    return std::nullopt;
  }
  const Tensor frames = lengths.flatten().to(at::kLong);
  return (source.is_transducer() ? frames.mul(target_lengths.flatten().to(at::kLong).add(1))
                                 : frames)
      .sum()
      .item<int64_t>();
}

Arcs score_arcs(const args::LogitSource& source, const Tensor& targets, const Tensor& lengths,
                const Tensor& target_lengths, std::optional<int64_t> longest,
                const ArcSettings& settings) {
  static const auto arc_classes =
      ops::find_operator<decltype(ops::TransducerKernels::arc_classes)>("seqfuse::_arc_classes");
  source.check();
  args::check_dropout(settings.dropout);
  const Tensor& input = source.input;
  const Tensor grid = at::empty_symint({input.sym_size(0), input.sym_size(1), 0}, input.options());
  const auto [extents, classes, ctc_targets] =
      arc_classes.call(name_of(source.loss()), grid, targets, lengths, target_lengths,
                       source.columns(), source.classes(), settings.blank, longest);
  OptionalTensor seed;
  if (settings.dropout > 0)
    seed = at::randint(std::numeric_limits<int64_t>::max(), {1}, input.options().dtype(at::kLong));
  const auto [scores, softmaxes] = ops::arc_scores().call(
      input, ops::if_defined(source.predicted), ops::if_defined(source.weight),
      ops::if_defined(source.bias), extents, classes, seed, settings.activation, settings.dropout,
      settings.normalize, settings.clamp, cells_if_known(source, lengths, target_lengths));
  return {scores, extents, ctc_targets};
}

Tensor transducer_loss(const args::LogitSource& source, const Tensor& targets,
                       const Tensor& lengths, const Tensor& target_lengths, int64_t reduction,
                       double fastemit, const ArcSettings& settings) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  args::check_ctc_reduction(reduction, name_of(source.loss()));
  const Arcs arcs = score_arcs(source, targets, lengths, target_lengths, std::nullopt, settings);
  // Autograd turns `save` on if there will be a backward pass.
  const bool coarse = source.input.element_size() == 2;
  Tensor loss = std::get<0>(
      ops::transducer_lattice().call(arcs.scores, arcs.extents, fastemit, coarse, /*save=*/false));
  if (reduction != at::Reduction::None)
    loss = reduction == at::Reduction::Mean ? loss.mean() : loss.sum();
  return loss.to(args::accumulator_type(source.input.scalar_type()));
}

Tensor loss_of_logits(const Tensor& logits, const Tensor& targets, const Tensor& lengths,
                      const Tensor& target_lengths, int64_t blank, double clamp, int64_t reduction,
                      bool normalize, double fastemit) {
  return transducer_loss({logits, {}, {}, {}}, targets, lengths, target_lengths, reduction,
                         fastemit, {.blank = blank, .normalize = normalize, .clamp = clamp});
}

Tensor loss_of_joiner(const Tensor& encoded, const Tensor& predicted, const Tensor& weight,
                      const OptionalTensor& bias, const Tensor& targets, const Tensor& lengths,
                      const Tensor& target_lengths, int64_t blank, int64_t reduction,
                      std::string_view activation, double dropout, double fastemit) {
  TORCH_CHECK(predicted.defined() && weight.defined(),
              "joint_rnnt_loss: predicted and weight need to be tensors");
  return transducer_loss(cast_source(encoded, predicted, weight, bias), targets, lengths,
                         target_lengths, reduction, fastemit,
                         {.blank = blank, .activation = activation, .dropout = dropout});
}

// The logits of a few classes take no more room than CTC's own lattice. Others are kept if they are
// about as large as a piece would be, and the layer is too wide to make them again cheaply.
bool stores_logits(const args::LogitSource& source) {
  constexpr int64_t kFewClasses = 256, kClassesOfFeature = 4, kMostBytes = 64 << 20;
  const std::string forced = plan_overrides("linear_ctc_loss").strategy;
  if (!forced.empty()) return forced == "stored";
  const auto classes = source.classes().maybe_as_int();
  if (classes && *classes <= kFewClasses) return true;
  const auto features = source.input.sym_size(2).maybe_as_int(),
             frames = (source.input.sym_size(0) * source.input.sym_size(1)).maybe_as_int();
  return classes && features && frames && *classes <= kClassesOfFeature * *features &&
         *frames * source.input.element_size() <= kMostBytes / *classes;
}

// Classes to add, since 16-bit products are fast only on rows of whole vectors.
int64_t class_padding(const args::LogitSource& source) {
  const int64_t classes = source.classes().maybe_as_int().value_or(0);
  const bool is_transformed =
      c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode);
  return source.input.element_size() == 2 && classes > 8 && !is_transformed ? -classes & 7 : 0;
}

// (T, N, C + padding). The added classes repeat the first, with a bias of -inf.
Tensor stored_logits(const args::LogitSource& source, int64_t padding) {
  Tensor weight = source.weight, bias = source.bias;
  if (padding > 0) {
    bias = at::cat({bias.defined() ? bias : weight.new_zeros_symint({source.classes()}),
                    weight.new_full({padding}, -std::numeric_limits<double>::infinity())});
    weight = at::cat({weight, weight.detach().slice(0, 0, padding)});
  }
  const bool is_batch_first = source.input.is_contiguous_or_false();
  const auto in_order = [&](const Tensor& x) { return is_batch_first ? x.transpose(0, 1) : x; };
  return in_order(ops::frame_logits().call(in_order(source.input.transpose(0, 1)), weight,
                                           ops::if_defined(bias)));
}

// The checks are ctc_loss's, under this loss's name.
Tensor loss_of_stored_logits(const args::LogitSource& source, const args::CtcBatch& batch,
                             const CTCLossOptions& options) {
  const int64_t padding = class_padding(source);
  const Tensor logits = stored_logits(source, padding);
  const args::CtcCall call =
      args::check_ctc_lattice("linear_ctc_loss", logits.slice_symint(2, 0, source.classes()),
                              batch.targets, batch.input_lengths, batch.target_lengths,
                              options.blank(), /*normalize=*/true, batch.longest);
  if (!at::areAnyTensorSubclassLike(
          {logits, call.targets, call.input_lengths, call.target_lengths}) &&
      (call.input_lengths.is_cpu() || call.target_lengths.is_cpu())) {
    CtcScores scores{};
    CtcTargets targets{};
    const args::CtcViews checked(call, scores, &targets);
  }
  report_plan(call.op, [&] { return c10::str("V=", logits.sym_size(2), ": stored"); });
  if (padding == 0)
    return ctc_loss(logits, batch.targets, batch.input_lengths, batch.target_lengths, options);
  return std::get<0>(ops::ctc_loss_forward(
      logits, batch.targets, batch.input_lengths, batch.target_lengths, options.blank(),
      options.reduction(), options.zero_infinity(), /*normalize=*/true, /*stock_gradient=*/false,
      batch.longest, /*save=*/false, padding));
}

// With many classes, the CTC loss itself runs on the arcs as its classes.
Tensor loss_of_frames(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                      const Tensor& targets, const Tensor& lengths, const Tensor& target_lengths,
                      int64_t blank, int64_t reduction, bool zero_infinity) {
  TORCH_CHECK(input.dim() == 2 || input.dim() == 3, "linear_ctc_loss: input has shape ",
              input.sym_sizes(), ", but needs (T, N, D) or (T, D)");
  TORCH_CHECK(weight.defined(), "linear_ctc_loss: weight needs to be a tensor");
  args::check_ctc_reduction(reduction, "linear_ctc_loss");
  const args::CtcBatch batch = args::as_ctc_batch(input, targets, lengths, target_lengths);
  const args::LogitSource source = cast_source(batch.scores.transpose(0, 1), {}, weight, bias);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  auto options = CTCLossOptions()
                     .reduction(static_cast<at::Reduction::Reduction>(reduction))
                     .zero_infinity(zero_infinity);
  source.check();
  if (stores_logits(source))
    return batch.shaped_as_given(loss_of_stored_logits(source, batch, options.blank(blank)));
  const Arcs arcs = score_arcs(source, batch.targets, batch.input_lengths, batch.target_lengths,
                               batch.longest, {.blank = blank});
  return batch.shaped_as_given(ctc_loss(arcs.scores.squeeze(2).transpose(0, 1),
                                        arcs.ctc_targets.slice(1, 1), arcs.extents.select(1, 0),
                                        arcs.ctc_targets.select(1, 0), options.normalize(false)));
}

}  // namespace

Tensor rnnt_loss(const Tensor& logits, const Tensor& targets, const Tensor& logit_lengths,
                 const Tensor& target_lengths, const RNNTLossOptions& options) {
  static const auto op = ops::find_operator<decltype(loss_of_logits)>("seqfuse::rnnt_loss");
  return op.call(logits, targets, logit_lengths, target_lengths, options.blank(), options.clamp(),
                 options.reduction(), options.fused_log_softmax(), options.fastemit());
}

Tensor joint_rnnt_loss(const Tensor& encoded, const Tensor& predicted, const Tensor& weight,
                       const OptionalTensor& bias, const Tensor& targets,
                       const Tensor& logit_lengths, const Tensor& target_lengths,
                       const JointRNNTLossOptions& options) {
  static const auto op = ops::find_operator<decltype(loss_of_joiner)>("seqfuse::joint_rnnt_loss");
  const bool is_relu = std::holds_alternative<torch::enumtype::kReLU>(options.activation());
  return op.call(encoded, predicted, weight, bias, targets, logit_lengths, target_lengths,
                 options.blank(), options.reduction(), is_relu ? "relu" : "tanh", options.dropout(),
                 options.fastemit());
}

Tensor linear_ctc_loss(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                       const Tensor& targets, const Tensor& input_lengths,
                       const Tensor& target_lengths, const LinearCTCLossOptions& options) {
  static const auto op = ops::find_operator<decltype(loss_of_frames)>("seqfuse::linear_ctc_loss");
  return op.call(input, weight, bias, targets, input_lengths, target_lengths, options.blank(),
                 options.reduction(), options.zero_infinity());
}

TORCH_LIBRARY_FRAGMENT(seqfuse, m) {
  m.def(
      "rnnt_loss(Tensor logits, Tensor targets, Tensor logit_lengths, Tensor target_lengths, int "
      "blank=-1, float clamp=-1., int reduction=1, bool fused_log_softmax=True, float fastemit=0.) "
      "-> Tensor");
  m.def(
      "joint_rnnt_loss(Tensor encoded, Tensor predicted, Tensor weight, Tensor? bias, Tensor "
      "targets, Tensor logit_lengths, Tensor target_lengths, int blank=-1, int reduction=1, str "
      "activation='tanh', float dropout=0., float fastemit=0.) -> Tensor",
      {at::Tag::nondeterministic_seeded});
  m.def(
      "linear_ctc_loss(Tensor input, Tensor weight, Tensor? bias, Tensor targets, Tensor "
      "input_lengths, Tensor target_lengths, int blank=0, int reduction=1, bool "
      "zero_infinity=False) -> Tensor");
  // They are also entered ahead of torch.func, which hides itself from what it passes an operator
  // to.
  for (const auto key : {c10::DispatchKey::CompositeImplicitAutograd,
                         c10::DispatchKey::FuncTorchDynamicLayerFrontMode}) {
    m.impl("rnnt_loss", torch::dispatch(key, TORCH_FN(loss_of_logits)));
    m.impl("joint_rnnt_loss", torch::dispatch(key, TORCH_FN(loss_of_joiner)));
    m.impl("linear_ctc_loss", torch::dispatch(key, TORCH_FN(loss_of_frames)));
  }

  m.def(
      "_arc_classes(str loss, Tensor grid, Tensor targets, Tensor lengths, Tensor target_lengths, "
      "SymInt columns, SymInt classes, int blank, int? longest) -> (Tensor, Tensor, Tensor)");
  m.def("_frame_logits(Tensor input, Tensor weight, Tensor? bias) -> Tensor");
  m.impl("_frame_logits",
         torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, TORCH_FN(at::linear)));
  const std::string source =
      "Tensor input, Tensor? predicted, Tensor? weight, Tensor? bias, Tensor extents, Tensor "
      "classes, Tensor? seed, str activation, float dropout, bool normalize, float clamp, int? "
      "cells";
  m.def(("_arc_scores(" + source + ") -> (Tensor, Tensor)").c_str());
  m.def(("_arc_scores_backward(Tensor grad_scores, Tensor scores, Tensor softmaxes, " + source +
         ", bool[4] needs) -> (Tensor, Tensor, Tensor, Tensor)")
            .c_str());
  m.def(
      "_transducer_lattice(Tensor scores, Tensor extents, float fastemit, bool coarse, bool save) "
      "-> (Tensor, "
      "Tensor)");
}

TORCH_LIBRARY_IMPL(seqfuse, Meta, m) { ops::TransducerKernels::register_in(m); }

}  // namespace seqfuse
