// Copies between the caller's tensors and the padded work matrices.
#include <algorithm>
#include <cassert>
#include <cstdio>

#include "cuda/recurrent/mover.cuh"
#include "cuda/recurrent/staging.h"

namespace seqfuse::cuda::recurrent {
namespace {

__device__ Route directed(Way way, const OctetPlace& callers, const OctetPlace& staged) {
  return way == Way::kToStaged ? Route{callers, staged} : Route{staged, callers};
}

__host__ __device__ Grid grid_of(const WeightCopy& copy) {
  return {copy.staged.rows, copy.staged.columns};
}

__device__ Route route_of(const WeightCopy& copy, int64_t row, int64_t column) {
  const auto& [parameter, staged, gates, way] = copy;
  const int shift = __ffs(gates) - 1;  // a run's length is a power of two
  const int64_t units = parameter.rows >> shift, unit = row >> shift, gate = row & (gates - 1);
  return directed(way,
                  unit < units ? octet_at(parameter, gate * units + unit, column) : OctetPlace{},
                  octet_at(staged, row, column));
}

__device__ void check_length(const Batch& batch, int64_t sequence) {
  if (batch.lengths == nullptr || batch.lengths[sequence] == batch.length(sequence)) return;
  printf("seqfuse: lengths[%ld] is %ld, but needs to be in [0, %ld]\n", sequence,
         batch.lengths[sequence], batch.steps);
  __assert_fail("seqfuse: lengths out of range", __FILE__, __LINE__, __func__);
}

__host__ __device__ Grid grid_of(const FrameCopy& copy) {
  return {copy.batch.steps * copy.batch.size,
          copy.way == Way::kToStaged ? copy.rows.columns : copy.frames.columns};
}

__device__ Route route_of(const FrameCopy& copy, int64_t frame, int64_t column) {
  const auto& [batch, frames, rows, way] = copy;
  const int64_t time = frame / batch.size, sequence = frame % batch.size;
  if (way == Way::kToStaged && time == 0 && column == 0) check_length(batch, sequence);
  // Unaligned rows take single stores, which coalesce only if the threads' columns interleave.
  const bool interleaves = way == Way::kToCaller && frames.columns % kOctet != 0;
  const int64_t first = interleaves ? column / kOctet : column;
  OctetPlace callers = octet_at(frames, time, sequence, first);
  OctetPlace staged = octet_at(rows, batch.row(time, sequence), first);
  if (interleaves) {
    const int64_t threads = ceil_div(frames.columns, kOctet);
    callers.stride *= threads;
    staged.stride *= threads;
    staged.count = callers.count = ceil_div(callers.count, threads);
  }
  if (time < batch.length(sequence))
    return rows.data == nullptr ? Route{} : directed(way, callers, staged);
  if (way == Way::kToCaller) return {{}, callers};
  return batch.offsets == nullptr ? Route{{}, staged} : Route{};
}

// The frames come first, since most blocks are theirs.
struct CopyMover {
  static constexpr int kMostFrames = 3,
                       kMostWeights = 16;  // two runs of four parameters in two directions
  static_assert(kMostFrames + kMostWeights <= kMostJobs);

  FrameCopy frames[kMostFrames];
  WeightCopy weights[kMostWeights];
  unsigned frame_jobs;

  __host__ __device__ Grid grid(unsigned job) const {
    return job < frame_jobs ? grid_of(frames[job]) : grid_of(weights[job - frame_jobs]);
  }

  __device__ Route route(unsigned job, int64_t row, int64_t column) const {
    return job < frame_jobs ? route_of(frames[job], row, column)
                            : route_of(weights[job - frame_jobs], row, column);
  }
};

struct StateMover {
  Batch batch;
  Array3 tensors[2];
  Matrix staged[2];
  Way way;

  __host__ __device__ Grid grid(unsigned job) const {
    return {staged[job].rows, staged[job].columns};
  }

  __device__ Route route(unsigned job, int64_t row, int64_t column) const {
    const int64_t sequence = batch.sequence_in(row % batch.size);
    if (batch.is_finished(sequence)) return {};
    return directed(way, octet_at(tensors[job], row / batch.size, sequence, column),
                    octet_at(staged[job], row, column));
  }
};

void move_state(const Batch& batch, const State& state, const StagedState& staged, Way way,
                cudaStream_t stream) {
  run_mover(StateMover{batch, {state.hidden, state.carried}, {staged.hidden, staged.carried}, way},
            2, staged.carried.dtype, stream);
}

}  // namespace

void Copies::add_gates(const Matrix& parameter, const Matrix& whole, const Matrix& split, Way way) {
  const CellTraits& cell = pass_.cell;
  const int64_t first_split = cell.whole_gates() * pass_.hidden;
  weights_.push_back({parameter.row_range(0, first_split), whole, cell.whole_gates(), way});
  if (cell.split_gates == 0) return;
  weights_.push_back({parameter.row_range(first_split, parameter.rows - first_split), split,
                      cell.split_gates, way});
}

void Copies::add_weights(const Parameters* parameters, Matrix Parameters::*which,
                         const Matrix& staged, Way way) {
  for (int direction = 0; staged.data != nullptr && direction < pass_.directions; ++direction) {
    const Matrix band = staged.row_band(direction, pass_.directions);
    if (which == &Parameters::projection) {
      weights_.push_back({parameters[direction].*which, band, /*gates=*/1, way});
      continue;
    }
    const int64_t whole = pass_.cell.whole_gates() * pass_.padded_hidden;
    add_gates(parameters[direction].*which, band.row_range(0, whole),
              band.row_range(whole, band.rows - whole), way);
  }
}

void Copies::clear_padding_frames(const Matrix& frames) {
  const Batch& batch = pass_.batch;
  if (batch.lengths == nullptr || batch.packed || frames.data == nullptr) return;
  add_frames(batch, frames.as_frames(batch.size), {}, Way::kToCaller);
}

void Copies::clear_padding_rows(const Matrix& rows) {
  if (pass_.batch.offsets == nullptr) clear_padding_frames(rows);
}

void Copies::launch(cudaStream_t stream) const {
  CopyMover mover{{}, {}, unsigned(frames_.size())};
  assert(frames_.size() <= CopyMover::kMostFrames && weights_.size() <= CopyMover::kMostWeights);
  std::copy(frames_.begin(), frames_.end(), mover.frames);
  std::copy(weights_.begin(), weights_.end(), mover.weights);
  run_mover(mover, frames_.size() + weights_.size(), pass_.dtype, stream);
}

void stage_state(const Batch& batch, const State& state, const StagedState& staged,
                 cudaStream_t stream) {
  move_state(batch, state, staged, Way::kToStaged, stream);
}

void unstage_state(const Batch& batch, const StagedState& staged, const State& state,
                   cudaStream_t stream) {
  move_state(batch, state, staged, Way::kToCaller, stream);
}

}  // namespace seqfuse::cuda::recurrent
