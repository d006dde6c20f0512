// 1-d kernels with stride 1 on tensor cores, for float16 and bfloat16.
//
// Read a line as the matrix A[m][k] = line[8 m + k], whose rows overlap, and the weight as the band
// B[k][n] = weight[k - n]. Then (A B)[m][n] is result 8 m + n. Likewise, with X[m][n] = x[8 m + n],
// diagonal j of A^T X sums to the gradient of tap j. A step of a product covers 16 values of k.
#include "cuda/common/dependent_launch.cuh"
#include "cuda/common/packed.cuh"
#include "cuda/common/ptx_mma.cuh"
#include "cuda/depthwise_conv/matrix_tile.cuh"

namespace seqfuse::cuda::depthwise_conv {
namespace {

constexpr int kCells = MatrixShape::kCells;
constexpr int kChunk = 128, kChunks = kCells / kChunk;  // results of one product

template <class T>
__device__ float value_of(uint32_t bits) {
  return Packed<T>{{bits}}.get();
}

// One channel's band. Word j holds the taps at distances j - 7 and j - 6, or zeros.
template <class T, int kSteps>
struct Band {
  static constexpr int kWords = MatrixShape{kSteps}.band_words();

  uint32_t* words;

  // By the warp that uses it.
  __device__ void fill(const Job& job, int channel, bool flipped) const {
    const Window& axis = job.problem.columns;
    const uint16_t* weights = static_cast<const uint16_t*>(job.weight) +
                              min(int64_t(channel), job.problem.channels - 1) * axis.kernel;
    const auto at_distance = [&](int distance) {
      const int tap = axis.dilation == 1 ? distance : distance / axis.dilation;
      uint32_t bits = 0;
      load_if<2>(distance >= 0 && tap < axis.kernel && tap * axis.dilation == distance, &bits,
                 weights + (flipped ? axis.kernel - 1 - tap : tap));
      return bits;
    };
#pragma unroll
    for (int i = 0; i < ceil_div(kWords, kWarpSize); ++i) {
      const int j = i * kWarpSize + threadIdx.x % kWarpSize;
      if (j < kWords) words[j] = at_distance(j - 7) | at_distance(j - 6) << 16;
    }
  }

  // results[i] = bias + the sum of weight[k] * line[i + k * dilation], for the first `count`.
  __device__ void correlate(const Window& axis, const uint16_t* line, float bias, int count,
                            uint16_t* results) const {
    const int lane = threadIdx.x % kWarpSize;
    const uint32_t* band = words + 7 + lane % 4 * 2 - lane / 4;
    const uint16_t* rows = line + lane % 16 * 8 + lane / 16 * 8;
    float sums[kChunks][4];
#pragma unroll
    for (int i = 0; i < kChunks * 4; ++i) sums[i / 4][i % 4] = bias;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint32_t upper = band[16 * step], lower = band[16 * step + 8];
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        uint32_t a[4];
        load_matrices<false>(a, rows + chunk * kChunk + 16 * step);
        mma_16x8x16<T>(sums[chunk], a, upper, lower);
      }
    }
    float probe = 0;
#pragma unroll
    for (int i = 0; i < kChunks * 2; ++i) {
      const float* pair = &sums[i / 2][i % 2 * 2];
      reinterpret_cast<uint32_t*>(results)[i * kWarpSize + lane] = pack_pair<T>(pair[0], pair[1]);
      probe = fmaf(pair[0], 0, fmaf(pair[1], 0, probe));
    }
    // The band's zeros turn an infinity or a NaN near a window into NaN, so then go tap by tap.
    if (probe == 0) return;
#pragma unroll 1
    for (int i = 0; i < kChunks * 4; ++i) {
      const int cell = i / 2 * 2 * kWarpSize + 2 * lane + i % 2;
      float sum = bias;
#pragma unroll 1
      for (int k = 0; k < axis.kernel * axis.dilation && cell < count; k += axis.dilation) {
        sum += value_of<T>(words[7 + k]) * value_of<T>(line[cell + k]);
      }
      results[cell] = uint16_t(pack_pair<T>(sum, 0));
    }
  }
};

// One channel's A^T X, and its bias's gradient.
template <class T, int kSteps>
struct TapSums {
  float products[kSteps][4] = {};
  float bias = 0;

  // `owned` is the part of `line` that no other tile owns.
  __device__ void add(const uint16_t* line, const uint16_t* inputs, const uint16_t* owned) {
    const int lane = threadIdx.x % kWarpSize;
    const uint16_t* rows = line + (lane % 8 + lane / 16 * 8) * 8 + lane / 8 % 2 * 8;
    uint32_t x[2 * kChunks];
    load_matrices<true>(x, inputs + 8 * lane);
#pragma unroll
    for (int i = 0; i < kChunks * kSteps; ++i) {
      const int chunk = i / kSteps, step = i % kSteps;
      uint32_t a[4];
      load_matrices<true>(a, rows + chunk * kChunk + 16 * step);
      mma_16x8x16<T>(products[step], a, x[2 * chunk], x[2 * chunk + 1]);
    }
#pragma unroll
    for (int i = 0; i < kCells; i += kWarpSize) bias += value_of<T>(owned[i + lane]);
  }

  // Sums the diagonals, a column at a time, in the warp's own `scratch` of Band::kWords.
  __device__ void write(const Window& axis, float* scratch, float* to) {
    const int lane = threadIdx.x % kWarpSize;
    for (int j = lane; j < Band<T, kSteps>::kWords; j += kWarpSize) scratch[j] = 0;
    __syncwarp();
#pragma unroll 1
    for (int pair = 0; pair < 4; ++pair) {
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        float* diagonals = scratch + 7 + lane / 4 - 2 * pair - odd;
#pragma unroll
        for (int i = 0; i < 2 * kSteps; ++i) {
          if (lane % 4 == pair) diagonals[8 * i] += products[i / 2][i % 2 * 2 + odd];
        }
        __syncwarp();
      }
    }
#pragma unroll
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2)
      bias += __shfl_xor_sync(kAllLanes, bias, distance);
    for (int tap = lane; tap <= axis.kernel; tap += kWarpSize) {
      to[tap] = tap == axis.kernel ? bias : scratch[7 + (axis.kernel - 1 - tap) * axis.dilation];
    }
  }
};

// A work item: kCells cells of one sample, for the block's channels.
struct Piece {
  int sample, cell, channel;

  __device__ Piece(const Job& job, unsigned item)
      : sample(item / job.plan.columns.pieces),
        cell(job.plan.columns.first + (item - sample * job.plan.columns.pieces) * kCells),
        channel(blockIdx.x % unsigned(job.plan.team.groups) * MatrixShape::kChannels) {}

  // `count` elements from `start` on, as far as they lie on a line of `length`.
  template <class Element>
  __device__ LineWindow<Element> window(const Job& job, Element* data, bool is_input, int start,
                                        int count, int64_t length) const {
    const ImageStrides& strides = is_input ? job.input_strides : job.output_strides;
    const bool is_last =
        is_input ? job.problem.input_channels_last : job.problem.output_channels_last;
    return {data + strides.offset(sample, channel, 0, start),
            int(is_last ? strides.column : strides.channel),
            max(0, -start),
            min(count, int(length) - start),
            int(job.problem.channels) - channel,
            is_last};
  }
};

// Forward the line is the input's. Backward it is the upstream gradient's, and cell c is the input
// under the last tap of window c, as in the lines kernels.
template <class T, int kSteps, Pass kPass>
__global__ void __launch_bounds__(kMatrixThreads, MatrixShape{kSteps, kPass}.resident_blocks())
    matrix_kernel(const __grid_constant__ Job job) {
  constexpr MatrixShape kShape{kSteps, kPass};
  constexpr bool kIsForward = kPass == Pass::kForward;
  extern __shared__ uint4 shared_memory[];
  uint32_t* const bands = reinterpret_cast<uint32_t*>(shared_memory);
  uint16_t* const tiles =
      reinterpret_cast<uint16_t*>(bands + kShape.kChannels * kShape.band_words());
  MatrixTile<kShape.line_columns()> lines(tiles);
  const MatrixTile<kCells> results(tiles + kShape.tile_elements(kShape.line_columns()));
  MatrixTile<kCells> inputs(results.row(0) + kShape.tile_elements(kCells));  // backward

  const WindowProblem& problem = job.problem;
  const Window& axis = problem.columns;
  const int reach = (axis.kernel - 1) * axis.dilation;
  const unsigned items = unsigned(problem.batch) * job.plan.columns.pieces;
  const unsigned part = blockIdx.x / unsigned(job.plan.team.groups),
                 parts = unsigned(job.plan.team.parts);
  const bool has_sums = !kIsForward && job.sums;
  auto* const result = static_cast<uint16_t*>(kIsForward ? job.output : job.grad_input);
  const auto fetch = [&](const Piece& piece) {
    const auto* input = static_cast<const uint16_t*>(job.input);
    const int start = piece.cell - axis.padding;
    lines.fetch(kIsForward ? piece.window(job, input, true, start, kCells + reach, axis.input)
                           : piece.window(job, static_cast<const uint16_t*>(job.grad_output), false,
                                          piece.cell, kCells + reach, axis.output));
    if (has_sums) inputs.fetch(piece.window(job, input, true, start + reach, kCells, axis.input));
  };
  const auto band = [&](int r) {
    return Band<T, kSteps>{bands + lines.own_row(r) * kShape.band_words()};
  };

  if (!kIsForward) allow_dependent();
  Piece piece(job, part);
  fetch(piece);
  float biases[kRowsOfWarp];
  TapSums<T, kSteps> sums[kRowsOfWarp];
#pragma unroll
  for (int r = 0; r < kRowsOfWarp; ++r) {
    const int channel = piece.channel + lines.own_row(r);
    biases[r] = Packed<T>::load(kIsForward && job.bias && channel < problem.channels,
                                static_cast<const T*>(job.bias) + channel)
                    .get();
    band(r).fill(job, channel, !kIsForward);
  }

#pragma unroll 1
  for (unsigned next = part + parts; next - parts < items; next += parts) {
    lines.commit(kIsForward ? problem.input_channels_last : problem.output_channels_last);
    if (has_sums) inputs.commit(problem.input_channels_last);
    const auto to = kIsForward ? piece.window(job, result, false, piece.cell, kCells, axis.output)
                               : piece.window(job, result, true, piece.cell - axis.padding + reach,
                                              kCells, axis.input);
    if (next < items) fetch(piece = Piece(job, next));
    __syncthreads();  // The lines and inputs are written, and the last results read.
#pragma unroll
    for (int r = 0; r < kRowsOfWarp; ++r) {
      const int row = lines.own_row(r);
      if (result) band(r).correlate(axis, lines.row(row), biases[r], to.end, results.row(row));
      __syncwarp();
      if (has_sums)
        sums[r].add(lines.row(row), inputs.row(row), lines.row(row) - job.plan.columns.first);
    }
    __syncthreads();  // The results are written, and the lines and inputs read.
    if (result) results.flush(to);
  }

#pragma unroll
  for (int r = 0; r < kRowsOfWarp; ++r) {
    const int channel = piece.channel + lines.own_row(r);
    if (!has_sums || channel >= problem.channels) return;
    sums[r].write(
        axis, reinterpret_cast<float*>(band(r).words),
        static_cast<float*>(job.sums) + (part * problem.channels + channel) * (axis.kernel + 1));
  }
}

template <class T, Pass kPass, size_t... kChoice>
void launch_matrix(const Job& job, cudaStream_t stream, std::index_sequence<kChoice...>) {
  const Plan& plan = job.plan;
  const Launch how{unsigned(plan.team.groups * plan.team.parts), kMatrixThreads,
                   size_t(plan.matrix.shared_bytes()), stream};
  ((plan.matrix.steps == MatrixShape::kStepChoices[kChoice]
        ? launch(matrix_kernel<T, MatrixShape::kStepChoices[kChoice], kPass>, how, job)
        : void()),
   ...);
}

template <Pass kPass>
void launch_matrix(const Job& job, cudaStream_t stream) {
  constexpr auto kChoices = std::make_index_sequence<MatrixShape::kStepChoices.size()>();
  if (job.problem.dtype == Dtype::kFloat16)
    return launch_matrix<__half, kPass>(job, stream, kChoices);
  launch_matrix<__nv_bfloat16, kPass>(job, stream, kChoices);
}

}  // namespace

void matrix_forward(const Job& job, cudaStream_t stream) {
  launch_matrix<Pass::kForward>(job, stream);
}
void matrix_backward(const Job& job, cudaStream_t stream) {
  launch_matrix<Pass::kBackward>(job, stream);
}

}  // namespace seqfuse::cuda::depthwise_conv
