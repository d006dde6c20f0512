// Reduces across rows of any length and alignment. A block takes a band of columns, one to each
// thread along x, and stages a tile of its rows at a time.
#include "core/integer.h"
#include "cuda/reduce/staging.cuh"

namespace seqfuse::cuda::reduce {
namespace {

// A staged row has `words` places for words, and `by_words` is 2^31 / words, rounded up.
struct Staging {
  Span input;
  int words;
  uint32_t by_words;
};

__device__ __forceinline__ void stage_rows(const char* from, int rows, int row_bytes,
                                           const Bands& bands, const Staging& staging) {
  const int thread = threadIdx.y * blockDim.x + threadIdx.x, threads = blockDim.x * blockDim.y;
  if (bands.pitch_bytes == row_bytes) {
    return stage_run(from, rows * row_bytes, staging.input, thread, threads);
  }
  char* to = tile_for(from);
#pragma unroll 1
  for (int index = thread; index < rows * staging.words; index += threads) {
    const int row = __umulhi(2 * index, staging.by_words);
    const char* start = from + row * bands.stride_bytes;
    const int at = (index - row * staging.words) * kWordBytes - misalignment(start);
    if (at < row_bytes) stage_word(to + row * bands.pitch_bytes + at, start + at, staging.input);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 4)
    bands_kernel(const Staging staging, const Bands bands, const __grid_constant__ Indexer matrices,
                 const __grid_constant__ Sink sink) {
  begin_pass(sink);
  const Reduction& how = sink.reduction;
  const unsigned matrix = blockIdx.x / bands.per_matrix;
  const int64_t first_column = int64_t(blockIdx.x % bands.per_matrix) * blockDim.x;
  const int width = int(min(bands.columns - first_column, int64_t{blockDim.x}));
  const char* band = staging.input.begin + (matrices.offset(matrix) + first_column) * sizeof(T);
  const int step = blockDim.y * bands.pitch_bytes;
  TotalFor<T> total;
#pragma unroll 1
  for (int64_t first = int64_t(blockIdx.y) * bands.tile_rows; first < bands.rows;
       first += int64_t(gridDim.y) * bands.tile_rows) {
    const int rows = int(min(bands.rows - first, int64_t{bands.tile_rows}));
    const char* from = band + first * bands.stride_bytes;
    stage_rows(from, rows, width * sizeof(T), bands, staging);
    const int own_rows = threadIdx.x < width ? ceil_div(rows - int(threadIdx.y), blockDim.y) : 0;
    const char* own = tile_for(from) + threadIdx.y * bands.pitch_bytes + threadIdx.x * sizeof(T);
    const auto next = [step, at = own - step]() mutable {
      return *reinterpret_cast<const T*>(at += step);
    };
    await_tile();
    with_reducer(how.fold, [&](auto reducer) {
      add_staged<decltype(reducer), T>(how, total, own_rows, next);
    });
    __syncthreads();
  }
  merge_along_y<kThreads>(how, total);
  if (threadIdx.y == 0 && threadIdx.x < width) {
    deliver(sink, blockIdx.y, matrix * bands.columns + first_column + threadIdx.x, total);
  }
}

}  // namespace

void reduce_bands(const AxisProblem& problem, const Plan& plan, const Sink& sink,
                  cudaStream_t stream) {
  const Bands& bands = plan.bands;
  const Pass& pass = plan.pass;
  const Launch how{dim3(grid_size(pass.blocks()), pass.splits),
                   dim3(pass.slots_per_block, pass.lanes),
                   size_t(bands.tile_rows * bands.pitch_bytes + 2 * kWordBytes), stream};
  with_dtype(problem.dtype, [&]<class T>() {
    const int words = ceil_div((pass.slots_per_block - 1) * int(sizeof(T)), kWordBytes) + 1;
    const Staging staging{span_of(problem), words, uint32_t(ceil_div(int64_t{1} << 31, words))};
    launch_dependent(bands_kernel<T>, how, staging, bands, Indexer(problem.kept.without_fastest()),
                     sink);
  });
}

}  // namespace seqfuse::cuda::reduce
