// What the 1-d kernels share. A block takes a segment of 32 channels into shared memory, as rows of
// accumulators whatever the layout. A lane is a channel, so every bound is the same across a warp.
// A stride of S is S plain correlations, each on every S-th input and tap: its phases.
#pragma once

#include "cuda/common/dependent_launch.cuh"
#include "cuda/common/packed.cuh"
#include "cuda/depthwise_conv/batches.cuh"
#include "cuda/depthwise_conv/kernels.h"

namespace seqfuse::cuda::depthwise_conv {

constexpr int kRun = LineTiles::kRun;
constexpr int kTileChannels = LineTiles::kChannels;

template <class Real>
using Quad = Vector<Real, 4>;

template <class Real>
__device__ Quad<Real>& quad_at(Real* aligned) {
  return *reinterpret_cast<Quad<Real>*>(aligned);
}

// sums[r] += a[k] * b[k + r] over k < count. Both are aligned to quads, which are read whole; no
// product beyond `count` is formed, so nothing spreads a NaN. b passes through a ring of registers.
template <class Real>
__device__ void correlate(Real (&sums)[kRun], Real* a, Real* b, int count) {
  constexpr int kRing = kRun / 4 + 1;
  Quad<Real> ring[kRing];
#pragma unroll
  for (int q = 0; q < kRing - 1; ++q) ring[q] = quad_at(b + 4 * q);
  const auto turn = [&](int limit) {
#pragma unroll
    for (int q = 0; q < kRing; ++q) {
      if (4 * q >= limit) return;
      const Quad<Real> factors = quad_at(a + 4 * q);
      ring[(q + kRing - 1) % kRing] = quad_at(b + kRun + 4 * q);
#pragma unroll
      for (int k = 4 * q; k < 4 * q + 4; ++k) {
        if (k >= limit) return;
#pragma unroll
        for (int r = 0; r < kRun; ++r) {
          sums[r] += factors[k % 4] * ring[(k + r) / 4 % kRing][(k + r) % 4];
        }
      }
    }
  };
#pragma unroll 1
  for (; count >= 4 * kRing; count -= 4 * kRing, a += 4 * kRing, b += 4 * kRing) turn(4 * kRing);
  turn(count);
}

// Bits [first, end) of kRun.
__device__ inline unsigned run_bits(int first, int end) {
  return ((1u << min(max(end, 0), kRun)) - 1) & ~((1u << min(max(first, 0), kRun)) - 1);
}

// Where a tile lies in a tensor. Threads lie along memory, and each moves kRun elements across it.
template <class T>
struct LineView {
  using Element = Packed<std::remove_const_t<T>>;
  using Real = typename Element::Real;

  T* origin;                      // column 0 of the tile's first channel, in one sample
  int channel_step, column_step;  // bytes
  int first_column, end_column;   // of those that exist
  int channels;                   // rows that exist
  bool channels_last;

  __device__ T* at(int row, int column) const {
    return step_by(origin, int64_t(row) * channel_step + int64_t(column) * column_step);
  }

  // Also asks L2 for the same elements `later` elements on, unless that is 0. The lanes share that.
  __device__ static void load_run(Real (&values)[kRun], T* from, int step, unsigned bits,
                                  int64_t later) {
    Element loaded[kRun];
    const int mine = threadIdx.x % kRun;
    T* const ahead = step_by(from + later, int64_t(mine) * step);
#pragma unroll
    for (int i = 0; i < kRun; ++i, from = step_by(from, step))
      loaded[i] = Element::load(bits & 1u << i, from);
    prefetch_to_l2_if(later == 0 ? 0 : bits & 1u << mine, ahead);
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[i] = loaded[i].get();
  }

  __device__ static void store_run(T* to, int step, unsigned bits, const Real (&values)[kRun]) {
#pragma unroll
    for (int i = 0; i < kRun; ++i, to = step_by(to, step)) {
      Element::round(values + i).store(bits & 1u << i, to);
    }
  }

  __device__ static void put_run(Real* to, const Real (&values)[kRun]) {
#pragma unroll
    for (int i = 0; i < kRun; i += 4) {
      quad_at(to + i) = {{values[i], values[i + 1], values[i + 2], values[i + 3]}};
    }
  }

  // Fills `count` columns, rounded up to runs if the channels are last, with zeros for what does
  // not exist.
  __device__ void load(Real* tile, int pitch, int count, int64_t later) const {
    Real values[kRun];
    if (channels_last) {
      const int lane = threadIdx.x % kWarpSize;
#pragma unroll 1
      for (int j = threadIdx.x / kWarpSize * kRun; j < count; j += blockDim.x / kWarpSize * kRun) {
        const unsigned bits = run_bits(first_column - j, min(end_column, count) - j);
        load_run(values, at(lane, j), column_step, lane < channels ? bits : 0, later);
        put_run(tile + lane * pitch + j, values);
      }
      return;
    }
#pragma unroll 1
    for (int task = threadIdx.x; task < 2 * count; task += blockDim.x) {
      const int row = task < count ? 0 : kRun, j = task < count ? task : task - count;
      load_run(values, at(row, j), channel_step, column_bits(row, j), later);
#pragma unroll
      for (int i = 0; i < kRun; ++i) tile[(row + i) * pitch + j] = values[i];
    }
  }

  // Hands over this thread's results: straight to memory if the channels are last, or else to
  // `tile`, which flush() writes out after a barrier.
  __device__ void emit(Real* tile, int pitch, const Real (&values)[kRun]) const {
    const int lane = threadIdx.x % kWarpSize, j = threadIdx.x / kWarpSize * kRun;
    if (!channels_last) return put_run(tile + lane * pitch + j, values);
    const unsigned bits = lane < channels ? run_bits(first_column - j, end_column - j) : 0;
    store_run(at(lane, j), column_step, bits, values);
  }

  __device__ void flush(const Real* tile, int pitch) const {
    if (channels_last) return;
    const int count = blockDim.x / 2;
    const int row = threadIdx.x < count ? 0 : kRun, j = threadIdx.x - (row ? count : 0);
    Real values[kRun];
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[i] = tile[(row + i) * pitch + j];
    store_run(at(row, j), channel_step, column_bits(row, j), values);
  }

  __device__ unsigned column_bits(int row, int j) const {
    return j >= first_column && j < end_column ? run_bits(0, channels - row) : 0;
  }
};

// A block's share: 32 input channels, one copy of each that the multiplier asks for, one segment
// of their lines, and every `parts`-th sample.
struct Segment {
  int channel, channels, piece, part;
  int output_channel;  // of the first; the next is `multiplier` further on
  int cell;            // the first

  __device__ explicit Segment(const Job& job) {
    const Cut& cut = job.plan.columns;
    const unsigned groups = unsigned(job.plan.team.groups),
                   multiplier = unsigned(job.problem.multiplier);
    const unsigned group = blockIdx.x % groups;
    channel = group / multiplier * kTileChannels;
    channels = min(kTileChannels, int(job.problem.channels) - channel);
    output_channel = channel * multiplier + group % multiplier;
    piece = blockIdx.x / groups % cut.pieces;
    part = blockIdx.x / groups / cut.pieces;
    cell = cut.first_cell(piece, job.problem.columns);
  }

  __device__ int64_t output_channel_of(const Job& job, int row) const {
    return output_channel + row * int(job.problem.multiplier);
  }

  // The input, or its gradient, under tap `tap` of the segment's windows.
  template <class T>
  __device__ LineView<T> inputs(const Job& job, T* data, int sample, int tap) const {
    const Window& axis = job.problem.columns;
    const ImageStrides& strides = job.input_strides;
    return view(data + strides.offset(sample, channel, 0, 0), int(strides.channel),
                int(strides.column), cell * axis.stride - axis.padding + tap * axis.dilation,
                axis.stride > 1 ? axis.by_stride : axis.by_dilation, int(axis.input),
                job.problem.input_channels_last);
  }

  template <class T>
  __device__ LineView<T> outputs(const Job& job, T* data, int sample) const {
    const Window& axis = job.problem.columns;
    const ImageStrides& strides = job.output_strides;
    return view(data + strides.offset(sample, output_channel, 0, 0),
                int(strides.channel * job.problem.multiplier), int(strides.column), cell,
                axis.by_dilation, int(axis.output), job.problem.output_channels_last);
  }

  // Tile `phase` gets taps phase, phase + S, ..., counted from the last if `flipped`.
  template <class T, class Real>
  __device__ void load_weights(const Job& job, Real* tiles, bool flipped) const {
    const int taps = job.problem.columns.kernel;
    const auto load = [&](bool wanted, int i) {
      const int row = job.plan.tiles.by_kernel.divide<int>(i);
      return Packed<T>::load(wanted, static_cast<const T*>(job.weight) +
                                         output_channel_of(job, row) * taps + (i - row * taps));
    };
    load_in_batches<8>(
        threadIdx.x, channels * taps, blockDim.x, load, [&](int row, Packed<T> weight) {
          const int own = job.plan.tiles.by_kernel.take_digit(row);
          int tap = flipped ? taps - 1 - own : own;
          const int phase = job.problem.columns.by_stride.take_digit(tap);
          tiles[(phase * kTileChannels + row) * job.plan.tiles.weight_pitch + tap] = weight.get();
        });
  }

 private:
  // Column j of the tile is at `start + j * spacing` on a line of `length`.
  template <class T>
  __device__ LineView<T> view(T* line, int channel_stride, int column_stride, int start,
                              const Divisor& spacing, int length, bool channels_last) const {
    const int step = int(spacing.value());
    const auto columns_before = [&](int position) {
      const int distance = max(0, position - start);
      return step == 1 ? distance : int(spacing.divide(distance + step - 1));
    };
    return {line + int64_t(start) * column_stride,
            channel_stride * int(sizeof(T)),
            step * column_stride * int(sizeof(T)),
            columns_before(0),
            columns_before(length),
            channels,
            channels_last};
  }
};

__device__ inline int taps_in_phase(const Window& axis, int phase) {
  return int(axis.by_stride.divide(axis.kernel - phase + axis.stride - 1));
}

inline void launch_lines(void (*kernel)(Job), const Job& job, cudaStream_t stream) {
  constexpr int kDefaultSharedBytes = 48 * 1024;
  const Plan& plan = job.plan;
  if (plan.tiles.shared_bytes > kDefaultSharedBytes) allow_all_shared_memory(kernel);
  launch_dependent(
      kernel,
      {unsigned(plan.team.groups * plan.columns.pieces * plan.team.parts),
       unsigned(plan.tiles.warps * kWarpSize), size_t(plan.tiles.shared_bytes), stream},
      job);
}

}  // namespace seqfuse::cuda::depthwise_conv
