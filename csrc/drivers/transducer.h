// What surrounds every backend's kernels for the transducer and for CTC with its output layer. A
// backend has a static `run` for each problem of core/arc_*.h and transducer_lattice.h. For logits
// that come from an output layer, it has
//
//   score_layer(call, problem)
//   differentiate_layer(call, problem, tables, needs)    whose results may be padded, and wider
//
// The backend `void` only allocates, with sizes that may be symbolic.
#pragma once

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <tuple>
#include <type_traits>

#include "core/transducer_lattice.h"
#include "drivers/transducer_layer.h"

namespace seqfuse::drivers {

template <class Backend>
struct TransducerKernels {
  using Tensor = at::Tensor;
  using OptionalTensor = std::optional<Tensor>;
  static constexpr bool kComputes = !std::is_void_v<Backend>;

  // The extents and the classes of core/arc_grid.h, and CTC's target in terms of them.
  static std::tuple<Tensor, Tensor, Tensor> arc_classes(
      std::string_view name, const Tensor& grid, const Tensor& targets, const Tensor& lengths,
      const Tensor& target_lengths, c10::SymInt columns, c10::SymInt class_count, int64_t blank,
      std::optional<int64_t> longest) {
    const ArcLoss loss = args::find_arc_loss(name);
    const args::CtcCall call = args::check_arc_targets(loss, grid, targets, lengths, target_lengths,
                                                       class_count, blank, longest);
    const bool is_ctc = loss == ArcLoss::kLinearCtc;
    TORCH_CHECK(is_ctc ? columns == 1 : columns > 0 && columns < 1 << 30, call.op, ": columns is ",
                columns);
    const auto integers = grid.options().dtype(at::kInt);
    const c10::SymInt arcs = is_ctc ? class_count.min(call.width + 2) : 2;
    const Tensor extents = at::empty_symint({call.batch(), 2}, integers);
    const Tensor classes = at::empty_symint({call.batch(), columns, arcs}, integers);
    const Tensor arc_targets =
        at::empty_symint({call.batch(), is_ctc ? call.width + 2 : 0}, integers);
    if constexpr (kComputes) {
      ArcClassesProblem problem{loss,
                                {},
                                {},
                                int(classes.size(1)),
                                int(classes.size(2)),
                                extents.mutable_data_ptr<int32_t>(),
                                classes.mutable_data_ptr<int32_t>(),
                                arc_targets.mutable_data_ptr<int32_t>()};
      const args::CtcViews views(call, problem.scores, &problem.targets);
      for (int64_t n = 0; target_lengths.is_cpu() && n < problem.scores.batch; ++n)
        problem.check_columns(n, args::Raise{call.op});
      if (problem.scores.batch > 0) Backend::run(problem, views);
    }
    return {extents, classes, arc_targets};
  }

  // The arcs' scores, which are 0 where there is none, and each cell's Softmax.
  static std::tuple<Tensor, Tensor> arc_scores(const Tensor& input, const OptionalTensor& predicted,
                                               const OptionalTensor& weight,
                                               const OptionalTensor& bias, const Tensor& extents,
                                               const Tensor& classes, const OptionalTensor& seed,
                                               std::string_view activation, double dropout,
                                               bool normalize, double clamp,
                                               std::optional<int64_t> cells) {
    args::ArcCall call = args::check_arc_call(input, predicted, weight, bias, extents, classes,
                                              seed, activation, dropout, normalize, clamp, cells);
    ArcScores problem{};
    if constexpr (kComputes) problem = describe(call);
    const Tensor scores = at::zeros_symint(call.shape_with(classes.sym_size(2)),
                                           input.options().dtype(call.score_type()));
    const Tensor softmaxes = at::zeros_symint(
        call.shape_with(2), input.options().dtype(args::accumulator_type(input.scalar_type())));
    if constexpr (kComputes) {
      if (scores.numel() == 0) return {scores, softmaxes};
      const Guard guard(input);
      problem.scores = scores.mutable_data_ptr();
      problem.softmaxes = softmaxes.mutable_data_ptr();
      if (call.weight.defined()) {
        Backend::score_layer(call, problem);
      } else {
        Backend::run(problem);
      }
    }
    return {scores, softmaxes};
  }

  static std::tuple<Tensor, Tensor, Tensor, Tensor> arc_scores_backward(
      const Tensor& grad_scores, const Tensor& scores, const Tensor& softmaxes, const Tensor& input,
      const OptionalTensor& predicted, const OptionalTensor& weight, const OptionalTensor& bias,
      const Tensor& extents, const Tensor& classes, const OptionalTensor& seed,
      std::string_view activation, double dropout, bool normalize, double clamp,
      std::optional<int64_t> cells, ArcNeeds needs) {
    args::ArcCall call = args::check_arc_call(input, predicted, weight, bias, extents, classes,
                                              seed, activation, dropout, normalize, clamp, cells);
    args::check_table(call.op(), "grad_scores", grad_scores, call.shape_with(classes.sym_size(2)),
                      call.score_type(), input);
    args::check_table(call.op(), "scores", scores, grad_scores.sym_sizes(), call.score_type(),
                      input);
    args::check_table(call.op(), "softmaxes", softmaxes, call.shape_with(2),
                      args::accumulator_type(input.scalar_type()), input);
    const ArcGradients sources{input, call.predicted, call.weight, call.bias};
    for (size_t i = 0; i < needs.size(); ++i) needs[i] = needs[i] && sources[i].defined();
    ArcGradients results;
    if constexpr (kComputes) {
      const Guard guard(input);
      results = compute_gradients(call, grad_scores, scores, softmaxes, needs);
    } else {
      for (size_t i = 0; i < needs.size(); ++i)
        results[i] = needs[i] ? empty_gradient(sources[i]) : Tensor();
    }
    return {results[0], results[1], results[2], results[3]};
  }

  // Each sample's loss and, if `save` is set, its gradient.
  static std::tuple<Tensor, Tensor> lattice(const Tensor& scores, const Tensor& extents,
                                            double fastemit, bool coarse, bool save) {
    args::check_transducer_lattice(scores, extents, fastemit);
    const Tensor losses = at::empty_symint({scores.sym_size(0)}, scores.options());
    const Tensor gradient = save ? at::empty_symint(scores.sym_sizes(), scores.options())
                                 : at::empty({0}, scores.options());
    if constexpr (kComputes) {
      if (losses.numel() == 0) return {losses, gradient};
      const Guard guard(scores);
      const Tensor dense_scores = dense_and_aligned(scores), dense_extents = extents.contiguous();
      Backend::run(TransducerProblem{
          args::make_arc_grid("rnnt_loss", scores.sizes(), 0, dense_extents, {}),
          dense_scores.const_data_ptr<double>(), 1 + fastemit, losses.mutable_data_ptr<double>(),
          static_cast<double*>(mutable_data_or_null(gradient)), coarse});
    }
    return {losses, gradient};
  }

  static void register_in(torch::Library& library) {
    library.impl("_arc_classes", TORCH_FN(arc_classes));
    library.impl("_arc_scores", TORCH_FN(arc_scores));
    library.impl("_arc_scores_backward", TORCH_FN(arc_scores_backward));
    library.impl("_transducer_lattice", TORCH_FN(lattice));
  }

 private:
  struct Guard {
    explicit Guard(const Tensor& like) : device(like.device()) {}

    c10::DeviceGuard device;
    c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
  };

  // All but the results. It puts into `call` the copies that it has to make.
  static ArcScores describe(args::ArcCall& call) {
    call.extents = call.extents.contiguous();
    call.arc_classes = call.arc_classes.contiguous();
    const c10::SymDimVector shape = call.shape_with(call.arc_classes.size(2));
    const ArcGrid grid =
        args::make_arc_grid(call.op(), C10_AS_INTARRAYREF_SLOW(shape), call.classes().expect_int(),
                            call.extents, call.arc_classes);
    LogitRows rows{};
    if (!call.weight.defined()) {
      if (call.input.stride(3) != 1) call.input = call.input.contiguous();
      const at::IntArrayRef strides = call.input.strides();
      rows = {call.input.const_data_ptr(),
              args::dtype_of(call.input),
              grid.cells(),
              nullptr,
              strides[0],
              strides[1],
              strides[2]};
    }
    return {grid, rows, call.normalize, call.is_transducer(), nullptr, nullptr};
  }

  // Contiguous, but that (N, ·, D) features may be time-first.
  static Tensor empty_gradient(const Tensor& source) {
    return at::empty_like(
        source, source.dim() == 3 ? at::MemoryFormat::Preserve : at::MemoryFormat::Contiguous);
  }

  static ArcGradients compute_gradients(args::ArcCall& call, const Tensor& grad_scores,
                                        const Tensor& scores, const Tensor& given_softmaxes,
                                        ArcNeeds needs) {
    ArcGradient problem{describe(call), nullptr, 0, call.clamp,
                        rounding_of(call.input.scalar_type())};
    const Tensor softmaxes = dense_and_aligned(given_softmaxes);
    const Tensor upstream = grad_scores.contiguous();
    problem.scores = const_cast<void*>(upstream.const_data_ptr());
    problem.softmaxes = const_cast<void*>(softmaxes.const_data_ptr());
    if (!call.weight.defined()) {
      const Tensor result = needs[0] ? empty_gradient(call.input) : Tensor();
      problem.result = mutable_data_or_null(result);
      problem.result_stride = problem.grid.class_count;
      if (problem.result != nullptr) Backend::run(problem);
      return {result};
    }
    const ArcGradients sums =
        Backend::differentiate_layer(call, problem, {upstream, scores}, needs);
    const ArcGradients sources{call.input, call.predicted, call.weight, call.bias};
    ArcGradients results;
    for (size_t i = 0; i < needs.size(); ++i) {
      if (!needs[i]) continue;
      const Tensor &sum = sums[i], &source = sources[i];
      if (sum.dtype() == source.dtype() && sum.sizes() == source.sizes() &&
          sum.strides() == source.strides()) {
        results[i] = sum;
        continue;
      }
      results[i] = empty_gradient(source).copy_(sum.as_strided(source.sizes(), sum.strides()));
    }
    return results;
  }

  // Half the distance from 1 to the next number.
  static double rounding_of(at::ScalarType type) {
    if (type == at::kHalf) return 0x1p-11;
    if (type == at::kBFloat16) return 0x1p-8;
    return type == at::kFloat ? 0x1p-24 : 0x1p-53;
  }
};

}  // namespace seqfuse::drivers
