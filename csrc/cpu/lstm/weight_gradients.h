// The weights' gradients, a chunk at a time. A member's own gates give whole rows of them.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cpu/common/vector_math.h"
#include "cpu/lstm/gates.h"
#include "cpu/lstm/task.h"
#include "cpu/lstm/transposed.h"

namespace seqfuse::cpu::lstm {
inline namespace SEQFUSE_ISA {

template <class Real>
class WeightGradients {
 public:
  WeightGradients(const Layer& layer, const Gradients& gradients, const Plan& plan,
                  const Member& member, Arena& shared, Arena& own)
      : layer_(layer),
        size_(layer.problem),
        gradients_(gradients),
        member_(member),
        units_(member.share(size_.hidden, kBlockUnits)) {
    const int64_t frames = is_needed() ? plan.chunk_frames : 0;
    const int64_t projected_frames = layer.has_projection() ? frames : 0;
    inputs_ = Panels<Real>::take(shared, frames, size_.features);
    hidden_before_ = Panels<Real>::take(shared, frames, size_.outputs);
    cell_outputs_ =
        Matrix<Real>::take(own, std::max<int64_t>(member.most(projected_frames), 1), size_.hidden);
    projected_ = Matrix<Real>::take(own, member.most(projected_frames), size_.outputs);
    unprojected_ =
        Panels<Real>::take(own, projected_frames, member.most(size_.hidden, kBlockUnits));
    strip_ = {own.take<Real>(frames * kBlockUnits), kBlockUnits};
  }

  // The first chunk writes the gradients, even if it is empty, and the others add to them.
  // `grad_hidden` is the gradient of the chunk's projected outputs.
  void add_chunk(const Task& task, const Chunk& chunk, Matrix<Real> gate_gradients,
                 Matrix<Real> grad_hidden) {
    if (!is_needed()) return;
    gather(task, chunk);
    member_.meet();
    const Parameters& to = gradients_.parameters[task.direction()];
    add_products(task, chunk, gate_gradients, inputs_, size_.features, to.input, to.input_bias);
    add_products(task, chunk, gate_gradients, hidden_before_, size_.outputs, to.hidden, {});
    if (layer_.has_projection()) add_projection(task, chunk, grad_hidden, to.projection);
  }

 private:
  // So much of a right operand stays in the L2 cache while all the gates pass by.
  static constexpr int64_t kBandColumns = 1024 / sizeof(Real);

  bool is_needed() const { return static_cast<bool>(gradients_.parameters[0].input); }

  static Matrix<Real> matrix_of(const View& view, const Task& task) {
    return {view(task.group()).as<Real>(), view.inner_stride / static_cast<int64_t>(sizeof(Real))};
  }

  // Computes the cells' output anew from what was saved.
  void recall_output(Real* to, const Task& task, int64_t t, int64_t row, Range units) const {
    const Real* const cells = task.saved(layer_.cells, t, row).template as<Real>();
    with_elements<Real>(task.saved(layer_.gates, t, row), [&](const auto* gates) {
      for (int64_t unit = units.first; unit < units.end(); unit += kLanes<Real>) {
        store(to + (unit - units.first),
              hidden_state(load_gates(gates, saved_place(unit)), tanh(load(cells + unit))));
      }
    });
  }

  // What each frame's gates were computed from: its input, and h before it.
  void gather(const Task& task, const Chunk& chunk) {
    const Range part = member_.share(chunk.frames);
    const Range all_units{0, size_.hidden};
    if (layer_.has_projection()) {
      task.for_each_frame(chunk, part, [&](int64_t i, int64_t t, int64_t row) {
        const int64_t source = task.has_frame(task.before(t), row) ? task.before(t) : t;
        recall_output(cell_outputs_[i - part.first], task, source, row, all_units);
      });
      multiply_unpacked(projected_, {}, cell_outputs_, {task.parameters().projection, nullptr, 0},
                        {part.count, size_.outputs, size_.hidden});
    }
    task.for_each_frame(chunk, part, [&](int64_t i, int64_t t, int64_t row) {
      inputs_.set_row(i, task.frame(layer_.input, t, row), size_.features);
      Row hidden;
      if (task.is_cut(t, row)) {
        hidden = {};
      } else if (!task.has_frame(task.before(t), row)) {
        hidden = task.state(layer_.h_0, row);
      } else if (layer_.has_projection()) {
        hidden = row_of(projected_[i - part.first]);
      } else {
        recall_output(cell_outputs_[0], task, task.before(t), row, all_units);
        hidden = row_of(cell_outputs_[0]);
      }
      hidden_before_.set_row(i, hidden, size_.outputs);
    });
  }

  void add_products(const Task& task, const Chunk& chunk, Matrix<Real> gate_gradients,
                    Panels<Real> right, int64_t columns, const View& weights, const View& bias) {
    for (int64_t band = 0; band < columns; band += kBandColumns) {
      for_each_gate_run(units_, size_.hidden, [&](int64_t column, int64_t row, int64_t count) {
        Real* const sums = bias && band == 0 ? matrix_of(bias, task).data + row : nullptr;
        add_strip(chunk, gate_gradients.from(0, column), right.from(band),
                  matrix_of(weights, task).from(row, band), sums,
                  {count, std::min(kBandColumns, columns - band), chunk.frames});
      });
    }
  }

  void add_projection(const Task& task, const Chunk& chunk, Matrix<Real> grad_hidden,
                      const View& weights) {
    task.for_each_frame(chunk, {0, chunk.frames}, [&](int64_t i, int64_t t, int64_t row) {
      recall_output(cell_outputs_[0], task, t, row, units_);
      unprojected_.set_row(i, row_of(cell_outputs_[0]), units_.count);
    });
    for (int64_t row = 0; row < size_.outputs; row += kBlockUnits) {
      add_strip(chunk, grad_hidden.from(0, row), unprojected_,
                matrix_of(weights, task).from(row, units_.first), nullptr,
                {std::min(kBlockUnits, size_.outputs - row), units_.count, chunk.frames});
    }
  }

  // out += left^T * right for up to kBlockUnits columns of `left`, whose sums go to `sums`.
  void add_strip(const Chunk& chunk, Matrix<Real> left, Panels<Real> right, Matrix<Real> out,
                 Real* sums, Extent extent) {
    const bool adds = chunk.first > 0;
    for (int64_t i = 0; i < extent.rows; i += kLanes<Real>) {
      Vec<Real> total{};
      for (int64_t frame = 0; frame < extent.depth; ++frame) {
        const Vec<Real> values = load(left[frame] + i);
        store(strip_[frame] + i, values);
        total += values;
      }
      if (sums != nullptr) {
        store(sums + i, adds ? total + load(sums + i, extent.rows - i) : total, extent.rows - i);
      }
    }
    Products<Real>::multiply_transposed(out, adds ? out : Matrix<Real>{}, strip_, right, extent);
  }

  const Layer& layer_;
  const Problem& size_;
  const Gradients& gradients_;
  Member member_;
  Range units_;
  Panels<Real> inputs_, hidden_before_;    // the team's: [chunk's frames, features or outputs]
  Matrix<Real> cell_outputs_, projected_;  // [own frames, hidden or outputs]
  Panels<Real> unprojected_;               // [chunk's frames, own units]
  Matrix<Real> strip_;                     // [chunk's frames, kBlockUnits], contiguous
};

}  // namespace SEQFUSE_ISA
}  // namespace seqfuse::cpu::lstm
