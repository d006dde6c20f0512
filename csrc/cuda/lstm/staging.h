// The kernels around the recurrence. Work matrices have a multiple of 8 columns, and rows aligned
// to 16 bytes.
#pragma once

#include <cuda_runtime_api.h>

#include <span>

#include "cuda/lstm/views.h"

namespace seqfuse::cuda::lstm {

// A parameter or its gradient, and its padded place among the work matrices.
struct WeightCopy {
  Matrix parameter, staged;
  bool has_gates;  // the parameter's row g * hidden + u is staged in row u * 4 + g
};

void stage_weights(std::span<const WeightCopy> copies, cudaStream_t stream);
void unstage_weights(std::span<const WeightCopy> copies, cudaStream_t stream);

// Both turn padding into zeros.
void gather_frames(const Batch& batch, const Array3& frames, const Matrix& rows,
                   cudaStream_t stream);
void scatter_frames(const Batch& batch, const Matrix& rows, const Array3& frames,
                    cudaStream_t stream);

// Both do nothing where there is no padding.
void clear_padding_frames(const Batch& batch, const Matrix& frames, cudaStream_t stream);
void clear_padding_rows(const Batch& batch, const Matrix& rows, cudaStream_t stream);

// A state in the order of the slots: [directions * batch.size][H or P].
struct StagedState {
  Matrix hidden, cell;
};

void stage_state(const Batch& batch, const State& state, const StagedState& staged,
                 cudaStream_t stream);
void unstage_state(const Batch& batch, const StagedState& staged, const State& state,
                   cudaStream_t stream);

// Row i of `sums` becomes the sum of the i-th of that many bands of `matrix`.
void sum_bands(const Matrix& matrix, const Matrix& sums, cudaStream_t stream);

}  // namespace seqfuse::cuda::lstm
