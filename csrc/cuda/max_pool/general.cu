// Any window. A thread takes the same pixel of several planes, which share all index arithmetic.
// The backward pass gathers, so it needs neither atomics nor a cleared gradient.
#include "cuda/max_pool/positions.cuh"

namespace seqfuse::cuda::max_pool {
namespace {

// A thread's planes: kLoads samples, and in each kWidth neighbouring channels.
template <class T, bool kIsVector>
struct Planes {
  static constexpr int kLoads = kIsVector ? 1 : 4;
  static constexpr int kWidth = kIsVector ? kVectorBytes / sizeof(T) : 1;
  static constexpr int kCount = kLoads * kWidth;

  Pixel at;
  int samples;  // that exist

  static ImageGrid grid(const WindowProblem& problem, int64_t rows, int64_t columns) {
    return {{ceil_div(problem.batch, kLoads), problem.channels / kWidth, rows, columns},
            problem.input_channels_last};
  }

  __device__ bool locate(const Job& job, const ImageGrid& grid) {
    if (!grid.locate(at)) return false;
    at.sample *= kLoads;
    at.channel *= kWidth;
    samples = kIsVector ? 1 : int(min(job.problem.batch - at.sample, int64_t(kLoads)));
    return true;
  }

  __device__ int64_t offset(const ImageStrides& strides, int64_t row, int64_t column) const {
    return strides.offset(at.sample, at.channel, row, column);
  }
};

template <class T, bool kIsVector>
__global__ void __launch_bounds__(ImageGrid::kThreads)
    pool_forward_kernel(const __grid_constant__ Job job, ImageGrid grid, Divisor kernel_width) {
  using Mine = Planes<T, kIsVector>;
  constexpr int kLoads = Mine::kLoads, kWidth = Mine::kWidth;
  constexpr int kTapsAtOnce = 3;  // to have more loads in flight
  Mine mine;
  if (!mine.locate(job, grid)) return;
  const Window &rows = job.problem.rows, &columns = job.problem.columns;
  const ImageStrides &in = job.input_strides, &out = job.output_strides;
  const Taps y = rows.taps_of(mine.at.row), x = columns.taps_of(mine.at.column);
  const int64_t tap_step = columns.dilation * in.column;

  int first = y.first * columns.kernel + x.first;
  Maxima<Accumulator<T>, Mine::kCount> best(first);
  const T* line = static_cast<const T*>(job.source) + mine.offset(in, y.input, x.input);
#pragma unroll 1
  for (int i = 0; i < y.count; ++i, line += rows.dilation * in.row, first += columns.kernel) {
    const T* tap = line;
#pragma unroll 1
    for (int j = 0; j < x.count; j += kTapsAtOnce) {
      Packed<T, kWidth> loaded[kTapsAtOnce][kLoads];
#pragma unroll
      for (int k = 0; k < kTapsAtOnce; ++k, tap += tap_step) {
#pragma unroll
        for (int n = 0; n < kLoads; ++n) {
          loaded[k][n] =
              load_or_lowest<kWidth>(j + k < x.count && n < mine.samples, tap + n * in.sample);
        }
      }
#pragma unroll
      for (int k = 0; k < kTapsAtOnce; ++k) {
        if (j + k >= x.count) break;
#pragma unroll
        for (int p = 0; p < Mine::kCount; ++p) {
          best.offer(p, loaded[k][p / kWidth].get(p % kWidth), first + j + k);
        }
      }
    }
  }

  int64_t to = mine.offset(out, mine.at.row, mine.at.column);
#pragma unroll
  for (int n = 0; n < kLoads; ++n, to += out.sample) {
    const bool exists = n < mine.samples;
    Packed<T, kWidth>::round(best.values + n * kWidth)
        .store(exists, static_cast<T*>(job.result) + to);
    if (kIsVector || position_fits_byte(job.problem.taps())) {
      BytePositions<kWidth>::store(exists, job, to, best.positions + n * kWidth);
    } else if (exists && job.positions) {
      static_cast<int32_t*>(job.positions)[to] = best.positions[n];
    }
    if (!exists || !job.indices) continue;
    Vector<int64_t, kWidth> indices;
#pragma unroll
    for (int c = 0; c < kWidth; ++c) {
      indices[c] = index_of_position(rows, columns, kernel_width, mine.at.row, mine.at.column,
                                     best.positions[n * kWidth + c]);
    }
    *reinterpret_cast<Vector<int64_t, kWidth>*>(job.indices + to) = indices;
  }
}

// The windows are visited in the order of the output, as PyTorch adds them up.
template <class T, bool kIsVector, bool kHasBytes>
__global__ void __launch_bounds__(ImageGrid::kThreads)
    pool_backward_kernel(const __grid_constant__ Job job, ImageGrid grid) {
  using Mine = Planes<T, kIsVector>;
  constexpr int kLoads = Mine::kLoads, kWidth = Mine::kWidth;
  Mine mine;
  if (!mine.locate(job, grid)) return;
  const Window &rows = job.problem.rows, &columns = job.problem.columns;
  const ImageStrides &in = job.input_strides, &out = job.output_strides;
  const Readers y = rows.readers_of(mine.at.row), x = columns.readers_of(mine.at.column);

  Accumulator<T> sums[Mine::kCount] = {};
#pragma unroll 1
  for (int i = y.count - 1; i >= 0; --i) {
    int64_t from = mine.offset(out, y.output - int64_t(i) * rows.output_step,
                               x.output - int64_t(x.count - 1) * columns.output_step);
    int position =
        (y.tap + i * rows.tap_step) * columns.kernel + x.tap + (x.count - 1) * columns.tap_step;
#pragma unroll 1
    for (int j = 0; j < x.count; ++j) {
#pragma unroll
      for (int n = 0; n < kLoads; ++n) {
        const int64_t at = from + n * out.sample;
        const bool exists = n < mine.samples;
        const auto gradient =
            Packed<T, kWidth>::load(exists, static_cast<const T*>(job.source) + at);
        BytePositions<kWidth> won{};
        if constexpr (kHasBytes) {
          won = won.load(exists, job, at);
        } else {
          load_if<4>(exists, won.words, static_cast<const int32_t*>(job.positions) + at);
        }
#pragma unroll
        for (int c = 0; c < kWidth; ++c) {
          const int winner = kIsVector ? won.get(c) : int(won.words[0]);
          if (winner == position) sums[n * kWidth + c] += gradient.get(c);
        }
      }
      from += columns.output_step * out.column;
      position -= columns.tap_step;
    }
  }

  T* to = static_cast<T*>(job.result) + mine.offset(in, mine.at.row, mine.at.column);
#pragma unroll
  for (int n = 0; n < kLoads; ++n) {
    Packed<T, kWidth>::round(sums + n * kWidth).store(n < mine.samples, to + n * in.sample);
  }
}

// Contiguous planes all count as samples, so that a thread finds four whatever the batch.
Job with_planes_as_samples(Job job) {
  if (job.problem.input_channels_last) return job;
  job.problem.batch *= job.problem.channels;
  job.problem.channels = 1;
  job.input_strides = job.problem.input_strides();
  job.output_strides = job.problem.output_strides();
  return job;
}

template <class T, bool kIsVector>
void launch_forward(const Job& job, cudaStream_t stream) {
  const WindowProblem& problem = job.problem;
  const auto grid =
      Planes<T, kIsVector>::grid(problem, problem.rows.output, problem.columns.output);
  launch(pool_forward_kernel<T, kIsVector>, grid.launch(stream), job, grid,
         Divisor(problem.columns.kernel));
}

template <class T, bool kIsVector, bool kHasBytes>
void launch_backward(const Job& job, cudaStream_t stream) {
  const WindowProblem& problem = job.problem;
  const auto grid = Planes<T, kIsVector>::grid(problem, problem.rows.input, problem.columns.input);
  launch(pool_backward_kernel<T, kIsVector, kHasBytes>, grid.launch(stream), job, grid);
}

}  // namespace

void general_forward(const Job& job, cudaStream_t stream) {
  with_dtype(job.problem.dtype, [&]<class T>() {
    if (job.strategy == Strategy::kVector) return launch_forward<T, true>(job, stream);
    launch_forward<T, false>(with_planes_as_samples(job), stream);
  });
}

void general_backward(const Job& job, cudaStream_t stream) {
  with_dtype(job.problem.dtype, [&]<class T>() {
    if (job.strategy == Strategy::kVector) return launch_backward<T, true, true>(job, stream);
    const bool has_bytes = position_fits_byte(job.problem.taps());
    (has_bytes ? launch_backward<T, false, true>
               : launch_backward<T, false, false>)(with_planes_as_samples(job), stream);
  });
}

}  // namespace seqfuse::cuda::max_pool
