// Prefix beam search: a block takes one sample through all its frames, with two barriers a frame.
// First each thread weighs a candidate. Then each candidate that is left counts those that beat it,
// which gives its slot in the next beam.
#include "cuda/ctc/beam_state.h"
#include "cuda/ctc/device.cuh"

namespace seqfuse::cuda::ctc {
namespace {

template <class Real>
class Search {
 public:
  using Prefix = CtcPrefix<Real>;
  using Extension = typename BeamLayout<Real>::Extension;

  __device__ Search(const CtcBeamProblem& problem, const BeamPlan& plan, const BeamScratch& scratch,
                    char* state)
      : problem_(problem), plan_(plan), sample_(blockIdx.x) {
    const BeamLayout<Real> layout(problem.beam_width, plan.offered, plan.extensions);
    ranks_ = reinterpret_cast<CtcRank*>(state + layout.ranks);
    candidates_ = reinterpret_cast<Prefix*>(state + layout.candidates);
    prefixes_ = reinterpret_cast<Prefix*>(state + layout.prefixes);
    offers_ = reinterpret_cast<CtcOffer<Real>*>(state + layout.offers);
    extensions_ = reinterpret_cast<Extension*>(state + layout.extensions);
    const int64_t first = sample_ * problem.scores.steps;
    scales_ = static_cast<const CtcFrameScale<Real>*>(scratch.scales) + first;
    all_offers_ = static_cast<const CtcOffer<Real>*>(scratch.offers) + first * (plan.offered + 1);
    nodes_ = scratch.nodes + first * problem.beam_width;
  }

  __device__ void run() {
    __shared__ int counts[2];  // [frame % 2]: the candidates that are left
    const int frames = problem_.scores.frames(sample_);
    list_extensions();
    if (threadIdx.x == 0) prefixes_[0] = Prefix::empty(problem_.scores.blank), counts[0] = 0;
    if (frames > 0) fetch_offers(0);
    __syncthreads();

    int size = 1;
    for (int t = 0; t < frames && size > 0; ++t) {
      weigh_candidates({prefixes_, size, problem_.beam_width, offers_, plan_.offered},
                       &counts[t & 1]);
      if (threadIdx.x == 0) counts[~t & 1] = 0;
      __syncthreads();
      const int count = counts[t & 1], next = min(t + 1, frames - 1);
      fetch_offers(next);
      place_candidates(count, t, next);
      size = min(count, problem_.beam_width);
      __syncthreads();
    }

    int64_t* tokens = problem_.tokens + sample_ * problem_.nbest * problem_.scores.steps;
    const int64_t token_count = int64_t{problem_.nbest} * problem_.scores.steps;
    for (int64_t i = threadIdx.x; i < token_count; i += blockDim.x) tokens[i] = -1;
    const double excess = sum_excess(scales_, frames);
    __syncthreads();
    for (int slot = threadIdx.x; slot < problem_.nbest; slot += blockDim.x) {
      ctc_write_result(problem_, sample_, slot, prefixes_, size, nodes_, excess);
    }
  }

 private:
  __device__ void list_extensions() {
    for (int slot = 0, first = 0; slot < problem_.beam_width; ++slot) {
      const int useful = ctc_useful_tokens(slot, problem_.beam_width, plan_.offered);
      for (int k = threadIdx.x; k < useful; k += blockDim.x) extensions_[first + k] = {slot, k};
      first += useful;
    }
  }

  // The last threads, which have the fewest candidates to place, do it.
  __device__ void fetch_offers(int frame) {
    for (int i = blockDim.x - 1 - threadIdx.x; i <= plan_.offered; i += blockDim.x) {
      offers_[i] = all_offers_[int64_t{frame} * (plan_.offered + 1) + i];
    }
  }

  __device__ void weigh_candidates(const CtcBeam<Real>& beam, int* count) {
    const int64_t threshold = beam.threshold();
    const int first_extension = round_up(beam.width, kWarpSize);  // no warp does both kinds
    for (int order = threadIdx.x; order < first_extension + plan_.extensions; order += blockDim.x) {
      const bool extends = order >= first_extension;
      const Extension source = extends ? extensions_[order - first_extension] : Extension{order, 0};
      if (source.slot >= beam.size) continue;
      const Prefix candidate =
          extends ? beam.extended(source.slot, source.choice) : beam.kept(source.slot);
      const int64_t key = ctc_key(candidate.total);
      if (key < threshold || (extends && beam.holds(candidate))) continue;
      const int at = atomicAdd(count, 1);
      ranks_[at] = {key, order};
      candidates_[at] = candidate;
    }
  }

  __device__ void place_candidates(int count, int frame, int next_frame) {
    const CtcScores& scores = problem_.scores;
    const int64_t row = next_frame * scores.rows.frame_stride + sample_ * scores.rows.sample_stride;
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      Prefix prefix = candidates_[i];
      const Real score = load_as<Real>(scores.rows.data, scores.dtype, row + prefix.last);
      const Real shift = scales_[next_frame].shift;
      const CtcRank own = ranks_[i];
      int slot = 0;
#pragma unroll 4
      for (int other = 0; other < count; ++other) slot += CtcRank(ranks_[other]).beats(own);
      if (slot >= problem_.beam_width) continue;
      prefix.repeat = ScalarWide<Real>::exp(score - shift);
      prefix.settle(nodes_, int64_t{frame} * problem_.beam_width + slot);
      prefixes_[slot] = prefix;
    }
  }

  const CtcBeamProblem& problem_;
  const BeamPlan& plan_;
  int64_t sample_;
  CtcRank* ranks_;
  Prefix *candidates_, *prefixes_;
  CtcOffer<Real>* offers_;
  Extension* extensions_;
  const CtcFrameScale<Real>* scales_;
  const CtcOffer<Real>* all_offers_;
  CtcNode* nodes_;
};

template <class Real, bool kShared>
__global__ void __launch_bounds__(2 * kMaxThreads)
    ctc_beam_search(const __grid_constant__ CtcBeamProblem problem,
                    const __grid_constant__ BeamPlan plan, const BeamScratch scratch) {
  extern __shared__ __align__(16) char dynamic_shared[];
  if (threadIdx.x == 0) check_frames("ctc_beam_search", problem.scores, blockIdx.x);
  char* state = kShared ? dynamic_shared : scratch.state + blockIdx.x * plan.state_bytes;
  Search<Real>(problem, plan, scratch, state).run();
}

}  // namespace

void search_beams(const CtcBeamProblem& problem, const BeamPlan& plan, const BeamScratch& scratch,
                  cudaStream_t stream) {
  with_real(problem.scores.dtype, [&]<class Real>() {
    launch(plan.state_is_shared ? ctc_beam_search<Real, true> : ctc_beam_search<Real, false>,
           {blocks(problem.scores.batch), unsigned(plan.threads),
            plan.state_is_shared ? plan.state_bytes : 0, stream},
           problem, plan, scratch);
  });
}

}  // namespace seqfuse::cuda::ctc
