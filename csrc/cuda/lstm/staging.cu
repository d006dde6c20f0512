// Copies between the caller's tensors and the padded work matrices.
#include <algorithm>
#include <cassert>
#include <cstdio>

#include "core/lstm_cell.h"
#include "cuda/lstm/mover.cuh"
#include "cuda/lstm/staging.h"

namespace seqfuse::cuda::lstm {
namespace {

using seqfuse::lstm_cell::kGates;

constexpr int kMostCopies = 10;  // five parameters in two directions

__device__ Route directed(bool staging, const OctetPlace& callers, const OctetPlace& staged) {
  return staging ? Route{callers, staged} : Route{staged, callers};
}

struct WeightMover {
  WeightCopy copies[kMostCopies];
  bool staging;

  __host__ __device__ Grid grid(unsigned job) const {
    return {copies[job].staged.rows, copies[job].staged.columns};
  }

  __device__ Route route(unsigned job, int64_t row, int64_t column) const {
    const auto& [parameter, staged, has_gates] = copies[job];
    const int64_t units = has_gates ? parameter.rows / kGates : parameter.rows;
    const int64_t unit = has_gates ? row / kGates : row;
    const int64_t gate = has_gates ? row % kGates : 0;
    return directed(staging,
                    unit < units ? octet_at(parameter, gate * units + unit, column) : OctetPlace{},
                    octet_at(staged, row, column));
  }
};

void move_weights(std::span<const WeightCopy> copies, bool staging, cudaStream_t stream) {
  WeightMover mover{{}, staging};
  std::copy(copies.begin(), copies.end(), mover.copies);
  run_mover(mover, copies.size(), copies.front().staged.dtype, stream);
}

struct FrameMover {
  Batch batch;
  Array3 frames;
  Matrix rows;  // if absent, only the padding is written
  bool staging;

  __host__ __device__ Grid grid(unsigned) const {
    return {batch.steps * batch.size, staging ? rows.columns : frames.columns};
  }

  __device__ Route route(unsigned, int64_t frame, int64_t column) const {
    const int64_t time = frame / batch.size, sequence = frame % batch.size;
    if (staging && time == 0 && column == 0) check_length(sequence);
    const OctetPlace callers = octet_at(frames, time, sequence, column);
    const OctetPlace staged = octet_at(rows, batch.row(time, sequence), column);
    if (time < batch.length(sequence)) {
      return rows.data == nullptr ? Route{} : directed(staging, callers, staged);
    }
    if (!staging) return {{}, callers};
    return batch.offsets == nullptr ? Route{{}, staged} : Route{};
  }

  __device__ void check_length(int64_t sequence) const {
    if (batch.lengths == nullptr || batch.lengths[sequence] == batch.length(sequence)) return;
    printf("lstm: lengths[%ld] is %ld, but needs to be in [0, %ld]\n", sequence,
           batch.lengths[sequence], batch.steps);
    __assert_fail("lstm: lengths out of range", __FILE__, __LINE__, __func__);
  }
};

struct StateMover {
  Batch batch;
  Array3 tensors[2];
  Matrix staged[2];
  bool staging;

  __host__ __device__ Grid grid(unsigned job) const {
    return {staged[job].rows, staged[job].columns};
  }

  __device__ Route route(unsigned job, int64_t row, int64_t column) const {
    const int64_t sequence = batch.sequence_in(row % batch.size);
    return directed(staging, octet_at(tensors[job], row / batch.size, sequence, column),
                    octet_at(staged[job], row, column));
  }
};

void move_state(const Batch& batch, const State& state, const StagedState& staged, bool staging,
                cudaStream_t stream) {
  run_mover(StateMover{batch, {state.hidden, state.cell}, {staged.hidden, staged.cell}, staging}, 2,
            staged.cell.dtype, stream);
}

}  // namespace

void stage_weights(std::span<const WeightCopy> copies, cudaStream_t stream) {
  move_weights(copies, /*staging=*/true, stream);
}

void unstage_weights(std::span<const WeightCopy> copies, cudaStream_t stream) {
  move_weights(copies, /*staging=*/false, stream);
}

void gather_frames(const Batch& batch, const Array3& frames, const Matrix& rows,
                   cudaStream_t stream) {
  run_mover(FrameMover{batch, frames, rows, /*staging=*/true}, 1, rows.dtype, stream);
}

void scatter_frames(const Batch& batch, const Matrix& rows, const Array3& frames,
                    cudaStream_t stream) {
  run_mover(FrameMover{batch, frames, rows, /*staging=*/false}, 1, rows.dtype, stream);
}

void clear_padding_frames(const Batch& batch, const Matrix& frames, cudaStream_t stream) {
  if (batch.lengths == nullptr || batch.packed || frames.data == nullptr) return;
  scatter_frames(batch, {}, frames.as_frames(batch.size), stream);
}

void clear_padding_rows(const Batch& batch, const Matrix& rows, cudaStream_t stream) {
  if (batch.offsets == nullptr) clear_padding_frames(batch, rows, stream);
}

void stage_state(const Batch& batch, const State& state, const StagedState& staged,
                 cudaStream_t stream) {
  move_state(batch, state, staged, /*staging=*/true, stream);
}

void unstage_state(const Batch& batch, const StagedState& staged, const State& state,
                   cudaStream_t stream) {
  move_state(batch, state, staged, /*staging=*/false, stream);
}

}  // namespace seqfuse::cuda::lstm
