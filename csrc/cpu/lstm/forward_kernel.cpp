// The forward pass. Chunk by chunk: one product takes the inputs to the gates' sums; then each step
// adds the recurrent product and runs the cell on it, a span of units at a time while it is in the
// L1 cache. A member computes its own units from everyone's previous output.
#include <algorithm>
#include <array>

#include "cpu/common/vector_math.h"
#include "cpu/lstm/gates.h"
#include "cpu/lstm/task.h"
#include "cpu/lstm/transposed.h"

namespace seqfuse::cpu::lstm {
namespace {

constexpr int64_t kSpanUnits = 4 * kBlockUnits;

template <class Real>
class Forward {
 public:
  Forward(const Layer& layer, const Outputs& results, const Plan& plan, const Member& member,
          Arena& shared, Arena& own)
      : layer_(layer),
        size_(layer.problem),
        results_(results),
        member_(member),
        units_(member.share(size_.hidden, kBlockUnits)),
        outputs_(member.share(size_.outputs, kBlockUnits)),
        most_units_(member.most(size_.hidden, kBlockUnits)),
        input_weights_(own, plan.packs, size_.features, kGates * most_units_),
        hidden_weights_(own, plan.packs, size_.outputs, kGates * most_units_),
        projection_(own, plan.packs && layer.has_projection(), size_.hidden,
                    member.most(size_.outputs, kBlockUnits)),
        weight_rows_(own.take<int64_t>(kGates * most_units_)),
        bias_(own.take<Real>(kGates * most_units_)) {
    const int64_t rows = ceil_div(size_.batch, plan.groups);
    inputs_ = Matrix<Real>::take(shared, plan.chunk_frames, size_.features);
    for (auto& hidden : hidden_) hidden = Matrix<Real>::take(shared, rows, size_.outputs);
    unprojected_ = Matrix<Real>::take(shared, layer.has_projection() ? rows : 0, size_.hidden);
    sums_ = Matrix<Real>::take(own, plan.chunk_frames, kGates * most_units_);
    cells_ = Matrix<Real>::take(own, rows, most_units_);
  }

  void run(const Task& task) {
    load_parameters(task.parameters());
    load_state(task);
    for (int64_t step = 0; step < task.steps();) {
      const Chunk chunk = task.chunk_from(step);
      multiply_inputs(task, chunk);
      for (int64_t index = 0; step < chunk.end; ++step) {
        advance(task, step, sums_.from(index));
        index += task.rows(task.time(step));
      }
    }
    store_state(task);
  }

 private:
  using V = Vec<Real>;

  void load_parameters(const Parameters& parameters) {
    for_each_gate_run(units_, size_.hidden, [&](int64_t column, int64_t row, int64_t count) {
      for (int64_t i = 0; i < count; ++i) weight_rows_[column + i] = row + i;
      // What the last vector writes past the run, the next run overwrites.
      read(bias_ + column, parameters.input_bias.first.from(row), count);
      add(bias_ + column, parameters.hidden_bias.first.from(row), count);
    });
    input_weights_.assign({parameters.input, weight_rows_, 0}, kGates * units_.count);
    hidden_weights_.assign({parameters.hidden, weight_rows_, 0}, kGates * units_.count);
    if (layer_.has_projection()) {
      projection_.assign({parameters.projection, nullptr, outputs_.first}, outputs_.count);
    }
  }

  // Both copies of h get the initial state: in reverse, a short sequence joins at any step.
  void load_state(const Task& task) {
    for (int64_t row = 0; row < task.rows(); ++row) {
      const bool is_cut = task.is_cut(task.time(0), row);
      const Row h_0 = is_cut ? Row{} : task.state(layer_.h_0, row).from(outputs_.first);
      const Row c_0 = is_cut ? Row{} : task.state(layer_.c_0, row).from(units_.first);
      for (const auto& hidden : hidden_) read(hidden[row] + outputs_.first, h_0, outputs_.count);
      std::fill_n(cells_[row], most_units_, Real{0});
      read(cells_[row], c_0, units_.count);
    }
  }

  void store_state(const Task& task) const {
    for (int64_t row = 0; row < task.rows(); ++row) {
      const Real* const hidden = hidden_[task.steps_to_finish(row) % 2][row] + outputs_.first;
      write(task.state(results_.h_n, row).from(outputs_.first), hidden, outputs_.count);
      write(task.state(results_.c_n, row).from(units_.first), cells_[row], units_.count);
    }
  }

  void multiply_inputs(const Task& task, const Chunk& chunk) {
    task.for_each_frame(chunk, member_.share(chunk.frames), [&](int64_t i, int64_t t, int64_t row) {
      read(inputs_[i], task.frame(layer_.input, t, row), size_.features);
    });
    member_.meet();
    input_weights_.multiply(sums_, {bias_, 0}, inputs_, chunk.frames, kGates * units_.count);
  }

  // Reads one copy of h and writes the other, so that one meeting a step is enough.
  void advance(const Task& task, int64_t step, Matrix<Real> sums) {
    const int64_t t = task.time(step);
    const int64_t rows = task.rows(t);
    const Order order = step % 2 == 0 ? Order::kAscending : Order::kDescending;
    const Matrix<Real> next = hidden_[(step + 1) % 2].from(0, outputs_.first);
    const Matrix<Real> cell_outputs =
        layer_.has_projection() ? unprojected_.from(0, units_.first) : next;

    const int64_t spans = ceil_div(units_.count, kSpanUnits);
    for (int64_t i = 0; i < spans; ++i) {
      const int64_t first = (order == Order::kAscending ? i : spans - 1 - i) * kSpanUnits;
      const Range span{first, std::min(kSpanUnits, units_.count - first)};
      const Matrix<Real> span_sums = sums.from(0, kGates * first);
      hidden_weights_.multiply(span_sums, span_sums, hidden_[step % 2], rows, kGates * span.count,
                               kGates * first, order);
      with_elements<Real>(results_.output.first, [&]<class T>(T*) {
        for (int64_t row = 0; row < rows; ++row) {
          prefetch_saved(layer_, task, task.after(t), row, {units_.first + first, span.count});
          run_cells(span, sums[row], cells_[row], cell_outputs[row],
                    task.saved(layer_.gates, t, row).from(kGates * units_.first).template as<T>(),
                    task.saved(layer_.cells, t, row).from(units_.first).template as<Real>());
        }
      });
    }
    if (layer_.has_projection()) {
      member_.meet();
      projection_.multiply(next, {}, unprojected_, rows, outputs_.count);
    }
    for (int64_t row = 0; row < rows; ++row) publish(task, t, row, next[row]);
    member_.meet();
  }

  template <class T>
  static void run_cells(Range span, const Real* sums, Real* cells, Real* outputs, T* saved_gates,
                        Real* saved_cells) {
    const int64_t end = round_up(span.end(), kBlockUnits);
    for (int64_t unit = span.first; unit < end; unit += kLanes<Real>) {
      const Gates<V> gates =
          seqfuse::lstm_cell::activate<VectorMath>(load_gates(sums, BlockPlace(unit, span.end())));
      const V cell = next_cell(gates, load(cells + unit));
      store(cells + unit, cell);
      store(outputs + unit, hidden_state(gates, tanh(cell)));
      if (saved_gates != nullptr) {
        store_gates(saved_gates, saved_place(unit), gates);
        store(saved_cells + unit, cell);
      }
    }
  }

  // Writes the output, and leaves the state as the next frame should find it. h is rounded as the
  // output is, so that a sequence gives the same whether it comes whole or in pieces.
  void publish(const Task& task, int64_t t, int64_t row, Real* hidden) {
    const Row output =
        task.frame(results_.output, t, row).from(task.direction() * size_.outputs + outputs_.first);
    write(output, hidden, outputs_.count);
    if (task.is_cut(task.after(t), row)) {
      std::fill_n(hidden, outputs_.count, Real{0});
      std::fill_n(cells_[row], units_.count, Real{0});
    } else if (size_of(output.dtype) < static_cast<int>(sizeof(Real))) {
      read(hidden, output, outputs_.count);
    }
  }

  const Layer& layer_;
  const Problem& size_;
  const Outputs& results_;
  Member member_;
  Range units_, outputs_;  // this member's; the same unless there is a projection
  int64_t most_units_;

  TransposedWeights<Real> input_weights_, hidden_weights_, projection_;
  int64_t* weight_rows_;  // for each column of the sums
  Real* bias_;
  Matrix<Real> sums_;   // [chunk's frames, 4 * own units]
  Matrix<Real> cells_;  // [rows, own units]

  // The team's.
  Matrix<Real> inputs_;                 // [chunk's frames, features]
  std::array<Matrix<Real>, 2> hidden_;  // [rows, outputs]
  Matrix<Real> unprojected_;            // [rows, hidden]
};

}  // namespace

template <>
void forward<kIsa>(const Layer& layer, const Outputs& outputs, const Plan& plan) {
  if (layer.dtype == Dtype::kFloat64) {
    run_tasks<Forward<double>>(layer, outputs, plan);
  } else {
    run_tasks<Forward<float>>(layer, outputs, plan);
  }
}

}  // namespace seqfuse::cpu::lstm
