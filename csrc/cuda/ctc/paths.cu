// The last pass of greedy decoding and of alignment: a block turns a sample's path into tokens.
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>

#include "cuda/ctc/device.cuh"

namespace seqfuse::cuda::ctc {
namespace {

constexpr int kThreads = 512;

// For the whole block, once the path and its frames' scores are written.
template <class Real>
__device__ void collapse(const CtcScores& scores, const CtcPathOutputs& out, int64_t sample,
                         bool has_path) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  using Reduce = cub::BlockReduce<double, kThreads>;
  __shared__ typename Scan::TempStorage scan;
  __shared__ typename Reduce::TempStorage reduce;

  const int frames = scores.frames(sample);
  double score = has_path ? 0 : PathScore::kImpossible;
  int count = 0;
  for (int first = 0; first < frames; first += kThreads) {
    const int t = first + threadIdx.x;
    const bool starts = t < frames && out.starts_token(scores, sample, t);
    if (t < frames) score += out.scores_of<Real>(sample, scores.steps)[t];
    int before = 0, found = 0;
    Scan(scan).ExclusiveSum(int(starts), before, found);
    if (starts && count + before < out.capacity) {
      out.write_token<Real>(scores, sample, count + before, t);
    }
    count += found;
    __syncthreads();
  }
  for (int64_t i = count + threadIdx.x; i < out.capacity; i += kThreads)
    out.write_slot<Real>(sample, i);
  score = Reduce(reduce).Sum(score);
  if (threadIdx.x != 0) return;
  static_cast<Real*>(out.score)[sample] = Real(score);
  if (out.lengths != nullptr) out.lengths[sample] = count;
}

template <class Real>
__global__ void __launch_bounds__(kThreads) ctc_collapse(const CtcGreedyProblem problem) {
  if (threadIdx.x == 0) check_frames("ctc_greedy_decode", problem.scores, blockIdx.x);
  collapse<Real>(problem.scores, problem.out, blockIdx.x, true);
}

// For a warp: writes each frame's state. A path falls by at most one pair a frame, so for 32 frames
// it stays within the 32 pairs whose moves the lanes load at once.
__device__ void trace_states(const CtcTarget& target, const CtcMoves* moves, int64_t stride,
                             int frames, int64_t* states) {
  constexpr int kWindow = kWarpSize / kCtcChunk;
  int state = 2 * target.count;
  for (int last = ctc_chunks(frames) - 1; last >= 0; last -= kWindow) {
    const int top = state / 2, pair = max(top - lane_index(), 0);
    const unsigned may_skip = target.label(pair) != target.label(pair - 1);
    unsigned loaded[kWindow];
#pragma unroll
    for (int c = 0; c < kWindow; ++c) {
      loaded[c] = (c <= last ? moves[(last - c) * stride + pair] : 0) | may_skip << 16;
    }
    int own = 0;
#pragma unroll
    for (int back = 0; back < kWarpSize; ++back) {
      if (back == lane_index()) own = state;
      const unsigned word = __shfl_sync(kAllLanes, loaded[back / kCtcChunk], top - (state >> 1));
      state = ctc_trace_back(state, word, kCtcChunk - 1 - back % kCtcChunk, word >> 16);
    }
    const int t = (last + 1) * kCtcChunk - 1 - lane_index();
    if (t >= 0 && t < frames) states[t] = own;
  }
}

template <class Real>
__global__ void __launch_bounds__(kThreads)
    ctc_trace(const CtcAlignProblem problem, const AlignScratch scratch) {
  const CtcScores& scores = problem.scores;
  const int64_t sample = blockIdx.x, stride = problem.targets.width + 1;
  const CtcTarget target = problem.targets.of(scores, sample);
  const bool is_aligned = scratch.is_aligned[sample];
  const int frames = is_aligned ? scores.frames(sample) : 0;
  int64_t* path = problem.out.path + sample * scores.steps;
  if (warp_index() == 0 && is_aligned) {
    trace_states(target, scratch.moves + sample * ctc_chunks(scores.steps) * stride, stride, frames,
                 path);
  }
  __syncthreads();

  const auto* scales =
      static_cast<const CtcFrameScale<Real>*>(scratch.scales) + sample * scores.steps;
  for (int t = threadIdx.x; t < scores.steps; t += kThreads) {
    int own = -1;
    Real score = 0;
    if (t < frames) {
      own = target.class_of(int(path[t]));
      const int64_t at = t * scores.rows.frame_stride + sample * scores.rows.sample_stride + own;
      score = scales[t].log_probability(load_as<Real>(scores.rows.data, scores.dtype, at),
                                        scores.normalize);
    }
    path[t] = own;
    problem.out.scores_of<Real>(sample, scores.steps)[t] = score;
  }
  __syncthreads();
  collapse<Real>(scores, problem.out, sample, is_aligned);
}

}  // namespace

void collapse_best_paths(const CtcGreedyProblem& problem, cudaStream_t stream) {
  with_real(problem.scores.dtype, [&]<class Real>() {
    launch(ctc_collapse<Real>, {blocks(problem.scores.batch), kThreads, 0, stream}, problem);
  });
}

void trace_alignment(const CtcAlignProblem& problem, const AlignScratch& scratch,
                     cudaStream_t stream) {
  with_real(problem.scores.dtype, [&]<class Real>() {
    launch(ctc_trace<Real>, {blocks(problem.scores.batch), kThreads, 0, stream}, problem, scratch);
  });
}

}  // namespace seqfuse::cuda::ctc
