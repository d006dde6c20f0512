// Runs decoder_block.h on a GPU.
#include <memory>

#include "cuda/common/workspace.h"
#include "cuda/ctc/decoder.h"
#include "cuda/ctc/device.cuh"

namespace seqfuse::cuda::ctc {
namespace {

struct BlockTeam {
  static constexpr int kWarp = kWarpSize, kGroup = 4;

  __device__ int rank() const { return threadIdx.x; }
  __device__ int size() const { return blockDim.x; }
  __device__ void sync() const { __syncthreads(); }
  __device__ int increment(int* counter) const { return atomicAdd(counter, 1); }

  __device__ bool claim(int* place, int slot) const {
    return atomicCAS(place, CtcIndex::kEmpty, slot) == CtcIndex::kEmpty;
  }

  // Each warp does all of it, which spares a barrier.
  template <class T, class ValueOf, class Combine>
  __device__ T reduce(int count, T value, const ValueOf& value_of, const Combine& combine) const {
    for (int i = lane_index(); i < count; i += kWarpSize) value = combine(value, value_of(i));
    return combine_lanes(value, kWarpSize, combine);
  }

  __device__ bool any(bool holds) const { return __any_sync(kAllLanes, holds); }

  __device__ int group_sum(int value) const {
    return combine_lanes(value, kGroup, [](int a, int b) { return a + b; });
  }

  template <class Real>
  __device__ Real score(const CtcScores& scores, int frame, int64_t sample, int token) const {
    if (size_of(scores.dtype) == sizeof(Real))
      return scores.rows.at<const Real>(frame, sample)[token];
    const unsigned short bits = scores.rows.at<const unsigned short>(frame, sample)[token];
    return scores.dtype == Dtype::kFloat16 ? float(__ushort_as_half(bits))
                                           : float(__ushort_as_bfloat16(bits));
  }
};

template <class Real, bool kShared>
__global__ void __launch_bounds__(kDecoderThreads, 1)
    ctc_decoder(const __grid_constant__ DecoderJob job, char* states) {
  extern __shared__ __align__(16) char dynamic_shared[];
  if (threadIdx.x == 0) check_frames("CTCDecoder", job.scores, blockIdx.x);
  char* state = kShared ? dynamic_shared : states + blockIdx.x * job.layout.size;
  const BlockTeam team;
  DecoderBlock<Real, BlockTeam>(job, blockIdx.x, state, team).run();
}

// Any stream may read it. A search waits for its kernels before it lets go of it.
template <class View>
struct Resident {
  Workspace memory;
  View view;
};

template <class View, class Make>
const View& resident(const DeviceCopies& copies, cudaStream_t stream, const Make& make) {
  const auto upload = [&] {
    const auto made = std::make_shared<Resident<View>>();
    made->view = make([&](const void* data, size_t bytes) {
      void* there = made->memory.allocate(int64_t(bytes));
      check(cudaMemcpyAsync(there, data, bytes, cudaMemcpyHostToDevice, stream));
      return there;
    });
    check(cudaStreamSynchronize(stream));
    return made;
  };
  return copies.on<Resident<View>>(current_device(), upload).view;
}

const CtcScorer& resident_scorer(const CtcSearchSettings& settings, cudaStream_t stream) {
  NGrams model{};
  if (settings.lm_copies != nullptr) {
    model = resident<NGrams>(*settings.lm_copies, stream,
                             [&](const Copy& copy) { return copy_of(settings.scorer.lm, copy); });
  }
  return resident<CtcScorer>(*settings.copies, stream, [&](const Copy& copy) {
    return copy_of(settings.scorer, model, copy);
  });
}

}  // namespace

void decode(const CtcSearchSettings& settings, DecoderJob job, const DecoderPlan& plan,
            cudaStream_t stream) {
  job.scorer = resident_scorer(settings, stream);
  const int64_t batch = job.scores.batch, frames = batch * job.scores.steps;
  with_real(job.scores.dtype, [&]<class Real>() {
    Workspace memory;
    const auto [scales, offers, states] =
        memory.allocate_together(frames * sizeof(CtcFrameScale<Real>),
                                 frames * (job.layout.offered + 1) * sizeof(CtcOffer<Real>),
                                 plan.state_is_shared ? 0 : batch * job.layout.size);
    job.scales = scales;
    job.offers = offers;
    CtcBeamProblem ranking{};
    ranking.scores = job.scores;
    BeamPlan offering{};
    offering.offered = job.layout.offered;
    rank_classes(ranking, offering, {scales, offers, nullptr, nullptr}, stream);
    launch(
        plan.state_is_shared ? ctc_decoder<Real, true> : ctc_decoder<Real, false>,
        {blocks(batch), unsigned(plan.threads), plan.state_is_shared ? job.layout.size : 0, stream},
        job, static_cast<char*>(states));
  });
}

}  // namespace seqfuse::cuda::ctc
