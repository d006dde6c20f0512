// The kernels between cuBLAS's products. A thread has kEach columns of one slot.
#include "core/integer.h"
#include "cuda/recurrent/stepwise/cells.cuh"

namespace seqfuse::cuda::recurrent {
namespace {

constexpr int kDown = 8, kThreads = kAcross * kDown;

// `pick<Cell, T, kEach>()` names the kernel. Several columns a thread save index arithmetic, but
// only once the threads outnumber what the GPU runs at a time.
template <class Pick, class PassArguments, class... Arguments>
void launch_step(const Pick& pick, int64_t columns, cudaStream_t stream, const PassArguments& pass,
                 Step step, const Arguments&... arguments) {
  constexpr int kSeveral = 4, kThreadsOfMultiprocessor = 1024;
  const bool is_large = step.slots * columns * pass.directions >
                        int64_t(kThreadsOfMultiprocessor) * device_limits().multiprocessors;
  const dim3 grid(ceil_div(step.slots, kDown),
                  ceil_div(columns, kAcross * (is_large ? kSeveral : 1)), pass.directions);
  with_types(pass.cell.kind, pass.dtype, [&]<class Cell, class T>() {
    launch_dependent(is_large ? pick.template operator()<Cell, T, kSeveral>()
                              : pick.template operator()<Cell, T, 1>(),
                     {grid, dim3(kAcross, kDown), 0, stream}, pass, step, arguments...);
  });
}

__device__ Place own_place(const Recurrence& pass, Step step, int each) {
  return {pass, step, int64_t(blockIdx.x) * kDown + threadIdx.y,
          int(blockIdx.y * kAcross * each + threadIdx.x)};
}

template <class Cell, class T, int kEach>
__global__ void __launch_bounds__(kThreads)
    step_forward(const __grid_constant__ Forward pass, Step step, Matrix products,
                 StagedState state) {
  const Place at = own_place(pass, step, kEach);
  forward_columns<Cell, T, kEach>(
      pass, at, state, [] { join_chain(); },
      [&](auto& sums, int units) {
        LoadedSums<Cell, T, kEach> terms;
        terms.template load<kRecurrentSide>(at.sums_in_slot<Cell, T>(products, units));
#pragma unroll
        for (int i = 0; i < kEach; ++i)
          add_side<Cell, kRecurrentSide>(sums[i], without_overflow<Cell, T>(terms[i]));
      });
}

template <class T, int kEach>
__global__ void __launch_bounds__(kThreads)
    emit(const __grid_constant__ Forward pass, Step step, Matrix projected, Matrix hidden) {
  const Place at = own_place(pass, step, kEach);
  const Visit visit = at.visit();
  join_chain();
  const int count = visit.active ? at.below(pass.outputs) : 0;
  T outputs[kEach] = {};
  at.in_slot<T>(projected, count).load(outputs);
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    at.in_slot<T>(hidden, count).store(i, outputs[i]);
    at.in_row<T>(pass.output, visit.frame, pass.outputs, count).store(i, outputs[i]);
  }
}

template <class T, int kEach>
__global__ void __launch_bounds__(kThreads)
    collect(const __grid_constant__ Backward pass, Step step, Matrix grad_hidden,
            StepResult result) {
  using Real = Accumulator<T>;
  const Place at = own_place(pass, step, kEach);
  const Visit visit = at.visit();
  join_chain();
  if (!at.exists()) return;
  const int count = visit.active ? at.below(pass.outputs) : 0,
            stored = at.below(pass.padded_outputs);
  const auto carried = at.in_slot<Real>(grad_hidden, count);
  Real of_state[kEach] = {};
  T of_output[kEach] = {};
  carried.load(of_state);
  at.in_row<T>(pass.grad_output, visit.frame, pass.outputs, count).load(of_output);
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const T total(of_state[i] + Real(of_output[i]));
    carried.store(i, 0);
    at.in_slot<T>(result.operand, stored).store(i, total);
    at.in_row<T>(result.rows, visit.row, pass.padded_outputs, visit.active ? stored : 0)
        .store(i, total);
  }
}

template <class Cell, class T, int kEach>
__global__ void __launch_bounds__(kThreads)
    step_backward(const __grid_constant__ Backward pass, Step step, StagedState grad,
                  StepResult grad_gates, Matrix hidden_before) {
  backward_columns<Cell, T, kEach, /*kAccumulates=*/true>(
      pass, own_place(pass, step, kEach), grad, grad_gates, hidden_before, [] { join_chain(); },
      [](auto&, int) {});
}

}  // namespace

void forward_cells(const Forward& pass, Step step, const Matrix& products, const StagedState& state,
                   cudaStream_t stream) {
  launch_step([&]<class Cell, class T, int kEach>() { return step_forward<Cell, T, kEach>; },
              pass.padded_hidden, stream, pass, step, products, state);
}

void emit_projected(const Forward& pass, Step step, const Matrix& projected, const Matrix& hidden,
                    cudaStream_t stream) {
  launch_step([&]<class, class T, int kEach>() { return emit<T, kEach>; }, pass.outputs, stream,
              pass, step, projected, hidden);
}

void collect_projected(const Backward& pass, Step step, const Matrix& grad_hidden,
                       const StepResult& result, cudaStream_t stream) {
  launch_step([&]<class, class T, int kEach>() { return collect<T, kEach>; }, pass.padded_outputs,
              stream, pass, step, grad_hidden, result);
}

void backward_cells(const Backward& pass, Step step, const StagedState& grad,
                    const StepResult& grad_gates, const Matrix& hidden_before,
                    cudaStream_t stream) {
  launch_step([&]<class Cell, class T, int kEach>() { return step_backward<Cell, T, kEach>; },
              pass.padded_hidden, stream, pass, step, grad, grad_gates, hidden_before);
}

}  // namespace seqfuse::cuda::recurrent
