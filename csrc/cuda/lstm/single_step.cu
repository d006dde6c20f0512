// One streaming step in one launch, with nothing staged or rounded. A warp has one unit of up to 8
// sequences.
#include "core/integer.h"
#include "cuda/lstm/cell.cuh"
#include "cuda/lstm/octet.cuh"
#include "cuda/lstm/single_step.h"
#include "cuda/lstm/warp_sums.cuh"

namespace seqfuse::cuda::lstm {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarpSize;
constexpr int kTermsOfLane = kOctet, kSpan = kTermsOfLane * kWarpSize;  // columns at a time

// `T` is the type of the weights.
template <class T>
class UnitStep {
 public:
  using Real = Accumulator<T>;
  using Operands = Real[kWarpSequences][kSpan];

  __device__ UnitStep(const SingleStep& step, Operands& operands)
      : step_(step), operands_(operands) {}

  __device__ void run() {
    const Parameters& own = step_.parameters[direction_];
    const bool has_sum = lane_ / kGates < sequences_ && unit_ < step_.pass.hidden;
    const int64_t sequence = first_sequence_ + lane_ / kGates;
    Real bias = 0, cell = 0;
    if (has_sum && own.input_bias.data != nullptr)
      bias = bias_of(own.input_bias) + bias_of(own.hidden_bias);
    if (has_sum && !is_cut(sequence))
      cell = read(step_.pass.initial.cell, direction_, sequence, unit_);

    const Array3& hidden_before = step_.pass.initial.hidden;
#pragma unroll 1
    for (int is_state = 0; is_state < 2; ++is_state) {
      multiply(is_state ? own.hidden : own.input, is_state ? hidden_before : step_.input, is_state);
    }
    const Real sum = sum_over_warp(sums_) + bias;
    const auto of = [&](int gate) { return __shfl_sync(kAllLanes, sum, gate, kGates); };
    const auto gates = lstm_cell::activate<ExactMath>(Gates<Real>{of(0), of(1), of(2), of(3)});
    if (!has_sum || lane_ % kGates != 0) return;

    cell = next_cell(gates, cell);
    const Real hidden = hidden_state(gates, ExactMath::tanh(cell));
    write(step_.final.cell, sequence, cell);
    write(step_.final.hidden, sequence, hidden);
    store_as(step_.output.data, step_.output.dtype,
             sequence * step_.output.row_stride + direction_ * step_.pass.hidden + unit_, hidden);
  }

 private:
  // By the whole block.
  __device__ void multiply(const Matrix& weight, const Array3& operand, bool is_state) {
    const T* rows[kGates];
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) {
      rows[gate] =
          weight.row<T>(gate * step_.pass.hidden + min(unit_, step_.pass.hidden - 1)) + lane_;
    }
#pragma unroll 1
    for (int first = 0; first < weight.columns; first += kSpan) {
      const int left = int(weight.columns) - first - lane_;
      T weights[kTermsOfLane][kGates];
#pragma unroll
      for (int i = 0; i < kTermsOfLane * kGates; ++i) {
        const int column = i / kGates * kWarpSize;
        weights[i / kGates][i % kGates] = column < left ? (rows[i % kGates] + first)[column] : T{};
      }
      __syncthreads();
      share(operand, first, is_state);
      __syncthreads();
#pragma unroll
      for (int member = 0; member < kWarpSequences; ++member) {
        if (member >= sequences_) break;
#pragma unroll
        for (int i = 0; i < kTermsOfLane * kGates; ++i) {
          sums_[member * kGates + i % kGates] += Real(weights[i / kGates][i % kGates]) *
                                                 operands_[member][i / kGates * kWarpSize + lane_];
        }
      }
    }
  }

  __device__ void share(const Array3& operand, int64_t first, bool is_state) {
    for (int member = threadIdx.x / kWarpSize; member < sequences_; member += kWarps) {
      const int64_t sequence = first_sequence_ + member;
      OctetPlace place =
          octet_at(operand, is_state ? direction_ : 0, sequence, first + lane_ * kOctet);
      if (is_state && is_cut(sequence)) place = {};
      reinterpret_cast<Vector<Real, kOctet>*>(operands_[member])[lane_] = load_octet<Real>(place);
    }
  }

  __device__ bool is_cut(int64_t sequence) const {
    return step_.pass.batch.visit(0, sequence, step_.pass.runs_in_reverse(direction_)).cut;
  }

  __device__ Real bias_of(const Matrix& bias) const {
    return load_as<Real>(bias.data, bias.dtype,
                         (lane_ % kGates * step_.pass.hidden + unit_) * bias.row_stride);
  }

  __device__ static Real read(const Array3& array, int64_t outer, int64_t sequence,
                              int64_t column) {
    if (array.data == nullptr) return 0;
    return load_as<Real>(array.data, array.dtype, array.offset(outer, sequence, column));
  }

  __device__ void write(const Array3& state, int64_t sequence, Real value) const {
    store_as(state.data, state.dtype, state.offset(direction_, sequence, unit_), value);
  }

  const SingleStep& step_;
  Operands& operands_;
  const int lane_ = threadIdx.x % kWarpSize, direction_ = blockIdx.z;
  const int64_t unit_ = blockIdx.y * kWarps + threadIdx.x / kWarpSize;
  const int64_t first_sequence_ = int64_t(blockIdx.x) * kWarpSequences;
  const int sequences_ = min(step_.pass.batch.size - first_sequence_, int64_t(kWarpSequences));
  Real sums_[kWarpSize] = {};  // [sequence][gate]
};

template <class T>
__global__ void __launch_bounds__(kThreads) take_step(const __grid_constant__ SingleStep step) {
  alignas(16) __shared__ typename UnitStep<T>::Operands operands;
  UnitStep<T>(step, operands).run();
}

}  // namespace

void run_single_step(const SingleStep& step, cudaStream_t stream) {
  const dim3 grid(ceil_div(step.pass.batch.size, kWarpSequences),
                  ceil_div(step.pass.hidden, kWarps), step.pass.directions);
  with_dtype(step.parameters[0].input.dtype, [&]<class T>() {
    launch(take_step<T>, {grid, kThreads, 0, stream}, step);
  });
}

}  // namespace seqfuse::cuda::lstm
