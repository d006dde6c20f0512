// One step of a thread's cells, around a recurrent product. Its kernel starts while the one before
// is still running: it reads what that does not touch, and only then calls `await_product()`.
#pragma once

#include <algorithm>

#include "cuda/common/dependent_launch.cuh"
#include "cuda/common/ptx_predicated.cuh"
#include "cuda/recurrent/cell.cuh"
#include "cuda/recurrent/stepwise/kernels.h"

namespace seqfuse::cuda::recurrent {

constexpr int kAcross = kWarpSize;  // between the columns of a thread

template <class T>
using MathFor = std::conditional_t<sizeof(T) == 2, FastMath<T>, ExactMath>;

__device__ inline void join_chain() {
  await_dependency();
  allow_dependent();
}

// A thread's columns of one row, of which the first `count` exist. All loads come before any use
// and no branch parts the columns, or each would wait for memory in turn.
template <class Element>
struct Columns {
  Element* first;
  int count;

  __device__ Element& operator[](int i) const { return first[i * kAcross]; }

  template <int kEach>
  __device__ void load(Element (&values)[kEach]) const {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (i < count) values[i] = (*this)[i];
    }
  }

  __device__ void store(int i, const Element& value) const {
    if (i < count) (*this)[i] = value;
  }

  // For the step to come, so that memory works while the next product runs.
  template <int kEach>
  __device__ void prefetch() const {
#pragma unroll
    for (int i = 0; i < kEach; ++i) prefetch_to_l2_if(i < count, &(*this)[i]);
  }
};

// The same of a row of sums.
template <class Cell, class T>
struct SumsColumns {
  SumsRow<Cell, T> row;
  int column, count;

  template <class Run>
  __device__ Columns<StoredRun<T, Run::kCount>> of(Run run) const {
    return {&row.at(run, column), count};
  }

  template <Side kSide>
  __device__ void store(int i, const Sums<Cell, Accumulator<T>>& sums) const {
    for_each_run<Cell, kSide>([&]<class Run>(Run run) {
      of(run).store(i, StoredRun<T, Run::kCount>::from(&sums[Run::kFirst]));
    });
  }

  template <Side kSide, int kEach>
  __device__ void prefetch() const {
    for_each_run<Cell, kSide>([&](auto run) { of(run).template prefetch<kEach>(); });
  }
};

// Sums as they were loaded. The others are zero.
template <class Cell, class T, int kEach>
class LoadedSums {
 public:
  template <Side kSide>
  __device__ void load(const SumsColumns<Cell, T>& columns) {
    for_each_run<Cell, kSide>([&](auto run) { columns.of(run).load(of(*this, run)); });
  }

  __device__ Sums<Cell, Accumulator<T>> operator[](int i) const {
    Sums<Cell, Accumulator<T>> sums;
    for_each_run<Cell, kBothSides>(
        [&]<class Run>(Run run) { of(*this, run)[i].unpack(&sums[Run::kFirst]); });
    return sums;
  }

 private:
  template <class Self, class Run>
  __device__ static auto& of(Self& self, Run) {
    if constexpr (Run::kIndex == 0) {
      return self.whole_;
    } else {
      return self.split_[Run::kIndex - 1];
    }
  }

  StoredRun<T, Cell::kTraits.whole_gates()> whole_[kEach] = {};
  StoredRun<T, std::max(Cell::kTraits.split_gates, 1)> split_[2][kEach] = {};
};

class Place {
 public:
  __device__ Place(const Recurrence& pass, Step step, int64_t slot, int first_column)
      : pass_(pass),
        slot_(slot),
        direction_(int(blockIdx.z)),
        column_(first_column),
        step_(step.index),
        exists_(slot < step.slots) {}

  __device__ int direction() const { return direction_; }
  __device__ int64_t slot() const { return slot_; }
  __device__ bool exists() const { return exists_; }
  __device__ bool is_first_step() const { return step_ == 0; }

  // How many of the thread's columns lie below that one.
  __device__ int below(int64_t end) const { return (int(end) - column_ + kAcross - 1) / kAcross; }

  __device__ Visit visit(int steps_on = 0) const {
    if (!exists_ || step_ + steps_on < 0) return {};
    return pass_.batch.visit(step_ + steps_on, pass_.batch.sequence_in(slot_),
                             pass_.runs_in_reverse(direction_));
  }

  // In one of the step's own matrices, whose rows are slots.
  template <class Element>
  __device__ Columns<Element> in_slot(const Matrix& matrix, int count) const {
    return {matrix.row<Element>(direction_ * pass_.batch.size + slot_) + column_, count};
  }

  // In a matrix that has the directions side by side, each `width` elements wide. It may be absent.
  template <class Element>
  __device__ Columns<Element> in_row(const Matrix& matrix, int64_t row, int64_t width,
                                     int count) const {
    return {matrix.row<Element>(row) + direction_ * width + column_,
            matrix.data == nullptr ? 0 : count};
  }

  // One direction's gates, from `first` on.
  template <class Cell, class T>
  __device__ SumsColumns<Cell, T> sums_from(T* first, int count) const {
    return {sums_in_band<Cell>(pass_, first), column_, count};
  }

  template <class Cell, class T>
  __device__ SumsColumns<Cell, T> sums_in_slot(const Matrix& matrix, int count) const {
    return sums_from<Cell>(matrix.row<T>(direction_ * pass_.batch.size + slot_), count);
  }

  // In a matrix that is laid out like the gates.
  template <class Cell, class T>
  __device__ SumsColumns<Cell, T> sums_in_row(const Matrix& matrix, int64_t row, int count) const {
    return {sums_in<Cell, T>(pass_, matrix, row, direction_), column_, count};
  }

 private:
  const Recurrence& pass_;
  int64_t slot_;
  int direction_, column_;
  int64_t step_;
  bool exists_;
};

// `add_products(sums, count)` adds the recurrent products of the thread's first `count` units.
template <class Cell, class T, int kEach, class Await, class Product>
__device__ void forward_columns(const Forward& pass, const Place& at, const StagedState& state,
                                const Await& await_product, const Product& add_products) {
  using Real = Accumulator<T>;
  using State = SavedState<Cell, T>;
  const Visit visit = at.visit();
  const int units = visit.active ? at.below(pass.hidden) : 0;
  LoadedSums<Cell, Real, kEach> input_biases, recurrent_biases;
  LoadedSums<Cell, T, kEach> inputs;
  if (pass.biases.data != nullptr) {
    const auto band = [&](int index) {
      return at.sums_from<Cell>(pass.biases.row<Real>(index * pass.gate_columns()), units);
    };
    input_biases.template load<kInputSide>(band(at.direction()));
    recurrent_biases.template load<kRecurrentSide>(band(pass.directions + at.direction()));
  }
  Sums<Cell, Real> sums[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    sums[i] = input_biases[i];
    add_side<Cell, kRecurrentSide>(sums[i], recurrent_biases[i]);
  }
  const auto gates = at.sums_in_row<Cell, T>(pass.gates, visit.row, pass.saves ? units : 0);
  inputs.template load<kInputSide>({gates.row, gates.column, units});
#pragma unroll
  for (int i = 0; i < kEach; ++i) add_side<Cell, kInputSide>(sums[i], inputs[i]);
  await_product();
  if (!visit.active) return;

  const auto carried = at.in_slot<Real>(state.carried, units);
  Real before[kEach] = {};
  if (Cell::kTraits.reads_state && !visit.cut) carried.load(before);
  if (!visit.cut) add_products(sums, units);
  const auto hidden = at.in_slot<T>(state.hidden, at.below(pass.padded_hidden));
  const auto outputs =
      at.in_row<T>(pass.output, visit.frame, pass.outputs, pass.has_projection() ? 0 : units);
  const auto states = at.in_row<State>(pass.states, visit.row, pass.padded_hidden, gates.count);
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const auto step = cell_forward<Cell, MathFor<T>>(sums[i], before[i]);
    const T output(i < units ? step.output : 0);
    carried.store(i, step.state);
    hidden.store(i, output);
    outputs.store(i, output);
    gates.template store<kBothSides>(i, SavedForm<Cell, T>::encode(step.activations));
    if constexpr (Cell::kTraits.reads_state) states.store(i, State(before[i]));
  }
  if (const Visit next = at.visit(1); next.active)
    at.sums_in_row<Cell, T>(pass.gates, next.row, units).template prefetch<kInputSide, kEach>();
}

// `add_products(gradients, count)` adds what `grad.hidden` still lacks, unless the product
// `kAccumulates` there. A cell that is not active, or only pads, has zeros throughout.
template <class Cell, class T, int kEach, bool kAccumulates, class Await, class Product>
__device__ void backward_columns(const Backward& pass, const Place& at, const StagedState& grad,
                                 const StepResult& grad_gates, const Matrix& hidden_before,
                                 const Await& await_product, const Product& add_products) {
  using Real = Accumulator<T>;
  using State = SavedState<Cell, T>;
  constexpr bool kHasOwnState = Cell::kTraits.has_own_state,
                 kReadsState = Cell::kTraits.reads_state;

  const Visit visit = at.visit(), after = at.visit(1);
  const int64_t width = pass.padded_hidden;
  const int units = visit.active ? at.below(pass.hidden) : 0,
            stored = visit.active ? at.below(width) : 0;
  const auto gates_of = [&](const Visit& of) {
    return at.sums_in_row<Cell, T>(pass.gates, of.row, units);
  };
  const auto states_of = [&](const Visit& of) {
    return at.in_row<State>(pass.states, of.row, width, kReadsState ? units : 0);
  };
  const auto grad_outputs_of = [&](const Visit& of) {
    return at.in_row<T>(pass.grad_output, of.frame, pass.outputs,
                        pass.has_projection() ? 0 : units);
  };
  LoadedSums<Cell, T, kEach> activations;
  State states[kEach] = {};
  T grad_outputs[kEach] = {};
  activations.template load<kBothSides>(gates_of(visit));
  states_of(visit).load(states);
  grad_outputs_of(visit).load(grad_outputs);
  await_product();
  if (!at.exists()) return;

  const bool has_hidden = kHasOwnState && (kAccumulates || !after.active);
  const auto of_hidden = at.in_slot<Real>(grad.hidden, has_hidden ? units : 0);
  const auto of_state = at.in_slot<Real>(kHasOwnState ? grad.carried : grad.hidden, units);
  Real grad_hidden[kEach] = {}, grad_state[kEach] = {};
  of_hidden.load(grad_hidden);
  of_state.load(grad_state);
  add_products(grad_hidden, units);
  const auto operand = at.sums_in_slot<Cell, T>(grad_gates.operand, at.below(width));
  const auto rows = at.sums_in_row<Cell, T>(grad_gates.rows, visit.row, stored);
  const auto outputs = at.in_row<T>(hidden_before, after.row, width, after.active ? stored : 0);
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const SavedUnit<Cell, T> saved{SavedForm<Cell, T>::decode(activations[i]), Real(states[i])};
    const auto sums =
        saved.template backward<MathFor<T>>(grad_hidden[i] + Real(grad_outputs[i]), grad_state[i]);
    operand.template store<kRecurrentSide>(i, visit.cut ? Sums<Cell, Real>{} : sums);
    rows.template store<kBothSides>(i, sums);
    of_hidden.store(i, 0);
    of_state.store(i, visit.cut ? 0 : grad_state[i]);
    outputs.store(i, T(after.cut ? 0 : saved.template output<MathFor<T>>()));
  }
  if (at.is_first_step()) {
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      at.in_row<T>(hidden_before, visit.row, width, stored).store(i, T(Real(0)));
  }
  if (const Visit next = at.visit(-1); next.active) {
    gates_of(next).template prefetch<kBothSides, kEach>();
    states_of(next).template prefetch<kEach>();
    grad_outputs_of(next).template prefetch<kEach>();
  }
}

}  // namespace seqfuse::cuda::recurrent
