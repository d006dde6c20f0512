// Prefix beam search: a block takes one sample through all its frames, in three steps a frame. Each
// thread weighs a candidate. Those that reach the threshold are listed. Each of them then counts
// those that beat it, which gives its slot in the next beam.
#include "cuda/ctc/beam_state.h"
#include "cuda/ctc/device.cuh"

namespace seqfuse::cuda::ctc {
namespace {

// A score of any dtype that is loaded in one place and converted in another: converting waits for
// it.
template <class Real>
struct RawScore {
  Real whole;
  unsigned half;

  __device__ void load(const void* base, Dtype dtype, int64_t at) {
    if (size_of(dtype) == sizeof(Real)) {
      whole = static_cast<const Real*>(base)[at];
    } else {
      half = static_cast<const unsigned short*>(base)[at];
    }
  }

  __device__ Real value(Dtype dtype) const {
    if (size_of(dtype) == sizeof(Real)) return whole;
    return dtype == Dtype::kFloat16 ? float(__ushort_as_half(half))
                                    : float(__ushort_as_bfloat16(half));
  }
};

__device__ int64_t least_of_warp(int64_t value) {
#if __CUDA_ARCH__ >= 800
  const int high = __reduce_min_sync(kAllLanes, int(value >> 32));
  return (int64_t{high} << 32) |
         __reduce_min_sync(kAllLanes, int(value >> 32) == high ? unsigned(value) : ~0U);
#else
  return combine_lanes(value, kWarpSize, [](int64_t a, int64_t b) { return min(a, b); });
#endif
}

template <class Real>
class Search {
 public:
  using Weight = ScalarWide<Real>;
  using Prefix = CtcPrefix<Real>;
  using Layout = BeamLayout<Real>;
  using Extension = typename Layout::Extension;

  __device__ Search(const CtcBeamProblem& problem, const BeamPlan& plan, const BeamScratch& scratch,
                    char* state)
      : problem_(problem),
        sample_(blockIdx.x),
        width_(problem.beam_width),
        offered_(plan.offered),
        layout_(width_, offered_, plan.extensions),
        state_(state) {
    const int64_t first = sample_ * problem.scores.steps;
    scales_ = static_cast<const CtcFrameScale<Real>*>(scratch.scales) + first;
    all_offers_ = static_cast<const CtcOffer<Real>*>(scratch.offers) + first * (offered_ + 1);
    nodes_ = scratch.nodes + first * width_;
  }

  __device__ void run() {
    __shared__ int listed;
    const int frames = problem_.scores.frames(sample_);
    start(frames);
    for (int t = 0; t < frames && size_ > 0; ++t) {
      // The last threads have the least to do. Their first loads are in flight for the whole frame.
      const int next = min(t + 1, frames - 1), helper = blockDim.x - 1 - threadIdx.x;
      const Fetched fetched = fetch(next, helper);
      weigh_candidates();
      if (threadIdx.x == 0) listed = 0;
      __syncthreads();
      for (int i = helper + blockDim.x; i < width_ + offered_; i += blockDim.x)
        keep_repeat(fetch(next, i), i);
      list_candidates(&listed);
      clear_index();
      __syncthreads();
      const int count = listed;
      place_candidates(count, t);
      keep_repeat(fetched, helper);
      if (helper <= offered_) offers()[helper] = {fetched.weight, fetched.token};
      fetch_offers(next, helper + blockDim.x);
      size_ = min(count, width_);
      __syncthreads();
    }
    finish(frames);
  }

 private:
  // Without padding, whose bytes the compiler would wait for and unpack.
  struct Fetched {
    Weight weight;
    int token;
    RawScore<Real> score;
    Real shift;
  };

  template <class T>
  __device__ T* array(size_t offset) const {
    return reinterpret_cast<T*>(state_ + offset);
  }
  __device__ Prefix* prefixes() const { return array<Prefix>(layout_.prefixes); }
  __device__ CtcOffer<Real>* offers() const { return array<CtcOffer<Real>>(layout_.offers); }
  __device__ CtcIndex index() const { return {array<int>(layout_.index), layout_.index_size}; }

  __device__ void start(int frames) {
    for (int slot = 0, first = 0; slot < width_; ++slot) {
      const int useful = ctc_useful_tokens(slot, width_, offered_);
      for (int k = threadIdx.x; k < useful; k += blockDim.x)
        array<Extension>(layout_.extensions)[first + k] = {slot, k};
      first += useful;
    }
    for (int slot = threadIdx.x; slot < width_; slot += blockDim.x)
      array<int64_t>(layout_.first_keys)[slot] = kCtcVoid;
    clear_index();
    if (frames > 0) fetch_offers(0, threadIdx.x);
    __syncthreads();
    if (threadIdx.x == 0) {
      array<Weight>(layout_.repeats)[0] = Weight::zero();
      admit(Prefix::empty(problem_.scores.blank), 0, 0);
    }
    __syncthreads();
  }

  __device__ void finish(int frames) const {
    const int64_t token_count = int64_t{problem_.nbest} * problem_.scores.steps;
    for (int64_t i = threadIdx.x; i < token_count; i += blockDim.x)
      problem_.tokens[sample_ * token_count + i] = -1;
    const double excess = sum_excess(scales_, frames);
    __syncthreads();
    for (int slot = threadIdx.x; slot < problem_.nbest; slot += blockDim.x) {
      ctc_write_result(problem_, sample_, slot, prefixes(), size_, nodes_, excess);
    }
  }

  // Of a later frame: offer `i`, and the score of prefix i's last token or of offered token i -
  // width.
  __device__ Fetched fetch(int frame, int i) const {
    const CtcScores& scores = problem_.scores;
    Fetched fetched{};
    if (i >= width_ + offered_) return fetched;
    const int token =
        i >= width_ ? offers()[1 + i - width_].token : (i < size_ ? prefixes()[i].last : 0);
    const CtcOffer<Real>& offer = all_offers_[int64_t{frame} * (offered_ + 1) + min(i, offered_)];
    fetched.weight = offer.weight;
    fetched.token = offer.token;
    fetched.shift = scales_[frame].shift;
    fetched.score.load(
        scores.rows.data, scores.dtype,
        frame * scores.rows.frame_stride + sample_ * scores.rows.sample_stride + token);
    return fetched;
  }

  __device__ void keep_repeat(const Fetched& fetched, int i) const {
    if (i >= width_ + offered_) return;
    array<Weight>(layout_.repeats)[i] =
        Weight::exp(fetched.score.value(problem_.scores.dtype) - fetched.shift);
  }

  __device__ void fetch_offers(int frame, int first) const {
    for (int i = first; i <= offered_; i += blockDim.x)
      offers()[i] = all_offers_[int64_t{frame} * (offered_ + 1) + i];
  }

  __device__ void clear_index() const {
#pragma unroll 1
    for (int i = threadIdx.x; i < layout_.index_size; i += blockDim.x)
      index().slots[i] = CtcIndex::kEmpty;
  }

  __device__ void admit(const Prefix& prefix, int slot, int source) const {
    prefixes()[slot] = prefix;
    array<int>(layout_.sources)[slot] = source;
    index().probe(prefix.hash, [=](int* at) {
      return atomicCAS(at, CtcIndex::kEmpty, slot) == CtcIndex::kEmpty;
    });
  }

  __device__ Extension extension(int order) const {
    return array<Extension>(layout_.extensions)[order - layout_.first_extension];
  }

  __device__ void weigh_candidates() const {
    const CtcBeam<Real> beam{prefixes(), index(), offers()};
    for (int order = threadIdx.x; order < layout_.orders; order += blockDim.x) {
      Prefix& candidate = array<Prefix>(layout_.candidates)[order];
      int64_t key = kCtcVoid;
      if (order < size_) {
        const Prefix kept =
            beam.kept(order, array<Weight>(layout_.repeats)[array<int>(layout_.sources)[order]]);
        key = ctc_key(kept.total);
        candidate = kept;
      } else if (order >= layout_.first_extension && extension(order).slot < size_) {
        const auto [slot, choice] = extension(order);
        const Prefix extended = beam.extended(slot, choice);
        key = beam.holds(extended) ? kCtcVoid : ctc_key(extended.total);
        candidate = extended;
        if (choice == 0) array<int64_t>(layout_.first_keys)[slot] = key;
      }
      array<int64_t>(layout_.keys)[order] = key;
    }
  }

  __device__ void list_candidates(int* listed) const {
    const int64_t* keys = array<int64_t>(layout_.keys);
    int64_t threshold = size_ == width_ ? INT64_MAX : kCtcVoid;
    for (int slot = lane_index(); slot < size_; slot += kWarpSize) {
      threshold = min(threshold, max(keys[slot], array<int64_t>(layout_.first_keys)[slot]));
    }
    threshold = least_of_warp(threshold);
    for (int order = threadIdx.x; order < layout_.orders; order += blockDim.x) {
      const int64_t key = keys[order];
      if (key >= threshold && key != kCtcVoid)
        array<CtcRank>(layout_.ranks)[atomicAdd(listed, 1)] = {key, order};
    }
  }

  // Four lanes count for each candidate.
  __device__ void place_candidates(int count, int frame) const {
    constexpr int kLanes = 4;
    const CtcRank* ranks = array<CtcRank>(layout_.ranks);
    for (int first = warp_index() * (kWarpSize / kLanes); first < count;
         first += blockDim.x / kLanes) {
      const int at = first + lane_index() / kLanes;
      const CtcRank own = ranks[min(at, count - 1)];
      int slot = 0;
#pragma unroll 4
      for (int other = threadIdx.x % kLanes; other < count; other += kLanes)
        slot += CtcRank(ranks[other]).beats(own);
      slot = combine_lanes(slot, kLanes, [](int a, int b) { return a + b; });
      if (at >= count || slot >= width_ || threadIdx.x % kLanes != 0) continue;
      Prefix prefix = array<Prefix>(layout_.candidates)[own.order];
      const int source = prefix.is_new ? width_ + extension(own.order).choice : own.order;
      prefix.settle(nodes_, int64_t{frame} * width_ + slot);
      admit(prefix, slot, source);
    }
  }

  const CtcBeamProblem& problem_;
  int64_t sample_;
  int width_, offered_;
  int size_ = 1;
  Layout layout_;
  char* state_;
  const CtcFrameScale<Real>* scales_;
  const CtcOffer<Real>* all_offers_;
  CtcNode* nodes_;
};

template <class Real, bool kShared>
__global__ void __launch_bounds__(2 * kMaxThreads, 1)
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
