// The fused path's loop over pieces, for op.cpp. The host launches enough pieces for every cell,
// and the kernels of one that the list does not reach end at once.
#pragma once

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros_like.h>
#include <c10/cuda/CUDAStream.h>

#include "cuda/common/workspace.h"
#include "cuda/transducer/kernels.h"
#include "drivers/transducer_layer.h"
#include "runtime/plan_hooks.h"

namespace seqfuse::cuda::transducer {

// The List of drivers/transducer_pieces.h. Given the dtype of the logits' gradient, it has pulls.
class DeviceList {
 public:
  DeviceList(const ArcGrid& grid, const ArcGradient* gradient, int64_t most,
             std::optional<at::ScalarType> pulled = {}) {
    const int64_t size = round_up(most, kTileRows);
    const auto [cells, spans, totals, pulls] = workspace_.allocate_together(
        size * sizeof(int32_t), sizeof(FrameSpan) * grid.batch * grid.frames,
        (1 + CellList::kMostBlocks) * sizeof(ListTotals),
        pulled ? size * sizeof(Softmax<float>) : 0);
    list_ = {size, static_cast<int32_t*>(cells), static_cast<FrameSpan*>(spans),
             static_cast<ListTotals*>(totals),
             pulled ? static_cast<Softmax<float>*>(pulls) : nullptr};
    list_cells(grid, gradient, list_, pulled == at::kHalf, stream_);
  }

  const CellList& list() const { return list_; }
  const int32_t* cells() const { return list_.cells; }
  int64_t size() const { return list_.size; }

  void run(const JoinerPiece& piece) const { join(piece, rows_of(piece), /*fills=*/true, stream_); }
  void run(const JoinerGradient& piece) const { transducer::run(piece, rows_of(piece), stream_); }

 private:
  ListPiece rows_of(const JoinerPiece& piece) const {
    return {list_, piece.cells - cells(), int(piece.count)};
  }

  Workspace workspace_;
  CellList list_{};
  cudaStream_t stream_ = c10::cuda::getCurrentCUDAStream();
};

class FusedPieces : drivers::LayerOperands {
 public:
  FusedPieces(const args::ArcCall& call, const ArcGrid& grid)
      : LayerOperands(call, grid, call.input.scalar_type(), round_up(call.input.size(2), 8),
                      grid.class_count),
        plan_(make_plan({grid.cells(), most_cells(), int(features_), grid.class_count, grid.arcs,
                         call.is_transducer()},
                        device_limits(), plan_overrides(call.op()))) {
    report_plan(call.op(), [&] {
      return c10::str("D=", features_, " V=", classes_, ", ", most_cells(),
                      " cells: ", describe(plan_));
    });
  }

  void forward(const ArcScores& problem) const {
    const DeviceList list(grid_, nullptr, most_cells());
    const int64_t rows = plan_.forward_rows,
                  parts = ceil_div(classes_, plan_.scores.width * plan_.scores.run);
    Workspace workspace;
    const auto [summaries, arc_logits] = workspace.allocate_together(
        parts * rows * sizeof(float2), rows * grid_.arcs * sizeof(float));
    const LogitDigest digest{int(parts), static_cast<float2*>(summaries),
                             static_cast<float*>(arc_logits)};
    for_each_piece(list, rows, [&](const LayerPiece& piece, const JoinerPiece& /*joiner*/) {
      digest_logits(piece, plan_.scores, grid_, digest, stream_);
      score_digest(piece.rows, digest, problem, stream_);
    });
  }

  // The results have the operands' sizes.
  drivers::ArcGradients backward(const ArcGradient& problem, const at::Tensor& scores,
                                 drivers::ArcNeeds needs) const {
    const drivers::ArcGradients operands{encoded_, predicted_, weight_, bias_};
    drivers::ArcGradients results, sums;
    if (most_cells() == 0) {
      for (size_t i = 0; i < needs.size(); ++i)
        results[i] = needs[i] ? at::zeros_like(operands[i]) : at::Tensor();
      return results;
    }
    const DeviceList list(grid_, &problem, most_cells(), type_);
    const auto floats = weight_.options().dtype(at::kFloat);
    if (!predicted_.defined()) {
      if (needs[0]) results[0] = at::zeros_like(encoded_);
    } else if (needs[0] || needs[1]) {
      for (const int i : {0, 1}) sums[i] = at::zeros_like(operands[i], floats);
    }
    const int splits = plan_.grad_weight.splits;
    if (needs[2] || needs[3]) sums[2] = at::empty({splits, classes_, features_}, floats);
    if (needs[3]) sums[3] = at::empty({splits * ceil_div(features_, kTileRows), classes_}, floats);
    add_gradients(list, problem, scores, sums, results[0]);

    std::array<PartialSums, 4> partial{};
    for (size_t i = 0; i < needs.size(); ++i) {
      if (!needs[i] || !sums[i].defined()) continue;
      results[i] = at::empty_like(operands[i]);
      partial[i] = {sums[i].const_data_ptr<float>(), int(sums[i].numel() / results[i].numel()),
                    results[i].numel(), results[i].mutable_data_ptr()};
    }
    round_sums(partial, args::dtype_of(type_), list.list(), stream_);
    return results;
  }

 private:
  // Whole cache lines.
  static Matrix allocate(Workspace& workspace, int64_t rows, int64_t columns) {
    const int64_t stride = round_up(columns, columns <= 32 ? 16 : 64);
    return {workspace.allocate(rows * stride * 2), rows, columns, stride};
  }

  void add_gradients(const DeviceList& list, const ArcGradient& problem, const at::Tensor& scores,
                     const drivers::ArcGradients& sums, const at::Tensor& frames) const {
    Workspace workspace;
    const Matrix grad_logits = allocate(workspace, plan_.backward_rows, classes_);
    const WeightSums weight_sums{static_cast<float*>(drivers::mutable_data_or_null(sums[2])),
                                 static_cast<float*>(drivers::mutable_data_or_null(sums[3]))};
    for_each_piece(
        list, plan_.backward_rows, [&](const LayerPiece& piece, const JoinerPiece& joiner) {
          pull_logits(piece, plan_.grad_logits, grad_logits, stream_);
          push_arcs(piece, problem, scores.const_data_ptr(), grad_logits, stream_);
          if (sums[2].defined())
            sum_weight_gradient(piece, plan_.grad_weight, grad_logits, weight_sums, stream_);
          if (!sums[0].defined() && !frames.defined()) return;
          differentiate_features(piece, plan_.grad_features, grad_logits, grid_,
                                 drivers::feature_rows(frames), stream_);
          if (sums[0].defined())
            list.run(JoinerGradient{joiner, drivers::feature_rows(sums[0]),
                                    drivers::feature_rows(sums[1])});
        });
  }

  void for_each_piece(const DeviceList& list, int64_t size, const auto& body) const {
    Workspace workspace;
    const Matrix features = allocate(workspace, size, features_);
    const Matrix weight{const_cast<void*>(weight_.const_data_ptr()), classes_, features_,
                        features_};
    for (int64_t first = 0; first < list.size(); first += size) {
      const ListPiece rows{list.list(), first, int(std::min(size, list.size() - first))};
      const JoinerPiece joiner =
          joiner_piece(rows.cells(), rows.size, features.data, features.stride);
      join(joiner, rows, /*fills=*/false, stream_);
      body(LayerPiece{rows, joiner.dtype, features, weight, drivers::data_or_null(bias_)}, joiner);
    }
  }

  Plan plan_;
  cudaStream_t stream_ = c10::cuda::getCurrentCUDAStream();
};

}  // namespace seqfuse::cuda::transducer
