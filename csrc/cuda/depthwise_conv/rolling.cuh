// What the rolling kernels share. A thread owns a strip a few columns wide and walks down its rows.
// Weights and unfinished rows stay in registers, so each row is loaded once, a step before its use.
#pragma once

#include "cuda/common/dependent_launch.cuh"
#include "cuda/common/packed.cuh"
#include "cuda/depthwise_conv/batches.cuh"
#include "cuda/depthwise_conv/team.cuh"

namespace seqfuse::cuda::depthwise_conv {

// One row of a strip that owns kOwn columns and also sees kBefore and kAfter beside them.
template <class T, Access kAccess, int kOwn, int kBefore = 0, int kAfter = 0>
struct StripRow {
  static constexpr int kChannels = RollingShape{.access = kAccess}.channels();
  static constexpr int kChunkColumns = kAccess == Access::kColumns      ? kOwn
                                       : kAccess == Access::kColumnPair ? 2
                                                                        : 1;
  static constexpr int kChunksBefore = ceil_div(kBefore, kChunkColumns);
  static constexpr int kChunks = kChunksBefore + ceil_div(kOwn + kAfter, kChunkColumns);
  static constexpr int kOwnChunks = kOwn / kChunkColumns;
  static constexpr int kColumns = kBefore + kOwn + kAfter;
  using Real = Accumulator<T>;
  using Chunk = Packed<T, kChannels * kChunkColumns>;
  using Values = Real[kColumns][kChannels];

  Chunk chunks[kChunks];

  // A bit for each chunk that lies in [0, width), when the first own column is `column`.
  __device__ static unsigned inside(int column, int dilation, int width) {
    unsigned bits = 0;
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const int at = column + (i - kChunksBefore) * kChunkColumns * dilation;
      bits |= unsigned(unsigned(at) < unsigned(width)) << i;
    }
    return bits;
  }

  // The next chunk, when columns are `step` bytes apart.
  template <class Element>
  __device__ static Element* after(Element* chunk, int64_t step) {
    return kChunkColumns > 1 ? chunk + kChunkColumns : step_by(chunk, step);
  }

  __device__ void load(const T* from, int64_t step, unsigned bits) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i, from = after(from, step))
      chunks[i] = Chunk::load(bits & 1u << i, from);
  }

  __device__ void unpack(Values& values) const {
#pragma unroll
    for (int i = 0; i < kColumns * kChannels; ++i) {
      const int column = i / kChannels - kBefore + kChunksBefore * kChunkColumns;
      values[i / kChannels][i % kChannels] =
          chunks[column / kChunkColumns].get(column % kChunkColumns + i % kChannels);
    }
  }

  __device__ static void store(T* to, int64_t step, unsigned bits, const Values& values) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i, to = after(to, step)) {
      Chunk::round(values[i * kChunkColumns]).store(bits & 1u << i, to);
    }
  }
};

// In bytes, from one row or column of a strip to the next.
struct Steps {
  int64_t row, column;
};

// The part of a tensor that a strip walks: rows [first, end), counted in steps of the dilation from
// (row, column), as far as they lie within (height, width).
struct Extent {
  int row, column, height, width, first, end;
};

// Walks down a strip's rows, from row `start` on, which may be above the extent.
template <class T, class Row>
struct RowCursor {
  T* chunk;  // the current row's first
  Steps steps;
  unsigned columns;
  int row, rows;                 // counted from the first that exists
  int later_offset, later_rows;  // for the prefetch

  __device__ RowCursor(const Job& job, T* plane, const ImageStrides& strides, Steps row_steps,
                       const Extent& extent, int start, int ahead = 0)
      : steps(row_steps),
        columns(Row::inside(extent.column, job.problem.columns.dilation, extent.width)) {
    const Window& axis = job.problem.rows;
    const auto rows_above = [&](int y) {
      const int distance = max(0, y - extent.row - extent.first * axis.dilation);
      return extent.first + int(axis.by_dilation.divide(distance + axis.dilation - 1));
    };
    const int first = rows_above(0);
    const int column =
        extent.column - Row::kChunksBefore * Row::kChunkColumns * job.problem.columns.dilation;
    chunk = plane + strides.offset(0, 0, extent.row + start * axis.dilation, column);
    row = start - first;
    rows = max(0, min(extent.end, rows_above(extent.height)) - first);
    // One request a thread: neighbouring channels ask for different columns of the same sectors.
    const int mine = Row::kChunksBefore + threadIdx.x % Row::kOwnChunks;
    later_offset = ahead * int(steps.row) + mine * Row::kChunkColumns * int(steps.column);
    later_rows = ahead > 0 && columns >> mine & 1 ? rows : 0;
  }

  // Starts loading the next row, and tells whether it exists. `ahead` is the constructor's.
  __device__ bool fetch(Row& to, int ahead) {
    const bool exists = unsigned(row) < unsigned(rows);
    to.load(chunk, steps.column, exists ? columns : 0);
    prefetch_to_l2_if(unsigned(row + ahead) < unsigned(later_rows),
                      step_by(chunk, unsigned(later_offset)));
    advance();
    return exists;
  }

  __device__ void store(const typename Row::Values& values) {
    Row::store(chunk, steps.column, unsigned(row) < unsigned(rows) ? columns : 0, values);
    advance();
  }

  __device__ void advance() {
    chunk = step_by(chunk, steps.row);
    ++row;
  }
};

// What a rolling kernel is launched with.
struct RollingJob : Job {
  Steps input_steps, output_steps;

  explicit RollingJob(const Job& job)
      : Job(job), input_steps(steps(input_strides)), output_steps(steps(output_strides)) {}

  Steps steps(const ImageStrides& strides) const {
    const int bytes = size_of(problem.dtype);
    return {strides.row * problem.rows.dilation * bytes,
            strides.column * problem.columns.dilation * bytes};
  }
};

// A work item: `cells` rows of cells from (row, column) on.
struct Strip {
  int sample, row, column, cells;

  // Rows [first, end) of strip number `item`.
  __device__ Strip(const Job& job, unsigned item, int first, int end) {
    const Cut &rows = job.plan.rows, &columns = job.plan.columns;
    column = columns.first_cell(item % columns.pieces, job.problem.columns);
    item /= columns.pieces;
    row = rows.first + item % rows.pieces + first * job.problem.rows.dilation;
    sample = item / rows.pieces;
    cells = end - first;
  }
};

// Reads the block's weights together, then each thread's own. `shared` holds them all.
template <class T, int kTaps, int kChannels, class Real>
__device__ void load_weights(const Job& job, const Member& me, Real* shared,
                             Real (&weights)[kChannels][kTaps]) {
  const int64_t first = me.first_slot * kChannels;
  const int count =
      int(min(job.problem.output_channels() - first, int64_t(job.plan.team.slots * kChannels)));
  const T* from = static_cast<const T*>(job.weight) + first * kTaps;
  load_in_batches<std::min(kChannels * kTaps, 13)>(
      threadIdx.x, count * kTaps, blockDim.x,
      [&](bool wanted, int i) { return Packed<T>::load(wanted, from + i); },
      [&](int i, Packed<T> weight) { shared[i] = weight.get(); });
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kChannels * kTaps; ++i) {
    weights[i / kTaps][i % kTaps] = shared[me.slot * kChannels * kTaps + i];
  }
}

// Calls `body(strip)` for each of this thread's work items.
template <class Body>
__device__ void for_each_strip(const Job& job, const Member& me, int64_t channel,
                               const Body& body) {
  if (channel >= job.problem.output_channels()) return;
  const Plan& plan = job.plan;
  const unsigned items = unsigned(job.problem.batch) * plan.rows.pieces * plan.columns.pieces;
  const int rows = plan.rows.length, start = int(me.part) * plan.share;
  unsigned item = start / rows * plan.team.workers + me.worker;
#pragma unroll 1
  for (int first = start % rows, end = first + plan.share; end > 0 && item < items;
       first = 0, end -= rows, item += plan.team.workers) {
    body(Strip(job, item, first, min(end, rows)));
  }
}

// Calls `step(adds)` `count` times. With kSkips, the steps in the padding above and below, before
// which `has_data` is false, get a false_type and only move the rows on.
template <bool kSkips, class Step>
__device__ void take_steps(int count, const bool& has_data, const Step& step) {
#pragma unroll 1
  for (; kSkips && count > 0 && !has_data; --count) step(std::false_type());
#pragma unroll 1
  for (; count > 0 && (has_data || !kSkips); --count) step(std::true_type());
#pragma unroll 1
  for (; kSkips && count > 0; --count) step(std::false_type());
}

template <class T, int K, int S, Access kAccess, template <class, int, int, Access> class Thread>
__global__ void __launch_bounds__(Thread<T, K, S, kAccess>::kShape.resident_threads(sizeof(T)), 1)
    rolling_kernel(const __grid_constant__ RollingJob job) {
  await_dependency();
  Thread<T, K, S, kAccess>::work(job);
}

// Goes through the shapes that are built, from this one on, and launches the plan's.
template <template <class, int, int, Access> class Thread, class T, int K = 1, int S = 1,
          Access kAccess = Access::kScalar>
void launch_shape(const Job& job, cudaStream_t stream) {
  const RollingShape& shape = job.plan.shape;
  if constexpr (RollingShape{K, S, kAccess}.is_built(sizeof(T))) {
    if (shape.kernel == K && shape.stride == S && shape.access == kAccess) {
      return launch_dependent(rolling_kernel<T, K, S, kAccess, Thread>,
                              team_launch(job.plan.team, 1, stream), RollingJob(job));
    }
  }
  if constexpr (kAccess != Access::kColumnPair) {
    launch_shape<Thread, T, K, S, Access(int(kAccess) + 1)>(job, stream);
  } else if constexpr (S < 2) {
    launch_shape<Thread, T, K, 2>(job, stream);
  } else if constexpr (K < 7) {
    launch_shape<Thread, T, K + 2>(job, stream);
  }
}

// Runs `Thread<T, K, S, access>::work(job)` on every thread of the plan's team.
template <template <class, int, int, Access> class Thread>
void launch_rolling(const Job& job, cudaStream_t stream) {
  with_dtype(job.problem.dtype, [&]<class T>() { launch_shape<Thread, T>(job, stream); });
}

}  // namespace seqfuse::cuda::depthwise_conv
