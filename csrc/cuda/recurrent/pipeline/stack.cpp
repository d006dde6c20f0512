#include "cuda/recurrent/pipeline/stack.h"

#include <algorithm>
#include <optional>

#include "cuda/recurrent/input_rows.h"
#include "cuda/recurrent/layer_parts.h"
#include "cuda/recurrent/pipeline/lanes.h"
#include "cuda/recurrent/strategies.h"

namespace seqfuse::cuda::recurrent {
namespace {

Array3 row_of(Array3 state, int64_t row) {
  if (state.data != nullptr)
    state.data =
        static_cast<std::byte*>(state.data) + row * state.outer_stride * size_of(state.dtype);
  return state;
}

State row_of(const State& state, int64_t row) {
  return {row_of(state.hidden, row), row_of(state.carried, row)};
}

// The rows of some steps.
struct Chunk {
  int64_t index, first, steps, batch;
  bool is_first, is_last;  // in time

  Matrix of(const Matrix& rows) const { return rows.row_range(first * batch, steps * batch); }

  template <class Pass>
  Pass of(Pass pass) const {
    pass.batch.steps = steps;
    pass.gates = of(pass.gates);
    pass.states = of(pass.states);
    return pass;
  }
};

// A stack as single layers. The inner ones have outputs of the padded width.
class Layers {
 public:
  Layers(const Context& context, const PipelinePlan& plan, const Stack& stack)
      : context_(context), plan_(plan), count_(1 + int(stack.upper.size())) {
    const Recurrence& all = stack.first.recurrence;
    const int64_t batch = all.batch.size, frames = all.gates.rows, width = all.padded_hidden;
    const int64_t rows = (count_ - 1) * (frames + batch);
    inner_ = stack.inner_outputs == nullptr
                 ? context.matrix(all.dtype, rows, width)
                 : Matrix{stack.inner_outputs, all.dtype, rows, width, width};
    between_ = context.matrix(Dtype::kFloat32, count_ * 4 * batch, all.hidden);
    layers_.assign(count_, stack.first);
    for (int depth = 0; depth < count_; ++depth) {
      Layer& layer = layers_[depth];
      Recurrence& pass = layer.recurrence;
      pass.initial = row_of(all.initial, depth);
      pass.gates = all.gates.row_range(depth * frames, frames);
      pass.states = all.states.row_range(depth * frames, frames);
      if (is_inner(depth)) pass.outputs = width;
      if (depth == 0) continue;
      layer.parameters[0] = stack.upper[depth - 1];
      layer.input = outputs(depth - 1).as_frames(batch);
    }
  }

  int count() const { return count_; }
  int64_t chunks() const { return ceil_div(batch().steps, plan_.chunk_steps); }
  bool is_inner(int depth) const { return depth + 1 < count_; }
  const Layer& operator[](int depth) const { return layers_[depth]; }

  // Of an inner layer.
  Matrix history(int depth) const { return inner_.row_band(depth, count_ - 1); }
  Matrix outputs(int depth) const {
    return history(depth).row_range(batch().size, batch().steps * batch().size);
  }

  // The state, or its gradient, before chunk `index`.
  State between(int depth, int64_t index) const {
    const auto array = [&](int which) {
      return between_.row_band(4L * depth + index % 2 * 2 + which, 4L * count_)
          .as_frames(batch().size);
    };
    return {array(0), array(layers_[0].recurrence.cell.has_own_state ? 1 : 0)};
  }

  // Takes each layer through `begin`, its chunks and `end`. A layer's chunks alternate between two
  // lanes, so that only their steps wait for each other.
  template <class Work>
  void run(Pass pass, Work& work) const {
    Lanes lanes(context_.stream, 2 * count_);
    for (int64_t turn = 0; turn < chunks() + count_ - 1; ++turn) {
      for (int place = 0; place < count_; ++place) {
        const int64_t done = turn - place;
        if (done < 0 || done >= chunks()) continue;
        const int depth = pass == Pass::kForward ? place : count_ - 1 - place;
        const int own = 2 * place + int(done % 2);
        const Chunk chunk = chunk_at(pass == Pass::kForward ? done : chunks() - 1 - done);
        if (done == 0) {
          work.begin(depth);
          for (const int lane : {own, own + 1}) lanes.fork(lane);
        }
        context_.on_stream(lanes[own].stream, [&](const Context& lane) {
          if (place > 0) await_event(lane.stream, lanes[own - 2].done);
          work.take(lane, depth, chunk, [&](const auto& steps) {
            steps(after(lane, done > 0 ? lanes[own ^ 1].stepped : nullptr));
            record_event(lanes[own].stepped, lane.stream);
          });
          record_event(lanes[own].done, lane.stream);
        });
      }
    }
    for (int place = 0; pass == Pass::kBackward && place < count_; ++place) {
      for (int lane = 0; lane < std::min<int64_t>(chunks(), 2); ++lane)
        await_event(context_.stream, lanes[2 * place + lane].done);
      work.end(count_ - 1 - place);
    }
  }

 private:
  const Batch& batch() const { return layers_[0].recurrence.batch; }

  Chunk chunk_at(int64_t index) const {
    const int64_t first = index * plan_.chunk_steps;
    return {index,        first,      std::min(plan_.chunk_steps, batch().steps - first),
            batch().size, index == 0, index + 1 == chunks()};
  }

  // A persistent kernel's table does not need the state, but the search for outliers does.
  Context after(Context lane, cudaEvent_t state_is_ready) const {
    lane.state_is_ready = state_is_ready;
    if (state_is_ready != nullptr && layers_[0].recurrence.dtype == Dtype::kFloat32)
      await_event(lane.stream, state_is_ready);
    return lane;
  }

  const Context& context_;
  const PipelinePlan& plan_;
  int count_;
  Matrix inner_, between_;
  std::vector<Layer> layers_;
};

struct ForwardWork {
  struct Staged {
    Forward pass;
    Matrix input, input_weight;
  };

  const Context& context;
  const Plan& plan;
  const Layers& layers;
  const Matrix& output;
  const State& final;
  std::vector<Staged> staged = std::vector<Staged>(layers.count());

  void begin(int depth) {
    const Layer& layer = layers[depth];
    auto& [pass, input, input_weight] = staged[depth];
    pass = {layer.recurrence, /*biases=*/{}, output, row_of(final, depth)};
    Copies copies(pass);
    input_weight = allocate_input_weight(context, layer);
    stage_weights(context, plan, layer, input_weight, pass, copies);
    stage_biases(context, layer, pass, copies);
    input = stage_input(context, layer, copies);
    if (layers.is_inner(depth)) {
      pass.output = layers.outputs(depth);
      if (pass.hidden < pass.padded_hidden) context.clear(pass.output);
      copies.add_frames({1, pass.batch.size}, pass.initial.hidden,
                        layers.history(depth).row_range(0, pass.batch.size), Way::kToStaged);
    }
    copies.launch(context.stream);
  }

  template <class InTurn>
  void take(const Context& lane, int depth, const Chunk& chunk, const InTurn& in_turn) const {
    const Staged& own = staged[depth];
    Forward pass = chunk.of(own.pass);
    pass.output = chunk.of(pass.output);
    if (!chunk.is_first) pass.initial = layers.between(depth, chunk.index);
    if (!chunk.is_last) pass.final = layers.between(depth, chunk.index + 1);
    if (!chunk.is_last && !pass.cell.has_own_state) pass.final.hidden = {};
    if (pass.gates.data == nullptr)
      pass.gates = lane.matrix(pass.dtype, pass.gates.rows, pass.gates.columns);
    lane.multiply(pass.gates.column_range(0, own.input_weight.rows), chunk.of(own.input),
                  own.input_weight.transposed());
    in_turn([&](const Context& ready) { run_steps(ready, plan, pass); });
  }

  void end(int) const {}
};

// The inner layers' outputs serve as their `hidden_before`, and their gradients share one matrix.
struct BackwardWork {
  struct Staged {
    Backward pass;
    Matrix input_weight, bias_rows;
    std::optional<WeightGradients> of_weights;
  };

  const Context& context;
  const Plan& plan;
  const Layers& layers;
  const Matrix& grad_output;
  const State& grad_final;
  const Gradients& gradients;
  std::span<const Parameters> upper;
  const Recurrence& first = layers[0].recurrence;
  Matrix grad_inner = context.rows_like(first, first.padded_hidden);
  std::vector<Staged> staged = std::vector<Staged>(layers.count());

  void begin(int depth) {
    const Layer& layer = layers[depth];
    auto& [pass, input_weight, bias_rows, of_weights] = staged[depth];
    pass = {layer.recurrence,
            layers.is_inner(depth) ? grad_inner : grad_output,
            row_of(grad_final, depth),
            row_of(gradients.initial, depth),
            {},
            {},
            {}};
    pass.grad_gates =
        gradients.may_overwrite_gates ? pass.gates : context.rows_like(pass, pass.gates.columns);
    Copies copies(pass);
    if (gradients.parameters[0].hidden.data != nullptr) {
      pass.hidden_before = layers.is_inner(depth)
                               ? layers.history(depth).row_range(0, pass.gates.rows)
                               : context.rows_like(pass, pass.padded_hidden);
      of_weights.emplace(context, layer, pass, copies);
      bias_rows = context.matrix(Dtype::kFloat32, layers.chunks(), pass.gates.columns);
    }
    if (depth > 0 || gradients.input.data != nullptr)
      input_weight = allocate_input_weight(context, layer);
    stage_weights(context, plan, layer, input_weight, pass, copies);
    copies.launch(context.stream);
  }

  template <class InTurn>
  void take(const Context& lane, int depth, const Chunk& chunk, const InTurn& in_turn) const {
    const Staged& own = staged[depth];
    Backward pass = chunk.of(own.pass);
    pass.grad_output = chunk.of(pass.grad_output);
    pass.grad_gates = chunk.of(pass.grad_gates);
    pass.hidden_before = layers.is_inner(depth) ? Matrix{} : chunk.of(pass.hidden_before);
    const auto between = [&](int64_t index) {
      const State state = layers.between(depth, index);
      return pass.cell.has_own_state ? state : State{state.hidden, {}};
    };
    if (!chunk.is_last) pass.grad_final = between(chunk.index + 1);
    if (!chunk.is_first) {
      pass.grad_initial = between(chunk.index);
      pass.initial = {};
    }
    if (!chunk.is_first && pass.hidden_before.data != nullptr) {
      const Matrix hidden = lane.matrix(pass.dtype, chunk.batch, pass.padded_hidden);
      const Chunk step_before{0, chunk.first - 1, 1, chunk.batch, false, false};
      recompute_hidden(step_before.of(own.pass), hidden, lane.stream);
      pass.initial.hidden = hidden.as_frames(chunk.batch);
    }
    Matrix bias_rows;
    in_turn([&](const Context& ready) { bias_rows = run_steps(ready, plan, pass); });
    if (depth > 0) {
      lane.multiply(chunk.of(grad_inner), pass.grad_gates.column_range(0, own.input_weight.rows),
                    own.input_weight);
    }
    if (own.of_weights)
      sum_bands(std::array{ColumnSums{bias_rows, own.bias_rows.row_range(chunk.index, 1)}},
                lane.stream);
  }

  void end(int depth) const {
    const Staged& own = staged[depth];
    context.scoped([&] {
      if (own.of_weights) own.of_weights->sum_biases(own.bias_rows);
      finish_backward(context, plan, layers[depth], own.pass, own.of_weights, own.input_weight,
                      depth == 0 ? gradients.input : Array3{},
                      depth == 0 ? gradients.parameters.data() : &upper[depth - 1]);
    });
  }
};

}  // namespace

void run_forward(const Context& context, const PipelinePlan& plan, const Stack& stack,
                 const Matrix& output, const State& final) {
  const Layers layers(context, plan, stack);
  ForwardWork work{context, plan.steps, layers, output, final};
  layers.run(Pass::kForward, work);
}

void run_backward(const Context& context, const PipelinePlan& plan, const Stack& stack,
                  const Matrix& grad_output, const State& grad_final, const Gradients& gradients,
                  std::span<const Parameters> upper) {
  const Layers layers(context, plan, stack);
  BackwardWork work{context, plan.steps, layers, grad_output, grad_final, gradients, upper};
  layers.run(Pass::kBackward, work);
}

}  // namespace seqfuse::cuda::recurrent
