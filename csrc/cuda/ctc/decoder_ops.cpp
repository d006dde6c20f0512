#include <ATen/ops/empty.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include "cuda/ctc/decoder.h"
#include "cuda/ctc/torch_session.h"
#include "runtime/cuda_decoder.h"
#include "runtime/plan_hooks.h"

namespace seqfuse::cuda::ctc {
namespace {

// DecoderRows on a GPU, with their memory.
template <class T>
class OwnedRows {
 public:
  OwnedRows(int64_t batch, at::Device device)
      : bytes_(at::empty({batch, 0}, at::TensorOptions(device).dtype(at::kByte))) {}

  DecoderRows<T> view() const {
    return {static_cast<T*>(bytes_.data_ptr()), bytes_.size(1) / kSize};
  }

  // Keeps what they hold.
  void reserve(int64_t capacity) {
    if (capacity <= view().capacity) return;
    at::Tensor larger = at::empty({bytes_.size(0), capacity * kSize}, bytes_.options());
    if (bytes_.numel() > 0) larger.narrow(1, 0, bytes_.size(1)).copy_(bytes_);
    bytes_ = std::move(larger);
  }

  // The start of each row, which is on the host after the next wait.
  OwnedRows fetch(int64_t count) const {
    OwnedRows copy(bytes_.size(0), at::kCPU);
    if (count > 0) copy.bytes_ = bytes_.narrow(1, 0, count * kSize).to(at::kCPU, true);
    return copy;
  }

 private:
  static constexpr int64_t kSize = sizeof(T);

  at::Tensor bytes_;
};

void follow(c10::Stream follower, c10::Stream leader) {
  if (follower == leader) return;
  c10::Event done(c10::kCUDA);
  done.record(leader);
  done.block(follower);
}

// All its work and its memory belong to the stream of the first chunk.
class Search : public CudaSearch {
 public:
  Search(at::Device device, const CtcSearchSettings& settings, int64_t batch)
      : settings_(settings),
        stream_(c10::cuda::getCurrentCUDAStream(device.index())),
        progress_(batch, device),
        beams_(batch, device),
        nodes_{{{batch, device}, {batch, device}}},
        tokens_(batch, device) {}

  // The decoder's tables may be freed next.
  ~Search() override {
    try {
      if (unread_frames_ > 0) stream_.synchronize();
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the next CUDA call reports it
    }
  }

  void feed(CtcScores& scores, const args::CtcViews& views) override {
    if (scores.batch == 0 || scores.steps == 0) return;
    const c10::Stream caller = c10::cuda::getCurrentCUDAStream(stream_.device_index());
    follow(stream_, caller);
    const c10::StreamGuard guard(stream_);
    const Session session(views);
    constexpr const char* kOp = "ctc_decoder";
    const Shape shape{scores.batch, scores.steps, scores.classes, 0, scores.dtype};
    const DecoderPlan plan =
        plan_decoder(shape, settings_.width, device_limits(), plan_overrides(kOp));
    report_plan(kOp, [&] { return describe(shape) + describe(plan); });
    const DecoderStates states =
        reserve({settings_.width, frames_ + scores.steps, unread_frames_ + scores.steps});
    decode(settings_,
           {scores, {}, plan.layout, states, nullptr, nullptr, frames_ == 0, unread_frames_ == 0},
           plan, session.stream());
    frames_ += scores.steps;
    unread_frames_ += scores.steps;
    follow(caller, stream_);
  }

  void read(std::span<CtcSearchState> states) override {
    if (unread_frames_ == 0) return;
    const c10::StreamGuard guard(stream_);
    const auto progress = progress_.fetch(1);
    const auto beams = beams_.fetch(settings_.width);
    stream_.synchronize();
    const DecoderProgress most = largest_counts({progress.view().data, states.size()});
    const auto even = nodes_[0].fetch(most.nodes[0]), odd = nodes_[1].fetch(most.nodes[1]);
    const auto tokens = tokens_.fetch(most.tokens);
    stream_.synchronize();
    unpack({progress.view().data, beams.view(), {even.view(), odd.view()}, tokens.view()}, states);
    unread_frames_ = 0;
  }

 private:
  DecoderStates reserve(const DecoderCapacity& capacity) {
    progress_.reserve(1);
    beams_.reserve(settings_.width);
    for (const int parity : {0, 1}) nodes_[parity].reserve(capacity.nodes(parity));
    tokens_.reserve(capacity.tokens());
    return {
        progress_.view().data, beams_.view(), {nodes_[0].view(), nodes_[1].view()}, tokens_.view()};
  }

  CtcSearchSettings settings_;
  c10::Stream stream_;
  OwnedRows<DecoderProgress> progress_;
  OwnedRows<CtcHypothesis> beams_;
  std::array<OwnedRows<CtcTokenNode>, 2> nodes_;
  OwnedRows<CtcTokenNode> tokens_;
  int64_t frames_ = 0, unread_frames_ = 0;  // no sample has more
};

std::unique_ptr<CudaSearch> start_search(int device, const CtcSearchSettings& settings,
                                         int64_t batch) {
  return std::make_unique<Search>(at::Device(at::kCUDA, c10::DeviceIndex(device)), settings, batch);
}

[[maybe_unused]] const CudaDecoder registered = cuda_decoder() = start_search;

}  // namespace
}  // namespace seqfuse::cuda::ctc
