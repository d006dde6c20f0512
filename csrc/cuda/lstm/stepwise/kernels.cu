// A thread has one column of one slot.
#include "core/integer.h"
#include "cuda/common/launch.cuh"
#include "cuda/lstm/cell.cuh"
#include "cuda/lstm/stepwise/kernels.h"

namespace seqfuse::cuda::lstm {
namespace {

using namespace seqfuse::lstm;

constexpr int kThreads = 256;

template <class T>
using MathFor = std::conditional_t<sizeof(T) == 2, FastMath, ExactMath>;

struct Place {
  bool exists;
  int64_t column;
  int64_t staged_row;     // in the step's own matrices
  int64_t wide_column;    // in the work matrices, which have both directions side by side
  int64_t output_column;  // in the output
  Visit visit;
};

__device__ Place locate(const Recurrence& pass, Step step, int64_t columns) {
  const int64_t index = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  const int64_t slot = index / columns, column = index % columns;
  if (slot >= step.slots) return {};
  const int direction = blockIdx.y;
  return {
      true,
      column,
      direction * pass.batch.size + slot,
      direction * columns + column,
      direction * pass.outputs + column,
      pass.batch.visit(step.index, pass.batch.sequence_in(slot), pass.runs_in_reverse(direction))};
}

Launch over(const Recurrence& pass, Step step, int64_t columns, cudaStream_t stream) {
  return {dim3(ceil_div(step.slots * columns, kThreads), pass.directions), kThreads, 0, stream};
}

template <class Element>
__device__ Element& element(const Matrix& matrix, int64_t row, int64_t column) {
  return matrix.row<Element>(row)[column];
}

template <class Stored, class T>
__device__ Stored& gates_at(const Matrix& matrix, int64_t row, int64_t unit) {
  return reinterpret_cast<Stored*>(matrix.row<T>(row))[unit];
}

template <class T>
__device__ Accumulator<T> output_gradient(const Backward& pass, const Place& at) {
  if (pass.grad_output.data == nullptr) return 0;
  return Accumulator<T>(element<T>(pass.grad_output, at.visit.frame, at.output_column));
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    advance(const __grid_constant__ Forward pass, Step step, Matrix products, StagedState state) {
  using Real = Accumulator<T>;
  const Place at = locate(pass, step, pass.padded_hidden);
  if (!at.visit.active) return;
  T& hidden = element<T>(state.hidden, at.staged_row, at.column);
  if (at.column >= pass.hidden) {
    hidden = T(Real(0));
    return;
  }
  Real& cell = element<Real>(state.cell, at.staged_row, at.column);
  auto sums = gates_at<StoredGates<T>, T>(pass.gates, at.visit.row, at.wide_column).unpack() +
              load_bias<Real>(pass.biases, at.wide_column);
  const auto product = gates_at<StoredGates<T>, T>(products, at.staged_row, at.column).unpack();
  if (!at.visit.cut) sums = sums + product;
  const Real cell_before = at.visit.cut ? 0 : cell;

  const auto gates = activate<MathFor<T>>(sums);
  const Real cell_after = next_cell(gates, cell_before);
  const T output(hidden_state(gates, MathFor<T>::tanh(cell_after)));
  cell = cell_after;
  hidden = output;
  if (!pass.has_projection()) {
    element<T>(pass.output, at.visit.frame, at.output_column) = output;
  }
  if (pass.cells.data != nullptr) {
    gates_at<SavedGates<T>, T>(pass.gates, at.visit.row, at.wide_column) =
        SavedGates<T>::from(gates);
    element<Real>(pass.cells, at.visit.row, at.wide_column) = cell_before;
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    emit(const __grid_constant__ Forward pass, Step step, Matrix projected, Matrix hidden) {
  const Place at = locate(pass, step, pass.outputs);
  if (!at.visit.active) return;
  const T output = element<T>(projected, at.staged_row, at.column);
  element<T>(hidden, at.staged_row, at.column) = output;
  element<T>(pass.output, at.visit.frame, at.output_column) = output;
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    collect(const __grid_constant__ Backward pass, Step step, Matrix grad_hidden,
            StepResult result) {
  using Real = Accumulator<T>;
  const Place at = locate(pass, step, pass.padded_outputs);
  if (!at.exists) return;
  Real total = 0;
  if (at.visit.active && at.column < pass.outputs) {
    Real& carried = element<Real>(grad_hidden, at.staged_row, at.column);
    total = carried + output_gradient<T>(pass, at);
    carried = 0;
  }
  element<T>(result.operand, at.staged_row, at.column) = T(total);
  if (at.visit.active) element<T>(result.rows, at.visit.row, at.wide_column) = T(total);
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    retreat(const __grid_constant__ Backward pass, Step step, StagedState grad,
            StepResult grad_gates, Matrix hidden_rows) {
  using Real = Accumulator<T>;
  using Stored = StoredGates<T>;
  const Place at = locate(pass, step, pass.padded_hidden);
  if (!at.exists) return;
  Stored result{};
  Real hidden = 0;
  if (at.visit.active && at.column < pass.hidden) {
    Real& carried_hidden = element<Real>(grad.hidden, at.staged_row, at.column);
    Real& carried_cell = element<Real>(grad.cell, at.staged_row, at.column);
    const auto gates =
        gates_at<SavedGates<T>, T>(pass.gates, at.visit.row, at.wide_column).unpack();
    const Real cell_before = element<Real>(pass.cells, at.visit.row, at.wide_column);
    Real grad_hidden = carried_hidden, grad_cell = carried_cell;
    if (!pass.has_projection()) grad_hidden += output_gradient<T>(pass, at);

    const Real tanh_cell = MathFor<T>::tanh(next_cell(gates, cell_before));
    result = Stored::from(cell_backward(gates, cell_before, tanh_cell, grad_hidden, grad_cell));
    hidden = hidden_state(gates, tanh_cell);
    carried_hidden = 0;
    carried_cell = at.visit.cut ? 0 : grad_cell;
  }
  gates_at<Stored, T>(grad_gates.operand, at.staged_row, at.column) =
      at.visit.cut ? Stored{} : result;
  if (!at.visit.active) return;
  gates_at<Stored, T>(grad_gates.rows, at.visit.row, at.wide_column) = result;
  if (hidden_rows.data != nullptr)
    element<T>(hidden_rows, at.visit.row, at.wide_column) = T(hidden);
}

}  // namespace

void advance_cells(const Forward& pass, Step step, const Matrix& products, const StagedState& state,
                   cudaStream_t stream) {
  with_dtype(pass.dtype, [&]<class T>() {
    launch(advance<T>, over(pass, step, pass.padded_hidden, stream), pass, step, products, state);
  });
}

void emit_projected(const Forward& pass, Step step, const Matrix& projected, const Matrix& hidden,
                    cudaStream_t stream) {
  with_dtype(pass.dtype, [&]<class T>() {
    launch(emit<T>, over(pass, step, pass.outputs, stream), pass, step, projected, hidden);
  });
}

void collect_projected(const Backward& pass, Step step, const Matrix& grad_hidden,
                       const StepResult& result, cudaStream_t stream) {
  with_dtype(pass.dtype, [&]<class T>() {
    launch(collect<T>, over(pass, step, pass.padded_outputs, stream), pass, step, grad_hidden,
           result);
  });
}

void retreat_cells(const Backward& pass, Step step, const StagedState& grad,
                   const StepResult& grad_gates, const Matrix& hidden_rows, cudaStream_t stream) {
  with_dtype(pass.dtype, [&]<class T>() {
    launch(retreat<T>, over(pass, step, pass.padded_hidden, stream), pass, step, grad, grad_gates,
           hidden_rows);
  });
}

}  // namespace seqfuse::cuda::lstm
