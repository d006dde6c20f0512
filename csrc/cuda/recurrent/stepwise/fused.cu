// A small step in one kernel, without tensor cores. A block has 4 units of 8 slots. Each of its
// warps multiplies 4 vectors of H weights: forward, one unit's gates; backward, H rows of each
// unit's column, if the cell has so many. Then the first warp's threads take a cell each.
#include "core/integer.h"
#include "cuda/recurrent/stepwise/cells.cuh"
#include "cuda/recurrent/warp_sums.cuh"

namespace seqfuse::cuda::recurrent {
namespace {

constexpr int kUnits = kWarpVectors, kSlots = kWarpSequences, kWarps = 4,
              kThreads = kWarps * kWarpSize;

template <class T>
using Stretch = Vector<T, 16 / sizeof(T)>;

// [warp][slot][vector]
template <class Real>
using WarpSums = Real[kWarps][kSlots][kUnits];

__device__ int64_t first_slot() { return int64_t(blockIdx.x) * kSlots; }
__device__ int first_unit() { return blockIdx.y * kUnits; }
__device__ int own_warp() { return threadIdx.x / kWarpSize; }
__device__ int own_slot() { return threadIdx.x / kUnits; }
__device__ int own_unit() { return threadIdx.x % kUnits; }

__device__ Place own_place(const Recurrence& pass, int64_t step) {
  const Step of_thread{step, own_warp() == 0 ? pass.batch.size : 0};
  return {pass, of_thread, first_slot() + own_slot(), first_unit() + own_unit()};
}

// By the whole block, of `columns` columns of `operand` from `first` on. `read_weights(column,
// stretches)` gives a stretch of each of the warp's vectors.
template <class T, class ReadWeights>
__device__ void multiply(const Recurrence& pass, const Matrix& operand, int64_t first, int columns,
                         const ReadWeights& read_weights, WarpSums<Accumulator<T>>& sums) {
  using Real = Accumulator<T>;
  constexpr int kStretch = sizeof(Stretch<T>) / sizeof(T);
  const int lane = threadIdx.x % kWarpSize;
  const int last_slot = min(pass.batch.size - first_slot(), int64_t(kSlots)) - 1;
  const T* rows = operand.row<T>(blockIdx.z * pass.batch.size + first_slot()) + first;
  Real own[kWarpSize] = {};
  for (int column = lane * kStretch; column < columns; column += kWarpSize * kStretch) {
    Stretch<T> weights[kUnits], values[kSlots];
    read_weights(column, weights);
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      values[slot] = *reinterpret_cast<const Stretch<T>*>(
          rows + min(slot, last_slot) * operand.row_stride + column);
    }
#pragma unroll
    for (int i = 0; i < kStretch * kWarpSize; ++i) {
      const int at = i / kWarpSize, sum = i % kWarpSize;
      own[sum] += Real(weights[sum % kUnits][at]) * Real(values[sum / kUnits][at]);
    }
  }
  sums[own_warp()][lane / kUnits][lane % kUnits] = sum_over_warp(own);
  __syncthreads();
}

template <class Cell, class T>
__global__ void __launch_bounds__(kThreads)
    step_forward(const __grid_constant__ Forward pass, int64_t step, Matrix hidden,
                 StagedState state) {
  using Real = Accumulator<T>;
  __shared__ WarpSums<Real> sums;
  constexpr int kGates = Cell::kTraits.gates;
  const T* weights = pass.weight.row<T>(blockIdx.z * pass.gate_columns());
  const auto read_weights = [&](int column, Stretch<T>* stretches) {
#pragma unroll
    for (int gate = 0; gate < kUnits; ++gate) {
      const int row = staged_row<Cell>(pass.padded_hidden, first_unit() + own_warp(), gate);
      stretches[gate] = gate < kGates ? *reinterpret_cast<const Stretch<T>*>(
                                            weights + row * pass.weight.row_stride + column)
                                      : Stretch<T>{};
    }
  };
  const Place at = own_place(pass, step);
  forward_columns<Cell, T, 1>(
      pass, at, state,
      [&] {
        join_chain();
        multiply<T>(pass, hidden, 0, pass.padded_hidden, read_weights, sums);
      },
      [&](auto& own, int) {
        const auto of_gate = [&](int gate) { return sums[own_unit()][own_slot()][gate]; };
        add_side<Cell, kRecurrentSide>(own[0], recurrent_sums<Cell, Real>(of_gate));
      });
  if (at.exists() && !at.visit().active)
    at.in_slot<T>(state.hidden, 1)[0] = at.in_slot<T>(hidden, 1)[0];
}

template <class Cell, class T>
__global__ void __launch_bounds__(kThreads)
    step_backward(const __grid_constant__ Backward pass, int64_t step, Matrix later,
                  StagedState grad, Matrix operand) {
  using Real = Accumulator<T>;
  __shared__ WarpSums<Real> sums;
  constexpr int kGates = Cell::kTraits.gates;
  const int64_t first = own_warp() * pass.padded_hidden,
                first_row = blockIdx.z * pass.gate_columns() + first;
  const auto read_weights = [&](int column, Stretch<T>* stretches) {
#pragma unroll
    for (int i = 0; i < int(sizeof(Stretch<T>) / sizeof(T)); ++i) {
      const auto of_units = *reinterpret_cast<const Vector<T, kUnits>*>(
          pass.weight.row<T>(first_row + column + i) + first_unit());
#pragma unroll
      for (int unit = 0; unit < kUnits; ++unit) stretches[unit][i] = of_units[unit];
    }
  };
  backward_columns<Cell, T, 1, /*kAccumulates=*/false>(
      pass, own_place(pass, step), grad, {operand, pass.grad_gates}, pass.hidden_before,
      [&] {
        join_chain();
        if (later.data == nullptr) return;
        multiply<T>(pass, later, first, own_warp() < kGates ? pass.padded_hidden : 0, read_weights,
                    sums);
      },
      [&](auto& own, int units) {
        const auto of = [&](int warp) { return sums[warp][own_slot()][own_unit()]; };
        if (later.data != nullptr && units > 0) own[0] += (of(0) + of(1)) + (of(2) + of(3));
      });
}

Launch over_cells(const Recurrence& pass, cudaStream_t stream) {
  return {dim3(ceil_div(pass.batch.size, kSlots), pass.padded_hidden / kUnits, pass.directions),
          kThreads, 0, stream};
}

}  // namespace

void forward_fused(const Forward& pass, int64_t step, const Matrix& hidden,
                   const StagedState& state, cudaStream_t stream) {
  with_types(pass.cell.kind, pass.dtype, [&]<class Cell, class T>() {
    launch_dependent(step_forward<Cell, T>, over_cells(pass, stream), pass, step, hidden, state);
  });
}

void backward_fused(const Backward& pass, int64_t step, const Matrix& later,
                    const StagedState& grad, const Matrix& operand, cudaStream_t stream) {
  with_types(pass.cell.kind, pass.dtype, [&]<class Cell, class T>() {
    launch_dependent(step_backward<Cell, T>, over_cells(pass, stream), pass, step, later, grad,
                     operand);
  });
}

}  // namespace seqfuse::cuda::recurrent
