// Any kernel size, stride, dilation and multiplier, straight from global memory.
#include "cuda/common/image_grid.cuh"
#include "cuda/common/packed.cuh"
#include "cuda/depthwise_conv/team.cuh"

namespace seqfuse::cuda::depthwise_conv {
namespace {

// The terms of one result along one axis: `count` pairs of a datum and a weight.
struct Terms {
  int count;
  int64_t data_step, weight_step;
};

// A thread's kSamples samples share each weight and all the index arithmetic.
template <class T, int kSamples>
struct SampleSums {
  using Real = Accumulator<T>;
  Real sums[kSamples];
  int64_t offsets[kSamples];  // past the batch's end, the first sample stands in
  int count;

  __device__ SampleSums(Real start, int64_t samples_left, int64_t sample_stride)
      : count(samples_left < kSamples ? int(samples_left) : kSamples) {
#pragma unroll
    for (int i = 0; i < kSamples; ++i) {
      sums[i] = start;
      offsets[i] = i < count ? i * sample_stride : 0;
    }
  }

  __device__ void add(const T* data, const T* weights, Terms rows, Terms columns) {
#pragma unroll 1
    for (int y = 0; y < rows.count; ++y, data += rows.data_step, weights += rows.weight_step) {
      const T* datum = data;
      const T* weight = weights;
#pragma unroll(kSamples == 1 ? 4 : 2)
      for (int x = 0; x < columns.count; ++x) {
        const Real factor = Real(*weight);
#pragma unroll
        for (int i = 0; i < kSamples; ++i) sums[i] += factor * Real(datum[offsets[i]]);
        datum += columns.data_step;
        weight += columns.weight_step;
      }
    }
  }

  __device__ void store(T* to, int64_t sample_stride) const {
#pragma unroll
    for (int i = 0; i < kSamples; ++i) {
      if (i < count) to[i * sample_stride] = T(sums[i]);
    }
  }
};

// The weight's strides, as an image of (1, C M, kernel height, kernel width).
ImageStrides weight_strides(const WindowProblem& problem) {
  const int64_t width = problem.columns.kernel, channels = problem.output_channels();
  if (wants_transposed_weight(problem)) return {0, 1, width * channels, channels};
  return {0, problem.taps(), width, 1};
}

template <class T, int kSamples>
__global__ void __launch_bounds__(ImageGrid::kThreads)
    general_forward_kernel(Job job, ImageGrid grid, ImageStrides taps, Divisor multiplier) {
  Pixel at;
  if (!grid.locate(at)) return;
  const Window &rows = job.problem.rows, &columns = job.problem.columns;
  const ImageStrides &in = job.input_strides, &out = job.output_strides;
  const int64_t sample = at.sample * kSamples;
  const Taps y = rows.taps_of(at.row), x = columns.taps_of(at.column);
  using Real = Accumulator<T>;
  const Real bias = job.bias ? Real(static_cast<const T*>(job.bias)[at.channel]) : Real(0);

  SampleSums<T, kSamples> sums(bias, job.problem.batch - sample, in.sample);
  sums.add(static_cast<const T*>(job.input) +
               in.offset(sample, multiplier.divide(at.channel), y.input, x.input),
           static_cast<const T*>(job.weight) + taps.offset(0, at.channel, y.first, x.first),
           {y.count, rows.dilation * in.row, taps.row},
           {x.count, columns.dilation * in.column, taps.column});
  sums.store(static_cast<T*>(job.output) + out.offset(sample, at.channel, at.row, at.column),
             out.sample);
}

template <class T, int kSamples>
__global__ void __launch_bounds__(ImageGrid::kThreads)
    general_input_gradient_kernel(Job job, ImageGrid grid, ImageStrides taps) {
  Pixel at;
  if (!grid.locate(at)) return;
  const Window &rows = job.problem.rows, &columns = job.problem.columns;
  const ImageStrides &in = job.input_strides, &out = job.output_strides;
  const int64_t sample = at.sample * kSamples, multiplier = job.problem.multiplier;
  const Readers y = rows.readers_of(at.row), x = columns.readers_of(at.column);

  SampleSums<T, kSamples> sums(0, job.problem.batch - sample, out.sample);
#pragma unroll 1
  for (int64_t c = at.channel * multiplier; c < (at.channel + 1) * multiplier; ++c) {
    sums.add(static_cast<const T*>(job.grad_output) + out.offset(sample, c, y.output, x.output),
             static_cast<const T*>(job.weight) + taps.offset(0, c, y.tap, x.tap),
             {y.count, -rows.output_step * out.row, rows.tap_step * taps.row},
             {x.count, -columns.output_step * out.column, columns.tap_step * taps.column});
  }
  sums.store(static_cast<T*>(job.grad_input) + in.offset(sample, at.channel, at.row, at.column),
             in.sample);
}

// A block sums kTaps of the taps, and the bias. A work item is one output pixel of a few samples.
template <class T>
__global__ void __launch_bounds__(Team::kMaxThreads)
    general_weight_sums_kernel(Job job, unsigned tap_chunks, Divisor by_rows, Divisor by_columns) {
  using Real = Accumulator<T>;
  constexpr int kTaps = Plan::kGeneralTaps;
  __shared__ Real shared[(kTaps + 1) * kSumPitch];
  const WindowProblem& problem = job.problem;
  const Window &rows = problem.rows, &columns = problem.columns;
  const ImageStrides &in = job.input_strides, &out = job.output_strides;
  const Team& team = job.plan.team;
  const Member me(team, blockIdx.x / tap_chunks);
  const int first_tap = blockIdx.x % tap_chunks * kTaps;
  const int taps = int(problem.taps()), samples = job.plan.samples;
  const int64_t channel = me.first_slot + me.slot, input_channel = channel / problem.multiplier;

  int down[kTaps], across[kTaps];  // from the window's corner
#pragma unroll
  for (int i = 0; i < kTaps; ++i) {
    const int tap = min(first_tap + i, taps - 1);
    down[i] = tap / columns.kernel * rows.dilation;
    across[i] = tap % columns.kernel * columns.dilation;
  }

  Real sums[kTaps + 1] = {};
  const int64_t items = channel < problem.output_channels()
                            ? ceil_div(problem.batch, samples) * rows.output * columns.output
                            : 0;
#pragma unroll 1
  for (int64_t item = me.part * team.workers + me.worker; item < items;
       item += team.parts * team.workers) {
    int64_t sample = item;
    const int64_t column = by_columns.take_digit(sample), row = by_rows.take_digit(sample);
    sample *= samples;
    const int64_t top = rows.position(row, 0), left = columns.position(column, 0);
    const T* x = static_cast<const T*>(job.input) + in.offset(sample, input_channel, top, left);
    const T* dy = static_cast<const T*>(job.grad_output) + out.offset(sample, channel, row, column);
    unsigned inside = 0;
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      inside |= unsigned(uint64_t(top + down[i]) < uint64_t(rows.input) &&
                         uint64_t(left + across[i]) < uint64_t(columns.input))
                << i;
    }
#pragma unroll 1
    for (int n = 0; n < samples && sample + n < problem.batch; ++n) {
      Packed<T> values[kTaps];
#pragma unroll
      for (int i = 0; i < kTaps; ++i) {
        values[i] =
            Packed<T>::load(inside & 1u << i, x + (down[i] * in.row + across[i] * in.column));
      }
      const Real gradient = Real(*dy);
#pragma unroll
      for (int i = 0; i < kTaps; ++i) sums[i] += gradient * values[i].get();
      sums[kTaps] += gradient;
      x += in.sample;
      dy += out.sample;
    }
  }

  sum_over_workers<kTaps + 1>(team, sums, shared, [&](int slot, int i, Real sum) {
    const bool is_bias = i == kTaps;
    if (me.first_slot + slot >= problem.output_channels()) return;
    if (is_bias ? first_tap != 0 : first_tap + i >= taps) return;
    const int64_t line = me.part * problem.output_channels() + me.first_slot + slot;
    static_cast<Real*>(job.sums)[line * (taps + 1) + (is_bias ? taps : first_tap + i)] = sum;
  });
}

}  // namespace

void general_forward(const Job& job, cudaStream_t stream) {
  const WindowProblem& problem = job.problem;
  const ImageGrid grid({ceil_div(problem.batch, job.plan.samples), problem.output_channels(),
                        problem.rows.output, problem.columns.output},
                       problem.output_channels_last);
  with_dtype(problem.dtype, [&]<class T>() {
    launch(job.plan.samples == 1 ? general_forward_kernel<T, 1> : general_forward_kernel<T, 4>,
           grid.launch(stream), job, grid, weight_strides(problem), Divisor(problem.multiplier));
  });
}

void general_input_gradient(const Job& job, cudaStream_t stream) {
  const WindowProblem& problem = job.problem;
  const ImageGrid grid({ceil_div(problem.batch, job.plan.samples), problem.channels,
                        problem.rows.input, problem.columns.input},
                       problem.output_channels_last);
  with_dtype(problem.dtype, [&]<class T>() {
    launch(job.plan.samples == 1 ? general_input_gradient_kernel<T, 1>
                                 : general_input_gradient_kernel<T, 4>,
           grid.launch(stream), job, grid, weight_strides(problem));
  });
}

void general_weight_sums(const Job& job, cudaStream_t stream) {
  const WindowProblem& problem = job.problem;
  const int64_t tap_chunks = ceil_div(problem.taps(), Plan::kGeneralTaps);
  with_dtype(problem.dtype, [&]<class T>() {
    launch(general_weight_sums_kernel<T>, team_launch(job.plan.team, tap_chunks, stream), job,
           unsigned(tap_chunks), Divisor(problem.rows.output), Divisor(problem.columns.output));
  });
}

}  // namespace seqfuse::cuda::depthwise_conv
