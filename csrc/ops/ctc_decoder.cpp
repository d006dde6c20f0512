// The decoder returns strings, so it is no operator of the dispatcher.
#include <ATen/core/grad_mode.h>
#include <seqfuse/ctc_decoder.h>

#include <mutex>

#include "args/ctc.h"
#include "cpu/decoding/batch_search.h"
#include "runtime/cuda_decoder.h"

namespace seqfuse {
namespace {

constexpr const char* kDecoder = "CTCDecoder";

}  // namespace

struct CTCDecoder::Data {
  Data(const cpu::decoding::ScorerSettings& settings, int width) : tables(settings), width(width) {}

  cpu::decoding::ScorerTables tables;
  int width;
};

struct CTCStream::Data {
  Data(std::shared_ptr<const CTCDecoder::Data> shared, int64_t batch)
      : decoder(std::move(shared)), search(decoder->tables, decoder->width, batch) {}

  std::shared_ptr<const CTCDecoder::Data> decoder;
  cpu::decoding::BatchSearch search;
  std::optional<at::Device> device;  // of the first chunk
  std::unique_ptr<CudaSearch> on_gpu;
  int64_t frames = 0;
  std::mutex mutex;
};

CTCDecoder::CTCDecoder(std::vector<std::string> labels, const CTCDecoderOptions& options) {
  args::check_ctc_beam(kDecoder, options.beam_width(), 1);
  data_ = std::make_shared<Data>(
      cpu::decoding::ScorerSettings{std::move(labels), options.blank(), options.separator(),
                                    options.lm(), options.lm_unit() == LMUnit::Token,
                                    options.lm_weight(), options.bonus(), options.unknown_score(),
                                    options.lexicon(), options.hot_words(), options.hot_weight()},
      int(options.beam_width()));
}

CTCResults CTCDecoder::operator()(const at::Tensor& log_probs,
                                  const std::optional<at::Tensor>& input_lengths,
                                  int64_t nbest) const {
  args::check_ctc_beam(kDecoder, data_->width, nbest);
  CTCStream whole = stream(log_probs.dim() == 3 ? log_probs.size(1) : 0);
  whole.feed(log_probs, input_lengths);
  return whole.results(nbest);
}

CTCStream CTCDecoder::stream(int64_t batch_size) const {
  TORCH_CHECK_VALUE(batch_size >= 0, kDecoder, ": batch_size is ", batch_size,
                    ", but needs to be at least 0");
  return CTCStream(std::make_unique<CTCStream::Data>(data_, batch_size));
}

const std::vector<std::string>& CTCDecoder::warnings() const { return data_->tables.warnings(); }

CTCStream::CTCStream(std::unique_ptr<Data> data) : data_(std::move(data)) {}
CTCStream::CTCStream(CTCStream&&) noexcept = default;
CTCStream& CTCStream::operator=(CTCStream&&) noexcept = default;
CTCStream::~CTCStream() = default;

void CTCStream::feed(const at::Tensor& log_probs, const std::optional<at::Tensor>& input_lengths) {
  const at::NoGradGuard no_grad;
  const cpu::decoding::ScorerTables& tables = data_->decoder->tables;
  const int64_t batch = std::ssize(data_->search.states());
  TORCH_CHECK(
      log_probs.dim() != 3 || (log_probs.size(1) == batch && log_probs.size(2) == tables.classes()),
      kDecoder, ": log_probs has shape ", log_probs.sizes(), ", but needs (T, ", batch, ", ",
      tables.classes(), "), with a class for each label");
  args::CtcCall call =
      args::check_ctc_scores(kDecoder, log_probs, input_lengths, tables.blank(), true);
  const std::lock_guard lock(data_->mutex);
  constexpr int64_t kMostFrames = 1 << 30;  // they are numbered in int
  TORCH_CHECK_VALUE(log_probs.size(0) <= kMostFrames - data_->frames, kDecoder,
                    ": a stream takes at most ", kMostFrames, " frames");
  if (!data_->device) {
    if (log_probs.is_cuda() && cuda_decoder() != nullptr)
      data_->on_gpu = cuda_decoder()(log_probs.get_device(), data_->search.settings(), batch);
    data_->device = data_->on_gpu ? log_probs.device() : at::kCPU;
  }
  call.scores = log_probs.to(*data_->device).resolve_neg();
  if (call.input_lengths.defined() && !call.input_lengths.is_cpu())
    call.input_lengths = call.input_lengths.to(*data_->device);
  CtcScores scores{};
  const args::CtcViews views(call, scores);
  data_->on_gpu ? data_->on_gpu->feed(scores, views) : data_->search.feed(scores);
  data_->frames += scores.steps;
}

CTCResults CTCStream::results(int64_t nbest) const {
  args::check_ctc_beam(kDecoder, data_->decoder->width, nbest);
  const std::lock_guard lock(data_->mutex);
  if (data_->on_gpu) data_->on_gpu->read(data_->search.states());
  return data_->search.results(nbest);
}

}  // namespace seqfuse
