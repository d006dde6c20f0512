#include <ATen/Context.h>

#include "cuda/common/device_limits.h"
#include "cuda/ctc/torch_session.h"
#include "cuda/transducer/kernels.h"
#include "cuda/transducer/torch_fused.h"
#include "drivers/transducer.h"
#include "drivers/transducer_pieces.h"

namespace seqfuse::cuda::transducer {
namespace {

bool is_fused(const args::ArcCall& call) {
  return call.normalize && call.clamp <= 0 &&
         can_fuse(args::dtype_of(call.input), device_limits(), plan_overrides(call.op()));
}

struct Backend {
  using List = DeviceList;

  static at::ScalarType piece_type(at::ScalarType type) { return type; }

  static void add_product(const at::Tensor& sum, const at::Tensor& a, const at::Tensor& b) {
    // Where PyTorch has a float32 product of 16-bit factors.
    const bool is_mixed =
        a.scalar_type() == at::kHalf
            ? !at::globalContext().allowFP16AccumulationCuBLAS()
            : a.scalar_type() == at::kBFloat16 && device_limits().architecture >= 80;
    is_mixed ? sum.add_(at::mm(a, b, at::kFloat))
             : sum.addmm_(a.to(sum.scalar_type()), b.to(sum.scalar_type()));
  }

  // A piece takes about ten launches, so a large problem gets large ones.
  static int64_t piece_rows(int64_t row_bytes, int64_t all_bytes) {
    return std::clamp<int64_t>(all_bytes / 8, 32 << 20, 512 << 20) / row_bytes;
  }

  static void score_layer(const args::ArcCall& call, const ArcScores& problem) {
    is_fused(call) ? FusedPieces(call, problem.grid).forward(problem)
                   : drivers::Pieces<Backend>(call, problem.grid).forward(problem);
  }

  static drivers::ArcGradients differentiate_layer(const args::ArcCall& call,
                                                   const ArcGradient& problem,
                                                   const drivers::ArcTables& tables,
                                                   drivers::ArcNeeds needs) {
    return is_fused(call) ? FusedPieces(call, problem.grid)
                                .backward(problem, tables.scores.contiguous(), needs)
                          : drivers::Pieces<Backend>(call, problem.grid)
                                .backward(problem, tables.gradient, needs);
  }

  static void run(const ArcClassesProblem& problem, const args::CtcViews& views) {
    const ctc::Session session(views);
    transducer::run(problem, session.stream());
  }

  static void run(const TransducerProblem& problem) {
    Workspace workspace;
    void* paths = workspace.allocate(problem.grid.cells() * (problem.gradient == nullptr ? 8 : 16));
    transducer::run(problem, static_cast<double*>(paths), c10::cuda::getCurrentCUDAStream());
  }

  static void run(const auto& problem) {
    transducer::run(problem, c10::cuda::getCurrentCUDAStream());
  }
};

}  // namespace

TORCH_LIBRARY_IMPL(seqfuse, CUDA, m) { drivers::TransducerKernels<Backend>::register_in(m); }

}  // namespace seqfuse::cuda::transducer
