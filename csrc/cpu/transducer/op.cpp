#include "cpu/common/parallel.h"
#include "cpu/transducer/kernels.h"
#include "drivers/transducer.h"
#include "drivers/transducer_pieces.h"

namespace seqfuse::cpu::transducer {
namespace {

struct Backend {
  static at::ScalarType piece_type(at::ScalarType type) { return args::accumulator_type(type); }

  static void add_product(const at::Tensor& sum, const at::Tensor& a, const at::Tensor& b) {
    sum.addmm_(a, b);
  }

  // Within the cache, unless the products need more rows to pay for reading the weight.
  static int64_t piece_rows(int64_t row_bytes, int64_t /*all_bytes*/) {
    return std::max<int64_t>((int64_t{thread_count()} << 20) / row_bytes, 512);
  }

  class List {
   public:
    List(const ArcGrid& grid, const ArcGradient* gradient, int64_t most)
        : cells_(at::empty({round_up(most, 64)}, at::kInt)) {
      auto* const cells = cells_.mutable_data_ptr<int32_t>();
      int64_t count = 0;
      for (int n = 0; n < grid.batch; ++n) {
        for (int t = 0; t < grid.frames_of(n); ++t) {
          for (int u = 0; u < grid.columns_of(n) && count < most; ++u) {
            const ArcCell cell{grid.index_of(n, t, u), n, t, u};
            if (gradient == nullptr || gradient->matters(cell)) cells[count++] = cell.index;
          }
        }
      }
      std::fill(cells + count, cells + round_up(count, 64), -1);
      cells_ = cells_.slice(0, 0, round_up(count, 64));
    }

    const int32_t* cells() const { return cells_.const_data_ptr<int32_t>(); }
    int64_t size() const { return cells_.numel(); }
    void run(const auto& piece) const { Backend::run(piece); }

   private:
    at::Tensor cells_;
  };

  static void score_layer(const args::ArcCall& call, const ArcScores& problem) {
    drivers::Pieces<Backend>(call, problem.grid).forward(problem);
  }

  static drivers::ArcGradients differentiate_layer(const args::ArcCall& call,
                                                   const ArcGradient& problem,
                                                   const drivers::ArcTables& tables,
                                                   drivers::ArcNeeds needs) {
    return drivers::Pieces<Backend>(call, problem.grid).backward(problem, tables.gradient, needs);
  }

  static void run(const ArcClassesProblem& problem, const args::CtcViews& /*views*/) {
    for (int64_t sample = 0; sample < problem.scores.batch; ++sample)
      problem.fill(sample, 0, 1, [] {});
  }

  static void run(const auto& problem) {
    with_isa([&]<Isa isa>() { transducer::run<isa>(problem); });
  }
};

}  // namespace

TORCH_LIBRARY_IMPL(seqfuse, CPU, m) { drivers::TransducerKernels<Backend>::register_in(m); }

}  // namespace seqfuse::cpu::transducer
