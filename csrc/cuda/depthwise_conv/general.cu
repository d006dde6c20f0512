// The general kernels for the output and the input's gradient: a thread gathers one run.
#include "cuda/depthwise_conv/general.cuh"

namespace seqfuse::cuda::depthwise_conv {
namespace {

template <class T, class Index>
struct RunSums {
  using Real = Accumulator<T>;
  Real sums[kRunLength];

  __device__ explicit RunSums(Real start) {
#pragma unroll
    for (Real& sum : sums) sum = start;
  }

  // sums[j] += weight(t, x) * datum(j + t, x). `data` is at row `first` of the `length` that exist.
  __device__ void add(const T* data, const T* weights, Terms<Index> rows, Terms<Index> columns,
                      const Lattice& lattice, Index first, Index length) {
#pragma unroll 1
    for (; rows.count > 0; rows.count -= kChunkTaps) {
      const unsigned bits = lattice.inside(first, length);
      if (bits != 0) add_chunk<kChunkTaps>(data, weights, rows, columns, bits);
      first += kChunkTaps * Index(lattice.spacing.value());
      data += kChunkTaps * rows.data_step;
      weights += kChunkTaps * rows.weight_step;
    }
  }

  template <int kTaps>
  __device__ void add_chunk(const T* data, const T* weights, Terms<Index> rows,
                            Terms<Index> columns, unsigned bits) {
    if constexpr (kTaps > 1) {
      if (rows.count < kTaps) return add_chunk<kTaps - 1>(data, weights, rows, columns, bits);
    }
#pragma unroll 1
    for (int x = 0; x < columns.count;
         ++x, data += columns.data_step, weights += columns.weight_step) {
      Packed<T> values[kRunLength + kTaps - 1], factors[kTaps];
      load_run(values, data, rows.data_step, bits);
      load_run(factors, weights, rows.weight_step, ~0u);
#pragma unroll
      for (int i = 0; i < kTaps * kRunLength; ++i) {
        const int tap = i / kRunLength, j = i % kRunLength;
        sums[j] += factors[tap].get() * values[j + tap].get();
      }
    }
  }

  __device__ void store(T* to, int64_t step, unsigned bits) const {
#pragma unroll
    for (int j = 0; j < kRunLength; ++j, to = step_by(to, step * sizeof(T))) {
      Packed<T>::round(sums + j).store(bits & 1u << j, to);
    }
  }
};

template <class T, class Index>
__global__ void __launch_bounds__(ImageGrid::kThreads, sizeof(T) == 8 ? 2 : 4)
    general_forward_kernel(const __grid_constant__ GeneralJob job, ImageGrid grid) {
  await_dependency();
  Pixel at;
  if (!grid.locate<Index>(at)) return;
  const Window &rows = job.problem.rows, &columns = job.problem.columns;
  const auto in = job.input_strides.as<Index>(), out = job.output_strides.as<Index>(),
             taps = job.weight_strides.as<Index>();
  const Index row = job.output_rows.first_of<Index>(at.row);
  const Index input_channel = job.by_multiplier.divide<Index>(at.channel);
  const Taps x = columns.taps_of<Index>(at.column);

  RunSums<T, Index> sums(job.bias ? static_cast<const T*>(job.bias)[at.channel] : T(0.f));
#pragma unroll 1
  for (int phase = 0; phase < min(rows.tap_step, rows.kernel); ++phase) {
    const Index first = rows.position(row, phase);
    sums.add(static_cast<const T*>(job.input) + in.offset(at.sample, input_channel, first, x.input),
             static_cast<const T*>(job.weight) + taps.offset(0, at.channel, phase, x.first),
             {taps_from(rows, phase), Index(job.input_rows.spacing.value()) * in.row,
              rows.tap_step * taps.row},
             {x.count, columns.dilation * in.column, taps.column}, job.input_rows, first,
             rows.input);
  }
  sums.store(static_cast<T*>(job.output) + out.offset(at.sample, at.channel, row, at.column),
             rows.output_step * out.row, job.output_rows.inside<Index>(row, rows.output));
}

// A run of inputs lies under one phase at most, whose taps are taken from the last.
template <class T, class Index>
__global__ void __launch_bounds__(ImageGrid::kThreads, sizeof(T) == 8 ? 2 : 4)
    general_input_gradient_kernel(const __grid_constant__ GeneralJob job, ImageGrid grid) {
  await_dependency();
  Pixel at;
  if (!grid.locate<Index>(at)) return;
  const Window &rows = job.problem.rows, &columns = job.problem.columns;
  const auto in = job.input_strides.as<Index>(), out = job.output_strides.as<Index>(),
             taps = job.weight_strides.as<Index>();
  const Index row = job.input_rows.first_of<Index>(at.row), multiplier = job.problem.multiplier;
  const Readers y = rows.possible_readers_of(row), x = columns.readers_of<Index>(at.column);
  const Index first = y.output - Index(y.count - 1) * rows.output_step;

  RunSums<T, Index> sums(0);
#pragma unroll 1
  for (Index c = at.channel * multiplier; c < Index(at.channel + 1) * multiplier; ++c) {
    sums.add(static_cast<const T*>(job.grad_output) + out.offset(at.sample, c, first, x.output),
             static_cast<const T*>(job.weight) +
                 taps.offset(0, c, y.tap + (y.count - 1) * rows.tap_step, x.tap),
             {y.count, rows.output_step * out.row, -rows.tap_step * taps.row},
             {x.count, -columns.output_step * out.column, columns.tap_step * taps.column},
             job.output_rows, first, rows.output);
  }
  sums.store(static_cast<T*>(job.grad_input) + in.offset(at.sample, at.channel, row, at.column),
             Index(job.input_rows.spacing.value()) * in.row,
             job.input_rows.inside<Index>(row, rows.input));
}

}  // namespace

void general_forward(const Job& given, cudaStream_t stream) {
  const GeneralJob job(given);
  const WindowProblem& problem = job.problem;
  const ImageGrid grid(
      {problem.batch, problem.output_channels(),
       GeneralShape::runs(problem.rows.output, problem.rows.output_step), problem.columns.output},
      problem.output_channels_last);
  with_dtype_and_index(job, [&]<class T, class Index>() {
    launch_dependent(general_forward_kernel<T, Index>, grid.launch(stream), job, grid);
  });
}

void general_input_gradient(const Job& given, cudaStream_t stream) {
  const GeneralJob job(given);
  const WindowProblem& problem = job.problem;
  const ImageGrid grid({problem.batch, problem.channels,
                        GeneralShape::runs(problem.rows.input, job.input_rows.spacing.value()),
                        problem.columns.input},
                       problem.output_channels_last);
  with_dtype_and_index(job, [&]<class T, class Index>() {
    launch_dependent(general_input_gradient_kernel<T, Index>, grid.launch(stream), job, grid);
  });
}

}  // namespace seqfuse::cuda::depthwise_conv
