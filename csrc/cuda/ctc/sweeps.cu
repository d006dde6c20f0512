// The second pass of the loss and of alignment.
#include "cuda/ctc/sweep.cuh"

namespace seqfuse::cuda::ctc {
namespace {

// A chunk's checkpoint is [2, width + 1] pairs: the forward sweep's before its first frame, and the
// backward sweep's, numbered from the target's end, after the next chunk's first frame.
template <class Weight>
struct Checkpointer {
  CtcPair<Weight>* next;  // null if the thread saves nothing
  int64_t stride;

  __device__ void begin_chunk(int /*chunk*/, const CtcPair<Weight>& pair) {
    using Whole = Vector<Weight, 2>;
    if (next == nullptr) return;
    *reinterpret_cast<Whole*>(next) = Whole{pair.blank, pair.label};
    next += stride;
  }
  __device__ void step(int, const CtcPair<Weight>&, const CtcPair<Weight>&) {}
  __device__ void end_chunk(int) {}
};

// For a warp. The last to arrive adds up all the samples, in a fixed order.
template <class Real>
__device__ void reduce_losses(const LossScratch& scratch, int64_t batch, Real* loss) {
  unsigned earlier = 0;
  if (lane_index() == 0) {
    __threadfence();
    earlier = atomicAdd(scratch.finished, 1);
    __threadfence();
  }
  if (__shfl_sync(kAllLanes, earlier, 0) != batch - 1) return;
  __syncwarp();
  double sum = 0;
#pragma unroll 4
  for (int64_t n = lane_index(); n < batch; n += kWarpSize) sum += __ldcg(scratch.losses + n);
  sum = sum_over_warp(sum);
  if (lane_index() == 0) *loss = Real(sum);
}

template <class Real>
__global__ void __launch_bounds__(kMaxThreads)
    ctc_loss_sweep(const CtcLossProblem problem, const Lattice lattice, const LossScratch scratch,
                   Real* loss) {
  using Weight = Probability<Real>;
  const Strip strip(lattice);
  const CtcTarget target = problem.targets.of(problem.scores, strip.sample);
  const int frames = problem.scores.frames(strip.sample), chunks = ctc_chunks(frames);
  if (strip.is_first_of_sample()) {
    check_sample("ctc_loss", problem.scores, problem.targets, strip.sample);
  }
  if (strip.first_pair() > target.count) return;

  const int64_t pairs = problem.targets.width + 1;
  Checkpointer<Weight> checkpointer{nullptr, strip.reversed ? -2 * pairs : 2 * pairs};
  if (problem.saving && strip.pair() <= target.count) {
    Real* first = problem.checkpoint<Real>(strip.sample, strip.reversed ? chunks - 1 : 0);
    checkpointer.next =
        reinterpret_cast<CtcPair<Weight>*>(first) + strip.reversed * pairs + strip.pair();
  }
  const CtcPair<Weight> pair = sweep<Weight>(lattice, strip, target, chunks, checkpointer);
  if (strip.reversed || strip.pair() / kWarpSize != target.count / kWarpSize) return;

  const Weight likelihood = move_words(pair.blank, [&](unsigned word) {
    return __shfl_sync(kAllLanes, word, target.count % kWarpSize);
  });
  const double excess = sum_excess(problem.scales<Real>(strip.sample), frames);
  const bool reduces = problem.reduction != CtcReduction::kNone;
  if (lane_index() == 0) {
    const double own =
        problem.conclude(strip.sample, target.fits ? likelihood : Weight::zero(), excess);
    if (reduces) {
      scratch.losses[strip.sample] = own;
    } else {
      loss[strip.sample] = Real(own);
    }
  }
  if (reduces) reduce_losses(scratch, problem.scores.batch, loss);
}

struct MoveRecorder {
  CtcMoves* first;  // null past the last pair
  int64_t stride;
  unsigned moves;

  __device__ void begin_chunk(int /*chunk*/, const CtcPair<PathScore>& /*pair*/) { moves = 0; }
  __device__ void step(int frame, const CtcPair<PathScore>& pair,
                       const CtcPair<PathScore>& advanced) {
    moves = ctc_record_moves(moves, frame, pair, advanced);
  }
  __device__ void end_chunk(int chunk) {
    if (first != nullptr) first[chunk * stride] = CtcMoves(moves);
  }
};

__global__ void __launch_bounds__(kMaxThreads)
    ctc_align_sweep(const CtcAlignProblem problem, const Lattice lattice,
                    const AlignScratch scratch) {
  const Strip strip(lattice);
  const CtcTarget target = problem.targets.of(problem.scores, strip.sample);
  if (strip.is_first_of_sample()) {
    check_sample("ctc_align", problem.scores, problem.targets, strip.sample);
  }
  if (strip.first_pair() > target.count) return;

  MoveRecorder recorder{nullptr, problem.targets.width + 1, 0};
  if (strip.pair() <= target.count) {
    recorder.first = scratch.moves + strip.pair() +
                     strip.sample * ctc_chunks(problem.scores.steps) * recorder.stride;
  }
  const int chunks = ctc_chunks(problem.scores.frames(strip.sample));
  const CtcPair<PathScore> pair = sweep<PathScore>(lattice, strip, target, chunks, recorder);
  if (strip.pair() == target.count) {
    scratch.is_aligned[strip.sample] = target.fits && pair.blank.score > PathScore::kImpossible;
  }
}

}  // namespace

void sweep_loss(const CtcLossProblem& problem, const Lattice& lattice, const LossScratch& scratch,
                void* loss, cudaStream_t stream) {
  with_real(problem.scores.dtype, [&]<class Real>() {
    launch(ctc_loss_sweep<Real>, Strip::prepare(lattice, problem.scores.batch, stream), problem,
           lattice, scratch, static_cast<Real*>(loss));
  });
}

void sweep_alignment(const CtcAlignProblem& problem, const Lattice& lattice,
                     const AlignScratch& scratch, cudaStream_t stream) {
  launch(ctc_align_sweep, Strip::prepare(lattice, problem.scores.batch, stream), problem, lattice,
         scratch);
}

}  // namespace seqfuse::cuda::ctc
