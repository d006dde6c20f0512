// A thread has kEach columns of one slot, kAcross apart. The kernels start while the product before
// them is still running: they read what it does not touch, and only then wait for it.
#include "core/integer.h"
#include "cuda/common/dependent_launch.cuh"
#include "cuda/common/ptx_memory.cuh"
#include "cuda/lstm/cell.cuh"
#include "cuda/lstm/stepwise/kernels.h"

namespace seqfuse::cuda::lstm {
namespace {

using namespace seqfuse::lstm_cell;

constexpr int kAcross = 64, kDown = 4, kThreads = kAcross * kDown;

template <class T>
using MathFor = std::conditional_t<sizeof(T) == 2, FastMath, ExactMath>;

// `pick<T, kEach>()` names the kernel. Several columns a thread save index arithmetic, but only
// once the threads outnumber what the GPU runs at a time.
template <class Pick, class Pass, class... Arguments>
void launch_step(const Pick& pick, int64_t columns, cudaStream_t stream, const Pass& pass,
                 Step step, const Arguments&... arguments) {
  constexpr int kSeveral = 4, kThreadsOfMultiprocessor = 1024;
  const bool is_large = step.slots * columns * pass.directions >
                        int64_t(kThreadsOfMultiprocessor) * device_limits().multiprocessors;
  const dim3 grid(ceil_div(step.slots, kDown),
                  ceil_div(columns, kAcross * (is_large ? kSeveral : 1)), pass.directions);
  with_dtype(pass.dtype, [&]<class T>() {
    launch_dependent(
        is_large ? pick.template operator()<T, kSeveral>() : pick.template operator()<T, 1>(),
        {grid, dim3(kAcross, kDown), 0, stream}, pass, step, arguments...);
  });
}

__device__ void join_chain() {
  await_dependency();
  allow_dependent();
}

// A thread's columns of one row.
template <class Element>
struct Columns {
  Element* first;

  __device__ Element& operator[](int i) const { return first[i * kAcross]; }
};

class Place {
 public:
  __device__ Place(const Recurrence& pass, Step step, int each)
      : pass_(pass),
        column_(blockIdx.y * kAcross * each + threadIdx.x),
        step_(step.index),
        exists_(slot_ < step.slots) {}

  __device__ bool exists() const { return exists_; }
  __device__ bool is_below(int i, int64_t columns) const { return column_ + i * kAcross < columns; }

  __device__ Visit visit(int steps_on = 0) const {
    if (!exists_ || step_ + steps_on < 0) return {};
    return pass_.batch.visit(step_ + steps_on, pass_.batch.sequence_in(slot_),
                             pass_.runs_in_reverse(blockIdx.z));
  }

  // In one of the step's own matrices, whose rows are slots.
  template <class Element>
  __device__ Columns<Element> in_slot(const Matrix& matrix) const {
    return at<Element>(matrix, blockIdx.z * pass_.batch.size + slot_, 0);
  }

  // In a matrix that has the directions side by side, each `width` elements wide.
  template <class Element>
  __device__ Columns<Element> in_row(const Matrix& matrix, int64_t row, int64_t width) const {
    return at<Element>(matrix, row, blockIdx.z * width);
  }

 private:
  template <class Element>
  __device__ Columns<Element> at(const Matrix& matrix, int64_t row, int64_t first) const {
    char* start = static_cast<char*>(matrix.data) + row * matrix.row_stride * size_of(matrix.dtype);
    return {reinterpret_cast<Element*>(start) + first + column_};
  }

  const Recurrence& pass_;
  int64_t slot_ = int64_t(blockIdx.x) * kDown + threadIdx.y;
  int column_;
  int64_t step_;
  bool exists_;
};

// For the step to come, so that memory works while the next product runs.
template <class Element, int kEach>
__device__ void prefetch(const Place& at, const Matrix& matrix, int64_t row, int64_t width) {
  if (matrix.data == nullptr) return;
  const auto columns = at.in_row<Element>(matrix, row, width);
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (at.is_below(i, width)) prefetch_to_l2(&columns[i]);
  }
}

template <class T, int kEach>
__global__ void __launch_bounds__(kThreads)
    advance(const __grid_constant__ Forward pass, Step step, Matrix products, StagedState state) {
  using Real = Accumulator<T>;
  const Place at(pass, step, kEach);
  const Visit visit = at.visit();
  const int64_t width = pass.padded_hidden;
  const auto inputs = at.in_row<StoredGates<T>>(pass.gates, visit.row, width);
  Gates<Real> sums[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (!visit.active || !at.is_below(i, pass.hidden)) continue;
    const int64_t unit = blockIdx.z * width + (blockIdx.y * kEach + i) * kAcross + threadIdx.x;
    sums[i] = StoredGates<T>(inputs[i]).unpack() + load_bias<Real>(pass.biases, unit);
  }
  join_chain();
  if (!visit.active) return;

  const auto cells = at.in_slot<Real>(state.cell);
  Real cells_before[kEach] = {};
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (visit.cut || !at.is_below(i, pass.hidden)) continue;
    sums[i] = sums[i] + StoredGates<T>(at.in_slot<StoredGates<T>>(products)[i]).unpack();
    cells_before[i] = cells[i];
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    T& hidden = at.in_slot<T>(state.hidden)[i];
    if (!at.is_below(i, pass.hidden)) {
      if (at.is_below(i, width)) hidden = T(Real(0));
      continue;
    }
    const auto gates = activate<MathFor<T>>(sums[i]);
    const Real cell = next_cell(gates, cells_before[i]);
    const T output(hidden_state(gates, MathFor<T>::tanh(cell)));
    cells[i] = cell;
    hidden = output;
    if (!pass.has_projection()) at.in_row<T>(pass.output, visit.frame, pass.outputs)[i] = output;
    if (pass.cells.data == nullptr) continue;
    at.in_row<SavedGates<T>>(pass.gates, visit.row, width)[i] = SavedGates<T>::from(gates);
    at.in_row<Real>(pass.cells, visit.row, width)[i] = cells_before[i];
  }
  if (const Visit next = at.visit(1); next.active) {
    prefetch<StoredGates<T>, kEach>(at, pass.gates, next.row, width);
  }
}

template <class T, int kEach>
__global__ void __launch_bounds__(kThreads)
    emit(const __grid_constant__ Forward pass, Step step, Matrix projected, Matrix hidden) {
  const Place at(pass, step, kEach);
  const Visit visit = at.visit();
  join_chain();
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (!visit.active || !at.is_below(i, pass.outputs)) continue;
    const T output = at.in_slot<T>(projected)[i];
    at.in_slot<T>(hidden)[i] = output;
    at.in_row<T>(pass.output, visit.frame, pass.outputs)[i] = output;
  }
}

template <class T>
__device__ Accumulator<T> output_gradient(const Backward& pass, const Place& at, const Visit& visit,
                                          int i) {
  if (pass.grad_output.data == nullptr) return 0;
  return Accumulator<T>(at.in_row<T>(pass.grad_output, visit.frame, pass.outputs)[i]);
}

template <class T, int kEach>
__global__ void __launch_bounds__(kThreads)
    collect(const __grid_constant__ Backward pass, Step step, Matrix grad_hidden,
            StepResult result) {
  using Real = Accumulator<T>;
  const Place at(pass, step, kEach);
  const Visit visit = at.visit();
  join_chain();
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (!at.exists() || !at.is_below(i, pass.padded_outputs)) continue;
    Real total = 0;
    if (visit.active && at.is_below(i, pass.outputs)) {
      Real& carried = at.in_slot<Real>(grad_hidden)[i];
      total = carried + output_gradient<T>(pass, at, visit, i);
      carried = 0;
    }
    at.in_slot<T>(result.operand)[i] = T(total);
    if (visit.active) at.in_row<T>(result.rows, visit.row, pass.padded_outputs)[i] = T(total);
  }
}

// A cell that is not active, or only pads, has zeros throughout.
template <class T, int kEach>
__global__ void __launch_bounds__(kThreads)
    retreat(const __grid_constant__ Backward pass, Step step, StagedState grad,
            StepResult grad_gates, Matrix hidden_before) {
  using Real = Accumulator<T>;
  using Stored = StoredGates<T>;
  const Place at(pass, step, kEach);
  const Visit visit = at.visit(), after = at.visit(1);
  const int64_t width = pass.padded_hidden;
  const auto is_live = [&](int i) { return visit.active && at.is_below(i, pass.hidden); };
  SavedGates<T> saved[kEach] = {};
  Real cells_before[kEach] = {}, grad_hidden[kEach] = {}, grad_cell[kEach] = {};
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (!is_live(i)) continue;
    saved[i] = at.in_row<SavedGates<T>>(pass.gates, visit.row, width)[i];
    cells_before[i] = at.in_row<Real>(pass.cells, visit.row, width)[i];
    if (!pass.has_projection()) grad_hidden[i] = output_gradient<T>(pass, at, visit, i);
  }
  join_chain();
  if (!at.exists()) return;

  const auto carried_hidden = at.in_slot<Real>(grad.hidden),
             carried_cell = at.in_slot<Real>(grad.cell);
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (!is_live(i)) continue;
    grad_hidden[i] += carried_hidden[i];
    grad_cell[i] = carried_cell[i];
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (!at.is_below(i, width)) continue;
    const auto gates = saved[i].unpack();
    const Real tanh_cell = MathFor<T>::tanh(next_cell(gates, cells_before[i]));
    const auto result = Stored::from(
        cell_backward(gates, cells_before[i], tanh_cell, grad_hidden[i], grad_cell[i]));
    at.in_slot<Stored>(grad_gates.operand)[i] = visit.cut ? Stored{} : result;
    if (!visit.active) continue;
    carried_hidden[i] = 0;
    carried_cell[i] = visit.cut ? 0 : grad_cell[i];
    at.in_row<Stored>(grad_gates.rows, visit.row, width)[i] = result;
    if (hidden_before.data == nullptr) continue;
    if (step.index == 0) at.in_row<T>(hidden_before, visit.row, width)[i] = T(Real(0));
    if (!after.active) continue;
    at.in_row<T>(hidden_before, after.row, width)[i] =
        T(after.cut ? 0 : hidden_state(gates, tanh_cell));
  }
  if (const Visit next = at.visit(-1); next.active) {
    prefetch<SavedGates<T>, kEach>(at, pass.gates, next.row, width);
    prefetch<Real, kEach>(at, pass.cells, next.row, width);
    prefetch<T, kEach>(at, pass.grad_output, next.frame, pass.outputs);
  }
}

}  // namespace

void advance_cells(const Forward& pass, Step step, const Matrix& products, const StagedState& state,
                   cudaStream_t stream) {
  launch_step([&]<class T, int kEach>() { return advance<T, kEach>; }, pass.padded_hidden, stream,
              pass, step, products, state);
}

void emit_projected(const Forward& pass, Step step, const Matrix& projected, const Matrix& hidden,
                    cudaStream_t stream) {
  launch_step([&]<class T, int kEach>() { return emit<T, kEach>; }, pass.outputs, stream, pass,
              step, projected, hidden);
}

void collect_projected(const Backward& pass, Step step, const Matrix& grad_hidden,
                       const StepResult& result, cudaStream_t stream) {
  launch_step([&]<class T, int kEach>() { return collect<T, kEach>; }, pass.padded_outputs, stream,
              pass, step, grad_hidden, result);
}

void retreat_cells(const Backward& pass, Step step, const StagedState& grad,
                   const StepResult& grad_gates, const Matrix& hidden_before, cudaStream_t stream) {
  launch_step([&]<class T, int kEach>() { return retreat<T, kEach>; }, pass.padded_hidden, stream,
              pass, step, grad, grad_gates, hidden_before);
}

}  // namespace seqfuse::cuda::lstm
