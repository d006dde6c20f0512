// Stride 2, with kernel 2 or with kernel 3 and padding 1. A thread owns two input rows of 16 bytes
// of columns, or two by two pixels of 16 bytes of channels, and starts all its loads at once.
#include "cuda/max_pool/positions.cuh"

namespace seqfuse::cuda::max_pool {
namespace {

template <class T, int K, bool kChannelsLast>
struct Cell {
  static constexpr int kLanes = kVectorBytes / sizeof(T), kPadding = K - 2;
  static constexpr int kOutputs = kChannelsLast ? kLanes : kLanes / 2;

  Pixel at;  // of the first output

  static ImageGrid grid(const WindowProblem& problem, int64_t rows, int64_t columns) {
    if (kChannelsLast) return {{problem.batch, problem.channels / kOutputs, rows, columns}, true};
    return {{problem.batch * problem.channels, 1, rows, columns / kOutputs}, false};
  }

  __device__ bool locate(const ImageGrid& grid) {
    if (!grid.locate(at)) return false;
    (kChannelsLast ? at.channel : at.column) *= kOutputs;
    return true;
  }

  // `scale` is 2 for the input.
  __device__ int64_t offset(const ImageStrides& strides, int scale) const {
    const int64_t rows = scale * at.row * strides.row;
    if (!kChannelsLast) return at.sample * strides.channel + rows + scale * at.column;
    return at.sample * strides.sample + rows + scale * at.column * strides.column + at.channel;
  }
};

template <class T, int K, bool kChannelsLast>
__global__ void __launch_bounds__(ImageGrid::kThreads)
    halving_forward_kernel(const __grid_constant__ Job job, ImageGrid grid) {
  using Mine = Cell<T, K, kChannelsLast>;
  constexpr int kLanes = Mine::kLanes, kPadding = Mine::kPadding, kOutputs = Mine::kOutputs;
  Mine mine;
  if (!mine.locate(grid)) return;
  const ImageStrides& in = job.input_strides;
  const T* own = static_cast<const T*>(job.source) + mine.offset(in, 2);

  Packed<T, kLanes> vectors[K][kChannelsLast ? K : 1];
  Packed<T> before[K];  // the column to the left, for contiguous planes
#pragma unroll
  for (int y = 0; y < K; ++y) {
    const T* line = own + (y - kPadding) * in.row;
    const bool has_row =
        uint64_t(2 * mine.at.row + y - kPadding) < uint64_t(job.problem.rows.input);
    if constexpr (kChannelsLast) {
#pragma unroll
      for (int x = 0; x < K; ++x) {
        const bool has_column =
            uint64_t(2 * mine.at.column + x - kPadding) < uint64_t(job.problem.columns.input);
        vectors[y][x] =
            load_or_lowest<kLanes>(has_row && has_column, line + (x - kPadding) * in.column);
      }
    } else {
      vectors[y][0] = load_or_lowest<kLanes>(has_row, line);
      before[y] = load_or_lowest<1>(has_row && mine.at.column > 0, line - 1);
    }
  }

  Maxima<Accumulator<T>, kOutputs> best(mine.at.row == 0 ? kPadding * K : 0);
#pragma unroll
  for (int i = 0; i < kOutputs; ++i) {
    if (mine.at.column == 0 && (kChannelsLast || i == 0)) best.positions[i] += kPadding;
#pragma unroll
    for (int tap = 0; tap < K * K; ++tap) {
      const int y = tap / K, x = tap % K, column = 2 * i + x - kPadding;
      if constexpr (kChannelsLast) {
        best.offer(i, vectors[y][x].get(i), tap);
      } else {
        best.offer(i, column < 0 ? before[y].get() : vectors[y][0].get(column), tap);
      }
    }
  }
  const int64_t to = mine.offset(job.output_strides, 1);
  Packed<T, kOutputs>::round(best.values).store(true, static_cast<T*>(job.result) + to);
  BytePositions<kOutputs>::store(true, job, to, best.positions);
}

// With kernel 3, the windows below and to the right also reach into the cell.
template <class T, int K, bool kChannelsLast>
__global__ void __launch_bounds__(ImageGrid::kThreads)
    halving_backward_kernel(const __grid_constant__ Job job, ImageGrid grid) {
  using Mine = Cell<T, K, kChannelsLast>;
  constexpr int kLanes = Mine::kLanes, kPadding = Mine::kPadding, kOutputs = Mine::kOutputs;
  constexpr int kNext = kChannelsLast ? kOutputs : 1;  // outputs in the load to the right
  Mine mine;
  if (!mine.locate(grid)) return;
  const Window &rows = job.problem.rows, &columns = job.problem.columns;
  const ImageStrides &in = job.input_strides, &out = job.output_strides;
  const T* gradient = static_cast<const T*>(job.source);

  Packed<T, kOutputs> own[1 + kPadding];
  Packed<T, kNext> next[1 + kPadding];
  BytePositions<kOutputs> own_won[1 + kPadding];
  BytePositions<kNext> next_won[1 + kPadding];
#pragma unroll
  for (int y = 0; y <= kPadding; ++y) {
    const int64_t at = mine.offset(out, 1) + y * out.row;
    const int64_t beside = at + (kChannelsLast ? out.column : kOutputs);
    const bool has_own = mine.at.row + y < rows.output && mine.at.column < columns.output;
    const bool has_next = has_own && mine.at.column + kOutputs / kNext < columns.output;
    own[y] = Packed<T, kOutputs>::load(has_own, gradient + at);
    own_won[y] = BytePositions<kOutputs>::load(has_own, job, at);
    next[y] = Packed<T, kNext>::load(has_next, gradient + beside);
    next_won[y] = BytePositions<kNext>::load(has_next, job, beside);
  }

  T* to = static_cast<T*>(job.result) + mine.offset(in, 2);
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    Accumulator<T> sums[2 * kOutputs] = {};
#pragma unroll
    for (int j = 0; j < 2 * kOutputs; ++j) {
      const int i = kChannelsLast ? j % kOutputs : j / 2,
                column = kChannelsLast ? j / kOutputs : j % 2;
#pragma unroll
      for (int window = 0; window < 4; ++window) {
        const int down = window / 2, across = window % 2;
        const int y = row + kPadding - 2 * down, x = column + kPadding - 2 * across;
        if (y < 0 || x < 0) continue;
        const bool is_own = across == 0 || (!kChannelsLast && i + 1 < kOutputs);
        const int lane = kChannelsLast ? i : (i + across) % kOutputs;
        if ((is_own ? own_won[down].get(lane) : next_won[down].get(lane)) == y * K + x) {
          sums[j] += is_own ? own[down].get(lane) : next[down].get(lane);
        }
      }
    }
#pragma unroll
    for (int column = 0; column < 2 * kOutputs / kLanes; ++column) {
      const bool exists =
          2 * mine.at.row + row < rows.input && 2 * mine.at.column + column < columns.input;
      Packed<T, kLanes>::round(sums + column * kLanes)
          .store(exists, to + row * in.row + column * in.column);
    }
  }
}

// Calls `body.operator()<T, K, channels last>()`.
template <class Body>
void with_shape(const WindowProblem& problem, const Body& body) {
  with_dtype(problem.dtype, [&]<class T>() {
    const bool is_last = problem.input_channels_last;
    if (problem.columns.kernel == 2) {
      is_last ? body.template operator()<T, 2, true>() : body.template operator()<T, 2, false>();
    } else {
      is_last ? body.template operator()<T, 3, true>() : body.template operator()<T, 3, false>();
    }
  });
}

}  // namespace

void halving_forward(const Job& job, cudaStream_t stream) {
  const WindowProblem& problem = job.problem;
  with_shape(problem, [&]<class T, int K, bool kChannelsLast>() {
    const auto grid =
        Cell<T, K, kChannelsLast>::grid(problem, problem.rows.output, problem.columns.output);
    launch(halving_forward_kernel<T, K, kChannelsLast>, grid.launch(stream), job, grid);
  });
}

void halving_backward(const Job& job, cudaStream_t stream) {
  const WindowProblem& problem = job.problem;
  with_shape(problem, [&]<class T, int K, bool kChannelsLast>() {
    const auto grid = Cell<T, K, kChannelsLast>::grid(problem, ceil_div(problem.rows.input, 2),
                                                      ceil_div(problem.columns.input, 2));
    launch(halving_backward_kernel<T, K, kChannelsLast>, grid.launch(stream), job, grid);
  });
}

}  // namespace seqfuse::cuda::max_pool
