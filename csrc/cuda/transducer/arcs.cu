// A grid's tables, and the way from rows of logits to their arcs' scores and back.
#include <algorithm>
#include <bit>

#include "cuda/common/packed.cuh"
#include "cuda/ctc/rows.cuh"
#include "cuda/transducer/kernels.h"
#include "cuda/transducer/launch.cuh"

namespace seqfuse::cuda::transducer {
namespace {

using ctc::blocks;
using ctc::lane_index;

// A block a sample.
__global__ void __launch_bounds__(kMaxThreads) arc_classes(const ArcClassesProblem problem) {
  const int64_t sample = blockIdx.x;
  const ctc::DeviceAssert fail{name_of(problem.loss)};
  if (threadIdx.x == 0) {
    check_length(problem.scores.lengths, lengths_name(problem.loss), sample, problem.scores.steps,
                 fail);
    check_target_length(problem.targets, sample, problem.scores.batch, fail);
    problem.check_columns(sample, fail);
  }
  __syncthreads();  // a bad length would make the padding look like bad labels
  check_labels(problem.scores, problem.targets, sample, threadIdx.x, kMaxThreads, fail);
  problem.fill(sample, threadIdx.x, kMaxThreads, [] { __syncthreads(); });
}

// A row has `lanes` threads, at most a warp.
template <class T>
__global__ void __launch_bounds__(kMaxThreads) score_rows(const ArcScores problem, int lanes) {
  using Real = Accumulator<T>;
  const int64_t row = thread_in_grid() >> (__ffs(lanes) - 1);
  const int lane = threadIdx.x & (lanes - 1);
  const ArcCell cell = row < problem.rows.count ? problem.cell_of(row) : problem.grid.cell(-1);
  const T* logits = cell.index < 0 ? nullptr : problem.logits<T>(row, cell);
  ctc::Summary<Real, false> summary;
  if (cell.index >= 0 && problem.normalize)
    summary = ctc::summarize<false>(logits, problem.grid.class_count, lane, lanes);
  summary.share(lanes);
  if (cell.index < 0) return;
  if (!problem.normalize) summary.top = 0, summary.sum = 1;
  problem.write_scores<Real>(cell, summary.top, summary.sum, lane, lanes,
                             [=](int /*arc*/, int own) { return Real(logits[own]); });
}

// Outside the arcs, from a row's logits to their gradient.
template <class T, class Real = Accumulator<T>>
struct Pull {
  const T* logits;  // null if the row's gradient is 0
  Real top, factor, limit;

  __device__ Real of(T logit) const { return ctc::quick_exp(Real(logit) - top) * factor; }
  __device__ T operator()(T logit) const { return T(limited(of(logit), limit)); }
  __device__ Pull from_lane(int lane) const {
    return ctc::move_words(*this,
                           [=](unsigned word) { return __shfl_sync(kAllLanes, word, lane); });
  }
};

// A warp's rows of the result. Row i has the `Pull` of lane i << shift.
template <class T>
struct WarpRows {
  T* results;
  int rows, stride, classes, shift;

  // In turn, and a run of zeros at once. `left` has the lanes whose rows have logits.
  __device__ void write_wide(const Pull<T>& pull, unsigned left) const {
    for (int done = 0; done < rows; left &= left - 1) {
      const int next = left == 0 ? rows : (__ffs(left) - 1) >> shift;
      if (next > done) ctc::fill_row(results + done * stride, (next - done) * stride, T(0.f));
      if (left == 0) break;
      const Pull<T> own = pull.from_lane(next << shift);
      ctc::map_row(results + next * stride, own.logits, classes, own);
      done = next + 1;
    }
  }

  // As one array.
  __device__ void write_narrow(const Pull<T>& pull) const {
    constexpr int kInFlight = 8;
    const float reciprocal = 1.f / stride;
    for (int first = 0; first < rows * stride; first += kInFlight * kWarpSize) {
      Pull<T> pulls[kInFlight];
      Packed<T> logits[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int at = first + i * kWarpSize + lane_index(), row = int((at + 0.5f) * reciprocal);
        pulls[i] = pull.from_lane(row << shift);
        if (row >= rows || at - row * stride >= classes) pulls[i].logits = nullptr;
        logits[i] =
            Packed<T>::load(pulls[i].logits != nullptr, pulls[i].logits + at - row * stride);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int at = first + i * kWarpSize + lane_index();
        const T value = pulls[i].logits == nullptr ? T(0.f) : pulls[i](T(logits[i].get()));
        if (at < rows * stride) results[at] = value;
      }
    }
  }
};

// A row has `lanes` threads for its arcs.
template <class T>
__global__ void __launch_bounds__(kMaxThreads, 2)
    differentiate_rows(const ArcGradient problem, int lanes) {
  using Real = Accumulator<T>;
  constexpr int kNarrow = 128;
  const int shift = __ffs(lanes) - 1, lane = threadIdx.x & (lanes - 1);
  const int64_t row = thread_in_grid() >> shift, first = row - (lane_index() >> shift);
  if (first >= problem.rows.count) return;
  const ArcCell cell = row < problem.rows.count ? problem.cell_of(row) : problem.grid.cell(-1);
  const bool matters = problem.matters(cell), is_pulled = matters && problem.normalize;
  const Real sum =
      ctc::combine_lanes(is_pulled ? Real(problem.sum_of_arcs<Real>(cell, lane, lanes)) : 0, lanes,
                         [](Real a, Real b) { return a + b; });
  Pull<T> pull{nullptr, 0, 0, matters ? problem.limit_of<Real>(cell) : 0};
  if (is_pulled) {
    const Softmax<Real> softmax = problem.softmax<Real>(cell);
    pull = {problem.logits<T>(row, cell), softmax.top, -sum * softmax.factor, pull.limit};
  }
  const int stride = int(problem.result_stride);
  const WarpRows<T> own{static_cast<T*>(problem.result) + first * stride,
                        int(min(int64_t{kWarpSize >> shift}, problem.rows.count - first)), stride,
                        problem.grid.class_count, shift};
  const unsigned pulled = __ballot_sync(kAllLanes, is_pulled && lane == 0);
  pulled != 0 && stride <= kNarrow ? own.write_narrow(pull) : own.write_wide(pull, pulled);
  __syncwarp();  // other lanes have written the arcs' classes
  for (int arc = lane; matters && arc < problem.grid.arcs; arc += lanes) {
    const int label = problem.grid.class_of(cell, arc);
    if (label < 0) continue;
    const double gradient =
        problem.score<Real>(cell.index, arc) + (is_pulled ? pull.of(pull.logits[label]) : 0);
    own.results[(row - first) * stride + label] = T(limited(Real(gradient), pull.limit));
  }
}

}  // namespace

void run(const ArcClassesProblem& problem, cudaStream_t stream) {
  launch(arc_classes, {blocks(problem.scores.batch), kMaxThreads, 0, stream}, problem);
}

void run(const ArcScores& problem, cudaStream_t stream) {
  with_dtype(problem.rows.dtype, [&]<class T>() {
    const unsigned wanted = problem.grid.class_count / (ctc::kVectorsInFlight * ctc::kPerVector<T>);
    const int lanes = std::clamp<int>(std::bit_floor(wanted), 2, kWarpSize);
    launch(score_rows<T>, with_threads(problem.rows.count * lanes, stream), problem, lanes);
  });
}

void run(const ArcGradient& problem, cudaStream_t stream) {
  constexpr int64_t kClassesOfWarp = 6000, kWarpsToFill = 64;
  const uint64_t rows =
      std::min(kClassesOfWarp / problem.result_stride,
               problem.rows.count / (kWarpsToFill * device_limits().multiprocessors));
  const int lanes = kWarpSize / std::clamp<int>(std::bit_floor(rows), 1, kWarpSize);
  with_dtype(problem.rows.dtype, [&]<class T>() {
    launch(differentiate_rows<T>, with_threads(problem.rows.count * lanes, stream), problem, lanes);
  });
}

}  // namespace seqfuse::cuda::transducer
