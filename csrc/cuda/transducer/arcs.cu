// A grid's tables, and the way from rows of logits to their arcs' scores and back.
#include <algorithm>
#include <bit>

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

// A row has `lanes` threads for its arcs. The whole warp then takes its rows in turn, and a run of
// those that do not matter at once.
template <class T>
__global__ void __launch_bounds__(kMaxThreads, 2)
    differentiate_rows(const ArcGradient problem, int lanes) {
  using Real = Accumulator<T>;
  const int shift = __ffs(lanes) - 1, lane = threadIdx.x & (lanes - 1);
  const int64_t row = thread_in_grid() >> shift, first = row - (lane_index() >> shift);
  if (first >= problem.rows.count) return;
  const ArcCell cell = row < problem.rows.count ? problem.cell_of(row) : problem.grid.cell(-1);
  const bool matters = problem.matters(cell);
  const Real sum =
      ctc::combine_lanes(matters ? Real(problem.sum_of_arcs<Real>(cell, lane, lanes)) : 0, lanes,
                         [](Real a, Real b) { return a + b; });
  struct Pull {
    const T* logits;
    Real top, factor, limit;

    __device__ Real operator()(T logit) const { return ctc::quick_exp(Real(logit) - top) * factor; }
  } pull{};
  if (matters) {
    const Softmax<Real> softmax = problem.softmax<Real>(cell);
    pull = {problem.logits<T>(row, cell), softmax.top, -sum * softmax.factor,
            problem.limit_of<Real>(cell)};
  }
  const int stride = int(problem.result_stride);
  const int rows = int(min(int64_t{kWarpSize >> shift}, problem.rows.count - first));
  T* const results = static_cast<T*>(problem.result) + first * stride;
  unsigned left = __ballot_sync(kAllLanes, matters && problem.normalize && lane == 0);
  for (int done = 0; done < rows; left &= left - 1) {
    const int owner = __ffs(left) - 1, next = left == 0 ? rows : owner >> shift;
    if (next > done) ctc::fill_row(results + done * stride, (next - done) * stride, T(Real(0)));
    if (left == 0) break;
    const Pull own =
        ctc::move_words(pull, [=](unsigned word) { return __shfl_sync(kAllLanes, word, owner); });
    ctc::map_row(results + next * stride, own.logits, problem.grid.class_count,
                 [=](T logit) { return T(limited(own(logit), own.limit)); });
    done = next + 1;
  }
  __syncwarp();  // other lanes have written the arcs' classes
  for (int arc = lane; matters && arc < problem.grid.arcs; arc += lanes) {
    const int own = problem.grid.class_of(cell, arc);
    if (own < 0) continue;
    const Real pulled = problem.normalize ? pull(pull.logits[own]) : 0;
    results[(row - first) * stride + own] =
        T(limited(Real(problem.score<Real>(cell.index, arc) + pulled), pull.limit));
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
