// 1-d kernels of up to 192 taps. Every result, the weight's gradient too, is a `correlate`.
#include "cuda/depthwise_conv/lines.cuh"

namespace seqfuse::cuda::depthwise_conv {
namespace {

constexpr int kMaxThreads = LineTiles::kMaxWarps * kWarpSize;

template <class Real>
__device__ Real* shared_tiles() {
  extern __shared__ uint4 shared_memory[];
  return reinterpret_cast<Real*>(shared_memory);
}

// How many elements on L2 should be filled, or 0.
__device__ int64_t later(const Job& job, int sample, const ImageStrides& strides) {
  const int ahead = job.plan.prefetch * int(job.plan.team.parts);
  return sample + ahead < job.problem.batch ? ahead * strides.sample : 0;
}

template <class T>
__global__ void __launch_bounds__(kMaxThreads, sizeof(T) == 8 ? 1 : 2)
    lines_forward_kernel(const __grid_constant__ Job job) {
  using Real = Accumulator<T>;
  const LineTiles& tiles = job.plan.tiles;
  const Window& axis = job.problem.columns;
  const int lane = threadIdx.x % kWarpSize, run = threadIdx.x / kWarpSize * kRun;
  const int phases = min(axis.stride, axis.kernel);
  Real* weights = shared_tiles<Real>();
  Real* windows = weights + axis.stride * kTileChannels * tiles.weight_pitch;
  Real* results = windows + axis.stride * kTileChannels * tiles.window_pitch;

  await_dependency();
  const Segment segment(job);
  const int length =
      min(job.plan.columns.length, segment.outputs(job, static_cast<T*>(job.output), 0).end_column);
  const bool has_bias = job.bias && lane < segment.channels;
  const Real bias =
      has_bias ? Real(static_cast<const T*>(job.bias)[segment.output_channel_of(job, lane)]) : 0;
  segment.load_weights<T>(job, weights, false);

#pragma unroll 1
  for (int sample = segment.part; sample < job.problem.batch; sample += job.plan.team.parts) {
#pragma unroll 1
    for (int phase = 0; phase < phases; ++phase) {
      segment.inputs(job, static_cast<const T*>(job.input), sample, phase)
          .load(windows + phase * kTileChannels * tiles.window_pitch, tiles.window_pitch,
                length + tiles.phase_taps - 1, later(job, sample, job.input_strides));
    }
    __syncthreads();  // The windows are written, and the last results read.
    const auto output = segment.outputs(job, static_cast<T*>(job.output), sample);
    if (run < length) {
      Real sums[kRun];
#pragma unroll
      for (Real& sum : sums) sum = bias;
#pragma unroll 1
      for (int phase = 0; phase < phases; ++phase) {
        const int row = phase * kTileChannels + lane;
        correlate(sums, weights + row * tiles.weight_pitch,
                  windows + row * tiles.window_pitch + run, taps_in_phase(axis, phase));
      }
      output.emit(results, tiles.result_pitch, sums);
    }
    __syncthreads();  // The results are written, and the windows read.
    output.flush(results, tiles.result_pitch);
  }
}

// What a warp adds to the weight's gradient: kRun taps of one phase, over a slice of the cells.
struct TapRun {
  int runs, slices;  // of the block; warp w has run w % runs and slice w / runs
  int phase, first_tap, first_cell, cells;

  __device__ TapRun(const Job& job, int warp) {
    const int runs_a_phase = ceil_div(job.plan.tiles.phase_taps, kRun);
    const int length = job.plan.columns.length;
    runs = job.problem.columns.stride * runs_a_phase;
    slices = job.plan.tiles.warps / runs;
    phase = warp % runs / runs_a_phase;
    first_tap = warp % runs % runs_a_phase * kRun;
    const int slice_length = round_up(ceil_div(length, slices), 4);
    first_cell = warp / runs * slice_length;
    cells = min(slice_length, length - first_cell);
  }
};

// Adds the warps' sums over the slices, and writes the block's line of job.sums. A row of
// `scratch` is a channel's: every warp's kRun sums, then every warp's share of the bias.
template <class Real>
__device__ void write_sums(const Job& job, const Segment& segment, const TapRun& mine,
                           const Real (&sums)[kRun], Real bias_sum, Real* scratch) {
  const Window& axis = job.problem.columns;
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const int warps = job.plan.tiles.warps, pitch = warps * (kRun + 1) | 1;
#pragma unroll
  for (int i = 0; i < kRun; ++i) scratch[lane * pitch + warp * kRun + i] = sums[i];
  scratch[lane * pitch + warps * kRun + warp] = bias_sum;
  __syncthreads();

  const int count = axis.kernel + 1, phase_width = mine.runs / axis.stride * kRun;
  const int64_t line = int64_t(segment.part) * job.plan.columns.pieces + segment.piece;
  Real* to = static_cast<Real*>(job.sums) + line * job.problem.output_channels() * count;
#pragma unroll 1
  for (int i = threadIdx.x; i < segment.channels * count; i += blockDim.x) {
    const bool is_bias = i % count == axis.kernel;
    int64_t flipped = is_bias ? 0 : axis.kernel - 1 - i % count;
    const int phase = int(axis.by_stride.take_digit(flipped));
    const Real* terms =
        scratch + i / count * pitch + (is_bias ? warps * kRun : phase * phase_width + flipped);
    Real sum = 0;
#pragma unroll 1
    for (int j = 0; j < (is_bias ? warps : mine.slices); ++j) {
      sum += terms[j * (is_bias ? 1 : mine.runs * kRun)];
    }
    to[segment.output_channel_of(job, i / count) * count + i % count] = sum;
  }
}

// Phase f of cell c is the input under tap K - 1 - f of window c. It is also under tap
// K - 1 - f - S j of window c + j, so its gradient correlates the flipped taps with the upstream
// gradient, and the flipped taps' gradient correlates the inputs with the same.
template <class T>
__global__ void __launch_bounds__(kMaxThreads, sizeof(T) == 8 ? 1 : 2)
    lines_backward_kernel(const __grid_constant__ Job job) {
  using Real = Accumulator<T>;
  const LineTiles& tiles = job.plan.tiles;
  const Window& axis = job.problem.columns;
  const Cut& cut = job.plan.columns;
  const int lane = threadIdx.x % kWarpSize, run = threadIdx.x / kWarpSize * kRun;
  const int result_tile = kTileChannels * tiles.result_pitch;
  Real* weights = shared_tiles<Real>();
  Real* windows = weights + axis.stride * kTileChannels * tiles.weight_pitch;
  Real* inputs = windows + kTileChannels * tiles.window_pitch;
  Real* results = inputs + axis.stride * result_tile;
  Real* window = windows + lane * tiles.window_pitch;

  await_dependency();
  allow_dependent();
  const Segment segment(job);
  const TapRun mine(job, threadIdx.x / kWarpSize);
  const int window_columns = cut.length + tiles.phase_taps - 1;
  // The last segment of a line also sums the bias's gradient over the windows that follow it.
  const int bias_columns =
      segment.piece + axis.dilation >= cut.pieces ? window_columns : cut.length;
  const auto grad_input = [&](int sample, int phase) {
    return segment.inputs(job, static_cast<T*>(job.grad_input), sample, axis.kernel - 1 - phase);
  };
  segment.load_weights<T>(job, weights, true);

  Real tap_sums[kRun] = {};
  Real bias_sum = 0;
#pragma unroll 1
  for (int sample = segment.part; sample < job.problem.batch; sample += job.plan.team.parts) {
#pragma unroll 1
    for (int phase = -1; phase < (job.sums ? axis.stride : 0); ++phase) {
      const bool is_window = phase < 0;
      const auto view = is_window
                            ? segment.outputs(job, static_cast<const T*>(job.grad_output), sample)
                            : segment.inputs(job, static_cast<const T*>(job.input), sample,
                                             axis.kernel - 1 - phase);
      view.load(is_window ? windows : inputs + phase * result_tile,
                is_window ? tiles.window_pitch : tiles.result_pitch,
                is_window ? round_up(window_columns, 4) : cut.length,
                later(job, sample, is_window ? job.output_strides : job.input_strides));
    }
    __syncthreads();  // The windows and inputs are written, and the last results read.
#pragma unroll 1
    for (int phase = 0; phase < (job.grad_input ? axis.stride : 0); ++phase) {
      const auto view = grad_input(sample, phase);
      if (run >= view.end_column) continue;
      Real sums[kRun] = {};
      correlate(sums, weights + (phase * kTileChannels + lane) * tiles.weight_pitch, window + run,
                taps_in_phase(axis, phase));
      view.emit(results + phase * result_tile, tiles.result_pitch, sums);
    }
    if (job.sums && mine.cells > 0) {
      correlate(tap_sums,
                inputs + mine.phase * result_tile + lane * tiles.result_pitch + mine.first_cell,
                window + mine.first_cell + mine.first_tap, mine.cells);
    }
#pragma unroll 1
    for (int j = run / 4; j < (job.sums ? bias_columns : 0); j += 4 * tiles.warps) {
      const Quad<Real> terms = quad_at(window + j);
      bias_sum += (terms[0] + terms[1]) + (terms[2] + terms[3]);
    }
    __syncthreads();  // The results are written, and the windows and inputs read.
    if (!job.grad_input || job.problem.input_channels_last) continue;
#pragma unroll 1
    for (int phase = 0; phase < axis.stride; ++phase) {
      grad_input(sample, phase).flush(results + phase * result_tile, tiles.result_pitch);
    }
  }
  if (job.sums) write_sums(job, segment, mine, tap_sums, bias_sum, windows);
}

}  // namespace

void lines_forward(const Job& job, cudaStream_t stream) {
  with_dtype(job.problem.dtype,
             [&]<class T>() { launch_lines(lines_forward_kernel<T>, job, stream); });
}

void lines_backward(const Job& job, cudaStream_t stream) {
  with_dtype(job.problem.dtype,
             [&]<class T>() { launch_lines(lines_backward_kernel<T>, job, stream); });
}

}  // namespace seqfuse::cuda::depthwise_conv
