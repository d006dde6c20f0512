#include <algorithm>
#include <cub/warp/warp_reduce.cuh>

#include "cuda/recurrent/mover.cuh"
#include "cuda/recurrent/plan.h"
#include "cuda/recurrent/scaling.h"

namespace seqfuse::cuda::recurrent {
namespace {

using Octet = Vector<float, kOctet>;

// Level 0, of what holds nothing finite but zeros, is far below any other.
constexpr int kUnscaledLevel = 1024;

__device__ int exponent_of(Level level) { return int(level) - kUnscaledLevel; }

__device__ int row_exponent(const Level* levels, int64_t row) {
  return levels == nullptr ? 0 : exponent_of(levels[row]);
}

// Of value * 2^exponent.
__device__ Level level_of(float value, int exponent) {
  constexpr int kBiasAndHeadroom = 127 + 14;
  if (value == 0 || !isfinite(value)) return 0;
  const int biased = __float_as_uint(fabsf(value)) >> 23;
  return max(biased - kBiasAndHeadroom + exponent + kUnscaledLevel, 0);
}

constexpr int kMostRowThreads = 1024, kOctetsOfThread = 4;
static_assert(kMostRowThreads * kOctetsOfThread * kOctet == kLongestScaledRow);

// A block holds its whole row before it writes any of it.
__global__ void __launch_bounds__(kMostRowThreads)
    scale_row(Matrix from, Matrix to, Level* levels) {
  // cub::BlockReduce would need the block's size at compile time.
  using WarpReduce = cub::WarpReduce<Level>;
  __shared__ WarpReduce::TempStorage storage[kMostRowThreads / kWarpSize];
  __shared__ Level of_warps[kMostRowThreads / kWarpSize];
  const int octets = from.columns / kOctet, warp = threadIdx.x / kWarpSize;

  Octet values[kOctetsOfThread] = {};
#pragma unroll
  for (int i = 0; i < kOctetsOfThread; ++i) {
    const int at = i * blockDim.x + threadIdx.x;
    if (at < octets) values[i] = reinterpret_cast<const Octet*>(from.row<float>(blockIdx.x))[at];
  }
  float largest = 0;
#pragma unroll
  for (int i = 0; i < kOctetsOfThread * kOctet; ++i) {
    const float value = values[i / kOctet][i % kOctet];
    if (isfinite(value)) largest = fmaxf(largest, fabsf(value));
  }
  const auto higher = [](Level a, Level b) { return max(a, b); };
  Level level = WarpReduce(storage[warp]).Reduce(level_of(largest, 0), higher);
  if (threadIdx.x % kWarpSize == 0) of_warps[warp] = level;
  __syncthreads();
  level = of_warps[0];
  for (unsigned i = 1; i < blockDim.x / kWarpSize; ++i) level = max(level, of_warps[i]);
  if (threadIdx.x == 0) levels[blockIdx.x] = level;

#pragma unroll
  for (int i = 0; i < kOctetsOfThread; ++i) {
    const int at = i * blockDim.x + threadIdx.x;
    if (at >= octets) continue;
    Vector<__half, kOctet> scaled;
#pragma unroll
    for (int j = 0; j < kOctet; ++j) scaled[j] = __half(ldexpf(values[i][j], -exponent_of(level)));
    reinterpret_cast<Vector<__half, kOctet>*>(to.row<__half>(blockIdx.x))[at] = scaled;
  }
}

constexpr int kAcross = 8, kDown = 32, kStripColumns = kAcross * kOctet;

// A maximum does not depend on the order of the atomics.
__global__ void __launch_bounds__(kAcross* kDown)
    find_column_levels(Matrix from, const Level* row_levels, Level* levels) {
  __shared__ Level of_block[kStripColumns];
  if (threadIdx.x < kStripColumns) of_block[threadIdx.x] = 0;
  __syncthreads();

  const int64_t strip = int64_t(blockIdx.x) * kStripColumns;
  if (const int column = threadIdx.x % kAcross * kOctet; strip + column < from.columns) {
    Level own[kOctet] = {};
#pragma unroll 4
    for (int64_t row = blockIdx.y * kDown + threadIdx.x / kAcross; row < from.rows;
         row += gridDim.y * kDown) {
      const auto values = *reinterpret_cast<const Octet*>(from.row<float>(row) + strip + column);
      const int exponent = row_exponent(row_levels, row);
#pragma unroll
      for (int i = 0; i < kOctet; ++i) own[i] = max(own[i], level_of(values[i], exponent));
    }
#pragma unroll
    for (int i = 0; i < kOctet; ++i) atomicMax(&of_block[column + i], own[i]);
  }
  __syncthreads();
  if (threadIdx.x < kStripColumns && strip + threadIdx.x < from.columns) {
    atomicMax(&levels[strip + threadIdx.x], of_block[threadIdx.x]);
  }
}

// Both ways: `direction` is -1 to divide by the columns' levels, and 1 to multiply.
struct LevelMover {
  Unscaling work;
  int direction;

  __host__ __device__ Grid grid(unsigned) const { return {work.rows, work.result.columns}; }

  __device__ int64_t row_of(unsigned band, int64_t row) const {
    return band * (work.result.rows / work.bands) + row;
  }

  __device__ Route route(unsigned band, int64_t row, int64_t column) const {
    return {octet_at(work.product, row_of(band, row), column),
            octet_at(work.result, row_of(band, row), column), work.accumulates};
  }

  __device__ void adjust(Octet& values, unsigned band, int64_t row, int64_t column) const {
    const int of_row = row_exponent(work.row_levels, row_of(band, row));
    const auto levels = *reinterpret_cast<const Vector<Level, kOctet>*>(
        work.column_levels + band * work.levels_between_bands + column);
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      values[i] = ldexpf(values[i], of_row + direction * exponent_of(levels[i]));
    }
  }
};

}  // namespace

void scale_rows(const Matrix& from, const Matrix& to, Level* levels, cudaStream_t stream) {
  const unsigned threads = round_up(ceil_div(from.columns, kOctetsOfThread * kOctet), kWarpSize);
  launch(scale_row, {dim3(from.rows), threads, 0, stream}, from, to, levels);
}

void scale_columns(const Matrix& from, const Level* row_levels, const Matrix& to, Level* levels,
                   cudaStream_t stream) {
  constexpr int kBlocksOfMultiprocessor = 4;
  const int64_t strips = ceil_div(from.columns, kStripColumns);
  const int64_t bands =
      std::min(ceil_div(from.rows, kDown),
               ceil_div(kBlocksOfMultiprocessor * device_limits().multiprocessors, strips));
  launch(find_column_levels, {dim3(strips, bands), kAcross * kDown, 0, stream}, from, row_levels,
         levels);
  run_mover<float>(LevelMover{{from, to, row_levels, levels, 1, from.rows, 0, false}, -1}, 1,
                   stream);
}

void unscale(const Unscaling& unscaling, cudaStream_t stream) {
  run_mover<float>(LevelMover{unscaling, 1}, unscaling.bands, stream);
}

}  // namespace seqfuse::cuda::recurrent
