// Takes features through an output layer to their arcs' scores, and back, a piece of the cells at a
// time, so that the logits never exist whole. The products are PyTorch's. Beside the `run` of
// drivers/transducer.h, the backend has
//
//   piece_type(dtype)                   in which it multiplies
//   add_product(sum, a, b)              adds a·b to `sum`, which is of their accumulator
//   piece_rows(row_bytes, all_bytes)    the most rows of a piece
//   List(grid, gradient, most)          the cells in use, of which there are at most `most`. It may
//                                       leave out those that do not matter to a `gradient`
//
// A list has `cells()`, which end with negative ones up to a `size()` that is a multiple of 64, and
// a `run` for each problem of core/joiner.h.
#pragma once

#include <ATen/ops/addmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/zeros_like.h>

#include "core/integer.h"
#include "drivers/transducer_layer.h"
#include "runtime/plan_hooks.h"

namespace seqfuse::drivers {

template <class Backend>
class Pieces : LayerOperands {
 public:
  Pieces(const args::ArcCall& call, const ArcGrid& grid)
      : LayerOperands(call, grid, Backend::piece_type(call.input.scalar_type()),
                      padded(call.input.size(2)), padded(grid.class_count)) {}

  void forward(ArcScores problem) const {
    const List list(grid_, nullptr, most_cells());
    for_each_piece(
        list, piece_rows(list),
        [&](const JoinerPiece& piece, const at::Tensor& /*features*/, const at::Tensor& logits) {
          problem.rows = rows_of(piece, logits);
          Backend::run(problem);
        });
  }

  // The results have the accumulator's dtype, and padded sizes.
  ArcGradients backward(ArcGradient problem, at::Tensor upstream, ArcNeeds needs) const {
    // In float16, most of a softmax's gradient would underflow before the products have summed it.
    at::Tensor unit;
    if (type_ == at::kHalf && upstream.numel() > 0) {
      unit = upstream.abs().nan_to_num_(0, 0).max().clamp_min_(1e-30).div_(16);
      upstream = upstream.div(unit);
      problem.scores = upstream.mutable_data_ptr();
    }
    const List list(grid_, &problem, most_cells());
    problem.negligible = 0;  // the list has spent it
    const int64_t rows = piece_rows(list);
    const auto sums = weight_.options().dtype(args::accumulator_type(type_));
    const bool needs_inputs = needs[0] || needs[1];
    const auto zeros_like = [&](const at::Tensor& like, bool is_needed) {
      return is_needed && like.defined() ? at::zeros_like(like, sums) : at::Tensor();
    };
    const ArcGradients totals{zeros_like(encoded_, needs_inputs),
                              zeros_like(predicted_, needs_inputs), zeros_like(weight_, needs[2]),
                              zeros_like(bias_, needs[3])};
    const at::Tensor all_grad_logits = at::empty({rows, classes_}, weight_.options());
    all_grad_logits.slice(1, grid_.class_count).zero_();
    problem.result = all_grad_logits.mutable_data_ptr();
    problem.result_stride = classes_;
    for_each_piece(
        list, rows, [&](const JoinerPiece& piece, at::Tensor features, const at::Tensor& logits) {
          problem.rows = rows_of(piece, logits);
          Backend::run(problem);
          const at::Tensor grad_logits = all_grad_logits.slice(0, 0, piece.count);
          if (needs[2]) Backend::add_product(totals[2], grad_logits.t(), features);
          if (totals[3].defined())
            totals[3].add_(grad_logits.sum(0, false, totals[3].scalar_type()));
          if (!needs_inputs) return;
          at::mm_out(features, grad_logits, weight_);
          list.run(JoinerGradient{piece, feature_rows(totals[0]), feature_rows(totals[1])});
        });
    for (const at::Tensor& total : totals) {
      if (unit.defined() && total.defined()) total.mul_(unit);
    }
    return totals;
  }

 private:
  using List = typename Backend::List;

  // cuBLAS is several times slower on an odd size, and can leave out a short end of a long sum.
  static int64_t padded(int64_t size) {
    if (size <= 512) return round_up(size, 16);
    return round_up(size, size <= 2048 ? 32 : 64);
  }

  static LogitRows rows_of(const JoinerPiece& piece, const at::Tensor& logits) {
    return {logits.const_data_ptr(), piece.dtype, piece.count, piece.cells, 0, 0, logits.stride(0)};
  }

  int64_t piece_rows(const List& list) const {
    const int64_t row_bytes = (features_ + classes_) * int64_t(c10::elementSize(type_));
    // Backward holds two of each row.
    const int64_t most =
        plan_overrides(call_.op())
            .value_or("rows", Backend::piece_rows(2 * row_bytes, grid_.cells() * row_bytes));
    const int64_t count = std::max<int64_t>(list.size(), 1);
    const int64_t rows = round_up(ceil_div(count, ceil_div(count, std::max<int64_t>(most, 1))), 64);
    report_plan(call_.op(), [&] {
      return c10::str("D=", features_, " V=", classes_, ", ", list.size(),
                      " cells: general rows=", rows);
    });
    return rows;
  }

  void for_each_piece(const List& list, int64_t rows, const auto& body) const {
    const at::Tensor all_features = at::empty({rows, features_}, weight_.options());
    const at::Tensor all_logits = at::empty({rows, classes_}, weight_.options());
    for (int64_t first = 0; first < list.size(); first += rows) {
      const JoinerPiece piece =
          joiner_piece(list.cells() + first, std::min(rows, list.size() - first),
                       all_features.mutable_data_ptr(), features_);
      list.run(piece);
      const at::Tensor features = all_features.slice(0, 0, piece.count);
      at::Tensor logits = all_logits.slice(0, 0, piece.count);
      if (bias_.defined()) {
        at::addmm_out(logits, bias_, features, weight_.t());
      } else {
        at::mm_out(logits, features, weight_.t());
      }
      body(piece, features, logits);
    }
  }
};

}  // namespace seqfuse::drivers
