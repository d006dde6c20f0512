// What surrounds every backend's CTC kernels: checks, allocation and empty batches. A backend has
// `static void run(Problem&, const CtcViews&)` for each problem, and is registered by
//
//   TORCH_LIBRARY_IMPL(seqfuse, CPU, m) { drivers::CtcKernels<Backend>::register_in(m); }
//
// The backend `void` only allocates, with sizes that may be symbolic.
#pragma once

#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <limits>
#include <tuple>
#include <type_traits>

#include "args/common.h"
#include "args/ctc.h"
#include "core/ctc_problems.h"
#include "drivers/tensor_data.h"

namespace seqfuse::drivers {

template <class Backend>
class CtcKernels {
 public:
  static void register_in(torch::Library& library) {
    library.impl("_ctc_loss", TORCH_FN(loss));
    library.impl("_ctc_loss_backward", TORCH_FN(gradient));
    library.impl("ctc_greedy_decode", TORCH_FN(greedy_decode));
    library.impl("ctc_align", TORCH_FN(align));
    library.impl("ctc_beam_search", TORCH_FN(beam_search));
    library.impl("edit_distance", TORCH_FN(edit_distance));
  }

 private:
  using CtcCall = args::CtcCall;
  using CtcViews = args::CtcViews;
  using Tensor = at::Tensor;
  using SixTensors = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor>;
  static constexpr bool kComputes = !std::is_void_v<Backend>;

  static std::tuple<Tensor, Tensor, Tensor> loss(const Tensor& scores, const Tensor& targets,
                                                 const Tensor& input_lengths,
                                                 const Tensor& target_lengths, int64_t blank,
                                                 int64_t reduction, bool zero_infinity,
                                                 bool normalize, bool /*stock_gradient*/,
                                                 std::optional<int64_t> longest, bool save,
                                                 int64_t padding) {
    const Tensor own = padding > 0 ? scores.slice(2, 0, -padding) : scores;
    const CtcCall call = args::check_ctc_lattice("ctc_loss", own, targets, input_lengths,
                                                 target_lengths, blank, normalize, longest);
    args::check_ctc_reduction(reduction);
    Tensor result = at::empty_symint(loss_shape(call, reduction), call.real_options());
    Tensor workspace = at::empty_symint(
        {ctc_workspace_size(call.steps(), call.batch(), call.width, save)}, call.real_options());
    Tensor kept = at::empty_symint({save ? call.batch() : 0, call.width + kCtcKeptLengths},
                                   scores.options().dtype(at::kInt));
    if constexpr (kComputes) {
      CtcLossProblem problem{{},
                             {},
                             CtcReduction(reduction),
                             zero_infinity,
                             save,
                             workspace.data_ptr(),
                             kept.data_ptr<int32_t>()};
      const CtcViews views(call, problem.scores, &problem.targets);
      if (problem.scores.batch > 0) {
        Backend::run(problem, views, result.data_ptr());
      } else {
        const bool is_mean = problem.reduction == CtcReduction::kMean;
        result.fill_(is_mean ? std::numeric_limits<double>::quiet_NaN() : 0);
      }
    }
    return {std::move(result), std::move(workspace), std::move(kept)};
  }

  static Tensor gradient(const Tensor& upstream, const Tensor& workspace, const Tensor& kept,
                         const Tensor& scores, int64_t blank, int64_t reduction, bool normalize,
                         bool stock_gradient) {
    const CtcCall call = args::check_ctc_kept(scores, kept, blank, normalize);
    args::check_ctc_reduction(reduction);
    check_real(call, "grad_output", upstream, loss_shape(call, reduction));
    // Batch-first scores get a batch-first gradient.
    const bool batch_first = scores.sym_stride(0) < scores.sym_stride(1);
    const auto sizes = scores.sym_sizes();
    Tensor result =
        batch_first
            ? at::empty_symint({sizes[1], sizes[0], sizes[2]}, scores.options()).transpose_(0, 1)
            : at::empty_symint(sizes, scores.options());
    if constexpr (kComputes) {
      check_real(call, "workspace", workspace,
                 {ctc_workspace_size(call.steps(), call.batch(), call.width, true)});
      const Tensor saved = dense_and_aligned(workspace);
      CtcGradientProblem problem{{{},
                                  {},
                                  CtcReduction(reduction),
                                  false,
                                  true,
                                  const_cast<void*>(saved.const_data_ptr()),
                                  nullptr},
                                 upstream.const_data_ptr(),
                                 upstream.dim() == 1 ? upstream.stride(0) : 0,
                                 {result.data_ptr(), result.stride(0), result.stride(1)},
                                 normalize || stock_gradient};
      const CtcViews views(call, kept, problem.loss.scores, problem.loss.targets);
      if (result.numel() > 0) Backend::run(problem, views);
    }
    return result;
  }

  static SixTensors greedy_decode(const Tensor& scores, const std::optional<Tensor>& input_lengths,
                                  int64_t blank, bool normalize) {
    const CtcCall call =
        args::check_ctc_scores("ctc_greedy_decode", scores, input_lengths, blank, normalize);
    PathTensors out(call, call.steps());
    Tensor tokens = at::empty_symint({call.batch(), call.steps()}, call.integer_options());
    Tensor lengths = at::empty_symint({call.batch()}, call.integer_options());
    if constexpr (kComputes) {
      CtcGreedyProblem problem{{},
                               out.view(tokens.data_ptr<int64_t>(), lengths.data_ptr<int64_t>())};
      const CtcViews views(call, problem.scores);
      if (problem.scores.batch > 0) Backend::run(problem, views);
    }
    return {tokens, lengths, out.score, out.starts, out.ends, out.confidences};
  }

  static SixTensors align(const Tensor& scores, const Tensor& targets, const Tensor& input_lengths,
                          const Tensor& target_lengths, int64_t blank, bool normalize) {
    TORCH_CHECK(targets.dim() == 2, "ctc_align: targets has shape ", targets.sym_sizes(),
                ", but needs to be padded to (N, S)");
    const CtcCall call = args::check_ctc_lattice("ctc_align", scores, targets, input_lengths,
                                                 target_lengths, blank, normalize);
    PathTensors out(call, targets.sym_size(1));
    if constexpr (kComputes) {
      CtcAlignProblem problem{{}, {}, out.view(nullptr, nullptr)};
      const CtcViews views(call, problem.scores, &problem.targets);
      if (problem.scores.batch > 0) Backend::run(problem, views);
    }
    return {out.path, out.frame_scores, out.score, out.starts, out.ends, out.confidences};
  }

  static std::tuple<Tensor, Tensor, Tensor> beam_search(const Tensor& scores,
                                                        const std::optional<Tensor>& input_lengths,
                                                        int64_t blank, int64_t beam_width,
                                                        int64_t nbest, bool normalize) {
    const CtcCall call =
        args::check_ctc_scores("ctc_beam_search", scores, input_lengths, blank, normalize);
    args::check_ctc_beam(call.op, beam_width, nbest);
    Tensor tokens = at::empty_symint({call.batch(), nbest, call.steps()}, call.integer_options());
    Tensor lengths = at::empty_symint({call.batch(), nbest}, call.integer_options());
    Tensor beam_scores = at::empty_symint({call.batch(), nbest}, call.real_options());
    if constexpr (kComputes) {
      CtcBeamProblem problem{{},
                             static_cast<int>(beam_width),
                             static_cast<int>(nbest),
                             tokens.data_ptr<int64_t>(),
                             lengths.data_ptr<int64_t>(),
                             beam_scores.data_ptr()};
      const CtcViews views(call, problem.scores);
      if (problem.scores.batch > 0) Backend::run(problem, views);
    }
    return {tokens, lengths, beam_scores};
  }

  static Tensor edit_distance(const Tensor& a, const Tensor& b, const Tensor& a_lengths,
                              const Tensor& b_lengths) {
    args::check_edit_distance(a, b, a_lengths, b_lengths);
    Tensor distances = at::empty_symint({a.sym_size(0)}, a.options().dtype(at::kLong));
    if constexpr (kComputes) {
      EditDistanceProblem problem{{}, {}, 0, distances.data_ptr<int64_t>()};
      const CtcViews views(a, b, a_lengths, b_lengths, problem);
      if (problem.batch > 0) Backend::run(problem, views);
    }
    return distances;
  }

  struct PathTensors {
    PathTensors(const CtcCall& call, const c10::SymInt& capacity)
        : path(at::empty_symint({call.batch(), call.steps()}, call.integer_options())),
          frame_scores(at::empty_symint({call.batch(), call.steps()}, call.real_options())),
          score(at::empty_symint({call.batch()}, call.real_options())),
          starts(at::empty_symint({call.batch(), capacity}, call.integer_options())),
          ends(at::empty_symint({call.batch(), capacity}, call.integer_options())),
          confidences(at::empty_symint({call.batch(), capacity}, call.real_options())) {}

    CtcPathOutputs view(int64_t* tokens, int64_t* lengths) const {
      return {path.data_ptr<int64_t>(),
              frame_scores.data_ptr(),
              score.data_ptr(),
              tokens,
              lengths,
              starts.data_ptr<int64_t>(),
              ends.data_ptr<int64_t>(),
              confidences.data_ptr(),
              starts.size(1)};
    }

    Tensor path, frame_scores, score, starts, ends, confidences;
  };

  static c10::SymDimVector loss_shape(const CtcCall& call, int64_t reduction) {
    if (CtcReduction(reduction) == CtcReduction::kNone) return {call.batch()};
    return {};
  }

  static void check_real(const CtcCall& call, const char* name, const Tensor& tensor,
                         c10::SymIntArrayRef shape) {
    args::check_dtype(call.op, name, tensor, args::accumulator_type(call.scores.scalar_type()));
    args::check_device(call.op, name, tensor, call.scores.device());
    args::check_shape(call.op, name, tensor, shape);
  }
};

}  // namespace seqfuse::drivers
